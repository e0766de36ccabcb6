"""One Service, called on each of its addresses. The other files here go into the details."""

from support.lab import NODES, until
from support.pods import Host
from support.services import NODE_ADDRESSES


def test_a_service_answers_tcp_and_udp_on_its_cluster_ip_node_ports_and_floating_ip(pods, services, outside):
    services.backend("one")
    ports = [{"name": it.lower(), "port": 80, "targetPort": 8080, "protocol": it} for it in ("TCP", "UDP")]
    spec = services.create(type="LoadBalancer", ports=ports)
    client, neighbour = pods.start("client", "node2"), Host("control", "", [])
    (floating_ip,) = until(services.ingress, "a floating IP")
    services.await_members(pods.running("one").addresses[0])
    for port in spec["ports"]:
        client.await_replies({"one"}, spec["clusterIP"], 80, port["protocol"])
        outside.await_replies({"one"}, floating_ip, 80, port["protocol"])
        for name in NODES:
            neighbour.await_replies({"one"}, NODE_ADDRESSES[name][0], port["nodePort"], port["protocol"])
    assert pods.events() == []
