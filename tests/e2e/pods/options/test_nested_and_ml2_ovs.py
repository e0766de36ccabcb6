"""Pod options on a nested node and under ML2/OVS, where a port moves between nodes in other ways."""

import pytest
from support.guests import LINGERING, NESTED_NODE, link_of, mixed, vlans
from support.lab import until
from support.pod_options import (
    TWO_PORTS,
    StatefulSet,
    await_echo,
    await_no_ports,
    handed_over,
    open_ports,
    port,
    start,
)
from support.pods import template


@NESTED_NODE
@pytest.mark.bindings
def test_a_lasting_port_moves_between_a_trunk_and_bare_metal(pods, operator, vlan):
    operator.grant(mixed(), lasting=True)
    db, client = StatefulSet(pods, lasting_address="true"), pods.start("client", "node2")
    address, before = pods.running("db-0").addresses[0], pods.interface("db-0")

    db.change(template={"spec": {**vlan.spec(**LINGERING), "nodeSelector": None}})
    pods.kubectl("delete pod db-0")
    until(lambda: before["port_id"] in vlans(), "the port to be a subport")
    nested = vlan.running("db-0")
    assert (nested.addresses[0], link_of(nested)["address"]) == (address, before["mac"])
    await_echo(nested, client.addresses[0])

    db.change(template={"spec": {**template(), "nodeName": None}})
    vlan.linger("db-0")
    db.move("node1", force=True)
    assert pods.running("db-0").addresses[0] == address
    assert before["mac"] not in nested.run("ip link") and not vlans()
    await_echo(client, address)


@pytest.mark.ovs
def test_the_agent_follows_a_lasting_port_to_another_node(pods, operator):
    operator.grant(lasting=True)
    db, client = StatefulSet(pods, lasting_address="true"), pods.start("client", "node2")
    address, before = pods.running("db-0").addresses[0], pods.interface("db-0")
    with handed_over(address, "node1", "node2"):
        db.move("node2", force=True)
        assert pods.running("db-0").addresses[0] == address
    assert pods.interface("db-0") == before
    await_echo(client, address)
    pods.kubectl("delete statefulset/db pod/client")
    await_no_ports()


@pytest.mark.ovs
def test_the_agent_filters_a_borrowed_port_by_its_own_group(pods, operator):
    mine = operator.port("mine", security_groups=[operator.group("one", 81)])
    operator.grant(ports="mine")
    server = start(pods, "server", script=TWO_PORTS, port="mine")
    assert open_ports(pods.start("client", "node2"), server) == {81}
    pods.kubectl("delete pod server")
    until(lambda: port(mine["id"])["device_owner"] == "", "the port to be handed back")
    fields = "security_groups", "device_id", "binding:host_id", "description"
    assert [port(mine["id"])[it] for it in fields] == [mine[it] for it in fields]
