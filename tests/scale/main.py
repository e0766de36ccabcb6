"""Measures the controller on simulated clusters, and fails if it misses a target.

The suite `pods` is a whole cluster, and has one real daemon too. Services, policies and a group of active controllers
are also measured apart. Each suite, at its default settings, rewrites its part of docs/performance.md.
"""

import argparse
import asyncio
import datetime
import gc
import json
import re
import shutil
import sys
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from scale import group, isolation, policies, report, scenario, services, targets
from scale.cloud import Latency
from scale.common import Failure, Json
from scale.control_plane import BIN
from scale.rig import IDLE_SECONDS, Setup
from scale.workloads import PODS_PER_NAMESPACE, Size

ROOT = Path(__file__).resolve().parents[2]
LATENCY = Latency(call=0.02, port=0.01)
# At all sizes but the largest, which is watched for as long as an idle cluster.
SHORT_RESTART_WATCH = 15


class Suite(NamedTuple):
    sizes: list[Any]
    measure: Callable[[Setup, Any], Coroutine[None, None, Json]]
    judge: Callable[[list[Json]], list[targets.Verdict]]
    rows: report.Rows
    method: Callable[[Json], str]


SIZES = [Size(100, 3000), Size(1000, 30_000)]
SUITES = {
    "pods": Suite(SIZES, scenario.measure, targets.of_pods, report.POD_ROWS, report.pod_method),
    "services": Suite([200, 2000], services.measure, targets.of_services, report.SERVICE_ROWS, report.service_method),
    "policies": Suite([50, 500], policies.measure, targets.of_policies, report.POLICY_ROWS, report.policy_method),
    # Services a burst. Many more would fill two cores, and the times would be those of the host's queue.
    "group": Suite([240], group.measure, targets.of_group, report.GROUP_ROWS, report.group_method),
}


def parse_sizes(text: str) -> list[Size]:
    sizes = set()
    for word in text.split(","):
        found = re.fullmatch(r"(\d+)x(\d+)", word)
        nodes, pods = map(int, found.groups()) if found else (0, 0)
        if nodes < 2 or pods < 2 * PODS_PER_NAMESPACE or pods % PODS_PER_NAMESPACE:
            rule = f"two or more nodes, and the pods of two or more namespaces of {PODS_PER_NAMESPACE}"
            raise argparse.ArgumentTypeError(f"'{word}' is no size: give {rule}, as in 20x600")
        sizes.add(Size(nodes, pods))
    return sorted(sizes, key=lambda size: size.pods)


def parse_counts(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d{0,3}(,[1-9]\d{0,3})*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is no list of counts: give numbers below 10,000, as in 20,200")
    return sorted(set(map(int, text.split(","))))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=SUITES, help="one of the four")
    for name, (sizes, *_) in SUITES.items():
        parse, form = (parse_sizes, "NODESxPODS") if name == "pods" else (parse_counts, "COUNT")
        add(f"--{name}", type=parse, default=sizes, help=f"{form},... (default {','.join(map(str, sizes))})")
    add("--bin-dir", type=Path, default=ROOT / "target/release", help="holds Kuryr's programs")
    add("--output", type=Path, default=ROOT / "target/scale", help="the directory for the results and the logs")
    add(
        "--call-latency", type=float, default=LATENCY.call, help="seconds for each OpenStack call (default %(default)s)"
    )
    add("--port-latency", type=float, default=LATENCY.port, help="and for each port created (default %(default)s)")
    return parser.parse_args()


def run_suite(name: str, arguments: argparse.Namespace, scratch: Path) -> bool:
    """False if a target is missed."""
    suite, sizes = SUITES[name], getattr(arguments, name)
    path, latency = scratch.parent / f"{name}.json", Latency(arguments.call_latency, arguments.port_latency)
    # An older run's figures must not pass for those of one that failed.
    path.unlink(missing_ok=True)
    host = report.surroundings()
    runs: list[Json] = []
    for size in sizes:
        label = f"{name}-{size}"
        state, logs = scratch / label, scratch.parent / label
        state.mkdir()
        logs.mkdir(exist_ok=True)
        for old in logs.glob("*.log"):
            old.unlink()
        print(f"[{label}] starting etcd and kube-apiserver; the logs are in {logs}", flush=True)
        watch = IDLE_SECONDS if size == sizes[-1] else SHORT_RESTART_WATCH
        setup = Setup(label, arguments.bin_dir.resolve(), latency, state, logs, watch)
        runs.append(asyncio.run(suite.measure(setup, size)))
        shutil.rmtree(state)
    verdicts = suite.judge(runs)
    results = {"date": str(datetime.date.today()), "host": host, "latency": asdict(latency), "runs": runs}
    path.write_text(json.dumps(results | {"targets": list(map(asdict, verdicts))}, indent=2) + "\n")
    tables = report.tables(suite.rows, runs, verdicts)
    print(f"\n{tables}\n\nAll figures are in {path}\n")
    if (sizes, latency) == (suite.sizes, LATENCY):
        report.publish(ROOT / "docs/performance.md", name, f"{tables}\n\n{suite.method(results)}")
    return all(verdict.met is not False for verdict in verdicts)


def run_all(arguments: argparse.Namespace) -> int:
    scratch = arguments.output.resolve() / "scratch"
    isolation.furnish(scratch)
    # The collector would otherwise walk tens of thousands of ports again and again.
    gc.set_threshold(50_000)
    outcomes = [run_suite(name, arguments, scratch) for name in SUITES if arguments.only in (None, name)]
    return int(not all(outcomes))


def main() -> int:
    arguments, status = parse_arguments(), 2
    try:
        for program in (arguments.bin_dir / name for name in ("kuryr-controller", "kuryr-daemon", "kuryrctl")):
            if not program.is_file():
                raise Failure(f"{program} is missing: run 'make build', or give --bin-dir")
        if not (BIN / "kube-apiserver").is_file():
            raise Failure(f"{BIN} has no kube-apiserver: run 'make lab-image', or set LAB_CACHE")
        if isolation.is_inside():
            status = run_all(arguments)
        else:
            counts = arguments.services + arguments.policies + arguments.group
            work = [size.pods / 5 for size in arguments.pods] + [n / 2 for n in counts]
            status = isolation.run_again_inside(sum(900 + seconds for seconds in work))
    except* Failure as failures:
        print(f"scale: {failures.exceptions[0]}", file=sys.stderr)
    except* KeyboardInterrupt:
        status = 130
    return status
