"""Measures the controller on simulated clusters, and fails if it misses a target.

A run with the default sizes and latencies also rewrites its part of docs/performance.md.
"""

import argparse
import asyncio
import datetime
import gc
import json
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from scale import isolation, report, targets
from scale.cloud import Latency
from scale.common import Failure, Json
from scale.control_plane import BIN
from scale.scenario import IDLE_SECONDS, Setup, Size, measure

ROOT = Path(__file__).resolve().parents[2]
SIZES = [Size(50, 2000), Size(500, 20_000)]
LATENCY = Latency(call=0.02, port=0.01)
# At all sizes but the largest, which is watched for as long as an idle cluster.
SHORT_RESTART_WATCH = 15


def parse_sizes(text: str) -> list[Size]:
    sizes = set()
    for word in text.split(","):
        if not (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", word)) or int(found[2]) % int(found[1]):
            raise argparse.ArgumentTypeError(f"'{word}' is no size: give nodes and a multiple of them, as in 10x200")
        sizes.add(Size(int(found[1]), int(found[2])))
    return sorted(sizes, key=lambda size: size.pods)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--sizes", type=parse_sizes, default=SIZES, help=f"NODESxPODS,... (default {','.join(map(str, SIZES))})")
    add("--bin-dir", type=Path, default=ROOT / "target/release", help="holds kuryr-controller and kuryrctl")
    add("--output", type=Path, default=ROOT / "target/scale", help="the directory for results.json and the logs")
    add("--call-latency", type=float, default=LATENCY.call, help="seconds for each Neutron call (default %(default)s)")
    add("--port-latency", type=float, default=LATENCY.port, help="and for each port created (default %(default)s)")
    return parser.parse_args()


def run_all(arguments: argparse.Namespace) -> int:
    output, latency = arguments.output.resolve(), Latency(arguments.call_latency, arguments.port_latency)
    scratch = output / "scratch"
    isolation.furnish(scratch)
    # An older run's figures must not pass for those of one that failed.
    (output / "results.json").unlink(missing_ok=True)
    # The collector would otherwise walk tens of thousands of ports again and again.
    gc.set_threshold(50_000)
    host = report.surroundings()
    runs: list[Json] = []
    for size in arguments.sizes:
        state, logs = scratch / str(size), output / str(size)
        state.mkdir()
        logs.mkdir(exist_ok=True)
        for old in logs.glob("*.log"):
            old.unlink()
        print(f"[{size}] starting etcd and kube-apiserver; the logs are in {logs}", flush=True)
        watch = IDLE_SECONDS if size == arguments.sizes[-1] else SHORT_RESTART_WATCH
        runs.append(asyncio.run(measure(Setup(size, arguments.bin_dir.resolve(), latency, state, logs, watch))))
        shutil.rmtree(state)
    verdicts = targets.judge(runs)
    results = {"date": str(datetime.date.today()), "host": host, "neutron_latency": asdict(latency), "runs": runs}
    text = json.dumps(results | {"targets": list(map(asdict, verdicts))}, indent=2)
    (output / "results.json").write_text(text + "\n")
    tables = report.tables(runs, verdicts)
    print(f"\n{tables}\n\nAll figures are in {output / 'results.json'}")
    if (arguments.sizes, latency) == (SIZES, LATENCY):
        report.publish(ROOT / "docs/performance.md", f"{tables}\n\n{report.method(results)}")
    return int(any(verdict.met is False for verdict in verdicts))


def main() -> int:
    arguments, status = parse_arguments(), 2
    try:
        for program in arguments.bin_dir / "kuryr-controller", arguments.bin_dir / "kuryrctl":
            if not program.is_file():
                raise Failure(f"{program} is missing: run 'make build', or give --bin-dir")
        if not (BIN / "kube-apiserver").is_file():
            raise Failure(f"{BIN} has no kube-apiserver: run 'make lab-image', or set LAB_CACHE")
        if isolation.is_inside():
            status = run_all(arguments)
        else:
            status = isolation.run_again_inside(sum(900 + size.pods / 10 for size in arguments.sizes))
    except* Failure as failures:
        print(f"scale: {failures.exceptions[0]}", file=sys.stderr)
    except* KeyboardInterrupt:
        status = 130
    return status
