"""Writes the results into docs/performance.md and its chart, and the notes on the run into README.md."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

from figures import (
    Results,
    Target,
    failover_targets,
    load_balancer_targets,
    nested_targets,
    pod_targets,
    policy_targets,
    published_targets,
    ratio,
    service_targets,
    stress_targets,
)

HERE = Path(__file__).resolve().parent
DOCS = HERE.parents[1] / "docs"
RESULTS = HERE / "results"

NAMES = {
    "bridge": "bridge plugin",
    "kuryr": "Kuryr",
    "kuryr-ovs": "Kuryr, ML2/OVS",
    "noop": "Kuryr, no pools",
    "python-pools": "Python Kuryr, pools",
    "python": "Python Kuryr, no pools",
}


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def cell(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def comparison(results: Results) -> str:
    def memory(key: str) -> Callable[[str], float | None]:
        return lambda name: ratio(results.median(name, "memory", key), 1024)

    rows: list[tuple[str, Callable[[str], float | None], str]] = [
        ("Pods started one at a time", lambda name: len(results.starts(name)) or None, "{}"),
        ("Pod start, median", results.start_median, "{:.3f} s"),
        ("Pod start, 99th percentile", results.start_p99, "{:.3f} s"),
        ("Pod start, slowest", lambda name: max(results.starts(name), default=None), "{:.3f} s"),
        ("Mean CNI ADD", results.cni_add, "{:.3f} s"),
        ("First connections that failed", results.failed, "{:.0f}"),
        ("50 pods at once", results.burst, "{:.1f} s"),
        ("Idle memory (PSS), controller", memory("controller_kib"), "{:.0f} MiB"),
        ("Idle memory (PSS), daemon", memory("daemon_kib"), "{:.0f} MiB"),
    ]
    return table(
        ["", *NAMES.values()], [[title, *(cell(figure(name), form) for name in NAMES)] for title, figure, form in rows]
    )


def chart(results: Results) -> str:
    medians = {name: median for name in NAMES if (median := results.start_median(name))}
    width, left, longest, top, step = 740, 220, 430, 56, 34
    height = top + step * len(medians) + 12
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' role="img" font-family="sans-serif" font-size="15" fill="#1f2328">',
        "<title>Median time from creating a pod to its first TCP connection</title>",
        # An image cannot see the page's colours, so it brings its own background.
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8" fill="#fff" stroke="#d0d7de"/>',
        '<text x="20" y="32" font-weight="bold">Pod created to first TCP connection, median (shorter is better)</text>',
    ]
    for row, (name, median) in enumerate(medians.items()):
        y, length = top + step * row, longest * median / max(medians.values())
        colour = "#0969da" if NAMES[name].startswith("Kuryr") else "#8c959f"
        lines += [
            f'<text x="{left - 12}" y="{y + 16}" text-anchor="end">{NAMES[name]}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="22" fill="{colour}"/>',
            f'<text x="{left + length + 8:.1f}" y="{y + 16}">{median:.2f} s</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


def verdicts(targets: list[Target]) -> str:
    rows = [[target.what, target.bound, target.shown, target.verdict] for target in targets]
    return table(["Target, under OVN", "Bound", "Measured", "Result"], rows)


def pods(results: Results) -> list[str]:
    (DOCS / "performance.svg").write_text(chart(results))
    return [
        "![Median pod start of each contestant, as in the table below](performance.svg)",
        comparison(results),
        verdicts(pod_targets(results)),
    ]


def backend_table(results: Results, names: dict[str, str], form: str) -> str:
    titles = {
        "first_reply_s": "first reply",
        "all_backends_s": "all have replied",
        "added_s": "adding one",
        "removed_s": "removing one",
    }
    rows = [
        [f"{count} backends: {title}", *(cell(results.median(name, size, key), form) for name in names)]
        for size, count in (("few", 10), ("many", 50))
        for key, title in titles.items()
    ]
    return table(["", *names.values()], rows)


def services(results: Results) -> list[str]:
    sizes = {"services-100": "100 Services", "services-10000": "10,000 Services"}
    figures = {
        "A TCP handshake with a cluster IP": ("connect", "cluster_ip_us", 1, "{:.1f} µs"),
        "A TCP handshake straight with a pod": ("connect", "straight_us", 1, "{:.1f} µs"),
        "The daemon's CPU time for an endpoint's change": ("change", "cpu_s", 1e-6, "{:.0f} µs"),
        "Memory of the daemon and its maps": ("memory", "daemon_kib", 1024, "{:.1f} MiB"),
    }
    rows = [
        [title, *(cell(ratio(results.median(size, measurement, key), unit), form) for size in sizes)]
        for title, (measurement, key, unit, form) in figures.items()
    ]
    return [
        backend_table(results, {"kuryr": "Kuryr", "kube-proxy": "kube-proxy"}, "{:.3f} s"),
        table(["", *sizes.values()], rows),
        verdicts(service_targets(results)),
    ]


def load_balancers(results: Results) -> list[str]:
    names = {"kuryr": "Kuryr, OVN provider", "python": "Python Kuryr", "octavia": "Direct calls to Octavia"}
    return [backend_table(results, names, "{:.2f} s"), verdicts(load_balancer_targets(results))]


def published(results: Results) -> list[str]:
    def failed(members: str, change: str) -> str:
        lost, calls = (results.total(members, change, key) for key in ("failed", "calls"))
        return "" if calls is None else f"{lost:,.0f} of {calls:,.0f}"

    kinds = {"nodes": "Nodes as members", "pods": "Pods as members"}
    changes = {"rollouts": "Rolling updates", "scale": "A scale from 20 to 3", "drain": "The drain of a node"}
    rows = [[title, *(failed(members, change) for members in kinds)] for change, title in changes.items()]
    ways = {
        "service_s": "A Service",
        "when_active_s": "Direct calls",
        "at_once_s": "Direct calls that do not wait for the load balancer",
    }
    times = [[title, cell(results.median("kuryr", "creation", key), "{:.2f} s")] for key, title in ways.items()]
    return [
        table(["Calls that failed", *kinds.values()], rows),
        table(["", "First reply from outside"], times),
        verdicts(published_targets(results)),
    ]


def policies(results: Results) -> list[str]:
    names = {"kuryr": "Kuryr", "python": "Python Kuryr", "bridge": "bridge plugin"}
    figures = {
        "A deny takes effect": ("policy", "deny_s"),
        "An allow takes effect": ("policy", "allow_s"),
        "A Deployment's first pod": ("first", "first_s"),
        "Each later pod": ("scaleup", "paced_s"),
        "Each later pod, without a pause": ("scaleup", "unbroken_s"),
    }
    rows = [
        [title, *(cell(results.median(name, *key), "{:.2f} s") for name in names)] for title, key in figures.items()
    ]
    return [table(["", *names.values()], rows), verdicts(policy_targets(results))]


def stress(results: Results) -> list[str]:
    loads = {"alone": "No load", "crowd": "300 policies", "large": "A large policy", "backlog": "Nine Services"}
    figures = {"A deny takes effect": "deny_s", "A pod starts": "pod_s", "A Service answers": "service_s"}
    rows = [
        [title, *(cell(results.median("kuryr", load, key), "{:.2f} s") for load in loads)]
        for title, key in figures.items()
    ]
    return [table(["", *loads.values()], rows), verdicts(stress_targets(results))]


def failover(results: Results) -> list[str]:
    return [verdicts(failover_targets(results))]


def nested(results: Results) -> list[str]:
    names = {"nested-vlan": "Kuryr, `nested-vlan`", "vxlan": "VXLAN overlay"}
    figures = {
        "Out of the VM": ("out_mbit_s", "{:.0f} Mbit/s"),
        "Into the VM": ("in_mbit_s", "{:.0f} Mbit/s"),
        "TCP payload in a packet": ("mss", "{:.0f} bytes"),
    }
    rows = [
        [title, *(cell(results.median(name, "stream", key), form) for name in names)]
        for title, (key, form) in figures.items()
    ]
    return [table(["", *names.values()], rows), verdicts(nested_targets(results))]


def run_notes(suite: str, results: Results) -> str:
    document, samples = results.document, f"results/{suite}.json"
    notes = [
        f"The run on {document['date']} took {document['minutes']} minutes.",
        f"Every sample is in [{samples}]({samples}).",
    ]
    if disturbed := results.disturbed():
        notes.append(f"The host was not quiet when these measurements began: {', '.join(disturbed)}.")
    return "\n".join(notes)


def replace_block(page: Path, suite: str, content: str) -> None:
    begin, end = f"<!-- bench {suite} -->", f"<!-- /bench {suite} -->"
    text, found = re.subn(f"(?s){begin}.*?{end}", lambda _: f"{begin}\n{content}\n{end}", page.read_text())
    if found != 1:
        sys.exit(f"bench: {page} must have one block from {begin} to {end}: restore it, then --render")
    page.write_text(text)


def render(suite: str, results: Results) -> None:
    document = results.document
    sections = {
        "pods": pods,
        "services": services,
        "load-balancers": load_balancers,
        "published": published,
        "policies": policies,
        "stress": stress,
        "failover": failover,
        "nested": nested,
    }
    source = (
        f"These figures are from the suite `{suite}` of `sudo make bench`, run on {document['date']}.\n"
        f"The whole lab shared one host: {document['hardware']}."
    )
    replace_block(DOCS / "performance.md", suite, "\n\n".join([*sections[suite](results), source]))
    replace_block(HERE / "README.md", suite, run_notes(suite, results))
