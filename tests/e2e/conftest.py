"""Fixtures. Every test that makes pods also checks that no service died and that nothing is left afterwards."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from support.faults import Proxy, set_faults
from support.features import await_steady_state, remove_other_pools, turn_off
from support.guests import Guest, await_nothing_left, booted, use_driver
from support.ingress import Tenant, Tenants, leaving_nothing, tenants_with_servers
from support.lab import (
    CONF,
    CONTROL,
    CONTROLLER,
    SERVICES,
    SHARE,
    ids,
    keystone,
    kubectl,
    neutron,
    sh,
    write,
)
from support.leaks import await_no_leak
from support.pod_options import Operator, other_project
from support.pods import Host, Pods
from support.services import Services

OFF = pytest.StashKey[set[str]]()


def features_off(item: pytest.Item) -> set[str]:
    return {feature for marker in item.iter_markers("without") for feature in marker.args}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Turning a feature off or on is slow, so the tests that do without the same features run together."""
    items.sort(key=lambda item: sorted(features_off(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Applies the marker `without`. A fixture would run too late, after those of a wider scope."""
    if (off := features_off(item)) != item.session.stash.get(OFF, set()):
        # A restart during the first calls of a new cluster would make orphans of all its ports, and the collector
        # refuses to delete that many.
        await_steady_state()
        turn_off(off)
        await_steady_state()
        await_no_leak()
        item.session.stash[OFF] = off


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.stash.get(OFF, None):
        turn_off([])


@pytest.fixture
def steady_state() -> None:
    """Waits until the cluster has recovered from the previous test, or has finished its deployment."""
    await_steady_state()


@pytest.fixture
def undo() -> Iterator[contextlib.ExitStack]:
    """Collects clean-up callbacks. They run last, when the test's pods are gone."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def configure(steady_state: None, undo: contextlib.ExitStack) -> Iterator[Callable[..., None]]:
    """Adds to a machine's kuryr.conf, or replaces it, and restarts its service. The file is restored afterwards."""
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
    # `undo` may be about to delete a subnet or security group that a pool's ports are on.
    remove_other_pools()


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
    kinds = "services,deployments,replicasets,statefulsets,jobs,pods,networkpolicies"
    pods.kubectl(f"delete {kinds} --all --force --grace-period 0")
    kubectl(f"delete namespace {pods.namespace} --wait=false --ignore-not-found")
    await_no_leak()
    assert set(restarts.values()) == {"0"}, restarts


@pytest.fixture
def services(pods: Pods) -> Iterator[Services]:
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
    """Starts Octavia's Amphora provider, Barbican, the public network, and a stand-in VM for HAProxy."""
    assert (SHARE / "backend").read_text().strip() == "ovs", "this needs a lab booted with LAB_BACKEND=ovs"
    sh("control", "/lab/guest/barbican; /lab/guest/octavia prepare start")
    sh("node1", "/lab/guest/public-net")
    sh("node2", "/lab/guest/amphora add")
    # The restart makes the controller find Octavia and Barbican.
    CONTROLLER.restart()
    yield
    sh("node2", "/lab/guest/amphora remove")


@pytest.fixture(scope="module")
def tenants(layer7: None) -> Iterator[Tenants]:
    with tenants_with_servers() as tenants:
        yield tenants
    assert CONTROLLER.show("NRestarts") == "0"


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
    """Starts the fault proxy.

    It becomes the internal endpoint of Neutron and Octavia, and it serves the Kubernetes API as plain HTTP with the
    rights of node1 or of the controller.
    """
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
    """Makes the controller call OpenStack through the fault proxy."""
    configure("control", proxy.CONTROLLER_CONF)
    proxy.forget_requests()
    yield proxy
    proxy.inject()
    proxy.start()
