"""Pods and Services get traffic after the leader has gone. The other files here go into the details."""

from support import active_active
from support.lab import CONTROLLER, NODES, STANDBY, start_standby
from support.pods import RunningPing


def test_a_standby_serves_new_pods_and_services_when_the_leader_stops(pods, services, undo):
    undo.callback(STANDBY.systemctl, "stop")
    start_standby()
    client, server = pods.start("client"), pods.start("server")
    with RunningPing(client, server.addresses[0]):
        CONTROLLER.systemctl("stop")
        services.backend("late", "node2")
        client.await_replies({"late"}, services.create()["clusterIP"])
    assert active_active.serving() == [STANDBY]


def test_three_active_controllers_serve_every_node_before_and_after_one_stops(pods, configure):
    configure("control", active_active.ACTIVE)
    with active_active.formed() as group:
        before = [pods.start(f"before-{node}", node) for node in NODES]
        group.leader().systemctl("stop")
        after = [pods.start(f"after-{node}", node) for node in NODES]
        for caller, called in zip(after, reversed(before), strict=True):
            assert all(map(caller.echoes, called.addresses))
