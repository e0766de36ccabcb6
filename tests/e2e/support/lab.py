"""The lab, as the tests see it: commands on its machines, its APIs, and waiting."""

import json
import os
import shlex
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

LAB = Path(__file__).parents[2] / "lab" / "lab"
SHARE = Path(os.environ.get("LAB_CACHE", "/var/tmp/kuryr-lab"), os.environ.get("LAB_NAME", "lab"), "share")
CONTROL = "192.0.2.10"
NODES = ("node1", "node2")
CONF = "/etc/kuryr/kuryr.conf"


def attempt(machine: str, script: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    command = [LAB, "on", machine, "bash", "-ec", script]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=180)


def sh(machine: str, script: str, stdin: str = "") -> str:
    done = attempt(machine, script, stdin)
    assert done.returncode == 0, f"{machine}: {script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def write(machine: str, path: str, text: str) -> None:
    """Keeps the owner and mode of a file that exists."""
    sh(machine, f"mkdir -p $(dirname {path}); cat >{path}", text)


def kubectl(arguments: str, stdin: str = "") -> str:
    return sh("control", f"kubectl {arguments}", stdin)


def kuryrctl(arguments: str, machine: str = "control") -> tuple[int, Any]:
    """Returns the exit code and the JSON output. On a node, kuryrctl has only the daemon's credentials."""
    done = attempt(machine, f"{'' if machine == 'control' else 'unset KUBECONFIG; '}kuryrctl -o json {arguments}")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def until(find: Callable[[], Any], what: str, seconds: float = 90, pause: float = 0.3) -> Any:
    """Returns the function's first true result. The time limit only stops a broken run from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)
    return found


def at_once(*calls: Callable[[], Any]) -> list[Any]:
    """Runs the calls in parallel and returns their results. The checks around each test would otherwise be slow."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda call: call(), calls))


@cache
def ids() -> dict[str, str]:
    return dict(line.split("=") for line in (SHARE / "ids.env").read_text().split())


def log_in(user: str, password: str | None = None, project: str | None = None) -> str:
    default = {"domain": {"id": "default"}}
    identity = {"methods": ["password"], "password": {"user": {"name": user, "password": password or user, **default}}}
    body = {"auth": {"identity": identity, "scope": {"project": {"name": project or user, **default}}}}
    url = f"http://{CONTROL}:5000/v3/auth/tokens"
    return sh("control", f"curl -fsS -o /dev/null -w '%header{{x-subject-token}}' --json @- {url}", json.dumps(body))


@cache
def admin_token(_five_minutes: int) -> str:
    return log_in("admin")


@cache
def project_token(_half_hour: int) -> str:
    return log_in("kuryr")


def call(url: str, method: str, body: Any, token: str | None) -> Any:
    token = token or admin_token(int(time.time()) // 300)
    data = "" if body is None else "--json @-"
    reply = sh(
        "control", f"curl -sS --fail-with-body -X {method} -H 'X-Auth-Token: {token}' {data} '{url}'", json.dumps(body)
    )
    return json.loads(reply) if reply else None


def neutron(path: str, method: str = "GET", body: Any = None) -> Any:
    return call(f"http://{CONTROL}:9696/v2.0/{path}", method, body, None)


def octavia(path: str, method: str = "GET", body: Any = None) -> Any:
    return call(f"http://{CONTROL}:9876/v2/lbaas/{path}", method, body, None)


def barbican(path: str, method: str = "GET") -> Any:
    """Calls as the user `kuryr`, because Barbican shows a project's secrets not even to an admin."""
    return call(f"http://{CONTROL}:9311/v1/{path}", method, None, project_token(int(time.time()) // 1800))


def keystone(path: str, method: str = "GET", body: Any = None, token: str | None = None) -> Any:
    return call(f"http://{CONTROL}:5000/v3/{path}", method, body, token)


def pod_ports(uid: str | None = None) -> list[dict[str, Any]]:
    """Returns Kuryr's ports for pods, warm ones included, or those that were made for the pod with this UID.

    The Python Kuryr uses the bare UID as the device id.
    """
    of_pod = f"&device_id=pod={uid}&device_id={uid}" if uid else ""
    return neutron(f"ports?device_owner=compute:kuryr{of_pod}")["ports"]


def slots(node: str) -> list[dict[str, Any]]:
    """Returns the daemon's file for each pooled port. The state of a port that waits for a pod is "parked"."""
    return [json.loads(line) for line in sh(node, "cat /run/kuryr/slots/*.json 2>/dev/null | jq -c .").splitlines()]


def leftovers(node: str) -> list[str]:
    """Returns each pod's bridge port, link and attachment file. Warm ports that wait for a pod are left out."""
    everything = "ovs-vsctl list-ports br-int; ls /sys/class/net /run/kuryr/attachments"
    # Neutron's L3 agent names its links as we do.
    not_ours = "ovs-vsctl --bare --columns name find interface 'external_ids:vm-uuid{!=}kuryr'"
    links = 'select(.state == "parked").port[:11] | "tap" + ., "veth" + .'
    parked = f"cat /run/kuryr/slots/*.json 2>/dev/null | jq -r '{links}'"
    names, _, others = sh(node, f"{everything}; echo ---; {not_ours}; {parked}").partition("---")
    return [name for name in names.split() if name.startswith(("tap", "veth")) and name not in others.split()]


def nodes_are_clean() -> bool:
    """Whether the nodes have nothing of a pod and no warm port either."""
    return not any(leftovers(node) or slots(node) for node in NODES)


def vm(*arguments: str) -> list[str]:
    return subprocess.run([LAB, "vm", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.split()


class Service:
    """A Kuryr service on one machine."""

    def __init__(self, machine: str, unit: str, port: int) -> None:
        self.machine, self.unit, self.port = machine, unit, port

    def systemctl(self, verb: str) -> None:
        sh(self.machine, f"systemctl {verb} {self.unit}")

    def show(self, name: str) -> str:
        return sh(self.machine, f"systemctl show --value --property {name} {self.unit}")

    def probe(self, path: str) -> str:
        return attempt(self.machine, f"curl -s -m 5 http://127.0.0.1:{self.port}/{path}").stdout

    def restart(self) -> None:
        self.systemctl("restart")
        self.await_ready()

    def await_ready(self) -> None:
        until(lambda: self.probe("ready") == "ok", f"{self.unit} on {self.machine} to be ready")

    def log(self) -> str:
        """Returns the service's log since its last start."""
        match = f"_SYSTEMD_INVOCATION_ID={self.show('InvocationID')}"
        if self.show("MainPID") == "0":
            # journald looks up the invocation when it reads a line, which fails if the process has exited by then.
            match += f" + _PID={self.show('ExecMainPID')}"
        return sh(self.machine, f"journalctl --sync; journalctl -o cat {match}")


CONTROLLER = Service("control", "kuryr-controller", 8082)
# It runs only where a test has started it.
STANDBY = Service("control", "kuryr-standby", 8083)
SERVICES = {"control": CONTROLLER} | {node: Service(node, "kuryr-daemon", 8090) for node in NODES}


def start_standby(more: str = "") -> None:
    sh("control", f"/lab/guest/standby {shlex.quote(more)}")
    until(lambda: STANDBY.show("StatusText").startswith("Standing by"), "the second controller to stand by")


def reboot(node: str) -> None:
    subprocess.run([LAB, "reboot", node], check=True, timeout=180)
    SERVICES[node].systemctl("start")


@cache
def cluster_id() -> str:
    return kubectl("get namespace kube-system -o jsonpath={.metadata.uid}")


def inventory() -> set[str]:
    """Returns all that Neutron and Octavia hold, except the default security group of each project."""
    kinds = "ports", "networks", "subnets", "security_groups", "floatingips"
    found = {kind: neutron(kind.replace("_", "-"))[kind] for kind in kinds} | octavia("loadbalancers")
    each = ((kind, it) for kind, items in found.items() for it in items if it.get("name") != "default")
    return {f"{kind} {it['id']}" for kind, it in each}
