"""The soak's faults. Each returns when it has been undone.

The second controller and node2's daemon are paused but never ended, so that their memory can be followed.
"""

import random
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lab import CONTROLLER, SERVICES, STANDBY, Service, attempt, reboot, sh

# Longer than the Lease, and shorter than systemd's watchdog.
PAUSE_SECONDS = 14
BAD_REPLY_SECONDS = 20


def kill(service: Service) -> None:
    """systemd starts it again."""
    service.systemctl("kill -s KILL")


def pause(service: Service) -> None:
    service.systemctl("kill -s STOP")
    time.sleep(PAUSE_SECONDS)
    service.systemctl("kill -s CONT")


def restart(machine: str, *units: str) -> None:
    sh(machine, f"systemctl kill -s KILL {' '.join(units)}; systemctl restart {' '.join(units)}")


def free_stuck_balancers() -> int:
    """A killed Octavia forgets its queued work, and keeps those balancers locked until an operator does this."""
    stuck = (
        "provisioning_status LIKE 'PENDING%' AND COALESCE(updated_at, created_at) < UTC_TIMESTAMP() - INTERVAL 1 MINUTE"
    )
    statements = f"UPDATE load_balancer SET provisioning_status = 'ERROR' WHERE {stuck}; SELECT ROW_COUNT()"
    return int(sh("control", "mariadb --skip-column-names octavia", statements))


def free_stranded_records() -> int:
    """Does what `kuryrctl gc` asks for. An API server that is starting lets a namespace go before its records."""
    cures = re.findall(r"Run `(kubectl create namespace .*)`", attempt("control", "kuryrctl gc").stdout)
    for cure in cures:
        sh("control", cure)
    return len(cures)


def deck(inject: Callable[..., None], dice: random.Random) -> dict[str, Callable[[], None]]:
    def spoil(action: str, **fields: Any) -> None:
        rule = {"match": "", "action": action, "chance": 0.3, **fields}
        inject(*({"service": service, **rule} for service in ("neutron", "octavia", "api")))
        time.sleep(BAD_REPLY_SECONDS)
        inject()

    return {
        "kill a controller": partial(kill, CONTROLLER),
        "stop and start a controller": partial(CONTROLLER.systemctl, "restart"),
        "pause a controller": partial(pause, CONTROLLER),
        "pause the other controller": partial(pause, STANDBY),
        "kill a daemon": partial(kill, SERVICES["node1"]),
        "pause a daemon": lambda: pause(SERVICES[dice.choice(["node1", "node2"])]),
        "restart Neutron": partial(restart, "control", "neutron"),
        "restart Octavia": partial(restart, "control", "octavia", "octavia-driver-agent"),
        "restart the API server": partial(restart, "control", "kube-apiserver"),
        "restart Open vSwitch": partial(sh, "node1", "systemctl restart openvswitch-switch; /lab/guest/underlay 11"),
        "restart containerd": lambda: sh(dice.choice(["node1", "node2"]), "systemctl restart containerd"),
        "reboot a node": partial(reboot, "node1"),
        "lose replies": partial(spoil, "lose-reply"),
        "delay requests past their timeout": partial(spoil, "delay", seconds=25, chance=0.1),
        "delay replies": partial(spoil, "delay-reply", seconds=4),
        "fail requests": partial(spoil, "status", status=503),
    }
