"""How soon a NetworkPolicy takes effect, and how soon a pod starts under one."""

import statistics
import time
from collections.abc import Callable

from calls import CALLS_A_SECOND, Caller, answer
from cluster import Json, Namespace

# Longer than a controller waits before it tidies up after a policy.
REST = 4


def role(name: str) -> Json:
    return {"podSelector": {"matchLabels": {"role": name}}}


def policies(space: Namespace) -> str:
    return f"/apis/networking.k8s.io/v1/namespaces/{space.name}/networkpolicies"


def create_policy(space: Namespace, name: str, spec: Json) -> None:
    space.call("POST", policies(space), {"metadata": {"name": name}, "spec": spec})


def deny_and_allow(space: Namespace, rounds: int, settle: Callable[[], bool]) -> Json:
    caller, denials, allowances = Caller(space, settle), [], []
    space.start("guarded", answer(80), "node1", as_node=True)
    space.ready("caller", "guarded")
    address = space.pods["guarded"]["status"]["podIP"]
    for number in range(rounds):
        caller.begin(address, CALLS_A_SECOND)
        caller.heard("guarded")
        began = time.time()
        create_policy(space, f"deny-{number}", {**role("guarded"), "ingress": []})
        denials.append(caller.last_heard("guarded", began) - began)
        began = caller.begin(address, CALLS_A_SECOND)
        create_policy(space, f"allow-{number}", {**role("guarded"), "ingress": [{"from": [role("caller")]}]})
        allowances.append(caller.heard("guarded") - began)
        time.sleep(REST)
        space.call("DELETE", policies(space))
        time.sleep(REST)
    return caller.figures({"deny": denials, "allow": allowances})


class Workers:
    """A Deployment under a default deny, which may call only the pod `server`.

    Its script logs that pod's reply, and "retry" for each call that failed.
    """

    def __init__(self, space: Namespace, script: str) -> None:
        self.space, self.failures = space, 0
        self.path = f"/apis/apps/v1/namespaces/{space.name}/deployments"
        ports = [{"port": 8080}]
        create_policy(space, "deny", {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})
        create_policy(space, "in", {**role("server"), "ingress": [{"from": [role("worker")], "ports": ports}]})
        egress = [{"to": [role("server")], "ports": ports}]
        create_policy(space, "out", {**role("worker"), "policyTypes": ["Egress"], "egress": egress})
        template = {"metadata": {"labels": {"role": "worker"}}, "spec": space.pod_spec(script, "node1")}
        spec = {"replicas": 0, "selector": role("worker")["podSelector"], "template": template}
        space.call("POST", self.path, {"metadata": {"name": "worker"}, "spec": spec})

    def add_one(self) -> float:
        space = self.space
        before, began = set(space.pods), time.time()
        space.call("PATCH", f"{self.path}/worker/scale", {"spec": {"replicas": len(before)}})
        space.wait(lambda: space.pods.keys() - before, "the Deployment's next pod")
        (name,) = space.pods.keys() - before
        space.ready(name)
        answered = space.logged(name, "server")
        self.failures += any(text == "retry" for _, text in space.log(name))
        return round(answered - began, 4)

    def remove(self) -> None:
        self.space.call("DELETE", f"{self.path}/worker")
        self.space.clear()
        self.space.call("DELETE", policies(self.space))


def first_pod(space: Namespace, script: str, settle: Callable[[], bool]) -> Json:
    was_quiet = settle()
    workers = Workers(space, script)
    first = workers.add_one()
    workers.remove()
    time.sleep(REST)
    return {"quiet": was_quiet, "first_s": first, "pods_whose_first_connection_failed": workers.failures}


def scale_up(space: Namespace, script: str, count: int, settle: Callable[[], bool]) -> Json:
    workers = Workers(space, script)
    workers.add_one()
    paced = [(settle(), workers.add_one()) for _ in range(count)]
    samples = {"paced": [seconds for _, seconds in paced], "unbroken": [workers.add_one() for _ in range(count)]}
    workers.remove()
    return {
        "quiet": all(was_quiet for was_quiet, _ in paced),
        **{f"{name}_s": statistics.median(values) for name, values in samples.items()},
        "pods_whose_first_connection_failed": workers.failures,
        "seconds": samples,
    }
