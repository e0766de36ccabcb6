"""vhost-user ports on a node whose Open vSwitch runs DPDK, with testpmd as the pod's application."""

import json

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem
from support.lab import SERVICES, attempt, sh, until
from support.pods import MTU

# A warm port or a node's own port would have been bound before node2 had DPDK.
pytestmark = [pytest.mark.bindings, pytest.mark.without("pools", "services"), pytest.mark.usefixtures("dpdk")]
# ML2/OVN always answers `server`, and so does ML2/OVS with any Open vSwitch since 2.6.
AS_CLIENT = {
    "service": "neutron",
    "match": r"\w+ /v2.0/ports",
    "action": "rewrite",
    "old": '"server"',
    "new": '"client"',
}


@pytest.fixture(scope="module")
def dpdk():
    def switch(position):
        sh("node2", f"/lab/guest/dpdk {position}")
        SERVICES["node2"].restart()

    switch("on")
    yield
    switch("off")


def run_testpmd(host, undo, socket, mac, mode):
    device = f"net_virtio_user0,path={socket},mac={mac},server={int(mode == 'server')}"
    memory = "--no-huge -m 256 --no-pci --no-shconf --lcores '(0,1)@0'"
    # Without a period it waits for a key, and ends at once when there is no input.
    forwarding = "--forward-mode icmpecho --total-num-mbufs 4096 --stats-period 60"
    host.spawn(undo, "testpmd", f"exec dpdk-testpmd {memory} --vdev {device} -- {forwarding}")


@pytest.mark.parametrize(
    ("mode", "kind", "directory"),
    # A socket can be moved only within the file system where Open vSwitch made it.
    [("server", "dpdkvhostuserclient", "/var/cni/vhostuser"), ("client", "dpdkvhostuser", "/run/openvswitch/pods")],
    ids=["server", "client"],
)
def test_testpmd_answers_over_vhost_user(pods, faults, configure, undo, mode, kind, directory):
    if mode == "client":
        faults.inject(AS_CLIENT)
        configure("node2", f"[vhostuser]\nmount_point = {directory}")
    caller, fast = pods.start("caller"), pods.start("fast", "node2")
    port = pods.only_port("fast")
    name = f"vhu{port['id'][:11]}"
    assert port["binding:vif_type"] == "vhostuser"
    assert sh("node2", f"ovs-vsctl get interface {name} type") == kind
    assert [link["ifname"] for link in json.loads(fast.run("ip -j link")) if link["link_type"] == "ether"] == []
    told = json.loads(sh("node2", f"cat {directory}/*-eth0"))
    assert told.items() >= {"vhostname": name, "vhostmac": port["mac_address"], "mode": mode}.items()

    run_testpmd(fast, undo, f"{directory}/{name}", told["vhostmac"], mode)
    until(lambda: caller.pings(fast.addresses[0], MTU), "testpmd to answer")
    assert_kuryrctl_finds_no_problem(pods, "fast", "node2")

    # It polls without a pause, and takes a whole CPU.
    sh("node2", "systemctl stop testpmd")
    pods.delete("fast")
    until(lambda: attempt("node2", f"ovs-vsctl port-to-br {name}").returncode, "the bridge port to go")
    until(lambda: not sh("node2", f"ls -A {directory}"), "the file and the socket to go")
