"""What is particular to Zed. `make test-oldest` runs this with the tests in every-feature.txt."""

import pytest
from support.lab import SHARE, kuryrctl, vm
from support.pods import Host
from support.published import annotations, await_nodes, publish
from support.services import DUAL

pytestmark = pytest.mark.releases


@pytest.fixture(autouse=True)
def oldest():
    assert (SHARE / "release").read_text().strip() == "oldest", "this needs a lab booted with LAB_RELEASE=oldest"


def findings(subject):
    return [it for it in kuryrctl("doctor")[1]["controller"] if it["subject"] == subject]


def test_the_nodes_serve_both_families_and_the_load_balancer_only_ipv4(pods, services, undo):
    undo.callback(vm, "remove", "vm", "node2")
    machine = Host("node2", "ip netns exec vm", vm("add", "vm", "node2"))
    services.backend("one")
    client, one = pods.start("client", "node2"), pods.running("one")
    six, four = services.create(**DUAL, ipFamilies=["IPv6", "IPv4"])["clusterIPs"]
    services.await_members(one.addresses[0])
    machine.await_replies({"one"}, four)
    for address in four, six:
        client.await_replies({"one"}, address)
    assert machine.replies(six) == {"none"}
    (event,) = pods.events()
    assert [event] == pods.events("ClusterIPNotServed") and six in event
    (finding,) = findings("Dual stack")
    assert finding["verdict"] == "warning" and six in finding["detail"]

    services.backend("two", "node2")
    machine.await_replies({"one", "two"}, four)


def test_a_load_balancer_serves_ipv6_alone(pods, services):
    services.backend("one")
    services.load_balancer_client().await_replies({"one"}, services.create(ipFamilies=["IPv6"])["clusterIP"])
    assert pods.events() == []


def test_only_the_nodes_honour_session_affinity_and_the_service_is_told(pods, services):
    for name in "one", "two":
        services.backend(name)
    client, address = pods.start("direct", "node2"), services.create(sessionAffinity="ClientIP")["clusterIP"]
    services.load_balancer_client().await_replies({"one", "two"}, address)
    assert client.replies(address, times=20) in ({"one"}, {"two"})
    services.await_event("FieldNotHonoured", "sessionAffinity")
    (finding,) = findings("Session affinity")
    assert "2023.2" in finding["detail"]


def test_a_service_that_asks_for_a_health_monitor_is_served_without_one_and_is_told(pods, services, outside):
    services.backend("one")
    outside.await_replies({"one"}, publish(services, metadata=annotations(enable_health_monitor="true")))
    await_nodes(services)
    services.await_event("FieldNotHonoured", "enable-health-monitor")
    assert [pool.get("healthmonitor_id") for pool in services.children("pools")] == [None]
