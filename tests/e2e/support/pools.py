"""The pools of warm ports, as the tests see them."""

import json
from typing import Any

from support.lab import NODES, kubectl, sh, until

SMALL = "[kubernetes]\nvif_pool_driver = neutron\n[vif_pool]\nports_pool_min = 2\nports_pool_batch = 2\n"


def pools() -> list[dict[str, Any]]:
    return json.loads(kubectl("get kuryrportpools -o json"))["items"]


def pool(node: str = "node1") -> dict[str, Any]:
    (found,) = [pool for pool in pools() if pool["spec"]["nodeName"] == node]
    return found


def listed(node: str = "node1") -> dict[str, Any]:
    return pool(node)["spec"]["ports"]


def idle(pool: dict[str, Any]) -> int:
    status = pool.get("status", {})
    return status.get("ready", 0) + status.get("unchecked", 0)


def is_settled(pool: dict[str, Any]) -> bool:
    status = pool.get("status", {})
    counted = idle(pool) + status.get("inUse", 0)
    return idle(pool) >= status.get("wanted", 0) > 0 and counted == len(pool["spec"]["ports"])


def settle() -> None:
    until(lambda: [is_settled(pool) for pool in pools()] == [True] * len(NODES), "the pools to settle")


def kuryrctl(arguments: str) -> str:
    return sh("control", f"kuryrctl pool {arguments}")
