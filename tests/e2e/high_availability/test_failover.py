"""Two controllers, and a Kubernetes API that goes silent. `make bench` measures how long a failover takes."""

import pytest
from support.lab import CONTROLLER, SERVICES, STANDBY, attempt, pod_ports, sh, start_standby, until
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
