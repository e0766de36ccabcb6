"""Our requests against the real Octavia API and worker. Amphora's no-op drivers carry no traffic."""

from ipaddress import ip_address, ip_network

import pytest
from support import policies
from support.lab import CONF, CONTROLLER, ids, kuryrctl, sh, until, write
from support.pods import Host
from support.services import NODE_ADDRESSES, node

pytestmark = [pytest.mark.ovs, pytest.mark.usefixtures("amphora")]
A, B, C = (f"10.244.255.{n}" for n in (1, 2, 3))


@pytest.fixture(scope="module")
def amphora():
    sh("control", "/lab/guest/octavia prepare start")
    CONTROLLER.restart()


def listener(services, port):
    return next((it for it in services.children("listeners") if it["protocol_port"] == port), {})


def test_a_service_is_created_changed_and_deleted(pods, services):
    timeouts = {"openstack.org/kuryr-timeout-client-data": "70000", "openstack.org/kuryr-timeout-member-data": "80000"}
    services.set_endpoints(A, B)
    services.create(metadata={"annotations": timeouts}, selector=None, sessionAffinity="ClientIP")
    services.await_members(A, B)
    ((load_balancer,), (pool,)) = services.load_balancers(), services.children("pools")
    assert (load_balancer["provider"], pool["lb_algorithm"]) == ("amphora", "ROUND_ROBIN")
    assert pool["session_persistence"]["type"] == "SOURCE_IP"
    assert [listener(services, 80)[f"timeout_{side}_data"] for side in ("client", "member")] == [70000, 80000]

    calls = "journalctl -u octavia -o cat | grep -oE '(POST|PUT|DELETE) /[^ ]*/members'"
    services.set_endpoints(B, C)
    services.await_members(B, C)
    assert [call.split()[0] for call in sh("control", calls).splitlines() if pool["id"] in call] == ["PUT"]

    pods.kubectl(f"annotate service web {' '.join(f'{key}-' for key in timeouts)}")
    services.change(sessionAffinity="None")
    until(lambda: listener(services, 80)["timeout_client_data"] == 50000, "Octavia's own timeout")
    until(lambda: services.children("pools")[0]["session_persistence"] is None, "the affinity to end")
    assert [it["id"] for it in services.load_balancers()] == [load_balancer["id"]]
    assert pods.events() == []


def test_all_protocols_in_both_families_with_members_on_their_own_subnet(pods, services, configure):
    configure("control", "[octavia_defaults]\nmember_mode = L2\nlb_algorithm = LEAST_CONNECTIONS")
    services.backend("one")
    ports = [{"name": it.lower(), "port": 80 + n, "protocol": it} for n, it in enumerate(["TCP", "UDP", "SCTP"])]
    spec = services.create(ports=ports[:2], ipFamilyPolicy="RequireDualStack")
    members = services.await_members(*pods.running("one").addresses)
    assert {member["subnet_id"] for member in members} == {ids()["POD_SUBNET"], ids()["POD_SUBNET_V6"]}
    (load_balancer,) = services.load_balancers()
    assert [load_balancer["vip_address"], load_balancer["additional_vips"][0]["ip_address"]] == spec["clusterIPs"]
    services.change(ports=ports[1:])
    until(lambda: {it["protocol"] for it in services.settled()["pools"]} == {"UDP", "SCTP"}, "the new pools")
    assert {it["lb_algorithm"] for it in services.children("pools")} == {"LEAST_CONNECTIONS"}
    assert pods.events() == []


def test_source_ranges_become_allowed_cidrs(services, configure):
    # The no-op network driver makes no port for a floating IP to lead to.
    configure("control", "[neutron_defaults]\nexternal_svc_net =")
    services.create(type="LoadBalancer", loadBalancerSourceRanges=["198.51.100.0/24"])
    services.settled()
    assert sorted(listener(services, 80)["allowed_cidrs"]) == ["10.244.0.0/16", "10.96.0.0/16", "198.51.100.0/24"]
    services.change(loadBalancerSourceRanges=None)
    until(lambda: not listener(services, 80)["allowed_cidrs"], "the listener to open")


def test_a_policy_holds_under_ml2_ovs_and_narrows_the_listener(pods, services):
    policies.start_server(pods, "web", role="web")
    policies.start_server(pods, "client", "node2", role="client")
    web, client, stranger = pods.running("web"), pods.running("client"), pods.start("stranger")
    services.create(ports=[{"port": 80}])
    services.await_members(web.addresses[0])
    ingress = [{"from": [{"podSelector": policies.labelled(role="client")}]}]
    policies.apply(policies.document(pods.namespace, "guard", {"ingress": ingress}))
    policies.await_access(client, [f"{address} 80" for address in web.addresses], [])
    policies.await_access(stranger, [], [f"{address} 80" for address in web.addresses])
    admitted = [*map(ip_network, until(lambda: listener(services, 80)["allowed_cidrs"], "the listener to narrow"))]
    assert [any(ip_address(it.addresses[0]) in net for net in admitted) for it in (client, stranger)] == [True, False]
    pods.kubectl("delete networkpolicy guard")
    until(lambda: not listener(services, 80)["allowed_cidrs"], "the listener to open")


def test_under_ml2_ovs_the_node_reaches_pods_and_kube_proxy_serves(pods, services, configure, undo):
    configure("control", "[kubernetes]\nuse_kube_proxy = true")
    services.backend("one")
    node("node2").await_replies({"one"}, pods.running("one").addresses[0], 8080)
    for name in NODE_ADDRESSES:
        undo.callback(sh, name, "/lab/guest/kube-proxy stop")
        sh(name, "/lab/guest/kube-proxy start")
    spec = services.create(type="NodePort")
    pods.start("client", "node2").await_replies({"one"}, spec["clusterIP"])
    Host("control", "", []).await_replies({"one"}, NODE_ADDRESSES["node2"][0], spec["ports"][0]["nodePort"])
    assert "through kube-proxy" in CONTROLLER.log()


def test_doctor_misses_the_rule_that_admits_amphorae(services, create):
    group = create("security_group", name="pods-only")["id"]
    create("security_group_rule", security_group_id=group, direction="ingress", remote_ip_prefix="10.244.0.0/16")
    write("control", "/run/narrow.conf", f"[neutron_defaults]\npod_subnet = pod\npod_security_groups = {group}")

    def finding():
        _, said = kuryrctl(f"doctor --config-file {CONF} --config-file /run/narrow.conf")
        return next(it for it in said["controller"] if it["subject"] == "Amphora's traffic")

    assert finding()["verdict"] == "failed"
    sh("control", finding()["detail"].split("`")[1])
    assert finding()["verdict"] == "ok"
