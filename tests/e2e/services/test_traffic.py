"""One Service, called on each of its addresses. The other files here go into the details."""

from support.lab import NODES, until
from support.published import await_nodes
from support.services import NEIGHBOUR, NO_LOAD_BALANCER, NODE_ADDRESSES, TCP_AND_UDP, node


def test_a_service_answers_tcp_and_udp_on_its_cluster_ip_node_ports_and_floating_ip(pods, services, outside):
    services.backend("one")
    spec = services.create(type="LoadBalancer", ports=TCP_AND_UDP)
    client = pods.start("client", "node2")
    (floating_ip,) = until(services.ingress, "a floating IP")
    await_nodes(services)
    for port in spec["ports"]:
        for caller in client, node("node2"):
            caller.await_replies({"one"}, spec["clusterIP"], 80, port["protocol"])
        client.await_replies({"one"}, NODE_ADDRESSES["node1"][0], port["nodePort"], port["protocol"])
        outside.await_replies({"one"}, floating_ip, 80, port["protocol"])
        for name in NODES:
            NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES[name][0], port["nodePort"], port["protocol"])
    assert pods.events() == []


def test_a_node_serves_a_cluster_ip_that_has_no_load_balancer(pods, services):
    services.backend("one")
    client, address = pods.start("client", "node2"), services.create(metadata=NO_LOAD_BALANCER)["clusterIP"]
    client.await_replies({"one"}, address)
    assert (services.status(), services.load_balancers()) == ({}, [])
