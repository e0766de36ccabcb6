"""All simulated nodes: what their daemons and kubelets write, from two shared watches. Nothing is plugged."""

import asyncio
import json
import time
from dataclasses import dataclass

from scale import objects
from scale.common import Failure, Json
from scale.kube import JSON, KURYR, Kube
from scale.neutron import Neutron

PORT_SECONDS = 180


@dataclass(frozen=True)
class Assignment:
    port: str
    address: str
    seen_at: float


def unacknowledged(pool: Json) -> dict[str, int | None]:
    """The merge patch that brings `status.ports` in line with `spec.ports`."""
    listed = {key: port["generation"] for key, port in pool["spec"].get("ports", {}).items()}
    known = pool.get("status", {}).get("ports", {})
    return {key: listed.get(key) for key in listed.keys() | known.keys() if listed.get(key) != known.get(key)}


class Nodes:
    def __init__(self, daemons: Kube, kubelets: Kube, neutron: Neutron, tasks: asyncio.TaskGroup) -> None:
        self._daemons, self._kubelets, self._neutron, self._tasks = daemons, kubelets, neutron, tasks
        self.pools: dict[str, Json] = {}
        self._acknowledging: set[str] = set()
        self._waiting: dict[tuple[str, str], asyncio.Future[Assignment]] = {}

    async def register(self, name: str) -> None:
        self._neutron.add_host(name)
        node = json.loads(await self._kubelets.call("POST", "/api/v1/nodes", {"metadata": {"name": name}}, JSON))
        await self._daemons.call("POST", f"{KURYR}/kuryrnodes", objects.kuryr_node(name, node["metadata"]["uid"]))
        status = {"neutronHost": name, "backend": "ovn", "version": "simulated"}
        await self._daemons.call("PATCH", f"{KURYR}/kuryrnodes/{name}/status", {"status": status})

    async def follow_pools(self) -> None:
        await self._daemons.follow(f"{KURYR}/kuryrportpools", self._pool_changed)

    async def follow_ports(self) -> None:
        await self._daemons.follow(f"{KURYR}/kuryrports", self._port_changed)

    def filled_pools(self) -> int:
        statuses = (pool.get("status", {}) for pool in self.pools.values())
        return sum(0 < it.get("wanted", 0) <= it.get("ready", 0) + it.get("unchecked", 0) for it in statuses)

    def _pool_changed(self, event: str, pool: Json) -> None:
        name = pool["metadata"]["name"]
        if event == "DELETED":
            self.pools.pop(name, None)
        else:
            self._remember(pool)
            if name not in self._acknowledging and unacknowledged(self.pools[name]):
                self._acknowledging.add(name)
                self._tasks.create_task(self._acknowledge(name))

    def _remember(self, pool: Json) -> None:
        """The watch and the replies to our patches overtake each other."""
        name, version = pool["metadata"]["name"], int(pool["metadata"]["resourceVersion"])
        if name not in self.pools or int(self.pools[name]["metadata"]["resourceVersion"]) < version:
            self.pools[name] = pool

    async def _acknowledge(self, name: str) -> None:
        while (pool := self.pools.get(name)) and (changes := unacknowledged(pool)):
            for key, generation in changes.items():
                self._neutron.set_plugged(key, generation is not None and not pool["spec"]["ports"][key].get("retire"))
            path = f"{KURYR}/kuryrportpools/{name}/status"
            status, reply = await self._daemons.send("PATCH", path, {"status": {"ports": changes}}, JSON)
            if status == 404:
                break
            if status != 200:
                raise Failure(f"PATCH {path} gave {status} {reply!r}: compare tests/scale/nodes.py with the definition")
            if name in self.pools:
                self._remember(json.loads(reply))
        self._acknowledging.remove(name)

    def _port_changed(self, event: str, record: Json) -> None:
        waiting = self._waiting.get((record["metadata"]["namespace"], record["metadata"]["name"]))
        if waiting and not waiting.done() and event != "DELETED" and (port := objects.port_of(record)):
            waiting.set_result(Assignment(*port, time.monotonic()))

    async def start_pod(self, user: Kube, namespace: str, name: str, node: str, app: str = "web") -> Assignment:
        """Creates the pod, waits for its port, and reports it running."""
        path = f"/api/v1/namespaces/{namespace}/pods"
        waiting = self._waiting[namespace, name] = asyncio.Future[Assignment]()
        await user.call("POST", path, objects.pod(name, node, app))
        try:
            assignment = await asyncio.wait_for(waiting, PORT_SECONDS)
        except TimeoutError:
            raise Failure(f"{namespace}/{name} has no port after {PORT_SECONDS} s: see kuryr-controller.log") from None
        del self._waiting[namespace, name]
        self._neutron.set_plugged(assignment.port, True)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        await self._kubelets.call("PATCH", f"{path}/{name}/status", objects.running(assignment.address, now))
        return assignment
