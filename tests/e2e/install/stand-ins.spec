# For test_rpm.py. The packages have the names, paths, modes and scriptlets' effects of RDO's, and no Python.
%global units /usr/lib/systemd/system

Name:           openstack-kuryr-kubernetes
Version:        10.0.0
Release:        1
Summary:        Stand-in
License:        Apache-2.0
BuildArch:      noarch

%description

%package -n system
Summary:        What the machine has from dpkg
Provides:       %{system}
%description -n system

%package common
Summary:        Stand-in
%description common

%package controller
Summary:        Stand-in
Requires:       %{name}-common = %{version}-%{release}
%description controller

%package cni
Summary:        Stand-in
Requires:       %{name}-common = %{version}-%{release}
%description cni

%install
cd %{buildroot}
mkdir -p etc/kuryr usr/bin .%{units} var/log/kuryr var/run/kuryr
echo '[DEFAULT]' >etc/kuryr/kuryr.conf
for program in kuryr-k8s-controller kuryr-daemon kuryr-cni; do
    printf '#!/bin/sh\nexec sleep inf\n' | install /dev/stdin usr/bin/$program
done
unit() {
    printf '[Service]\nUser=%%s\nExecStart=/usr/bin/%%s\nKillMode=process\nRestart=on-failure\n' "$1" "$2"
    printf '[Install]\nWantedBy=multi-user.target\n'
}
unit kuryr kuryr-k8s-controller >.%{units}/kuryr-controller.service
unit root kuryr-daemon >.%{units}/kuryr-cni.service

%pre common
getent passwd kuryr >/dev/null || useradd --system --user-group --home-dir /var/lib/kuryr --shell /sbin/nologin kuryr

%preun controller
[ $1 -ne 0 ] || systemctl --no-reload disable --now kuryr-controller.service || :

%preun cni
[ $1 -ne 0 ] || systemctl --no-reload disable --now kuryr-cni.service || :

%files -n system

%files common
%dir %attr(0755, kuryr, kuryr) /etc/kuryr
%config(noreplace) %attr(0640, root, kuryr) /etc/kuryr/kuryr.conf
%dir %attr(0755, kuryr, kuryr) /var/log/kuryr
%dir %attr(0755, kuryr, kuryr) /var/run/kuryr

%files controller
/usr/bin/kuryr-k8s-controller
%{units}/kuryr-controller.service

%files cni
/usr/bin/kuryr-cni
/usr/bin/kuryr-daemon
%{units}/kuryr-cni.service
