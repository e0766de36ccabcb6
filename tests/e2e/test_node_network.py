"""The node on the pod network, and kube-proxy through it."""

import pytest
from lab import CONTROLLER, NODES, SERVICES, kubectl, neutron, sh, until
from pods import SERVE, Host, RunningPing
from services import NODE_ADDRESSES, answer, api_service_withheld, node, uplink

pytestmark = pytest.mark.services
NEIGHBOUR = Host("control", "", [])


def reaches_the_api(pod):
    return pod.attempt("curl -fs -m 2 --cacert /lab/share/pki/ca.crt https://10.96.0.1/livez").stdout == "ok"


def test_nodes_reach_pods_and_pods_reach_only_what_is_published(pods, services):
    services.backend("probed", container={"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}})
    pods.kubectl("wait --for condition=Ready pod/probed --timeout 90s")
    pod = pods.start("web")
    for name in NODES:
        assert all(node(name).echoes(address) for address in pod.addresses)
    own = sh("node1", "ip -j -4 address show kuryr0 | jq -r '.[0].addr_info[0].local'")
    assert pod.pings(own)
    assert pod.attempt(f"socat -u /dev/null TCP:{own}:10250,connect-timeout=2").returncode != 0
    until(lambda: reaches_the_api(pod), "default/kubernetes")
    with RunningPing(node("node2"), pod.addresses[0]):
        for service in SERVICES.values():
            service.restart()


def test_the_nodes_side_is_mended(pods, services):
    pod = pods.start("web", "node2")
    for damage in "nft delete table inet kuryr", "ip link delete kuryr0", "ovs-vsctl del-port kuryr0-br":
        sh("node1", damage)
        until(lambda: "inet kuryr" in sh("node1", "nft list tables"), "the table")
        until(lambda: node("node1").pings(pod.addresses[0]), f"the node to recover from {damage}")


def test_a_nodes_port_that_is_deleted_or_disabled_is_mended(pods, services, configure):
    configure("control", "[octavia_defaults]\ndrift_check_interval = 3600")
    pod, old = pods.start("web", "node2"), uplink("node1")["port"]
    neutron(f"ports/{old}", "DELETE")
    until(lambda: uplink("node1").get("port") not in (None, old), "a new port")
    until(lambda: node("node1").pings(pod.addresses[0]), "the new port to work")
    assert old in kubectl("get events -A --field-selector reason=NodeNotConnected")
    configure("control", "[octavia_defaults]\ndrift_check_interval = 3")
    path = f"ports/{uplink('node1')['port']}"
    neutron(path, "PUT", {"port": {"admin_state_up": False}})
    until(lambda: neutron(path)["port"]["admin_state_up"], "the port to be enabled")
    until(lambda: node("node1").pings(pod.addresses[0]), "it to work again")


def test_a_host_network_process_is_a_backend(pods, services):
    services.backend("on-host", script=answer("on-host", 18080), hostNetwork=True)
    spec = services.create(
        type="NodePort", ipFamilyPolicy="RequireDualStack", ports=[{"port": 80, "targetPort": 18080}]
    )
    for caller in pods.start("near"), pods.start("far", "node2"), *map(node, NODES):
        for address in spec["clusterIPs"]:
            caller.hears({"on-host"}, address)
    for name in NODES:
        NEIGHBOUR.hears({"on-host"}, NODE_ADDRESSES[name][0], spec["ports"][0]["nodePort"])


def test_a_host_port_leads_to_its_pod(pods, services):
    services.backend("one", container={"ports": [{"containerPort": 8080, "hostPort": 18081}]})
    for caller in NEIGHBOUR, node("node1"):
        for address in NODE_ADDRESSES["node1"]:
            caller.hears({"one"}, address, 18081)


def test_a_pod_reaches_the_public_network_through_the_router(pods, services, outside, undo):
    outside.spawn(undo, "outside", SERVE)
    for name in NODES:
        pod = pods.start(name, name)
        until(lambda pod=pod: pod.echoes(outside.addresses[0]), f"a pod on {name} to get out")


@pytest.mark.parametrize("mode", ["nftables", "iptables"])
def test_with_octavia_stopped_kube_proxy_serves(pods, services, undo, mode):
    early = pods.start("early", "node2")
    undo.callback(until, lambda: not any(uplink(name)["kubeProxy"] for name in NODES), "kube-proxy to be missed")
    for name in NODES:
        undo.callback(sh, name, "/lab/guest/kube-proxy stop")
        sh(name, f"/lab/guest/kube-proxy start {mode}")
    undo.callback(CONTROLLER.restart)
    undo.callback(sh, "control", "/lab/guest/octavia start")
    if mode == "nftables":
        # As on a cloud that never had Octavia. In the other mode the API's balancer outlives it.
        with api_service_withheld():
            sh("control", "systemctl stop octavia")
    sh("control", "systemctl stop octavia")
    CONTROLLER.restart()
    services.backend("one")
    services.backend("two", "node2")
    spec = services.create(type="NodePort", ipFamilyPolicy="RequireDualStack")
    services.start_dns()
    for caller in early, pods.start("client"), pods.running("one"), node("node1"):
        for address in spec["clusterIPs"]:
            caller.hears({"one", "two"}, address)
        assert reaches_the_api(caller)
    assert pods.kubectl("exec client -- socat -u TCP:web:80 -") in ("one", "two")
    port = spec["ports"][0]["nodePort"]
    for name in NODES:
        NEIGHBOUR.hears({"one", "two"}, NODE_ADDRESSES[name][0], port)
        assert str(port) not in sh(name, "nft list table inet kuryr")
    assert "Services do not" not in CONTROLLER.show("StatusText")
    assert services.record() == {}
    # For the check that nothing is left.
    pods.kubectl("delete services --all")
    sh("control", "/lab/guest/octavia start")
