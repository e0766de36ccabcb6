"""What a connection and an endpoint's change cost on a node that serves many Services."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network

from calls import answer
from cluster import Json, Namespace, until

ENDPOINTS = 10
LANES = 4
CHANGES_A_SECOND = 20
# Addresses in the pod subnet that Neutron does not reach during a measurement. Nothing calls them.
UNUSED = IPv4Network("10.244.128.0/17")


def slices(space: Namespace) -> str:
    return f"/apis/discovery.k8s.io/v1/namespaces/{space.name}/endpointslices"


def endpoints(first: int) -> list[Json]:
    addresses = (UNUSED[1 + (first + n) % (UNUSED.num_addresses - 2)] for n in range(ENDPOINTS))
    return [{"addresses": [str(it)], "conditions": {"ready": True}, "nodeName": "node2"} for it in addresses]


def create(space: Namespace, number: int) -> None:
    """Creates a Service and its EndpointSlice, since two nodes cannot hold the pods of so many."""
    name = f"service-{number}"
    space.call("POST", f"{space.path}/services", {"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}})
    endpoint_slice = {
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8080}],
        "endpoints": endpoints(number * ENDPOINTS),
    }
    space.call("POST", slices(space), endpoint_slice)


def fill(space: Namespace, count: int, backends: Callable[[], float]) -> Json:
    """`backends` tells how many backends node1 has in its table."""
    wanted, began = backends() + count * ENDPOINTS, time.time()
    with ThreadPoolExecutor(LANES) as lanes:
        list(lanes.map(lambda number: create(space, number), range(count)))
    until(lambda: backends() >= wanted or None, "node1 to serve all Services")
    return {"services": count, "took_s": time.time() - began}


def change(space: Namespace, count: int, syncs: Callable[[], float]) -> Json:
    """Replaces one endpoint of a Service again and again. `syncs` tells how often node1 has updated its table."""
    create(space, 0)
    before, due = syncs(), time.time()
    for number in range(1, count + 1):
        due += 1 / CHANGES_A_SECOND
        time.sleep(max(0, due - time.time()))
        space.call("PATCH", f"{slices(space)}/service-0", {"endpoints": endpoints(number)})
    space.call("DELETE", f"{space.path}/services/service-0")
    return {"changes": count, "syncs": syncs() - before}


def connect(space: Namespace, count: int, settle: Callable[[], bool]) -> Json:
    names = [f"backend-{n}" for n in range(ENDPOINTS)]
    for name in names:
        space.start(name, answer(8080), "node2", role="backend", as_node=True)
    space.ready(*names)
    spec = {"selector": {"role": "backend"}, "ports": [{"port": 8080}]}
    service = json.loads(space.call("POST", f"{space.path}/services", {"metadata": {"name": "web"}, "spec": spec}))
    addresses = [service["spec"]["clusterIP"], *(space.pods[name]["status"]["podIP"] for name in names)]
    was_quiet = settle()
    space.start(
        "client", f"/lab/guest/time-connections {count} {' '.join(addresses)}; sleep inf", "node1", as_node=True
    )
    space.ready("client")
    # Reading a log takes CPU time from the client, so it is read seldom.
    log = until(lambda: space.log("client") or None, "the client's figures", 5)
    return {"quiet": was_quiet, **json.loads(log[0][1])}
