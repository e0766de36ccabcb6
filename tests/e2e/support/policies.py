"""NetworkPolicies as the tests write them, and their security groups in Neutron."""

import json
from typing import Any

from support.lab import NODES, SHARE, attempt, kubectl, neutron, until
from support.pods import Host, Pods, template

Json = dict[str, Any]

PER_NAMESPACE = """[kubernetes]
pod_subnets_driver = namespace
[namespace_subnet]
pod_router = kuryr
pod_subnet_pool = namespaces,namespaces-v6
"""
SHARED_GROUPS = {
    "open-ingress",
    "open-egress",
    "spare-1",
    "spare-2",
    "spare-3",
    "spare-4",
    *(f"base/{name}" for name in NODES),
}
BOTH_WAYS = ["Ingress", "Egress"]


def labelled(**labels: str) -> Json:
    return {"matchLabels": labels}


def block(cidr: str, *exceptions: str) -> Json:
    return {"ipBlock": {"cidr": cidr, "except": exceptions}}


def groups() -> dict[str, Json]:
    """Returns the policies' security groups by purpose, such as "open-egress" or "base/node1"."""
    found = neutron("security-groups")["security_groups"]
    return {it["description"].partition("group=policy/")[2]: it for it in found if "group=policy/" in it["description"]}


def namespace_networks() -> dict[str, Json]:
    """Returns the namespaces' own networks, by the UID of the namespace."""
    found = neutron("networks")["networks"]
    return {it["description"].partition("namespace=")[2]: it for it in found if "namespace=" in it["description"]}


def start_server(pods: Pods, name: str, on: str = "node1", ports: tuple[Json, ...] = (), **labels: str) -> None:
    """Creates a pod that runs `probe serve` on ports 80 and 81 from the node's files, and has a readiness probe."""
    spec = template("", on, volumes=[{"name": "node", "hostPath": {"path": "/"}}])
    spec["containers"][0] |= {
        "command": ["chroot", "/node", "/lab/guest/probe", "serve", "80", "81"],
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
        "readinessProbe": {"tcpSocket": {"port": 81}, "periodSeconds": 1},
        "ports": ports,
    }
    pods.apply("v1", "Pod", name, {**spec, "terminationGracePeriodSeconds": 0}, labels=labels)


def heard() -> set[str]:
    return set((SHARE / "heard.log").read_text().split())


def document(namespace: str, name: str, spec: Json) -> Json:
    metadata = {"namespace": namespace, "name": name}
    spec = {"podSelector": {}, **spec}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def apply(*documents: Json) -> None:
    kubectl("apply --validate=false -f -", json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}))


def filtered_pods() -> list[str]:
    """The pods that have a temporary filter, which would hide a fault in their security groups."""
    found = json.loads(kubectl("get kuryrports -A -o json"))["items"]
    return [it["metadata"]["name"] for it in found if "temporaryFilter" in it["spec"]]


def are_applied() -> bool:
    found = json.loads(kubectl("get networkpolicies,kuryrnetworkpolicies -A -o json"))["items"]
    policies = {(it["metadata"]["uid"], it["metadata"]["generation"], True) for it in found if it["kind"][0] == "N"}
    statuses = (it["status"] for it in found if it["kind"][0] == "K")
    applied = {(it.get("policyUid"), it.get("policyGeneration"), it.get("applied")) for it in statuses}
    return policies == applied and not filtered_pods()


def check(*arguments: str) -> Any:
    return attempt("control", f"kuryrctl policy check {' '.join(arguments)}")


def await_access(caller: Host, allowed: list[str], refused: list[str], filtered: bool = False) -> None:
    """Waits until just the allowed calls, written like "10.0.0.1 80", are answered over TCP and UDP.

    No datagram of a refused call may arrive. Unless `filtered` is set, that must be the work of security groups alone.
    """
    rounds = iter(range(10**6))
    seen: dict[str, Any] = {}

    def is_so() -> bool:
        stamp = f"{id(seen)}.{next(rounds)}"
        calls = {
            f"{stamp}/{protocol}/{call.replace(' ', '/')}": (protocol, call.split()[0], int(call.split()[1]))
            for call in allowed + refused
            for protocol in ("tcp", "udp")
        }
        wanted = {token for token, (_, address, port) in calls.items() if f"{address} {port}" in allowed}
        were_filtered = filtered_pods()
        answered = caller.answered(calls)
        seen["wrong"] = (answered ^ wanted) | ((heard() & calls.keys()) - wanted)
        return not seen["wrong"] and (filtered or not (were_filtered or filtered_pods()))

    (SHARE / "heard.log").write_text("")
    try:
        until(is_so, "the policies to hold", 60)
    except AssertionError as error:
        raise AssertionError(f"these calls ended wrongly: {sorted(seen.get('wrong', []))}") from error
