"""Pods on macvlan links in a QEMU guest, let through by the address pairs of its Neutron port."""

import json
import time

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.guests import NESTED_NODE, await_nothing_left, link_of, mixed, paired, parent, vlans
from support.lab import CONTROL, admin_token, attempt, neutron, until
from support.pods import Host

pytestmark = [pytest.mark.bindings, NESTED_NODE]
# Outside every subnet, so that no pod has one.
FOREIGN = [f"198.18.0.{n}" for n in range(1, 9)]


@pytest.fixture
def third_party(macvlan):
    """Adds address pairs to the parent port as another careful client would, with a revision check."""

    def update(change):
        def succeeds():
            port = parent()
            body = json.dumps({"port": {"allowed_address_pairs": change(port["allowed_address_pairs"])}})
            token = admin_token(int(time.time()) // 1800)
            headers = f"-H 'X-Auth-Token: {token}' -H 'If-Match: revision_number={port['revision_number']}'"
            url = f"http://{CONTROL}:9696/v2.0/ports/{port['id']}"
            return attempt("control", f"curl -fsS -X PUT {headers} --json @- {url}", body).returncode == 0

        until(succeeds, "the third party's update")

    yield lambda *addresses: update(lambda pairs: pairs + [{"ip_address": address} for address in addresses])
    update(lambda pairs: [pair for pair in pairs if pair["ip_address"] not in FOREIGN])


def addresses_of(pods, name):
    port = neutron(f"ports/{pods.interface(name)['port_id']}")["port"]
    return {entry["ip_address"] for entry in port["fixed_ips"]}


def test_a_pod_reaches_a_bare_metal_pod_its_node_reaches_it_and_nothing_is_left(pods, macvlan, configure):
    configure("control", mixed())
    far, web = pods.start("far", "node2"), macvlan.start("web")
    link = link_of(web)
    assert link["linkinfo"]["info_kind"] == "macvlan" and vlans() == {}
    pairs = {(pair["ip_address"], pair["mac_address"]) for pair in parent()["allowed_address_pairs"]}
    assert pairs == {(address, link["address"]) for address in web.addresses}
    assert_traffic(web, far)
    # As kubelet's probes do.
    node = Host("nested", "", [])
    assert [address for address in web.addresses if not node.echoes(address)] == []
    assert_kuryrctl_finds_no_problem(pods, "web", "nested")
    macvlan.stop("web")
    pods.delete("far")
    await_nothing_left()
    assert not set(web.addresses) & set(node.run("ip route show table all; ip -6 route show table all").split())
    assert "kuryr-macvlan" not in node.run("ip link")


def test_at_neutrons_limit_a_pod_gets_an_event_and_waits_for_room(pods, macvlan, third_party, configure):
    configure("control", mixed())
    third_party(*FOREIGN)
    macvlan.create("fits")
    full = addresses_of(pods, "fits") | set(FOREIGN)
    assert paired() == full and len(full) == 10
    macvlan.create("waits")
    assert "10" in pods.event("AddressPairLimit")
    assert paired() == full
    macvlan.stop("fits")
    waits = macvlan.running("waits")
    assert waits.pings("10.244.0.1") and paired() == {*waits.addresses, *FOREIGN}


def test_no_address_pair_is_lost_in_a_race(pods, macvlan, third_party, faults, configure):
    configure("control", f"{faults.CONTROLLER_CONF}{mixed()}[neutron_defaults]\npod_subnet = pod")
    update = f"PUT /v2.0/ports/{parent()['id']}"
    names = [f"pod-{n}" for n in range(6)]

    def race(action, addresses):
        """Adds each address while the proxy delays an update from the controller, which makes that update stale."""
        faults.forget_requests()
        faults.inject({"service": "neutron", "match": update, "action": "delay", "seconds": 3, "times": len(addresses)})
        action()
        for count, address in enumerate(addresses, 1):
            until(lambda count=count: len(faults.requests(f"neutron {update}")) >= count, "a write", pause=0.05)
            third_party(address)

    race(lambda: macvlan.create(*names), FOREIGN[:2])
    ours = {name: addresses_of(pods, name) for name in names}
    assert paired() == set(FOREIGN[:2]).union(*ours.values()) and len(paired()) == 8
    assert len(faults.requests(f"neutron {update}")) > 2
    first, last = macvlan.running(names[0]), macvlan.running(names[-1])
    assert first.pings(last.addresses[0]) and last.pings("10.244.0.1")

    race(lambda: macvlan.delete(*names[1:-1]), FOREIGN[2:4])
    until(lambda: paired() == set(FOREIGN[:4]) | ours[names[0]] | ours[names[-1]], "only their own pairs to go")
