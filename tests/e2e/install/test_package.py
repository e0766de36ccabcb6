"""What the Debian packages promise.

In `make test`, whatever installs or removes does so with kuryr-daemon on `control`, which does not otherwise have it,
so the deployed services stay as they are.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import pools
from support.installs import CONFLIST, PLUGIN, debs_purged, present, run, shared_files_are_installed
from support.lab import SERVICES
from support.pods import Pods, RunningPing

LAB = Path(__file__).parents[2] / "lab" / "lab"
INSTALL = "dpkg --install /lab/share/packages/kuryr-daemon.deb"
DROP_INS = "/run/systemd/system/kuryr-daemon.service.d"


def sh(machine: str, script: str, stdin: str = "") -> str:
    done = subprocess.run(
        [LAB, "on", machine, "sh", "-ec", script], input=stdin, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, f"{machine}: {script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def write(path: str, text: str) -> None:
    sh("control", f"install -D -m 644 /dev/stdin {path}", text)


def exists(path: str) -> bool:
    return sh("control", f"if [ -e {path} ]; then echo yes; fi") == "yes"


def unit_property(machine: str, unit: str, name: str) -> str:
    return sh(machine, f"systemctl show --value --property {name} {unit}")


@pytest.fixture
def spare_daemon() -> Iterator[None]:
    assert not exists("/usr/bin/kuryr-daemon")
    sh("control", INSTALL)
    yield
    sh("control", f"dpkg --purge kuryr-daemon; rm -rf {CONFLIST} {DROP_INS} /run/kuryr; systemctl daemon-reload")


@pytest.fixture
def running_spare_daemon(spare_daemon: None) -> None:
    """The unit runs `sleep`, since `control` is no node."""
    write(f"{DROP_INS}/idle.conf", "[Service]\nType=exec\nWatchdogSec=0\nExecStart=\nExecStart=/bin/sleep inf\n")
    sh("control", "systemctl daemon-reload; systemctl start kuryr-daemon")


@pytest.mark.usefixtures("spare_daemon")
@pytest.mark.parametrize("again", [False, True], ids=["install", "upgrade"])
def test_installing_starts_and_enables_nothing(again: bool) -> None:
    if again:
        sh("control", INSTALL)
    assert unit_property("control", "kuryr-daemon", "ActiveState") == "inactive"
    assert unit_property("control", "kuryr-daemon", "ExecMainStartTimestampMonotonic") == "0"
    assert unit_property("control", "kuryr-daemon", "UnitFileState") == "disabled"
    assert sh("control", "find /etc -path '/etc/cni/*' -name '*kuryr*'") == ""


@pytest.mark.usefixtures("running_spare_daemon")
def test_an_upgrade_restarts_a_running_daemon_and_keeps_its_state() -> None:
    before = unit_property("control", "kuryr-daemon", "InvocationID")
    write("/run/kuryr/state", "kept")
    sh("control", INSTALL)
    assert unit_property("control", "kuryr-daemon", "ActiveState") == "active"
    assert unit_property("control", "kuryr-daemon", "InvocationID") != before
    sh("control", "systemctl stop kuryr-daemon")
    assert sh("control", "cat /run/kuryr/state") == "kept"


@pytest.mark.usefixtures("running_spare_daemon")
def test_removal_stops_the_daemon() -> None:
    process = f"/proc/{unit_property('control', 'kuryr-daemon', 'MainPID')}"
    assert exists(process)
    sh("control", "dpkg --remove kuryr-daemon")
    assert not exists(process)


@pytest.mark.usefixtures("spare_daemon")
def test_removal_takes_the_file_that_a_daemon_wrote() -> None:
    write(CONFLIST, sh("node1", f"cat {CONFLIST}"))
    sh("control", "dpkg --remove kuryr-daemon")
    assert not exists(CONFLIST)


@pytest.mark.usefixtures("running_spare_daemon")
def test_a_removal_keeps_the_renewed_token_and_a_purge_takes_it() -> None:
    assert sh("control", "stat -c '%a %U' /var/lib/kuryr-daemon") == "700 root"
    sh("control", "touch /var/lib/kuryr-daemon/token-0; dpkg --remove kuryr-daemon")
    assert exists("/var/lib/kuryr-daemon/token-0")
    sh("control", "dpkg --purge kuryr-daemon")
    assert not exists("/var/lib/kuryr-daemon")


@pytest.mark.usefixtures("spare_daemon")
def test_removal_leaves_an_operators_file() -> None:
    own = '{"cniVersion": "1.0.0", "name": "kuryr", "plugins": [{"type": "kuryr-cni"}]}'
    write(CONFLIST, own)
    sh("control", "dpkg --purge kuryr-daemon")
    assert sh("control", f"cat {CONFLIST}") == own


@pytest.mark.usefixtures("spare_daemon")
@pytest.mark.parametrize("directory", ["/opt/cni/bin", "/usr/lib/cni", "/usr/bin"])
def test_the_plugin_runs_with_no_library_around(directory: str) -> None:
    answer = sh(
        "control",
        f"""
        empty=$(mktemp -d -p /var/tmp)
        trap 'rm -r "$empty"' EXIT
        cp {directory}/kuryr-cni "$empty"
        CNI_COMMAND=VERSION chroot "$empty" /kuryr-cni
        """,
        '{"cniVersion": "1.0.0"}',
    )
    assert "supportedVersions" in answer


def test_the_configuration_is_installed_for_root_and_the_controller_alone() -> None:
    # A root of its own, because the lab has replaced the file on every machine.
    mode, owner, group, kuryr_group = sh(
        "control",
        """
        root=$(mktemp -d -p /var/tmp)
        trap 'rm -r "$root"' EXIT
        mkdir -p "$root/var/lib/dpkg" "$root/etc"
        cp /etc/passwd /etc/group "$root/etc"
        dpkg --root "$root" --force-script-chrootless --force-depends \
            --install /lab/share/packages/kuryr-common.deb >&2
        stat -c '%a %u %g' "$root/etc/kuryr/kuryr.conf"
        getent group kuryr | cut -d: -f3
        """,
    ).split()
    assert (mode, owner, group) == ("640", "0", kuryr_group)


@pytest.mark.parametrize(
    ("machine", "path", "expected"),
    [
        ("control", "/var/log/kuryr", "750 kuryr:kuryr"),
        ("node1", "/var/log/kuryr", "750 kuryr:kuryr"),
        ("node1", "/run/kuryr", "700 root:root"),
        ("node1", "/opt/cni/bin/kuryr-cni", "755 root:root"),
    ],
)
def test_modes(machine: str, path: str, expected: str) -> None:
    assert sh(machine, f"stat -c '%a %U:%G' {path}") == expected


def test_the_python_kuryrs_names_work() -> None:
    assert unit_property("node1", "kuryr-cni.service", "Id") == "kuryr-daemon.service"
    assert sh("control", "readlink -f /usr/bin/kuryr-k8s-controller") == "/usr/bin/kuryr-controller"


def test_manifests_monitoring_man_pages_and_completion_are_installed() -> None:
    shared_files_are_installed("control", "kuryr-k8s-controller")


def test_the_controller_runs_as_kuryr_with_no_capability() -> None:
    pid = unit_property("control", "kuryr-controller", "MainPID")
    assert sh("control", f"ps -o user=,group= -p {pid}").split() == ["kuryr", "kuryr"]
    assert sh("control", f"grep CapBnd /proc/{pid}/status").split() == ["CapBnd:", "0" * 16]


def test_systemd_rates_the_controllers_exposure_2_or_better() -> None:
    verdict = sh("control", "systemd-analyze security --no-pager kuryr-controller.service").splitlines()[-1]
    score = re.search(r"kuryr-controller\.service: (\d+\.\d) ", verdict)
    assert score and float(score[1]) <= 2.0, verdict


@pytest.mark.packages
def test_an_upgrade_to_a_later_version_loses_no_packet(pods: Pods) -> None:
    # The same files under a later version, which the lab's own packages then replace again.
    repack = r"""
        cd "$(mktemp -d -p /var/tmp)"
        trap 'rm -r "$PWD"' EXIT
        for package in kuryr-common $unit; do
            dpkg-deb --raw-extract /lab/share/packages/$package.deb $package
            sed -Ei 's/^Version: .*/&+next/; s/(kuryr-common \(= [^)]*)/\1+next/' $package/DEBIAN/control
            dpkg-deb -Znone --build $package
        done
        dpkg --install *.deb
    """
    server, client = pods.start("server"), pods.start("client", "node2")
    pools.await_rest()
    with RunningPing(client, server.addresses[0]):
        for machine, service in SERVICES.items():
            before, settings = service.show("InvocationID"), sh(machine, "cat /etc/kuryr/kuryr.conf")
            sh(machine, f"unit={service.unit}{repack}")
            service.await_ready()
            assert sh(machine, f"dpkg-query --show {service.unit}").endswith("+next")
            assert service.show("InvocationID") != before
            assert sh(machine, "cat /etc/kuryr/kuryr.conf") == settings
    assert pods.start("later").pings(server.addresses[0])
    run(LAB.with_name("kuryr"), "install")


@pytest.mark.packages
def test_an_upgrade_and_a_removal_keep_the_configuration_and_a_purge_takes_it() -> None:
    with debs_purged():
        for machine in "control", "node1":
            ours = "/etc/kuryr/kuryr.conf", "/var/log/kuryr", "/usr/{bin,share}/kuryr*", PLUGIN, CONFLIST
            assert present(machine, *ours, "/var/lib/kuryr-{controller,daemon}") == []
            sh(machine, "test -e /etc/kuryr/ca.crt; id kuryr")
        sh("node1", "dpkg --install /lab/share/packages/kuryr-common.deb; echo '# mine' >>/etc/kuryr/kuryr.conf")
        for step in "--install /lab/share/packages/kuryr-common.deb", "--remove kuryr-common":
            sh("node1", f"dpkg {step}")
            assert sh("node1", "tail -n 1 /etc/kuryr/kuryr.conf") == "# mine"
        sh("node1", "dpkg --purge kuryr-common")
        assert present("node1", "/etc/kuryr/kuryr.conf") == []
