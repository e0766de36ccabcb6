"""Pods at one size: fill the pools, start the pods, settle, idle, and restart twice."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from scale import accounts
from scale.common import Json, until
from scale.controller import POOL_IDLE_SECONDS
from scale.nodes import Assignment, Nodes
from scale.rig import Rig, Setup, rigged

# Nodes take turns, so that each sees its pods arrive at the same pace whatever the size of the cluster.
NODES_AT_ONCE = 25
PODS_AT_ONCE = 4
PODS_PER_NAMESPACE = 100
# A pool remembers demand for up to 70 s, and then keeps its spare ports for the idle time.
EARLIEST_SETTLING = 70 + POOL_IDLE_SECONDS + 10
QUIET_SECONDS = POOL_IDLE_SECONDS + 5
LATEST_SETTLING = 420


@dataclass(frozen=True)
class Size:
    nodes: int
    pods: int

    def __str__(self) -> str:
        return f"{self.nodes}x{self.pods}"


class Scenario:
    def __init__(self, rig: Rig, size: Size) -> None:
        self.rig, self.size, self.controller = rig, size, rig.controller
        self.user = rig.plane.client()
        self.nodes = Nodes(rig.plane.client(), rig.plane.client(), rig.cloud.neutron, rig.tasks)
        self.node_names = [f"node-{n}" for n in range(size.nodes)]
        self.namespaces = [f"team-{n}" for n in range(max(2, size.pods // PODS_PER_NAMESPACE))]
        self.started: dict[str, tuple[str, Assignment]] = {}
        self.waits: list[float] = []

    async def run(self) -> Json:
        nodes, pods = self.size.nodes, self.size.pods
        result: Json = {"size": f"{nodes:,} nodes, {pods:,} pods", "nodes": nodes, "pods": pods}
        await self.populate()
        result |= await self.warm_up()
        result |= await self.start_pods()
        result |= await self.settle()
        result |= await self.rig.idle() | {"ports": len(self.rig.cloud.neutron.ports.rows)}
        result |= await self.rig.restart_idle()
        result |= await self.restart_under_a_pod()
        result |= await self.check_accounts()
        return result | self.rig.peak_memory()

    async def populate(self) -> None:
        async def create(namespace: str) -> None:
            await self.user.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
            account = {"metadata": {"name": "default"}}
            await self.user.call("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", account)

        await asyncio.gather(*map(create, self.namespaces), *map(self.nodes.register, self.node_names))

    async def warm_up(self) -> Json:
        self.rig.say("starting the controller")
        began, nodes = time.monotonic(), self.nodes
        self.controller.start(self.rig.tasks)
        await self.controller.await_ready()
        await until(
            lambda: nodes.filled_pools() >= self.size.nodes,
            300,
            lambda: f"only {nodes.filled_pools()} pools are filled: see {self.controller.process.log}",
        )
        return {"pools": len(nodes.pools), "warm_up_seconds": time.monotonic() - began}

    async def start_pod(self, name: str, namespace: str, node: str) -> Assignment:
        began = time.monotonic()
        assignment = await self.nodes.start_pod(self.user, namespace, name, node)
        self.started[name] = node, assignment
        self.waits.append(assignment.seen_at - began)
        if len(self.started) % 2000 == 0:
            self.rig.say(f"{len(self.started)} pods run")
        return assignment

    async def start_pods(self) -> Json:
        size, namespaces = self.size, self.namespaces
        per_node = size.pods // size.nodes

        async def fill(turns: Iterator[tuple[int, str]]) -> None:
            for index, node in turns:
                numbers = range(index * per_node, (index + 1) * per_node)
                for at in range(0, per_node, PODS_AT_ONCE):
                    group = numbers[at : at + PODS_AT_ONCE]
                    await asyncio.gather(
                        *(self.start_pod(f"web-7c5ddbdf54-{n}", namespaces[n % len(namespaces)], node) for n in group)
                    )

        self.rig.say(f"starting {size.pods} pods")
        processes = {
            "kube-apiserver": self.rig.plane.server,
            "etcd": self.rig.plane.etcd,
            "controller": self.controller.process,
        }

        def cpu() -> dict[str, float]:
            return {"simulation": time.process_time()} | {name: one.cpu_seconds() for name, one in processes.items()}

        began, before, turns = time.monotonic(), cpu(), enumerate(self.node_names)
        await asyncio.gather(*(fill(turns) for _ in range(NODES_AT_ONCE)))
        seconds, waits = time.monotonic() - began, sorted(self.waits)
        return {
            "load_seconds": seconds,
            "load_cpu_seconds": {name: after - before[name] for name, after in cpu().items()},
            "pods_per_second": size.pods / seconds,
            "wait_median_seconds": statistics.median(waits),
            "wait_p99_seconds": waits[len(waits) * 99 // 100],
        }

    async def settle(self) -> Json:
        self.rig.say("waiting for the controller's writes to end")
        return {"settle_seconds": await self.rig.await_quiet(QUIET_SECONDS, EARLIEST_SETTLING, LATEST_SETTLING)}

    async def restart_under_a_pod(self) -> Json:
        self.rig.say("restarting the controller as a pod is created")
        await self.controller.stop()
        began = time.monotonic()
        self.controller.start(self.rig.tasks)
        # Last in every list, so that it cannot be served ahead of the pods that were there before.
        assignment = await self.start_pod("web-late", max(self.namespaces), self.node_names[-1])
        return {"restart_seconds": assignment.seen_at - began}

    async def check_accounts(self) -> Json:
        self.rig.say("comparing pods, pools and ports")
        await self.rig.await_quiet(5, 0, 60)
        found = await accounts.discrepancies(self.user, self.rig.cloud.neutron.ports.rows, self.started)
        return {"discrepancies": found}


async def measure(setup: Setup, size: Size) -> Json:
    async with rigged(setup, "vif") as rig:
        scenario = Scenario(rig, size)
        rig.endless += map(rig.tasks.create_task, (scenario.nodes.follow_ports(), scenario.nodes.follow_pools()))
        return await scenario.run()
