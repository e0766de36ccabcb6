"""Ports, with their addresses, security, trunks and limits."""

import ipaddress
import uuid

import pytest
from contracts.clients import part

ABSENT = str(uuid.uuid4())
MAC = "fa:16:3f:00:00:09"
HOST = "binding:host_id"


@pytest.fixture(scope="module")
def port(project):
    """A test leaves it as it was."""
    fixed_ips = [{"subnet_id": project.v4, "ip_address": "10.9.0.9"}, {"ip_address": "fd00:9::9"}]
    return project.port(fixed_ips=fixed_ips, mac_address=MAC, security_groups=[])


def test_a_port_gets_what_it_names(project, port):
    assert port["mac_address"] == MAC
    assert port["fixed_ips"] == [
        {"subnet_id": project.v4, "ip_address": "10.9.0.9"},
        {"subnet_id": project.v6, "ip_address": "fd00:9::9"},
    ]


def test_a_port_that_names_nothing_gets_both_families_and_the_default_security_group(neutron, project):
    made = project.port()
    assert [ip["subnet_id"] for ip in made["fixed_ips"]] == [project.v4, project.v6]
    (group,) = neutron.rows("security-groups", f"project_id={project.id}&name=default")
    assert made["security_groups"] == [group["id"]]
    rules = sorted((rule["direction"], rule["remote_group_id"]) for rule in group["security_group_rules"])
    assert rules == [("egress", None)] * 2 + [("ingress", group["id"])] * 2
    expected = {HOST: "", "binding:vif_details": {}, "binding:vnic_type": "normal", "dns_name": "", "status": "DOWN"}
    assert part(made, expected) == expected and "trunk_details" not in made


def test_each_field_of_the_filter_on_fixed_ips_must_match_one_of_them(neutron, project, port):
    def found(*conditions):
        return neutron.listed("ports", "&".join([f"id={port['id']}", *(f"fixed_ips={it}" for it in conditions)]))

    assert found("ip_address=10.9.0.9", f"subnet_id={project.v4}") == [port["id"]]
    assert found(f"subnet_id={ABSENT}", f"subnet_id={project.v6}") == [port["id"]]
    assert found("ip_address=10.9.0.9", f"subnet_id={project.v6}") == [port["id"]]
    assert found("ip_address=10.9.0.8", f"subnet_id={project.v4}") == []


def test_an_empty_filter_matches_an_empty_field(neutron, port):
    assert neutron.listed("ports", f"id={port['id']}&device_owner=trunk:subport&device_owner=") == [port["id"]]
    assert neutron.listed("ports", f"id={port['id']}&mac_address=") == []


@pytest.mark.parametrize(
    ("address", "refusal"),
    [
        ("10.9.0.9", (409, "IpAddressAlreadyAllocated")),
        ("10.9.0.255", (400, "InvalidIpForSubnet")),
        ("10.10.0.1", (400, "InvalidIpForSubnet")),
    ],
)
@pytest.mark.usefixtures("port")
def test_an_address_must_be_free_and_in_its_subnet(project, address, refusal):
    fixed_ips = [{"subnet_id": project.v4, "ip_address": address}]
    assert project.refuses("ports", network_id=project.network, fixed_ips=fixed_ips) == refusal


REFUSED = {
    "MacAddressInUse": (409, {"mac_address": MAC}),
    "NetworkNotFound": (404, {"network_id": ABSENT}),
    "SubnetNotFound": (404, {"fixed_ips": [{"subnet_id": ABSENT}]}),
    "InvalidIpForNetwork": (400, {"fixed_ips": [{"ip_address": "10.10.0.1"}]}),
    "SecurityGroupNotFound": (404, {"security_groups": [ABSENT]}),
    "QosPolicyNotFound": (404, {"qos_policy_id": ABSENT}),
    "HTTPBadRequest": (400, {"description": "x" * 256}),
    "AllowedAddressPairExhausted": (400, {"allowed_address_pairs": [{"ip_address": f"10.1.0.{n}"} for n in range(11)]}),
    "DuplicateAddressPairInRequest": (400, {"allowed_address_pairs": [{"ip_address": "10.1.0.1"}] * 2}),
    "AddressPairAndPortSecurityRequired": (
        409,
        {"port_security_enabled": False, "allowed_address_pairs": [{"ip_address": "10.1.0.1"}]},
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.usefixtures("port")
def test_a_port_is_refused(project, kind):
    status, fields = REFUSED[kind]
    assert project.refuses("ports", **{"network_id": project.network, **fields}) == (status, kind)


def test_security_groups_need_port_security_and_may_not_repeat(cloud, neutron, project):
    group = cloud.ids["POD_SECURITY_GROUP"]
    key = project.port(security_groups=[group])["id"]
    assert neutron.refuses_to_update("ports", key, security_groups=[group, group]) == (400, "HTTPBadRequest")
    refusal = neutron.refuses_to_update("ports", key, port_security_enabled=False)
    assert refusal == (409, "PortSecurityPortHasSecurityGroup")
    neutron.update("ports", key, port_security_enabled=False, security_groups=[])
    refusal = neutron.refuses_to_update("ports", key, security_groups=[group])
    assert refusal == (400, "PortSecurityAndIPRequiredForSecurityGroups")


def test_a_write_at_an_old_revision_is_refused_and_a_binding_can_be_mended(neutron, project):
    made = project.port(**{HOST: "no-such-host"})
    path = f"ports/{made['id']}"

    def revision():
        return neutron.get("ports", made["id"])["revision_number"]

    first = revision()
    answer = neutron.send(path, "PUT", {"port": {HOST: "node1"}}, revision=first)
    assert (answer.body["port"]["binding:vif_type"], answer.body["port"]["status"]) == ("ovs", "DOWN")
    second = revision()
    assert second > first
    refusal = neutron.refusal(path, "PUT", {"port": {"name": "late"}}, revision=first)
    assert refusal == (412, "RevisionNumberConstraintFailed")
    neutron.call(f"{path}/tags", "PUT", {"tags": ["one"]})
    assert revision() > second
    assert neutron.update("ports", made["id"], **{HOST: ""})["binding:vif_type"] == "unbound"


def test_a_dns_name_is_checked_and_kept_in_lower_case(neutron, project):
    made = project.port(dns_name="Shop-1")
    assert made["dns_name"] == "shop-1"
    assert neutron.refuses_to_update("ports", made["id"], dns_name="-shop") == (400, "HTTPBadRequest")
    assert neutron.update("ports", made["id"], dns_name="")["dns_name"] == ""


def test_an_automatic_address_follows_from_the_mac_address(project):
    network = project.create("networks")["id"]
    fields = {"cidr": "fd00:8::/64", "ip_version": 6, "ipv6_address_mode": "slaac", "ipv6_ra_mode": "slaac"}
    subnet = project.create("subnets", network_id=network, **fields)["id"]
    (fixed,) = project.port(network_id=network, mac_address=MAC, fixed_ips=[{"subnet_id": subnet}])["fixed_ips"]
    assert ipaddress.ip_address(fixed["ip_address"]) == ipaddress.ip_address("fd00:8::f816:3fff:fe00:9")
    named = [{"subnet_id": subnet, "ip_address": "fd00:8::5"}]
    assert project.refuses("ports", network_id=network, fixed_ips=named) == (400, "AllocationOnAutoAddressSubnet")


def test_a_trunk_holds_its_parent_and_its_subports(neutron, project):
    small = project.create("networks", mtu=1400)["id"]
    request = {"project_id": project.id, "network_id": small, "device_owner": "compute:kuryr", "security_groups": []}
    requests = [request, request, request, request | {"device_id": "vm"}, request | {"network_id": project.network}]
    made = neutron.call("ports", "POST", {"ports": requests})["ports"]
    parent, first, second, attached, large = (port["id"] for port in made)
    trunk = project.create("trunks", port_id=parent)["id"]
    add, remove = (f"trunks/{trunk}/{action}_subports" for action in ("add", "remove"))

    def on_vlan(port, vlan):
        return {"sub_ports": [{"port_id": port, "segmentation_type": "vlan", "segmentation_id": vlan}]}

    assert neutron.call(add, "PUT", on_vlan(first, 7))["sub_ports"] == on_vlan(first, 7)["sub_ports"]
    (shown,) = neutron.rows("ports", f"id={parent}&fields=id&fields=trunk_details")
    assert shown["trunk_details"] == {"trunk_id": trunk, **on_vlan(first, 7)}
    expected = {"device_owner": "trunk:subport", "status": "DOWN", HOST: "", "binding:vif_type": "ovs"}
    assert part(neutron.get("ports", first), expected) == expected

    assert neutron.refusal(add, "PUT", on_vlan(second, 7)) == (409, "DuplicateSubPort")
    assert neutron.refusal(add, "PUT", on_vlan(first, 8)) == (409, "TrunkPortInUse")
    assert neutron.refusal(add, "PUT", on_vlan(attached, 8)) == (409, "PortInUse")
    assert neutron.refusal(add, "PUT", on_vlan(large, 8)) == (409, "SubPortMtuGreaterThanTrunkPortMtu")
    assert neutron.refusal(remove, "PUT", {"sub_ports": [{"port_id": second}]}) == (404, "SubPortNotFound")
    assert neutron.refusal(f"ports/{first}", "DELETE") == (409, "PortInUseAsSubPort")
    assert neutron.refusal(f"ports/{parent}", "DELETE") == (409, "PortInUseAsTrunkParent")

    assert neutron.call(remove, "PUT", {"sub_ports": [{"port_id": first}]})["sub_ports"] == []
    expected |= {"device_owner": "", "binding:vif_type": "unbound"}
    assert part(neutron.get("ports", first), expected) == expected


def test_a_qos_policy_has_one_limit_for_each_direction_and_stays_while_a_port_has_it(neutron, project, port):
    policy = project.create("qos/policies", name="limit", description=project.id)["id"]
    rules = f"qos/policies/{policy}/bandwidth_limit_rules"
    limit = {"direction": "ingress", "max_kbps": 8000}
    rule = neutron.create(rules, **limit)["id"]
    assert neutron.refuses_to_create(rules, **limit) == (409, "QoSRulesConflict")
    neutron.call(f"policies/{policy}/tags", "PUT", {"tags": ["k8s"]})
    (found,) = neutron.rows("qos/policies", f"description={project.id}")
    assert ([part(it, limit) for it in found["rules"]], found["tags"]) == ([limit], ["k8s"])
    neutron.delete(rules, rule)
    assert neutron.update("ports", port["id"], qos_policy_id=policy)["qos_policy_id"] == policy
    assert neutron.refusal(f"qos/policies/{policy}", "DELETE") == (409, "QosPolicyInUse")
    neutron.update("ports", port["id"], qos_policy_id=None)
    neutron.delete("qos/policies", policy)
    assert neutron.refusal(f"qos/policies/{policy}", "DELETE") == (404, "QosPolicyNotFound")
