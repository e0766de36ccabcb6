"""Two controllers, and a Kubernetes API that goes silent. `make bench` measures how long a failover takes."""

import time

import pytest
from support import pools
from support.lab import CONTROLLER, SERVICES, STANDBY, attempt, kubectl, pod_ports, sh, start_standby, until
from support.pods import RunningPing
from support.pools import ports_in_use


def leads(service):
    return service.show("StatusText").startswith("Serving")


def stands_by(service):
    return service.show("StatusText").startswith("Standing by")


@pytest.fixture
def standby(pods):
    yield start_standby
    attempt("control", "systemctl kill -s CONT kuryr-controller")
    STANDBY.systemctl("stop")


@pytest.mark.without("pools")
def test_a_leader_that_was_paused_past_its_lease_writes_nothing_on_waking(pods, proxy, configure, standby):
    standby()
    configure("control", proxy.CONTROLLER_CONF + proxy.CONTROLLER_API_CONF)
    STANDBY.restart()
    until(lambda: leads(CONTROLLER) and stands_by(STANDBY), "the first to lead")
    # When it wakes, it has an answer from Neutron to store and a new pod to serve. It must do neither.
    proxy.inject({"service": "neutron", "match": "POST /v2.0/ports", "action": "delay-reply", "seconds": 4})
    uid = pods.create("in-hand")
    until(lambda: pod_ports(uid), "the port")
    CONTROLLER.systemctl("kill -s STOP")
    pods.create("meanwhile")
    server, client = pods.running("in-hand"), pods.running("meanwhile")
    assert leads(STANDBY)
    proxy.inject()
    proxy.forget_requests()
    CONTROLLER.systemctl("kill -s CONT")
    until(lambda: "leads" in CONTROLLER.show("StatusText"), "the old leader to stand by")
    pods.start("afterwards")
    assert proxy.requests("api GET") and [line for line in proxy.requests("") if " GET " not in line] == []
    assert len(pod_ports()) == 3 and client.echoes(server.addresses[0])
    assert (CONTROLLER.probe("ready"), CONTROLLER.show("NRestarts")) == ("ok", "0")


@pytest.mark.without("pools")
@pytest.mark.recovery
@pytest.mark.parametrize("signal", ["KILL", "TERM"])
def test_the_standby_takes_over_in_a_burst_without_listing_again(pods, proxy, configure, standby, signal):
    configure("control", pools.SMALL)
    standby(proxy.CONTROLLER_API_CONF)
    pools.settle()
    names = [f"web-{n}" for n in range(8)]

    def listings():
        return [it for it in proxy.requests("api GET /api/v1/pods?") if "watch=true" not in it]

    assert listings()
    proxy.forget_requests()
    for name in names[:4]:
        pods.create(name)
    sh("control", f"systemctl kill -s {signal} kuryr-controller; systemctl stop kuryr-controller")
    for name in names[4:]:
        pods.create(name)
    assert len({pods.running(name).addresses[0] for name in names}) == len(names)
    assert leads(STANDBY) and listings() == []
    until(lambda: {port["id"] for port in pod_ports()} == {*pools.listed(), *pools.listed("node2")}, "no orphaned port")


@pytest.mark.without("pools")
@pytest.mark.recovery
def test_a_lease_that_somebody_deletes_leaves_one_leader(pods, standby):
    standby()
    kubectl("-n kube-system delete lease kuryr-controller")
    until(lambda: kubectl("-n kube-system get lease kuryr-controller --ignore-not-found -o name"), "a new Lease")
    pods.start("web")
    assert leads(CONTROLLER) and stands_by(STANDBY) and len(pod_ports()) == 1


@pytest.mark.recovery
def test_dropped_traffic_is_reported_and_then_caught_up_with(pods, configure, undo):
    short = "[kubernetes]\nwatch_read_timeout = 5\nwatch_connection_timeout = 3"
    configure("control", short)
    configure("node1", short)
    server, client = pods.start("server"), pods.start("client")
    pods.start("leaving", "node2")
    whose = {"control": "meta skuid kuryr", "node1": ""}
    with RunningPing(client, server.addresses[0]):
        for machine, match in whose.items():
            undo.callback(attempt, machine, "nft delete table inet silence")
            chain = f"type filter hook output priority 0; {match} tcp dport 6443 drop;"
            sh(machine, f"nft 'table inet silence {{ chain out {{ {chain} }}; }}'")
        for machine in whose:
            until(lambda m=machine: "Kubernetes API" in SERVICES[m].probe("ready"), f"{machine} to report it")
            assert SERVICES[machine].probe("alive") == "ok"
        until(lambda: "stopped writing" in CONTROLLER.log(), "the leader to step down")
        pods.create("arriving")
        pods.kubectl("delete pod leaving")
        for machine in whose:
            sh(machine, "nft delete table inet silence")
        assert client.echoes(pods.running("arriving").addresses[0])
    until(lambda: len(ports_in_use()) == 3, "the port of the pod that left to go")
    for machine in whose:
        SERVICES[machine].await_ready()


@pytest.mark.without("pools")
@pytest.mark.recovery
def test_a_watch_that_dies_alone_or_is_cut_mid_message_is_replaced(pods, proxy, configure):
    watch = {"service": "api", "match": r"GET /api/v1/pods\?.*watch=true"}
    proxy.inject({**watch, "action": "stall"})
    configure("control", proxy.CONTROLLER_API_CONF + "watch_read_timeout = 5")
    until(lambda: "gone silent" in CONTROLLER.probe("ready"), "/ready to name the dead watch")
    pods.start("by-a-new-list")
    proxy.inject({**watch, "action": "cut", "times": 3})
    proxy.forget_requests()
    until(lambda: proxy.requests("api GET /api/v1/pods?&watch=true"), "a watch that will be cut")
    time.sleep(1)
    pods.start("after-cuts")
    CONTROLLER.await_ready()
    assert len(pod_ports()) == 2
