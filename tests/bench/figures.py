"""Reduces the raw results to figures, and holds them against the targets."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

# The time between two calls of the pod that finds out when a deny takes effect.
CALL_INTERVAL = 1 / 60


class Results:
    """A figure is None if its measurement was not run."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.document = document

    def values(self, contestant: str, measurement: str, key: str) -> list[Any]:
        return [run[key] for run in self.document["runs"].get(contestant, {}).get(measurement, []) if key in run]

    def median(self, contestant: str, measurement: str, key: str) -> float | None:
        values = self.values(contestant, measurement, key)
        return float(statistics.median(values)) if values else None

    def total(self, contestant: str, measurement: str, key: str) -> float | None:
        values = self.values(contestant, measurement, key)
        return float(sum(values)) if values else None

    def starts(self, contestant: str) -> list[float]:
        return sorted(seconds for run in self.values(contestant, "pods", "seconds") for seconds in run)

    def start_median(self, contestant: str) -> float | None:
        starts = self.starts(contestant)
        return statistics.median(starts) if starts else None

    def start_p99(self, contestant: str) -> float | None:
        """By nearest rank. Fewer than 100 pods have none."""
        starts = self.starts(contestant)
        return starts[math.ceil(len(starts) * 99 / 100) - 1] if len(starts) >= 100 else None

    def cni_add(self, contestant: str) -> float | None:
        means, counts = (self.values(contestant, "pods", key) for key in ("cni_add_mean_s", "cni_adds"))
        return statistics.fmean(means, counts) if means else None

    def failed(self, contestant: str) -> float | None:
        return self.total(contestant, "pods", "pods_whose_first_connection_failed")

    def burst(self, contestant: str) -> float | None:
        return self.median(contestant, "burst", "all_ready_s")

    def requests_per_pod(self, measurement: str) -> float | None:
        return ratio(self.total("kuryr", measurement, "neutron_requests"), self.total("kuryr", measurement, "pods"))

    def over(self, key: str, above: tuple[str, str], below: tuple[str, str]) -> float | None:
        return ratio(self.median(*above, key), self.median(*below, key))

    def disturbed(self) -> list[str]:
        """The measurements that began on a host that was not quiet."""
        return [
            f"{contestant} {measurement}"
            for contestant, measurements in self.document["runs"].items()
            for measurement in measurements
            if not all(self.values(contestant, measurement, "quiet"))
        ]


class Target(NamedTuple):
    what: str
    figure: float | None
    limit: float
    at_least: bool = False
    # Otherwise a miss is reported, and does not fail the run.
    binding: bool = True

    @property
    def bound(self) -> str:
        return f"{'at least' if self.at_least else 'at most'} {self.limit:g}" if self.limit else "0"

    @property
    def shown(self) -> str:
        return "" if self.figure is None else f"{round(self.figure, 3):g}"

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        return "met" if (self.figure >= self.limit if self.at_least else self.figure <= self.limit) else "missed"


def ratio(above: float | None, below: float | None) -> float | None:
    if above is None or below is None:
        return None
    # A time that ends with the last answered call is zero if no call was answered after the change.
    if below == 0:
        return math.inf if above else 1
    return above / below


def pod_targets(results: Results) -> list[Target]:
    def over_bridge(what: str, figure: Callable[[str], float | None], limit: float) -> Target:
        return Target(f"{what}: Kuryr / `bridge`", ratio(figure("kuryr"), figure("bridge")), limit)

    python = ratio(results.start_median("python-pools"), results.start_median("kuryr"))
    return [
        over_bridge("Median pod start", results.start_median, 1.1),
        over_bridge("99th percentile of pod start", results.start_p99, 1.5),
        over_bridge("Mean CNI ADD", results.cni_add, 2),
        over_bridge("50 pods at once", results.burst, 1.5),
        Target("Median pod start: Python Kuryr with pools / Kuryr", python, 20, at_least=True),
        Target("Neutron requests per pod while pods come and go", results.requests_per_pod("churn"), 0.05),
        Target("Neutron requests per pod with `port_debug`", results.requests_per_pod("debug-churn"), 1.2),
        Target(
            "Requests for a pod's port before the pod ran, with `port_debug`",
            results.total("kuryr", "debug-churn", "requests_before_the_pod_ran"),
            0,
        ),
        Target("First connections that failed", results.failed("kuryr"), 0),
    ]


def service_targets(results: Results) -> list[Target]:
    over, few_services, many_services = results.over, "services-100", "services-10000"

    def over_kube_proxy(what: str, key: str, size: str) -> Target:
        return Target(f"{what}: Kuryr / kube-proxy", over(key, ("kuryr", size), ("kube-proxy", size)), 1)

    def mebibytes(contestant: str) -> float | None:
        return ratio(results.median(contestant, "memory", "daemon_kib"), 1024)

    through, straight = (results.median(many_services, "connect", key) for key in ("cluster_ip_us", "straight_us"))
    pairs = zip(*(results.values(it, "change", "cpu_s") for it in (many_services, few_services)), strict=True)
    ratios = [many / few for many, few in pairs]
    change = statistics.median(ratios) if ratios else None
    return [
        over_kube_proxy("First reply", "first_reply_s", "few"),
        over_kube_proxy("All ten backends have replied", "all_backends_s", "few"),
        over_kube_proxy("All 50 backends have replied", "all_backends_s", "many"),
        over_kube_proxy("Adding a backend", "added_s", "few"),
        over_kube_proxy("Removing a backend", "removed_s", "few"),
        Target("A connection among 10,000 Services: to a cluster IP / to a pod", ratio(through, straight), 1.05),
        # Larger tables miss the CPU's caches more often. The second bound catches work that grows with the Services.
        Target("The daemon's CPU time for an endpoint's change: 10,000 Services / 100", change, 1, binding=False),
        Target("The same, against the bound that fails the benchmark", change, 1.1),
        Target("MiB of the daemon and its maps with 10,000 Services", mebibytes(many_services), 100),
        Target("MiB of the idle daemon and its maps", mebibytes("kuryr"), 16),
    ]


def load_balancer_targets(results: Results) -> list[Target]:
    over = results.over
    ours, many, python, direct = ("kuryr", "few"), ("kuryr", "many"), ("python", "few"), ("octavia", "few")
    return [
        Target("First reply: Python Kuryr / Kuryr", over("first_reply_s", python, ours), 5, at_least=True),
        Target("All ten backends have replied: Kuryr / direct calls", over("all_backends_s", ours, direct), 1.25),
        Target("Removing a backend: Kuryr / Python Kuryr", over("removed_s", ours, python), 1),
        Target("Adding a backend: 50 backends / ten backends", over("added_s", many, ours), 2),
        Target("Removing a backend: 50 backends / ten backends", over("removed_s", many, ours), 2),
    ]


def published_targets(results: Results) -> list[Target]:
    service, direct = (results.median("kuryr", "creation", key) for key in ("service_s", "when_active_s"))
    changes = {"rollouts": "ten rolling updates", "scale": "a scale from 20 to 3", "drain": "the drain of a node"}
    return [
        Target("First reply from outside: Kuryr / direct calls", ratio(service, direct), 1.25),
        *(
            Target(f"Calls that fail in {what}", results.total("nodes", it, "failed"), 0)
            for it, what in changes.items()
        ),
    ]


def policy_targets(results: Results) -> list[Target]:
    over, theirs, ours = results.over, ("python", "policy"), ("kuryr", "policy")
    workers, bridge = ("kuryr", "scaleup"), ("bridge", "scaleup")
    failures = [
        n for it in ("first", "scaleup") for n in results.values("kuryr", it, "pods_whose_first_connection_failed")
    ]
    # A deny takes effect between the last answered call and the next one. Kuryr is given the later of the two times.
    last_answer = results.median(*ours, "deny_s")
    deny = ratio(results.median(*theirs, "deny_s"), None if last_answer is None else last_answer + CALL_INTERVAL)
    return [
        Target("A deny takes effect: Python Kuryr / Kuryr", deny, 2, at_least=True),
        Target("An allow takes effect: Python Kuryr / Kuryr", over("allow_s", theirs, ours), 2, at_least=True),
        Target(
            "A Deployment's first pod: Kuryr / `bridge`", over("first_s", ("kuryr", "first"), ("bridge", "first")), 3
        ),
        Target("Each later pod: Kuryr / `bridge`", over("paced_s", workers, bridge), 1.25),
        Target("Each later pod without a pause: Kuryr / `bridge`", over("unbroken_s", workers, bridge), 1.25),
        Target("First connections that failed", sum(failures) if failures else None, 0),
    ]


def stress_targets(results: Results) -> list[Target]:
    def over_alone(key: str, load: str) -> float | None:
        return results.over(key, ("kuryr", load), ("kuryr", "alone"))

    def figure(measurement: str, key: str) -> float | None:
        return results.median("kuryr", measurement, key)

    beside = [
        Target(f"{what}: with {load} / with no load", over_alone(key, measurement), 2)
        for measurement, load in (("crowd", "300 policies"), ("large", "a large policy"))
        for key, what in (("deny_s", "A deny"), ("pod_s", "A pod"), ("service_s", "A Service"))
    ]
    peers = ratio(figure("peers", "ten_peers_s"), figure("peers", "one_peer_s"))
    ports = results.over("all_ports_s", ("kuryr", "ports-30"), ("kuryr", "ports-10"))
    return [
        *beside,
        Target("A deny: after nine Services / with no load", over_alone("deny_s", "backlog"), 2),
        Target("A deny that admits peers: ten peers / one peer", peers, 1.5),
        Target("Creating a policy again, 50 times: slowest / median", figure("turns", "slowest_over_median"), 2),
        Target("Deletions of a security group that Neutron refused", figure("turns", "refused"), 0),
        Target("Seconds until all ten ports of a Service answer", figure("ports-10", "all_ports_s"), 120),
        Target("Time until all ports answer: thirty ports / ten ports", ports, 3),
    ]


def failover_targets(results: Results) -> list[Target]:
    return [
        Target(f"Seconds until a pod gets a port after {how}, {pools}", results.median(name, "failover", key), limit)
        for how, key, limit in (("`kill -9`", "killed_s", 15), ("a clean stop", "stopped_s", 2))
        for name, pools in (("kuryr", "with pools"), ("noop", "without pools"))
    ]


def nested_targets(results: Results) -> list[Target]:
    """Not binding: the emulated CPU limits both, and their ratio varies from run to run."""
    ours, overlay = ("nested-vlan", "stream"), ("vxlan", "stream")
    return [
        Target(f"{way} the VM: Kuryr / VXLAN", results.over(key, ours, overlay), 1, at_least=True, binding=False)
        for way, key in (("Throughput out of", "out_mbit_s"), ("Throughput into", "in_mbit_s"))
    ]
