"""For the tests that put another kind of install in the place of the deployed Debian packages."""

import contextlib
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

from support.features import await_steady_state
from support.lab import LAB, NODES, SERVICES, kubectl, neutron, nodes_are_clean, pod_ports, sh, until
from support.pods import MTU, Pods

ROOT = Path(__file__).parents[3]
PACKAGES = ROOT / "target" / "packages"
CONFLIST = "/etc/cni/net.d/10-kuryr.conflist"
PLUGIN = "/opt/cni/bin/kuryr-cni"
# Each machine's /etc/kuryr, as the lab configured it.
SAVED = "/root/etc-kuryr"


def run(*command: str | Path) -> str:
    """Runs a command on the host, outside the lab."""
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def only(pattern: str) -> Path:
    found = list(PACKAGES.glob(pattern))
    assert len(found) == 1, f"{PACKAGES} must hold one {pattern}: run 'make test-packages'"
    return found[0]


def present(machine: str, *paths: str) -> list[str]:
    """Returns the paths that exist. They may be shell patterns."""
    return sh(machine, f"ls -d {' '.join(paths)} 2>/dev/null || true").split()


def shared_files_are_installed(machine: str, program: str) -> None:
    for directory in "helm", "helm/manifests", "helm/templates", "kubernetes", "monitoring", "traefik":
        shipped = sorted(path.name for path in (ROOT / "etc/kuryr" / directory).iterdir())
        assert sorted(sh(machine, f"ls /usr/share/kuryr/{directory}").split()) == shipped
    for page in "man1/kuryrctl.1", "man5/kuryr.conf.5", f"man8/{program}.8":
        assert ".SH NAME" in sh(machine, f"zcat /usr/share/man/{page}.gz")
    assert "kuryrctl" in sh(machine, ". /usr/share/bash-completion/completions/kuryrctl; complete -p")
    assert len(present(machine, "/usr/share/zsh/*/_kuryrctl", "/usr/share/fish/*/kuryrctl.fish")) == 2


@contextlib.contextmanager
def debs_purged() -> Iterator[None]:
    await_steady_state()
    for machine, service in SERVICES.items():
        sh(machine, f"cp -aT /etc/kuryr {SAVED}; dpkg --purge {service.unit} kuryr-common")
    try:
        yield
    finally:
        for machine in SERVICES:
            sh(machine, f"rm -rf /etc/kuryr {SAVED}")
        run(LAB.with_name("kuryr"), "deploy")


def configure_as_deployed(machine: str) -> None:
    sh(machine, f"cp -aT {SAVED} /etc/kuryr")


@contextlib.contextmanager
def namespace() -> Iterator[Pods]:
    """Like the fixture `pods`, but it does not assume that Kuryr runs under systemd."""
    pods = Pods(f"test-{uuid.uuid4().hex[:8]}")
    kubectl(f"create namespace {pods.namespace}")
    pods.kubectl("wait --for create serviceaccount/default")
    try:
        yield pods
    finally:
        pods.kubectl("delete pods,services --all --grace-period 1 --timeout 90s")
        kubectl(f"delete namespace {pods.namespace} --wait=false")
    until(lambda: not pods.kubectl("get kuryrports -o name"), "the KuryrPorts to go")


def nothing_is_left() -> None:
    until(lambda: not pod_ports(), "the Neutron ports to go")
    until(nodes_are_clean, "the links, bridge ports and state files to go")


def pod_test(pods: Pods) -> None:
    """Checks that a pod on each node is a Neutron port, and that they exchange full-size packets in both families."""
    one, other = (pods.start(f"on-{node}", node) for node in NODES)
    for source, target in (one, other), (other, one):
        assert [":" in address for address in target.addresses] == [False, True]
        for address in target.addresses:
            assert source.pings(address, MTU), (source, address)
            assert source.echoes(address), (source, address)
    port = neutron(f"ports/{pods.interface('on-node1')['port_id']}")["port"]
    assert {fixed["ip_address"] for fixed in port["fixed_ips"]} == set(one.addresses)
    assert pods.events() == []
