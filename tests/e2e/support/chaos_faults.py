"""The soak's faults. Each returns when it has been undone.

node2's daemon and one spared controller are paused but never ended, so that their memory use can be followed.
"""

import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from support.lab import SERVICES, Service, attempt, reboot, sh

# This is longer than the Lease, and shorter than systemd's watchdog.
PAUSE_SECONDS = 14
# This is longer than a controller may act without a renewal, and often too short for the others to take its place.
NAP_SECONDS = 7.5
BAD_REPLY_SECONDS = 20


@dataclass
class Controllers:
    all: Sequence[Service]
    leader: Callable[[], Service | None]
    spared: Service | None = None


def kill(service: Service) -> None:
    """Kills the service. systemd then starts it again."""
    service.systemctl("kill -s KILL")


def pause(service: Service, seconds: float = PAUSE_SECONDS) -> None:
    service.systemctl("kill -s STOP")
    time.sleep(seconds)
    service.systemctl("kill -s CONT")


def keep_down(service: Service, signal: str) -> None:
    sh(service.machine, f"systemctl kill -s {signal} {service.unit}; systemctl stop {service.unit}")
    time.sleep(PAUSE_SECONDS)
    service.systemctl("start")


def restart(machine: str, *units: str) -> None:
    sh(machine, f"systemctl kill -s KILL {' '.join(units)}; systemctl restart {' '.join(units)}")


def free_stuck_load_balancers() -> int:
    """A killed Octavia forgets its queued work, and those load balancers stay locked until an operator does this."""
    stuck = (
        "provisioning_status LIKE 'PENDING%' AND COALESCE(updated_at, created_at) < UTC_TIMESTAMP() - INTERVAL 1 MINUTE"
    )
    statements = f"UPDATE load_balancer SET provisioning_status = 'ERROR' WHERE {stuck}; SELECT ROW_COUNT()"
    return int(sh("control", "mariadb --skip-column-names octavia", statements))


def free_stranded_custom_resources() -> int:
    """Runs the remedy that `kuryrctl gc` prints.

    An API server that is starting can delete a namespace before the custom resources in it.
    """
    remedies = re.findall(r"run `(kubectl create namespace .*)`", attempt("control", "kuryrctl gc").stdout)
    for remedy in remedies:
        sh("control", remedy)
    return len(remedies)


def all_faults(
    inject: Callable[..., None], rng: random.Random, controllers: Controllers
) -> dict[str, Callable[[], None]]:
    def spoil(action: str, **fields: Any) -> None:
        rule = {"match": "", "action": action, "chance": 0.3, **fields}
        inject(*({"service": service, **rule} for service in ("neutron", "octavia", "api")))
        time.sleep(BAD_REPLY_SECONDS)
        inject()

    def anyone() -> Service:
        return rng.choice(controllers.all)

    def killable() -> Service:
        """Picks a controller that may be killed.

        It draws the same random numbers whichever one is spared, because that depends on the clock and would spoil the
        seed.
        """
        return next(it for it in rng.sample(controllers.all, len(controllers.all)) if it is not controllers.spared)

    def kill_leader() -> None:
        other = killable()
        if controllers.spared and controllers.leader() is controllers.spared:
            pause(controllers.spared)
        leader = controllers.leader()
        keep_down(leader if leader and leader is not controllers.spared else other, "KILL")

    def pause_leader() -> None:
        other = anyone()
        pause(controllers.leader() or other)

    return {
        "kill a controller": lambda: kill(killable()),
        "kill the leader for a while": kill_leader,
        "stop a controller for a while": lambda: keep_down(killable(), "TERM"),
        "restart a controller": lambda: killable().systemctl("restart"),
        "pause a controller": lambda: pause(anyone()),
        "pause a controller briefly": lambda: pause(anyone(), NAP_SECONDS),
        "pause the leader": pause_leader,
        "kill a daemon": partial(kill, SERVICES["node1"]),
        "pause a daemon": lambda: pause(SERVICES[rng.choice(["node1", "node2"])]),
        "restart Neutron": partial(restart, "control", "neutron"),
        "restart Octavia": partial(restart, "control", "octavia", "octavia-driver-agent"),
        "restart the API server": partial(restart, "control", "kube-apiserver"),
        "restart Open vSwitch": partial(sh, "node1", "systemctl restart openvswitch-switch; /lab/guest/underlay 11"),
        "restart containerd": lambda: sh(rng.choice(["node1", "node2"]), "systemctl restart containerd"),
        "reboot a node": partial(reboot, "node1"),
        "lose replies": partial(spoil, "lose-reply"),
        "delay requests past their timeout": partial(spoil, "delay", seconds=25, chance=0.1),
        "delay replies": partial(spoil, "delay-reply", seconds=4),
        "fail requests": partial(spoil, "status", status=503),
    }
