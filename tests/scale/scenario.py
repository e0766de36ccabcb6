"""A whole cluster at one size: fill the pools, start the workloads, add a real node, replace pods, idle and restart."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from scale import accounts, daemon, objects
from scale.common import Json, until
from scale.controller import POOL_IDLE_SECONDS
from scale.kube import KURYR
from scale.nodes import Assignment, Nodes
from scale.rig import Rig, Setup, rigged
from scale.workloads import Layout, Size, Workload

WORKLOADS_AT_ONCE = 8
# The same at every size, so that a daemon's cost of one change can be compared.
REPLACED_PODS = 200
# A pool remembers demand for up to 70 s, and then keeps its spare ports for the idle time.
EARLIEST_SETTLING = 70 + POOL_IDLE_SECONDS + 10
QUIET_SECONDS = POOL_IDLE_SECONDS + 5
LATEST_SETTLING = 420

T = TypeVar("T")


async def in_turns(work: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    turns = iter(items)

    async def take_turns() -> None:
        for item in turns:
            await work(item)

    await asyncio.gather(*(take_turns() for _ in range(WORKLOADS_AT_ONCE)))


def slices_of(workload: Workload) -> str:
    return f"/apis/discovery.k8s.io/v1/namespaces/{workload.namespace}/endpointslices"


class Scenario:
    def __init__(self, rig: Rig, size: Size) -> None:
        self.rig, self.size, self.controller = rig, size, rig.controller
        self.user, self.layout, self.daemon = rig.plane.client(), Layout(size), daemon.Daemon(rig)
        self.nodes = Nodes(rig.plane.client(), rig.plane.client(), rig.cloud.neutron, rig.tasks)
        self.started: dict[str, tuple[str, Assignment]] = {}
        self.waits: list[float] = []
        self.patience = LATEST_SETTLING + size.pods / 50

    async def run(self) -> Json:
        nodes, pods, layout = self.size.nodes, self.size.pods, self.layout
        result: Json = {"size": f"{nodes:,} nodes, {pods:,} pods", "nodes": nodes, "pods": pods}
        result |= {"namespaces": len(layout.namespaces), "Services": len(layout.workloads)}
        result["policies"] = sum(map(len, layout.policies.values()))
        await in_turns(self.register, enumerate(layout.nodes))
        await in_turns(self.create_namespace, layout.namespaces)
        result |= await self.warm_up()
        result |= await self.start_workloads()
        result["daemon_start"] = await self.add_real_node()
        with self.daemon.costs() as result["daemon_churn"]:
            await self.replace_pods()
        result |= await self.settle()
        with self.daemon.costs() as result["daemon_idle"]:
            result |= await self.rig.idle()
        result |= {"daemon_memory_mib": self.daemon.process.memory_mib(), "chosen_by_nodes": self.nodes.chosen}
        result |= {"pools": len(self.nodes.pools), "ports": len(self.rig.cloud.neutron.ports.rows)}
        result |= await self.rig.restart_idle()
        result |= await self.restart_under_a_pod()
        result |= await self.check_accounts()
        return result | self.rig.peak_memory() | {"run_seconds": time.monotonic() - self.rig.began}

    async def register(self, numbered: tuple[int, str]) -> None:
        number, name = numbered
        await self.nodes.register(name, objects.ready_node(name, number), name in self.layout.choosing_nodes)

    async def create_namespace(self, name: str) -> None:
        await self.user.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        await self.user.call("POST", f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    async def warm_up(self) -> Json:
        self.rig.say("starting the controller")
        began = time.monotonic()
        self.controller.start(self.rig.tasks)
        await self.controller.await_ready()
        await self.await_nodes(self.size.nodes)
        return {"warm_up_seconds": time.monotonic() - began}

    async def await_nodes(self, count: int) -> None:
        nodes, log = self.nodes, self.controller.process.log
        await until(
            lambda: len(nodes.connected) >= count and len(nodes.with_filled_pool()) >= count,
            self.patience,
            lambda: f"{len(nodes.connected)} nodes have a port, {len(nodes.with_filled_pool())} a full pool: see {log}",
            interval=0.5,
        )

    async def start_pod(self, workload: Workload, name: str) -> Assignment:
        began, node = time.monotonic(), workload.pods[name]
        assignment = await self.nodes.start_pod(self.user, workload.namespace, name, node, workload.name)
        self.started[name] = node, assignment
        self.waits.append(assignment.seen_at - began)
        if len(self.waits) % 3000 == 0:
            self.rig.say(f"{len(self.waits)} pods have started")
        return assignment

    def endpoint_slice(self, workload: Workload) -> Json:
        pods = {name: (node, self.started[name][1].address) for name, node in workload.pods.items()}
        return objects.endpoint_slice(workload.namespace, workload.name, pods)

    async def deploy(self, workload: Workload) -> None:
        namespace, call = workload.namespace, self.user.call
        await asyncio.gather(*(self.start_pod(workload, name) for name in workload.pods))
        await call("POST", slices_of(workload), self.endpoint_slice(workload))
        await call("POST", f"/api/v1/namespaces/{namespace}/services", objects.service(workload.name))

    async def apply_policies(self, namespace: str) -> None:
        path = f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies"
        for name, spec in self.layout.policies[namespace].items():
            await self.user.call("POST", path, {"metadata": {"name": name}, "spec": spec})

    def cpu_seconds(self) -> dict[str, float]:
        plane = self.rig.plane
        processes = {"kube-apiserver": plane.server, "etcd": plane.etcd, "controller": self.controller.process}
        return {"simulation": time.process_time()} | {name: one.cpu_seconds() for name, one in processes.items()}

    async def start_workloads(self) -> Json:
        self.rig.say(f"applying the policies, and starting {self.size.pods} pods")
        began, before = time.monotonic(), self.cpu_seconds()
        await in_turns(self.apply_policies, self.layout.policies)
        await in_turns(self.deploy, self.layout.workloads)
        seconds, waits = time.monotonic() - began, sorted(self.waits)
        return {
            "load_seconds": seconds,
            "load_cpu_seconds": {name: after - before[name] for name, after in self.cpu_seconds().items()},
            "pods_per_second": self.size.pods / seconds,
            "wait_median_seconds": statistics.median(waits),
            "wait_p99_seconds": waits[len(waits) * 99 // 100],
            "kube_apiserver_mib": self.rig.plane.server.memory_mib()["rss"],
        }

    async def add_real_node(self) -> Json:
        self.rig.say("starting a real daemon")
        await self.nodes.register_real(daemon.NODE, objects.ready_node(daemon.NODE, self.size.nodes))
        await self.daemon.start()
        backends = await self.daemon.await_serving()
        await self.await_nodes(self.size.nodes + 1)
        return self.daemon.since_start() | {"backends": backends}

    async def replace_pod(self, workload: Workload) -> None:
        old, new = next(iter(workload.pods)), self.layout.pod_name(workload.name)
        workload.pods[new] = workload.pods.pop(old)
        await self.start_pod(workload, new)
        await self.user.call("PATCH", f"{slices_of(workload)}/{workload.name}", self.endpoint_slice(workload))
        await self.user.call("DELETE", f"/api/v1/namespaces/{workload.namespace}/pods/{old}?gracePeriodSeconds=0")
        del self.started[old]

    async def replace_pods(self) -> None:
        self.rig.say(f"replacing {REPLACED_PODS} pods")
        workloads = self.layout.workloads
        for first in range(0, REPLACED_PODS, len(workloads)):
            await in_turns(self.replace_pod, workloads[: REPLACED_PODS - first])
        # The last changes are still on their way to the daemon.
        await asyncio.sleep(2)

    async def settle(self) -> Json:
        self.rig.say("waiting for the controller's writes to end")
        return {"settle_seconds": await self.rig.await_quiet(QUIET_SECONDS, EARLIEST_SETTLING, self.patience)}

    async def restart_under_a_pod(self) -> Json:
        self.rig.say("restarting the controller as a pod is created")
        await self.controller.stop()
        began = time.monotonic()
        self.controller.start(self.rig.tasks)
        # Its node chooses no ports. It is late in every list, so it cannot be served ahead of most other pods.
        workload = self.layout.namespaces[max(self.layout.policies)][-1]
        workload.pods["late"] = next(iter(workload.pods.values()))
        assignment = await self.start_pod(workload, "late")
        await self.user.call("PATCH", f"{slices_of(workload)}/{workload.name}", self.endpoint_slice(workload))
        return {"restart_seconds": assignment.seen_at - began}

    async def check_accounts(self) -> Json:
        self.rig.say("comparing Kubernetes with OpenStack")
        await self.rig.await_quiet(5, 0, 60)
        cloud, layout = self.rig.cloud, self.layout
        ports = {key: it for key, it in cloud.neutron.ports.rows.items() if it["device_owner"] != "compute:kuryr-node"}
        found = await accounts.discrepancies(self.user, ports, self.started)
        if (of_nodes := len(cloud.neutron.ports.rows) - len(ports)) != self.size.nodes + 1:
            found.append(f"the nodes have {of_nodes} ports of their own")
        found += self.nodes.overruled + accounts.of_workloads(cloud, layout.workloads, self.started)
        records = self.user.items(f"{KURYR}/kuryrnetworkpolicies")
        applied = sum([record["status"]["applied"] async for record in records])
        if applied != (count := sum(map(len, layout.policies.values()))):
            found.append(f"{applied} of {count} policies are applied")
        return {"discrepancies": found}


async def measure(setup: Setup, size: Size) -> Json:
    async with rigged(setup, None) as rig:
        scenario = Scenario(rig, size)
        nodes = scenario.nodes
        rig.endless += map(rig.tasks.create_task, (nodes.follow_ports(), nodes.follow_pools(), nodes.follow_nodes()))
        return await scenario.run()
