"""One run at one size, on a fresh cluster: fill the pools, start the pods, settle, idle, and restart twice."""

import asyncio
import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from scale import accounts
from scale.cloud import Cloud, Latency
from scale.common import Failure, Json, until
from scale.control_plane import ControlPlane, output_of
from scale.controller import POOL_IDLE_SECONDS, Controller, configuration
from scale.nodes import Assignment, Nodes

# Nodes take turns, so that each sees its pods arrive at the same pace whatever the size of the cluster.
NODES_AT_ONCE = 25
PODS_AT_ONCE = 4
PODS_PER_NAMESPACE = 100
# A pool remembers demand for up to 70 s, and then keeps its spare ports for the idle time.
EARLIEST_SETTLING = 70 + POOL_IDLE_SECONDS + 10
QUIET_SECONDS = POOL_IDLE_SECONDS + 5
LATEST_SETTLING = 420
# Longer than anything that the controller does once a minute.
IDLE_SECONDS = 70
READS = ("GET", "get", "list", "watch")


@dataclass(frozen=True)
class Size:
    nodes: int
    pods: int

    def __str__(self) -> str:
        return f"{self.nodes}x{self.pods}"


@dataclass(frozen=True)
class Setup:
    size: Size
    programs: Path
    latency: Latency
    scratch: Path
    logs: Path
    # For how long the writes of a restarted controller are counted, once it is ready.
    restart_watch: float


class Scenario:
    def __init__(
        self, setup: Setup, plane: ControlPlane, cloud: Cloud, controller: Controller, tasks: asyncio.TaskGroup
    ) -> None:
        self.setup, self.plane, self.cloud, self.controller, self.tasks = setup, plane, cloud, controller, tasks
        self.user = plane.client()
        self.nodes = Nodes(plane.client(), plane.client(), cloud.neutron, tasks)
        self.node_names = [f"node-{n}" for n in range(setup.size.nodes)]
        self.namespaces = [f"team-{n}" for n in range(max(2, setup.size.pods // PODS_PER_NAMESPACE))]
        self.started: dict[str, tuple[str, Assignment]] = {}
        self.waits: list[float] = []
        self.began = time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{self.setup.size} {time.monotonic() - self.began:4.0f}s] {text}", flush=True)

    def writes(self) -> Counter[str]:
        """All of the controller's so far, but for leases."""
        peers = {"Neutron": self.cloud.requests, "Kubernetes": self.plane.audit.requests()}
        return Counter(
            {
                f"{peer} {call}": count
                for peer, calls in peers.items()
                for call, count in calls.items()
                if call.split()[0] not in READS and call.split()[1] != "leases"
            }
        )

    async def run(self, pools: bool) -> Json:
        result: Json = {"nodes": self.setup.size.nodes, "pods": self.setup.size.pods}
        await self.populate()
        result |= await self.warm_up(pools)
        result |= await self.start_pods()
        result |= await self.settle()
        result |= await self.idle()
        result |= await self.restart_idle()
        result |= await self.restart_under_a_pod()
        result |= await self.check_accounts(pools)
        self.controller.memory_mib()
        return result | {"peak_rss_mib": self.controller.peak_rss, "peak_pss_mib": self.controller.peak_pss}

    async def populate(self) -> None:
        async def create(namespace: str) -> None:
            await self.user.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
            account = {"metadata": {"name": "default"}}
            await self.user.call("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", account)

        await asyncio.gather(*map(create, self.namespaces), *map(self.nodes.register, self.node_names))

    async def warm_up(self, pools: bool) -> Json:
        self.say("starting the controller" + ("" if pools else ", which has no pools"))
        began, nodes = time.monotonic(), self.nodes
        self.controller.start(self.tasks)
        await self.controller.await_ready()
        if pools:
            await until(
                lambda: nodes.filled_pools() >= self.setup.size.nodes,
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
            self.say(f"{len(self.started)} pods run")
        return assignment

    async def start_pods(self) -> Json:
        size, namespaces = self.setup.size, self.namespaces
        per_node = size.pods // size.nodes

        async def fill(turns: Iterator[tuple[int, str]]) -> None:
            for index, node in turns:
                numbers = range(index * per_node, (index + 1) * per_node)
                for at in range(0, per_node, PODS_AT_ONCE):
                    group = numbers[at : at + PODS_AT_ONCE]
                    await asyncio.gather(
                        *(self.start_pod(f"web-7c5ddbdf54-{n}", namespaces[n % len(namespaces)], node) for n in group)
                    )

        self.say(f"starting {size.pods} pods")
        processes = {
            "kube-apiserver": self.plane.server,
            "etcd": self.plane.etcd,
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

    async def await_quiet(self, quiet: float, earliest: float, latest: float) -> float:
        """Returns the time until the last write. Writes that never end are left for the next check to report."""
        began = last_write = time.monotonic()
        seen = self.writes()
        while (now := time.monotonic()) < min(began + latest, max(began + earliest, last_write + quiet)):
            await asyncio.sleep(1)
            if (writes := self.writes()) != seen:
                seen, last_write = writes, now + 1
        return last_write - began

    async def settle(self) -> Json:
        self.say("waiting for the controller's writes to end")
        return {"settle_seconds": await self.await_quiet(QUIET_SECONDS, EARLIEST_SETTLING, LATEST_SETTLING)}

    async def idle(self) -> Json:
        self.say(f"idling for {IDLE_SECONDS} s")
        writes, cpu = self.writes(), self.controller.process.cpu_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        requests = self.plane.audit.requests()
        if requests["create kuryrports"] < self.setup.size.pods:
            raise Failure("the audit log lacks requests that were made: check the policy in tests/scale/audit.py")
        memory, total_cpu = self.controller.memory_mib(), self.controller.process.cpu_seconds()
        return {
            "idle_writes": self.writes() - writes,
            "idle_cpu_seconds": total_cpu - cpu,
            "cpu_seconds": total_cpu,
            "final_rss_mib": memory["rss"],
            "final_pss_mib": memory["pss"],
            "neutron_requests": self.cloud.requests.copy(),
            "kubernetes_requests": requests,
            "ports": len(self.cloud.neutron.ports.rows),
        }

    async def restart_idle(self) -> Json:
        self.say(f"restarting the controller, and counting its writes for {self.setup.restart_watch:.0f} s")
        writes = self.writes()
        await self.controller.stop()
        self.controller.start(self.tasks)
        await self.controller.await_ready()
        await asyncio.sleep(self.setup.restart_watch)
        return {"restart_writes": self.writes() - writes, "restart_watch_seconds": self.setup.restart_watch}

    async def restart_under_a_pod(self) -> Json:
        self.say("restarting the controller as a pod is created")
        await self.controller.stop()
        began = time.monotonic()
        self.controller.start(self.tasks)
        # Last in every list, so that it cannot be served ahead of the pods that were there before.
        assignment = await self.start_pod("web-late", max(self.namespaces), self.node_names[-1])
        return {"restart_seconds": assignment.seen_at - began}

    async def check_accounts(self, pools: bool) -> Json:
        self.say("comparing pods, pools and ports")
        await self.await_quiet(5, 0, 60)
        found = await accounts.discrepancies(self.user, self.cloud.neutron.ports.rows, self.started, pools)
        return {"discrepancies": found}


async def measure(setup: Setup) -> Json:
    manifests = output_of([setup.programs / "kuryrctl", "manifests"])
    pools = "name: kuryrportpools.openstack.org" in manifests
    cloud = Cloud(setup.latency)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((await cloud.listen()).close)
        plane = ControlPlane(setup.scratch, setup.logs, cleanup)
        conf = setup.scratch / "kuryr.conf"
        conf.write_text(configuration(plane, cloud, pools))
        controller = Controller(setup.programs / "kuryr-controller", conf, setup.logs / "kuryr-controller.log", cleanup)

        async def guard_cloud() -> None:
            while not cloud.unserved:
                await asyncio.sleep(0.5)
            raise Failure(f"teach the stand-in, with a contract test, to serve {min(cloud.unserved)}")

        async with asyncio.TaskGroup() as tasks:
            endless = [
                tasks.create_task(job) for job in (plane.etcd.supervise(), plane.server.supervise(), guard_cloud())
            ]
            await plane.await_ready()
            plane.apply(manifests)
            scenario = Scenario(setup, plane, cloud, controller, tasks)
            endless.append(tasks.create_task(scenario.nodes.follow_ports()))
            if pools:
                endless.append(tasks.create_task(scenario.nodes.follow_pools()))
            result = await scenario.run(pools)
            await controller.stop()
            for task in endless:
                task.cancel()
    return result
