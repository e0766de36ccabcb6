"""Warm ports."""

import json
import re
import time

import pytest
from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROLLER, SERVICES, attempt, ids, kubectl, leftovers, neutron, pod_ports, sh, slots, until
from support.pods import MTU, RunningPing
from support.pools import SMALL, is_settled, kuryrctl, listed, pool, settle
from support.sandbox import Sandbox

# Each test starts with no pool, and then turns on pools of the size that it needs.
pytestmark = pytest.mark.without("pools")

OUTAGE = [{"service": name, "match": "", "action": "status", "status": 503} for name in ("neutron", "keystone")]


@pytest.fixture
def warm(pods, proxy, configure):
    """Turns small pools on, behind the proxy, and waits for them."""

    def turn_on(more="", wait=True):
        configure("control", proxy.CONTROLLER_CONF + SHORT_GRACE_PERIOD + SMALL + more)
        if wait:
            settle()
        proxy.forget_requests()

    yield turn_on
    proxy.inject()


def port_of(pods, name):
    return pods.interface(name)["port_id"]


def end(pods, name):
    """Deletes the pod, and waits until its port is ready for another."""
    port = port_of(pods, name)
    used = listed()[port]["generation"]
    pods.delete(name)
    until(lambda: pool()["status"]["ports"].get(port, 0) > used, "the port to be plugged afresh")
    return port


def test_a_pod_starts_on_a_warm_port_with_no_call_to_openstack(pods, proxy, warm):
    warm("ports_pool_min = 1\nports_pool_batch = 3")
    before = {port["id"]: port for port in pod_ports()}
    assert len(before) == 6 and {port["status"] for port in until(all_active, "ACTIVE")} == {"ACTIVE"}
    assert {port["binding:host_id"] for port in before.values()} == {"node1", "node2.lab.test"}
    server, client = pods.start("server"), pods.start("client", "node2")
    assert {port_of(pods, "server"), port_of(pods, "client")} <= set(before)
    assert all(client.pings(address, MTU) and client.echoes(address) for address in server.addresses)
    until(lambda: pool()["status"]["inUse"] == 1, "the count")
    assert kubectl(f"get kuryrportpool {pool()['metadata']['name']} --no-headers").split()[1:5] == [
        "node1",
        "2",
        "1",
        "1",
    ]
    end(pods, "server")
    assert [request for request in proxy.requests("") if "/ports" in request and "device_owner" not in request] == []
    assert pods.events() == []


def all_active():
    ports = pod_ports()
    return all(port["status"] == "ACTIVE" for port in ports) and ports


@pytest.mark.slow
def test_with_neutron_stopped_twice_the_pool_starts_and_ends(pods, warm, undo):
    warm()
    server = pods.start("server", "node2")
    size = len(listed())
    undo.callback(sh, "control", "systemctl start neutron")
    sh("control", "systemctl stop neutron")
    try:
        for n in range(2 * size):
            if n == size:
                CONTROLLER.systemctl("restart")
            assert pods.start(f"client-{n}").echoes(server.addresses[0])
            pods.kubectl(f"delete pod client-{n} --timeout 60s")
        assert "Neutron" in CONTROLLER.probe("ready")
    finally:
        sh("control", "systemctl start neutron")
    CONTROLLER.await_ready()


def test_a_reused_port_carries_no_connection_of_its_last_pod(pods, warm):
    warm("ports_pool_update_frequency = 600")
    server, first = pods.start("server", "node2"), pods.start("first")
    port = port_of(pods, "first")

    def connections():
        zone = sh("node1", f"ovs-vsctl get bridge br-int external_ids:ct-zone-{port}").strip('"')
        return sh("node1", f"ovs-appctl dpctl/dump-conntrack zone={zone}")

    held_open = f"{first.prefix} socat -u EXEC:'sleep inf' TCP:{server.addresses[0]}:8080,sourceport=4242"
    sh("node1", f"systemd-run -q --collect -u held-open {held_open}")
    until(lambda: re.search("sport=4242.*ESTABLISHED", connections()), "the connection to be tracked")
    end(pods, "first")
    second = pods.start("second")
    # The client is stopped only here, so that the first pod's connection was never closed.
    sh("node1", "systemctl stop held-open")
    assert port_of(pods, "second") == port and second.addresses == first.addresses
    assert "4242" not in connections()
    assert second.echoes(server.addresses[0])


def test_a_port_is_not_reused_while_its_old_sandbox_exists(pods, proxy, warm, undo):
    warm("ports_pool_min = 1\nports_pool_max = 1")
    proxy.inject(*OUTAGE)
    old = Sandbox(undo, pods, "old", pods.create_without_sandbox("old"))
    old.add()
    port = port_of(pods, "old")
    pods.delete("old")
    until(lambda: listed()[port]["generation"] == 2, "the port to be given back")
    pods.create("new")
    time.sleep(3)
    assert pods.get("new", "kuryrport") is None and old.attempt("ip link show eth0").returncode == 0
    assert old.call("DEL") is None
    assert pods.running("new").addresses == old.addresses


def test_the_daemon_refuses_a_port_that_another_pod_holds_and_the_controller_picks_again(pods, warm):
    warm()
    holder, client = pods.start("holder"), pods.start("client")
    CONTROLLER.systemctl("stop")
    # A former leader with a stale cache would write such a KuryrPort.
    uid, theirs = pods.create("second"), pods.get("holder", "kuryrport")
    metadata = {"name": "second", **{key: theirs["metadata"][key] for key in ("labels", "finalizers")}}
    pods.kubectl("create -f -", json.dumps({**theirs, "metadata": metadata, "spec": {**theirs["spec"], "podUid": uid}}))
    with RunningPing(client, holder.addresses[0]):
        until(lambda: uid in pool()["status"].get("refused", {}), "the refusal")
        CONTROLLER.restart()
        second = pods.running("second")
    assert second.addresses != holder.addresses and client.echoes(second.addresses[0])


@pytest.mark.slow
def test_restarts_adopt_what_exists_and_make_nothing(pods, proxy, warm):
    warm("ports_pool_min = 1\nports_pool_batch = 6")
    taken = {pods.start("first").addresses[0]}
    settle()
    before = ({port["id"] for port in pod_ports()}, sh("node2", "ovs-vsctl --bare --columns _uuid list interface"))
    for n, how in enumerate(["kill -s KILL", "stop"]):
        CONTROLLER.systemctl(how)
        pods.create(f"meanwhile-{n}")
        for service in SERVICES.values():
            service.restart()
        taken.add(pods.running(f"meanwhile-{n}").addresses[0])
    assert len(taken) == 3 and proxy.requests("neutron POST") == []
    assert (
        {port["id"] for port in pod_ports()},
        sh("node2", "ovs-vsctl --bare --columns _uuid list interface"),
    ) == before


@pytest.mark.slow
@pytest.mark.parametrize("crowd", [0, 3000])
def test_an_exhausted_quota_is_reported_and_stops_only_new_ports(pods, proxy, warm, undo, crowd):
    def set_quota(ports):
        neutron(f"quotas/{ids()['PROJECT']}", "PUT", {"quota": {"port": ports, "force": True}})

    if crowd:
        # Straight into the database: Neutron's API would take a quarter of a second for each.
        sh("control", "mariadb neutron", CROWD.format(count=crowd, **ids()))
        undo.callback(sh, "control", "mariadb neutron", "DELETE FROM standardattributes WHERE description = 'crowd'")
        assert neutron(f"quotas/{ids()['PROJECT']}/details")["quota"]["port"]["used"] > crowd
    warm("ports_pool_min = 1\nports_pool_max = 1")
    undo.callback(set_quota, -1)
    set_quota(0)
    pods.start("first")
    pods.create("second")
    assert "openstack quota set" in pods.event("QuotaExceeded")
    until(lambda: "Quota exceeded" in kuryrctl("list"), "the pool to say so")
    until(lambda: not listed("node2"), "the other node's idle port to be deleted")
    assert CONTROLLER.probe("ready") == "ok"
    set_quota(-1)
    assert pods.running("second").addresses
    unfiltered = [it for it in proxy.requests("neutron GET /v2.0/ports") if not re.search(r"\?(id|de\w+)=", it)]
    assert unfiltered == []


CROWD = """
INSERT INTO standardattributes (id, resource_type, description, revision_number, created_at)
    SELECT 1000000 + seq, 'ports', 'crowd', 0, NOW() FROM seq_1_to_{count};
INSERT INTO ports (id, project_id, network_id, mac_address, admin_state_up,
        status, device_id, device_owner, standard_attr_id)
    SELECT UUID(), '{PROJECT}', '{POD_NETWORK}', CONCAT('fa:00:00:00:', INSERT(LPAD(HEX(seq), 4, 0), 3, 0, ':')),
        1, 'DOWN', '', '', 1000000 + seq FROM seq_1_to_{count};
"""


@pytest.mark.slow
def test_a_port_that_cannot_be_deleted_holds_nothing_up(pods, warm):
    warm("ports_pool_min = 1\nports_pool_max = 1\nports_pool_batch = 1")
    pods.start("first")
    port = port_of(pods, "first")
    kuryrctl("drain --node node1")
    trunk = neutron("trunks", "POST", {"trunk": {"port_id": port, "project_id": ids()["PROJECT"]}})["trunk"]["id"]
    try:
        pods.delete("first")
        until(lambda: port in kubectl("get events --field-selector reason=PortNotDeleted"), "the Event")
        kuryrctl("reset")
        assert pods.start("second").addresses and port_of(pods, "second") != port
    finally:
        neutron(f"trunks/{trunk}", "DELETE")


@pytest.mark.slow
def test_an_operator_fills_drains_and_resets(pods, warm):
    warm("ports_pool_max = 6\nports_pool_idle_time = 2")
    assert re.search(r"node2 +[56] +5 +0 +filled until", kuryrctl("fill --ports 5 --node node2"))
    assert len(listed("node1")) == 2
    too_many = attempt("control", "kuryrctl pool fill --ports 9 --node node2")
    assert too_many.returncode == 1 and "ports_pool_max" in too_many.stderr
    kuryrctl("reset")
    until(lambda: len(listed("node2")) == 4, "the idle pool to shrink")
    pods.start("stays")
    kuryrctl("drain")
    assert [port["id"] for port in pod_ports()] == [port_of(pods, "stays")]
    assert (leftovers("node2"), slots("node2")) == ([], [])
    assert pods.start("on-demand", "node2").addresses
    assert "has no pool" in attempt("control", "kuryrctl pool list --node absent").stderr


@pytest.mark.slow
def test_new_settings_get_new_pools_and_running_pods_keep_their_ports(create, pods, warm):
    group = create("security_group", name="other")
    warm()
    server, old = pods.start("server"), pool()["metadata"]["name"]
    warm("[neutron_defaults]\npod_security_groups = kuryr-sg,other", wait=False)
    client = pods.start("client")
    assert group["id"] in neutron(f"ports/{port_of(pods, 'client')}")["port"]["security_groups"]
    assert client.echoes(server.addresses[0])
    pods.delete("server")
    until(lambda: old not in kubectl("get kuryrportpools -o name"), "the old pool to go")


@pytest.mark.slow
def test_after_a_reboot_the_ports_are_plugged_again(pods, warm):
    warm()
    before, server = set(listed()), pods.start("server", "node2")
    SERVICES["node1"].systemctl("stop")
    sh("node1", "for link in $(cd /sys/class/net; echo tap*); do ip link delete $link; done; rm -r /run/kuryr/*")
    SERVICES["node1"].restart()
    veths = {f"veth{port[:11]}" for port in before}
    until(lambda: set(sh("node1", "cd /sys/class/net; echo veth*").split()) == veths, "the veths")
    assert pods.start("client").echoes(server.addresses[0]) and port_of(pods, "client") in before


@pytest.mark.slow
def test_a_kuryr_port_or_pool_removed_by_force_costs_no_running_pod_its_port(pods, warm):
    warm()
    server, client = pods.start("server"), pods.start("client")
    port, strip = port_of(pods, "server"), """--type merge -p '{"metadata": {"finalizers": null}}'"""
    with RunningPing(client, server.addresses[0]):
        for kind, name in ("kuryrport", "server"), ("kuryrportpool", pool()["metadata"]["name"]):
            removed = pods.get(name, kind)["metadata"]["uid"]
            pods.kubectl(f"patch {kind} {name} {strip}")
            pods.kubectl(f"delete {kind} {name} --wait=false")
            until(
                lambda k=kind, n=name, u=removed: (new := pods.get(n, k)) and new["metadata"]["uid"] != u, "a new one"
            )
        until(lambda: is_settled(pool()), "the new pool")
        assert pods.start("later").echoes(server.addresses[0])
    assert port_of(pods, "server") == port


@pytest.mark.slow
def test_ports_that_never_come_to_work_are_reported_and_replaced(pods, warm, undo):
    undo.callback(sh, "node1", "systemctl kill -s CONT ovn-controller")
    sh("node1", "systemctl kill -s STOP ovn-controller")
    warm(wait=False)
    pods.create("web")
    assert "ovn-controller" in pods.event("ActivatePortFailed")
    assert pods.get("web")["status"]["phase"] == "Pending"
    sh("node1", "systemctl kill -s CONT ovn-controller")
    assert pods.running("web").addresses
