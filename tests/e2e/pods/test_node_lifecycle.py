"""Nodes that are cordoned, die or reboot."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools
from support.lab import SERVICES, kubectl, leftovers, neutron, reboot, sh, until, vm
from support.pods import Host, RunningPing
from support.pools import ports_in_use
from support.sandbox import Sandbox, cni
from support.services import node_interface

TAINT = "node.kubernetes.io/out-of-service"


def ports_on(host):
    """Returns only Kuryr's ports, because the router's gateway port may be bound to the node too."""
    owners = "device_owner=compute:kuryr&device_owner=compute:kuryr-node"
    return {port["id"] for port in neutron(f"ports?binding:host_id={host}&{owners}")["ports"]}


@pytest.mark.recovery
def test_a_cordon_drains_the_pool_and_still_serves_a_pod(pods, undo):
    server = pods.start("server")
    undo.callback(kubectl, "uncordon node1")
    kubectl("cordon node1")
    needed = {pods.interface("server")["port_id"], node_interface("node1")["port"]}
    until(lambda: ports_on("node1") == needed, "the idle ports to go")
    assert pods.start("of-a-daemon-set").echoes(server.addresses[0]) and len(pools.listed("node2")) >= 2
    kubectl("uncordon node1")
    pools.settle()


@pytest.mark.recovery
def test_the_out_of_service_taint_frees_a_dead_nodes_ports(pods):
    pods.start("victim")
    pools.await_rest()
    before = ports_on("node1")
    sh("node1", "systemctl stop kubelet kuryr-daemon containerd")
    try:
        kubectl("wait --for condition=Ready=Unknown node/node1 --timeout 120s")
        assert ports_on("node1") == before
        kubectl(f"taint node node1 {TAINT}=nodeshutdown:NoExecute")
        until(lambda: not ports_on("node1"), "the node's ports to go")
    finally:
        reboot("node1")
        kubectl(f"taint node node1 {TAINT}- || true")
    until(lambda: node_interface("node1").get("port") in ports_on("node1"), "the node's new port")
    pools.settle()
    assert pods.start("client", "node2").echoes(pods.start("again").addresses[0])


@pytest.mark.recovery
@pools.WITH_AND_WITHOUT
def test_after_a_reboot_dead_bridge_ports_go_and_pods_come_back(pods, pooled):
    client, before = pods.start("client", "node2"), pods.start("stays")
    pods.start("goes")
    kept, dead = (f"tap{pods.interface(name)['port_id'][:11]}" for name in ("stays", "goes"))
    sh(
        "node1",
        "systemctl stop kubelet; ovs-vsctl add-port br-int tapofavm -- set interface tapofavm external_ids:vm-uuid=vm",
    )
    pods.delete("goes")
    reboot("node1")
    until(lambda: client.echoes(before.addresses[0], 1), "the pod to be back on its address")
    rows = "ovs-vsctl --bare --columns name find interface"
    until(lambda: sh("node1", f"{rows} ofport=-1").split() == ["tapofavm"], "the dead bridge ports to go")
    assert kept in leftovers("node1") and (pooled or dead not in leftovers("node1"))
    sh("node1", "ovs-vsctl del-port tapofavm")


@pytest.mark.recovery
def test_calls_finish_although_the_daemon_is_killed_in_them(pods, undo):
    server, client = pods.start("server"), pods.start("client")
    sandbox = Sandbox(undo, pods, "web", pods.create_without_sandbox("web"))
    pods.interface("web")
    with RunningPing(client, server.addresses[0]), ThreadPoolExecutor() as background:
        for pause in 0.01, 0.03, 0.06, 0.1:
            for command in "ADD", "DEL":
                call = background.submit(sandbox.call, command)
                sh("node1", f"sleep {pause}; systemctl kill -s KILL kuryr-daemon; systemctl restart kuryr-daemon")
                assert "code" not in (call.result() or {})
                assert sandbox.pings(server.addresses[0]) == (command == "ADD")
    assert len(ports_in_use()) == 3
    SERVICES["node1"].restart()


def test_cleanup_never_touches_a_vms_tap(pods, undo):
    undo.callback(vm, "remove", "guest", "node1")
    guest = Host("node1", "ip netns exec guest", vm("add", "guest", "node1"))
    (port,) = neutron("ports?name=guest")["ports"]
    client = pods.start("client")
    # Even the daemon's own attachment file may be wrong.
    forgery = f'.wiring.port = "{port["id"]}" | .container_id = "forged"'
    sh("node1", f"cd /run/kuryr/attachments; jq '{forgery}' *.json >../forged; mv ../forged tap{port['id'][:11]}.json")
    SERVICES["node1"].restart()
    assert cni("DEL", CONTAINERID="forged", IFNAME="eth0") is None
    assert cni("GC", {"cni.dev/valid-attachments": []}) is None
    assert client.pings(guest.addresses[0]) and len(sh("node1", "ls /run/kuryr/attachments").split()) == 1
