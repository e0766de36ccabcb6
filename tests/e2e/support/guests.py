"""Pods on the nodes that are QEMU guests, and the Neutron port and trunk of the guest `nested`."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from typing import Any

import pytest

from support.lab import LAB, Service, kubectl, neutron, sh, until
from support.pods import SERVE, Host, Pods, template
from support.services import is_vip_port

Json = dict[str, Any]

# Between tests the controller has no driver that suits the guest `nested`, so it must not try to give it ports.
NESTED_NODE = pytest.mark.without("pools", "services")


def mixed(bare_metal: str = "noop", vlan: str = "noop") -> str:
    """Returns settings under which a node's label chooses its driver. Takes the pool driver of each kind of node."""
    mapping = f"neutron-vif:{bare_metal},nested-vlan:{vlan},nested-macvlan:noop"
    sizes = "ports_pool_min = 3\nports_pool_batch = 3"
    return f"[kubernetes]\nvif_pool_driver = multi_pool\n[vif_pool]\nvif_pool_mapping = {mapping}\n{sizes}\n"


def daemon_of(guest: str) -> Service:
    return Service(guest, "kuryr-daemon", 8090)


@contextlib.contextmanager
def booted(guest: str) -> Iterator[None]:
    try:
        subprocess.run([LAB, "qemu", "start", guest], check=True, stdin=subprocess.DEVNULL, timeout=300)
        # `nested` is not ready until the controller has told it that it needs no Open vSwitch.
        until(lambda: kubectl(f"get kuryrnode {guest} --ignore-not-found"), f"the daemon on {guest}")
        if guest != "nested":
            daemon_of(guest).await_ready()
        yield
    finally:
        subprocess.run([LAB, "qemu", "stop", guest], check=True, stdin=subprocess.DEVNULL, timeout=180)


def use_driver(driver: str) -> None:
    """Labels the guest `nested` with this VIF driver."""
    kubectl(f"label --overwrite node nested pod_vif={driver}")


def parent() -> Json:
    (port,) = neutron("ports?device_id=qemu-nested")["ports"]
    return port


def trunk() -> Json:
    (found,) = neutron("trunks?name=nested")["trunks"]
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


def link_of(host: Host, name: str = "eth0") -> Json:
    (link,) = json.loads(host.run(f"ip -j -d address show {name}"))
    return link


class Guest:
    """A guest has no kubelet, so a pod that is only created gets its port and no sandbox."""

    def __init__(self, name: str, pods: Pods, undo: contextlib.ExitStack) -> None:
        self.name, self.pods, self.undo = name, pods, undo
        self.created: set[str] = set()

    def create(self, *names: str, annotations: dict[str, str] | None = None, **labels: str) -> None:
        """Creates the pods in one request."""
        common = {"apiVersion": "v1", "kind": "Pod", "spec": template(node=self.name)}
        items = [{**common, "metadata": {"name": name, "labels": labels, "annotations": annotations}} for name in names]
        self.pods.kubectl(
            "create --validate=false -f -", json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )
        self.created.update(names)

    def delete(self, *names: str) -> None:
        """Deletes the pods in one request. They must have no sandbox."""
        self.created.difference_update(names)
        self.pods.kubectl(f"delete pods {' '.join(names)} --force --grace-period 0 --wait=false")

    def plug(self, name: str) -> Host:
        result = json.loads(sh("control", f"/lab/guest/bare-pod start {self.pods.namespace} {name}"))
        addresses = sorted((entry["address"].split("/")[0] for entry in result["ips"]), key=lambda it: ":" in it)
        return Host(self.name, f"ip netns exec {self.pods.namespace}.{name}", addresses)

    def start(self, name: str, script: str = SERVE, **labels: str) -> Host:
        """Starts a pod, and waits until its script listens on a port."""
        self.create(name, **labels)
        host = self.plug(name)
        if script:
            host.spawn(self.undo, f"{self.pods.namespace}-{name}", script)
            until(lambda: host.run("ss -Hl --tcp --sctp"), f"{name} to listen")
        return host

    def stop(self, name: str) -> None:
        self.created.remove(name)
        sh("control", f"/lab/guest/bare-pod stop {self.pods.namespace} {name}")

    def close(self) -> None:
        for name in sorted(self.created):
            self.stop(name)
        assert daemon_of(self.name).show("NRestarts") == "0"
        assert sh(self.name, "find /run/kuryr -path '*/attachments/*'") == ""
