"""Races between a pod's life and its port's."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import pools
from support.lab import CONTROLLER, SERVICES, leftovers, pod_ports, until
from support.pods import RunningPing, template
from support.pools import ports_in_use
from support.sandbox import Sandbox


@pytest.mark.without("pools")
def test_a_recreated_pod_gets_its_own_port_while_the_nodes_watch_lags(pods, proxy, configure):
    labels = {"app": "db"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": template()}}
    pods.apply("apps/v1", "StatefulSet", "db", spec)
    client = pods.start("client", "node2")
    pods.running("db-0")
    # The daemon lists the first pod's KuryrPort, and then never hears of a change.
    proxy.inject({"service": "kubernetes", "match": "GET .*kuryrports.*watch=true", "action": "stall"})
    configure("node1", proxy.NODE_CONF, replace=True)
    seen = set()
    for _ in range(3):
        server, port = pods.running("db-0"), pods.only_port("db-0")
        assert port["id"] not in seen
        seen.add(port["id"])
        assert set(server.addresses) == {fixed["ip_address"] for fixed in port["fixed_ips"]}
        assert port["mac_address"] in server.run("ip link show eth0")
        assert client.echoes(server.addresses[0])
        pods.delete("db-0")


@pytest.mark.without("pools")
@pytest.mark.parametrize("force", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["graceful", "forced"])
def test_add_ends_with_its_pod_and_a_late_port_is_released(pods, faults, undo, force):
    faults.inject({"service": "neutron", "match": "POST /v2.0/ports", "action": "delay", "seconds": 8})
    sandbox = Sandbox(undo, pods, "web", pods.create_without_sandbox("web"))
    with ThreadPoolExecutor() as background:
        adding = background.submit(sandbox.call, "ADD")
        until(lambda: faults.requests("neutron POST"), "the create call")
        pods.delete("web") if force else pods.kubectl("delete pod web --wait=false")
        # Running out of time would be code 11.
        assert (adding.result()["code"], "deleted" in adding.result()["msg"]) == (3, True)
    until(lambda: faults.requests("neutron DELETE") and not pod_ports(), "the late port to be released")
    assert len(faults.requests("neutron POST")) == 1


def test_deleting_a_running_pods_kuryr_port_does_not_cut_it_off(pods):
    server, client = pods.start("server"), pods.start("client")
    with RunningPing(client, server.addresses[0]):
        pods.kubectl("delete kuryrport server --wait=false")
        CONTROLLER.restart()
        pods.start("later")
        removed = pods.get("server", "kuryrport")["metadata"]["uid"]
        pods.kubectl("""patch kuryrport server --type merge -p '{"metadata": {"finalizers": null}}'""")

        def is_replaced():
            found = pods.get("server", "kuryrport")
            return found and found["metadata"]["uid"] != removed and found["status"]["vifs"]

        until(is_replaced, "a new KuryrPort")
    assert len(ports_in_use()) == 3


def test_an_unreadable_kuryr_port_affects_only_its_own_pod(pods):
    pods.create_without_sandbox("odd")
    pods.interface("odd")
    damage = {"status": {"vifs": {"eth0": {"vif": {"versioned_object.data": {"address": "nonsense"}}}}}}
    pods.kubectl(f"patch kuryrport odd --type merge -p '{json.dumps(damage)}'")
    assert "is not a MAC address" in pods.event("UnusableKuryrPort")
    for service in SERVICES.values():
        service.restart()
    assert pods.start("web").addresses


@pytest.mark.slow
def test_a_pod_that_is_shutting_down_keeps_its_network(pods):
    spec = template()
    spec["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 8}}}
    pods.apply("v1", "Pod", "server", spec)
    server, client = pods.running("server"), pods.start("client", "node2")
    pools.await_rest()
    with RunningPing(client, server.addresses[0]):
        pods.kubectl("delete pod server --wait=false")
        time.sleep(2)
    until(lambda: not leftovers("node1"), "the pod to be unplugged")
