"""The pools of warm ports, as the tests see them."""

import json
from typing import Any

import pytest

from support.lab import NODES, inventory, kubectl, pod_ports, sh, until

SMALL = "[kubernetes]\nvif_pool_driver = neutron\n[vif_pool]\nports_pool_min = 2\nports_pool_batch = 2\n"
# Runs a test twice. Its parameter `pooled` says whether pools are on.
WITH_AND_WITHOUT = pytest.mark.parametrize(
    "pooled", [True, pytest.param(False, marks=pytest.mark.without("pools"))], ids=["pools", "no pools"]
)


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


def is_at_rest(pool: dict[str, Any]) -> bool:
    """Whether no refill or removal is under way. Unlike a settled pool, this one may be drained or unable to grow."""
    status = pool.get("status", {})
    has_counted_all = idle(pool) + status.get("inUse", 0) == len(pool["spec"].get("ports", {}))
    is_full = "wanted" in status and idle(pool) >= status["wanted"]
    return "trouble" in status or (has_counted_all and is_full)


def await_rest() -> None:
    """Waits until the pools have counted every pod and no longer change. There need not be any pool."""

    def are_at_rest() -> bool:
        found, claimed = pools(), claimed_ports()
        counted = (
            it.get("status", {}).get("inUse") == len(claimed & it["spec"].get("ports", {}).keys()) for it in found
        )
        return all(counted) and all(map(is_at_rest, found))

    until(are_at_rest, "the pools to come to rest")


def settle() -> None:
    until(lambda: [is_settled(pool) for pool in pools()] == [True] * len(NODES), "the pools to settle")


def kuryrctl(arguments: str) -> str:
    return sh("control", f"kuryrctl pool {arguments}")


def claimed_ports() -> set[str]:
    return set(kubectl("get kuryrports -A -o jsonpath={..interface_id}").split())


def is_pooled(port: dict[str, Any]) -> bool:
    return " pool=" in port["description"]


def ports_in_use() -> list[dict[str, Any]]:
    """Returns Kuryr's Neutron ports for pods, except the warm ones that no pod has."""
    claimed = claimed_ports()
    return [port for port in pod_ports() if not is_pooled(port) or port["id"] in claimed]


def inventory_without_pools() -> set[str]:
    """Pools grow and shrink by themselves, so a comparison of two inventories must leave their ports out."""
    before = {f"ports {port['id']}" for port in pod_ports() if is_pooled(port)}
    return inventory() - before - {f"ports {port['id']}" for port in pod_ports() if is_pooled(port)}
