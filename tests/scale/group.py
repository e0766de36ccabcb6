"""Three active controllers: a burst of pods and Services, and a like one in the middle of which the lead is killed.

Who owns a node or a cluster IP is learnt beforehand, from who calls OpenStack for it, and never from the times.
"""

import asyncio
import ipaddress
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from scale import accounts, services
from scale.common import USERS, Failure, Json, until
from scale.controller import Controller
from scale.kube import KURYR
from scale.nodes import Assignment, Nodes
from scale.rig import Rig, Setup, rigged

# One a second. The second half outlasts the Lease by as much again, so it includes the taking over.
WAVES = 40
PODS_PER_SERVICE = 3
PODS_PER_NODE = 8
BUCKETS = 48
NAMESPACE = "shop"
SERVICES = f"/api/v1/namespaces/{NAMESPACE}/services"
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"
FIRST_CLUSTER_IP = ipaddress.IPv4Address("10.96.1.0")
OWNED = ("pods", "kuryrports", "kuryrportpools", "services", "kuryrloadbalancers")
QUIET_SECONDS = 10
PATIENCE = 180


@dataclass
class Burst:
    name: str
    nodes: list[str]
    # By node.
    owners: dict[str, str] = field(default_factory=dict)
    # Seconds, by the number of the pod or Service.
    pod_waits: dict[int, float] = field(default_factory=dict)
    service_waits: dict[int, float] = field(default_factory=dict)

    def node_of(self, pod: int) -> str:
        return self.nodes[pod % len(self.nodes)]


def summary(waits: list[float]) -> Json:
    if len(waits) < 2:
        raise Failure("the others own too little to be timed: give --group a larger count")
    return {
        "median": statistics.median(waits),
        "95th percentile": statistics.quantiles(waits, n=20, method="inclusive")[-1],
        "slowest": max(waits),
        "count": len(waits),
    }


class Scenario:
    def __init__(self, rig: Rig, count: int) -> None:
        self.rig, self.cloud, self.user = rig, rig.cloud, rig.plane.client()
        self.services, self.pods = count, count * PODS_PER_SERVICE
        self.nodes = Nodes(rig.plane.client(), rig.plane.client(), rig.cloud.neutron, rig.tasks)
        self.started: dict[str, tuple[str, Assignment]] = {}
        self.roster: Json = {}
        # By the identity that it has in the roster.
        self.members: dict[str, Controller] = {}
        self._settling: dict[str, asyncio.Future[float]] = {}

    async def follow_roster(self) -> None:
        def changed(_: str, lease: Json) -> None:
            if lease["metadata"]["name"] == "kuryr-controller":
                annotations = lease["metadata"].get("annotations", {})
                self.roster = json.loads(annotations.get("kuryr.openstack.org/roster", "{}"))

        await self.rig.plane.client().follow("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", changed)

    async def follow_balancers(self) -> None:
        def changed(_: str, record: Json) -> None:
            if record.get("status", {}).get("settled") and (it := self._settling.pop(record["metadata"]["name"], None)):
                it.set_result(time.monotonic())

        await self.rig.plane.client().follow(f"{KURYR}/kuryrloadbalancers", changed)

    async def await_that(self, done: Callable[[], object], what: str) -> None:
        await until(done, PATIENCE, lambda: f"{what}: see the controllers' logs in {self.rig.setup.logs}")

    async def form_group(self) -> Controller:
        """Returns the lead."""
        for controller in self.rig.controllers:
            controller.start(self.rig.tasks)
            await controller.await_ready()
            await self.await_that(lambda: self.roster.keys() - self.members.keys(), f"{controller.user} has not joined")
            (identity,) = self.roster.keys() - self.members.keys()
            self.members[identity] = controller

        def sizes() -> set[int]:
            return {len(it.get(kind, ())) for it in self.roster.values() for kind in ("nodes", "services")}

        await self.await_that(lambda: sizes() == {BUCKETS // len(USERS)}, "the buckets are not split evenly")
        # One that is starting calls Neutron outside the group's limit, as docs/high-availability.md says.
        self.cloud.most_in_flight.clear()
        return self.lead()

    def lead(self) -> Controller:
        (identity,) = (identity for identity, entry in self.roster.items() if entry.get("lead"))
        return self.members[identity]

    def shares(self) -> Json:
        return {who: [it.get(key) for key in ("lead", "nodes", "services")] for who, it in self.roster.items()}

    async def prepare(self, name: str) -> Burst:
        """Pools grow with demand, so a second burst on the same nodes would have it easier."""
        burst = Burst(name, [f"{name}-node-{n}" for n in range(max(1, self.pods // PODS_PER_NODE))])
        pools = len(self.nodes.pools) + len(burst.nodes)
        await asyncio.gather(*map(self.nodes.register, burst.nodes))
        await self.await_that(lambda: self.nodes.filled_pools() >= pools, "some pools are not filled")
        await self.rig.await_quiet(3, 0, PATIENCE)
        burst.owners = {node: user for user, node in self.cloud.ports_made}
        return burst

    async def start_pod(self, burst: Burst, number: int) -> None:
        name, node, began = f"{burst.name}-{number}", burst.node_of(number), time.monotonic()
        assignment = await self.nodes.start_pod(self.user, NAMESPACE, name, node)
        self.started[name] = node, assignment
        burst.pod_waits[number] = assignment.seen_at - began

    async def start_service(self, burst: Burst, number: int) -> None:
        name, began = f"{burst.name}-{number}", time.monotonic()
        settling = self._settling[name] = asyncio.Future[float]()
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": name}}
        await self.user.call("POST", SLICES, services.endpoint_slice(number, 0) | {"metadata": metadata})
        ports = [{"name": "http", "port": 80, "targetPort": 8080}]
        spec = {"selector": {"app": name}, "clusterIP": str(FIRST_CLUSTER_IP + number), "ports": ports}
        await self.user.call("POST", SERVICES, {"metadata": {"name": name}, "spec": spec})
        try:
            burst.service_waits[number] = await asyncio.wait_for(settling, PATIENCE) - began
        except TimeoutError:
            raise Failure(f"the Service {name} has not settled after {PATIENCE} s: see {self.rig.setup.logs}") from None

    async def send(self, burst: Burst) -> None:
        self.rig.say(f"the burst '{burst.name}': {self.pods} pods and {self.services} Services in {WAVES} s")
        began, sent = time.monotonic(), []
        for wave in range(WAVES):
            await asyncio.sleep(began + wave - time.monotonic())
            for start, count in (self.start_pod, self.pods), (self.start_service, self.services):
                numbers = range(count * wave // WAVES, count * (wave + 1) // WAVES)
                sent += [self.rig.tasks.create_task(start(burst, number)) for number in numbers]
        await asyncio.gather(*sent)
        await self.rig.await_quiet(QUIET_SECONDS, 0, PATIENCE)

    async def kill_half_way(self, victim: Controller) -> list[str]:
        """While it creates a port and a balancer that it will never hear of, or failing that either. Returns which."""
        await asyncio.sleep(WAVES / 2)
        began = time.monotonic()
        while (waited := time.monotonic() - began) < WAVES / 8:
            amid = {it.service for it in self.cloud.in_flight if (it.user, it.method) == (victim.user, "POST")}
            if len(amid) >= (2 if waited < 2 else 1):
                victim.process.kill()
                self.rig.say(f"killed the lead, {victim.user}")
                return sorted(amid)
            await asyncio.sleep(0.005)
        raise Failure("the lead creates nothing in mid-burst: give --group a larger count")

    async def discrepancies(self, burst: Burst) -> list[str]:
        """A second balancer counts even if it has been deleted since."""
        octavia = self.cloud.octavia
        found = await accounts.discrepancies(self.user, self.cloud.neutron.ports.rows, self.started)
        made = Counter(name for _, name in self.cloud.balancers_made)
        balancers = {it["name"]: it for it in octavia.balancers.rows.values()}
        records = {
            f"{it['metadata']['namespace']}/{it['metadata']['name']}": it.get("status", {}).get("loadbalancer", {})
            async for it in self.user.items(f"{KURYR}/kuryrloadbalancers")
        }
        wanted = {f"{NAMESPACE}/{burst.name}-{n}": sorted(services.addresses(n, 0)) for n in range(self.services)}
        for name, addresses in wanted.items():
            balancer = balancers.get(name, {"id": "none", "pools": []})
            members = sorted(it["address"] for pool in balancer["pools"] for it in octavia.members_of(pool["id"]))
            if made[name] != 1:
                found.append(f"{made[name]} balancers were made for {name}")
            if members != addresses:
                found.append(f"{name} has the members {members}")
            if records.get(name, {}).get("id") != balancer["id"]:
                found.append(f"the record of {name} does not name its balancer")
        strays = (balancers.keys() | records.keys()) - wanted.keys() - {"default/kubernetes"}
        return found + [f"{name} is gone, but its balancer or record is not" for name in strays]

    async def delete_services(self, burst: Burst) -> None:
        await asyncio.gather(*(self.user.call("DELETE", f"{SERVICES}/{burst.name}-{n}") for n in range(self.services)))
        await self.user.call("DELETE", SLICES)
        rows = self.cloud.octavia.balancers.rows
        await self.await_that(lambda: len(rows) == services.BUILT_IN, "balancers have outlived their Services")

    async def run(self) -> Json:
        rig, cloud, audit = self.rig, self.cloud, self.rig.plane.audit
        await self.user.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        account = {"metadata": {"name": "default"}}
        await self.user.call("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", account)
        lead = await self.form_group()
        calm, shares = await self.prepare("calm"), self.shares()

        requests, writes = cloud.requests_by_user.copy(), audit.writes()
        await self.send(calm)
        writers, makers = audit.writers(), {name: user for user, name in cloud.balancers_made}
        service_owners = [makers[f"{NAMESPACE}/calm-{n}"] for n in range(self.services)]
        work = {
            "pods": Counter(user for name in self.started for user in writers["pods", name]),
            "balancers": Counter(service_owners),
            "openstack_requests": cloud.requests_by_user - requests,
            "kubernetes_writes": audit.writes() - writes,
        }
        # The API's own Service is older than the group, and may have moved as that grew.
        ours = {key: users for key, users in writers.items() if key[0] in OWNED and key[1] != "kubernetes"}
        several = [" ".join(key) for key, users in ours.items() if len(users) > 1]
        wrong = await self.discrepancies(calm)
        await self.delete_services(calm)

        killed = await self.prepare("killed")
        if self.shares() != shares:
            raise Failure(f"shares moved although no member came or went: see {rig.setup.logs}")
        killed_amid, _ = await asyncio.gather(self.kill_half_way(lead), self.send(killed))
        wrong += await self.discrepancies(killed)

        def late_waits(burst: Burst, of_lead: bool) -> dict[str, list[float]]:
            def select(waits: dict[int, float], owners: Iterable[str]) -> list[float]:
                late = list(enumerate(owners))[len(waits) // 2 :]
                return [waits[number] for number, owner in late if (owner == lead.user) == of_lead]

            return {
                "pods": select(burst.pod_waits, (burst.owners[burst.node_of(n)] for n in range(self.pods))),
                "Services": select(burst.service_waits, service_owners),
            }

        users = sorted(USERS, key=lambda user: user != lead.user)
        return {
            "size": f"{len(calm.nodes):,} nodes, {self.pods:,} pods and {self.services:,} Services a burst",
            "shares": {name: [counts[user] / counts.total() for user in users] for name, counts in work.items()},
            "written_by_several": several,
            "most_in_flight": cloud.most_in_flight,
            "killed_amid": killed_amid,
            **{it.name: {kind: summary(of) for kind, of in late_waits(it, False).items()} for it in (calm, killed)},
            "orphaned_seconds": max(wait for waits in late_waits(killed, True).values() for wait in waits),
            "discrepancies": wrong,
        }


async def measure(setup: Setup, count: int) -> Json:
    async with rigged(setup, "vif,service", len(USERS)) as rig:
        scenario = Scenario(rig, count)
        nodes = scenario.nodes
        watches = nodes.follow_ports(), nodes.follow_pools(), scenario.follow_roster(), scenario.follow_balancers()
        rig.endless += map(rig.tasks.create_task, watches)
        return await scenario.run()
