"""A pod that chooses its subnet or its address."""

import pytest
from support.bindings import assert_traffic
from support.lab import CONTROLLER, ids
from support.pod_options import annotate, assert_no_orphans, create_pod, explained, port_of, refused, start

pytestmark = pytest.mark.choices


def test_a_pod_runs_beside_a_vm_on_another_projects_shared_network(pods, operator, tenant):
    four = operator.subnet("office", "10.81.0.0/24", project_id=tenant, shared=True)
    six = operator.subnet("office-v6", "fd00:81::/64", beside=four)
    operator.grant(subnets=f"office,{six['id']}")
    create_pod(pods, "web", subnet=f"{four['id']},office-v6")
    fixed = ("--fixed-ip", "subnet=office", "--fixed-ip", "subnet=office-v6")
    guest = operator.vm("desk", "node2", "--project", tenant, "--network", "office", *fixed, "--disable-port-security")
    web = pods.running("web")
    assert [web.addresses[0][:8], web.addresses[1][:8]] == ["10.81.0.", "fd00:81:"]
    assert_traffic(web, guest)
    port = pods.only_port("web")
    assert (port["network_id"], port["project_id"]) == (four["network_id"], ids()["PROJECT"])
    explained(pods, "web")
    assert_no_orphans()
    assert pods.events() == []


def test_a_pod_runs_on_the_flat_provider_network(pods, operator, outside):
    operator.grant(subnets="public")
    web = start(pods, "web", subnet="public")
    (address,) = web.addresses
    assert address.startswith("203.0.113.")
    assert outside.echoes(address) and outside.pings(address, 1500) and web.pings(outside.addresses[0], 1500)
    # No router stands between them.
    assert pods.interface("web")["mac"] in outside.run(f"ip neighbour show {address}")
    explained(pods, "web")


def test_a_namespace_gives_a_default_that_a_pod_can_replace_or_cancel(pods, operator):
    operator.subnet("team-red", "10.82.0.0/24")
    operator.subnet("team-blue", "10.83.0.0/24")
    operator.grant(to="test-*", subnets="team-*")
    annotate(pods, f"namespace {pods.namespace}", subnet="team-red")
    create_pod(pods, "default")
    create_pod(pods, "replaced", subnet="team-blue")
    create_pod(pods, "cancelled", subnet="")
    prefixes = {"default": "10.82.", "replaced": "10.83.", "cancelled": "10.244."}
    for name, prefix in prefixes.items():
        assert pods.running(name).addresses[0].startswith(prefix), name

    before = {name: pods.interface(name) for name in prefixes}
    annotate(pods, f"namespace {pods.namespace}", subnet="team-blue")
    annotate(pods, "pod replaced", subnet="team-red")
    CONTROLLER.restart()
    later = start(pods, "later", "node2")
    assert later.addresses[0].startswith("10.83.") and later.echoes(pods.running("replaced").addresses[0])
    assert {name: pods.interface(name) for name in prefixes} == before
    assert pods.events() == []


def test_a_pod_gets_the_address_it_names_unless_that_is_taken(pods, operator):
    operator.grant(subnets="pod,pod-v6")
    wanted = ["10.244.200.1", "fd00:244::200:1"]
    first = start(pods, "first", address=",".join(wanted))
    assert first.addresses == wanted
    uid = create_pod(pods, "second", "node2", address=wanted[0])
    assert wanted[0] in refused(pods, "second", "AddressInUse")

    annotate(pods, "pod second", address="10.244.200.2")
    second = pods.running("second")
    assert second.addresses[0] == "10.244.200.2" and second.addresses[1].startswith("fd00:244:")
    assert port_of(pods, "second")["device_id"] == f"pod={uid}"
    assert_traffic(first, second)

    pods.kubectl("delete pod first")
    assert start(pods, "heir", address=",".join(wanted)).addresses == wanted
    # The caller still knows the MAC of the first, unless the heir has announced its own.
    assert [address for address in wanted if not second.echoes(address)] == []
