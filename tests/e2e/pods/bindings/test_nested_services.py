"""Nested pods behind Services and under NetworkPolicies."""

import pytest
from support import policies
from support.features import all_but, controller_settings
from support.guests import NESTED_NODE, forwarding_addresses, mixed, parent
from support.lab import attempt, kubectl, until
from support.pods import Host, template
from support.services import NO_LOAD_BALANCER, TCP_AND_UDP, TELL_THE_CLIENT, answer, node_interface

pytestmark = [pytest.mark.bindings, NESTED_NODE]


@pytest.fixture(scope="module", autouse=True)
def mixed_cluster(nested_booted):
    with controller_settings(all_but() + mixed()):
        yield


@pytest.fixture
def guard(services, pods):
    """Makes a policy that admits to pods with the role `web` only those with the role `client`."""
    ingress = [{"from": [{"podSelector": policies.labelled(role="client")}]}]
    spec = {"podSelector": policies.labelled(role="web"), "ingress": ingress}
    yield lambda: policies.apply(policies.document(pods.namespace, "guard", spec))
    kubectl("delete networkpolicies -A --all")


def test_a_subport_is_a_backend_and_a_client_of_services(pods, services, vlan):
    services.backend("metal", "node2", role="far")
    web, metal = vlan.start("web", answer("web"), role="web"), pods.running("metal")
    near, far = services.create("web")["clusterIP"], services.create("far")["clusterIP"]
    services.await_members(web.addresses[0])
    metal.await_replies({"web"}, near)
    web.await_replies({"metal"}, far)


def test_a_nested_node_serves_cluster_ips_to_its_pods_and_to_itself(services, vlan):
    services.backend("metal", "node2")
    address = services.create(metadata=NO_LOAD_BALANCER, ports=TCP_AND_UDP)["clusterIP"]
    for caller in vlan.start("client", ""), Host("nested", "", []):
        for protocol in "TCP", "UDP":
            caller.await_replies({"metal"}, address, protocol=protocol)


def test_a_container_calls_a_service_on_its_own_node_by_name(pods, services, vlan):
    services.start_dns()
    vlan.create("client")
    vlan.start("web", answer("web"), role="web")
    vlan.running("client")
    services.create()
    call = f"kubectl -n {pods.namespace} exec client -- socat -u -T 5 TCP4:web:80,connect-timeout=5 -"
    until(lambda: attempt("control", call).stdout.strip() == "web", "the Service to answer")


def test_a_policy_limits_whom_a_subport_calls_on_its_own_node_and_through_services(pods, services, vlan):
    services.backend("far", "node2", role="far")
    client, near = vlan.start("client", "", role="client"), vlan.start("near", answer("near"), role="near")
    targets = {
        name: [(host.addresses[0], 8080), (services.create(name)["clusterIP"], 80)]
        for name, host in {"near": near, "far": pods.running("far")}.items()
    }
    for allowed, refused in ("near", "far"), ("far", "near"):
        egress = [{"to": [{"podSelector": policies.labelled(role=allowed)}]}]
        spec = {"podSelector": policies.labelled(role="client"), "policyTypes": ["Egress"], "egress": egress}
        policies.apply(policies.document(pods.namespace, "leash", spec))
        until(policies.are_applied, "the policy to be applied")
        for target in targets[allowed]:
            client.await_replies({allowed}, *target)
        for target in targets[refused]:
            client.await_replies({"none"}, *target)


def test_a_subport_is_guarded_by_a_policy(pods, vlan, guard):
    pods.apply("v1", "Pod", "client", template(node="node2"), labels={"role": "client"})
    stranger, client, web = pods.start("stranger"), pods.running("client"), vlan.start("web", role="web")
    assert all(map(stranger.echoes, web.addresses))
    guard()
    until(lambda: not any(stranger.echoes(address, 1) for address in web.addresses), "the stranger to be shut out")
    until(lambda: all(map(client.echoes, web.addresses)), "the client to be let in")
    assert pods.events("PolicyNotEnforced") == []
    pods.kubectl("delete networkpolicy guard")
    until(lambda: all(map(stranger.echoes, web.addresses)), "the stranger to be let in again")


def test_a_macvlan_pod_is_a_backend_and_is_told_that_a_policy_does_nothing(pods, services, macvlan, guard):
    stranger, web = pods.start("stranger", "node2"), macvlan.start("web", answer("web"), role="web")
    address = services.create()["clusterIP"]
    services.await_members(web.addresses[0])
    stranger.await_replies({"web"}, address)
    assert pods.events("PolicyNotEnforced") == []
    guard()
    told = "get events --field-selector reason=PolicyNotEnforced -o jsonpath={..involvedObject.kind}"
    until(lambda: sorted(pods.kubectl(told).split()) == ["NetworkPolicy", "Pod"], "both to be told")
    assert all("macvlan" in message for message in pods.events("PolicyNotEnforced"))
    until(lambda: pods.get("guard", "kuryrnetworkpolicy"), "the KuryrNetworkPolicy")
    assert stranger.replies(web.addresses[0], 8080) == {"web"}


def test_a_nested_nodes_node_port_answers_and_is_no_way_around_a_policy(pods, services, vlan, guard):
    until(lambda: node_interface("nested").get("port"), "the node's forwarding addresses")
    services.backend("metal", "node2", TELL_THE_CLIENT)
    stranger, metal, node = pods.start("stranger"), pods.running("metal"), Host("nested", "", [])
    node_port = services.create(type="NodePort")["ports"][0]["nodePort"]
    services.await_members(metal.addresses[0])
    (own,) = (entry["ip_address"] for entry in parent()["fixed_ips"] if "." in entry["ip_address"])
    stranger.await_replies({stranger.addresses[0]}, own, node_port)
    # Only a pod's call to a NodePort goes straight to the backend. Another node's passes through the nested one.
    relayed = Host("node1", "", [])
    relayed.await_replies({address for address in forwarding_addresses() if "." in address}, own, node_port)
    node.await_replies({own}, metal.addresses[0], 8080)
    guard()
    for caller in stranger, relayed:
        caller.await_replies({"none"}, own, node_port)
    # An isolated pod admits its own node, and no other.
    node.await_replies({"none"}, metal.addresses[0], 8080)
    local = vlan.start("local", TELL_THE_CLIENT, role="web")
    node.await_replies({own}, local.addresses[0], 8080)
    assert stranger.replies(local.addresses[0], 8080) == {"none"}
