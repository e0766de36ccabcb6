"""The options that a pod can set by annotation, and the operator who makes and grants what they name."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROLLER, NODES, ids, keystone, kubectl, kuryrctl, neutron, pod_ports, sh, until, vm
from support.pods import SERVE, Host, Pods, template
from support.pools import ports_in_use
from support.services import answer, floating_ips, node

Json = dict[str, Any]

PREFIX = "kuryr.openstack.org/"
BORROWED = "compute:kuryr-borrowed"
TWO_PORTS = f"{answer('one', 81)} & {answer('two', 82)}"
OFTEN = SHORT_GRACE_PERIOD + "interval = 3\n"


def annotations(**options: str) -> dict[str, str]:
    """Returns the annotations for options that are written like `floating_ip` and `ingress_bandwidth`."""
    dashed = {key.replace("_", "-"): value for key, value in options.items()}
    return {("kubernetes.io/" if key.endswith("-bandwidth") else PREFIX) + key: value for key, value in dashed.items()}


def create_pod(pods: Pods, name: str, on: str = "node1", script: str = SERVE, **options: str) -> str:
    """Creates a pod with the label `role=NAME`, and returns its UID."""
    return pods.apply(
        "v1", "Pod", name, template(script, on), annotations=annotations(**options), labels={"role": name}
    )


def start(pods: Pods, name: str, on: str = "node1", script: str = SERVE, **options: str) -> Host:
    create_pod(pods, name, on, script, **options)
    return pods.running(name)


def annotate(pods: Pods, what: str, **options: str) -> None:
    patch = {"metadata": {"annotations": annotations(**options)}}
    pods.kubectl(f"patch {what} --type merge --patch-file /dev/stdin", json.dumps(patch))


def await_warning(pods: Pods, name: str, reason: str) -> str:
    """Waits for a Warning on that pod."""

    def events() -> list[Json]:
        return json.loads(pods.kubectl(f"get events --field-selector involvedObject.name={name} -o json"))["items"]

    def messages() -> list[str]:
        return [it["message"] for it in events() if (it["type"], it["reason"]) == ("Warning", reason)]

    try:
        return until(messages, reason, 60)[0]
    except AssertionError as error:
        others = [(it["reason"], it["message"]) for it in events()]
        raise AssertionError(f"{pods.namespace}/{name} has no Event {reason}, but {others}") from error


def is_waiting(pods: Pods, name: str) -> bool:
    status = pods.get(name)["status"]
    return status["phase"] == "Pending" and "podIP" not in status


def refused(pods: Pods, name: str, reason: str) -> str:
    """Waits for a Warning Event, checks that the pod has no port, and returns the Event's message."""
    message = await_warning(pods, name, reason)
    assert is_waiting(pods, name) and pod_ports(pods.get(name)["metadata"]["uid"]) == []
    return message


def port(port_id: str) -> Json:
    return neutron(f"ports/{port_id}")["port"]


def port_of(pods: Pods, name: str) -> Json:
    return port(pods.interface(name)["port_id"])


def floating(ip: Json) -> Json:
    """Reads the floating IP again."""
    return neutron(f"floatingips/{ip['id']}")["floatingip"]


def floating_address(pods: Pods, name: str) -> str:
    return until(lambda: pods.interface(name).get("floating_ip"), f"the floating IP of {name}")


def qos_policies() -> list[Json]:
    return neutron("qos/policies")["policies"]


def await_echo(caller: Host, address: str) -> None:
    until(lambda: caller.echoes(address, 1), f"an echo from {address}", 30)


def open_ports(caller: Host, server: Host) -> set[int]:
    """Returns the ports that answer on a server that runs TWO_PORTS."""
    until(lambda: len(server.run("ss -Hltn").splitlines()) == 2, "the server to listen")
    return {number for number in (81, 82) if caller.replies(server.addresses[0], number) != {"none"}}


def remove_kuryr_ports(pods: Pods, *names: str) -> None:
    """Takes these pods' KuryrPorts away by force, and waits for new ones."""
    CONTROLLER.systemctl("stop")
    listed, patch = " ".join(names), '{"metadata": {"finalizers": null}}'
    pods.kubectl(f"patch kuryrport {listed} --type merge --patch-file /dev/stdin", patch)
    pods.kubectl(f"delete kuryrport {listed}")
    CONTROLLER.restart()
    for name in names:
        until(
            lambda name=name: (pods.get(name, "kuryrport") or {}).get("status", {}).get("vifs"), f"{name}'s KuryrPort"
        )


def explained(pods: Pods, name: str) -> str:
    """Waits until `kuryrctl explain` finds no fault, since a port turns ACTIVE late. Returns its output."""
    answers = []
    try:
        until(lambda: answers.append(kuryrctl(f"explain pod {pods.namespace}/{name}")) or answers[-1][0] == 0, "0", 20)
    except AssertionError as error:
        raise AssertionError(f"kuryrctl explain pod {name}: {answers[-1:]}") from error
    return sh("control", f"kuryrctl explain pod {pods.namespace}/{name}")


def assert_no_orphans() -> None:
    report = sh("control", "kuryrctl gc")
    assert "orphan: " not in report and "0 orphans" in report, report


class StatefulSet:
    """A StatefulSet whose pods have these options. They are replaced only when the test deletes them."""

    def __init__(self, pods: Pods, name: str = "db", replicas: int = 1, **options: str) -> None:
        self.pods, self.name = pods, name
        metadata = {"labels": {"role": name}, "annotations": annotations(**options)}
        spec = {
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": {"role": name}},
            "template": {"metadata": metadata, "spec": template(node=None, nodeSelector=self.selector("node1"))},
        }
        pods.apply("apps/v1", "StatefulSet", name, spec)

    @staticmethod
    def selector(on: str) -> Json:
        return {"kubernetes.io/hostname": on}

    def change(self, **spec: Any) -> None:
        patch = json.dumps({"spec": spec})
        self.pods.kubectl(f"patch statefulset {self.name} --type merge --patch-file /dev/stdin", patch)
        generation = self.pods.get(self.name, "statefulset")["metadata"]["generation"]
        self.pods.kubectl(f"wait --for jsonpath={{.status.observedGeneration}}={generation} statefulset/{self.name}")

    def move(self, to: str, *, force: bool = False) -> None:
        """Moves the first pod to a node. Returns once its replacement exists, which may be before that runs."""
        name = f"{self.name}-0"
        old = self.pods.get(name)["metadata"]["uid"]
        self.change(template={"spec": {"nodeSelector": self.selector(to)}})
        self.pods.kubectl(f"delete pod {name} --wait=false {'--force --grace-period 0' if force else ''}")
        until(lambda: (pod := self.pods.get(name)) and pod["metadata"]["uid"] != old, f"a new {name}")


@contextlib.contextmanager
def handed_over(address: str, giver: str, taker: str) -> Iterator[None]:
    """Checks that within the block the address leaves one node's sandbox before it appears on the other node."""

    def samples(on: str) -> list[list[float]]:
        lines = sh(on, "cat /run/holders.log").splitlines()[:-1]
        return [[float(word) for word in line.split()] for line in lines]

    with contextlib.ExitStack() as stack:
        for on in NODES:
            node(on).spawn(stack, "holders", f"exec /lab/guest/holders {address}")
        until(lambda: samples(giver) and samples(taker), "the first samples")
        yield
        until(lambda: samples(taker)[-1][0], f"{taker} to hold {address}")
        arrived = min(after for count, _, after in samples(taker) if count)
        until(lambda: samples(giver)[-1][1] > arrived, f"a later sample of {giver}")
        last_held = max(before for count, before, _ in samples(giver) if count)
        assert last_held < arrived, f"both nodes held {address} for {last_held - arrived:.2f} s or more"


@contextlib.contextmanager
def other_project() -> Iterator[str]:
    project = keystone("projects", "POST", {"project": {"name": "tenant", "domain_id": "default"}})["project"]["id"]
    yield project
    for group in neutron(f"security-groups?project_id={project}")["security_groups"]:
        neutron(f"security-groups/{group['id']}", "DELETE")
    keystone(f"projects/{project}", "DELETE")


class Operator:
    """Makes OpenStack resources that last until the test ends. By then Kuryr must have deleted what it made itself."""

    def __init__(
        self, pods: Pods, configure: Callable[..., None], create: Callable[..., Any], undo: contextlib.ExitStack
    ) -> None:
        self.pods, self.configure, self.create, self.undo = pods, configure, create, undo
        self.namespaces: list[Pods] = []
        undo.callback(until, lambda: not (floating_ips() or qos_policies()), "floating IPs and QoS policies to go")

    def grant(self, more: str = "", *, lasting: bool = False, to: str = "", **options: str) -> None:
        """Replaces all earlier grants. Each option is a comma-separated list, granted to the test's namespace."""
        to = to or self.pods.namespace
        lines = [f"{key} = {', '.join(f'{to}:{it}' for it in what.split(','))}" for key, what in options.items()]
        lines += [f"lasting_addresses = {to}"] if lasting else []
        self.configure("control", "\n".join([more, "[grants]", *lines]))

    def namespace(self, **defaults: str) -> Pods:
        """Creates another namespace, which has no grant."""
        pods = Pods(f"{self.pods.namespace}-{len(self.namespaces)}")
        metadata = {"name": pods.namespace, "annotations": annotations(**defaults)}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        kubectl("create --validate=false -f -", json.dumps(namespace))
        self.namespaces.append(pods)
        pods.kubectl("wait --for create serviceaccount/default")
        return pods

    def close(self) -> None:
        for pods in self.namespaces:
            pods.kubectl("delete statefulsets,pods --all --force --grace-period 0")
            kubectl(f"delete namespace {pods.namespace} --wait=false --ignore-not-found")

    def subnet(self, name: str, cidr: str, beside: Json | None = None, **network: Any) -> Json:
        """Creates a subnet on a new network with these fields, or on the network of the subnet `beside`."""
        owner = beside or self.create("network", name=name, **network)
        place = {"network_id": owner.get("network_id", owner["id"]), "project_id": owner["project_id"]}
        return self.create(
            "subnet", name=name, cidr=cidr, ip_version=6 if ":" in cidr else 4, enable_dhcp=False, **place
        )

    def route(self, subnet: Json) -> None:
        """Adds the subnet to the pods' router."""
        router, body = f"routers/{ids()['ROUTER']}", {"subnet_id": subnet["id"]}
        interface = neutron(f"{router}/add_router_interface", "PUT", body)["port_id"]
        self.undo.callback(neutron, f"{router}/remove_router_interface", "PUT", body)
        until(lambda: port(interface)["status"] == "ACTIVE", "the router's interface")

    def group(self, name: str, *admitted: int, **fields: Any) -> str:
        """Creates a security group that admits TCP over IPv4 to these ports."""
        group = self.create("security_group", name=name, **fields)
        for number in admitted:
            rule = {"direction": "ingress", "protocol": "tcp", "port_range_min": number, "port_range_max": number}
            owner = {"security_group_id": group["id"], "project_id": group["project_id"]}
            neutron("security-group-rules", "POST", {"security_group_rule": rule | owner})
        return group["id"]

    def port(self, name: str, **fields: Any) -> Json:
        usual = {"network_id": ids()["POD_NETWORK"], "security_groups": [ids()["POD_SECURITY_GROUP"]]}
        return self.create("port", name=name, **usual | fields)

    def floating_ip(self, **fields: Any) -> Json:
        return self.create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"], description="mine", **fields)

    def qos_policy(self, name: str, **megabits: int) -> str:
        """Takes a limit for `ingress`, `egress` or both."""
        policy = neutron("qos/policies", "POST", {"policy": {"name": name, "project_id": ids()["PROJECT"]}})["policy"]
        self.undo.callback(neutron, f"qos/policies/{policy['id']}", "DELETE")
        for direction, limit in megabits.items():
            rule = {"bandwidth_limit_rule": {"direction": direction, "max_kbps": limit * 1000}}
            neutron(f"qos/policies/{policy['id']}/bandwidth_limit_rules", "POST", rule)
        return policy["id"]

    def vm(self, name: str, on: str, *arguments: str) -> Host:
        """Starts a stand-in VM that runs the echo server."""
        self.undo.callback(vm, "remove", name, on)
        guest = Host(on, f"ip netns exec {name}", vm("add", name, on, *arguments))
        guest.spawn(self.undo, f"serve-{name}", SERVE)
        until(lambda: guest.run("ss -Hltn sport 8080"), f"{name} to listen")
        return guest


def await_no_ports() -> None:
    until(lambda: not ports_in_use(), "the Neutron ports to go", 30)
