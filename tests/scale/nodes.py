"""All simulated nodes: what their daemons and kubelets write, from shared watches. Nothing is plugged."""

import asyncio
import json
import time
from collections import defaultdict
from dataclasses import dataclass

from scale import objects
from scale.common import Failure, Json
from scale.kube import JSON, KURYR, OWN_METADATA, Kube
from scale.neutron import Neutron

PORT_SECONDS = 180


@dataclass(frozen=True)
class Assignment:
    port: str
    address: str
    seen_at: float


def unacknowledged(pool: Json, in_sandboxes: set[str]) -> dict[str, int | None]:
    """The merge patch that brings `status.ports` in line with `spec.ports`.

    The controller may retire a port just as the node gives it to a pod. Like a daemon, the node then acknowledges that
    only when the pod is gone, or the port would be deleted under the pod.
    """
    listed = {key: port["generation"] for key, port in pool["spec"].get("ports", {}).items()}
    known = pool.get("status", {}).get("ports", {})
    differing = (key for key in listed.keys() | known.keys() if listed.get(key) != known.get(key))
    return {key: listed.get(key) for key in differing if key not in in_sandboxes or key not in listed}


def is_filled(pool: Json) -> bool:
    status = pool.get("status", {})
    return bool(0 < status.get("wanted", 0) <= status.get("ready", 0) + status.get("unchecked", 0))


def offered_ports(pool: Json, namespace: str) -> list[tuple[str, int]]:
    """With their generations, for a pod that no policy concerns. Some may be in use."""
    offer, acknowledged = pool["spec"].get("offer"), pool.get("status", {}).get("ports", {})
    if offer is None or offer.get("groups"):
        return []
    return [
        (key, port["generation"])
        for key, port in pool["spec"].get("ports", {}).items()
        if acknowledged.get(key) == port["generation"]
        and not (port.get("retire") or port.get("member"))
        and port.get("lastNamespace", namespace) == namespace
    ]


@dataclass
class WaitingPod:
    namespace: str
    name: str
    assignment: asyncio.Future[Assignment]
    uid: str = ""
    chosen_port: str | None = None


class Nodes:
    def __init__(self, daemons: Kube, kubelets: Kube, neutron: Neutron, tasks: asyncio.TaskGroup) -> None:
        self._daemons, self._kubelets, self._neutron, self._tasks = daemons, kubelets, neutron, tasks
        self.pools: dict[str, Json] = {}
        # The nodes that have a port of their own.
        self.connected: set[str] = set()
        # For how many pods the node has chosen the port.
        self.chosen = 0
        # Describes each choice that the controller has not recorded as it was made.
        self.overruled: list[str] = []
        self._simulated: set[str] = set()
        self._pools_by_node: defaultdict[str, set[str]] = defaultdict(set)
        self._reporting: set[str] = set()
        self._waiting: dict[tuple[str, str], WaitingPod] = {}
        # The pods for which no port was free yet, on each node that chooses ports.
        self._to_choose: dict[str, list[WaitingPod]] = {}
        # Each generation of a port serves one pod.
        self._taken: set[tuple[str, int]] = set()
        self._named: set[str] = set()
        # The ports that the nodes have chosen for pods which still have them.
        self._in_sandboxes: set[str] = set()
        # By pool, and then by the pod's UID.
        self._unsent_claims: defaultdict[str, Json] = defaultdict(dict)
        self._recorded: set[str] = set()

    async def register_real(self, name: str, node: Json) -> None:
        """Its daemon does the rest."""
        self._neutron.add_host(name)
        await self._kubelets.call("POST", "/api/v1/nodes", node)

    async def register(self, name: str, node: Json | None = None, chooses_ports: bool = False) -> None:
        """A node that chooses ports must get no pod that a policy concerns."""
        self._neutron.add_host(name)
        self._simulated.add(name)
        made = json.loads(
            await self._kubelets.call("POST", "/api/v1/nodes", node or {"metadata": {"name": name}}, JSON)
        )
        await self._daemons.call("POST", f"{KURYR}/kuryrnodes", objects.kuryr_node(name, made["metadata"]["uid"]))
        status: Json = {"neutronHost": name, "backend": "ovn", "version": "simulated"}
        if chooses_ports:
            status["choosesPorts"], self._to_choose[name] = True, []
        await self._daemons.call("PATCH", f"{KURYR}/kuryrnodes/{name}/status", {"status": status})

    async def follow_nodes(self) -> None:
        await self._daemons.follow(f"{KURYR}/kuryrnodes", self._node_changed)

    async def follow_pools(self) -> None:
        await self._daemons.follow(f"{KURYR}/kuryrportpools", self._pool_changed)

    async def follow_ports(self) -> None:
        await self._daemons.follow(f"{KURYR}/kuryrports", self._port_changed)

    def filled_pools(self) -> int:
        return sum(map(is_filled, self.pools.values()))

    def with_filled_pool(self) -> set[str]:
        return {pool["spec"]["nodeName"] for pool in self.pools.values() if is_filled(pool)}

    def _node_changed(self, _: str, node: Json) -> None:
        name, interface = node["metadata"]["name"], node.get("spec", {}).get("uplink")
        if interface and name not in self.connected:
            self.connected.add(name)
            self._neutron.set_plugged(interface["port"], True)
            if name in self._simulated:
                status = {
                    "uplink": {"port": interface["port"]},
                    "services": {"clusterIPs": True, "loadBalancers": True},
                }
                path = f"{KURYR}/kuryrnodes/{name}/status"
                self._tasks.create_task(self._daemons.call("PATCH", path, {"status": status}))

    def _pool_changed(self, event: str, pool: Json) -> None:
        name, node = pool["metadata"]["name"], pool["spec"]["nodeName"]
        if event == "DELETED":
            self.pools.pop(name, None)
            self._pools_by_node[node].discard(name)
            return
        self._remember(pool)
        self._pools_by_node[node].add(name)
        if node in self._simulated:
            self._choose_ports(node)
            self._report_soon(name)

    def _remember(self, pool: Json) -> None:
        """The watch and the replies to our patches overtake each other."""
        name, version = pool["metadata"]["name"], int(pool["metadata"]["resourceVersion"])
        if name not in self.pools or int(self.pools[name]["metadata"]["resourceVersion"]) < version:
            pool["metadata"].pop("managedFields", None)
            self.pools[name] = pool

    def _choose_ports(self, node: str) -> None:
        if pods := self._to_choose.get(node):
            pods[:] = [pod for pod in pods if not pod.assignment.done() and not self._choose_port(node, pod)]

    def _choose_port(self, node: str, pod: WaitingPod) -> bool:
        for name in self._pools_by_node[node]:
            for port, generation in offered_ports(self.pools[name], pod.namespace):
                if (port, generation) not in self._taken and port not in self._named:
                    self._taken.add((port, generation))
                    self._in_sandboxes.add(port)
                    self.chosen += 1
                    pod.chosen_port = port
                    claim = {"namespace": pod.namespace, "name": pod.name, "port": port, "generation": generation}
                    self._unsent_claims[name][pod.uid] = claim
                    self._report_soon(name)
                    return True
        return False

    def _has_news(self, name: str) -> bool:
        pool = self.pools.get(name)
        return pool is not None and bool(name in self._unsent_claims or unacknowledged(pool, self._in_sandboxes))

    def _report_soon(self, name: str) -> None:
        if name not in self._reporting and self._has_news(name):
            self._reporting.add(name)
            self._tasks.create_task(self._report(name))

    async def _report(self, name: str) -> None:
        while self._has_news(name):
            pool = self.pools[name]
            changes = unacknowledged(pool, self._in_sandboxes)
            for key, generation in changes.items():
                self._neutron.set_plugged(key, generation is not None and not pool["spec"]["ports"][key].get("retire"))
            recorded = dict.fromkeys(self._recorded.intersection(pool.get("status", {}).get("claims", ())))
            claims = recorded | self._unsent_claims.pop(name, {})
            patch = {"status": {"ports": changes} | ({"claims": claims} if claims else {})}
            path = f"{KURYR}/kuryrportpools/{name}/status"
            status, reply = await self._daemons.send("PATCH", path, patch, JSON)
            if status == 404:
                break
            if status != 200:
                raise Failure(f"PATCH {path} gave {status} {reply!r}: compare tests/scale/nodes.py with the definition")
            if name in self.pools:
                self._remember(json.loads(reply))
        self._reporting.remove(name)

    def _port_changed(self, event: str, record: Json) -> None:
        if not (port := objects.port_of(record)):
            return
        if event == "DELETED":
            self._named.discard(port[0])
            if port[0] in self._in_sandboxes:
                self._in_sandboxes.remove(port[0])
                self._report_soon(record["status"]["pool"]["name"])
            self._choose_ports(record["spec"]["podNodeName"])
            return
        self._named.add(port[0])
        self._recorded.add(record["spec"]["podUid"])
        pod = self._waiting.get((record["metadata"]["namespace"], record["metadata"]["name"]))
        if pod and not pod.assignment.done():
            pod.assignment.set_result(Assignment(*port, time.monotonic()))

    async def start_pod(self, user: Kube, namespace: str, name: str, node: str, app: str = "web") -> Assignment:
        """Creates the pod, waits for its KuryrPort, and reports it running."""
        path = f"/api/v1/namespaces/{namespace}/pods"
        pod = self._waiting[namespace, name] = WaitingPod(namespace, name, asyncio.Future[Assignment]())
        made = await user.call("POST", path, objects.pod(name, node, app), OWN_METADATA)
        if node in self._to_choose:
            pod.uid = json.loads(made)["metadata"]["uid"]
            self._to_choose[node].append(pod)
            self._choose_ports(node)
        try:
            assignment = await asyncio.wait_for(pod.assignment, PORT_SECONDS)
        except TimeoutError:
            raise Failure(f"{namespace}/{name} has no port after {PORT_SECONDS} s: see kuryr-controller.log") from None
        del self._waiting[namespace, name]
        if pod.chosen_port not in (None, assignment.port):
            self.overruled.append(f"{node} chose {pod.chosen_port} for {name}, whose KuryrPort has {assignment.port}")
        self._neutron.set_plugged(assignment.port, True)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        await self._kubelets.call("PATCH", f"{path}/{name}/status", objects.running(assignment.address, now))
        return assignment
