"""Traffic on warm ports, with the pool sizes that Kuryr ships."""

from support import pools
from support.bindings import assert_traffic
from support.lab import NODES, until


def test_pods_carry_traffic_on_ports_that_were_plugged_before_them_and_give_them_back(pods):
    warm = {node: pools.listed(node) for node in NODES}
    assert_traffic(*(pods.start(node, node) for node in NODES))
    ports = {node: pods.interface(node)["port_id"] for node in NODES}
    assert all(ports[node] in warm[node] for node in NODES)

    port = ports["node1"]
    pods.delete("node1")
    used = warm["node1"][port]["generation"]
    until(lambda: pools.pool()["status"]["ports"].get(port, 0) > used, "the port to be plugged again")
    heir = pods.start("heir")
    assert pods.interface("heir")["port_id"] in warm["node1"]
    assert_traffic(heir, pods.running("node2"))
