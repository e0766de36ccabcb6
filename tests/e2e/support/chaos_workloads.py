"""The soak's workloads, and what must hold of them.

Only vaults run `probe serve`, and every namespace has a policy from its start that admits only friends to their
port 80. Friends and intruders call that port at every address in use, so an intruder that is heard is a violation.
"""

import json
import random
from collections import Counter
from typing import Any

from support import policies
from support.lab import NODES, SHARE, attempt, kubectl, sh
from support.pods import Host, Pods, template
from support.policies import block, labelled
from support.published import forwarding_address
from support.rollouts import Deployment
from support.services import NO_LOAD_BALANCER

HOME = "chaos-home"
ROLLING = "rolling"
MOST = {"namespace": 2, "pod": 12, "service": 3, "networkpolicy": 3}
FRIENDS = {"namespaceSelector": {}, "podSelector": labelled(role="friend")}
GUARD = {"podSelector": labelled(role="vault"), "ingress": [{"from": [FRIENDS]}]}
PORTS = [{"name": it.lower(), "port": 80, "protocol": it} for it in ("TCP", "UDP")]
# A TCP call that is answered is printed, and so gets into the log too.
CALL = 'while sleep 1; do sed "s|^|{role}/|" /lab/share/targets | /lab/guest/probe call >>/lab/share/heard.log; done'


def listing(kinds: str) -> list[dict[str, Any]]:
    found = json.loads(kubectl(f"get {kinds} -A -o json --request-timeout 10s"))["items"]
    return [it for it in found if it["metadata"].get("namespace", it["metadata"]["name"]).startswith("chaos-")]


def start_pod(namespace: str, name: str, role: str, node: str) -> None:
    spec = template("", node, volumes=[{"name": "node", "hostPath": {"path": "/"}}], terminationGracePeriodSeconds=1)
    script = {"vault": "exec /lab/guest/probe serve 80", "plain": "exec sleep inf"}.get(role, CALL.format(role=role))
    mounts = [{"name": "node", "mountPath": "/node"}]
    spec["containers"][0] |= {
        "command": ["chroot", "/node", "sh", "-c", f"PATH=/usr/bin; {script}"],
        "volumeMounts": mounts,
    }
    Pods(namespace).apply("v1", "Pod", name, spec, labels={"role": role, "tier": "a"})


def create_namespace(name: str) -> None:
    """The label comes last, because pods are put only into labelled namespaces and must find the policy there."""
    kubectl(f"create namespace {name}")
    policies.apply(policies.document(name, "guard", GUARD))
    kubectl(f"label namespace {name} guarded=yes")


class Workloads:
    def __init__(self, seed: int) -> None:
        self.rng, self.done, self.serial = random.Random(seed), Counter[str](), 0

    def found(self) -> None:
        (SHARE / "targets").write_text("")
        (SHARE / "heard.log").write_text("")
        create_namespace(HOME)
        kubectl(f"-n {HOME} wait --for create serviceaccount/default")
        for role, node in ("friend", "node2"), ("intruder", "node2"), ("vault", "node1"):
            start_pod(HOME, role, role, node)
            Pods(HOME).running(role)
        self.rolling = Deployment(Pods(HOME), 4, name=ROLLING)
        spec = {"selector": {"role": ROLLING}, "ports": [{"port": 8080}]}
        Pods(HOME).apply("v1", "Service", ROLLING, spec, **NO_LOAD_BALANCER)

    def rolling_call(self) -> tuple[Host, str, int]:
        """The friend's call to the Deployment that keeps being restarted."""
        return Pods(HOME).running("friend"), Pods(HOME).get(ROLLING, "service")["spec"]["clusterIP"], 8080

    def step(self) -> None:
        """Makes one random change. It raises AssertionError while the API server is down, which the caller ignores."""
        everything = listing("namespaces,pods,services,networkpolicies")
        publish_targets(everything)
        rolling = [it for it in everything if it["metadata"].get("labels", {}).get("role") == ROLLING]
        if len(rolling) == 4 and all(it["status"]["phase"] == "Running" for it in rolling) and self.rng.random() < 0.05:
            self.rolling.restart()
            self.done["rollout"] += 1
        kind = self.rng.choices(list(MOST), [1, 8, 2, 3])[0]
        living = [it for it in everything if "deletionTimestamp" not in it["metadata"] and it not in rolling]
        homes = [it["metadata"]["name"] for it in living if "guarded" in it["metadata"].get("labels", {})]
        present = [
            it["metadata"] for it in living if it["kind"].lower() == kind and it["metadata"]["name"][-1].isdigit()
        ]
        self.serial += 1
        if self.rng.random() < len(present) / MOST[kind] - 0.25 or len(present) >= MOST[kind]:
            victim, force = self.rng.choice(present), "--force" * (kind == "pod" and self.rng.random() < 0.3)
            kubectl(f"-n {victim.get('namespace', HOME)} delete {kind} {victim['name']} --wait=false {force}")
        elif kind == "pod" and present and self.rng.random() < 0.15:
            pod = self.rng.choice(present)
            kubectl(f"-n {pod['namespace']} label --overwrite pod {pod['name']} tier={self.rng.choice('ab')}")
        else:
            self.create(kind, self.rng.choice(homes), f"n{self.serial}")
            self.done[kind] += 1

    def create(self, kind: str, namespace: str, name: str) -> None:
        match kind:
            case "namespace":
                create_namespace(f"chaos-{name}")
            case "pod":
                role = self.rng.choices(["vault", "plain", "friend", "intruder"], [5, 4, 1, 1])[0]
                start_pod(namespace, name, role, self.rng.choice(NODES))
            case "service":
                spec = {"type": self.rng.choice(["ClusterIP", "LoadBalancer"]), "selector": {"role": "vault"}}
                Pods(namespace).apply("v1", "Service", name, {**spec, "ports": PORTS})
            case _:
                tier = labelled(tier=self.rng.choice("ab"))
                peer = self.rng.choice([{"podSelector": tier}, {"namespaceSelector": {}}, block("10.0.0.0/8")])
                rule = {"from": [peer], "ports": [{"port": self.rng.randrange(1000, 2000)}]}
                policies.apply(policies.document(namespace, name, {"podSelector": tier, "ingress": [rule]}))


def publish_targets(everything: list[dict[str, Any]]) -> None:
    addresses = {it.get("status", {}).get("podIP") or it["spec"].get("clusterIP") for it in everything} - {None}
    lines = (f"{protocol}/{address} {protocol} {address} 80\n" for address in addresses for protocol in ("tcp", "udp"))
    (SHARE / "targets.new").write_text("".join(lines))
    (SHARE / "targets.new").rename(SHARE / "targets")


def heard() -> Counter[str]:
    return Counter((SHARE / "heard.log").read_text().split())


def sandboxes() -> set[tuple[str, str]]:
    """Returns each address of each sandbox, as the nodes' kernels have it."""
    script = 'for ns in $(ls /run/netns | grep ^cni); do ip -n $ns -o address show scope global | sed "s/^/$ns /"; done'
    lines = [line.split() for node in NODES for line in attempt(node, script).stdout.splitlines()]
    return {(words[4], words[0]) for words in lines}


def shared_addresses() -> list[str]:
    """Returns the addresses that two sandboxes hold. Reading the nodes takes time, so two readings must agree."""

    def twice(found: set[tuple[str, str]]) -> list[str]:
        return [address for address, count in Counter(address for address, _ in found).items() if count > 1]

    first = sandboxes()
    return twice(first) and twice(first & sandboxes())


def divergence() -> str:
    """Describes the first thing that does not yet match the desired state, or returns an empty string."""
    everything = listing("namespaces,pods,services,kuryrloadbalancers")
    for it in everything:
        phase = it.get("status", {}).get("phase", "Running")
        if "deletionTimestamp" in it["metadata"] or phase not in ("Running", "Active"):
            return f"{it['kind']} {it['metadata']['name']} is {phase}, or is still being deleted"
    of_kind = {
        kind: [it for it in everything if it["kind"] == kind] for kind in ("Pod", "Service", "KuryrLoadBalancer")
    }
    vaults = [it for it in of_kind["Pod"] if it["metadata"]["labels"]["role"] == "vault"]
    statuses = {it["metadata"]["name"]: it.get("status", {}) for it in of_kind["KuryrLoadBalancer"]}
    targets = {it["status"]["podIP"] for it in vaults}
    for service in (it for it in of_kind["Service"] if it["metadata"]["name"] != ROLLING):
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        backends = {it["status"]["podIP"] for it in vaults if it["metadata"]["namespace"] == namespace}
        members = backends
        if service["spec"]["type"] == "LoadBalancer":
            # The vaults admit only some clients, so the members are the nodes that have one. A Service without a vault
            # has no such limit, and all nodes are its members.
            nodes = {it["spec"]["nodeName"] for it in vaults if it["metadata"]["namespace"] == namespace}
            members = set(map(forwarding_address, nodes or NODES))
        if "settled" not in (status := statuses.get(name, {})) or {it["ip"] for it in status["members"]} != members:
            explained = attempt("control", f"kuryrctl explain service {namespace}/{name}").stdout
            return f"Service {name} has not settled on {members}:\n{explained}"
        if (service["spec"]["type"] == "LoadBalancer") != bool(service["status"]["loadBalancer"]):
            return f"Service {name} has the status {service['status']}"
        targets |= {service["spec"]["clusterIP"]} if backends else set()
    if not policies.are_applied():
        return "a policy is not applied"
    calls = {f"{protocol}/{it}": (protocol, it, 80) for it in targets for protocol in ("tcp", "udp")}
    if unanswered := calls.keys() - Pods(HOME).running("friend").answered(calls):
        return f"a friend cannot call {sorted(unanswered)}"
    report = sh("control", "kuryrctl gc")
    return report if "VERDICT" in report else ""
