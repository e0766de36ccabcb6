# `make rpm` makes the sources and runs this. With --define 'programs DIRECTORY' it packs the programs there, and
# compiles nothing.
%global built %{?programs}%{!?programs:${CARGO_TARGET_DIR:-target}/release}

%global python_kuryr openstack-kuryr-kubernetes
%global handover %{_localstatedir}/lib/rpm-state/kuryr

# Only the distribution's flags leave debug information in the programs.
%if %{undefined build_rustflags} || %{defined programs}
%global debug_package %{nil}
%endif

# Debian's rpmbuild has no systemd macros.
%if %{undefined systemd_post}
%global _unitdir /usr/lib/systemd/system
%global _sysusersdir /usr/lib/sysusers.d
%global _tmpfilesdir /usr/lib/tmpfiles.d
%define sysusers_create_compat() echo '%(cat %1)' | systemd-sysusers -
%define systemd_post() if [ $1 -eq 1 ]; then systemctl --no-reload preset %* || :; fi
%define systemd_preun() if [ $1 -eq 0 ]; then systemctl --no-reload disable --now %* || :; fi
%define systemd_postun_with_restart() if [ $1 -ge 1 ]; then systemctl daemon-reload && systemctl try-restart %* || :; fi
%endif

# A package that is obsoleted sees a removal, so its scriptlet stops and disables its unit after ours is installed.
# The first of these notes the unit's state before that, and the second restores it when the transaction is over.
%define note_unit() %{expand:
if [ $1 -eq 1 ] && [ -f %{_unitdir}/%1.service ]; then
    mkdir -p %{handover}
    if systemctl --quiet is-enabled %1.service; then touch %{handover}/%2.enable; fi
    if systemctl --quiet is-active %1.service; then touch %{handover}/%2.restart; fi
fi
exit 0}
%define restore_unit() %{expand:
if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
for verb in enable restart; do
    if [ -e %{handover}/%1.$verb ]; then
        unlink %{handover}/%1.$verb
        systemctl $verb %1.service
    fi
done
rmdir %{handover} 2>/dev/null
exit 0}

# rpm has no purge, and a token must not outlast the service that it is for. The unit makes the directory.
%define remove_state() %{expand:
if [ $1 -eq 0 ] && [ -d %{_localstatedir}/lib/%1 ]; then
    find %{_localstatedir}/lib/%1 -delete || :
fi}

%global common_description %{expand:
Kuryr makes each Kubernetes pod a Neutron port, so that pods and virtual
machines share networks, routers and security groups.}

Name:           kuryr
Version:        12.0.0
Release:        1%{?dist}
Summary:        OpenStack Neutron networking for Kubernetes

# Kuryr is Apache-2.0. The rest is for the crates that are linked in, which LICENSE.dependencies lists.
License:        Apache-2.0 AND BSD-3-Clause AND CC0-1.0 AND ISC AND MIT AND Unicode-3.0 AND Zlib
Source0:        kuryr-%{version}.tar.gz
Source1:        kuryr-%{version}-vendor.tar.gz
Source2:        kuryr.sysusers

BuildRequires:  binutils
BuildRequires:  cargo >= 1.95
BuildRequires:  clang
BuildRequires:  gcc
# kuryr-cni is linked statically, since a runtime in a container may be given that file alone.
BuildRequires:  glibc-static
BuildRequires:  rust >= 1.95
BuildRequires:  systemd-rpm-macros

%description %{common_description}

%package common
Summary:        OpenStack Neutron networking for Kubernetes - common files
Provides:       %{python_kuryr}-common = %{version}-%{release}
Obsoletes:      %{python_kuryr}-common < 11
Recommends:     ca-certificates
%{?sysusers_requires_compat}

%description common %{common_description}

This package holds kuryrctl, the configuration file, the kuryr account,
manifests to run Kuryr in pods, alert rules and a dashboard.

%package controller
Summary:        OpenStack Neutron networking for Kubernetes - controller
Provides:       %{python_kuryr}-controller = %{version}-%{release}
Obsoletes:      %{python_kuryr}-controller < 11
Requires:       kuryr-common%{?_isa} = %{version}-%{release}
%{?systemd_ordering}

%description controller %{common_description}

This package holds the service that watches Kubernetes and calls OpenStack.
Install it on a machine that reaches both.

%package daemon
Summary:        OpenStack Neutron networking for Kubernetes - node daemon
Provides:       %{python_kuryr}-cni = %{version}-%{release}
Obsoletes:      %{python_kuryr}-cni < 11
Requires:       kuryr-common%{?_isa} = %{version}-%{release}
Requires:       nftables
Suggests:       containernetworking-plugins
%{?systemd_ordering}

%description daemon %{common_description}

This package holds the CNI plugin and the service that plugs pods into
Open vSwitch. Install it on every Kubernetes node.

%prep
%autosetup -a 1
# In the debugsource package, the "#![...]" at the top of an executable file would be taken for an interpreter.
find vendor -name '*.rs' -type f -executable -exec chmod -x {} +
cat >>.cargo/config.toml <<END

[net]
offline = true

[source.crates-io]
replace-with = "vendor"

[source.vendor]
directory = "vendor"
END

%build
%if %{undefined programs}
%{?build_rustflags:export RUSTFLAGS='%{build_rustflags}'}
cargo build --release --frozen
%endif
crates() { cargo tree --frozen --edges normal,no-proc-macro --prefix none --no-dedupe --format "$1"; }
# Fedora's rpm makes a "Provides: bundled(crate(NAME))" of each line in a file of this name.
crates '{p}' >crates
crates '{l}: {p}' >licences
sed 1d crates | sort -u >cargo-vendor.txt
sed 1d licences | sort -u >LICENSE.dependencies

%install
for program in kuryr-controller kuryr-daemon kuryr-cni kuryrctl; do
    install -D -p -m 755 -t %{buildroot}%{_bindir} %{built}/$program
done
ln -s kuryr-controller %{buildroot}%{_bindir}/kuryr-k8s-controller
# Copies, for the same reason as the static linking. The second is where Fedora's and EPEL's runtimes look.
install -D -p -m 755 -t %{buildroot}/opt/cni/bin %{built}/kuryr-cni
install -D -p -m 755 -t %{buildroot}%{_libexecdir}/cni %{built}/kuryr-cni
install -D -p -m 755 -t %{buildroot}%{_libexecdir}/kuryr tools/cni_ds_init

install -D -p -m 644 -t %{buildroot}%{_unitdir} systemd/*.service
# Alias= alone works only once the unit is enabled.
ln -s kuryr-daemon.service %{buildroot}%{_unitdir}/kuryr-cni.service
install -D -p -m 644 %{SOURCE2} %{buildroot}%{_sysusersdir}/kuryr.conf
install -D -p -m 644 systemd/kuryr.tmpfiles %{buildroot}%{_tmpfilesdir}/kuryr.conf
install -D -p -m 640 -t %{buildroot}%{_sysconfdir}/kuryr etc/kuryr/kuryr.conf
install -d %{buildroot}%{_localstatedir}/log/kuryr
tools/install-shared %{built}/kuryrctl %{buildroot}%{_datadir} site-functions

%check
# The tests proper need root and boot machines.
for program in kuryr-controller kuryr-daemon kuryrctl; do
    %{buildroot}%{_bindir}/$program --version | grep -F %{version}
done
readelf --program-headers --dynamic %{buildroot}%{_bindir}/kuryr-cni >headers
if grep -E 'INTERP|NEEDED' headers; then exit 1; fi

%pre common
%sysusers_create_compat %{SOURCE2}

%pre controller
%note_unit kuryr-controller kuryr-controller

%post controller
%systemd_post kuryr-controller.service

%preun controller
%systemd_preun kuryr-controller.service

%postun controller
%systemd_postun_with_restart kuryr-controller.service
%remove_state kuryr-controller

%posttrans controller
%restore_unit kuryr-controller

%pre daemon
%note_unit kuryr-cni kuryr-daemon

%post daemon
%systemd_post kuryr-daemon.service

%preun daemon
%systemd_preun kuryr-daemon.service

%postun daemon
%systemd_postun_with_restart kuryr-daemon.service
%remove_state kuryr-daemon
# Left behind, the daemon's file would send every new pod to a plugin that is gone.
conflist=%{_sysconfdir}/cni/net.d/10-kuryr.conflist
if [ $1 -eq 0 ] && grep -qsF '"kuryr_generated": true' $conflist; then
    unlink $conflist || :
fi
# The socket hooks stay attached for as long as their pins exist.
if [ $1 -eq 0 ] && [ -d /sys/fs/bpf/kuryr ]; then
    find /sys/fs/bpf/kuryr -delete || :
fi

%posttrans daemon
%restore_unit kuryr-daemon

%files common
%license LICENSE LICENSE.dependencies cargo-vendor.txt
%doc README.md CHANGELOG.md docs
%{_bindir}/kuryrctl
%dir %{_sysconfdir}/kuryr
%config(noreplace) %attr(0640, root, kuryr) %{_sysconfdir}/kuryr/kuryr.conf
%dir %attr(0750, kuryr, kuryr) %{_localstatedir}/log/kuryr
%{_sysusersdir}/kuryr.conf
%{_tmpfilesdir}/kuryr.conf
%{_datadir}/kuryr/
%{_datadir}/bash-completion/
%{_datadir}/fish/
%{_datadir}/zsh/
%{_mandir}/man1/kuryrctl*.1*
%{_mandir}/man5/kuryr.conf.5*

%files controller
%{_bindir}/kuryr-controller
%{_bindir}/kuryr-k8s-controller
%{_unitdir}/kuryr-controller.service
%{_mandir}/man8/kuryr-controller.8*
%{_mandir}/man8/kuryr-k8s-controller.8*

%files daemon
%{_bindir}/kuryr-cni
%{_bindir}/kuryr-daemon
/opt/cni/bin/kuryr-cni
%dir %{_libexecdir}/cni
%{_libexecdir}/cni/kuryr-cni
%{_libexecdir}/kuryr/
%{_unitdir}/kuryr-cni.service
%{_unitdir}/kuryr-daemon.service
%{_mandir}/man8/kuryr-cni.8*
%{_mandir}/man8/kuryr-daemon.8*

%changelog
* Thu Dec 31 2026 Kuryr maintainers <maintainers@users.noreply.kuryr.example> - 12.0.0-1
- Stricter defaults: read CHANGELOG.md before the upgrade

* Fri Dec 25 2026 Kuryr maintainers <maintainers@users.noreply.kuryr.example> - 11.0.0-1
- First release of Kuryr in Rust
