"""The way from a floating IP through the nodes to the pods: who gets through, and whom the pods see."""

import contextlib
import json

import pytest
from support import policies
from support.lab import NODES, SERVICES, kubectl, kuryrctl, octavia, sh, until, vm
from support.pods import SERVE, Host, running_stream
from support.published import (
    TELL_THE_CLIENT,
    address_of,
    await_nodes,
    floating_ip,
    forwarding_address,
    publish,
    second_client,
)
from support.rollouts import Deployment, steady_calls
from support.services import DUAL, TCP_AND_UDP, load_balancers, node, octavia_stopped

pytestmark = pytest.mark.published
CLIENT = "203.0.113.1"
EXCLUDED = "node.kubernetes.io/exclude-from-external-load-balancers"


def test_ten_rolling_updates_a_drain_and_a_scale_down_lose_no_call_from_outside(pods, services, outside, undo):
    web, address = Deployment(pods, 20), publish(services)
    members = await_nodes(services)
    undo.callback(kubectl, "uncordon node2")
    generations = []
    with steady_calls((outside, address, 80)) as replies:
        for round_ in range(10):
            old = web.names()
            web.restart()
            if round_ % 3 == 1:
                for name in NODES:
                    SERVICES[name].restart()
            generations.append(web.finish())
            assert generations[-1].isdisjoint(old)
        assert await_nodes(services) == members
        kubectl("drain node2")
        web.finish()
        await_nodes(services, "node1")
        kubectl("uncordon node2")
        await_nodes(services)
        pods.kubectl("scale deployment/web --replicas 3")
        web.finish()
    assert all(names & replies for names in generations)


def test_a_rollout_and_a_drain_lose_no_call_with_the_local_policy(pods, services, outside, undo):
    """A node that loses its last backend must leave the load balancer before that has stopped."""
    web, address = Deployment(pods, 10, pre_stop=20), publish(services, externalTrafficPolicy="Local")
    await_nodes(services)
    undo.callback(kubectl, "uncordon node2")
    with steady_calls((outside, address, 80)):
        web.restart()
        web.finish()
        kubectl("drain node2")
        web.finish()
        await_nodes(services, "node1")


@pytest.mark.parametrize("policy", ["Cluster", "Local"])
def test_open_connections_outlast_their_nodes_place_in_the_load_balancer(services, outside, undo, policy):
    """Of eight connections, each node most likely carries some."""
    services.backend("one", script=SERVE)
    services.backend("two", "node2", script=SERVE)
    address = publish(services, externalTrafficPolicy=policy, ports=[{"port": 8080}])
    await_nodes(services)
    until(lambda: outside.echoes(address, 1), "the Service")
    with contextlib.ExitStack() as streams:
        for number in range(8):
            streams.enter_context(running_stream(outside, address, f"stream-{number}"))
        for leaving, staying in NODES, reversed(NODES):
            undo.callback(kubectl, f"label node {leaving} {EXCLUDED}-")
            kubectl(f"label node {staying} {EXCLUDED}-; kubectl label node {leaving} {EXCLUDED}=")
            await_nodes(services, staying)
    (draining,) = load_balancers("kuryr-draining-TCP")
    assert len(octavia(f"pools/{draining['pools'][0]['id']}/members")["members"]) >= 2
    assert "VERDICT" not in sh("control", "kuryrctl gc")
    services.clear()
    assert not load_balancers("kuryr-draining-TCP")


def test_a_cordon_cuts_no_connection_of_many_services(services, outside, undo):
    services.backend("one", script=SERVE)
    addresses = [publish(services, f"web{number}", ports=[{"port": 8080}]) for number in range(8)]
    undo.callback(kubectl, "uncordon node2")
    with contextlib.ExitStack() as streams:
        for number, address in enumerate(addresses):
            await_nodes(services, name=f"web{number}")
            for copy in "ab":
                streams.enter_context(running_stream(outside, address, f"stream-{number}{copy}"))
        kubectl("cordon node2")
        for number in range(8):
            await_nodes(services, "node1", name=f"web{number}")


def test_a_service_whose_first_address_is_ipv6_gets_a_floating_ip(services, outside):
    services.backend("one")
    address = publish(services, ipFamilyPolicy="RequireDualStack", ipFamilies=["IPv6", "IPv4"])
    outside.await_replies({"one"}, address)
    services.settled()
    services.clear()
    assert floating_ip(address) is None


def test_a_dead_or_excluded_node_leaves_the_load_balancer(services, outside, undo):
    services.backend("one")
    address = publish(services)
    await_nodes(services)
    undo.callback(kubectl, f"label node node1 {EXCLUDED}-")
    kubectl(f"label node node1 {EXCLUDED}=")
    await_nodes(services, "node2")
    assert outside.replies(address, times=8) == {"one"}

    # The excluded node is better than none.
    try:
        sh("node2", "systemctl stop kubelet kuryr-daemon; ip link set kuryr0 down")
        assert outside.replies(address) == {"none"}
        await_nodes(services, "node1")
        assert outside.replies(address, times=8) == {"one"}
    finally:
        sh("node2", "systemctl start kubelet kuryr-daemon")
    await_nodes(services, "node2")
    outside.await_replies({"one"}, address)


@pytest.mark.parametrize("policy", ["Cluster", "Local"])
def test_no_packet_from_outside_the_source_ranges_gets_through_while_they_change(pods, services, outside, undo, policy):
    stranger = second_client(outside, undo)
    # The pod notes every datagram, and the stranger's say who has sent them.
    listen = "socat -u UDP4-RECV:8080 - & socat TCP4-LISTEN:8080,fork,reuseaddr EXEC:'echo one'"
    services.backend("one", script=listen)
    pods.running("one")
    ranges = [f"{CLIENT}/32"]
    address = publish(services, ports=TCP_AND_UDP, externalTrafficPolicy=policy, loadBalancerSourceRanges=ranges)
    stranger.spawn(undo, "flood", f"while sleep 0.01; do echo stranger | socat -u - UDP:{address}:80; done")
    outside.await_replies({"one"}, address)
    for more in [], ["198.51.100.0/24"], ["203.0.113.0/25"], [], ["2001:db8::/32"]:
        services.change(loadBalancerSourceRanges=ranges + more)
        assert (outside.replies(address, times=4), stranger.replies(address)) == ({"one"}, {"none"})
    for name in NODES:
        SERVICES[name].restart()
    services.change(externalTrafficPolicy="Local" if policy == "Cluster" else "Cluster")
    services.settled()

    def senders():
        outside.run(f"echo client | socat -u - UDP:{address}:80")
        return set(pods.kubectl("logs one").split())

    assert until(senders, "a datagram of the client") == {"client"}

    services.change(loadBalancerSourceRanges=None)
    until(lambda: "stranger" in pods.kubectl("logs one --tail 5"), "the stranger's datagrams")
    assert (services.ingress(), pods.events()) == ([address], [])


def test_narrower_source_ranges_end_open_connections_also_without_octavia(pods, services, outside):
    services.backend("one", script=SERVE)
    address = publish(services, ports=[{"port": 8080}])
    until(lambda: outside.echoes(address, 1), "the Service")
    client = services.load_balancer_client()
    await_nodes(services)
    with octavia_stopped():
        with pytest.raises(AssertionError, match="the stream to go on"), running_stream(outside, address):
            services.change(loadBalancerSourceRanges=["198.51.100.0/24"])
            until(lambda: not outside.echoes(address, 1), "the ranges")
        assert client.echoes(pods.get("web", "service")["spec"]["clusterIP"])


def test_the_local_policy_shows_the_client_and_uses_only_nodes_with_a_backend(pods, services, outside):
    services.backend("one", "node2", TELL_THE_CLIENT)
    address = publish(services, ports=TCP_AND_UDP)
    await_nodes(services)
    outside.await_replies(set(map(forwarding_address, NODES)), address)
    services.change(externalTrafficPolicy="Local")
    await_nodes(services, "node2")
    for protocol in "TCP", "UDP":
        assert outside.replies(address, 80, protocol, times=4) == {CLIENT}
    services.backend("two", "node1", TELL_THE_CLIENT)
    await_nodes(services)
    assert (outside.replies(address, times=12), pods.events()) == ({CLIENT}, [])
    assert kuryrctl(f"explain service {pods.namespace}/web")[0] == 0


def test_policies_tell_the_clients_of_a_load_balancer_apart(pods, services, outside, undo):
    """The pods here leave their calls to the load balancer, as a pod with a sidecar does."""
    stranger = second_client(outside, undo)
    services.backend("one", "node1", TELL_THE_CLIENT)
    friend, other = services.load_balancer_client("friend"), services.load_balancer_client("other")
    pods.kubectl("label pod friend role=friend")
    address, inside = publish(services), pods.get("web", "service")["spec"]["clusterIP"]
    await_nodes(services)
    until(lambda: "none" not in stranger.replies(address), "the Service")

    peers = [policies.block(f"{CLIENT}/32"), {"podSelector": policies.labelled(role="friend")}]
    web = policies.labelled(role="web")
    policies.apply(policies.document(pods.namespace, "in", {"podSelector": web, "ingress": [{"from": peers}]}))
    only_web = {"podSelector": policies.labelled(role="friend"), "policyTypes": ["Egress"]}
    policies.apply(policies.document(pods.namespace, "out", {**only_web, "egress": [{"to": [{"podSelector": web}]}]}))
    until(policies.are_applied, "the policies")
    outside.await_replies({CLIENT}, address)
    until(lambda: services.settled() and len(services.status()["members"]) == 1, "the members to change")
    assert outside.replies(address, times=8) == {CLIENT}
    assert friend.replies(inside, times=8) == {friend.addresses[0]}
    assert (stranger.replies(address, times=2), other.replies(inside, times=2)) == ({"none"}, {"none"})
    assert pods.events() == []

    pods.kubectl("delete networkpolicy in")
    await_nodes(services)
    until(lambda: "none" not in stranger.replies(address, times=6), "the stranger to get through")
    assert "none" not in friend.replies(inside, times=8)


def test_vms_the_nodes_and_a_backend_itself_call_the_cluster_ip_through_the_nodes(pods, services, undo, configure):
    undo.callback(vm, "remove", "visitor", "node2")
    visitor = Host("node2", "ip netns exec visitor", vm("add", "visitor", "node2"))
    services.backend("one")
    spec = services.create(type="LoadBalancer", externalTrafficPolicy="Local", **DUAL)
    configure("control", "[kubernetes]\nsocket_hooks = false")
    until(lambda: sum(it["name"].startswith("node ") for it in services.settled()["members"]) == 2, "the members")
    for caller in visitor, pods.running("one"), node("node1"), node("node2"):
        for address in spec["clusterIPs"]:
            caller.await_replies({"one"}, address)
    # The security group admits NodePorts for load balancers, but the node serves no other Service there.
    port = services.create("plain", type="NodePort", selector={"role": "web"})["ports"][0]["nodePort"]
    subnet = json.loads(kubectl("get kuryrnode node1 -o jsonpath={.spec.uplink.subnets[0]}"))
    assert [visitor.replies(subnet[it], port) for it in ("address", "forwardingAddress")] == [{"none"}, {"none"}]


def test_nodes_with_kube_proxy_are_members_and_enforce_source_ranges(services, outside, undo):
    for name in NODES:
        undo.callback(sh, name, "/lab/guest/kube-proxy stop")
        sh(name, "/lab/guest/kube-proxy start iptables")
    services.backend("one", script=TELL_THE_CLIENT)
    address = publish(services, externalTrafficPolicy="Local")
    await_nodes(services, "node1")
    outside.await_replies({CLIENT}, address)
    services.change(loadBalancerSourceRanges=["198.51.100.0/24"], externalTrafficPolicy="Cluster")
    await_nodes(services)
    assert outside.replies(address, times=4) == {"none"}


def test_pods_and_nodes_call_the_public_address_as_they_call_the_cluster_ip(pods, services):
    services.backend("one", script=TELL_THE_CLIENT)
    client = pods.start("client", "node2")
    address = publish(services, ports=TCP_AND_UDP, loadBalancerSourceRanges=["198.51.100.0/24"])
    assert pods.get("web", "service")["status"]["loadBalancer"]["ingress"] == [{"ip": address, "ipMode": "VIP"}]
    for caller in client, pods.running("one"):
        for protocol in "TCP", "UDP":
            caller.await_replies({caller.addresses[0]}, address, 80, protocol)
    assert "none" not in node("node2").replies(address)
    assert kuryrctl(f"policy check {pods.namespace}/client {address} 80")[0] == 0


def test_the_pods_are_the_members_on_request_and_the_change_loses_no_call(pods, services, outside):
    services.backend("one", script=TELL_THE_CLIENT)
    address = publish(services)
    await_nodes(services)
    with steady_calls((outside, address, 80)):
        services.change(allocateLoadBalancerNodePorts=False)
        services.await_members(pods.running("one").addresses[0])
        assert outside.replies(address) == {CLIENT}
        services.change(allocateLoadBalancerNodePorts=True)
        await_nodes(services)

    services.change(allocateLoadBalancerNodePorts=False, loadBalancerSourceRanges=["198.51.100.0/24"])
    services.await_event("FieldNotHonoured", "allocateLoadBalancerNodePorts")
    services.await_members(pods.running("one").addresses[0])
    assert (outside.replies(address), floating_ip(address)["port_id"], services.ingress()) == ({"none"}, None, [])
    services.change(allocateLoadBalancerNodePorts=True, loadBalancerSourceRanges=[f"{CLIENT}/32"])
    assert address_of(services) == address
    outside.await_replies(set(map(forwarding_address, NODES)), address)
