"""What a node does when it cannot run the socket hooks, when its table is full, and when its daemon stays down."""

import json

import pytest
from support.lab import SERVICES, attempt, kubectl, kuryrctl, sh, until, write
from support.services import NEIGHBOUR, NO_LOAD_BALANCER, NODE_ADDRESSES, node_services

pytestmark = pytest.mark.services
DAEMON = SERVICES["node2"]


def pins():
    return sh("node2", "ls /sys/fs/bpf/kuryr").split()


def serves_through_octavia(pods, services):
    """Checks that the node has no hooks, and that cluster IPs and NodePorts work all the same."""
    services.backend("one")
    spec = services.create(type="NodePort")
    pods.start("client", "node2").await_replies({"one"}, spec["clusterIP"])
    NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES["node2"][0], spec["ports"][0]["nodePort"])
    assert not node_services("node2")["clusterIPs"]
    assert node_services("node2")["trouble"] in kubectl("get events -A --field-selector reason=ServicesNotServed")


def test_a_daemon_that_may_not_load_the_hooks_says_so_and_leaves_cluster_ips_to_octavia(pods, services, undo):
    drop_in = "/run/systemd/system/kuryr-daemon.service.d/no-bpf.conf"
    undo.callback(DAEMON.restart)
    undo.callback(sh, "node2", f"rm {drop_in}; systemctl daemon-reload")
    write("node2", drop_in, "[Service]\nSystemCallFilter=~bpf\n")
    sh("node2", "systemctl daemon-reload")
    DAEMON.restart()
    until(lambda: "system call bpf" in (node_services("node2").get("trouble") or ""), "the report")
    serves_through_octavia(pods, services)
    assert pins() == []
    code, output = kuryrctl("doctor", "node2")
    assert (code, [it["subject"] for it in output["daemon"] if it["verdict"] == "failed"]) == (3, ["Socket hooks"])


def test_a_daemon_that_may_not_read_services_falls_back_and_recovers_by_itself(pods, services, undo):
    restore = "kuryrctl manifests --rbac-only | kubectl apply -f -"
    undo.callback(sh, "control", restore)
    role = json.loads(kubectl("get clusterrole kuryr:daemon -o json"))
    role["rules"] = [it for it in role["rules"] if "endpointslices" not in it["resources"]]
    kubectl("replace -f -", json.dumps(role))
    DAEMON.systemctl("restart")
    until(lambda: "kuryrctl manifests" in (node_services("node2").get("trouble") or ""), "the report")
    serves_through_octavia(pods, services)
    assert pins() == []
    sh("control", restore)
    until(lambda: node_services("node2") == {"clusterIPs": True, "loadBalancers": True}, "the node to serve Services")


def test_the_maps_grow_and_a_full_table_leaves_out_only_the_largest_service(pods, services, configure):
    configure("node2", "[cni_daemon]\nmax_service_backends = 2500")
    services.backend("one")
    client, small = pods.start("client", "node2"), services.create(metadata=NO_LOAD_BALANCER)["clusterIP"]
    client.await_replies({"one"}, small)

    def add(name, ports):
        each = [{"name": f"p{port}", "port": port, "targetPort": 8080} for port in range(1, ports + 1)]
        return services.create(name, NO_LOAD_BALANCER, selector={"role": "big"}, ports=each)["clusterIP"]

    for number in range(20):
        services.backend(
            f"big-{number}", role="big", script="exec socat TCP-LISTEN:8080,fork,reuseaddr EXEC:'echo big'"
        )
    pods.kubectl("wait --for condition=Ready pods --all --timeout 170s")
    before, largest = pins(), add("largest", 90)
    client.await_replies({"big"}, largest)
    until(lambda: pins() != before and len(pins()) == len(before), "larger maps")
    other = add("other", 80)
    services.await_event("ServiceTableFull", "max_service_backends")
    assert [client.replies(it) for it in (small, other, largest)] == [{"one"}, {"big"}, {"none"}]
    pods.kubectl("delete service other")
    client.await_replies({"big"}, largest)


def test_deleted_hooks_come_back(pods, services):
    services.backend("one")
    client, address = pods.start("client", "node2"), services.create(metadata=NO_LOAD_BALANCER)["clusterIP"]
    client.await_replies({"one"}, address)
    sh("node2", "rm -r /sys/fs/bpf/kuryr")
    until(lambda: attempt("node2", "ls /sys/fs/bpf/kuryr/connect4-*").returncode == 0, "new hooks")
    client.await_replies({"one"}, address)


def test_a_daemon_that_stays_down_leaves_what_it_can_to_the_load_balancers(pods, services):
    services.backend("old")
    client, address = pods.start("client", "node2"), services.create()["clusterIP"]
    alone = services.create("alone", NO_LOAD_BALANCER, selector={"role": "web"})["clusterIP"]
    client.await_replies({"old"}, alone)
    DAEMON.systemctl("stop")
    services.backend("new")
    pods.kubectl("label pod old role-")
    client.await_replies({"new"}, address)
    assert client.replies(alone) == {"old"}
