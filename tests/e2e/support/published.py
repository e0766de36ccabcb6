"""Services of type LoadBalancer: their annotations, their floating IPs, and the nodes as their members."""

import json
from typing import Any

from support.lab import NODES, kubectl, until
from support.pods import Host
from support.services import Services, floating_ips

PREFIX = "loadbalancer.openstack.org/"
# Answers TCP and UDP with the client's address.
TELL_THE_CLIENT = (
    "socat UDP4-RECVFROM:8080,fork SYSTEM:'read line; echo $SOCAT_PEERADDR' &"
    " exec socat TCP4-LISTEN:8080,fork,reuseaddr SYSTEM:'echo $SOCAT_PEERADDR'"
)


def annotations(**values: str | None) -> dict[str, Any]:
    """Returns metadata with cloud-provider-openstack's annotations. An underscore in a name stands for a hyphen."""
    return {"annotations": {PREFIX + name.replace("_", "-"): value for name, value in values.items()}}


def annotate(services: Services, name: str = "web", **values: str | None) -> None:
    patch = json.dumps({"metadata": annotations(**values)})
    services.pods.kubectl(f"patch service {name} --type merge --patch-file /dev/stdin", patch)


def forwarding_address(node: str) -> str:
    return kubectl(f"get kuryrnode {node} -o jsonpath={{.spec.uplink.subnets[0].forwardingAddress}}")


def await_nodes(services: Services, *nodes: str, name: str = "web") -> list[dict[str, Any]]:
    """Waits until these nodes, or else all, are the members."""
    return services.await_members(*map(forwarding_address, nodes or NODES), name=name)


def address_of(services: Services, name: str = "web") -> str:
    (address,) = until(lambda: services.ingress(name), f"the address of {name}")
    return address


def publish(services: Services, name: str = "web", metadata: dict[str, Any] | None = None, **spec: Any) -> str:
    services.create(name, metadata, type="LoadBalancer", **{"selector": {"role": "web"}, **spec})
    return address_of(services, name)


def floating_ip(address: str) -> dict[str, Any] | None:
    return next((it for it in floating_ips() if it["floating_ip_address"] == address), None)


def second_client(outside: Host, undo: Any, address: str = "203.0.113.253") -> Host:
    """Returns another host on the public network."""
    node = Host(outside.machine, "", [])
    undo.callback(node.run, "ip netns del stranger; ovs-vsctl del-port br-ex stranger")
    node.run(f"""ip netns add stranger
        ip link add stranger up type veth peer eth0 netns stranger
        ip netns exec stranger ethtool -K eth0 tx off
        ip -n stranger address add {address}/24 dev eth0
        ip -n stranger link set eth0 up
        ovs-vsctl add-port br-ex stranger""")
    return Host(outside.machine, "ip netns exec stranger", [address])
