"""Traffic for each option that a pod can choose by annotation. The other files here go into the details."""

from support.bindings import assert_traffic
from support.lab import until
from support.pod_options import (
    TWO_PORTS,
    StatefulSet,
    await_echo,
    create_pod,
    floating_address,
    open_ports,
    port_of,
)


def test_a_pod_has_traffic_with_the_subnet_security_group_address_floating_ip_and_name_it_chose(
    pods, operator, outside
):
    operator.subnet("office", "10.81.0.0/24")
    operator.group("first", 81)
    operator.grant(subnets="office", security_groups="first", external_networks="public-net", dns_names="shop")
    create_pod(pods, "desk", subnet="office", address="10.81.0.200")
    create_pod(pods, "colleague", "node2", subnet="office")
    create_pod(pods, "grouped", script=TWO_PORTS, security_groups="first")
    create_pod(pods, "public", floating_network="public-net", dns_name="shop", egress_bandwidth="100M")
    client = pods.start("client", "node2")

    desk, colleague = pods.running("desk"), pods.running("colleague")
    assert desk.addresses == ["10.81.0.200"] and colleague.addresses[0].startswith("10.81.0.")
    assert_traffic(desk, colleague)
    assert open_ports(client, pods.running("grouped")) == {81}
    public = pods.running("public")
    await_echo(outside, floating_address(pods, "public"))
    assert port_of(pods, "public")["qos_policy_id"]
    lookup = "busybox nslookup -type=a shop.lab.test 10.244.0.1"
    until(lambda: public.addresses[0] in client.attempt(lookup).stdout.split(), "the name to resolve", 30)


def test_a_borrowed_port_carries_traffic_and_a_lasting_address_follows_its_pod(pods, operator):
    borrowed = operator.port("ledger")
    operator.grant(ports="ledger", lasting=True)
    create_pod(pods, "borrower", port="ledger")
    db = StatefulSet(pods, lasting_address="true")
    borrower, before = pods.running("borrower"), pods.running("db-0")
    assert set(borrower.addresses) == {it["ip_address"] for it in borrowed["fixed_ips"]}
    assert_traffic(borrower, before)

    db.move("node2")
    after = pods.running("db-0")
    assert (after.machine, after.addresses) == ("node2", before.addresses)
    for address in after.addresses:
        await_echo(borrower, address)
