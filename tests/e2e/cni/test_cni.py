"""kuryr-cni and kuryr-daemon, called as runtimes call them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.lab import CONTROLLER, SERVICES, attempt, kubectl, leftovers, sh, until, vm, write
from support.pods import Host, RunningPing
from support.sandbox import Sandbox, cni

DAEMON = SERVICES["node1"]
LET_TWO_MINUTES_PASS = "touch -d '2 minutes ago' /run/kuryr/heartbeat"


@pytest.fixture
def sandboxes(pods, undo):
    """Makes sandboxes for one pod on node1, which has a port and which kubelet leaves alone."""
    uid, made = pods.create_without_sandbox("web"), []

    def make(interface="eth0", with_uid=True):
        made.append(Sandbox(undo, pods, "web", uid if with_uid else None, interface))
        return made[-1]

    yield make
    DAEMON.systemctl("start")
    for sandbox in made:
        sandbox.call("DEL")


@pytest.fixture
def paused_ovn(undo):
    """Pauses ovn-controller, so that ADD plugs an on-demand port and then waits. Returns a function that resumes it."""

    def resume():
        sh("node1", "systemctl kill -s CONT ovn-controller")

    undo.callback(resume)
    sh("node1", "systemctl kill -s STOP ovn-controller")
    return resume


def plugged():
    until(lambda: len(leftovers("node1")) == 3, "the bridge port, the link and the attachment file")


def test_each_version_gets_a_result_in_its_own_form(sandboxes):
    sandbox = sandboxes()
    for version in "0.3.1", "0.4.0", "1.0.0", "1.1.0":
        config = {"cniVersion": version}
        result = sandbox.add(config)
        assert result["cniVersion"] == version
        assert [entry.get("version") for entry in result["ips"]] == (["4", "6"] if version < "1" else [None, None])
        checked = sandbox.call("CHECK", {**config, "prevResult": result})
        assert checked["code"] == 1 if version == "0.3.1" else checked is None
        assert sandbox.call("DEL", config) is None
        assert leftovers("node1") == []


def test_check_finds_each_kind_of_damage_and_add_repairs_it(sandboxes):
    sandbox = sandboxes()
    tap = sandbox.add()["interfaces"][0]["name"]
    for damage, complaint in [
        (f"{sandbox.prefix} ip -4 address flush dev eth0", "lacks the address"),
        (f"{sandbox.prefix} ip -6 route delete default", "lacks the route to ::/0"),
        (f"ip link set {tap} down", "is down"),
        (f"ovs-vsctl del-port {tap}", "is missing"),
    ]:
        result = sandbox.add()
        assert sandbox.call("CHECK", {"prevResult": result}) is None
        sh("node1", damage)
        assert complaint in sandbox.call("CHECK", {"prevResult": result})["msg"]


def test_gc_removes_only_unlisted_attachments_of_its_own_network(pods, sandboxes, undo):
    undo.callback(vm, "remove", "vm", "node1")
    guest = Host("node1", "ip netns exec vm", vm("add", "vm", "node1"))
    other, sandbox = pods.start("other"), sandboxes()
    sandbox.add()
    assert cni("GC", {"cni.dev/valid-attachments": [{"containerID": sandbox.id, "ifname": "eth0"}]}) is None
    assert sandbox.pings(other.addresses[0])
    # As CRI-O sends it at each start to every network but its default one.
    for nothing in None, []:
        assert cni("GC", {"cni.dev/valid-attachments": nothing}) is None
        assert sandbox.pings(other.addresses[0])
    assert cni("GC", {"cni.dev/valid-attachments": [{"containerID": "another", "ifname": "eth0"}]}) is None
    assert sandbox.attempt("ip link show eth0").returncode != 0
    assert len(leftovers("node1")) == 3 and guest.pings(other.addresses[0])


@pytest.mark.slow
def test_gc_removes_what_is_dead_and_carries_on_past_a_failure(sandboxes, undo):
    sandbox, last = sandboxes(), "tapffffffff-ff"
    tap = sandbox.add()["interfaces"][0]["name"]
    attachment = f"/run/kuryr/attachments/{tap}.json"
    undo.callback(sh, "node1", f"ovs-vsctl --if-exists del-port {last}")
    sh("node1", f"rm {attachment}; mkdir {attachment}; ip link delete {tap}")
    try:
        sh("node1", f"ovs-vsctl add-port br-int {last} -- set interface {last} external_ids:vm-uuid=kuryr")
        assert "Cannot write" in cni("GC", {"cni.dev/valid-attachments": None})["msg"]
        until(lambda: leftovers("node1") == [f"{tap}.json"], "both bridge ports to go")
    finally:
        sh("node1", f"rmdir {attachment}")


@pytest.mark.slow
def test_status_holds_while_the_daemon_or_ovsdb_is_away_for_a_moment(undo):
    undo.callback(DAEMON.await_ready)
    undo.callback(DAEMON.systemctl, "start")
    until(lambda: attempt("node1", "test -e /run/kuryr/heartbeat").returncode == 0, "the daemon to serve")
    DAEMON.systemctl("stop")
    assert cni("STATUS") is None
    # This one cannot reach OVSDB, as while Open vSwitch restarts.
    undo.callback(sh, "node1", "systemctl stop without-ovsdb")
    absent = "OS_OS_VIF_OVS__OVSDB_CONNECTION=unix:/run/absent.sock"
    sh("node1", f"systemd-run -q --collect -u without-ovsdb -E {absent} kuryr-daemon")
    until(lambda: "absent.sock" in DAEMON.probe("ready"), "the daemon to miss OVSDB")
    assert cni("STATUS") is None
    sh("node1", LET_TWO_MINUTES_PASS)
    until(lambda: "Open vSwitch" in cni("STATUS")["msg"], "STATUS to name the obstacle")


def test_status_and_the_cni_configuration_wait_until_the_daemon_can_serve(configure):
    conflist = "/etc/cni/net.d/10-kuryr.conflist"
    assert cni("STATUS") is None
    DAEMON.systemctl("stop")
    sh("node1", LET_TWO_MINUTES_PASS)
    assert cni("STATUS")["code"] == 50
    sh("node1", f"rm {conflist}")
    configure("node1", "[neutron_defaults]\novs_bridge = br-absent", restart=False)
    DAEMON.systemctl("start --no-block")
    until(lambda: "ovs_bridge" in DAEMON.probe("ready"), "/ready to name the option")
    assert (cni("STATUS")["code"], "br-absent" in cni("STATUS")["msg"]) == (50, True)
    assert attempt("node1", f"test -e {conflist}").returncode == 1
    configure("node1", "")
    assert json.loads(sh("node1", f"cat {conflist}"))["plugins"][0] == {"type": "kuryr-cni"}
    until(lambda: sh("node1", f"jq -r '.plugins[].type' {conflist}").split() == ["kuryr-cni", "portmap"], "portmap")
    kubectl("wait --for condition=Ready node/node1 --timeout 60s")


def test_in_a_chain_the_next_plugin_finds_our_interface(pods, undo):
    path = "/etc/cni/net.d/05-chain.conflist"
    chain = [{"type": "kuryr-cni"}, {"type": "tuning", "mtu": 1300}]
    undo.callback(sh, "node1", f"rm {path} /opt/cni/bin/tuning; systemctl restart containerd")
    write("node1", path, json.dumps({"cniVersion": "1.0.0", "name": "chain", "plugins": chain}))
    sh("node1", "cp /usr/lib/cni/tuning /opt/cni/bin; systemctl restart containerd")
    chained = pods.start("chained")
    assert "mtu 1300" in chained.run("ip link show eth0")
    assert chained.pings(pods.start("other", "node2").addresses[0])


@pytest.mark.without("pools")
def test_a_failed_add_leaves_nothing_and_the_retry_succeeds(pods, sandboxes, configure, paused_ovn):
    configure("node1", "[cni_daemon]\nvif_annotation_timeout = 2")
    pods.interface("web")
    sandbox = sandboxes()
    assert "carries no traffic" in sandbox.call("ADD")["msg"]
    assert leftovers("node1") == []
    paused_ovn()
    configure("node1", "")
    sandbox.add()
    assert sandbox.pings(pods.start("other").addresses[0])


@pytest.mark.without("pools")
@pytest.mark.parametrize("how", [pytest.param("restart", marks=pytest.mark.slow), "kill -s KILL"])
def test_an_add_outlives_the_daemon(pods, sandboxes, paused_ovn, how):
    sandbox = sandboxes()
    with ThreadPoolExecutor() as background:
        adding = background.submit(sandbox.add)
        plugged()
        DAEMON.systemctl(how)
        paused_ovn()
        adding.result()
    assert sandbox.pings(pods.start("other").addresses[0])
    DAEMON.restart()


@pytest.mark.without("pools")
def test_del_ends_an_add_that_is_still_waiting(sandboxes, paused_ovn):
    sandbox = sandboxes()
    with ThreadPoolExecutor() as background:
        adding = background.submit(sandbox.call, "ADD")
        plugged()
        assert sandbox.call("DEL") is None
        assert "overtaken" in adding.result()["msg"]
    assert leftovers("node1") == []


def test_late_calls_of_an_earlier_sandbox_do_not_disturb_the_current_one(pods, sandboxes):
    earlier, current, other = sandboxes(), sandboxes(), pods.start("other")
    earlier.add()
    assert earlier.call("DEL") is None
    result = current.add()
    with RunningPing(current, other.addresses[0]):
        assert "in use" in earlier.call("ADD")["msg"]
        assert earlier.call("DEL") is None
        assert current.add() == result


def test_a_sandbox_that_vanished_without_del_is_replaced(pods, sandboxes, undo):
    """ovs-vswitchd is held up, so that it would find the old bridge port gone and the new one there in one step."""
    vanished, current = sandboxes(), sandboxes()
    vanished.add()
    undo.callback(sh, "node1", "systemctl kill -s CONT ovs-vswitchd")
    sh("node1", "systemctl kill -s STOP ovs-vswitchd")
    vanished.destroy()
    with ThreadPoolExecutor() as background:
        adding = background.submit(current.add)
        until(lambda: current.attempt("ip link show eth0").returncode == 0, "the new veth")
        sh("node1", "systemctl kill -s CONT ovs-vswitchd")
        adding.result()
    assert vanished.call("DEL") is None
    assert current.pings(pods.start("other").addresses[0])


@pytest.mark.parametrize("netns", ["present", "empty", "gone"])
def test_del_needs_nothing_but_the_node(pods, sandboxes, proxy, configure, netns):
    sandbox = sandboxes()
    sandbox.add()
    pods.delete("web")
    CONTROLLER.systemctl("stop")
    proxy.inject({"service": "kubernetes", "match": "", "action": "hang"})
    configure("node1", proxy.NODE_CONF, replace=True, restart=False)
    DAEMON.systemctl("stop")
    DAEMON.systemctl("start --no-block")
    if netns == "gone":
        sandbox.destroy()
    for _ in range(2):
        assert sandbox.call("DEL", **({"NETNS": "", "ARGS": ""} if netns == "empty" else {})) is None
        assert leftovers("node1") == []
    # The daemon's watches would hang for a minute, and until then it would not take the warm port back.
    configure("node1", "")


def test_a_bridge_port_whose_veth_is_gone_is_removed_at_start(sandboxes):
    """A reboot leaves this state, because it empties /run and keeps Open vSwitch's database."""
    sandbox = sandboxes()
    tap = sandbox.add()["interfaces"][0]["name"]
    DAEMON.systemctl("stop")
    sh("node1", f"ip link delete {tap}; rm /run/kuryr/attachments/*")
    assert leftovers("node1") == [tap]
    DAEMON.restart()
    until(lambda: not leftovers("node1"), "the bridge port to go")


def test_capitals_in_the_hostname_do_not_hide_the_pods(pods, undo):
    undo.callback(sh, "node1", "hostname node1; systemctl restart kuryr-daemon")
    sh("node1", "hostname NODE1")
    DAEMON.restart()
    assert pods.start("web").pings(pods.start("other", "node2").addresses[0])


def test_another_interface_name_an_existing_default_route_and_no_uid(pods, sandboxes):
    sandbox = sandboxes("net7", with_uid=False)
    sandbox.run("ip link add eth0 up type veth peer other; ip link set other up; ip route add default dev eth0")
    result = sandbox.add()
    assert result["interfaces"][1]["name"] == "net7"
    assert [route["dst"] for route in result["routes"]] == ["::/0"]
    assert "dev eth0" in sandbox.run("ip route show default")
    assert sandbox.pings(pods.start("other").addresses[0])
    assert sandbox.call("DEL") is None
    assert "named eth0 already" in sandbox.call("ADD", IFNAME="eth0")["msg"]
    assert sandbox.attempt("ip link show eth0").returncode == 0


def test_standard_output_is_always_cni():
    for minimal in "", "{}", '{"cniVersion": "0.3.1"}':
        assert {"0.3.1", "0.4.0", "1.0.0", "1.1.0"} <= set(cni("VERSION", stdin=minimal)["supportedVersions"])
    assert cni("ADD", stdin="not JSON")["code"] == 6
    assert cni("ADD", stdin=" " * 2**20 + "{}")["code"] == 7
    assert cni("ADD")["code"] == cni("FROB")["code"] == 4


def test_the_nodes_own_eth0_is_never_touched(pods, sandboxes, undo):
    undo.callback(sh, "node1", "ip link delete eth0")
    sh("node1", "ip link add eth0 type veth peer eth0-peer; ip address add 192.0.2.201/32 dev eth0")
    before, sandbox = sh("node1", "ip address show eth0"), sandboxes()
    for netns in "", "/proc/1/ns/net", "/proc/self/ns/net":
        sandbox.add()
        assert sandbox.call("ADD", NETNS=netns)["code"] == (8 if netns else 4)
        assert sandbox.call("DEL", NETNS=netns) is sandbox.call("DEL", NETNS=netns) is None
    pods.start("doomed")
    kubectl(f"delete namespace {pods.namespace} --timeout 120s")
    assert sh("node1", "ip address show eth0") == before


def test_only_root_reaches_the_socket():
    call = "CNI_COMMAND=STATUS setpriv --reuid nobody --regid nogroup --clear-groups /opt/cni/bin/kuryr-cni"
    assert "Permission denied" in attempt("node1", call, '{"cniVersion": "1.1.0"}').stdout


def test_a_second_daemon_does_not_take_the_socket():
    second = attempt("node1", "OS_CNI_HEALTH_SERVER__PORT=8091 kuryr-daemon")
    assert (second.returncode, "Another kuryr-daemon" in second.stderr) == (1, True)
    assert cni("STATUS") is None
