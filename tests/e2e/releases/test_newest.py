"""What is particular to the newest release. `make test-newest` runs this with the tests in every-feature.txt."""

import pytest
from support.lab import CONTROLLER, SERVICES, SHARE, attempt, ids, kuryrctl, neutron, octavia, sh, until, vm
from support.pods import Host
from support.services import DUAL

pytestmark = pytest.mark.releases


@pytest.fixture(autouse=True)
def newest():
    assert (SHARE / "release").read_text().strip() == "newest", "this needs a lab booted with LAB_RELEASE=newest"


def findings(subject):
    return [it for it in kuryrctl("doctor")[1]["controller"] if it["subject"] == subject]


def test_status_never_fails_while_the_daemon_or_open_vswitch_restarts(pods, undo):
    """containerd 2 calls STATUS all the time, and one failure makes the node NotReady. This test makes those calls."""
    config = '{"cniVersion": "1.1.0", "name": "kuryr", "type": "kuryr-cni"}'
    status = f"echo '{config}' | CNI_COMMAND=STATUS /opt/cni/bin/kuryr-cni"
    Host("node1", "", []).spawn(undo, "status", f"while sleep 0.1; do {status} && echo ready || echo failed; done")
    server, client = pods.start("server"), pods.start("client", "node2")

    def answers():
        return sh("node1", "cat /run/status.log").splitlines()

    for restart in "kuryr-daemon", "ovsdb-server", "openvswitch-switch":
        sh("node1", f"systemctl restart {restart}; /lab/guest/underlay 11")
        SERVICES["node1"].await_ready()
        before = len(answers())
        until(lambda before=before: len(answers()) > before + 3, "further calls")
        until(lambda: client.echoes(server.addresses[0], 1), f"traffic after the restart of {restart}")
    assert set(answers()) == {"ready"}


def test_a_load_balancer_serves_both_families_and_doctor_knows(pods, services):
    services.backend("one")
    client = services.load_balancer_client()
    for address in services.create(**DUAL)["clusterIPs"]:
        client.await_replies({"one"}, address)
    assert pods.events() == []
    assert [it["verdict"] for it in findings("Dual stack")] == ["ok"]


@pytest.fixture
def flat(create, undo):
    """Makes a flat network that node1 has. Returns a function that puts it on the pods' router."""
    before = attempt("node1", "ovs-vsctl get open . external_ids:ovn-bridge-mappings").stdout.strip('"\n')
    mappings = "ovs-vsctl set open . external_ids:ovn-bridge-mappings"
    undo.callback(sh, "node1", f"""{mappings}='"{before}"'; ovs-vsctl del-br br-flat""")
    after = ",".join(filter(None, [before, "flat:br-flat"]))
    sh("node1", f"""ovs-vsctl add-br br-flat -- set bridge br-flat datapath_type=netdev; {mappings}='"{after}"'""")
    network = create("network", name="flat", **{"provider:network_type": "flat", "provider:physical_network": "flat"})
    subnet = create(
        "subnet", name="flat", network_id=network["id"], cidr="10.82.0.0/24", ip_version=4, enable_dhcp=False
    )

    def route():
        interface = {"subnet_id": subnet["id"]}
        neutron(f"routers/{ids()['ROUTER']}/add_router_interface", "PUT", interface)
        undo.callback(neutron, f"routers/{ids()['ROUTER']}/remove_router_interface", "PUT", interface)

    return route


def vm_on_flat(undo):
    undo.callback(vm, "remove", "vm", "node1")
    return Host(
        "node1", "ip netns exec vm", vm("add", "vm", "node1", "--network", "flat", "--security-group", "kuryr-sg")
    )


def test_a_flat_network_that_joins_the_router_is_served_from_the_next_member_on_and_through_a_scale_down(
    flat, pods, services, undo
):
    services.backend("one")
    one, address = pods.running("one").addresses[0], services.create()["clusterIP"]
    services.await_members(one)
    flat()
    machine = vm_on_flat(undo)
    machine.await_replies({"one"}, one, 8080)
    assert machine.replies(address) == {"none"}
    services.backend("two")
    machine.await_replies({"one", "two"}, address)
    pods.kubectl("delete pod two")
    services.await_members(one)
    machine.await_replies({"one"}, address)
    assert findings("Members' network") == []


def test_doctor_warns_of_members_on_a_flat_network_whose_removal_ends_the_service_there(
    flat, pods, services, configure, undo
):
    flat()
    machine = vm_on_flat(undo)
    configure("control", "[neutron_defaults]\npod_subnet = flat\n[octavia_defaults]\nmember_mode = L2", restart=False)
    (finding,) = findings("Members' network")
    assert finding["verdict"] == "warning" and "member_mode = L3" in finding["detail"]

    services.backend("one")
    one, address = pods.running("one").addresses[0], services.create()["clusterIP"]
    services.await_members(one)
    machine.await_replies({"one"}, address)
    # We add and remove one member as that configuration would, which spares moving all pods to another network.
    CONTROLLER.systemctl("stop")
    (pool,) = services.children("pools")
    (subnet,) = neutron("subnets?name=flat")["subnets"]
    member = {"address": "10.82.0.250", "protocol_port": 8080, "subnet_id": subnet["id"]}
    member = octavia(f"pools/{pool['id']}/members", "POST", {"member": member})["member"]
    until(lambda: services.load_balancers()[0]["provisioning_status"] == "ACTIVE", "the member")
    octavia(f"pools/{pool['id']}/members/{member['id']}", "DELETE")
    until(lambda: machine.replies(address, times=6) == {"none"}, "the provider to leave the network")
    configure("control", "")
