"""Gives the run namespaces of its own. However it ends, the kernel removes its processes, network and files."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from scale.common import ADDRESS, Failure

OUTER_NETWORK = "KURYR_SCALE_OUTER_NETWORK"
CGROUP = "KURYR_SCALE_CGROUP"
PROGRAMS = dict.fromkeys(("setpriv", "unshare", "nsenter", "findmnt"), "util-linux") | {
    "ip": "iproute2",
    "mount": "mount",
}


def is_inside() -> bool:
    here = os.readlink("/proc/self/ns/net")
    return os.environ.get(OUTER_NETWORK, here) != here and os.getpid() == 1


def cgroup() -> Path:
    """It was made for this run, and holds nothing but the real daemon."""
    return Path(os.environ[CGROUP])


@contextlib.contextmanager
def new_cgroup() -> Iterator[Path]:
    find = ["findmnt", "--noheadings", "--types=cgroup2", "--first-only", "--output=TARGET"]
    if not (mount := subprocess.run(find, capture_output=True, text=True).stdout.strip()):
        raise Failure("no cgroup2 file system is mounted: mount one")
    ours = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    path = Path(mount, ours, f"kuryr-scale-{os.getpid()}")
    path.mkdir()
    try:
        yield path
    finally:
        # After a timeout or an interrupt, the kernel may still be ending the run's processes.
        deadline = time.monotonic() + 10
        while (path / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        path.rmdir()


def run_again_inside(seconds: float) -> int:
    if os.geteuid() != 0:
        raise Failure("making namespaces takes root: run 'sudo make scale'")
    if OUTER_NETWORK in os.environ:
        raise Failure(f"{OUTER_NETWORK} is set, yet these namespaces are not the run's own: unset it")
    for program, package in PROGRAMS.items():
        if not shutil.which(program):
            raise Failure(f"{program} is missing: install the package {package}")
    # Each of the two passes its parent's death on as SIGKILL.
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment[OUTER_NETWORK] = os.readlink("/proc/self/ns/net")
    try:
        with new_cgroup() as path:
            command += [sys.executable, "-B", *sys.argv]
            return subprocess.run(command, env=environment | {CGROUP: str(path)}, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        raise Failure(f"the run took more than {seconds:.0f} s: try smaller sizes, or an idle machine") from None


def furnish(scratch: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
    scratch.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=700", "scale", scratch], check=True)
