"""Pods on VLAN subports of a real trunk, in a QEMU guest."""

import re

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.features import SHORT_GRACE_PERIOD
from support.guests import NESTED_NODE, await_nothing_left, kuryr_ports, link_of, mixed, parent, trunk, vlans
from support.lab import CONTROLLER, ids, neutron, sh, until
from support.pods import MTU, Host
from support.pools import is_settled, kuryrctl, pools

pytestmark = [pytest.mark.bindings, NESTED_NODE]
ATTACH = "PUT /v2.0/trunks/[^/]+/add_subports"
REFUSED = {"service": "neutron", "match": ATTACH, "action": "status", "status": 500}
UNANSWERED = {"service": "neutron", "match": ATTACH, "action": "lose-reply", "times": 1}


def port_of(pods, name):
    return pods.interface(name)["port_id"]


def attaches(proxy):
    return [request for request in proxy.requests("neutron") if "add_subports" in request]


def warm_subports(*nodes):
    """Waits until these nodes, and no others, have full pools. Returns the VLAN id of each subport."""
    wanted = dict.fromkeys(nodes or ["nested"], True)
    until(lambda: {pool["spec"]["nodeName"]: is_settled(pool) for pool in pools()} == wanted, "the pools to settle")
    return vlans()


def test_a_subport_reaches_a_bare_metal_pod_and_nothing_is_left(pods, vlan, configure):
    configure("control", mixed())
    far, web = pods.start("far", "node2"), vlan.start("web")
    port, link = port_of(pods, "web"), link_of(web)
    assert vlans() == {port: 1}
    assert (link["linkinfo"]["info_kind"], link["linkinfo"]["info_data"]["id"], link["mtu"]) == ("vlan", 1, MTU)
    assert link["address"] == neutron(f"ports/{port}")["port"]["mac_address"]
    assert_traffic(web, far)
    assert_kuryrctl_finds_no_problem(pods, "web", "nested")
    assert pods.events() == []
    vlan.stop("web")
    pods.delete("far")
    await_nothing_left()


def test_the_nodes_nic_carries_pod_packets_with_a_tag_and_no_tunnel_header(pods, vlan, configure, undo):
    configure("control", mixed())
    far, web = pods.start("far", "node2"), vlan.start("web", "")
    Host("nested", "", []).spawn(undo, "capture", "exec tcpdump -i eth2 -e -n -l --immediate-mode")
    until(lambda: "listening on" in sh("nested", "cat /run/capture.log"), "the capture to begin")
    assert web.pings(far.addresses[0], MTU)
    capture = until(lambda: "echo reply" in (text := sh("nested", "cat /run/capture.log")) and text, "the reply")
    # The frame is longer than the pod's packet by an Ethernet header and a tag, which leaves room for nothing else.
    tagged = rf"802\.1Q \(0x8100\), length {MTU + 18}: vlan {vlans()[port_of(pods, 'web')]}, p 0, ethertype IPv4 \S+ "
    here, there = web.addresses[0], far.addresses[0]
    assert re.search(f"{tagged}{here} > {there}: ICMP echo request", capture), capture
    assert re.search(f"{tagged}{there} > {here}: ICMP echo reply", capture), capture
    assert not re.search("Geneve|VXLAN|GRE", capture), capture


def test_a_mixed_cluster_pools_each_kind_of_port_and_attaches_in_bulk(pods, vlan, faults, configure):
    configure("control", faults.CONTROLLER_CONF + mixed("neutron", "nested"))
    warm = warm_subports("node1", "node2", "nested")
    assert sorted(warm.values()) == list(range(1, len(warm) + 1))
    assert len(attaches(faults)) < len(warm)
    unattached = kuryr_ports() - warm.keys()
    far, web = pods.start("far", "node2"), vlan.start("web")
    assert port_of(pods, "far") in unattached and link_of(far)["linkinfo"]["info_kind"] == "veth"
    assert link_of(web)["linkinfo"]["info_data"]["id"] == warm[port_of(pods, "web")]
    assert_traffic(web, far)
    assert_kuryrctl_finds_no_problem(pods, "web", "nested")


def test_the_driver_can_be_the_default_of_every_node(pods, vlan, configure):
    drivers = "[kubernetes]\npod_vif_driver = nested-vlan\nvif_pool_driver = nested"
    configure("control", f"{drivers}\n[pod_vif_nested]\nworker_nodes_subnets = {ids()['POD_SUBNET']}")
    one, two = vlan.start("one", ""), vlan.start("two", "")
    assert {port_of(pods, "one"), port_of(pods, "two")} < vlans().keys()
    assert all(one.pings(address, MTU) for address in two.addresses)
    pods.create("on-bare-metal")
    assert "node1" in pods.event("NoParentPort")


@pytest.mark.parametrize("pool", ["noop", "nested"])
def test_after_a_restart_of_the_controller_no_id_is_lost_or_doubled(pods, vlan, configure, pool):
    configure("control", mixed(vlan=pool))
    vlan.create("early")
    early = port_of(pods, "early")
    stays = vlan.start("stays", "")
    kept = vlans()[port_of(pods, "stays")]
    vlan.stop("early")
    if pool == "noop":
        until(lambda: early not in kuryr_ports(), "the first port to go")
    CONTROLLER.restart()
    late = vlan.start("late", "")
    assert all(late.pings(address, MTU) for address in stays.addresses)
    now = warm_subports() if pool == "nested" else vlans()
    assert now[port_of(pods, "stays")] == kept != now[port_of(pods, "late")]
    # A pool need not replace the port of `early`, whose id then stays free.
    assert len(set(now.values())) == len(now) and max(now.values()) <= len(now) + (pool == "nested")
    assert kuryr_ports() == now.keys()


def test_a_parent_without_a_trunk_is_reported_in_an_event(pods, vlan, configure):
    fields = {"name": "nested", "port_id": parent()["id"], "project_id": ids()["PROJECT"]}
    # Neutron keeps the trunk of a bound port unless its driver can also make one, as OVN's can.
    neutron(f"trunks/{trunk()['id']}", "DELETE")
    try:
        configure("control", mixed())
        vlan.create("web")
        assert "trunk" in pods.event("NoParentPort")
    finally:
        neutron("trunks", "POST", {"trunk": fields})
    assert vlan.running("web").pings("10.244.0.1")


def test_failed_attaches_lose_no_id_and_leak_no_port(pods, vlan, faults, configure):
    configure("control", faults.CONTROLLER_CONF + mixed() + SHORT_GRACE_PERIOD)
    faults.inject(REFUSED)
    vlan.create("doomed")
    until(lambda: len(attaches(faults)) >= 3, "three attempts")
    vlan.delete("doomed")
    await_nothing_left()
    faults.inject({**REFUSED, "times": 2}, UNANSWERED)
    one, two = vlan.start("one", ""), vlan.start("two", "")
    assert vlans() == {port_of(pods, "one"): 1, port_of(pods, "two"): 2}
    until(lambda: kuryr_ports() == vlans().keys(), "the ports of failed attempts to go")
    assert one.pings(two.addresses[0])


def test_a_pool_fills_after_failed_attaches_and_drains_although_a_subport_is_detached(vlan, faults, configure):
    faults.inject({**REFUSED, "times": 3}, UNANSWERED)
    configure("control", faults.CONTROLLER_CONF + mixed(vlan="nested") + SHORT_GRACE_PERIOD)
    warm = warm_subports()
    assert len(attaches(faults)) >= 4 and len(warm) >= 3
    assert sorted(warm.values()) == list(range(1, len(warm) + 1))
    until(lambda: kuryr_ports() == warm.keys(), "the ports of failed attempts to go")
    neutron(f"trunks/{trunk()['id']}/remove_subports", "PUT", {"sub_ports": [{"port_id": sorted(warm)[1]}]})
    kuryrctl("drain --node nested")
    await_nothing_left()
