"""How soon a new floating IP answers a caller outside, with a Service and with direct calls to OpenStack."""

import statistics
from collections.abc import Callable

from backends import ADDRESSES, Octavia
from calls import CALLS_A_SECOND, Caller, answer
from cluster import Json, Namespace, lab_ids, until

NODES = ("node1", "node2")
POLL_SECONDS = 0.05


class Published:
    """Each node has a backend, so that the direct calls make as many members as Kuryr does."""

    def __init__(self, space: Namespace, settle: Callable[[], bool]) -> None:
        self.space, self.caller = space, Caller(space, settle, outside=True)
        self.names = [f"backend-{node}" for node in NODES]
        for name, node in zip(self.names, NODES, strict=True):
            space.start(name, answer(8080), node, role="backend", as_node=True)
        space.ready("caller", *self.names)

    def _time(self, create: Callable[[], str]) -> float:
        """`create` returns the floating IP, which the caller cannot know before."""
        began = self.caller.begin("0.0.0.0", 0)
        self.caller.call(address := create(), CALLS_A_SECOND)
        took = self.caller.first_reply() - began
        self.caller.call(address, 0)
        return round(took, 3)

    def _with_a_service(self) -> float:
        path = f"{self.space.path}/services"
        spec = {"type": "LoadBalancer", "selector": {"role": "backend"}, "ports": [{"port": 80, "targetPort": 8080}]}

        def address() -> str | None:
            entries = [it for one in self.space.items(path) for it in one["status"]["loadBalancer"].get("ingress", [])]
            return str(entries[0]["ip"]) if entries else None

        def create() -> str:
            self.space.call("POST", path, {"metadata": {"name": "web"}, "spec": spec})
            return until(address, "the floating IP", POLL_SECONDS)

        took = self._time(create)
        self.space.call("DELETE", f"{path}/web")
        records = f"/apis/openstack.org/v1/namespaces/{self.space.name}/kuryrloadbalancers"
        until(lambda: not self.space.items(records) or None, "the load balancer to go")
        return took

    def _with_direct_calls(self, octavia: Octavia, waits: bool) -> float:
        def create() -> str:
            octavia.one_call(next(ADDRESSES))
            if waits:
                octavia.await_active()
            return octavia.attach_floating_ip(lab_ids()["PUBLIC_NETWORK"])

        took = self._time(create)
        octavia.await_members()
        octavia.delete_floating_ip()
        octavia.delete()
        return took

    def first_replies(self, rounds: int) -> Json:
        """Takes turns, so that a host whose speed drifts favours none."""
        octavia = Octavia([self.space.pods[name]["status"]["podIP"] for name in self.names])
        seconds: dict[str, list[float]] = {"service": [], "at_once": [], "when_active": []}
        for _ in range(rounds):
            seconds["service"].append(self._with_a_service())
            seconds["at_once"].append(self._with_direct_calls(octavia, waits=False))
            seconds["when_active"].append(self._with_direct_calls(octavia, waits=True))
        medians = {f"{way}_s": statistics.median(times) for way, times in seconds.items()}
        return {"quiet": self.caller.was_quiet, **medians, "seconds": seconds}
