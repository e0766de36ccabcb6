"""Load balancers when Octavia, an operator or the controller misbehaves. Most endpoints are addresses with no pod."""

import uuid

import pytest
from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROLLER, attempt, ids, keystone, kubectl, neutron, octavia, sh, until
from support.services import OTHER_PROXY, api_service_withheld, floating_ips, load_balancers, set_status, vip_ports

pytestmark = pytest.mark.services
WATCHFUL = "[octavia_defaults]\ndrift_check_interval = 4\n"
A, B = "10.244.255.1", "10.244.255.2"
CREATE = {"service": "octavia", "match": "POST /v2/lbaas/loadbalancers", "times": 1}
FLOAT = {"service": "neutron", "match": "POST /v2.0/floatingips", "times": 1}


def writes(proxy):
    return [line for line in proxy.requests("") if line.split()[0] != "keystone" and line.split()[1] != "GET"]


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
    client, address = pods.start("client", "node2"), services.create(type="LoadBalancer")["clusterIP"]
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
    client, address = pods.start("client", "node2"), services.create()["clusterIP"]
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
    client, address = pods.start("client", "node2"), services.create()["clusterIP"]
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


def test_a_locked_load_balancer_frees_its_namespace_and_is_collected_later(pods, services, configure):
    brisk = "[neutron_defaults]\nlbaas_activation_timeout = 8\n[collector]\ninterval = 4\ngrace_period = 4\n"
    configure("control", WATCHFUL + brisk)
    services.set_endpoints(A)
    services.create(selector=None, type="LoadBalancer")
    until(services.ingress, "a floating IP")
    services.await_members(A)
    load_balancer = services.status()["loadbalancer"]["id"]
    set_status("load_balancer", load_balancer, "PENDING_UPDATE")
    try:
        kubectl(f"delete namespace {pods.namespace} --wait=false")
        until(lambda: not kubectl(f"get namespace {pods.namespace} --ignore-not-found"), "the namespace to go")
        assert ([it["id"] for it in services.load_balancers()], floating_ips()) == ([load_balancer], [])
    finally:
        set_status("load_balancer", load_balancer, "ACTIVE")
    until(lambda: not services.load_balancers(), "the collector to delete the load balancer")


def test_changes_merge_while_the_load_balancer_is_locked_and_idleness_writes_nothing(services, faults, configure):
    configure("control", f"{faults.CONTROLLER_CONF}{WATCHFUL}[neutron_defaults]\nlbaas_activation_timeout = 8")
    services.set_endpoints(A)
    services.create(selector=None)
    services.await_members(A)
    load_balancer = services.status()["loadbalancer"]["id"]
    set_status("load_balancer", load_balancer, "PENDING_UPDATE")
    for n in range(10, 25):
        services.set_endpoints(A, f"10.244.255.{n}")
    services.set_endpoints(A, B)
    services.await_event("LoadBalancerStuck", f"{load_balancer} has been PENDING_UPDATE")
    faults.forget_requests()
    set_status("load_balancer", load_balancer, "ACTIVE")
    services.await_members(A, B)
    assert [line.split("/")[-1] for line in writes(faults)] == ["members"]

    faults.forget_requests()
    version = services.pods.get("web", "kuryrloadbalancer")["metadata"]["resourceVersion"]
    CONTROLLER.restart()
    until(
        lambda: len(faults.requests("octavia GET /v2/lbaas/loadbalancers?project_id")) > 2, "three searches for drift"
    )
    assert writes(faults) == []
    assert services.pods.get("web", "kuryrloadbalancer")["metadata"]["resourceVersion"] == version


def test_what_is_deleted_in_openstack_comes_back(pods, services, configure):
    configure("control", WATCHFUL)
    services.backend("one")
    client, address = pods.start("client", "node2"), services.create(type="LoadBalancer")["clusterIP"]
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


@pytest.mark.parametrize("call", [CREATE, FLOAT], ids=["balancer", "floating-ip"])
def test_a_controller_killed_after_a_create_makes_no_duplicate(services, faults, call):
    faults.inject({**call, "action": "delay-reply", "seconds": 60})
    services.set_endpoints(A)
    services.create(selector=None, type="LoadBalancer")
    until(services.load_balancers if call == CREATE else floating_ips, "the call to take effect")
    CONTROLLER.systemctl("kill -s KILL")
    CONTROLLER.restart()
    services.await_members(A)
    assert (len(services.load_balancers()), [ip["floating_ip_address"] for ip in floating_ips()]) == (
        1,
        services.ingress(),
    )
    assert len(faults.requests(f"{call['service']} {call['match']}")) == 1


@pytest.mark.parametrize("call", [CREATE, FLOAT], ids=["balancer", "floating-ip"])
def test_a_create_that_lands_after_its_service_has_gone_is_undone(pods, services, faults, configure, call):
    configure("control", f"{faults.CONTROLLER_CONF}timeout = 4\n{WATCHFUL}{SHORT_GRACE_PERIOD}")
    faults.inject({**call, "action": "delay", "seconds": 10})
    services.set_endpoints(A)
    services.create(selector=None, type="LoadBalancer")
    request = f"{call['service']} {call['match']}"
    until(lambda: faults.requests(request), "the call")
    pods.kubectl("delete service web")
    until(lambda: faults.answered(request) == len(faults.requests(request)), "the call to land")
    services.clear()


def test_a_refused_create_is_reported_and_retried(services, undo):
    quota = f"quotas/{ids()['PROJECT']}"
    octavia(quota, "PUT", {"quota": {"load_balancer": 1}})
    undo.callback(octavia, quota, "DELETE")
    services.set_endpoints(A)
    services.create(selector=None)
    services.await_event("QuotaExceeded", "openstack loadbalancer quota set")
    octavia(quota, "PUT", {"quota": {"load_balancer": -1}})
    services.await_members(A)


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


def test_the_port_of_a_rebuild_that_failed_goes_with_the_service(services):
    services.set_endpoints(A)
    address = services.create(selector=None)["clusterIP"]
    services.await_members(A)
    CONTROLLER.systemctl("stop")
    when_unlocked(f"loadbalancers/{services.load_balancers()[0]['id']}?cascade=true", "DELETE")
    until(lambda: not services.load_balancers(), "the load balancer to go")
    name, fixed = f"ovn-lb-vip-{uuid.uuid4()}", [{"subnet_id": ids()["SERVICE_SUBNET"], "ip_address": address}]
    network = neutron(f"subnets/{ids()['SERVICE_SUBNET']}")["subnet"]["network_id"]
    port = {"name": name, "network_id": network, "project_id": ids()["PROJECT"], "fixed_ips": fixed}
    neutron("ports", "POST", {"port": port})
    services.pods.kubectl("delete services --all")
    CONTROLLER.restart()
    until(lambda: name not in vip_ports(), "the port to go")


def test_an_operators_load_balancer_on_the_apis_address_is_respected(services, configure):
    with api_service_withheld():
        fields = {"name": "mine", "vip_address": "10.96.0.1", "vip_subnet_id": ids()["SERVICE_SUBNET"]}
        mine = octavia("loadbalancers", "POST", {"loadbalancer": {"project_id": ids()["PROJECT"], **fields}})
    try:
        configure("control", f"{WATCHFUL}[DEFAULT]\ndebug = true")
        until(lambda: CONTROLLER.log().count("which was there before us") > 2, "the controller to stand back")
        assert [(it["name"], it["listeners"]) for it in load_balancers()] == [("mine", [])]
    finally:
        when_unlocked(f"loadbalancers/{mine['loadbalancer']['id']}", "DELETE")
    until(lambda: load_balancers("default/kubernetes"), "the controller to take the address")


@pytest.mark.without("pools")
def test_a_member_keeps_its_address_from_other_pods_while_octavia_is_down(pods, services, faults, configure):
    one_port = "[kubernetes]\nvif_pool_driver = neutron\n[vif_pool]\nports_pool_min = 1\nports_pool_max = 1\n"
    configure("control", faults.CONTROLLER_CONF + one_port)
    services.backend("one")
    services.create()
    services.await_members(address := pods.running("one").addresses[0])
    faults.inject({"service": "octavia", "match": "", "action": "status", "status": 503})
    pods.kubectl("delete pod one")
    services.await_event("OpenStackUnavailable", "Octavia")
    until(lambda: "changes to Services wait" in CONTROLLER.show("StatusText"), "the status to say so")
    for n in range(3):
        assert pods.start(f"stranger-{n}").addresses[0] != address
    faults.inject()
    services.await_members()


def test_with_neither_octavia_nor_kube_proxy_pods_work_and_one_message_says_why(pods, services, undo):
    (entry,) = keystone("services?type=load-balancer")["services"]
    undo.callback(CONTROLLER.restart)
    undo.callback(keystone, f"services/{entry['id']}", "PATCH", {"service": {"enabled": True}})
    keystone(f"services/{entry['id']}", "PATCH", {"service": {"enabled": False}})
    CONTROLLER.restart()
    services.create()
    assert pods.start("client", "node2").echoes(pods.start("server").addresses[0])
    assert "Pods work, but Services do not" in CONTROLLER.show("StatusText")
    complaints = attempt("control", f"journalctl -p 4 -o cat _SYSTEMD_INVOCATION_ID={CONTROLLER.show('InvocationID')}")
    (complaint,) = complaints.stdout.splitlines()
    assert "Octavia" in complaint and "kube-proxy" in complaint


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
