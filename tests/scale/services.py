"""Services at one size: create them, replace an endpoint of each, idle, restart, and delete them."""

import asyncio
import ipaddress
import time

from scale.common import Json, until
from scale.rig import Rig, Setup, rigged

ENDPOINTS = 10
SERVICES_PER_NAMESPACE = 10
QUIET_SECONDS = 5
PATIENCE = 600
# The API server makes default/kubernetes.
BUILT_IN = 1


def addresses(number: int, generation: int) -> list[str]:
    first = ipaddress.IPv4Address("10.128.0.2") + number * (ENDPOINTS + 1) + generation
    return [str(first + n) for n in range(ENDPOINTS)]


def endpoint_slice(number: int, generation: int) -> Json:
    conditions = {"ready": True, "serving": True, "terminating": False}
    return {
        "metadata": {"name": f"web-{number}", "labels": {"kubernetes.io/service-name": f"web-{number}"}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": [
            {
                "addresses": [address],
                "conditions": conditions,
                "targetRef": {"kind": "Pod", "name": f"web-7c5ddbdf54-{address.replace('.', '-')}"},
            }
            for address in addresses(number, generation)
        ],
    }


def namespace_of(number: int) -> str:
    return f"team-{number // SERVICES_PER_NAMESPACE}"


class Scenario:
    def __init__(self, rig: Rig, count: int) -> None:
        self.rig, self.count, self.user, self.octavia = rig, count, rig.plane.client(), rig.cloud.octavia

    def services(self, number: int) -> str:
        return f"/api/v1/namespaces/{namespace_of(number)}/services"

    def slices(self, number: int) -> str:
        return f"/apis/discovery.k8s.io/v1/namespaces/{namespace_of(number)}/endpointslices"

    async def create(self, number: int) -> None:
        await self.user.call("POST", self.slices(number), endpoint_slice(number, 0))
        spec = {"selector": {"app": f"web-{number}"}, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]}
        await self.user.call("POST", self.services(number), {"metadata": {"name": f"web-{number}"}, "spec": spec})

    async def await_balancers(self, count: int) -> None:
        rows = self.octavia.balancers.rows
        complaint = f"see {self.rig.controller.process.log}"
        await until(
            lambda: len(rows) == count + BUILT_IN, PATIENCE, lambda: f"{len(rows)} balancers exist: {complaint}"
        )

    def discrepancies(self) -> list[str]:
        found = {
            balancer["name"]: sorted(
                it["address"] for pool in balancer["pools"] for it in self.octavia.members_of(pool["id"])
            )
            for balancer in self.octavia.balancers.rows.values()
        }
        wanted = {f"{namespace_of(n)}/web-{n}": sorted(addresses(n, 1)) for n in range(self.count)}
        return [f"{name} has the members {found.get(name)}" for name in wanted if found.get(name) != wanted[name]]

    async def run(self) -> Json:
        rig, call, numbers = self.rig, self.user.call, range(self.count)
        result: Json = {"size": f"{self.count:,} Services", "Services": self.count}
        for name in set(map(namespace_of, numbers)):
            await call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        rig.controller.start(rig.tasks)
        await rig.controller.await_ready()

        rig.say(f"creating {self.count} Services")
        began = time.monotonic()
        await asyncio.gather(*map(self.create, numbers))
        await self.await_balancers(self.count)
        result["create_seconds"] = time.monotonic() - began
        await rig.await_quiet(QUIET_SECONDS, 0, PATIENCE)
        rig.say("replacing an endpoint of each")
        await asyncio.gather(*(call("PATCH", f"{self.slices(n)}/web-{n}", endpoint_slice(n, 1)) for n in numbers))
        await rig.await_quiet(QUIET_SECONDS, 0, PATIENCE)

        before = rig.cloud.octavia_requests.total()
        result |= await rig.idle()
        total = rig.cloud.octavia_requests.total()
        result |= {"octavia_total": total, "idle_octavia_requests": total - before}
        result |= await rig.restart_idle()
        wrong = self.discrepancies()
        rig.say("deleting the Services")
        await asyncio.gather(*(call("DELETE", f"{self.services(n)}/web-{n}") for n in numbers))
        await self.await_balancers(0)
        return result | {"discrepancies": wrong} | rig.peak_memory()


async def measure(setup: Setup, count: int) -> Json:
    async with rigged(setup, "vif,service") as rig:
        return await Scenario(rig, count).run()
