"""How long a tenant waits for a deny, a pod and a Service, alone and while another tenant keeps Kuryr busy."""

import itertools
import random
import statistics
import time
from collections.abc import Callable

from backends import ADDRESSES
from calls import CALLS_A_SECOND, Caller, answer
from cluster import Json, Namespace, until
from guarded import REST, create_policy, policies, role

ROUNDS = 3
# Long enough for the controller to have begun on the other tenant's objects.
HEAD_START = 3
# Prints "all" once each of the ports has answered.
CALL_EACH_PORT = """exec python3 -c 'import socket, time
for port in range(80, 80 + {count}):
    while True:
        try:
            socket.create_connection(("{address}", port), 0.3).close()
            break
        except OSError:
            time.sleep(0.2)
print("all", flush=True)
time.sleep(3600)'"""


def create_service(space: Namespace, name: str, address: str, ports: int) -> None:
    listed = [{"name": f"p{port}", "port": port, "targetPort": 80} for port in range(80, 80 + ports)]
    spec = {"clusterIP": address, "selector": {"role": "backend"}, "ports": listed}
    space.call("POST", f"{space.path}/services", {"metadata": {"name": name}, "spec": spec})


def unapplied(space: Namespace) -> int:
    records = space.items(f"/apis/openstack.org/v1/namespaces/{space.name}/kuryrnetworkpolicies")
    return len(space.items(policies(space))) - sum(it.get("status", {}).get("applied", False) for it in records)


class Tenants:
    """`space` is the tenant who is timed, and `other` the one who makes the load."""

    def __init__(self, space: Namespace, settle: Callable[[], bool]) -> None:
        self.space, self.other, self.settle = space, Namespace(f"{space.name}-other"), settle
        self.caller, self.names = Caller(space, settle), (f"new-{number}" for number in itertools.count())
        for tenant, name in (space, "guarded"), (space, "backend"), (self.other, "backend"):
            tenant.start(name, answer(80), "node1", as_node=True)
        space.ready("caller", "guarded", "backend")
        self.other.ready("backend")
        self.guarded = space.pods["guarded"]["status"]["podIP"]

    def rest(self) -> None:
        """Waits until what the last measurement left to do is done."""
        self.caller.aim(self.guarded, 0)
        time.sleep(REST)
        until(lambda: self.settle() or None, "the lab to be quiet", timeout=1800)

    def deny(self, ingress: list[Json] | None = None, just_before: Callable[[], object] = lambda: None) -> float:
        self.caller.aim(self.guarded, CALLS_A_SECOND)
        self.caller.heard("guarded")
        just_before()
        began = time.time()
        create_policy(self.space, next(self.names), {**role("guarded"), "ingress": ingress or []})
        took = self.caller.last_heard("guarded", began) - began
        self.space.call("DELETE", policies(self.space))
        self.caller.aim(self.guarded, CALLS_A_SECOND)
        self.caller.heard("guarded")
        return took

    def pod(self) -> float:
        name = next(self.names)
        self.caller.aim(self.guarded, 0)
        created = self.space.start(name, "echo running; exec sleep inf", "node2")
        self.space.ready(name)
        took = self.space.logged(name, "running") - created
        self.space.delete(name)
        return took

    def service(self) -> float:
        name, address = next(self.names), next(ADDRESSES)
        began = self.caller.aim(address, CALLS_A_SECOND)
        create_service(self.space, name, address, 1)
        took = self.caller.heard("backend") - began
        self.space.call("DELETE", f"{self.space.path}/services/{name}")
        return took

    def _deny_pod_and_service(self, between: Callable[[], None]) -> Json:
        samples: dict[str, list[float]] = {"deny": [], "pod": [], "service": []}
        for _ in range(ROUNDS):
            for name, measure in ("deny", self.deny), ("pod", self.pod), ("service", self.service):
                between()
                samples[name].append(measure())
        return self.caller.figures(samples)

    def alone(self) -> Json:
        return self._deny_pod_and_service(self.rest)

    def _beside(self, specs: list[Json]) -> Json:
        self.rest()
        for number, spec in enumerate(specs):
            create_policy(self.other, f"load-{number}", spec)
        waiting = []

        def pause() -> None:
            time.sleep(HEAD_START)
            waiting.append(unapplied(self.other))

        figures = self._deny_pod_and_service(pause)
        self.other.call("DELETE", policies(self.other))
        return figures | {"unapplied_before_each": waiting}

    def beside_many_policies(self) -> Json:
        selected = ["backend"] + [f"nobody-{number}" for number in range(299)]
        return self._beside([{**role(name), "ingress": [{"ports": [{"port": 80}]}]} for name in selected])

    def beside_a_large_policy(self) -> Json:
        peers = [{"ipBlock": {"cidr": f"198.18.{2 * number}.0/24"}} for number in range(100)]
        peers += [role(f"peer-{number}") for number in range(100)]
        ports = [{"port": 1000 + 2 * number} for number in range(50)]
        return self._beside([{**role("backend"), "ingress": [{"from": peers, "ports": ports}]}])

    def after_services(self) -> Json:
        """Runs only once, since Octavia needs minutes to build and delete the load balancers."""
        names = [f"load-{number}" for number in range(9)]

        def create_all() -> None:
            for name in names:
                create_service(self.other, name, next(ADDRESSES), 4)

        self.rest()
        took = self.deny(just_before=create_all)
        for name in names:
            self.other.call("DELETE", f"{self.other.path}/services/{name}")
        return self.caller.figures({"deny": [took]})

    def with_peers(self) -> Json:
        """The policy admits every namespace but the caller's, first with one pod in them and then with ten."""
        others = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [self.space.name]}
        ingress = [{"from": [{"namespaceSelector": {"matchExpressions": [others]}}]}]
        samples: dict[str, list[float]] = {"one_peer": [], "ten_peers": []}
        for key, more in ("one_peer", 0), ("ten_peers", 9):
            for number in range(more):
                self.other.start(f"peer-{number}", "exec sleep inf", f"node{number % 2 + 1}")
                self.other.ready(f"peer-{number}")
            for _ in range(ROUNDS):
                self.rest()
                samples[key].append(self.deny(ingress))
        return self.caller.figures(samples)

    def in_turns(self, count: int) -> Json:
        """Under a default deny, a policy with peers is deleted and applied again. Each time, until a peer is heard."""
        spec = {**role("guarded"), "ingress": [{"from": [role("caller")]}], "egress": [{"to": [role("backend")]}]}
        create_policy(self.space, "deny", {**role("guarded"), "ingress": []})
        create_policy(self.space, "allow", spec)
        self.rest()
        pauses, turns = random.Random(1), []
        for _ in range(count):
            self.space.call("DELETE", f"{policies(self.space)}/allow")
            time.sleep(pauses.uniform(1, 3))
            began = self.caller.aim(self.guarded, CALLS_A_SECOND)
            create_policy(self.space, "allow", spec)
            until(lambda: unapplied(self.space) == 0 or None, "the policy to be applied", 0.1)
            self.caller.aim(self.guarded, CALLS_A_SECOND)
            turns.append(self.caller.heard("guarded") - began)
        self.space.call("DELETE", policies(self.space))
        return self.caller.figures({"turn": turns}) | {"slowest_over_median": max(turns) / statistics.median(turns)}

    def with_ports(self, count: int) -> Json:
        name, address = next(self.names), next(ADDRESSES)
        self.space.start(name, CALL_EACH_PORT.format(count=count, address=address), "node2", as_node=True)
        self.space.ready(name)
        self.rest()
        began = time.time()
        create_service(self.space, name, address, count)
        answered, _ = until(lambda: self.space.log(name) or None, "each port to answer", 2, timeout=3600)[0]
        self.space.call("DELETE", f"{self.space.path}/services/{name}")
        return {"all_ports_s": answered - began}
