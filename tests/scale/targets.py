"""Judges the figures."""

from dataclasses import dataclass

from scale.common import Json
from scale.rig import IDLE_SECONDS

TENFOLD_COST = 12
KIB_PER_POD = 4
RESTART_MS_PER_POD = 0.75
# In a smaller cluster, what the controller needs for itself outweighs what it needs for the pods.
LARGE_CLUSTER = 20_000
CALLS_IN_FLIGHT = {"Neutron": 8, "Octavia": 4}
# What two equal bursts may differ by, as a factor and in seconds on top. A wait for the Lease would be ten seconds.
NOISE = {"median": (1.25, 0.1), "95th percentile": (1.25, 0.1), "slowest": (1, 1)}


@dataclass(frozen=True)
class Verdict:
    target: str
    figure: str
    # None if these sizes cannot tell.
    met: bool | None

    @property
    def word(self) -> str:
        return {True: "met", False: "**missed**", None: "not judged"}[self.met]


def growth(runs: list[Json], counts: tuple[str, ...], key: str, what: str) -> Verdict:
    target = f"Ten times the {' and '.join(counts)}: at most {TENFOLD_COST} times the {what}"
    small, large = runs[0], runs[-1]
    if any(large[count] != 10 * small[count] for count in counts) or not small[key]:
        return Verdict(target, "needs two sizes, one ten times the other", None)
    ratio = large[key] / small[key]
    return Verdict(target, f"{ratio:.2f} times", ratio <= TENFOLD_COST)


def per_pod(run: Json, what: str, total: float, most: float, unit: str) -> Verdict:
    figure, met = total / run["pods"], total <= most * run["pods"] if run["pods"] >= LARGE_CLUSTER else None
    target = f"At the largest size: {what} at most {most} {unit} a pod"
    return Verdict(target, f"{figure:.2f} {unit} at {run['pods']:,} pods", met)


def no_writes(runs: list[Json]) -> list[Verdict]:
    def verdict(key: str, what: str) -> Verdict:
        found = [f"{count} of {call} at {run['size']}" for run in runs for call, count in run[key].items()]
        target = f"{what}: no write to OpenStack, and none to Kubernetes except Leases"
        return Verdict(target, "; ".join(found) or "none", not found)

    return [
        verdict("idle_writes", f"Idle for {IDLE_SECONDS} s"),
        verdict("restart_writes", "A restart of an idle cluster"),
    ]


def accounts(runs: list[Json], target: str) -> Verdict:
    wrong = [text for run in runs for text in run["discrepancies"]]
    return Verdict(target, f"{len(wrong)} discrepancies" + (f", such as: {wrong[0]}" if wrong else ""), not wrong)


def of_pods(runs: list[Json]) -> list[Verdict]:
    return [
        growth(runs, ("pods", "nodes"), "cpu_seconds", "CPU time"),
        growth(runs, ("pods", "nodes"), "peak_rss_mib", "peak memory"),
        per_pod(runs[-1], "peak memory (RSS)", runs[-1]["peak_rss_mib"] * 1024, KIB_PER_POD, "KiB"),
        per_pod(
            runs[-1],
            "time to serve again after a restart",
            runs[-1]["restart_seconds"] * 1000,
            RESTART_MS_PER_POD,
            "ms",
        ),
        *no_writes(runs),
        accounts(
            runs, "No port is shared or leaked, all policies are applied, and all load balancers have their members"
        ),
    ]


def of_services(runs: list[Json]) -> list[Verdict]:
    return [
        growth(runs, ("Services",), "cpu_seconds", "CPU time"),
        growth(runs, ("Services",), "peak_rss_mib", "peak memory"),
        growth(runs, ("Services",), "octavia_total", "requests to Octavia"),
        *no_writes(runs),
        accounts(runs, "Each Service has one load balancer with the right members, which is deleted with it"),
    ]


def of_policies(runs: list[Json]) -> list[Verdict]:
    writes, pods = (sum(run[key] for run in runs) for key in ("churn_writes", "replaced_pods"))
    return [
        growth(runs, ("policies",), "cpu_seconds", "CPU time"),
        growth(runs, ("policies",), "peak_rss_mib", "peak memory"),
        growth(runs, ("policies",), "neutron_total", "requests to Neutron"),
        Verdict("Replacing pods writes no rule and no security group", f"{writes} writes for {pods} pods", not writes),
        *no_writes(runs),
        accounts(
            runs, "All policies are applied, pods are in exactly their security groups, and none of those is leaked"
        ),
    ]


def even_shares(runs: list[Json]) -> Verdict:
    shares = [share for run in runs for of_each in run["shares"].values() for share in of_each]
    target = "Each controller does between a fifth and a half of a burst's work, by each of the four measures"
    return Verdict(target, f"{min(shares):.0%} to {max(shares):.0%}", min(shares) >= 1 / 5 and max(shares) <= 1 / 2)


def calls_in_flight(runs: list[Json], service: str) -> Verdict:
    most, allowed = max(run["most_in_flight"][service] for run in runs), CALLS_IN_FLIGHT[service]
    return Verdict(
        f"The controllers together have at most {allowed} calls to {service} in flight", str(most), most <= allowed
    )


def undelayed(runs: list[Json], kind: str) -> Verdict:
    over = [
        f"{name} {run['killed'][kind][name]:.2f} s, where {allowed:.2f} s is allowed"
        for run in runs
        for name, (factor, seconds) in NOISE.items()
        if run["killed"][kind][name] > (allowed := run["calm"][kind][name] * factor + seconds)
    ]
    return Verdict(
        f"Killing the leader does not delay the other controllers' {kind}", "; ".join(over) or "no delay", not over
    )


def of_group(runs: list[Json]) -> list[Verdict]:
    shared = [name for run in runs for name in run["written_by_several"]]
    such_as = f", such as {shared[0]}" if shared else ""
    return [
        even_shares(runs),
        Verdict(
            "While no controller dies, each object has one writer", f"{len(shared)} have more{such_as}", not shared
        ),
        *(calls_in_flight(runs, service) for service in CALLS_IN_FLIGHT),
        accounts(runs, "Killing the leader duplicates or loses no port, load balancer or custom resource"),
        undelayed(runs, "pods"),
        undelayed(runs, "Services"),
    ]
