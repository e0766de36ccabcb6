"""Measures the time from the end of the leading controller until a pod created at that moment has a port."""

import json
import subprocess
import time
from collections.abc import Callable

from cluster import Json, Namespace, until

UNITS = ("kuryr-controller", "kuryr-standby")


def systemctl(*arguments: str) -> str:
    return subprocess.run(["systemctl", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def leader() -> str | None:
    """Returns the leading unit, but only while the other one stands by."""
    status = {systemctl("show", "--value", "--property=StatusText", unit)[:7]: unit for unit in UNITS}
    return status.get("Serving") if "Standin" in status else None


def measure(space: Namespace, rounds: int, settle: Callable[[], bool]) -> Json:
    subprocess.run(["/lab/guest/standby"], check=True)
    records = f"/apis/openstack.org/v1/namespaces/{space.name}/kuryrports"

    def gap(name: str, signal: str) -> float:
        unit = until(leader, "a leader and a standby")
        quiet.append(settle())
        began = time.time()
        # The unit is also stopped, or systemd would restart it and it would get the Lease back early.
        systemctl("kill", "--signal", signal, unit)
        systemctl("stop", unit)
        space.start(name, "exec sleep inf", "node1")
        until(lambda: any(json.dumps(it["status"]["vifs"]) != "{}" for it in space.items(records)) or None, name, 0.02)
        took = time.time() - began
        space.ready(name)
        space.delete(name)
        until(lambda: not space.items(records) or None, "the record to go")
        systemctl("start", unit)
        return round(took, 3)

    quiet: list[bool] = []
    killed = [gap(f"killed-{n}", "KILL") for n in range(rounds)]
    stopped = [gap(f"stopped-{n}", "TERM") for n in range(rounds)]
    return {"quiet": all(quiet), "killed_s": max(killed), "stopped_s": max(stopped), "seconds": killed + stopped}
