"""Gives the run namespaces of its own. However it ends, the kernel removes its processes, network and files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scale.common import Failure

OUTER_NETWORK = "KURYR_SCALE_OUTER_NETWORK"
PROGRAMS = {"setpriv": "util-linux", "unshare": "util-linux", "ip": "iproute2", "mount": "mount"}


def is_inside() -> bool:
    here = os.readlink("/proc/self/ns/net")
    return os.environ.get(OUTER_NETWORK, here) != here and os.getpid() == 1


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
        return subprocess.run([*command, sys.executable, "-B", *sys.argv], env=environment, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        raise Failure(f"the run took more than {seconds:.0f} s: try smaller sizes, or an idle machine") from None


def furnish(scratch: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    scratch.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=700", "scale", scratch], check=True)
