"""The check that a test has left nothing behind in Kubernetes, in OpenStack or on the nodes."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from support import policies, pools
from support.lab import NODES, at_once, attempt, cluster_id, kubectl, leftovers, neutron, octavia, slots, until
from support.services import is_vip_port

Objects = dict[str, list[dict[str, Any]]]

KINDS = "nodes,services,kuryrports,kuryrportpools,kuryrloadbalancers,kuryrnetworks,kuryrnetworkpolicies"


def has_octavia() -> bool:
    """An ML2/OVS lab has none until a test starts it."""
    return attempt("control", "systemctl -q is-active octavia").returncode == 0


def await_no_leak() -> None:
    """Waits until all that Kuryr still has belongs to a pool, a node or a Service that exists.

    The test's pods, Services and NetworkPolicies must have been deleted.
    """
    found = []

    def is_clean() -> bool:
        objects = defaultdict(list)
        for it in json.loads(kubectl(f"get {KINDS} -A -o json"))["items"]:
            objects[it["kind"]].append(it)
        found[:] = in_kubernetes(objects)
        if not found:
            checks = (
                *(on_node(node, objects) for node in NODES),
                ports_and_load_balancers(objects),
                other_resources(objects),
            )
            found[:] = [leak for leaks in at_once(*(partial(list, check) for check in checks)) for leak in leaks]
        return not found

    try:
        until(is_clean, "everything to be released", 150)
    except AssertionError as error:
        raise AssertionError(f"these are left: {found}") from error


def key(it: dict[str, Any]) -> str:
    return f"{it['metadata'].get('namespace')}/{it['metadata']['name']}"


def pooled_ports(objects: Objects) -> set[str]:
    return {port for pool in objects["KuryrPortPool"] for port in pool["spec"].get("ports", {})}


def in_kubernetes(objects: Objects) -> Iterator[str]:
    for kind in "KuryrPort", "KuryrNetwork", "KuryrNetworkPolicy":
        yield from (f"{kind} {key(it)}" for it in objects[kind])
    services = set(map(key, objects["Service"]))
    yield from (f"KuryrLoadBalancer {key(it)}" for it in objects["KuryrLoadBalancer"] if key(it) not in services)
    for pool in objects["KuryrPortPool"]:
        if pool.get("status", {}).get("inUse") or not pools.is_at_rest(pool):
            yield f"pool {pool['metadata']['name']}, with the status {pool.get('status')}"


def on_node(node: str, objects: Objects) -> Iterator[str]:
    yield from (f"{name} on {node}" for name in leftovers(node))
    for slot in slots(node):
        if slot["state"] != "parked" or slot["port"] not in pooled_ports(objects):
            yield f"the slot {slot} on {node}"


def listed(collection: str) -> list[dict[str, Any]]:
    fields = "fields=id&fields=name&fields=description&fields=device_owner"
    return neutron(f"{collection}?{fields}")[collection.replace("-", "_")]


def is_orphan(resource: dict[str, Any], objects: Objects) -> bool:
    """Kuryr describes what it makes as "kuryr cluster=ID KIND=NAME". What another cluster made is no orphan."""
    owners = {f"service={it['metadata']['uid']}" for it in objects["Service"]}
    owners |= {f"group=policy/{purpose}" for purpose in policies.SHARED_GROUPS} | {"group=nodes"}
    for node in objects["Node"]:
        owners |= {f"node={node['metadata']['name']}", f"group=policy/base/{node['metadata']['name']}"}
    words = resource["description"].split()
    return words[:2] == ["kuryr", f"cluster={cluster_id()}"] and words[2] not in owners


def ports_and_load_balancers(objects: Objects) -> Iterator[str]:
    load_balancers = octavia("loadbalancers")["loadbalancers"] if has_octavia() else []
    yield from (f"load balancer {it['name']}" for it in load_balancers if is_orphan(it, objects))
    vip_ports = {f"ovn-lb-vip-{it['id']}" for it in load_balancers}
    for port in listed("ports"):
        is_of_no_pool = port["device_owner"] == "compute:kuryr" and port["id"] not in pooled_ports(objects)
        is_of_no_node = port["device_owner"] == "compute:kuryr-node" and is_orphan(port, objects)
        is_of_no_load_balancer = is_vip_port(port) and port["name"] not in vip_ports
        if is_of_no_pool or is_of_no_node or is_of_no_load_balancer or port["device_owner"] == "compute:kuryr-borrowed":
            yield f"port {port}"


def other_resources(objects: Objects) -> Iterator[str]:
    for collection in "security-groups", "networks", "floatingips":
        yield from (f"{collection} {it}" for it in listed(collection) if is_orphan(it, objects))
