"""Three controllers that share the work, as docs/high-availability.md describes. `make scale` measures their speed."""

import contextlib
import time

import pytest
from support import active_active, policies, pools
from support.active_active import ACTIVE, BUCKETS, CALLS, MEMBERS, serving
from support.lab import NODES, SHARE, kubectl, kuryrctl, sh, until
from support.pods import RunningPing, template
from support.policies import BOTH_WAYS, await_access, labelled

pytestmark = pytest.mark.recovery


@pytest.fixture
def group(services, configure):
    configure("control", ACTIVE)
    with active_active.formed() as group:
        yield group


def rows():
    return kuryrctl("status")[1]["members"]


def author(words):
    """Returns the one controller that has logged these words since it started."""
    (member,) = [it for it in MEMBERS if words in it.log()]
    return member


def server_of(pods, name):
    return author(f"Pod {pods.namespace}/{name} has port")


def start_pair(pods, name):
    """Starts a pod on each node, and checks that one reaches the other."""
    for node in NODES:
        pods.create(f"{name}-{node}", node)
    one, other = (pods.running(f"{name}-{node}") for node in NODES)
    assert one.echoes(other.addresses[0])


def assert_a_port_each(pods):
    names = pods.kubectl("get pods -o jsonpath={.items[*].metadata.name}").split()
    assert sorted(it["id"] for it in pools.ports_in_use()) == sorted(pods.interface(it)["port_id"] for it in names)


@contextlib.contextmanager
def stalled(member):
    member.systemctl("kill -s STOP")
    yield
    member.systemctl("kill -s CONT")


def node_of_a_follower(group):
    """Returns a node that is not the leader's. If the leader owns both, it is restarted so that another one leads."""
    for _ in range(6):
        group.await_split(*MEMBERS)
        if nodes := [node for row in rows() if not row["lead"] for node in row["nodes"]]:
            return nodes[0]
        leader = group.leader()
        leader.systemctl("stop")
        group.await_split(*set(MEMBERS) - {leader})
        active_active.start(leader)
    raise AssertionError("whoever leads owns every node")


def test_three_controllers_split_the_work_and_status_says_who_has_what(pods, services, group):
    names = [f"web-{n}" for n in range(4)]
    for node in NODES:
        services.backend(node, node)
    frontends = [services.create(name, selector={"role": "web"})["clusterIP"] for name in names]
    client = pods.start("client")
    for name, address in zip(names, frontends, strict=True):
        services.settled(name)
        client.await_replies(set(NODES), address)

    assert serving() == list(MEMBERS)
    workers = {node: server_of(pods, node) for node in NODES}
    workers |= {(it := f"{pods.namespace}/{name}"): author(f"Service {it} gets a load balancer") for name in names}
    done = [(member is group.leader(), sorted(it for it in workers if workers[it] is member)) for member in MEMBERS]
    told = rows()
    assert [it for row in told for it in row["services"]].count("default/kubernetes") == 1
    owned = [(row["lead"], sorted({*row["nodes"], *row["services"]} - {"default/kubernetes"})) for row in told]
    assert sorted(owned) == sorted(done)
    assert {row["controller"] for row in told} == {"control"}
    assert {to: sum(row[f"{to}_calls"] for row in told) for to in CALLS} == CALLS
    for port in 9654, 9656, 9657:
        lines = sh("control", f"curl -fsS http://127.0.0.1:{port}/metrics | grep ^kuryr_controller_shares").splitlines()
        assert [float(line.split()[-1]) for line in lines] == [BUCKETS / len(MEMBERS)] * 2, lines


@pools.WITH_AND_WITHOUT
def test_a_pod_of_a_member_that_does_not_lead_is_isolated_from_its_first_packet(pods, group, undo, pooled):
    (SHARE / "heard.log").write_text("")
    policies.start_server(pods, "friend", role="friend")
    pods.create("stranger")
    friend, stranger = pods.running("friend"), pods.running("stranger")
    peers = [{"podSelector": labelled(role="friend")}]
    undo.callback(kubectl, f"-n {pods.namespace} delete networkpolicies --all")

    # First the policy is new. Then it is edited, so that its group still allows what the second pod may never do.
    for name, allowed, refused in ("first", 80, 81), ("second", 81, 80):
        node = node_of_a_follower(group)
        calls = "; ".join(f"echo {name}/{it} | socat -u - UDP:{friend.addresses[0]}:{it}" for it in (refused, allowed))
        script = f"PATH=/usr/bin; /lab/guest/probe serve 80 & while :; do {calls}; sleep 0.02; done"
        spec = template("", node, volumes=[{"name": "node", "hostPath": {"path": "/"}}])
        spec["containers"][0] |= {
            "command": ["chroot", "/node", "sh", "-c", script],
            "volumeMounts": [{"name": "node", "mountPath": "/node"}],
        }
        egress = [{"to": peers, "ports": [{"port": allowed, "protocol": "UDP"}]}]
        cage = {"podSelector": labelled(role="caged"), "policyTypes": BOTH_WAYS, "ingress": [{"from": peers}]}
        # Only the leader writes rules. While it is paused, a member that failed to wait would start the pod.
        with stalled(leader := group.leader()):
            policies.apply(policies.document(pods.namespace, "cage", {**cage, "egress": egress}))
            pods.apply("v1", "Pod", name, spec, labels={"role": "caged"})
            time.sleep(3.5)
        address = pods.interface(name)["addresses"][0].split("/")[0]
        with contextlib.ExitStack() as calling:
            stranger.spawn(calling, "calls", f"while sleep 0.02; do echo stranger | socat -u - UDP:{address}:80; done")
            pods.running(name)
            until(lambda token=f"{name}/{allowed}": token in policies.heard(), "the allowed datagram")
            until(lambda to=address: friend.answered({"friend": ("udp", to, 80)}), "the friend to be answered")
        assert not {f"{name}/{refused}", "stranger"} & policies.heard()
        assert server_of(pods, name) is not leader
        await_access(stranger, [], [f"{address} 80"])
        pods.delete(name)


def test_work_goes_on_as_members_leave_join_and_stall(pods, services, group):
    services.backend("early")
    frontend = services.create()["clusterIP"]
    client, early = pods.start("client"), pods.running("early")
    client.await_replies({"early"}, frontend)

    with RunningPing(client, early.addresses[0]):
        leaver = author(f"Service {pods.namespace}/web gets a load balancer")
        leaver.systemctl("stop")
        services.backend("late", "node2")
        start_pair(pods, "left")
        client.await_replies({"early", "late"}, frontend)
        group.await_split(*set(MEMBERS) - {leaver})

        leaver.systemctl("start")
        start_pair(pods, "joining")
        group.await_split(*MEMBERS)

        pods.start("before")
        sleeper = server_of(pods, "before")
        with stalled(sleeper):
            pods.delete("late")
            start_pair(pods, "stalled")
            group.await_split(*set(MEMBERS) - {sleeper})
        # On waking it gets watch events for pods that were in its shards, and that another has served since.
        group.await_split(*MEMBERS)
        start_pair(pods, "woken")
        assert server_of(pods, "stalled-node1") is not sleeper
        client.await_replies({"early"}, frontend)

    until(lambda: not pods.get("late", "kuryrport"), "the deleted pod's port to go")
    assert_a_port_each(pods)
    assert len(services.load_balancers()) == 1
    assert {it.show("NRestarts") for it in MEMBERS} == {"0"}


def test_a_rolling_restart_changes_the_mode_in_both_directions(pods, services, group, configure):
    services.backend("web")
    frontend = services.create()["clusterIP"]
    client, web = pods.start("client"), pods.running("web")
    client.await_replies({"web"}, frontend)

    with RunningPing(client, web.addresses[0]):
        configure("control", "", restart=False)
        for done, member in enumerate(MEMBERS, 1):
            active_active.start(member)
            pods.start(f"alone-{done}")
            if rest := list(MEMBERS[done:]):
                assert serving() == rest
        (leader,) = serving()
        assert active_active.membership() == {}

        configure("control", ACTIVE, restart=False)
        # The leader goes last, as it is the one that the others must wait for.
        for done, member in enumerate(sorted(MEMBERS, key=lambda it: it is leader), 1):
            active_active.start(member)
            pods.start(f"together-{done}")
            if member is not leader:
                assert serving() == [leader]
        group.await_split(*MEMBERS)
        until(lambda: serving() == list(MEMBERS), "all to serve")

    client.await_replies({"web"}, frontend)
    assert_a_port_each(pods)
    assert len(services.load_balancers()) == 1
