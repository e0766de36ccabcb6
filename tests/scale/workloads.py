"""What the cluster of the suite `pods` runs: its namespaces, their workloads and policies, and where each pod goes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from scale.common import Json
from scale.objects import app

# The workloads of each namespace, by their numbers of pods.
REPLICAS = (30, 10, 5) * 4 + (30, 10) * 3
PODS_PER_NAMESPACE = sum(REPLICAS)
# Which namespaces have policies, in turn.
ISOLATED = (False, True, False, True, False)
MONITORING = {"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}
COMMON_POLICIES: dict[str, Json] = {
    "deny": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
    "out": {
        "podSelector": {},
        "policyTypes": ["Egress"],
        "egress": [{"to": [{"podSelector": {}}]}, {"ports": [{"protocol": "UDP", "port": 53}]}],
    },
    "scrape": {"podSelector": {}, "ingress": [{"from": [MONITORING], "ports": [{"port": 9100}]}]},
}


@dataclass(frozen=True)
class Size:
    nodes: int
    pods: int

    def __str__(self) -> str:
        return f"{self.nodes}x{self.pods}"


@dataclass
class Workload:
    namespace: str
    name: str
    is_isolated: bool
    # The node of each pod, by the pod's name.
    pods: dict[str, str]


def policies_of(workloads: list[Workload]) -> dict[str, Json]:
    """Of one isolated namespace. Each workload admits the one before it."""
    admitting = {
        it.name: {**app(it.name), "ingress": [{"from": [app(workloads[n - 1].name)], "ports": [{"port": 8080}]}]}
        for n, it in enumerate(workloads)
    }
    return COMMON_POLICIES | admitting


class Layout:
    """Pods with policies have nodes of their own, so that the other nodes can choose ports without knowing policies."""

    def __init__(self, size: Size) -> None:
        kinds = list(itertools.islice(itertools.cycle(ISOLATED), size.pods // PODS_PER_NAMESPACE))
        self.nodes = [f"node-{n}" for n in range(size.nodes)]
        split = max(1, size.nodes * sum(kinds) // len(kinds))
        self.choosing_nodes = set(self.nodes[split:])
        turns = {True: itertools.cycle(self.nodes[:split]), False: itertools.cycle(self.nodes[split:])}
        self._numbers = itertools.count()
        self.namespaces = {
            f"team-{n}": list(self._fill(f"team-{n}", is_isolated, turns[is_isolated]))
            for n, is_isolated in enumerate(kinds)
        }
        self.workloads = [workload for workloads in self.namespaces.values() for workload in workloads]
        self.policies = {name: policies_of(its) for name, its in self.namespaces.items() if its[0].is_isolated}

    def _fill(self, namespace: str, is_isolated: bool, nodes: Iterator[str]) -> Iterator[Workload]:
        for n, replicas in enumerate(REPLICAS):
            pods = {self.pod_name(f"app-{n}"): next(nodes) for _ in range(replicas)}
            yield Workload(namespace, f"app-{n}", is_isolated, pods)

    def pod_name(self, workload: str) -> str:
        """No two pods of the cluster get the same."""
        return f"{workload}-7c5ddbdf54-{next(self._numbers):05x}"
