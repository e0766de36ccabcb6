"""Networks, subnets, routers, floating IPs, security groups and quotas."""

import uuid

import pytest
from contracts.clients import part

ABSENT = str(uuid.uuid4())


def test_the_topology_has_the_same_names_and_ranges(cloud, neutron):
    def layout(name):
        (subnet,) = neutron.rows("subnets", f"name={name}&project_id={cloud.ids['PROJECT']}")
        (pool,) = subnet["allocation_pools"]
        return subnet["cidr"], subnet["gateway_ip"], pool["start"], pool["end"]

    assert layout("pod") == ("10.244.0.0/16", "10.244.0.1", "10.244.0.2", "10.244.255.254")
    assert layout("pod-v6") == ("fd00:244::/64", "fd00:244::", "fd00:244::1", "fd00:244::ffff:ffff:ffff:ffff")
    assert layout("service") == ("10.96.0.0/16", "10.96.255.254", "10.96.128.1", "10.96.255.253")
    assert layout("service-v6") == ("fd00:96::/64", "fd00:96::2:1", "fd00:96::1:0", "fd00:96::1:ffff")
    assert layout("public") == ("203.0.113.0/24", "203.0.113.1", "203.0.113.2", "203.0.113.254")
    pools = neutron.rows("subnetpools", "name=namespaces&name=namespaces-v6")
    assert sorted(pool["prefixes"] for pool in pools) == [["10.128.0.0/14"], ["fd00:128::/48"]]
    assert neutron.get("networks", cloud.ids["POD_NETWORK"])["mtu"] == 1442
    gateway = neutron.get("routers", cloud.ids["ROUTER"])["external_gateway_info"]
    assert gateway["network_id"] == cloud.ids["PUBLIC_NETWORK"]
    for subnet in "POD_SUBNET", "POD_SUBNET_V6", "SERVICE_SUBNET", "SERVICE_SUBNET_V6":
        query = f"device_owner=network:router_interface&fixed_ips=subnet_id={cloud.ids[subnet]}"
        assert [port["device_id"] for port in neutron.rows("ports", query)] == [cloud.ids["ROUTER"]]


def test_the_extensions_that_the_controller_asks_for_are_there(neutron):
    aliases = {extension["alias"] for extension in neutron.rows("extensions")}
    assert {"qos", "dns-integration", "stateful-security-group", "trunk", "address-scope"} <= aliases


@pytest.mark.parametrize(
    ("collection", "kind"),
    [
        ("networks", "NetworkNotFound"),
        ("subnets", "SubnetNotFound"),
        ("floatingips", "FloatingIPNotFound"),
        ("security-groups", "SecurityGroupNotFound"),
        ("security-group-rules", "SecurityGroupRuleNotFound"),
        ("address-scopes", "AddressScopeNotFound"),
    ],
)
def test_what_is_gone_has_a_type_of_error_of_its_own(neutron, collection, kind):
    assert neutron.refusal(f"{collection}/{ABSENT}", "DELETE") == (404, kind)


def test_a_subnet_pool_runs_out_and_can_be_widened(neutron, project):
    pool = project.create("subnetpools", name="tiny", prefixes=["10.200.0.0/28"], default_prefixlen=28)["id"]
    network = project.create("networks")["id"]
    request = {"network_id": network, "subnetpool_id": pool, "ip_version": 4, "enable_dhcp": False}
    expected = {"cidr": "10.200.0.0/28", "gateway_ip": "10.200.0.1"}
    assert part(project.create("subnets", **request), expected) == expected
    assert project.refuses("subnets", **request) == (500, "SubnetAllocationError")
    neutron.update("subnetpools", pool, prefixes=["10.200.0.0/27"])
    assert project.create("subnets", **request)["cidr"] == "10.200.0.16/28"
    neutron.delete("networks", network)
    assert neutron.listed("subnets", f"network_id={network}") == []


def test_an_ipv6_subnet_runs_out_too_and_its_addresses_are_counted(neutron, project):
    network = project.create("networks")["id"]
    pools = [{"start": "fd00:7::5", "end": "fd00:7::5"}]
    subnet = project.subnet(network, "fd00:7::/64", allocation_pools=pools)["id"]
    request = {"network_id": network, "fixed_ips": [{"subnet_id": subnet}]}
    assert project.create("ports", **request)["fixed_ips"][0]["ip_address"] == "fd00:7::5"
    assert project.refuses("ports", **request) == (409, "IpAddressGenerationFailure")
    assert neutron.refusal(f"networks/{network}", "DELETE") == (409, "NetworkInUse")
    assert neutron.refusal(f"subnets/{subnet}", "DELETE") == (409, "SubnetInUse")
    networks = neutron.rows("network-ip-availabilities", f"project_id={project.id}")
    counted = {it["subnet_id"]: it for network in networks for it in network["subnet_ip_availability"]}
    assert (counted[subnet]["total_ips"], counted[subnet]["used_ips"]) == (1, 1)
    assert counted[project.v6]["total_ips"] == 2**64 - 1


def test_a_floating_ip_needs_a_router_and_a_router_needs_its_interface(cloud, neutron, project):
    public = cloud.ids["PUBLIC_NETWORK"]
    first, second = (project.port() for _ in "ab")
    request = {"floating_network_id": public, "port_id": first["id"]}
    assert project.refuses("floatingips", **request) == (404, "ExternalGatewayForFloatingIPNotFound")
    assert project.refuses("floatingips", floating_network_id=project.network) == (400, "BadRequest")

    router = project.create("routers", external_gateway_info={"network_id": public})["id"]
    add, remove = (f"routers/{router}/{action}_router_interface" for action in ("add", "remove"))
    interface = neutron.call(add, "PUT", {"subnet_id": project.v4})["port_id"]
    expected = {"device_id": router, "fixed_ips": [{"subnet_id": project.v4, "ip_address": "10.9.0.1"}]}
    expected |= {"device_owner": "network:router_interface", "project_id": project.id, "security_groups": []}
    assert part(neutron.get("ports", interface), expected) == expected
    assert neutron.refusal(add, "PUT", {"subnet_id": project.v4}) == (400, "BadRequest")
    assert neutron.refusal(f"ports/{interface}", "DELETE") == (409, "ServicePortInUse")

    ip = project.create("floatingips", **request)
    path = f"floatingips/{ip['id']}"
    assert ip["fixed_ip_address"] == first["fixed_ips"][0]["ip_address"]
    assert neutron.listed("floatingips", f"floating_ip_address={ip['floating_ip_address']}") == [ip["id"]]
    assert project.refuses("floatingips", **request) == (409, "FloatingIPPortAlreadyAssociated")
    assert neutron.refusal(remove, "PUT", {"port_id": interface}) == (409, "RouterInterfaceInUseByFloatingIP")
    # Neutron moves a floating IP that is in use without a word, unless the call names a revision.
    assert neutron.update("floatingips", ip["id"], port_id=second["id"])["port_id"] == second["id"]
    back = {"floatingip": {"port_id": first["id"], "fixed_ip_address": None}}
    assert neutron.refusal(path, "PUT", back, revision=ip["revision_number"])[0] == 412
    neutron.delete("ports", second["id"])
    assert neutron.get("floatingips", ip["id"])["port_id"] is None

    neutron.call(remove, "PUT", {"port_id": interface})
    assert neutron.refusal(remove, "PUT", {"port_id": interface}) == (404, "RouterInterfaceNotFound")


def test_an_external_network_runs_out_of_floating_ips(project):
    network = project.create("networks", **{"router:external": True})["id"]
    project.subnet(network, "198.51.100.0/30")
    ip = project.create("floatingips", floating_network_id=network)
    assert (ip["floating_ip_address"], ip["port_id"]) == ("198.51.100.2", None)
    assert project.refuses("floatingips", floating_network_id=network) == (409, "IpAddressGenerationFailure")


@pytest.fixture(scope="module")
def group(project):
    return project.create("security-groups", stateful=True)["id"]


REFUSED_RULES = {
    "SecurityGroupRuleExists": (409, {"direction": "egress", "remote_ip_prefix": "0.0.0.0/0"}),
    "SecurityGroupRuleParameterConflict": (400, {"remote_ip_prefix": "fd00::/64"}),
    "SecurityGroupProtocolRequiredWithPorts": (400, {"port_range_min": 80, "port_range_max": 80}),
    "SecurityGroupInvalidPortRange": (400, {"protocol": "tcp", "port_range_min": 81, "port_range_max": 80}),
    "SecurityGroupNotFound": (404, {"remote_group_id": ABSENT}),
}


@pytest.mark.parametrize("kind", REFUSED_RULES)
def test_a_rule_is_refused(project, group, kind):
    status, fields = REFUSED_RULES[kind]
    rule = {"security_group_id": group, "direction": "ingress", **fields}
    assert project.refuses("security-group-rules", **rule) == (status, kind)


def test_rules_come_back_as_the_controller_compares_them(neutron, project, group):
    common = {"security_group_id": group, "project_id": project.id, "direction": "ingress", "ethertype": "IPv4"}
    asked = [
        common | {"protocol": "sctp", "port_range_min": 9, "port_range_max": 9, "remote_ip_prefix": "10.1.0.1/32"},
        common | {"protocol": "udp", "port_range_min": None, "remote_ip_prefix": "0.0.0.0/0"},
        common | {"protocol": "ipv6-icmp", "ethertype": "IPv6", "remote_ip_prefix": "fd00::/64"},
    ]
    twice = {"security_group_rules": asked[:1] * 2}
    assert neutron.refusal("security-group-rules", "POST", twice) == (409, "DuplicateSecurityGroupRuleInPost")
    whole_range = common | {"protocol": "tcp", "port_range_min": 1, "port_range_max": 65535}
    made = neutron.call("security-group-rules", "POST", {"security_group_rules": [*asked, whole_range]})
    *rules, last = made["security_group_rules"]
    assert [part(rule, request) for rule, request in zip(rules, asked, strict=True)] == asked
    assert (last["port_range_min"], last["port_range_max"]) == (None, None)


def test_each_quota_names_its_resource_and_goes_below_the_usage_only_by_force(cloud, neutron, project, group, undo):
    requests = {
        "networks": {},
        "subnets": {"network_id": project.network, "cidr": "10.9.1.0/24", "ip_version": 4},
        "floatingips": {"floating_network_id": cloud.ids["PUBLIC_NETWORK"]},
        "security-groups": {},
        "security-group-rules": {"security_group_id": group, "direction": "ingress"},
    }
    resources = {collection: collection.replace("-", "_")[:-1] for collection in requests}
    defaults = {"network": 100, "subnet": 100, "port": 500, "security_group": 10, "security_group_rule": 100}
    assert part(neutron.get("quotas", project.id), defaults) == defaults
    assert neutron.refuses_to_update("quotas", project.id, network=0)[0] == 400
    neutron.update("quotas", project.id, force=True, **dict.fromkeys(resources.values(), 0))
    undo.callback(neutron.delete, "quotas", project.id)
    details = neutron.call(f"quotas/{project.id}/details")["quota"]
    for collection, resource in resources.items():
        answer = neutron.send(collection, "POST", {resource: {"project_id": project.id, **requests[collection]}})
        error = {"type": "OverQuota", "message": f"Quota exceeded for resources: ['{resource}'].", "detail": ""}
        assert (answer.status, answer.body) == (409, {"NeutronError": error})
        assert details[resource]["used"] == len(neutron.listed(collection, f"project_id={project.id}"))


def test_an_address_scope_is_renamed_and_found_by_project(neutron, project, undo):
    scope = project.create("address-scopes", name="first", ip_version=4)["id"]
    undo.callback(neutron.delete, "address-scopes", scope)
    neutron.update("address-scopes", scope, name="second")
    found = neutron.rows("address-scopes", f"project_id={project.id}&fields=id&fields=name")
    assert found == [{"id": scope, "name": "second"}]
