"""The controller against a real Neutron and Keystone that a proxy makes misbehave."""

import time

import pytest
from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROLLER, SERVICES, ids, keystone, neutron, pod_ports, sh, until
from support.pods import RunningPing

CREATE = {"service": "neutron", "match": "POST /v2.0/ports", "times": 1}


@pytest.mark.without("pools")
@pytest.mark.slow
def test_a_create_that_succeeds_after_its_retry_leaves_one_port(pods, faults, configure):
    configure("control", faults.CONTROLLER_CONF + "timeout = 4\n" + SHORT_GRACE_PERIOD)
    faults.inject({**CREATE, "action": "delay", "seconds": 10})
    server = pods.start("web")
    until(lambda: faults.requests("neutron DELETE") and len(pod_ports()) == 1, "the duplicate to be deleted")
    assert pods.only_port("web")["id"] == pods.interface("web")["port_id"]
    assert pods.start("client").pings(server.addresses[0])


@pytest.mark.without("pools")
def test_a_failed_binding_is_reported_and_then_repaired(pods, configure):
    configure("node1", "[cni_daemon]\nneutron_host = nowhere")
    until(lambda: "as host nowhere" in SERVICES["node1"].log(), "the node's report")
    pods.create("web")
    event, port = pods.event("PortBindingFailed"), pods.only_port("web")
    assert f"{port['id']} is binding_failed on host nowhere" in event and "neutron_host" in event
    assert pods.get("web")["status"]["phase"] == "Pending"
    configure("node1", "")
    server = pods.running("web")
    assert pods.only_port("web")["id"] == port["id"]
    assert pods.start("client", "node2").pings(server.addresses[0])


@pytest.mark.without("pools")
@pytest.mark.slow
def test_a_port_that_stays_down_is_reported_and_rebound(pods, faults, configure, undo):
    configure("node1", "[cni_daemon]\nvif_annotation_timeout = 20")
    undo.callback(sh, "node1", "systemctl kill -s CONT ovn-controller")
    sh("node1", "systemctl kill -s STOP ovn-controller")
    pods.create("web")
    port = pods.interface("web")["port_id"]
    assert f"{port} is still DOWN" in pods.event("ActivatePortFailed")
    assert "ovn-controller" in pods.event("CNITimedOutWaitingForActiveVIFs")
    until(lambda: len(faults.requests(f"neutron PUT /v2.0/ports/{port}")) == 2, "unbinding and binding")
    assert pods.get("web")["status"]["phase"] == "Pending"
    sh("node1", "systemctl kill -s CONT ovn-controller")
    server = pods.running("web")
    assert pods.start("client", "node2").pings(server.addresses[0])


@pytest.mark.slow
def test_a_pod_whose_port_was_deleted_gets_a_new_one_with_its_next_sandbox(pods):
    pods.start("web")
    first, client = pods.interface("web")["port_id"], pods.start("client", "node2")
    neutron(f"ports/{first}", "DELETE")
    sandbox = sh("node1", "jq -r .container_id /run/kuryr/attachments/*.json")
    sh("node1", f"ctr -n k8s.io tasks kill -s KILL {sandbox}")
    until(lambda: pods.interface("web")["port_id"] != first, "a new port")
    until(lambda: client.pings(pods.interface("web")["addresses"][0].split("/")[0]), "the pod to use it")


@pytest.mark.slow
@pytest.mark.without("pools")
@pytest.mark.parametrize("seconds", [8, 300])
@pytest.mark.parametrize("fault", ["refuse", "hang", "status"])
def test_an_outage_delays_new_pods_and_nothing_else(pods, faults, configure, fault, seconds):
    """Neutron fails for the whole time. Keystone is needed, and fails too, from a restart half way through."""
    configure("control", faults.CONTROLLER_CONF + "timeout = 3")
    server, client = pods.start("server"), pods.start("client")
    pods.start("leaving")
    with RunningPing(client, server.addresses[0]):
        if fault == "refuse":
            faults.stop()
        else:
            faults.inject(
                *({"service": name, "match": "", "action": fault, "status": 503} for name in ("neutron", "keystone"))
            )
        faults.forget_requests()
        pods.create("arriving")
        pods.kubectl("delete pod leaving --timeout 60s")
        assert "Neutron" in pods.event("OpenStackUnavailable")
        until(lambda: "Neutron" in CONTROLLER.probe("ready"), "/ready to name Neutron")
        time.sleep(seconds / 2)
        assert (CONTROLLER.probe("alive"), CONTROLLER.show("NRestarts")) == ("ok", "0")
        CONTROLLER.systemctl("restart --no-block")
        until(lambda: "Keystone" in CONTROLLER.show("StatusText"), "the status line to name Keystone")
        time.sleep(seconds / 2)
        assert CONTROLLER.probe("alive") == "ok"
        # Without back-off there would be thousands.
        assert len(faults.requests("")) < 100 + seconds
        faults.inject()
        faults.start()
        assert client.pings(pods.running("arriving").addresses[0])
    until(lambda: len(pod_ports()) == 3, "the port of the pod that left to go")
    CONTROLLER.await_ready()


@pytest.mark.without("pools")
@pytest.mark.slow
def test_a_user_who_may_not_bind_ports_is_told_which_role_it_needs(pods, configure, undo):
    user = keystone("users", "POST", {"user": {"name": "plain", "password": "plain", "domain_id": "default"}})["user"]
    undo.callback(keystone, f"users/{user['id']}", "DELETE")
    (member,) = keystone("roles?name=member")["roles"]
    keystone(f"projects/{ids()['PROJECT']}/users/{user['id']}/roles/{member['id']}", "PUT")
    configure("control", "[neutron]\nusername = plain\npassword = plain")
    pods.create("web")
    assert "admin role, or service and member" in pods.event("PortRefused")
