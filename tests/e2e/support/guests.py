"""The nodes that are QEMU guests: their pods, their Neutron ports and trunks, and the tenant whose VMs they can be."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from support.lab import LAB, NODES, SHARE, Service, kubectl, neutron, sh, until, vm
from support.pods import SERVE, Host, Pods, template
from support.services import is_vip_port

Json = dict[str, Any]

# Between tests the controller has no driver that suits the guest `nested`, so it must not try to give it ports.
NESTED_NODE = pytest.mark.without("pools", "services")
# Seconds to wait for an emulated kubelet.
PATIENCE = 240
# A container with this hook does not stop before the test ends.
LINGER = "touch /tmp/lingering; while [ -e /tmp/lingering ]; do sleep 2; done"
LINGERING = {"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", LINGER]}}}}
LINGERING_FILES = "/run/containerd/io.containerd.runtime.v2.task/k8s.io/*/rootfs/tmp/lingering"


def mixed(bare_metal: str = "noop", vlan: str = "noop") -> str:
    """Returns settings under which a node's label chooses its driver. Takes the pool driver of each kind of node."""
    mapping = f"neutron-vif:{bare_metal},nested-vlan:{vlan},nested-macvlan:noop"
    sizes = "ports_pool_min = 3\nports_pool_batch = 3"
    return f"[kubernetes]\nvif_pool_driver = multi_pool\n[vif_pool]\nvif_pool_mapping = {mapping}\n{sizes}\n"


def daemon_of(guest: str) -> Service:
    return Service(guest, "kuryr-daemon", 8090)


def qemu(action: str, guest: str) -> None:
    subprocess.run([LAB, "qemu", action, guest], check=True, stdin=subprocess.DEVNULL, timeout=600)


@contextlib.contextmanager
def booted(guest: str) -> Iterator[None]:
    """Boots a guest on a lab where Kuryr is deployed."""
    try:
        qemu("start", guest)
        # `nested` is not ready until the controller has told it that it needs no Open vSwitch.
        until(lambda: kubectl(f"get kuryrnode {guest} --ignore-not-found"), f"the daemon on {guest}", PATIENCE)
        if guest != "nested":
            daemon_of(guest).await_ready()
        yield
    finally:
        qemu("stop", guest)


def import_image(guest: str, archive: Path) -> None:
    with archive.open("rb") as file:
        command = [LAB, "on", guest, "ctr", "-n", "k8s.io", "images", "import", "-"]
        subprocess.run(command, check=True, stdin=file, timeout=600)


class TenantCluster:
    """A cluster as Cluster API leaves it: its only Nodes are VMs of a plain tenant, and it has no CNI.

    It needs a lab booted with LAB_EMPTY=1 and LAB_EXTRAS=1, whose own nodes leave Kubernetes for good.
    """

    # On the lab's machines.
    CLOUDS = "/lab/share/tenant-clouds.yaml"

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.undo = undo
        sh("control", "/lab/guest/tenant")
        for node in NODES:
            sh(node, "/lab/guest/hypervisor")
        self.ids = dict(line.split("=") for line in (SHARE / "tenant.env").read_text().split())

    def add_node(self, guest: str, *images: Path) -> Host:
        """Boots `nested` or `nested2`, and returns when it has the images and its Node exists."""
        self.undo.callback(qemu, "stop", guest)
        qemu("start", guest)
        for image in images:
            import_image(guest, image)
        return Host(guest, "", [entry["ip_address"] for entry in parent(guest)["fixed_ips"]])

    def delete_vm(self, guest: str) -> None:
        """Powers the guest off and unbinds its port, as Nova does. Its Node, trunk and port stay."""
        qemu("delete", guest)

    def add_server(self, name: str, on: str = "node2") -> Host:
        """Makes a stand-in VM on the nodes' network. It answers pings, and echoes on port 8080, for any caller."""
        self.undo.callback(vm, "remove", name, on)
        server = Host(on, f"ip netns exec {name}", vm("add", name, on))
        server.spawn(self.undo, f"server-{name}", SERVE)
        until(lambda: server.run("ss -Hlt"), f"{name} to listen")
        return server


def use_driver(driver: str) -> None:
    """Labels the guest `nested` with this VIF driver."""
    kubectl(f"label --overwrite node nested pod_vif={driver}")


def parent(guest: str = "nested") -> Json:
    (port,) = neutron(f"ports?name={guest}-0")["ports"]
    return port


def trunk(guest: str = "nested") -> Json:
    (found,) = neutron(f"trunks?port_id={parent(guest)['id']}")["trunks"]
    return found


def vlans() -> dict[str, int]:
    """Returns the VLAN id of each subport, by port id."""
    return {it["port_id"]: it["segmentation_id"] for it in trunk()["sub_ports"]}


def paired() -> set[str]:
    """Returns the parent port's allowed addresses, without those from which the node itself forwards."""
    return {pair["ip_address"] for pair in parent()["allowed_address_pairs"]} - forwarding_addresses()


def forwarding_addresses() -> set[str]:
    own = neutron("ports?device_owner=compute:kuryr-node&device_id=node=nested")["ports"]
    return {entry["ip_address"] for port in own for entry in port["fixed_ips"]}


def kuryr_ports() -> set[str]:
    """Returns the pods' port ids.

    A subport's device owner changes when it is attached, and again when it is detached.
    """
    found = neutron("ports?fields=id&fields=name&fields=device_owner")["ports"]
    owned = [port for port in found if port["device_owner"] in ("compute:kuryr", "trunk:subport", "")]
    return {port["id"] for port in owned if not is_vip_port(port)}


def await_nothing_left() -> None:
    until(lambda: not vlans(), "the subports to be detached")
    until(lambda: not paired(), "the address pairs to go")
    until(lambda: not kuryr_ports(), "the ports to go")


def kind_on_own_network() -> str:
    """Returns the kind of link that a pod gets with nested-macvlan on this lab's release of Neutron."""
    return "ipvlan" if (SHARE / "release").read_text().strip() == "newest" else "macvlan"


def link_of(host: Host, name: str = "eth0") -> Json:
    (link,) = json.loads(host.run(f"ip -j -d address show {name}"))
    return link


class Guest:
    """Pods on a guest."""

    def __init__(self, name: str, pods: Pods, undo: contextlib.ExitStack) -> None:
        self.name, self.pods = name, pods
        attachments = "find /run/kuryr -path '*/attachments/*'"
        undo.callback(until, lambda: not sh(name, attachments), f"the attachments on {name} to go", PATIENCE)

    def spec(self, script: str = SERVE, **container: Any) -> Json:
        """Without a script, the pod only sleeps."""
        spec = template(script or "exec sleep inf", self.name, terminationGracePeriodSeconds=600)
        spec["containers"][0] |= container
        return spec

    def create(
        self, *names: str, spec: Json | None = None, annotations: dict[str, str] | None = None, **labels: str
    ) -> None:
        """Creates the pods in one request."""
        common = {"apiVersion": "v1", "kind": "Pod", "spec": spec or self.spec("")}
        items = [{**common, "metadata": {"name": name, "labels": labels, "annotations": annotations}} for name in names]
        self.pods.kubectl(
            "create --validate=false -f -", json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )

    def running(self, name: str) -> Host:
        def phase() -> str | None:
            return (pod := self.pods.get(name)) and pod["status"]["phase"]

        until(lambda: phase() == "Running", f"{name} to run", PATIENCE, pause=1)
        return self.pods.running(name)

    def start(self, name: str, script: str = SERVE, container: Json | None = None, **labels: str) -> Host:
        """Starts a pod, and waits until its script listens on a port."""
        self.create(name, spec=self.spec(script, **container or {}), **labels)
        host = self.running(name)
        if script:
            until(lambda: host.run("ss -Hl --tcp --sctp"), f"{name} to listen")
        return host

    def stop(self, name: str) -> None:
        """Deletes the pod, and waits until kubelet has removed it."""
        self.pods.kubectl(f"delete pod {name}")

    def delete(self, *names: str) -> None:
        """Deletes the pods by force, in one request."""
        self.pods.kubectl(f"delete pods {' '.join(names)} --force --grace-period 0 --wait=false")

    def linger(self, name: str) -> None:
        """Starts to delete a LINGERING pod. Its sandbox then stays, even if the pod is deleted by force."""
        self.pods.kubectl(f"delete pod {name} --wait=false")
        until(lambda: sh(self.name, f"compgen -G '{LINGERING_FILES}' || true"), f"the hook of {name}", PATIENCE)

    def close(self) -> None:
        sh(self.name, f"rm -f {LINGERING_FILES}")
        assert daemon_of(self.name).show("NRestarts") == "0"
