"""Nine pods in three namespaces, each behind a Service, and every way in which they and others can call each other."""

import contextlib
import itertools
import json
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import policies
from support.features import controller_settings
from support.lab import SHARE, ids, kubectl, neutron, pod_ports, sh, until, vm
from support.pods import Host, Pods
from support.policies import Json
from support.services import NODE_ADDRESSES, Services, node

PROTOCOLS = ("tcp", "udp")
PORTS = (80, 81)
SERVICE_PORT = 8080
OUTSIDE = "203.0.113.1"
# The same name is another number in the pods `c`.
NAMED = {"a": 80, "b": 80, "c": 81}
# By caller, callee, protocol and port.
Verdicts = dict[tuple[str, str, str, int], bool]


class Cell(NamedTuple):
    caller: str
    protocol: str
    address: str
    port: int


class Grid:
    """Namespaces x, y and z have the label `ns`, and their pods a, b and c the label `pod`."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        stamp = uuid.uuid4().hex[:6]
        self.spaces = {name: Pods(f"{name}-{stamp}") for name in "xyz"}
        self.policies: set[tuple[str, str]] = set()
        undo.callback(self.remove)
        places = [(space, name) for space in self.spaces.values() for name in NAMED]
        for name, space in self.spaces.items():
            kubectl(f"create namespace {space.namespace}; kubectl label namespace {space.namespace} ns={name}")
            space.kubectl("wait --for create serviceaccount/default")
        for number, (space, name) in enumerate(places):
            ports = [{"name": f"web-{it}", "containerPort": NAMED[name], "protocol": it.upper()} for it in PROTOCOLS]
            policies.start_server(space, name, f"node{number % 2 + 1}", tuple(ports), pod=name)
        self.pods = {f"{space.namespace}/{name}": space.running(name) for space, name in places}
        ports = [{"name": it, "port": SERVICE_PORT, "targetPort": 80, "protocol": it.upper()} for it in PROTOCOLS]
        # Octavia takes seconds for each member, so only the Services `a` have both families.
        stacks = {name: "RequireDualStack" if name == "a" else "SingleStack" for name in NAMED}
        self.services = {
            f"{space.namespace}/{name}": Services(space).create(
                name, selector={"pod": name}, type="NodePort", ipFamilyPolicy=stacks[name], ports=ports
            )
            for space, name in places
        }
        subnets = json.loads(kubectl("get kuryrnode node1 -o json"))["spec"]["uplink"]["subnets"]
        self.node1 = sorted((subnet["address"] for subnet in subnets), key=lambda address: ":" in address)
        self.add_neighbours(undo)
        for space, name in places:
            Services(space).settled(name, seconds=300, pause=3)

    def add_neighbours(self, undo: contextlib.ExitStack) -> None:
        undo.callback(vm, "remove", "grid", "node2")
        self.vm = Host("node2", "ip netns exec grid", vm("add", "grid", "node2"))
        sh("node1", "/lab/guest/public-net")
        for host in self.vm, Host("node1", "ip netns exec public", []):
            host.spawn(undo, "probe", "exec /lab/guest/probe serve 80 81")
        # Pods reach a node only where the router does, so node1 gets an address on the public network.
        taken = str(neutron(f"routers/{ids()['ROUTER']}")["router"]["external_gateway_info"])
        self.public_address = next(address for address in ("203.0.113.254", "203.0.113.253") if address not in taken)
        undo.callback(sh, "node1", f"ip address delete {self.public_address}/24 dev br-ex")
        sh(
            "node1",
            f"ethtool -K br-ex tx off; ip link set br-ex up; ip address replace {self.public_address}/24 dev br-ex",
        )

    def remove(self) -> None:
        names = " ".join(space.namespace for space in self.spaces.values())
        # The OVN provider can stall for minutes when many members leave at once.
        for space in self.spaces.values():
            space.kubectl("delete services --all --ignore-not-found")
        kubectl(f"delete namespace {names} --wait=false --ignore-not-found")
        until(lambda: not kubectl(f"get namespace {names} --ignore-not-found -o name"), "the namespaces to go", 300, 2)
        assert [port for port in pod_ports() if " pod=" in port["description"]] == []

    def address(self, pod: str, family: int = 0) -> str:
        """Takes a pod's short name, such as x/a."""
        return self.pods[self.spaces[pod[0]].namespace + pod[1:]].addresses[family]

    def set_policies(self, specs: list[tuple[str, Json]]) -> None:
        """Reuses the same names, so that policies are changed in place as well as created and deleted."""
        wanted = {(self.spaces[name].namespace, f"p{number}"): spec for number, (name, spec) in enumerate(specs)}
        for namespace, name in self.policies - wanted.keys():
            kubectl(f"-n {namespace} delete networkpolicy {name}")
        self.policies = set(wanted)
        if wanted:
            policies.apply(*(policies.document(*key, spec) for key, spec in wanted.items()))
        until(policies.are_applied, "the policies to be applied", 300, pause=1)

    def expected(self) -> dict[Cell, bool]:
        """Returns whether `kuryrctl policy check` allows each call."""
        cells = {}
        for family in 0, 1:
            neighbour, node1 = self.vm.addresses[family], self.node1[family]
            callees = {name: pod.addresses[family] for name, pod in self.pods.items()} | {neighbour: neighbour}
            callees |= {} if family else {OUTSIDE: OUTSIDE}
            direct = verdicts([*self.pods, neighbour, node1, "hidden"], list(callees), PORTS, family)
            for (caller, callee, protocol, port), allowed in direct.items():
                if caller in self.pods or (callee in self.pods and caller != "hidden"):
                    cells[Cell(caller, protocol, callees[callee], port)] = allowed
            services = {name: spec for name, spec in self.services.items() if len(spec["clusterIPs"]) > family}
            frontends = {f"service/{name}": spec["clusterIPs"][family] for name, spec in services.items()}
            balanced = verdicts([*self.pods, neighbour, node1], list(frontends), [SERVICE_PORT], family)
            for (caller, callee, protocol, port), allowed in balanced.items():
                cells[Cell(caller, protocol, frontends[callee], port)] = allowed
            cells |= self.through_node_ports(services, direct, family)
        return cells

    def through_node_ports(self, services: dict[str, Json], direct: Verdicts, family: int) -> dict[Cell, bool]:
        """A call to a NodePort needs egress to the node, and ingress from a client whose address is hidden."""
        node_ports = [(it["name"], it["nodePort"], name) for name, spec in services.items() for it in spec["ports"]]
        admitted = {(protocol, port): direct["hidden", name, protocol, 80] for protocol, port, name in node_ports}
        cells = {Cell("control", it, NODE_ADDRESSES["node2"][family], port): ok for (it, port), ok in admitted.items()}
        if not family:
            out = verdicts(list(self.pods), [self.public_address], {port for _, port in admitted}, family)
            for caller, ((protocol, port), ok) in itertools.product(self.pods, admitted.items()):
                cells[Cell(caller, protocol, self.public_address, port)] = (
                    ok and out[caller, self.public_address, protocol, port]
                )
        return cells

    def wrong(self, expected: dict[Cell, bool]) -> dict[Cell, str]:
        """Makes each call once, and returns those that did not end as expected."""
        others = dict.fromkeys(self.node1, node("node1")) | dict.fromkeys(self.vm.addresses, self.vm)
        others["control"] = Host("control", "", [])
        stamp = uuid.uuid4().hex[:6]
        tokens = {cell: f"{stamp}-{number}" for number, cell in enumerate(expected)}

        def call_from(caller: str) -> set[str]:
            calls = {token: cell[1:] for cell, token in tokens.items() if cell.caller == caller}
            return (self.pods | others)[caller].answered(calls)

        (SHARE / "heard.log").write_text("")
        with ThreadPoolExecutor(7) as callers:
            answered = set().union(*callers.map(call_from, {cell.caller for cell in expected}))
        arrived = answered | policies.heard()
        shut = {cell: "is shut" for cell, token in tokens.items() if expected[cell] and token not in answered}
        return shut | {cell: "is open" for cell, token in tokens.items() if not expected[cell] and token in arrived}

    def are_ready(self) -> bool:
        found = json.loads(kubectl("get pods -A -l pod -o json"))["items"]
        return [pod["status"]["containerStatuses"][0]["ready"] for pod in found] == [True] * len(self.pods)


def verdicts(callers: list[str], callees: list[str], ports, family: int) -> Verdicts:
    both = [f"{port}/{protocol}" for port in ports for protocol in PROTOCOLS]
    done = policies.check(*map(",".join, (callers, callees, both)), "-6" * family)
    rows = [line.split() for line in done.stdout.split("\n\n")[0].splitlines()[1:]]
    assert len(rows) == len(callers) * len(callees) * len(both), done.stdout + done.stderr
    return {
        (caller, callee.partition("(")[0], port[-3:], int(port[:-4])): verdict == "allowed"
        for caller, callee, port, verdict, *_ in rows
    }


@contextlib.contextmanager
def grid_under(conf: str) -> Iterator[Grid]:
    with controller_settings(conf), contextlib.ExitStack() as undo:
        yield Grid(undo)
