"""Fixtures. Every test that makes pods also checks that no service died and that nothing is left afterwards."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from support.faults import Proxy, set_faults
from support.guests import Guest, await_nothing_left, booted, use_driver
from support.ingress import Tenant, Tenants, ingress_handled, leaving_nothing, tenants_with_servers
from support.lab import (
    CONF,
    CONTROL,
    CONTROLLER,
    NODES,
    SERVICES,
    SHARE,
    ids,
    keystone,
    kubectl,
    leftovers,
    neutron,
    pod_ports,
    sh,
    until,
    write,
)
from support.pod_options import Operator, other_project
from support.pods import Host, Pods
from support.services import Services, connected_cluster


@pytest.fixture
def undo() -> Iterator[contextlib.ExitStack]:
    """Runs last, when the test's pods are gone."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def configure(undo: contextlib.ExitStack) -> Iterator[Callable[..., None]]:
    """Adds to a machine's kuryr.conf, or replaces it, and restarts its service."""
    originals: dict[str, str] = {}

    def change(machine: str, text: str, *, replace: bool = False, restart: bool = True) -> None:
        if machine not in originals:
            originals[machine] = sh(machine, f"cat {CONF}")
        write(machine, CONF, text if replace else f"{originals[machine]}\n{text}\n")
        if restart:
            SERVICES[machine].restart()

    yield change
    for machine, original in originals.items():
        write(machine, CONF, original + "\n")
        SERVICES[machine].restart()


@pytest.fixture
def pods(configure: Callable[..., None]) -> Iterator[Pods]:
    pods = Pods(f"test-{uuid.uuid4().hex[:8]}")
    kubectl(f"create namespace {pods.namespace}")
    pods.kubectl("wait --for create serviceaccount/default")
    yield pods
    restarts = {machine: service.show("NRestarts") for machine, service in SERVICES.items()}
    set_faults()
    for service in SERVICES.values():
        service.systemctl("start")
    pods.kubectl("delete deployments,replicasets,statefulsets,jobs,pods --all --force --grace-period 0")
    kubectl(f"delete namespace {pods.namespace} --wait=false --ignore-not-found")
    until(lambda: not kubectl("get kuryrports --all-namespaces -o name"), "the KuryrPorts to go")
    if kubectl("get kuryrportpools -o name"):
        configure("control", "[kubernetes]\nvif_pool_driver = noop")
        until(lambda: not kubectl("get kuryrportpools -o name"), "the pools to go")
    until(lambda: not pod_ports(), "the Neutron ports to go")
    until(lambda: not any(map(leftovers, NODES)), "the links, bridge ports and records to go")
    assert set(restarts.values()) == {"0"}, restarts


@pytest.fixture(scope="module")
def connected() -> Iterator[None]:
    """Services get balancers, and the nodes their ports."""
    with connected_cluster():
        yield


@pytest.fixture
def services(connected: None, pods: Pods) -> Iterator[Services]:
    services = Services(pods)
    yield services
    set_faults()
    CONTROLLER.systemctl("start")
    services.clear()


@pytest.fixture(scope="session")
def nested_booted() -> Iterator[None]:
    with booted("nested"):
        yield


def nested_guest(driver: str, pods: Pods, undo: contextlib.ExitStack) -> Iterator[Guest]:
    use_driver(driver)
    undo.callback(await_nothing_left)
    guest = Guest("nested", pods, undo)
    yield guest
    set_faults()
    guest.close()


@pytest.fixture
def vlan(nested_booted: None, pods: Pods, undo: contextlib.ExitStack) -> Iterator[Guest]:
    yield from nested_guest("nested-vlan", pods, undo)


@pytest.fixture
def macvlan(nested_booted: None, pods: Pods, undo: contextlib.ExitStack) -> Iterator[Guest]:
    yield from nested_guest("nested-macvlan", pods, undo)


@pytest.fixture
def outside() -> Host:
    """A host on the public network."""
    sh("node1", "/lab/guest/public-net")
    return Host("node1", "ip netns exec public", ["203.0.113.1"])


@pytest.fixture
def create(undo: contextlib.ExitStack) -> Callable[..., Any]:
    """Creates a Neutron resource in the pods' project, for the length of the test."""

    def create(kind: str, **fields: Any) -> Any:
        collection = kind.replace("_", "-") + "s"
        made = neutron(collection, "POST", {kind: {"project_id": ids()["PROJECT"], **fields}})[kind]
        undo.callback(neutron, f"{collection}/{made['id']}", "DELETE")
        return made

    return create


@pytest.fixture
def operator(
    pods: Pods, configure: Callable[..., None], create: Callable[..., Any], undo: contextlib.ExitStack
) -> Iterator[Operator]:
    operator = Operator(pods, configure, create, undo)
    yield operator
    operator.close()


@pytest.fixture(scope="session")
def tenant() -> Iterator[str]:
    """The id of a project that is not the pods'."""
    with other_project() as project:
        yield project


@pytest.fixture(scope="session")
def layer7() -> Iterator[None]:
    """Amphora's provider, Barbican, the public network, and a stand-in VM for HAProxy."""
    assert (SHARE / "backend").read_text().strip() == "ovs", "this needs a lab booted with LAB_BACKEND=ovs"
    sh("control", "/lab/guest/barbican; /lab/guest/octavia prepare start")
    sh("node1", "/lab/guest/public-net")
    sh("node2", "/lab/guest/amphora add")
    yield
    sh("node2", "/lab/guest/amphora remove")


@pytest.fixture(scope="module")
def tenants(layer7: None) -> Iterator[Tenants]:
    with ingress_handled(), tenants_with_servers() as tenants:
        yield tenants


@pytest.fixture
def shop(tenants: Tenants) -> Iterator[Tenant]:
    """A namespace with four web servers, while the IngressClass exists."""
    with leaving_nothing():
        yield tenants.shop


@pytest.fixture
def rival(tenants: Tenants, shop: Tenant) -> Tenant:
    return tenants.rival


@pytest.fixture(scope="session")
def proxy() -> Iterator[Proxy]:
    """Neutron's and Octavia's internal endpoint, and Kubernetes as plain HTTP, as node1 or as the controller."""
    made = []
    for kind, port in ("network", 19696), ("load-balancer", 19876):
        for service in keystone(f"services?type={kind}")["services"]:
            endpoint = {"service_id": service["id"], "interface": "internal", "region_id": "RegionOne"}
            made.append(keystone("endpoints", "POST", {"endpoint": {**endpoint, "url": f"http://{CONTROL}:{port}/"}}))
    for port, account in (8001, "kuryr-nodes create token node1"), (8002, "kube-system create token kuryr-controller"):
        sh(
            "control",
            f"""systemd-run -q --collect -u kubectl-proxy-{port} /opt/kubernetes/bin/kubectl proxy --accept-hosts '.*' \
                --port {port} --server https://{CONTROL}:6443 --certificate-authority /lab/share/pki/ca.crt \
                --token "$(kubectl -n {account} --duration 8h)" """,
        )
    proxy = Proxy()
    proxy.inject()
    proxy.start()
    yield proxy
    sh("control", "systemctl stop fault-proxy kubectl-proxy-8001 kubectl-proxy-8002")
    for one in made:
        keystone(f"endpoints/{one['endpoint']['id']}", "DELETE")


@pytest.fixture
def faults(proxy: Proxy, pods: Pods, configure: Callable[..., None]) -> Iterator[Proxy]:
    """The controller reaches OpenStack through the proxy."""
    configure("control", proxy.CONTROLLER_CONF)
    proxy.forget_requests()
    yield proxy
    proxy.inject()
    proxy.start()
