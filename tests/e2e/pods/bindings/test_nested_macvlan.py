"""Pods on macvlan or ipvlan links in a QEMU guest, let through by the address pairs of its Neutron port."""

import json
import time

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.guests import (
    NESTED_NODE,
    PATIENCE,
    await_nothing_left,
    daemon_of,
    kind_on_own_network,
    link_of,
    mixed,
    paired,
    parent,
    vlans,
)
from support.lab import CONTROL, admin_token, attempt, kubectl, neutron, sh, until, vm
from support.pods import Host, running_stream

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
    assert link["linkinfo"]["info_kind"] == kind_on_own_network() and vlans() == {}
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
    assert f"kuryr-{kind_on_own_network()}" not in node.run("ip link")


def share_mac(is_shared):
    """Tells the node what the controller tells it after an upgrade to Neutron 28. Ipvlans work on any release."""
    kubectl(f"patch kuryrnode nested --type merge -p '{json.dumps({'spec': {'sharedMac': is_shared}})}'")


@pytest.fixture
def switch_to_ipvlan(nested_booted):
    """A test must name this before `macvlan`, so that the node goes back only when its pods are gone."""
    yield lambda: share_mac(True)
    share_mac(False)


def kinds_of(host):
    links = json.loads(host.run("ip -j -d link"))
    return [link["linkinfo"]["info_kind"] for link in links if link["ifname"].startswith("eth")]


def with_further_interface(pods, configure):
    configure("control", f"{mixed()}[grants]\nsubnets = {pods.namespace}:pod, {pods.namespace}:pod-v6")
    kubectl("wait --for condition=Established crd/network-attachment-definitions.k8s.cni.cncf.io")
    annotations = {"openstack.org/kuryr-config": "{}"}
    pods.apply("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", "again", {}, annotations=annotations)
    return {"k8s.v1.cni.cncf.io/networks": "again"}


def assert_all_addresses_answer(caller, host):
    assigned = [entry for link in json.loads(host.run("ip -j address")) for entry in link["addr_info"]]
    addresses = [entry["local"] for entry in assigned if entry["scope"] == "global"]
    assert len(addresses) == 2 * len(kinds_of(host))
    assert [address for address in addresses if not caller.pings(address)] == []


def test_pods_with_the_vms_mac_address_reach_each_other_their_node_and_other_networks(
    pods, switch_to_ipvlan, macvlan, configure, undo
):
    annotations = with_further_interface(pods, configure)
    switch_to_ipvlan()
    strict = "/proc/sys/net/ipv4/conf/eth2/rp_filter"
    undo.callback(sh, "nested", f"echo {sh('nested', f'cat {strict}').strip()} >{strict}")
    sh("nested", f"echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter; echo 1 >{strict}")
    macvlan.create("double", annotations=annotations)
    far, web, double = pods.start("far", "node2"), macvlan.start("web"), macvlan.running("double")
    assert (kinds_of(web), kinds_of(double)) == (["ipvlan"], ["ipvlan"] * 2)
    assert {pair["mac_address"] for pair in parent()["allowed_address_pairs"]} == {parent()["mac_address"]}

    undo.callback(vm, "remove", "routed", "node2")
    routed = Host("node2", "ip netns exec routed", vm("add", "routed", "node2", "--network", "service-net"))
    node = Host("nested", "", [])
    assert_traffic(web, far)
    assert [address for address in web.addresses if not (node.echoes(address) and routed.echoes(address))] == []
    assert all(web.pings(entry["ip_address"]) for entry in parent()["fixed_ips"])
    for caller in far, web:
        assert_all_addresses_answer(caller, double)
    assert_kuryrctl_finds_no_problem(pods, "web", "nested")
    macvlan.stop("double")
    assert_traffic(web, far)


def test_running_pods_keep_their_connections_when_their_node_switches_to_ipvlan(
    pods, switch_to_ipvlan, macvlan, configure
):
    macvlan.create("double", annotations=with_further_interface(pods, configure))
    far, double = pods.start("far", "node2"), macvlan.running("double")
    web, inherited = macvlan.start("web"), macvlan.start("inherited")
    assert kinds_of(web) == [kind_on_own_network()]
    # Without its file, the daemon knows as little of the pod as of one that the Python Kuryr has plugged.
    sh("nested", f"rm /run/kuryr/attachments/tap{pods.interface('inherited')['port_id'][:11]}.json")
    daemon_of("nested").restart()
    assert_traffic(web, far)

    with running_stream(far, web.addresses[0]):
        switch_to_ipvlan()
        own = {parent()["mac_address"]}
        until(lambda: {pair["mac_address"] for pair in parent()["allowed_address_pairs"]} == own, "the new pairs")
        attachments = "cat /run/kuryr/attachments/*.json | jq -r .wiring.mac"
        until(lambda: set(sh("nested", attachments).split()) == own, "the new links", PATIENCE)
        until(lambda: all(far.pings(address) for address in web.addresses + inherited.addresses), "traffic", 20)
    assert [kinds_of(host) for host in (web, inherited, double)] == [["ipvlan"], ["ipvlan"], ["ipvlan"] * 2]
    for host in web, inherited:
        assert_traffic(host, far)
        assert Host("nested", "", []).echoes(host.addresses[0])
    assert_all_addresses_answer(far, double)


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
