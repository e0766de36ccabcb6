"""What a tenant's Service may name, and who reaches it from outside. Each is shown with traffic."""

import json

import pytest
from support.lab import ids, kuryrctl, neutron, octavia, sh, until
from support.published import await_nodes
from support.services import NEIGHBOUR, NODE_ADDRESSES, answer, floating_ips, node, set_status

pytestmark = pytest.mark.services
NODE2 = NODE_ADDRESSES["node2"][0]
INTERNAL = "service.beta.kubernetes.io/openstack-internal-load-balancer"


def test_a_nodes_own_port_is_taken_only_with_a_grant(pods, services, configure, undo):
    """node2 has two addresses, of which its Node lists one. A third address is only routed to node2."""
    unlisted, routed = "192.0.2.112", "198.51.100.7"
    undo.callback(sh, "node2", f"ip address del {unlisted}/32 dev lo")
    sh("node2", f"ip address add {unlisted}/32 dev lo")
    for address in unlisted, routed:
        undo.callback(sh, "control", f"ip route del {address}")
        sh("control", f"ip route add {address} via {NODE2}")
    node("node2").spawn(undo, "own", answer("node", 2222))
    services.backend("one")
    services.create(externalIPs=[NODE2, unlisted, routed], ports=[{"port": 2222, "targetPort": 8080}])
    NEIGHBOUR.await_replies({"one"}, routed, 2222)
    for caller in NEIGHBOUR, node("node2"):
        assert [caller.replies(address, 2222) for address in (NODE2, unlisted)] == [{"node"}, {"node"}]
    services.await_event("NotGranted", f"`{pods.namespace}:{NODE2}` to [grants] node_addresses")

    configure("control", f"[grants]\nnode_addresses = {pods.namespace}:{NODE2}, {pods.namespace}:{unlisted}")
    for address in NODE2, unlisted:
        NEIGHBOUR.await_replies({"one"}, address, 2222)
    configure("control", "")
    for address in NODE2, unlisted:
        NEIGHBOUR.await_replies({"node"}, address, 2222)


def test_a_node_relays_only_while_the_namespace_has_a_pod_on_its_network(pods, services, undo):
    node("node2").spawn(undo, "own", answer("node", 2222))
    services.backend("one", script=answer("one", 2222))
    client, backend = pods.start("client"), pods.running("one").addresses[0]
    services.set_endpoints(NODE2, backend, port=2222)
    address = services.create(selector=None)["clusterIP"]
    services.await_members(backend)
    client.await_replies({"one"}, address)
    services.await_event("KuryrSkipMember", f"Endpoint {NODE2}")
    code, explained = kuryrctl(f"explain service {pods.namespace}/web")
    failures = [it["detail"].split(". ")[0] for it in explained["links"] if it["verdict"] == "failed"]
    assert code == 3 and f"No node sends calls to {NODE2}" in failures
    assert neutron("security-group-rules?port_range_min=2222")["security_group_rules"] == []

    pods.create("on-host", "node2", "exec sleep inf", hostNetwork=True)
    client.await_replies({"one", "node"}, address)
    pods.delete("on-host")
    services.await_members(backend)
    client.await_replies({"one"}, address)


def test_a_node_port_is_no_way_into_the_nodes_own_networks(services, undo):
    """The endpoints are an address of node2 that its Node does not list, and a port of the API server's machine."""
    unlisted = "192.0.2.112"
    undo.callback(sh, "node2", f"ip address del {unlisted}/32 dev lo")
    sh("node2", f"ip address add {unlisted}/32 dev lo")
    for machine in node("node2"), NEIGHBOUR:
        machine.spawn(undo, "own", answer("secret", 2222))
    services.backend("one", script=answer("one", 2222))
    services.set_endpoints(unlisted, NEIGHBOUR.addresses[0], services.pods.running("one").addresses[0], port=2222)
    port = services.create(selector=None, type="NodePort")["ports"][0]["nodePort"]
    until(lambda: "one" in NEIGHBOUR.replies(NODE2, port), "the pod to answer")
    for caller in NEIGHBOUR, node("node2"):
        assert caller.replies(NODE2, port, times=12) <= {"one", "none"}


def test_a_named_floating_ip_needs_a_grant_and_stays_once_it_is_attached(create, pods, services, configure, outside):
    address = create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"])["floating_ip_address"]
    services.backend("one")
    services.create(type="LoadBalancer", loadBalancerIP=address)
    services.await_event("NotGranted", f"`{pods.namespace}:{address}` to [grants] floating_ips")
    assert ([ip["port_id"] for ip in floating_ips()], outside.replies(address)) == ([None], {"none"})

    configure("control", f"[grants]\nfloating_ips = {pods.namespace}:{address}")
    outside.await_replies({"one"}, address)
    configure("control", "")
    services.backend("two")
    outside.await_replies({"one", "two"}, address)
    await_nodes(services)
    assert services.ingress() == [address]


def test_source_ranges_that_no_node_can_enforce_close_the_floating_ip(pods, services, outside):
    services.backend("one")
    services.create(type="LoadBalancer", allocateLoadBalancerNodePorts=False)
    (address,) = until(services.ingress, "a floating IP")
    outside.await_replies({"one"}, address)
    services.change(loadBalancerSourceRanges=["198.51.100.0/24"])
    outside.await_replies({"none"}, address)
    until(lambda: services.settled().get("floatingIpDetached"), "the KuryrLoadBalancer to say so")
    assert ([ip["port_id"] for ip in floating_ips()], services.ingress()) == ([None], [])

    services.change(loadBalancerSourceRanges=None)
    outside.await_replies({"one"}, address)
    assert until(services.ingress, "the address to be shown again") == [address]

    # The address closes also while Octavia takes no call for the load balancer.
    load_balancer = services.settled()["loadbalancer"]["id"]
    set_status("load_balancer", load_balancer, "PENDING_UPDATE")
    try:
        services.change(loadBalancerSourceRanges=["198.51.100.0/24"])
        outside.await_replies({"none"}, address)
        assert octavia(f"loadbalancers/{load_balancer}")["loadbalancer"]["provisioning_status"] == "PENDING_UPDATE"
    finally:
        set_status("load_balancer", load_balancer, "ACTIVE")


def test_an_internal_service_has_no_floating_ip_and_shows_its_cluster_ip(pods, services, outside):
    services.backend("one")
    inside = services.create(metadata={"annotations": {INTERNAL: "true"}}, type="LoadBalancer")["clusterIP"]
    assert (until(services.ingress, "an address"), floating_ips()) == ([inside], [])
    pods.start("client", "node2").await_replies({"one"}, inside)

    pods.kubectl(f"annotate service web {INTERNAL}-")
    (public,) = until(lambda: [it for it in services.ingress() if it != inside], "a floating IP")
    outside.await_replies({"one"}, public)
    pods.kubectl(f"annotate service web {INTERNAL}=true")
    outside.await_replies({"none"}, public)
    until(lambda: services.ingress() == [inside], "the cluster IP to be shown again")
    assert floating_ips() == []


def test_the_label_that_shows_a_kuryr_load_balancer_to_the_nodes_is_put_back(pods, services):
    label = "kuryr.openstack.org/for-nodes"
    services.backend("one")
    port = services.create(type="NodePort")["ports"][0]["nodePort"]
    services.await_members(pods.running("one").addresses[0])
    for value in None, "false":
        patch = json.dumps({"metadata": {"labels": {label: value}}})
        pods.kubectl("patch kuryrloadbalancer web --type merge --patch-file /dev/stdin", patch)
        until(lambda: pods.kubectl(f"get kuryrloadbalancers -l {label}=true -o name"), "the label")
        NEIGHBOUR.await_replies({"one"}, NODE2, port)
