"""What all three clouds must agree on: the lab's Neutron, and both stand-ins."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import pytest
from contracts.clients import ALL_CLOUDS, Cloud, connect, password_of

HOST = "node1"
OWNER = "compute:kuryr"


class Site:
    """A project of its own, whose subnet has five addresses. Three are taken, by `ports`."""

    def __init__(self, cloud: Cloud, undo: contextlib.ExitStack) -> None:
        neutron = cloud.api("network")
        self.cloud = cloud
        self.project = uuid.uuid4().hex
        self.own = f"project_id={self.project}"
        # Neutron gives a project a default security group as soon as it has a network.
        for collection in "security-groups", "networks", "subnets", "ports":
            undo.callback(neutron.delete_all, collection, self.own)
        self.network = neutron.call("networks", "POST", {"network": {"project_id": self.project}})["network"]["id"]
        subnet = {"network_id": self.network, "cidr": "10.9.0.0/29", "ip_version": 4, "enable_dhcp": False}
        self.subnet = neutron.call("subnets", "POST", {"subnet": {"project_id": self.project, **subnet}})["subnet"]
        self.requests = [
            self.request(f"{self.project}-{n}", **{"binding:host_id": host})
            for n, host in enumerate([HOST, "no-such-host", ""])
        ]
        self.ports = neutron.call("ports", "POST", {"ports": self.requests})["ports"]
        self.ids = sorted(port["id"] for port in self.ports)
        self.ours = f"network_id={self.network}&device_owner={OWNER}"

    def request(self, name: str = "", **fields: Any) -> dict[str, Any]:
        return {
            "project_id": self.project,
            "network_id": self.network,
            "fixed_ips": [{"subnet_id": self.subnet["id"]}],
            "security_groups": [self.cloud.ids["POD_SECURITY_GROUP"]],
            "name": name,
            "description": f"description-{name}",
            "device_id": f"device-{name}",
            "device_owner": OWNER,
            **fields,
        }


@pytest.fixture(scope="module", params=ALL_CLOUDS)
def cloud(request: pytest.FixtureRequest) -> Iterator[Cloud]:
    yield from connect(request.param)


@pytest.fixture(scope="module")
def site(cloud: Cloud) -> Iterator[Site]:
    """Shared, because the real Neutron takes seconds to make it. A test leaves it as it was."""
    with contextlib.ExitStack() as undo:
        yield Site(cloud, undo)


def test_a_wrong_password_or_token_is_refused(cloud, neutron):
    assert cloud.log_in(password_of("kuryr", "wrong")).status == 401
    assert dataclasses.replace(neutron, token="wrong").send("networks").status == 401


def test_the_topology_is_found_by_id_or_name(cloud, neutron, site):
    (network,) = neutron.call("networks?name=public-net&fields=id&fields=router:external&fields=mtu")["networks"]
    assert network.pop("mtu") >= 1280
    assert network == {"id": cloud.ids["PUBLIC_NETWORK"], "router:external": True}
    assert neutron.listed("routers", "name=kuryr&name=absent") == [cloud.ids["ROUTER"]]
    assert neutron.listed("security-groups", "name=kuryr-sg") == [cloud.ids["POD_SECURITY_GROUP"]]
    expected = {
        "network_id": site.network,
        "project_id": site.project,
        "cidr": "10.9.0.0/29",
        "gateway_ip": "10.9.0.1",
        "allocation_pools": [{"start": "10.9.0.2", "end": "10.9.0.6"}],
        "dns_nameservers": [],
        "host_routes": [],
    }
    fields = "".join(f"&fields={name}" for name in expected)
    assert neutron.call(f"subnets?id={site.subnet['id']}{fields}")["subnets"] == [expected]


def test_agents_are_found_by_host(neutron):
    # OVN's agents come with all their fields, whichever are asked for.
    agents = neutron.call(f"agents?host={HOST}&fields=host&fields=alive")["agents"]
    assert [(agent["host"], agent["alive"]) for agent in agents] == [(HOST, True)]
    assert neutron.listed("agents", "host=no-such-host") == []


def test_a_bulk_create_answers_in_order_with_what_was_asked(site):
    unasked = {"status": "DOWN", "admin_state_up": True, "port_security_enabled": True}
    unasked |= {"allowed_address_pairs": [], "tags": []}
    for request, port in zip(site.requests, site.ports, strict=True):
        (fixed,) = port["fixed_ips"]
        assert fixed["subnet_id"] == site.subnet["id"]
        assert fixed["ip_address"] in [f"10.9.0.{n}" for n in range(2, 7)]
        expected = request | unasked | {"fixed_ips": [fixed]}
        assert {name: port[name] for name in expected} == expected
        # Absent where the cloud has no QoS.
        assert port.get("qos_policy_id") is None
    assert len({port["mac_address"] for port in site.ports}) == 3
    assert len({port["fixed_ips"][0]["ip_address"] for port in site.ports}) == 3


def test_only_a_host_with_an_agent_binds(site):
    assert [port["binding:vif_type"] for port in site.ports] == ["ovs", "binding_failed", "unbound"]
    details = site.ports[0]["binding:vif_details"]
    assert (details["port_filter"], details["bridge_name"]) == (True, "br-int")


@pytest.mark.parametrize("field", ["id", "device_id", "description"])
def test_a_repeated_filter_matches_any_value_and_different_ones_all(neutron, site, field):
    first, second, _ = site.ports
    query = f"{field}={first[field]}&{field}={second[field]}&{field}={uuid.uuid4()}"
    assert neutron.listed("ports", query) == sorted([first["id"], second["id"]])
    assert neutron.listed("ports", f"{query}&device_owner=compute:nova") == []


def test_pages_follow_the_ids_and_a_full_one_has_a_link(neutron, site):
    def pages(limit: int) -> Iterator[list[dict[str, str]]]:
        queries = [f"{site.ours}&fields=id&limit={limit}"]
        while queries:
            page = neutron.call(f"ports?{queries.pop()}")
            queries = [urlsplit(link["href"]).query for link in page.get("ports_links", []) if link["rel"] == "next"]
            yield page["ports"]

    rows = [{"id": key} for key in site.ids]
    assert list(pages(2)) == [rows[:2], rows[2:]]
    assert list(pages(3)) == [rows, []]


def test_a_port_is_created_changed_tagged_and_deleted(neutron, site):
    port = neutron.call("ports", "POST", {"port": site.request("single", tags=["dropped"])})["port"]
    path = f"ports/{port['id']}"
    try:
        assert neutron.call(path)["port"]["tags"] == []
        changes = {"name": "new", "device_id": port["id"], "binding:host_id": HOST, "security_groups": []}
        pairs = {"allowed_address_pairs": [{"ip_address": "10.9.1.1"}]}
        changed = neutron.call(path, "PUT", {"port": changes | pairs})["port"]
        assert {name: changed[name] for name in changes} == changes
        assert changed["binding:vif_type"] == "ovs"
        assert changed["allowed_address_pairs"] == [{"ip_address": "10.9.1.1", "mac_address": port["mac_address"]}]
        assert neutron.call(f"{path}/tags", "PUT", {"tags": ["kept"]}) == {"tags": ["kept"]}
        assert neutron.call(f"ports?device_id={port['id']}&fields=tags")["ports"] == [{"tags": ["kept"]}]
    finally:
        neutron.call(path, "DELETE")
    assert neutron.refusal(path, "DELETE") == (404, "PortNotFound")
    assert neutron.refusal(path, "PUT", {"port": {"name": "gone"}}) == (404, "PortNotFound")
    assert neutron.refusal(f"ports?limit=1&marker={port['id']}") == (404, "PortNotFound")


def test_a_bulk_create_beyond_the_quota_makes_nothing(neutron, site, undo):
    neutron.call(f"quotas/{site.project}", "PUT", {"quota": {"port": 4}})
    undo.callback(neutron.call, f"quotas/{site.project}", "DELETE")
    used = len(neutron.listed("ports", site.own))
    assert neutron.call(f"quotas/{site.project}/details")["quota"]["port"] == {"limit": 4, "used": used, "reserved": 0}
    assert neutron.refusal("ports", "POST", {"ports": [site.request()] * 2}) == (409, "OverQuota")
    assert neutron.listed("ports", site.ours) == site.ids


def test_a_bulk_create_beyond_the_subnet_makes_nothing(neutron, site):
    assert neutron.refusal("ports", "POST", {"ports": [site.request()] * 3}) == (409, "IpAddressGenerationFailure")
    assert neutron.listed("ports", site.ours) == site.ids
    found = neutron.call(f"network-ip-availabilities/{site.network}")["network_ip_availability"]
    (subnet,) = found["subnet_ip_availability"]
    assert (found["network_id"], found["total_ips"], found["used_ips"]) == (site.network, 5, 3)
    assert (subnet["subnet_id"], subnet["total_ips"], subnet["used_ips"]) == (site.subnet["id"], 5, 3)


def test_floating_ips_are_found_by_port(cloud, neutron, site, undo):
    project, subnet = {"project_id": cloud.ids["PROJECT"]}, {"subnet_id": cloud.ids["POD_SUBNET"]}
    request = {**project, "network_id": cloud.ids["POD_NETWORK"], "fixed_ips": [subnet]}
    port = neutron.call("ports", "POST", {"port": request})["port"]["id"]
    undo.callback(neutron.call, f"ports/{port}", "DELETE")
    request = {**project, "floating_network_id": cloud.ids["PUBLIC_NETWORK"], "port_id": port}
    floating = neutron.call("floatingips", "POST", {"floatingip": request})["floatingip"]["id"]
    undo.callback(neutron.call, f"floatingips/{floating}", "DELETE")
    found = neutron.call(f"floatingips?port_id={port}&port_id={site.ids[0]}&fields=id&fields=port_id")
    assert found["floatingips"] == [{"id": floating, "port_id": port}]
    assert neutron.listed("floatingips", f"port_id={site.ids[0]}") == []


def test_a_group_has_template_rules_takes_rules_in_bulk_and_goes_with_those_that_name_it(neutron, site):
    project = {"project_id": site.project}
    own, peers = (neutron.call("security-groups", "POST", {"security_group": project})["security_group"] for _ in "ab")
    path, template = f"security-groups/{own['id']}", own["security_group_rules"]
    assert sorted((it["direction"], it["ethertype"], it["protocol"]) for it in template) == [
        ("egress", family, None) for family in ("IPv4", "IPv6")
    ]
    for rule in template:
        neutron.call(f"security-group-rules/{rule['id']}", "DELETE")
    neutron.call(path, "PUT", {"security_group": {"name": "new", "description": "marked"}})

    def rules() -> list[str]:
        (found,) = neutron.call(f"security-groups?description=marked&{site.own}")["security_groups"]
        return sorted(rule["id"] for rule in found["security_group_rules"])

    ingress = {**project, "security_group_id": own["id"], "direction": "ingress", "ethertype": "IPv4"}
    web = {"protocol": "tcp", "port_range_min": 80, "port_range_max": 81, "remote_ip_prefix": "10.1.0.0/16"}
    asked = [ingress | web, ingress | {"remote_group_id": peers["id"]}]
    made = neutron.call("security-group-rules", "POST", {"security_group_rules": asked})["security_group_rules"]
    assert all(rule | request == rule for rule, request in zip(made, asked, strict=True))
    again = {"security_group_rules": [ingress | {"protocol": "udp"}, asked[0]]}
    assert neutron.refusal("security-group-rules", "POST", again) == (409, "SecurityGroupRuleExists")
    assert neutron.refusal("security-group-rules", "POST", {"security_group_rule": asked[0]})[0] == 409
    udp = ingress | {"protocol": "udp"}
    single = neutron.call("security-group-rules", "POST", {"security_group_rule": udp})["security_group_rule"]
    assert single | udp == single
    neutron.call(f"security-group-rules/{single['id']}", "DELETE")
    assert rules() == sorted(rule["id"] for rule in made)
    assert rules() == neutron.listed("security-group-rules", f"security_group_id={own['id']}")

    port = neutron.call("ports", "POST", {"port": site.request(security_groups=[peers["id"]])})["port"]["id"]
    assert neutron.refusal(f"security-groups/{peers['id']}", "DELETE") == (409, "SecurityGroupInUse")
    assert [neutron.listed("ports", f"security_groups={it['id']}&limit=1") for it in (peers, own)] == [[port], []]
    neutron.call(f"ports/{port}", "PUT", {"port": {"security_groups": []}})
    neutron.call(f"security-groups/{peers['id']}", "DELETE")
    rejoin = {"port": {"security_groups": [peers["id"]]}}
    assert neutron.refusal(f"ports/{port}", "PUT", rejoin) == (404, "SecurityGroupNotFound")
    neutron.call(f"ports/{port}", "DELETE")
    assert rules() == [made[0]["id"]]
