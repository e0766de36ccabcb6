"""How pod options work with pools of warm ports."""

import pytest
from support import pools
from support.lab import ids, pod_ports, until
from support.pod_options import OFTEN, StatefulSet, assert_no_orphans, create_pod, port, port_of, qos_policies, start
from support.services import floating_ips

pytestmark = pytest.mark.choices


def pooled():
    return {port_id for pool in pools.pools() for port_id in pool["spec"]["ports"]}


def test_a_subnet_or_groups_get_a_pool_of_their_own(pods, operator):
    office, closed = operator.subnet("office", "10.81.0.0/24"), operator.group("closed")
    operator.grant(subnets="office", security_groups="closed")
    options = {"subnet": {"subnet": "office"}, "groups": {"security_groups": "closed"}}
    for name, option in options.items():
        start(pods, f"first-{name}", **option)
    until(lambda: [pools.is_settled(pool) for pool in pools.pools()] == [True] * 4, "two more pools")
    warm = pooled()
    second = {name: start(pods, name, **option) for name, option in options.items()}
    ordinary = pods.start("ordinary")
    ports = [port_of(pods, name) for name in ("subnet", "groups", "ordinary")]
    assert {it["id"] for it in ports} <= warm
    assert [(it["network_id"], it["security_groups"]) for it in ports] == [
        (office["network_id"], [ids()["POD_SECURITY_GROUP"]]),
        (ids()["POD_NETWORK"], [closed]),
        (ids()["POD_NETWORK"], [ids()["POD_SECURITY_GROUP"]]),
    ]
    assert second["subnet"].echoes(pods.running("first-subnet").addresses[0])
    assert second["groups"].echoes(ordinary.addresses[0]) and not ordinary.echoes(second["groups"].addresses[0], 2)
    assert_no_orphans()


def test_other_options_get_ports_that_no_pool_ever_has(pods, operator):
    operator.port("ledger")
    operator.grant(OFTEN, lasting=True, ports="ledger", external_networks="public-net", dns_names="*")
    create_pod(pods, "borrower", port="ledger")
    create_pod(pods, "public", floating_network="public-net")
    create_pod(pods, "limited", egress_bandwidth="10M")
    create_pod(pods, "named", dns_name="shop")
    StatefulSet(pods, lasting_address="true")
    client, used = pods.start("client", "node2"), set()
    for name in "borrower", "public", "limited", "named", "db-0":
        assert client.echoes(pods.running(name).addresses[0]), name
        used.add(pods.interface(name)["port_id"])
    assert not used & pooled()
    assert_no_orphans()
    pods.kubectl("delete statefulsets,pods --all")
    until(lambda: not used & {it["id"] for it in pod_ports()}, "their ports to go")
    until(lambda: not (floating_ips() or qos_policies()), "the floating IP and the QoS policy to go")
    assert not used & pooled()


def test_an_idle_port_gives_up_an_address_that_a_pod_wants(pods, operator):
    operator.grant(subnets="pod")
    idle = port(next(iter(pools.listed("node2"))))
    (address,) = (it["ip_address"] for it in idle["fixed_ips"] if it["subnet_id"] == ids()["POD_SUBNET"])
    assert start(pods, "web", address=address).addresses[0] == address
    assert idle["id"] not in pooled() | {it["id"] for it in pod_ports()}
    assert pods.start("client", "node2").echoes(address)
