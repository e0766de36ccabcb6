"""The hybrid plug, on a node whose ML2/OVS agent filters with iptables. The other node keeps the native firewall."""

import json

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.lab import SHARE, neutron, sh, until
from support.pools import SMALL, listed, settle
from support.services import node, node_interface

# A warm port or a node's own port would have been bound before the firewall changed, so tests turn those on later.
pytestmark = [
    pytest.mark.hybrid,
    pytest.mark.without("pools", "services"),
    pytest.mark.usefixtures("iptables_firewall"),
]


@pytest.fixture(scope="module")
def iptables_firewall():
    assert (SHARE / "backend").read_text().strip() == "ovs", "these need a lab booted with LAB_BACKEND=ovs"

    def use(driver):
        def has_reported():
            (agent,) = neutron("agents?host=node2.lab.test")["agents"]
            return agent["configurations"]["ovs_hybrid_plug"] == (driver == "iptables_hybrid")

        sh("node2", f"/lab/guest/neutron-agents {driver}")
        until(has_reported, f"the agent to report {driver}")

    use("iptables_hybrid")
    yield
    use("openvswitch")


def devices(port):
    """Returns the prefix of each link on node2 that is named after the port, with the prefix of its master."""
    links = json.loads(sh("node2", "ip -j link"))
    return {link["ifname"][:3]: link.get("master", "")[:3] for link in links if link["ifname"][3:] == port[:11]}


@pytest.mark.parametrize("pooled", [False, True], ids=["on demand", "pooled"])
def test_traffic_crosses_a_linux_bridge_and_nothing_is_left(pods, configure, pooled):
    if pooled:
        configure("control", SMALL)
        settle()
    warm = set(listed("node2")) if pooled else set()
    far, web = pods.start("far"), pods.start("web", "node2")
    port = pods.interface("web")["port_id"]
    assert (port in warm) == pooled
    assert neutron(f"ports/{port}")["port"]["binding:vif_details"]["ovs_hybrid_plug"]
    assert devices(port) == {"tap": "qbr", "qvb": "qbr", "qbr": "", "qvo": ""}
    assert sh("node2", f"ovs-vsctl port-to-br qvo{port[:11]}") == "br-int"
    assert_traffic(web, far)
    assert_kuryrctl_finds_no_problem(pods, "web", "node2")
    pods.delete("web")
    until(lambda: not devices(port), "the devices to go")
    until(lambda: port[:11] not in sh("node2", "ovs-vsctl list-ports br-int"), "the bridge port to go")


def test_a_security_group_filters(create, pods, configure):
    group = create("security_group", name="echo-only")
    for family in "IPv4", "IPv6":
        rule = {"direction": "ingress", "ethertype": family, "protocol": "tcp", "security_group_id": group["id"]}
        rule |= {"port_range_min": 8080, "port_range_max": 8080}
        neutron("security-group-rules", "POST", {"security_group_rule": rule})
    configure("control", "[neutron_defaults]\npod_security_groups = echo-only")
    far, web = pods.start("far"), pods.start("web", "node2")
    assert all(map(far.echoes, web.addresses))
    assert not any(map(far.pings, web.addresses))
    assert f"--physdev-out tap{pods.interface('web')['port_id'][:11]}" in sh("node2", "iptables-save")


def test_the_nodes_own_port_has_the_hybrid_plug_too(pods, configure):
    configure("control", "[kubernetes]\nconnect_nodes = true")
    port = until(lambda: node_interface("node2").get("port"), "the node's port")
    assert devices(port) == {"tap": "qbr", "qvb": "qbr", "qbr": "", "qvo": ""}
    web = pods.start("web")
    until(lambda: all(map(node("node2").echoes, web.addresses)), "the node to reach a pod")
    configure("control", "")
    until(lambda: not devices(port), "the devices to go")
    assert port[:11] not in sh("node2", "ovs-vsctl list-ports br-int")
