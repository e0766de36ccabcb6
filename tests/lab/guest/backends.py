"""Pods that answer with their names, and how soon a caller on the other node reaches them through a load balancer."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from calls import CALLS_A_SECOND, Caller, answer
from cluster import Json, Namespace, lab_ids, until

ADDRESSES = (f"10.96.{int(time.time()) // 10 % 120 + 1}.{n}" for n in itertools.count(1))


class Sampling(NamedTuple):
    calls_a_second: int
    # While one backend comes or goes, so that the figure is as sharp with many backends as with few.
    least_for_each_backend: int
    changes: int


COARSE = Sampling(CALLS_A_SECOND, 6, 5)
SHARP = Sampling(1000, 20, 9)


class Backends:
    def __init__(self, space: Namespace, count: int, settle: Callable[[], bool]) -> None:
        self.space, self.caller = space, Caller(space, settle)
        self.names = [f"backend-{n}" for n in range(count)]
        for name in self.names:
            space.start(name, answer(8080), "node1", role="backend", as_node=True)
        space.ready("caller", *self.names)

    def _time_creation(self, address: str, create: Callable[[], object], rate: int) -> tuple[float, float]:
        began = self.caller.begin(address, rate)
        create()
        replies = [self.caller.heard(name) - began for name in self.names]
        return min(replies), max(replies)

    def _label(self, name: str, role: str) -> None:
        self.space.call("PATCH", f"{self.space.path}/pods/{name}", {"metadata": {"labels": {"role": role}}})

    def behind_a_service(self, rounds: int, sampling: Sampling) -> Json:
        path, creations, removals, additions = f"{self.space.path}/services", [], [], []
        for number, address in zip(range(rounds), ADDRESSES, strict=False):
            if number:
                self.space.call("DELETE", f"{path}/web-{number - 1}")
            spec = {"clusterIP": address, "selector": {"role": "backend"}, "ports": [{"port": 80, "targetPort": 8080}]}
            service = {"metadata": {"name": f"web-{number}"}, "spec": spec}
            create = partial(self.space.call, "POST", path, service)
            creations.append(self._time_creation(address, create, sampling.calls_a_second))
        rate = max(sampling.calls_a_second, sampling.least_for_each_backend * len(self.names))
        for name in itertools.islice(itertools.cycle(self.names), sampling.changes):
            began = self.caller.begin(address, rate)
            self._label(name, "spare")
            removals.append(self.caller.last_heard(name, began) - began)
            began = self.caller.begin(address, rate)
            self._label(name, "backend")
            additions.append(self.caller.heard(name) - began)
        self.caller.begin(address, 0)
        self.space.call("DELETE", f"{path}/web-{rounds - 1}")
        first, every = zip(*creations, strict=True)
        samples = {"first_reply": first, "all_backends": every, "removed": removals, "added": additions}
        return self.caller.figures(samples)

    def behind_direct_calls(self, rounds: int) -> Json:
        """Runs each sequence of calls once, and then repeats the fastest for the remaining rounds."""
        octavia = Octavia([self.space.pods[name]["status"]["podIP"] for name in self.names])

        def run(sequence: Callable[[str], None]) -> float:
            address = next(ADDRESSES)
            _, every = self._time_creation(address, partial(sequence, address), CALLS_A_SECOND)
            self.caller.begin(address, 0)
            octavia.delete()
            return round(every, 3)

        times = {sequence: [run(sequence)] for sequence in (octavia.one_call, octavia.then_singly, octavia.then_batch)}
        fastest = min(times, key=lambda sequence: times[sequence])
        times[fastest] += [run(fastest) for _ in range(rounds - 1)]
        return {
            "quiet": self.caller.was_quiet,
            "fastest": fastest.__name__,
            "all_backends_s": statistics.median(times[fastest]),
            "seconds": {sequence.__name__: values for sequence, values in times.items()},
        }


class Octavia:
    """Ways to put members behind an address of the OVN provider."""

    def __init__(self, members: list[str]) -> None:
        # This takes a second, so the other measurements do not do it.
        import openstack

        self._ids = lab_ids()
        subnet = self._ids["SERVICE_SUBNET"]
        self._members = [{"address": address, "protocol_port": 8080, "subnet_id": subnet} for address in members]
        cloud = openstack.connect()
        self._api, self._neutron = cloud.load_balancer, cloud.network
        self._neutron.get("/floatingips")
        self._floating_ip: Json = {}
        self._made: Json = {}
        self._send("GET", "providers")

    def _send(self, method: str, path: str, body: Json | None = None) -> Any:
        """Repeats a call for as long as the load balancer is locked."""

        def accepted() -> Any:
            reply = self._api.request(f"/lbaas/{path}", method, json=body)
            return None if reply.status_code == 409 else reply

        reply = until(accepted, f"Octavia to take {method} {path}", 0.25)
        reply.raise_for_status()
        return reply

    def _create(self, address: str, members: list[Json]) -> str:
        pool = {"name": "direct", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": members}
        balancer = {
            "project_id": self._ids["PROJECT"],
            "vip_address": address,
            "vip_subnet_id": self._ids["SERVICE_SUBNET"],
            "listeners": [{"protocol": "TCP", "protocol_port": 80, "default_pool": pool}],
        }
        self._made = self._send("POST", "loadbalancers", {"loadbalancer": balancer}).json()["loadbalancer"]
        return self._members_path()

    def _members_path(self) -> str:
        return f"pools/{self._made['pools'][0]['id']}/members"

    def one_call(self, address: str) -> None:
        self._create(address, self._members)

    def then_singly(self, address: str) -> None:
        path = self._create(address, self._members[:1])
        for member in self._members[1:]:
            self.await_members()
            self._send("POST", path, {"member": member})

    def then_batch(self, address: str) -> None:
        path = self._create(address, self._members[:1])
        self.await_members()
        self._send("PUT", path, {"members": self._members})

    def await_members(self) -> None:
        """The load balancer is unlocked too early, and calls that overlap can lose members."""

        def are_active() -> bool | None:
            members = self._send("GET", self._members_path()).json()["members"]
            return all(member["provisioning_status"] == "ACTIVE" for member in members) or None

        until(are_active, "the members", 0.25)

    def await_active(self) -> None:
        def is_active() -> bool | None:
            found = self._send("GET", f"loadbalancers/{self._made['id']}").json()["loadbalancer"]
            return found["provisioning_status"] == "ACTIVE" or None

        until(is_active, "the load balancer", 0.05)

    def attach_floating_ip(self, network: str) -> str:
        fields = {
            "project_id": self._ids["PROJECT"],
            "floating_network_id": network,
            "port_id": self._made["vip_port_id"],
        }
        self._floating_ip = self._neutron.post("/floatingips", json={"floatingip": fields}).json()["floatingip"]
        return str(self._floating_ip["floating_ip_address"])

    def delete_floating_ip(self) -> None:
        self._neutron.delete(f"/floatingips/{self._floating_ip['id']}")

    def delete(self) -> None:
        self._send("DELETE", f"loadbalancers/{self._made['id']}?cascade=true")
