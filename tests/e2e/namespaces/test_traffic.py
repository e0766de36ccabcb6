"""Traffic to and from a namespace's own network. test_namespaces.py goes into the details."""

from ipaddress import ip_address, ip_network

import pytest
from support import pools
from support.bindings import assert_traffic
from support.lab import until
from support.policies import PER_NAMESPACE, namespace_networks
from support.services import node


@pytest.mark.without("pools")
def test_a_pod_on_its_namespaces_network_reaches_the_shared_network_and_is_reached_by_a_node(pods, configure):
    """This setting ends the pools of the shared network, so the test starts without them and has small ones."""
    shared = pods.start("shared", "node2")
    configure("control", PER_NAMESPACE + pools.SMALL)
    own = pods.start("own")
    network = namespace_networks()[pods.get(pods.namespace, "namespace")["metadata"]["uid"]]
    assert pods.only_port("own")["network_id"] == network["id"]
    for address, prefix in zip(own.addresses, ("10.128.0.0/14", "fd00:128::/48"), strict=True):
        assert ip_address(address) in ip_network(prefix)
        until(lambda address=address: node("node2").echoes(address, 1), f"node2 to reach {address}")
    assert_traffic(own, shared)
