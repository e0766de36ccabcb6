"""What the RPMs promise, tried with rpm on the lab's machines. Those run Debian, so this says nothing of SELinux."""

import pytest
from support import pools, rpms
from support.installs import (
    CONFLIST,
    PLUGIN,
    SAVED,
    configure_as_deployed,
    debs_purged,
    namespace,
    only,
    pod_test,
    present,
    run,
    shared_files_are_installed,
)
from support.lab import CONF, SERVICES, Service, attempt, sh, write
from support.leaks import await_no_leak
from support.pods import RunningPing

pytestmark = [pytest.mark.packages, pytest.mark.usefixtures("bare")]

PRESET = "/etc/systemd/system-preset/99-default-disable.preset"
OLD = {"kuryr-controller": ("controller", "kuryr-controller"), "kuryr-daemon": ("cni", "kuryr-cni")}
ONE_OF_EACH = pytest.mark.parametrize("service", [SERVICES["control"], SERVICES["node1"]], ids=lambda it: it.unit)


@pytest.fixture(scope="module")
def with_rpm(tmp_path_factory):
    rpms.prepare(tmp_path_factory.mktemp("rpms"))
    with debs_purged():
        for machine in SERVICES:
            sh(machine, "dpkg --install --skip-same-version /lab/share/rpms/*.deb")
            rpms.install(machine, "system", options="--replacepkgs")
            # Enterprise Linux has such a file. Without one, systemd's default is to enable.
            write(machine, PRESET, "disable *\n")
        yield
        for machine in SERVICES:
            sh(machine, f"rm {PRESET}")


@pytest.fixture
def bare(with_rpm):
    """Leaves nothing of Kuryr on the machines except its user account."""
    for machine in SERVICES:
        sh(machine, "rm -rf /etc/kuryr /var/log/kuryr")
    yield
    for machine in SERVICES:
        rpms.erase(machine)
        sh(machine, "systemctl daemon-reload")


def deploy(service: Service) -> None:
    rpms.install(service.machine, "kuryr-common", service.unit)
    configure_as_deployed(service.machine)
    service.systemctl("enable --now")
    service.await_ready()


def state(service: Service) -> tuple[str, str]:
    return service.show("UnitFileState"), service.show("ActiveState")


def test_the_source_package_has_both_tarballs():
    files = run("rpm", "--query", "--list", "--package", only("kuryr-*.src.rpm")).split()
    version = run("rpm", "--query", "--queryformat", "%{VERSION}", "--package", only("kuryr-*.src.rpm"))
    assert {f"kuryr-{version}.tar.gz", f"kuryr-{version}-vendor.tar.gz", "kuryr.spec"} <= set(files)


def test_the_packages_run_the_pod_test_and_an_upgrade_loses_no_packet():
    for service in SERVICES.values():
        deploy(service)
    with namespace() as pods:
        pod_test(pods)
        pools.await_rest()
        with RunningPing(pods.running("on-node1"), pods.running("on-node2").addresses[0]):
            for machine, service in SERVICES.items():
                before = service.show("InvocationID")
                rpms.upgrade(machine, "kuryr-common", service.unit)
                service.await_ready()
                assert service.show("InvocationID") != before
                assert state(service) == ("enabled", "active")
                sh(machine, f"cmp {CONF} {SAVED}/kuryr.conf")
        assert pods.start("later").pings(pods.running("on-node1").addresses[0])
    await_no_leak()


@ONE_OF_EACH
def test_neither_an_install_nor_an_upgrade_starts_or_enables_anything(service):
    for step in rpms.install, rpms.upgrade:
        step(service.machine, "kuryr-common", service.unit)
        assert state(service) == ("disabled", "inactive")


@ONE_OF_EACH
def test_manifests_monitoring_man_pages_and_completion_are_installed(service):
    rpms.install(service.machine, "kuryr-common", service.unit)
    shared_files_are_installed(service.machine, service.unit)


def test_a_service_cannot_be_installed_without_kuryrctl():
    refusal = attempt("node1", "rpm --install /lab/share/rpms/kuryr-daemon.rpm")
    assert refusal.returncode != 0 and "kuryr-common" in refusal.stderr


def test_the_account_is_made_before_the_files_that_belong_to_it(undo):
    # The lab's saved credentials belong to the present ids.
    user, group = sh("node2", "id -u kuryr; id -g kuryr").split()
    undo.callback(sh, "node2", f"groupmod -g {group} kuryr; usermod -u {user} kuryr")
    sh("node2", "userdel kuryr; ! getent group kuryr")
    rpms.install("node2", "kuryr-common")
    modes = sh("node2", f"stat -c '%a %U:%G' {CONF} /var/log/kuryr").splitlines()
    assert modes == ["640 root:kuryr", "750 kuryr:kuryr"]
    assert sh("node2", "getent passwd kuryr").split(":")[5] == "/var/lib/kuryr"


@ONE_OF_EACH
def test_removal_leaves_only_the_edited_configuration_and_the_credentials(service):
    machine = service.machine
    deploy(service)
    process = f"/proc/{service.show('MainPID')}"
    assert present(machine, CONFLIST) or machine == "control"
    rpms.erase(machine)
    units = "/etc/systemd/system/{,*/}kuryr-{controller,daemon,cni}.service"
    directories = "/usr/{bin,share,libexec}/kuryr*", f"/var/lib/{service.unit}"
    assert present(machine, process, units, CONF, CONFLIST, PLUGIN, *directories) == []
    sh(machine, f"cmp {CONF}.rpmsave {SAVED}/kuryr.conf; test -e /etc/kuryr/ca.crt")


def test_removal_leaves_an_operators_cni_configuration(undo):
    own = '{"cniVersion": "1.0.0", "name": "kuryr", "plugins": [{"type": "kuryr-cni"}]}'
    undo.callback(sh, "node1", f"rm {CONFLIST}")
    rpms.install("node1", "kuryr-common", "kuryr-daemon")
    write("node1", CONFLIST, own)
    rpms.erase("node1")
    assert sh("node1", f"cat {CONFLIST}") == own


@ONE_OF_EACH
@pytest.mark.parametrize("enabled", ["enabled", "disabled"])
@pytest.mark.parametrize("active", ["active", "inactive"])
def test_rdos_packages_are_replaced_and_their_units_go_on_as_they_were(service, enabled, active):
    machine, (old_package, old_unit) = service.machine, OLD[service.unit]
    rpms.install(machine, f"{rpms.PYTHON_KURYR}-common", f"{rpms.PYTHON_KURYR}-{old_package}")
    sh(machine, f"cp -a {SAVED}/* /etc/kuryr; echo kept >/var/log/kuryr/old.log; systemctl daemon-reload")
    sh(
        machine,
        f"systemctl {enabled[:-1]} {old_unit}; systemctl {'start' if active == 'active' else 'stop'} {old_unit}",
    )
    old = Service(machine, old_unit, service.port)
    account, old_process = sh(machine, "getent passwd kuryr"), f"/proc/{old.show('MainPID')}"

    rpms.install(machine, "kuryr-common", service.unit)

    assert rpms.installed(machine) == {"kuryr-common", service.unit}
    assert state(service) == (enabled, active)
    assert (old.show("Id"), old.show("MainPID")) == (f"{service.unit}.service", service.show("MainPID"))
    wanted = present(machine, "/etc/systemd/system/multi-user.target.wants/kuryr*")
    assert [path.rsplit("/")[-1] for path in wanted] == [f"{service.unit}.service"] * (enabled == "enabled")
    assert present(machine, old_process, "/var/lib/rpm-state/kuryr") == []
    assert sh(machine, "getent passwd kuryr") == account
    sh(machine, f"cmp {CONF} {SAVED}/kuryr.conf; test -e {CONF}.rpmnew -a -e /var/log/kuryr/old.log")
    if active == "active":
        service.await_ready()
        assert sh(machine, f"readlink /proc/{service.show('MainPID')}/exe") == f"/usr/bin/{service.unit}"
