"""Pods in a test's own namespace, and traffic between them."""

import contextlib
import json
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from support.lab import attempt, kubectl, neutron, pod_ports, sh, until

SERVE = "exec socat TCP6-LISTEN:8080,fork,reuseaddr,ipv6only=0 EXEC:cat"
MTU = 1442


@dataclass
class Host:
    """Anything that has addresses and can run a command: a pod, a stand-in VM or a bare sandbox."""

    machine: str
    prefix: str
    addresses: list[str]

    def attempt(self, script: str) -> Any:
        return attempt(self.machine, f"{self.prefix} sh -ec {shlex.quote(script)}")

    def run(self, script: str) -> str:
        return sh(self.machine, f"{self.prefix} sh -ec {shlex.quote(script)}")

    def python(self, program: str) -> Any:
        """Runs a Python program that has the module `socket`, and returns what it prints as JSON."""
        preamble = "import json, socket, time\nsocket.setdefaulttimeout(3)\n"
        return json.loads(sh(self.machine, f"{self.prefix} python3 -", preamble + textwrap.dedent(program)))

    def spawn(self, undo: contextlib.ExitStack, unit: str, script: str) -> None:
        """Runs the script until the test ends. Its output is in /run/UNIT.log."""
        undo.callback(attempt, self.machine, f"systemctl stop {unit}")
        run = f"systemd-run -q --collect -u {unit} -p StandardOutput=truncate:/run/{unit}.log"
        sh(self.machine, f"{run} {self.prefix} sh -c {shlex.quote(script)}")

    def answered(self, calls: dict[str, tuple[str, str, int]]) -> set[str]:
        """Makes all calls to `probe serve` at once, and returns the keys of those that were answered."""
        lines = "".join(f"{token} {protocol} {address} {port}\n" for token, (protocol, address, port) in calls.items())
        return set(sh(self.machine, f"{self.prefix} /lab/guest/probe call", lines).split())

    def pings(self, address: str, packet_size: int = 100) -> bool:
        payload = packet_size - (48 if ":" in address else 28)
        return self.attempt(f"ping -c 1 -w 5 -i 0.2 -M do -s {payload} {address}").returncode == 0

    def echoes(self, address: str, timeout: float = 5) -> bool:
        """Sends enough to the other's port 8080 to fill many packets, and expects it back."""
        target = f"[{address}]" if ":" in address else address
        script = f"head -c 200000 /dev/zero | socat -t 5 -T 5 - TCP:{target}:8080,connect-timeout={timeout} | wc -c"
        return self.attempt(script).stdout.strip() == "200000"

    def replies(self, address: str, port: int = 80, protocol: str = "TCP", times: int = 1) -> set[str]:
        """Calls that many times, each from a new source port, and returns the replies. No reply counts as "none"."""
        target = f"{protocol}:[{address}]:{port}" if ":" in address else f"{protocol}:{address}:{port}"
        call = f"echo | socat -t 1 - {target}" if protocol == "UDP" else f"socat -u -T 3 {target},connect-timeout=1.5 -"
        return set(self.run(f'for n in $(seq {times}); do echo "$({call} | grep . || echo none)"; done').split())

    def await_replies(self, names: set[str], address: str, port: int = 80, protocol: str = "TCP") -> None:
        """Waits until the replies from that address are exactly these names."""
        times = 8 * len(names) - 7 if protocol == "TCP" else len(names)
        until(lambda: self.replies(address, port, protocol) <= names, f"{names} on {protocol} {address} {port}")
        until(lambda: self.replies(address, port, protocol, times) == names, f"all of {names} on {address} {port}")


def template(script: str = SERVE, node: str | None = "node1", **spec: Any) -> dict[str, Any]:
    container = {"name": "main", "image": "lab.test/tools:1", "command": ["sh", "-c", script]}
    placement = {"nodeName": node} if node else {}
    return {"containers": [container], "automountServiceAccountToken": False, **placement, **spec}


class Pods:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace

    def kubectl(self, arguments: str, stdin: str = "") -> str:
        return kubectl(f"-n {self.namespace} {arguments}", stdin)

    def tenant(self) -> str:
        """Returns the kubectl command of a user who has every right in the namespace and none outside it."""
        self.kubectl("create rolebinding all --clusterrole cluster-admin --user tenant")
        return f"kubectl --as tenant -n {self.namespace}"

    def apply(self, api_version: str, kind: str, name: str, spec: dict[str, Any], **metadata: Any) -> str:
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
        return self.kubectl("create --validate=false -o jsonpath={.metadata.uid} -f -", json.dumps(body))

    def create(self, name: str, node: str | None = "node1", script: str = SERVE, **spec: Any) -> str:
        """Returns the pod's UID."""
        return self.apply("v1", "Pod", name, template(script, node, **spec))

    def create_without_sandbox(self, name: str) -> str:
        """The pod has a volume that never appears, so kubelet makes no sandbox and leaves the CNI calls to the test."""
        spec = template(volumes=[{"name": "absent", "configMap": {"name": "absent"}}])
        spec["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
        return self.apply("v1", "Pod", name, spec)

    def get(self, name: str, kind: str = "pod") -> Any:
        return json.loads(self.kubectl(f"get {kind} {name} --ignore-not-found -o json") or "null")

    def delete(self, name: str) -> None:
        self.kubectl(f"delete pod {name} --force --grace-period 0")

    def running(self, name: str) -> Host:
        """Waits until the pod runs. Commands then use the node's programs, because the image has few."""
        pod = until(lambda: (pod := self.get(name)) and pod["status"]["phase"] == "Running" and pod, f"{name} to run")
        node, container = pod["spec"]["nodeName"], pod["status"]["containerStatuses"][0]["containerID"].split("//")[1]
        pid = sh(node, f"cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/init.pid")
        return Host(node, f"nsenter --net --target {pid}", [address["ip"] for address in pod["status"]["podIPs"]])

    def start(self, name: str, node: str = "node1") -> Host:
        self.create(name, node)
        return self.running(name)

    def interface(self, name: str) -> dict[str, Any]:
        def annotation() -> str | None:
            return self.get(name)["metadata"].get("annotations", {}).get("kuryr.openstack.org/interfaces")

        return json.loads(until(annotation, f"the annotation of {name}"))["eth0"]

    def only_port(self, name: str) -> dict[str, Any]:
        """A port that was made for the pod has its UID as the device id. A warm port is known only to Kubernetes."""
        made_for_it = pod_ports(self.get(name)["metadata"]["uid"])
        (port,) = made_for_it or neutron(f"ports?id={self.interface(name)['port_id']}")["ports"]
        return port

    def events(self, reason: str | None = None) -> list[str]:
        """The messages of Kuryr's Events."""
        found = json.loads(self.kubectl("get events -o json"))["items"]
        ours = [event for event in found if event["source"].get("component", "").startswith("kuryr")]
        return [event["message"] for event in ours if reason in (None, event["reason"])]

    def event(self, reason: str) -> str:
        return until(lambda: self.events(reason), f"an Event {reason}")[0]


class RunningPing:
    """Sends twenty pings a second for as long as the `with` block lasts. None may be lost.

    If a port is plugged meanwhile, both ends must be on one node: a userspace bridge then drops a tunnelled packet.
    """

    def __init__(self, source: Host, address: str) -> None:
        self.source, self.address = source, address

    def __enter__(self) -> None:
        assert self.source.pings(self.address)
        ping = f"{self.source.prefix} ping -i 0.05 {self.address}"
        sh(self.source.machine, f"systemd-run -q --collect -u ping -p StandardOutput=truncate:/run/ping.log {ping}")
        until(self.answered, "the first reply")

    def answered(self) -> list[int]:
        return [
            int(n)
            for n in sh(self.source.machine, r"sed -n 's/.*icmp_seq=\([0-9]*\) ttl.*/\1/p' /run/ping.log").split()
        ]

    def __exit__(self, *_: object) -> None:
        try:
            before = len(self.answered())
            until(lambda: len(self.answered()) > before + 5, "the ping to go on", 10)
        finally:
            sh(self.source.machine, "systemctl stop ping")
        answered = sorted(self.answered())
        lost = sorted(set(range(1, answered[-1])) - set(answered))
        assert not lost and len(answered) == answered[-1], f"of {answered[-1]} packets, these were lost: {lost}"


@contextlib.contextmanager
def running_stream(source: Host, address: str, unit: str = "stream") -> Iterator[None]:
    """Sends twenty lines a second over one TCP connection to port 8080. All must come back."""
    stream = f"(n=0; while sleep 0.05; do echo $((n += 1)); done) | socat -T 3 - TCP:{address}:8080"

    def lines() -> list[str]:
        return sh(source.machine, f"cat /run/{unit}.log").split()

    with contextlib.ExitStack() as undo:
        source.spawn(undo, unit, stream)
        until(lines, "the stream")
        yield
        before = len(lines())
        until(lambda: len(lines()) > before + 5, "the stream to go on", 10)
        assert (echoed := lines()) == [str(n + 1) for n in range(len(echoed))]
