"""No call fails while an ordinary Deployment rolls out or shrinks."""

import pytest
from support.lab import SERVICES
from support.rollouts import Deployment, steady_calls
from support.services import NEIGHBOUR, NODE_ADDRESSES, node, octavia_stopped

pytestmark = pytest.mark.services


def test_ten_rolling_updates_and_a_scale_down_lose_no_call_with_octavia_stopped_and_daemons_restarting(pods, services):
    web, client = Deployment(pods, 20), pods.start("client", "node2")
    with octavia_stopped():
        spec = services.create(type="NodePort")
        address, port = spec["clusterIP"], spec["ports"][0]["nodePort"]
        calls = [(client, address, 80), (node("node1"), address, 80), (client, NODE_ADDRESSES["node1"][0], port)]
        generations = []
        with steady_calls(*calls, *((NEIGHBOUR, it[0], port) for it in NODE_ADDRESSES.values())) as replies:
            for round_ in range(10):
                old = web.names()
                web.restart()
                if round_ % 3 == 1:
                    pods.kubectl(f"wait --for jsonpath={{.status.updatedReplicas}} deployment/{web.name}")
                    for name in NODE_ADDRESSES:
                        SERVICES[name].restart()
                generations.append(web.finish())
                assert generations[-1].isdisjoint(old)
            pods.kubectl("scale deployment/web --replicas 3")
            web.finish()
    assert all(names & replies for names in generations)
