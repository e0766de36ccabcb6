"""A Deployment as Helm charts have them, and callers that notice every failed call to it."""

import contextlib
from collections.abc import Iterator

from support.lab import NODES, sh, until
from support.pods import Host, Pods, template

# With `nofork` the program writes to the socket itself. Otherwise socat may end first when the host is busy.
ANSWER = "trap exit TERM; socat TCP-LISTEN:8080,fork,reuseaddr EXEC:hostname,nofork & wait"


class Deployment:
    """Its pods answer with their names, and go on doing so for `pre_stop` seconds after they are deleted."""

    def __init__(self, pods: Pods, replicas: int, pre_stop: int = 5, name: str = "web") -> None:
        self.pods, self.name, labels = pods, name, {"role": name}
        pod = template(ANSWER, None)
        pod["containers"][0] |= {
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
            "lifecycle": {"preStop": {"sleep": {"seconds": pre_stop}}},
        }
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        pods.apply("apps/v1", "Deployment", name, {**spec, "replicas": replicas})
        self.finish()

    def names(self) -> set[str]:
        return set(self.pods.kubectl(f"get pods -l role={self.name} -o jsonpath={{.items[*].metadata.name}}").split())

    def restart(self) -> None:
        self.pods.kubectl(f"rollout restart deployment/{self.name}")

    def finish(self) -> set[str]:
        """Waits until the old pods have ended, and returns the names of the new ones."""

        def is_done() -> bool:
            found = self.pods.get(self.name, "deployment")
            status, wanted = found["status"], found["spec"]["replicas"]
            counts = {status.get(it) for it in ("replicas", "updatedReplicas", "readyReplicas")}
            is_current = status.get("observedGeneration") == found["metadata"]["generation"]
            return is_current and counts == {wanted} and len(self.names()) == wanted

        try:
            until(is_done, "the rollout", 400, 1)
        except AssertionError as error:
            error.add_note(self.pods.kubectl("get pods -o wide"))
            error.add_note(self.pods.kubectl("get events --field-selector type=Warning"))
            raise
        return self.names()


@contextlib.contextmanager
def steady_calls(*calls: tuple[Host, str, int]) -> Iterator[set[str]]:
    """Calls each address and port ten times a second, and none may fail. The set gets the replies at the end."""
    replies: set[str] = set()

    def logs() -> list[list[str]]:
        return [sh(it[0].machine, f"cat /run/calls-{n}.log").splitlines() for n, it in enumerate(calls)]

    with contextlib.ExitStack() as undo:
        # Whenever a link comes or goes, Open vSwitch reads the kernel's routes anew. Meanwhile another of its threads
        # may rewrite the userspace datapath's cached flows to drop tunnelled packets, so none may be cached.
        for name in NODES:
            undo.callback(sh, name, "ovs-vsctl remove open . other_config flow-limit")
            sh(name, "ovs-vsctl set open . other_config:flow-limit=0")
        for number, (caller, address, port) in enumerate(calls):
            until(lambda it=(caller, address, port): it[0].replies(*it[1:], times=3).isdisjoint({"none"}), "a reply")
            caller.spawn(undo, f"calls-{number}", f"exec /lab/guest/steady-calls {address} {port}")
        yield replies
        # A call that is lost shows only when its time is up.
        before = logs()
        until(lambda: all(len(now) > len(then) + 55 for now, then in zip(logs(), before, strict=True)), "more calls")
    for (caller, address, port), lines in zip(calls, logs(), strict=True):
        failed = [line for line in lines if line.startswith("failed")]
        print(f"{caller.machine} made {len(lines)} calls to {address}:{port}")
        assert not failed, f"{len(failed)} of {len(lines)} calls from {caller} to {address}:{port}: {failed[:10]}"
        replies.update(lines)
