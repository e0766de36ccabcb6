"""A cloud with ML2/OVS, Amphora and Barbican. The lab's Amphora has no-op drivers, and so creates no VIP port."""

import base64
import contextlib
import subprocess

import pytest
from contracts.clients import REAL_AND_RUST, connect, part, unique
from contracts.load_balancers import LoadBalancer

pytestmark = pytest.mark.ingress

POOL = {"protocol": "HTTP", "lb_algorithm": "ROUND_ROBIN"}
RULE = {"type": "PATH", "compare_type": "STARTS_WITH", "value": "/shop/", "invert": False, "admin_state_up": True}


@pytest.fixture(scope="module", params=REAL_AND_RUST)
def cloud(request):
    if request.param == "real":
        request.getfixturevalue("layer7")
    yield from connect(request.param, "amphora")


@pytest.fixture(scope="module")
def barbican(cloud):
    return cloud.api("key-manager")


@pytest.fixture(scope="module")
def vip_port(project):
    return project.port(fixed_ips=[{"subnet_id": project.v4}], security_groups=[])


@pytest.fixture(scope="module")
def shared(octavia, project, vip_port):
    """It is on a port that was made for it, as that of an IngressClass is. Each test uses other listeners."""
    (fixed,) = vip_port["fixed_ips"]
    place = {"vip_port_id": vip_port["id"], "vip_subnet_id": project.v4, "vip_address": fixed["ip_address"]}
    with contextlib.closing(LoadBalancer(octavia, project_id=project.id, **place)) as made:
        made.settle()
        yield made


def store(barbican, undo, name, payload):
    encoding = {"payload_content_type": "application/octet-stream", "payload_content_encoding": "base64"}
    body = {"name": name, "secret_type": "opaque", "payload": payload, **encoding}
    reference = barbican.call("secrets", "POST", body)["secret_ref"]
    undo.callback(barbican.send, f"secrets/{reference.rpartition('/')[2]}", "DELETE")
    return reference


def pkcs12():
    """A new key with its certificate, in base64."""
    script = """
        both=$(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout - -subj /CN=shop.test)
        openssl pkcs12 -export -passout pass: -inkey <(echo "$both") -in <(echo "$both")
    """
    return base64.b64encode(subprocess.run(["bash", "-ec", script], check=True, capture_output=True).stdout).decode()


def test_ml2_ovs_binds_without_a_linux_bridge_and_keeps_a_bound_port_from_a_trunk(neutron, project):
    port = project.port(**{"binding:host_id": "node1"})
    expected = {"port_filter": True, "ovs_hybrid_plug": False, "bridge_name": "br-int"}
    assert (port["binding:vif_type"], part(port["binding:vif_details"], expected)) == ("ovs", expected)
    assert neutron.get("networks", project.network)["mtu"] == 1450
    assert project.refuses("trunks", port_id=port["id"]) == (409, "ParentPortInUse")


def test_a_load_balancer_keeps_the_port_that_it_was_given(octavia, shared, vip_port):
    assert sorted(provider["name"] for provider in octavia.rows("providers")) == ["amphora", "octavia"]
    expected = {"provider": "amphora", "vip_port_id": vip_port["id"]}
    expected["vip_address"] = vip_port["fixed_ips"][0]["ip_address"]
    assert part(octavia.get("loadbalancers", shared.id), expected) == expected


def test_null_restores_the_defaults_of_a_listener(octavia, shared):
    defaults = {"timeout_client_data": 50000, "timeout_member_data": 50000, "timeout_member_connect": 5000}
    defaults |= {"timeout_tcp_inspect": 0, "connection_limit": -1}
    settings = {**dict.fromkeys(defaults, 70000), "allowed_cidrs": ["10.1.0.0/16"]}
    made = shared.create("listeners", loadbalancer_id=shared.id, protocol="TCP", protocol_port=81, **settings)
    assert part(made, settings) == settings
    assert octavia.refuses_to_update("listeners", made["id"], allowed_cidrs=["fd00::/64"])[0] == 400
    assert (
        octavia.refuses_to_create("listeners", loadbalancer_id=shared.id, protocol="HTTP", protocol_port=81)[0] == 409
    )
    restored = shared.update("listeners", made["id"], **dict.fromkeys(settings))
    assert part(restored, settings) == {**defaults, "allowed_cidrs": None}


def test_a_batch_update_keeps_the_members_that_stay(octavia, shared):
    def members(*numbers, name=""):
        return [{"address": f"10.9.0.{n}", "protocol_port": 8080, "name": name} for n in numbers]

    refused = POOL | {"lb_algorithm": "SOURCE_IP_PORT"}
    assert octavia.refuses_to_create("pools", loadbalancer_id=shared.id, **refused)[0] == 501
    pool = shared.create("pools", loadbalancer_id=shared.id, **POOL, session_persistence={"type": "SOURCE_IP"})["id"]
    assert shared.update("pools", pool, session_persistence=None)["session_persistence"] is None
    before = shared.set_members(pool, members(101, 102))
    after = shared.set_members(pool, members(102, 103, name="new"))
    assert sorted(after) == ["10.9.0.102", "10.9.0.103"]
    expected = {"id": before["10.9.0.102"]["id"], "name": "new", "subnet_id": None, "operating_status": "NO_MONITOR"}
    assert part(after["10.9.0.102"], expected) == expected
    assert shared.set_members(pool, []) == {}


def test_l7_policies_keep_their_order_and_hold_their_pool(octavia, shared):
    listener = shared.create("listeners", loadbalancer_id=shared.id, protocol="HTTP", protocol_port=80)["id"]
    pool = shared.create("pools", loadbalancer_id=shared.id, **POOL)["id"]

    def order():
        policies = octavia.rows("l7policies", f"listener_id={listener}")
        return {policy["position"]: policy["name"] for policy in policies}

    to_pool = {"listener_id": listener, "action": "REDIRECT_TO_POOL", "redirect_pool_id": pool}
    redirect = {"listener_id": listener, "action": "REDIRECT_PREFIX", "redirect_prefix": "https://shop.test"}
    a = shared.create("l7policies", name="a", **to_pool, admin_state_up=False)["id"]
    b = shared.create("l7policies", name="b", **redirect, position=9)
    assert part(b, redirect) == redirect and b["redirect_pool_id"] is None
    c = shared.create("l7policies", name="c", **redirect, position=1)["id"]
    assert order() == {1: "c", 2: "a", 3: "b"}
    assert shared.update("l7policies", b["id"], position=1)["position"] == 1
    assert order() == {1: "b", 2: "c", 3: "a"}
    shared.delete("l7policies", c)
    assert order() == {1: "b", 2: "a"}
    assert shared.update("l7policies", b["id"], redirect_pool_id=pool)["redirect_prefix"] is None

    rules = f"l7policies/{a}/rules"
    rule = shared.create(rules, **RULE)["id"]
    assert [part(it, RULE) for it in octavia.rows(rules)] == [RULE]
    assert octavia.get("l7policies", a)["rules"] == [{"id": rule}]
    assert octavia.refuses_to_create(rules, **RULE | {"value": "/two words"})[0] == 400

    assert octavia.refusal(f"pools/{pool}", "DELETE")[0] == 409
    shared.delete("listeners", listener)
    assert octavia.refusal(f"l7policies/{a}") == (404, f"L7 Policy {a} not found.")
    shared.delete("pools", pool)


def test_a_listener_takes_only_certificates_that_barbican_has(barbican, octavia, shared, undo):
    first, second = (store(barbican, undo, unique(), pkcs12()) for _ in "ab")
    request = {"loadbalancer_id": shared.id, "protocol": "TERMINATED_HTTPS", "protocol_port": 443}
    request["insert_headers"] = {"X-Forwarded-For": "true"}
    assert octavia.refuses_to_create("listeners", **request)[0] == 400
    certificates = {"default_tls_container_ref": first, "sni_container_refs": [second]}
    made = shared.create("listeners", **request, **certificates)
    undo.callback(shared.delete, "listeners", made["id"])
    assert part(made, certificates) == certificates
    assert made["id"] in octavia.listed("listeners", "protocol=TERMINATED_HTTPS")
    certificates = {"default_tls_container_ref": second, "sni_container_refs": []}
    assert part(shared.update("listeners", made["id"], **certificates), certificates) == certificates
    barbican.delete("secrets", first.rpartition("/")[2])
    refusal = octavia.refuses_to_update("listeners", made["id"], sni_container_refs=[first])
    assert refusal == (400, f"Could not retrieve certificate: ['{first}']")


def test_secrets_are_found_by_a_pattern_in_pages(barbican, undo):
    stem = unique()
    payload = base64.b64encode(b"bytes").decode()
    references = [store(barbican, undo, f"{stem} chain={n}", payload) for n in range(3)]
    pages = [barbican.call(f"secrets?name={stem}+chain%3D%25&limit=2&offset={offset}") for offset in (0, 2)]
    assert ["next" in page for page in pages] == [True, False]
    assert sorted(secret["secret_ref"] for page in pages for secret in page["secrets"]) == sorted(references)
    assert barbican.rows("secrets", f"name={stem}") == []
    path = f"secrets/{references[0].rpartition('/')[2]}"
    barbican.call(path, "DELETE")
    assert barbican.send(path, "DELETE").status == 404
