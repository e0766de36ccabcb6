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


def scale_up(space: Namespace, script: str, count: int, settle: Callable[[], bool]) -> Json:
    """The script logs the reply of the pod `server`, and "retry" for each call that failed."""
    create_policy(space, "deny", {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})
    create_policy(space, "in", {**role("server"), "ingress": [{"from": [role("worker")], "ports": [{"port": 8080}]}]})
    egress = [{"to": [role("server")], "ports": [{"port": 8080}]}]
    create_policy(space, "out", {**role("worker"), "policyTypes": ["Egress"], "egress": egress})
    path = f"/apis/apps/v1/namespaces/{space.name}/deployments"
    template = {"metadata": {"labels": {"role": "worker"}}, "spec": space.pod_spec(script, "node1")}
    spec = {"replicas": 0, "selector": role("worker")["podSelector"], "template": template}
    space.call("POST", path, {"metadata": {"name": "worker"}, "spec": spec})
    failures = []

    def add_one() -> float:
        before, began = set(space.pods), time.time()
        space.call("PATCH", f"{path}/worker/scale", {"spec": {"replicas": len(before)}})
        space.wait(lambda: space.pods.keys() - before, "the Deployment's next pod")
        (name,) = space.pods.keys() - before
        space.ready(name)
        answered = space.logged(name, "server")
        failures.append(any(text == "retry" for _, text in space.log(name)))
        return round(answered - began, 4)

    first = add_one()
    paced = [(settle(), add_one()) for _ in range(count)]
    samples = {"paced": [seconds for _, seconds in paced], "unbroken": [add_one() for _ in range(count)]}
    space.call("DELETE", f"{path}/worker")
    return {
        "quiet": all(was_quiet for was_quiet, _ in paced),
        "first_s": first,
        **{f"{name}_s": statistics.median(values) for name, values in samples.items()},
        "pods_whose_first_connection_failed": sum(failures),
        "seconds": samples,
    }
