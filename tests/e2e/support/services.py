"""Services in a test's own namespace, and their load balancers in Octavia."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from support.lab import kubectl, neutron, octavia, sh, until
from support.pods import SERVE, Host, Pods, template

NODE_ADDRESSES = {"node1": ["192.0.2.11", "2001:db8::11"], "node2": ["192.0.2.12", "2001:db8::12"]}
OTHER_PROXY = "service.kubernetes.io/service-proxy-name"
TRANSLATE = "kuryr.openstack.org/translate-cluster-ips"
NO_LOAD_BALANCER = {"annotations": {"kuryr.openstack.org/load-balancer": "false"}}
DUAL = {"ipFamilyPolicy": "RequireDualStack"}
TCP_AND_UDP = [{"name": it.lower(), "port": 80, "targetPort": 8080, "protocol": it} for it in ("TCP", "UDP")]
# A machine on the nodes' network that is no node.
NEIGHBOUR = Host("control", "", ["192.0.2.10", "2001:db8::10"])
WEB = [{"port": 80, "targetPort": 8080}]
TELL_THE_CLIENT = "exec socat TCP4-LISTEN:8080,fork,reuseaddr SYSTEM:'echo $SOCAT_PEERADDR'"


def answer(word: str, port: int = 8080) -> str:
    """A script that answers TCP and UDP with the word."""
    udp = f"socat UDP6-RECVFROM:{port},fork,ipv6only=0 SYSTEM:'read line; echo {word}'"
    return f"{udp} & socat TCP6-LISTEN:{port},fork,reuseaddr,ipv6only=0 EXEC:'echo {word}'"


def node(name: str) -> Host:
    return Host(name, "", NODE_ADDRESSES[name])


def node_interface(name: str) -> dict[str, Any]:
    return json.loads(kubectl(f"get kuryrnode {name} -o json")).get("status", {}).get("uplink", {})


def node_services(name: str) -> dict[str, Any]:
    return json.loads(kubectl(f"get kuryrnode {name} -o json")).get("status", {}).get("services", {})


@contextlib.contextmanager
def octavia_stopped() -> Iterator[None]:
    sh("control", "systemctl stop octavia")
    try:
        yield
    finally:
        sh("control", "/lab/guest/octavia start")


def load_balancers(name: str = "") -> list[dict[str, Any]]:
    return octavia(f"loadbalancers?name={name}" if name else "loadbalancers")["loadbalancers"]


def floating_ips() -> list[dict[str, Any]]:
    return neutron("floatingips")["floatingips"]


def is_vip_port(port: dict[str, Any]) -> bool:
    """Neutron's database allows a port to have no name."""
    return (port["name"] or "").startswith("ovn-lb-vip")


def vip_ports() -> list[str]:
    return [port["name"] for port in neutron("ports?fields=name")["ports"] if is_vip_port(port)]


def set_status(table: str, key: str, status: str) -> None:
    """Writes to Octavia's database, because no API call sets a provisioning status."""
    sh("control", f"""mariadb octavia -e "update {table} set provisioning_status = '{status}' where id = '{key}'" """)


@contextlib.contextmanager
def api_service_withheld() -> Iterator[None]:
    """Takes default/kubernetes away from Kuryr. It cannot be deleted, so it is labelled for another proxy."""
    kubectl(f"label service kubernetes {OTHER_PROXY}=other")
    try:
        until(lambda: not kubectl("get kuryrloadbalancers -o name"), "the API's load balancer to go")
        yield
    finally:
        kubectl(f"label service kubernetes {OTHER_PROXY}-")


class Services:
    def __init__(self, pods: Pods) -> None:
        self.pods = pods

    def backend(self, name: str, on: str = "node1", script: str = "", role: str = "web", **spec: Any) -> None:
        """Creates a pod that answers with its name. `container` adds to its container, and the rest to its spec."""
        container = spec.pop("container", {})
        pod = template(script or answer(name), on, **spec)
        pod["containers"][0] |= container
        self.pods.apply("v1", "Pod", name, pod, labels={"role": role})

    def load_balancer_client(self, name: str = "client", on: str = "node2") -> Host:
        """Starts a pod whose calls to cluster IPs its node leaves to the load balancers."""
        self.pods.apply("v1", "Pod", name, template(SERVE, on), annotations={TRANSLATE: "false"})
        return self.pods.running(name)

    def create(self, name: str = "web", metadata: dict[str, Any] | None = None, **spec: Any) -> dict[str, Any]:
        """Returns the spec as the API server completed it."""
        self.pods.apply("v1", "Service", name, {"selector": {"role": name}, "ports": WEB, **spec}, **metadata or {})
        return self.pods.get(name, "service")["spec"]

    def change(self, name: str = "web", **spec: Any) -> None:
        self.pods.kubectl(f"patch service {name} --type merge --patch-file /dev/stdin", json.dumps({"spec": spec}))

    def set_endpoints(self, *addresses: str, name: str = "web", port: int = 8080, **conditions: bool) -> None:
        """Writes the EndpointSlice of a Service that has no selector."""
        body = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": [{"port": port}],
            "endpoints": [{"addresses": [address], "conditions": conditions} for address in addresses],
        }
        self.pods.kubectl("apply --validate=false -f -", json.dumps(body))

    def start_dns(self) -> None:
        sh("control", f"/lab/guest/coredns {self.pods.namespace}")

    def status(self, name: str = "web") -> dict[str, Any]:
        return (self.pods.get(name, "kuryrloadbalancer") or {}).get("status", {})

    def settled(self, name: str = "web", **waiting: float) -> dict[str, Any]:
        return until(lambda: (status := self.status(name)).get("settled") and status, f"{name} to settle", **waiting)

    def load_balancers(self, name: str = "web") -> list[dict[str, Any]]:
        return load_balancers(f"{self.pods.namespace}/{name}")

    def children(self, kind: str, name: str = "web") -> list[dict[str, Any]]:
        return [it for one in self.load_balancers(name) for it in octavia(f"{kind}?load_balancer_id={one['id']}")[kind]]

    def await_members(self, *addresses: str, name: str = "web") -> list[dict[str, Any]]:
        """Waits until the KuryrLoadBalancer has these members. Returns Octavia's members, which must be the same."""

        def has_them() -> bool:
            status = self.status(name)
            return "settled" in status and {member["ip"] for member in status["members"]} == set(addresses)

        until(has_them, f"{name} to have the members {addresses}")
        members = [
            it for pool in self.children("pools", name) for it in octavia(f"pools/{pool['id']}/members")["members"]
        ]
        assert {member["address"] for member in members} == set(addresses)
        return members

    def ingress(self, name: str = "web") -> list[str]:
        entries = self.pods.get(name, "service")["status"].get("loadBalancer", {}).get("ingress", [])
        return [entry.get("ip") or entry["hostname"] for entry in entries]

    def await_event(self, reason: str, words: str) -> None:
        until(lambda: any(words in text for text in self.pods.events(reason)), f"an Event {reason} with '{words}'")

    def clear(self) -> None:
        """Deletes the Services, and checks that nothing of them is left."""
        self.pods.kubectl("delete services --all")
        until(lambda: not self.pods.kubectl("get kuryrloadbalancers -o name"), "the KuryrLoadBalancers to go")
        until(lambda: all(it["name"] == "default/kubernetes" for it in load_balancers()), "the load balancers to go")
        until(lambda: len(vip_ports()) <= 1, "the load balancers' ports to go")
        assert [ip for ip in floating_ips() if ip["description"].startswith("kuryr")] == []
