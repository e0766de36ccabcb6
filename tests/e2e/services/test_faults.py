"""Load balancers when Octavia, an operator or the controller misbehaves. Most endpoints are addresses with no pod."""

import pytest
from support.lab import CONTROLLER, NODES, attempt, ids, keystone, neutron, octavia, sh, until
from support.services import OTHER_PROXY, floating_ips, set_status

pytestmark = pytest.mark.services
WATCHFUL = "[octavia_defaults]\ndrift_check_interval = 4\n"
A, B = "10.244.255.1", "10.244.255.2"


def when_unlocked(path, method, body=None):
    def call():
        try:
            return [octavia(path, method, body)]
        except AssertionError as error:
            assert "immutable" in str(error)

    return until(call, f"Octavia to take {method} {path}")[0]


def test_a_load_balancer_in_error_is_rebuilt_on_its_addresses(pods, services, configure, outside):
    configure("control", WATCHFUL)
    services.backend("one")
    client, address = services.load_balancer_client(), services.create(type="LoadBalancer")["clusterIP"]
    client.await_replies({"one"}, address)
    old, public = services.settled(), until(services.ingress, "a floating IP")
    set_status("load_balancer", old["loadbalancer"]["id"], "ERROR")
    services.await_event("LoadBalancerRebuilt", "ERROR")
    until(lambda: services.settled()["loadbalancer"]["id"] != old["loadbalancer"]["id"], "a new load balancer")
    client.await_replies({"one"}, address)
    outside.await_replies({"one"}, public[0])
    assert (len(services.load_balancers()), services.ingress()) == (1, public)
    assert not any(old[kind][0]["id"] in str(services.status()) for kind in ("listeners", "pools", "members"))


def test_a_part_in_error_is_replaced_alone(pods, services, configure):
    configure("control", WATCHFUL)
    services.backend("one")
    client, address = services.load_balancer_client(), services.create()["clusterIP"]
    services.await_members(pods.running("one").addresses[0])
    load_balancer = services.settled()["loadbalancer"]["id"]
    for table in "member", "pool", "listener":
        failed = services.settled()[f"{table}s"][0]["id"]
        set_status(table, failed, "ERROR")
        until(lambda failed=failed: failed not in str(services.settled()), f"the {table} to be replaced")
        client.await_replies({"one"}, address)
    assert [it["id"] for it in services.load_balancers()] == [load_balancer]


def test_a_pod_that_leaves_while_neutron_is_down_takes_no_other_with_it(pods, services):
    names = "one", "two", "three"
    for name in names:
        services.backend(name)
    client, address = services.load_balancer_client(), services.create()["clusterIP"]
    backends = [pods.running(name).addresses[0] for name in names]
    services.await_members(*backends)
    load_balancer = services.status()["loadbalancer"]["id"]
    sh("control", "systemctl stop neutron")
    try:
        pods.delete("three")
        services.await_event("OpenStackUnavailable", "Neutron")
        client.await_replies({"one", "two"}, address)
    finally:
        sh("control", "systemctl start neutron")
        until(lambda: attempt("control", "curl -fs -m 5 http://192.0.2.10:9696/").returncode == 0, "Neutron")
    services.await_members(*backends[:2])
    assert [it["id"] for it in services.load_balancers()] == [load_balancer]


def test_what_is_deleted_in_openstack_comes_back(pods, services, configure):
    configure("control", WATCHFUL)
    services.backend("one")
    client, address = services.load_balancer_client(), services.create(type="LoadBalancer")["clusterIP"]
    client.await_replies({"one"}, address)
    for path, gone in [
        ("pools/{pools[0][id]}/members/{}", "{members[0][id]}"),
        ("pools/{}", "{pools[0][id]}"),
        ("listeners/{}", "{listeners[0][id]}"),
        ("loadbalancers/{}?cascade=true", "{loadbalancer[id]}"),
    ]:
        status = services.settled()
        gone = gone.format(**status)
        when_unlocked(path.format(gone, **status), "DELETE")
        until(lambda gone=gone: gone not in str(services.settled()), f"{path} to be replaced")
        client.await_replies({"one"}, address)
        assert len(services.children("pools")) == len(services.children("listeners")) == 1
    (floating,) = floating_ips()
    neutron(f"floatingips/{floating['id']}", "DELETE")
    until(lambda: [ip["floating_ip_address"] for ip in floating_ips()] == services.ingress(), "a new floating IP")


def test_a_service_that_meets_the_port_quota_is_told_so(services):
    quota = f"quotas/{ids()['PROJECT']}"
    limit = neutron(quota)["quota"]["port"]
    neutron(quota, "PUT", {"quota": {"port": 1, "force": True}})
    try:
        services.set_endpoints(A)
        services.create(selector=None)
        services.await_event("QuotaExceeded", "openstack quota set --ports")
    finally:
        neutron(quota, "PUT", {"quota": {"port": limit}})
    services.await_members(A)


def test_without_octavia_the_nodes_serve_and_without_them_too_one_message_says_why(pods, services, configure, undo):
    (entry,) = keystone("services?type=load-balancer")["services"]
    undo.callback(CONTROLLER.restart)
    undo.callback(keystone, f"services/{entry['id']}", "PATCH", {"service": {"enabled": True}})
    keystone(f"services/{entry['id']}", "PATCH", {"service": {"enabled": False}})
    CONTROLLER.restart()
    services.backend("one")
    client = pods.start("client", "node2")
    client.await_replies({"one"}, services.create()["clusterIP"])
    assert "Octavia" not in CONTROLLER.show("StatusText")

    configure("control", "[kubernetes]\nsocket_hooks = false")
    until(lambda: "Pods work, but Services do not" in CONTROLLER.show("StatusText"), "the status to say so")
    assert client.echoes(pods.start("server").addresses[0])
    complaints = attempt("control", f"journalctl -p 4 -o cat _SYSTEMD_INVOCATION_ID={CONTROLLER.show('InvocationID')}")
    (complaint,) = complaints.stdout.splitlines()
    assert "Octavia" in complaint and "socket_hooks" in complaint
    assert [sh(name, "ls /sys/fs/bpf/kuryr") for name in NODES] == ["", ""]


def test_a_load_balancer_that_is_given_up_takes_its_address_out_of_the_status(pods, services, configure):
    services.create(selector=None, type="LoadBalancer")
    until(services.ingress, "a floating IP")
    pods.kubectl(f"label service web {OTHER_PROXY}=other")
    until(lambda: not services.status(), "the KuryrLoadBalancer to go")
    assert (services.ingress(), floating_ips()) == ([], [])
    pods.kubectl(f"label service web {OTHER_PROXY}-")
    until(services.ingress, "a new floating IP")
    services.settled()

    configure("control", "[kubernetes]\nenabled_handlers = vif,policy,ingress")
    until(lambda: "no longer follow" in CONTROLLER.show("StatusText"), "the status to say so")
    pods.kubectl("delete kuryrloadbalancer web")
    assert (services.ingress(), floating_ips(), services.load_balancers()) == ([], [], [])
    sh("node1", "curl -fs -m 5 --cacert /lab/share/pki/ca.crt https://10.96.0.1/livez")
