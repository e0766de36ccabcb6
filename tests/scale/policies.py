"""NetworkPolicies at one size: put running pods under them, replace the pods, idle, restart, and delete them."""

import asyncio
import itertools
import time

from scale.common import Json, until
from scale.kube import KURYR
from scale.nodes import Nodes
from scale.objects import app
from scale.rig import Rig, Setup, rigged
from scale.scenario import EARLIEST_SETTLING, LATEST_SETTLING, QUIET_SECONDS
from scale.workloads import MONITORING

APPS = ("web", "web", "db", "db")
GENERATIONS = 3
PATIENCE = 600
# Beside each node's base group.
SHARED_GROUPS = 4


OUTSIDE = {"ipBlock": {"cidr": "198.51.100.0/24", "except": ["198.51.100.0/26"]}}
# Those of each namespace.
POLICIES: dict[str, Json] = {
    "deny": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
    "web-in": {**app("web"), "ingress": [{"from": [OUTSIDE], "ports": [{"port": 8080}]}]},
    "web-out": {**app("web"), "policyTypes": ["Egress"], "egress": [{"to": [app("db")], "ports": [{"port": 8080}]}]},
    "db-in": {**app("db"), "ingress": [{"from": [app("web")], "ports": [{"port": "http"}]}]},
    "scrape": {"podSelector": {}, "ingress": [{"from": [MONITORING], "ports": [{"port": 9100, "endPort": 9199}]}]},
}


def group_names(namespace: str, name: str, node: str) -> list[str]:
    own = ["web-in", "web-out"] if name == "web" else ["db-in:http=8080/TCP"]
    peers = f"peers/{namespace}/app.kubernetes.io/name={name}"
    return sorted([f"kuryr-base/{node}", peers, *(f"sg/{namespace}-{policy}" for policy in ("scrape", *own))])


class Scenario:
    def __init__(self, rig: Rig, count: int) -> None:
        self.rig, self.user, self.neutron = rig, rig.plane.client(), rig.cloud.neutron
        self.nodes = Nodes(rig.plane.client(), rig.plane.client(), self.neutron, rig.tasks)
        self.namespaces = [f"team-{n}" for n in range(max(1, count // len(POLICIES)))]
        self.node_names = [f"node-{n}" for n in range(max(1, len(self.namespaces) // 2))]
        # By namespace and place in APPS.
        self.ports: dict[tuple[str, int], str] = {}
        self.due_groups: dict[tuple[str, int], list[str]] = {}

    def policies(self, namespace: str) -> str:
        return f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies"

    async def populate(self, namespace: str) -> None:
        path, spec = f"/api/v1/namespaces/{namespace}", {"selector": app("db")["podSelector"]["matchLabels"]}
        await self.user.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        await self.user.call("POST", f"{path}/serviceaccounts", {"metadata": {"name": "default"}})
        spec["ports"] = [{"port": 5432, "targetPort": 8080}]
        await self.user.call("POST", f"{path}/services", {"metadata": {"name": "db"}, "spec": spec})

    async def roll_out(self, generation: int) -> None:
        """As a Deployment does, it starts each pod before it deletes the one that it replaces."""

        async def roll(number: int, namespace: str) -> None:
            for place, name in enumerate(APPS):
                node = self.node_names[(number + place) % len(self.node_names)]
                given = await self.nodes.start_pod(self.user, namespace, f"{name}-{place}-{generation}", node, name)
                self.ports[namespace, place] = given.port
                self.due_groups[namespace, place] = group_names(namespace, name, node)
                if generation:
                    old = f"/api/v1/namespaces/{namespace}/pods/{name}-{place}-{generation - 1}"
                    await self.user.call("DELETE", f"{old}?gracePeriodSeconds=0")

        await asyncio.gather(*itertools.starmap(roll, enumerate(self.namespaces)))

    def misplaced(self) -> list[str]:
        groups, ports = self.neutron.groups.table.rows, self.neutron.ports.rows
        names = {
            key: sorted(groups[it]["name"] for it in ports[port]["security_groups"]) for key, port in self.ports.items()
        }
        return [f"{key} is in {found}" for key, found in names.items() if found != self.due_groups[key]]

    def group_writes(self) -> int:
        return sum(count for call, count in self.rig.writes().items() if "security-group" in call)

    async def run(self) -> Json:
        rig, call, count = self.rig, self.user.call, len(self.namespaces) * len(POLICIES)
        result: Json = {"size": f"{count:,} policies", "policies": count}
        await asyncio.gather(*map(self.populate, self.namespaces), *map(self.nodes.register, self.node_names))
        rig.controller.start(rig.tasks)
        await rig.controller.await_ready()
        await self.roll_out(0)

        rig.say(f"creating {count} policies")
        began, every = time.monotonic(), itertools.product(map(self.policies, self.namespaces), POLICIES.items())
        await asyncio.gather(
            *(call("POST", path, {"metadata": {"name": name}, "spec": spec}) for path, (name, spec) in every)
        )
        await until(lambda: not self.misplaced(), PATIENCE, lambda: self.misplaced()[0])
        result["apply_seconds"] = time.monotonic() - began
        await rig.await_quiet(10, 0, PATIENCE)
        result |= {"groups": len(self.neutron.groups.table.rows), "rules": len(self.neutron.groups.rules.rows)}

        rig.say("replacing the pods")
        before = self.group_writes()
        for generation in range(1, GENERATIONS):
            await self.roll_out(generation)
        await rig.await_quiet(QUIET_SECONDS, EARLIEST_SETTLING, LATEST_SETTLING)
        result |= {"replaced_pods": len(self.ports) * (GENERATIONS - 1), "churn_writes": self.group_writes() - before}
        result |= await rig.idle()
        result |= {"neutron_total": rig.cloud.requests.total()} | await rig.restart_idle()
        applied = sum(
            [record["status"]["applied"] async for record in self.user.items(f"{KURYR}/kuryrnetworkpolicies")]
        )
        wrong = self.misplaced() + [f"{applied} of {count} policies are applied"] * (applied != count)

        rig.say("deleting the policies")
        await asyncio.gather(*(call("DELETE", self.policies(namespace)) for namespace in self.namespaces))
        groups = self.neutron.groups.table.rows
        # The last is that of pod_security_groups.
        lasting = SHARED_GROUPS + len(self.node_names) + 1
        await until(lambda: len(groups) == lasting, PATIENCE, lambda: f"{len(groups)} groups are left")
        return result | {"discrepancies": wrong} | rig.peak_memory()


async def measure(setup: Setup, count: int) -> Json:
    async with rigged(setup, "vif,policy") as rig:
        scenario = Scenario(rig, count)
        rig.endless += map(rig.tasks.create_task, (scenario.nodes.follow_ports(), scenario.nodes.follow_pools()))
        return await scenario.run()
