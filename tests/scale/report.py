"""The results as Markdown, for the terminal and for docs/performance.md."""

import os
import platform
import re
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

from scale import group, policies, scenario, services, workloads
from scale.common import READS, Failure, Json
from scale.control_plane import BIN, from_image, output_of
from scale.controller import DRIFT_SECONDS, POOL_IDLE_SECONDS
from scale.octavia import LOCKED_SECONDS
from scale.rig import IDLE_SECONDS
from scale.targets import NOISE, Verdict

Rows = dict[str, Callable[[Json], str]]


def per(unit: str, key: str) -> Callable[[Json], str]:
    def show(run: Json) -> str:
        writes = sum(count for call, count in run[key].items() if call.split()[0] not in READS)
        return f"{sum(run[key].values()) / run[unit]:.2f} ({writes / run[unit]:.2f})"

    return show


def shares(of: str) -> Callable[[Json], str]:
    return lambda run: ", ".join(f"{share:.0%}" for share in run["shares"][of])


def waits(burst: str, kind: str) -> Callable[[Json], str]:
    return lambda run: ", ".join(f"{run[burst][kind][name]:.2f}" for name in NOISE) + " s"


def daemon_costs(phase: str) -> Callable[[Json], str]:
    return lambda run: "{cpu_seconds:.2f} s, {requests}, {kib:,.0f} KiB".format(
        kib=run[phase]["bytes"] / 1024, **run[phase]
    )


def cpu_shares(run: Json) -> str:
    spent = run["load_cpu_seconds"]
    return ", ".join(
        f"{spent[it] / sum(spent.values()):.0%}" for it in ("controller", "kube-apiserver", "etcd", "simulation")
    )


COSTS: Rows = {
    "Controller's CPU time": lambda run: f"{run['cpu_seconds']:.2f} s",
    "Controller's CPU time while idle": lambda run: f"{run['idle_cpu_seconds']:.2f} s",
    "Peak memory, RSS (PSS)": lambda run: f"{run['peak_rss_mib']:.1f} ({run['peak_pss_mib']:.1f}) MiB",
    "Memory when idle, RSS (PSS)": lambda run: f"{run['final_rss_mib']:.1f} ({run['final_pss_mib']:.1f}) MiB",
}
POD_ROWS: Rows = {
    "Namespaces, Services, NetworkPolicies": lambda run: "{namespaces:,}; {Services:,}; {policies:,}".format(**run),
    "Number of pools, and of ports once the pools have settled": lambda run: f"{run['pools']:,} and {run['ports']:,}",
    "Time from the first start until every node has its port and a full pool": lambda run: (
        f"{run['warm_up_seconds']:.1f} s"
    ),
    "Pods started per second": lambda run: f"{run['pods_per_second']:.0f}",
    "Pods whose port the node chose": lambda run: f"{run['chosen_by_nodes']:,}",
    "Shares of CPU time while pods start: controller, API server, etcd, simulation": cpu_shares,
    **COSTS,
    "Neutron requests per pod (writes)": per("pods", "neutron_requests"),
    "Octavia requests per pod (writes)": per("pods", "octavia_requests"),
    "Kubernetes requests per pod (writes)": per("pods", "kubernetes_requests"),
    "Time from a restart until a new pod has its port": lambda run: f"{run['restart_seconds']:.1f} s",
    "Daemon's memory, peak RSS (RSS when idle)": lambda run: "{peak_rss:.1f} ({rss:.1f}) MiB".format(
        **run["daemon_memory_mib"]
    ),
    "Daemon's backends in the socket hooks": lambda run: f"{run['daemon_start']['backends']:,}",
    "Daemon's open watches": lambda run: str(len(run["daemon_idle"]["watches"])),
    "Daemon's start: CPU time, requests, data received": daemon_costs("daemon_start"),
    f"The same while it is idle for {IDLE_SECONDS} s": daemon_costs("daemon_idle"),
    f"The same while {scenario.REPLACED_PODS} pods are replaced on other nodes": daemon_costs("daemon_churn"),
    "Length of the run": lambda run: f"{run['run_seconds'] / 60:.0f} min",
}
SERVICE_ROWS: Rows = {
    "Time until every Service has its load balancer": lambda run: f"{run['create_seconds']:.0f} s",
    **COSTS,
    "Octavia requests per Service (writes)": per("Services", "octavia_requests"),
    "Kubernetes requests per Service (writes)": per("Services", "kubernetes_requests"),
    "Octavia requests while idle": lambda run: f"{run['idle_octavia_requests']:,}",
}
POLICY_ROWS: Rows = {
    "Number of security groups, and of rules": lambda run: f"{run['groups']:,} and {run['rules']:,}",
    "Time until every running pod is in its security groups": lambda run: f"{run['apply_seconds']:.1f} s",
    **COSTS,
    "Neutron requests per policy (writes)": per("policies", "neutron_requests"),
    "Kubernetes requests per policy (writes)": per("policies", "kubernetes_requests"),
}
GROUP_ROWS: Rows = {
    "Each controller's share of the pods, with the leader first": shares("pods"),
    "Each controller's share of the load balancers": shares("balancers"),
    "Each controller's share of the requests to OpenStack": shares("openstack_requests"),
    "Each controller's share of the writes to Kubernetes": shares("kubernetes_writes"),
    "Other controllers' pods, no failure: median, 95th percentile, slowest": waits("calm", "pods"),
    "Other controllers' pods, after the leader is killed": waits("killed", "pods"),
    "Other controllers' Services, no failure": waits("calm", "Services"),
    "Other controllers' Services, after the leader is killed": waits("killed", "Services"),
    "Slowest pod or Service of the killed leader": lambda run: f"{run['orphaned_seconds']:.1f} s",
    "Where the leader was creating a resource when it was killed": lambda run: " and ".join(run["killed_amid"]),
}


def surroundings() -> Json:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "linux": ".".join(platform.release().split(".")[:2]),
        "kubernetes": output_of([BIN / "kube-apiserver", "--version"]).split()[1],
        "etcd": output_of([*from_image("etcd"), "--version"]).split()[2],
    }


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def tables(rows: Rows, runs: list[Json], verdicts: list[Verdict]) -> str:
    figures = table(["", *(run["size"] for run in runs)], ([name, *map(show, runs)] for name, show in rows.items()))
    return f"{figures}\n\n" + table(
        ["Target", "Measured", "Result"], ([it.target, it.figure, it.word] for it in verdicts)
    )


def pod_method(results: Json) -> str:
    host, latency = results["host"], results["latency"]
    watched = " and ".join(f"{run['restart_watch_seconds']:.0f} s" for run in results["runs"])
    paragraphs = [
        "### What is real and what is simulated",
        f"""The controller is real, and runs under its own RBAC rules. Policies, Services and the nodes' own ports are
        on, as shipped. It talks to a real kube-apiserver {host["kubernetes"]}, with etcd {host["etcd"]} keeping its
        data in memory. There is no OVN, scheduler, controller-manager or admission policy.""",
        f"""Keystone, Neutron and Octavia are replaced by stand-ins. They take {latency["call"] * 1000:g} ms for each
        call, and {latency["port"] * 1000:g} ms more for each port that is created. They pass the same contract tests as
        the lab's OpenStack, but they are faster and do not slow down as they fill.""",
        """The nodes in the table's heading are simulated. They acknowledge ports at once, plug nothing, and report a
        pod as running when it has its KuryrPort. They share three watches, read nothing for a pod, and send no
        heartbeats, so the API server has far less to do than with real nodes. They do not evaluate policies. Pods with
        policies therefore run on nodes of their own, where the controller chooses the ports. The other nodes choose
        from their default pool.""",
        """One further node has a real kuryr-daemon, which starts when all pods run. It has its own network, mount and
        cgroup namespaces, and a real ovsdb-server. It loads its socket hooks, writes nftables, and plugs its own port
        and its pool. There is no ovs-vswitchd or ovn-controller, so the suite marks its interfaces as installed. It
        gets no pod, no CNI call and no traffic. Its memory does not include the kernel's maps, nor its CPU time that of
        `nft`. Its data is counted on its link, with all headers. A watch counts as a request each time that it is
        renewed.""",
        "### How the cost of pods is measured",
        f"""Each size gets a fresh cluster, with default pool sizes, a pool idle time of {POOL_IDLE_SECONDS} s and a
        drift check every {DRIFT_SECONDS} s. A namespace has {workloads.PODS_PER_NAMESPACE} pods in
        {len(workloads.REPLICAS)} workloads of {min(workloads.REPLICAS)} to {max(workloads.REPLICAS)} pods, which go to
        the nodes in turn. Each workload has a Service of type ClusterIP, and so a load balancer. Of every
        {len(workloads.ISOLATED)} namespaces, {sum(workloads.ISOLATED)} have a default deny,
        {len(workloads.COMMON_POLICIES) - 1} policies that allow traffic for all pods, and one policy for each workload
        that admits another workload.""",
        f"""The policies are created first. Then {scenario.WORKLOADS_AT_ONCE} workloads start at a time, each with all
        of its pods at once. A workload's Service and EndpointSlice are written when its pods run. Later
        {scenario.REPLACED_PODS} pods are replaced, each with one change of an EndpointSlice.""",
        f"""The controller's CPU time and requests are counted from its first start. They cover filling and shrinking
        the pools, and end after {IDLE_SECONDS} idle seconds. Kubernetes requests are counted in the audit log.""",
        f"""The controller is then restarted twice, and peak memory includes both restarts. After the first restart,
        writes are counted until the controller has been ready for {watched} at the two sizes. At the second restart, a
        pod with policies is created and timed. PSS is sampled twice a second.""",
    ]
    return with_source("pods", paragraphs, results)


def service_method(results: Json) -> str:
    paragraphs = [
        "### How the cost of Services is measured",
        f"""The controller and the API server are real, as in the suite for pods, but there are no pods or nodes.
        Octavia is replaced by a stand-in for the OVN provider. It takes {results["latency"]["call"] * 1000:g} ms for
        each call, and locks a load balancer for {LOCKED_SECONDS:g} s after a write. It passes the same contract tests
        as the lab's Octavia, which is far slower.""",
        f"""Each Service is of type ClusterIP, and has one port and {services.ENDPOINTS} endpoints. One endpoint of each
        Service is then replaced. Costs are counted from the controller's first start until it has been idle for
        {IDLE_SECONDS} seconds, with a drift check every {DRIFT_SECONDS} s. After that the controller is restarted, and
        finally the Services are deleted.""",
    ]
    return with_source("services", paragraphs, results)


def policy_method(results: Json) -> str:
    paragraphs = [
        "### How the cost of NetworkPolicies is measured",
        f"""The controller and the API server are real, and the nodes and Neutron are simulated as in the suite for
        pods. The stand-in creates rules far faster than Neutron does. There is one node for every two namespaces.
        Each namespace has {len(policies.APPS)} pods, a
        Service and {len(policies.POLICIES)} policies. One policy is a default deny, and the others allow traffic by IP
        block, by pod, by namespace and by named port.""",
        f"""The policies are created all at once, while the pods are running. Then each pod is replaced
        {policies.GENERATIONS - 1} times. The costs include the pods and their pools, and are counted until the
        controller has been idle for {IDLE_SECONDS} seconds.""",
    ]
    return with_source("policies", paragraphs, results)


def group_method(results: Json) -> str:
    factor, seconds = NOISE["median"]
    paragraphs = [
        "### How active controllers are measured",
        """Three real controllers run against the simulated nodes and the stand-ins of the suites above. Each controller
        logs in as a different user, so the API server and the stand-ins can count its share of the work.""",
        f"""A burst of pods and Services arrives in {group.WAVES} waves, one each second, whether or not the previous
        wave has been served. There are two bursts, each on fresh nodes and with the same cluster IPs. Half way through
        the second burst, the leader gets SIGKILL and stays dead.""",
        f"""A pod is timed until it has its port, and a Service until its load balancer has settled. The times come from
        the second half of each burst, which includes the time in which the other controllers take over. Their work
        counts as not delayed under two conditions. The median and 95th percentile must be at most {factor:g}
        times those of the first burst, plus {seconds:g} s. The slowest time must be at most {NOISE["slowest"][1]:g} s
        longer than in the first burst.""",
    ]
    return with_source("group", paragraphs, results)


def with_source(suite: str, paragraphs: list[str], results: Json) -> str:
    host = results["host"]
    source = f"""These figures are from the suite `{suite}` of `sudo make scale`, run once on {results["date"]}.
        Everything shared {host["cores"]} cores of {host["cpu"]} and {host["memory_gib"]} GiB, under Linux
        {host["linux"]}."""
    texts = (" ".join(text.split()) for text in (source, *paragraphs))
    return "\n\n".join(textwrap.fill(text, 120, break_on_hyphens=False) for text in texts)


def publish(page: Path, suite: str, block: str) -> None:
    begin, end = f"<!-- scale {suite} -->", f"<!-- /scale {suite} -->"
    before, _, rest = (page.read_text() if page.exists() else "").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise Failure(f"{page} has no place for the figures: add the lines {begin} and {end}")
    page.write_text(f"{before}{begin}\n{block}\n{end}{after}")
