"""A StatefulSet's pods keep their ports."""

import pytest
from support.lab import CONTROLLER, SERVICES, cluster_id, ids, kubectl, neutron, reboot, sh, until
from support.pod_options import (
    OFTEN,
    StatefulSet,
    annotate,
    assert_no_orphans,
    await_echo,
    await_no_ports,
    await_warning,
    explained,
    floating_address,
    handed_over,
    is_waiting,
    port,
    port_of,
)
from support.pools import ports_in_use
from support.services import floating_ips

pytestmark = pytest.mark.choices
TAINT = "node.kubernetes.io/out-of-service"
HOSTS = {"node1": "node1", "node2": "node2.lab.test"}


def assert_arrived(pods, on, before, client):
    db = pods.running("db-0")
    assert (db.machine, pods.interface("db-0")) == (on, before)
    assert db.addresses == [address.split("/")[0] for address in before["addresses"]]
    assert before["mac"] in db.run("ip link show eth0")
    assert port(before["port_id"])["binding:host_id"] == HOSTS[on]
    for address in db.addresses:
        await_echo(client, address)


def assert_held_back(pods, before, witness):
    """Checks that db-0 still waits. A newer pod that runs shows that the controller and node2 have had time to act."""
    pods.start(witness, "node2")
    assert is_waiting(pods, "db-0") and port(before["port_id"])["binding:host_id"] == "node1"


def orphan_port():
    mark = f"kuryr cluster={cluster_id()} ordinal=default/gone-0"
    fields = {"network_id": ids()["POD_NETWORK"], "project_id": ids()["PROJECT"], "device_owner": "compute:kuryr"}
    return neutron("ports", "POST", {"port": {**fields, "description": mark}})["port"]["id"]


def await_collected(orphan):
    until(lambda: orphan not in [it["id"] for it in ports_in_use()], "the collector to take the port of no StatefulSet")


def test_a_pod_keeps_its_addresses_and_mac_from_node_to_node(pods, operator, outside):
    operator.grant(OFTEN, lasting=True, external_networks="public-net")
    db = StatefulSet(pods, lasting_address="true", floating_network="public-net")
    address, client = pods.running("db-0").addresses[0], pods.start("client", "node2")
    public, before = floating_address(pods, "db-0"), pods.interface("db-0")
    assert port_of(pods, "db-0")["description"] == f"kuryr cluster={cluster_id()} ordinal={pods.namespace}/db-0"
    assert_arrived(pods, "node1", before, client)

    with handed_over(address, "node1", "node2"):
        db.move("node2")
        assert_arrived(pods, "node2", before, client)
    await_echo(outside, public)
    CONTROLLER.restart()
    with handed_over(address, "node2", "node1"):
        db.move("node1", force=True)
        assert_arrived(pods, "node1", before, client)
    db.move("node1", force=True)
    assert_arrived(pods, "node1", before, client)
    await_echo(outside, public)
    assert "lasting" in explained(pods, "db-0").lower()
    assert (len(ports_in_use()), len(floating_ips())) == (2, 1)


def test_the_port_stays_with_a_node_whose_daemon_is_stopped_until_it_is_back(pods, operator):
    operator.grant(OFTEN, lasting=True)
    db = StatefulSet(pods, lasting_address="true")
    address, client = pods.running("db-0").addresses[0], pods.start("client", "node2")
    before = pods.interface("db-0")
    with handed_over(address, "node1", "node2"):
        SERVICES["node1"].systemctl("stop")
        db.move("node2", force=True)
        assert "node1" in await_warning(pods, "db-0", "PortNotReleased")
        CONTROLLER.restart()
        assert_held_back(pods, before, "witness")
        assert_no_orphans()
        SERVICES["node1"].restart()
        assert_arrived(pods, "node2", before, client)


def test_the_port_leaves_a_dead_node_only_when_that_is_both_not_ready_and_out_of_service(pods, operator):
    operator.grant(OFTEN, lasting=True)
    db = StatefulSet(pods, lasting_address="true")
    old, client = pods.running("db-0"), pods.start("client", "node2")
    before = pods.interface("db-0")
    try:
        with handed_over(old.addresses[0], "node1", "node2"):
            SERVICES["node1"].systemctl("stop")
            db.move("node2", force=True)
            await_warning(pods, "db-0", "PortNotReleased")
            kubectl(f"taint node node1 {TAINT}=nodeshutdown:NoExecute")
            assert_held_back(pods, before, "tainted")
            kubectl(f"taint node node1 {TAINT}-")

            # Kubernetes would take most of a minute to say the same.
            sh("node1", "systemctl stop kubelet containerd")
            unknown = '{"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}'
            kubectl("patch node node1 --subresource status --patch-file /dev/stdin", unknown)
            assert_held_back(pods, before, "not-ready")

            # The taint promises that the machine is off, so the test first removes the pod's link.
            sh("node1", f"ip link delete tap{before['port_id'][:11]}")
            kubectl(f"taint node node1 {TAINT}=nodeshutdown:NoExecute")
            assert_arrived(pods, "node2", before, client)
    finally:
        reboot("node1")
        kubectl(f"taint node node1 {TAINT}- || true")
        kubectl("wait --for condition=Ready node/node1 --timeout 90s")
    SERVICES["node1"].await_ready()
    assert_arrived(pods, "node2", before, pods.start("returned"))


def test_a_port_waits_for_its_pod_and_goes_when_it_is_scaled_away(pods, operator):
    operator.grant(OFTEN, lasting=True, external_networks="public-net")
    annotate(pods, f"namespace {pods.namespace}", lasting_address="true")
    db = StatefulSet(pods, replicas=2, floating_network="public-net")
    client = pods.start("client", "node2")
    assert "ordinal=" not in pods.only_port("client")["description"]
    for name in "db-0", "db-1":
        pods.running(name)
    before, ordinary = pods.interface("db-0"), pods.interface("client")["port_id"]

    db.move("nowhere")
    CONTROLLER.restart()
    assert_no_orphans()
    db.change(replicas=1)
    until(lambda: {it["id"] for it in ports_in_use()} == {before["port_id"], ordinary}, "the second port to go")
    until(lambda: len(floating_ips()) == 1, "its floating IP to go")
    # Once the collector has deleted this orphan, it has also seen the waiting port and left it alone.
    await_collected(orphan_port())
    db.move("node2")
    assert_arrived(pods, "node2", before, client)

    db.move("nowhere")
    pods.kubectl("delete statefulset/db pod/client")
    await_no_ports()
    until(lambda: not floating_ips(), "the floating IP to go", 30)
