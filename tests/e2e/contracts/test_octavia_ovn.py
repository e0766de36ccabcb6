"""Octavia with the OVN provider, beyond what the stand-in of `make scale` imitates."""

import contextlib
import uuid

import pytest
from contracts.clients import part
from contracts.load_balancers import LoadBalancer
from support.lab import until

pytestmark = pytest.mark.services

ABSENT = str(uuid.uuid4())
POOL = {"protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"}
AFFINITY = {"type": "SOURCE_IP", "persistence_timeout": 60}
UNSUPPORTED = "Provider 'ovn' does not support a requested"


def vip(project, address):
    return {"project_id": project.id, "vip_subnet_id": project.v4, "vip_address": address}


def member(project, address):
    return {"address": address, "protocol_port": 8080, "subnet_id": project.v4}


@pytest.fixture(scope="module")
def shared(octavia, project):
    """It has a listener on port 80, whose pool has one member. A test leaves it as it was."""
    pool = {"name": "web", **POOL, "session_persistence": AFFINITY, "members": [member(project, "10.9.0.101")]}
    listeners = [{"protocol": "TCP", "protocol_port": 80, "default_pool": pool}]
    with contextlib.closing(LoadBalancer(octavia, **vip(project, "10.9.0.10"), listeners=listeners)) as made:
        made.settle()
        yield made


@pytest.fixture(scope="module")
def pool(shared):
    (pool,) = shared.children("pools")
    return pool["id"]


def test_each_vip_has_a_port_that_goes_with_the_load_balancer(neutron, octavia, project):
    further = {"subnet_id": project.v6, "ip_address": "fd00:9::11"}
    pools = [{"name": "alone", **POOL}]
    made = LoadBalancer(octavia, **vip(project, "10.9.0.11"), additional_vips=[further], pools=pools)
    names = f"name=ovn-lb-vip-{made.id}&name=ovn-lb-vip-additional-1-{made.id}"
    with contextlib.closing(made):
        found = made.settle()
        assert [part(it, further) for it in found["additional_vips"]] == [further]
        assert (found["provider"], found["listeners"], len(found["pools"])) == ("ovn", [], 1)
        ports = {port["fixed_ips"][0]["ip_address"]: port for port in neutron.rows("ports", names)}
        assert sorted(ports) == ["10.9.0.11", "fd00:9::11"]
        expected = {"id": found["vip_port_id"], "status": "DOWN", "device_owner": "", "project_id": project.id}
        assert part(ports["10.9.0.11"], expected) == expected
    assert neutron.listed("ports", names) == []


def test_a_refused_create_leaves_its_port_which_fails_the_next(neutron, octavia, project):
    listeners = [{"protocol": "HTTP", "protocol_port": 80}]
    status, message = octavia.refuses_to_create("loadbalancers", **vip(project, "10.9.0.12"), listeners=listeners)
    assert (status, message) == (501, f"{UNSUPPORTED} option: OVN provider does not support HTTP protocol")
    (left,) = neutron.rows("ports", f"fixed_ips=ip_address=10.9.0.12&project_id={project.id}")
    named = left["name"].removeprefix("ovn-lb-vip-")
    assert octavia.refusal(f"loadbalancers/{named}") == (404, f"Load Balancer {named} not found.")
    status, message = octavia.refuses_to_create("loadbalancers", **vip(project, "10.9.0.12"))
    assert status == 500 and "10.9.0.12 already allocated" in message


@pytest.mark.usefixtures("shared")
def test_octavias_quota_and_neutrons_are_told_apart(neutron, octavia, project, undo):
    path = f"quotas/{project.id}"
    assert octavia.send(path, "PUT", {"quota": {"load_balancer": 1}}).status == 202
    assert octavia.get("quotas", project.id)["load_balancer"] == 1
    refusal = octavia.refuses_to_create("loadbalancers", **vip(project, "10.9.0.13"))
    assert refusal == (403, "Quota has been met for resources: Load Balancer")
    assert octavia.send(path, "DELETE").status == 202
    neutron.update("quotas", project.id, port=0, force=True)
    undo.callback(neutron.delete, "quotas", project.id)
    status, message = octavia.refuses_to_create("loadbalancers", **vip(project, "10.9.0.13"))
    assert status == 500 and "Quota exceeded for resources: ['port']" in message


def test_an_unknown_provider_or_subnet_is_refused(octavia, project):
    request = vip(project, "10.9.0.14")
    refusal = octavia.refuses_to_create("loadbalancers", **request, provider="amphora")
    assert refusal == (400, "Provider 'amphora' is not enabled.")
    refusal = octavia.refuses_to_create("loadbalancers", **request | {"vip_subnet_id": ABSENT})
    assert refusal == (400, f"Subnet {ABSENT} not found.")


def test_the_provider_refuses_what_only_a_proxy_can_do(octavia, project, shared, pool):
    (listener,) = shared.children("listeners")
    own = {"loadbalancer_id": shared.id}
    refusals = [
        octavia.refuses_to_create("listeners", **own, protocol="HTTP", protocol_port=81),
        octavia.refuses_to_update("listeners", listener["id"], allowed_cidrs=["10.1.0.0/16"]),
        octavia.refuses_to_create("pools", **own, **POOL | {"lb_algorithm": "ROUND_ROBIN"}),
        octavia.refuses_to_create(f"pools/{pool}/members", **member(project, "fd00:9::101")),
        octavia.refuses_to_create("healthmonitors", pool_id=pool, type="HTTP", delay=5, timeout=5, max_retries=3),
        octavia.refuses_to_create("l7policies", listener_id=listener["id"], action="REJECT"),
    ]
    assert [(status, message[: len(UNSUPPORTED)]) for status, message in refusals] == [(501, UNSUPPORTED)] * 6
    assert octavia.get("loadbalancers", shared.id)["provisioning_status"] == "ACTIVE"


def test_only_the_create_call_takes_a_timeout_for_affinity(octavia, shared, pool):
    assert part(octavia.get("pools", pool)["session_persistence"], AFFINITY) == AFFINITY
    assert octavia.refuses_to_create("pools", loadbalancer_id=shared.id, **POOL, session_persistence=AFFINITY)[0] == 400
    assert octavia.refuses_to_update("pools", pool, session_persistence=AFFINITY)[0] == 400


def test_duplicates_and_absent_parts_are_refused(octavia, project, shared, pool):
    (listener,) = shared.children("listeners")
    assert octavia.refuses_to_create("listeners", loadbalancer_id=shared.id, protocol="TCP", protocol_port=80)[0] == 409
    assert octavia.refuses_to_create("pools", listener_id=listener["id"], **POOL)[0] == 409
    assert octavia.refuses_to_create(f"pools/{pool}/members", **member(project, "10.9.0.101"))[0] == 409
    assert octavia.refusal(shared.path, "DELETE")[0] == 400
    for collection, noun in ("listeners", "Listener"), ("pools", "Pool"), (f"pools/{pool}/members", "Member"):
        assert octavia.refusal(f"{collection}/{ABSENT}", "DELETE") == (404, f"{noun} {ABSENT} not found.")


def test_a_write_locks_the_load_balancer_against_the_next(octavia, shared):
    def first_refusal(path, body):
        """Octavia may have finished one write before the next arrives, so this writes until it has not."""

        def refusal():
            answer = octavia.send(path, "PUT", body)
            return answer.status != 200 and (answer.status, answer.body["faultstring"])

        found = until(refusal, f"{path} to be locked", pause=0)
        shared.settle()
        return found

    (listener,) = shared.children("listeners")
    refusal = first_refusal(f"listeners/{listener['id']}", {"listener": {"admin_state_up": True}})
    assert refusal == (409, f"Load Balancer {shared.id} is immutable and cannot be updated.")
    refusal = first_refusal(shared.path, {"loadbalancer": {"admin_state_up": True}})
    assert refusal == (409, f"Invalid state PENDING_UPDATE of loadbalancer resource {shared.id}")


def test_the_status_tree_shows_every_part(octavia, shared, pool):
    (listener,) = octavia.call(f"{shared.path}/status")["statuses"]["loadbalancer"]["listeners"]
    (shown,) = listener["pools"]
    expected = {"address": "10.9.0.101", "provisioning_status": "ACTIVE", "operating_status": "NO_MONITOR"}
    assert (shown["id"], [part(it, expected) for it in shown["members"]]) == (pool, [expected])


def test_a_listener_and_its_pool_are_deleted_apart(octavia, project, shared):
    listener = shared.create("listeners", loadbalancer_id=shared.id, protocol="UDP", protocol_port=80)
    expected = {"default_pool_id": None, "allowed_cidrs": None, "timeout_client_data": 50000, "description": ""}
    assert part(listener, expected) == expected
    request = {"listener_id": listener["id"], **POOL, "protocol": "UDP"}
    first = shared.create("pools", **request)["id"]
    assert octavia.get("listeners", listener["id"])["default_pool_id"] == first
    shared.delete("pools", first)
    assert octavia.get("listeners", listener["id"])["default_pool_id"] is None
    second = shared.create("pools", **request)["id"]
    shared.delete("listeners", listener["id"])
    assert octavia.get("pools", second)["listeners"] == []
    shared.delete("pools", second)


def test_a_pool_takes_one_health_monitor(octavia, shared):
    pool = shared.create("pools", loadbalancer_id=shared.id, **POOL)["id"]
    request = {"pool_id": pool, "type": "TCP", "delay": 5, "timeout": 5, "max_retries": 3}
    monitor = shared.create("healthmonitors", **request)["id"]
    assert octavia.get("pools", pool)["healthmonitor_id"] == monitor
    assert octavia.refuses_to_create("healthmonitors", **request)[0] == 409
    shared.delete("healthmonitors", monitor)
    assert "healthmonitor_id" not in octavia.get("pools", pool)
    shared.delete("pools", pool)


def test_an_update_of_affinity_without_the_admin_state_breaks_a_pool_and_locks_its_members(octavia, project, shared):
    pool = shared.create("pools", loadbalancer_id=shared.id, **POOL)["id"]
    broken = shared.update("pools", pool, session_persistence={"type": "SOURCE_IP"})
    assert broken["provisioning_status"] == "ERROR"
    refusal = octavia.refuses_to_create(f"pools/{pool}/members", **member(project, "10.9.0.102"))
    assert refusal == (409, f"Pool {pool} is immutable and cannot be updated.")
    shared.delete("pools", pool)
