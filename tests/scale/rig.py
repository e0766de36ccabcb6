"""The controllers between a fresh API server and a fresh stand-in cloud, and what every scenario asks of the three."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from scale.cloud import Cloud, Latency
from scale.common import READS, USERS, Failure, Json
from scale.control_plane import ControlPlane, output_of
from scale.controller import Controller, configuration

# Longer than anything that the controller does once a minute.
IDLE_SECONDS = 70


@dataclass(frozen=True)
class Setup:
    name: str
    programs: Path
    latency: Latency
    scratch: Path
    logs: Path
    # For how long the writes of a restarted controller are counted, once it is ready.
    restart_watch: float


@dataclass
class Rig:
    setup: Setup
    plane: ControlPlane
    cloud: Cloud
    controllers: list[Controller]
    tasks: asyncio.TaskGroup
    # Cancelled when the scenario has ended.
    endless: list[asyncio.Task[None]]
    began: float
    cleanup: contextlib.ExitStack

    @property
    def controller(self) -> Controller:
        """Most scenarios have only one."""
        return self.controllers[0]

    def say(self, text: str) -> None:
        print(f"[{self.setup.name} {time.monotonic() - self.began:4.0f}s] {text}", flush=True)

    def writes(self) -> Counter[str]:
        """All of the controller's so far, but for leases."""
        peers = {
            "Neutron": self.cloud.requests,
            "Octavia": self.cloud.octavia_requests,
            "Kubernetes": self.plane.audit.requests(),
        }
        return Counter(
            {
                f"{peer} {call}": count
                for peer, calls in peers.items()
                for call, count in calls.items()
                if call.split()[0] not in READS and call.split()[1] != "leases"
            }
        )

    async def await_quiet(self, quiet: float, earliest: float, latest: float) -> float:
        """Returns the time until the last write. Writes that never end are left for the next check to report."""
        began = last_write = time.monotonic()
        seen = self.writes()
        while (now := time.monotonic()) < min(began + latest, max(began + earliest, last_write + quiet)):
            await asyncio.sleep(1)
            if (writes := self.writes()) != seen:
                seen, last_write = writes, now + 1
        return last_write - began

    async def idle(self) -> Json:
        """Its totals count from the controller's first start."""
        self.say(f"idling for {IDLE_SECONDS} s")
        writes, cpu = self.writes(), self.controller.process.cpu_seconds()
        await asyncio.sleep(IDLE_SECONDS)
        requests = self.plane.audit.requests()
        if not (requests["create kuryrports"] or requests["create kuryrloadbalancers"]):
            raise Failure("the audit log lacks requests that were made: check the policy in tests/scale/audit.py")
        memory, total_cpu = self.controller.memory_mib(), self.controller.process.cpu_seconds()
        return {
            "idle_writes": self.writes() - writes,
            "idle_cpu_seconds": total_cpu - cpu,
            "cpu_seconds": total_cpu,
            "final_rss_mib": memory["rss"],
            "final_pss_mib": memory["pss"],
            "neutron_requests": self.cloud.requests.copy(),
            "octavia_requests": self.cloud.octavia_requests.copy(),
            "kubernetes_requests": requests,
        }

    async def restart_idle(self) -> Json:
        self.say(f"restarting the controller, and counting its writes for {self.setup.restart_watch:.0f} s")
        writes = self.writes()
        await self.controller.stop()
        self.controller.start(self.tasks)
        await self.controller.await_ready()
        await asyncio.sleep(self.setup.restart_watch)
        return {"restart_writes": self.writes() - writes, "restart_watch_seconds": self.setup.restart_watch}

    def peak_memory(self) -> Json:
        self.controller.memory_mib()
        return {"peak_rss_mib": self.controller.peak_rss, "peak_pss_mib": self.controller.peak_pss}


@contextlib.asynccontextmanager
async def rigged(setup: Setup, handlers: str | None, controllers: int = 1) -> AsyncIterator[Rig]:
    """The scenario starts the controllers."""
    cloud = Cloud(setup.latency)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback((await cloud.listen()).close)
        plane = ControlPlane(setup.scratch, setup.logs, cleanup)
        sharing = "[kubernetes]\ncontroller_ha = active-active\n" if controllers > 1 else ""

        def prepare(user: str) -> Controller:
            conf, log = setup.scratch / f"{user}.conf", setup.logs / f"{user}-controller.log"
            conf.write_text(configuration(plane, cloud, handlers, user) + sharing)
            return Controller(setup.programs / "kuryr-controller", user, conf, log, cleanup)

        async def guard_cloud() -> None:
            while not cloud.unserved:
                await asyncio.sleep(0.5)
            raise Failure(f"teach the stand-in, with a contract test, to serve {min(cloud.unserved)}")

        async with asyncio.TaskGroup() as tasks:
            guards = plane.etcd.supervise(), plane.server.supervise(), guard_cloud()
            endless: list[asyncio.Task[None]] = [tasks.create_task(guard) for guard in guards]
            await plane.await_ready()
            plane.apply(output_of([setup.programs / "kuryrctl", "manifests", "--no-admission-policies"]))
            prepared = list(map(prepare, USERS[:controllers]))
            rig = Rig(setup, plane, cloud, prepared, tasks, endless, time.monotonic(), cleanup)
            yield rig
            for controller in rig.controllers:
                if controller.process.running:
                    await controller.stop()
            for task in endless:
                task.cancel()
