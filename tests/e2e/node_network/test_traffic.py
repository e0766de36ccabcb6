"""Each path between a node and a pod. test_node_network.py goes into the details."""

from support.lab import NODES, until
from support.pods import SERVE, Host
from support.services import NODE_ADDRESSES, node


def test_probes_nodes_and_a_host_port_reach_a_pod_which_reaches_the_api_and_the_outside(pods, services, outside, undo):
    container = {
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "ports": [{"containerPort": 8080, "hostPort": 18081}],
    }
    services.backend("one", container=container)
    pods.kubectl("wait --for condition=Ready pod/one --timeout 90s")
    pod = pods.running("one")
    for name in NODES:
        for address in pod.addresses:
            node(name).await_replies({"one"}, address, 8080)
    for address in NODE_ADDRESSES["node1"]:
        Host("control", "", []).await_replies({"one"}, address, 18081)

    call_the_api = "curl -fs -m 2 --cacert /lab/share/pki/ca.crt https://10.96.0.1/livez"
    until(lambda: pod.attempt(call_the_api).stdout == "ok", "default/kubernetes to answer")
    outside.spawn(undo, "outside", SERVE)
    until(lambda: pod.echoes(outside.addresses[0]), "the public network to answer")
