"""Ports that look free and are not: in a cloned cluster, after a reboot, or while a load balancer sends to them."""

import json

import pytest
from support import policies
from support.lab import CONTROLLER, attempt, cluster_id, ids, kubectl, neutron, pod_ports, reboot, until
from support.pod_options import await_warning, port
from support.pods import Pods
from support.pools import SMALL, kuryrctl, listed, pool, settle

pytestmark = pytest.mark.recovery


def port_of(pods, name):
    return pods.interface(name)["port_id"]


def exists(port_id):
    return bool(neutron(f"ports?id={port_id}")["ports"])


def give_to_another_cluster(port_id, **changes):
    description = port(port_id)["description"].replace(cluster_id(), "original")
    neutron(f"ports/{port_id}", "PUT", {"port": {"description": description, **changes}})


def delete_other_clusters_ports():
    for it in pod_ports():
        if "cluster=original" in it["description"]:
            neutron(f"ports/{it['id']}", "DELETE")


@pytest.fixture
def original(pods):
    yield
    delete_other_clusters_ports()


@pytest.mark.without("pools")
def test_a_cloned_clusters_pools_neither_hand_out_nor_delete_the_originals_ports(pods, configure, original):
    configure("control", SMALL)
    settle()
    pods.start("copied")
    settle()
    CONTROLLER.systemctl("stop")
    theirs = {it["id"] for it in pod_ports()}
    for port_id in theirs:
        give_to_another_cluster(port_id)
    kubectl("annotate kuryrportpools --all --overwrite kuryr.openstack.org/cluster=original")
    pods.create("new")
    CONTROLLER.restart()
    pods.running("new")
    assert port_of(pods, "new") not in theirs
    pods.delete("copied")
    settle()

    # The controller reads a port's description again before it deletes the port.
    idle = next(it for it in listed() if it != port_of(pods, "new"))
    give_to_another_cluster(idle)
    kuryrctl("drain")
    assert {it["id"] for it in pod_ports()} == {*theirs, idle, port_of(pods, "new")}


@pytest.mark.without("pools")
def test_a_pool_leaves_another_kuryrs_idle_port_alone(pods, configure):
    subnets = [{"subnet_id": ids()[key]} for key in ("POD_SUBNET", "POD_SUBNET_V6")]
    fields = {"project_id": ids()["PROJECT"], "network_id": ids()["POD_NETWORK"], "fixed_ips": subnets}
    fields |= {"device_owner": "compute:kuryr", "binding:host_id": "node1"}
    theirs = neutron("ports", "POST", {"port": fields})["port"]["id"]
    try:
        configure("control", SMALL)
        settle()
        assert theirs not in listed() and port(theirs)["description"] == ""
    finally:
        neutron(f"ports/{theirs}", "DELETE")


@pytest.mark.without("pools")
def test_a_cloned_cluster_does_not_bind_the_originals_port_to_its_own_node(pods, original):
    pods.create_without_sandbox("copied")
    theirs = port_of(pods, "copied")
    CONTROLLER.systemctl("stop")
    give_to_another_cluster(theirs, **{"binding:host_id": "node2.lab.test"})
    CONTROLLER.restart()
    until(lambda: port_of(pods, "copied") != theirs, "the pod to get a port of its own")
    assert port(theirs)["binding:host_id"] == "node2.lab.test"


@pytest.mark.without("pools")
def test_a_cloned_cluster_does_not_delete_a_port_that_the_original_has_from_the_python_kuryr(pods, undo):
    pods.create_without_sandbox("copied")
    theirs = port_of(pods, "copied")
    CONTROLLER.systemctl("stop")
    neutron(f"ports/{theirs}", "PUT", {"port": {"description": ""}})
    first_id = "-n kube-system annotate lease kuryr-counter --overwrite kuryr.openstack.org/cluster="
    undo.callback(CONTROLLER.restart)
    undo.callback(kubectl, first_id + cluster_id())
    kubectl(first_id + "original")
    pods.kubectl("delete pod copied --force")
    CONTROLLER.restart()
    until(lambda: not pods.get("copied", "kuryrport"), "the KuryrPort to go")
    assert exists(theirs)
    neutron(f"ports/{theirs}", "DELETE")


@pytest.mark.without("pools")
def test_a_kuryr_port_whose_namespace_is_gone_holds_no_pooled_port(pods, configure):
    configure("control", SMALL)
    settle()
    gone = Pods(f"{pods.namespace}-gone")
    kubectl(f"create namespace {gone.namespace}")
    gone.kubectl("wait --for create serviceaccount/default")
    gone.start("web")
    until(lambda: pool()["status"]["inUse"] == 1, "the port to be counted")
    CONTROLLER.systemctl("stop")
    kubectl(f"delete namespace {gone.namespace} --wait=false")
    until(lambda: not gone.get("web"), "the pod to go")
    forced = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": gone.namespace}, "spec": {}}
    kubectl(f"replace --raw /api/v1/namespaces/{gone.namespace}/finalize -f -", json.dumps(forced))
    try:
        CONTROLLER.restart()
        until(lambda: pool()["status"]["inUse"] == 0, "the port to be free")
        kuryrctl("drain")
        assert pod_ports() == [] and gone.get("web", "kuryrport")
    finally:
        kubectl(f"create namespace {gone.namespace}; kubectl delete namespace {gone.namespace} --wait=false")


@pytest.mark.without("pools")
def test_a_used_port_serves_no_other_pod_until_the_load_balancers_are_listed(pods, proxy, configure):
    conf = proxy.CONTROLLER_API_CONF + SMALL + "ports_pool_update_frequency = 600"
    configure("control", conf)
    settle()
    pods.start("first")
    used = port_of(pods, "first")
    # Ports whose creation the restart cut short would be adopted, and held like a used one.
    until(lambda: pool()["status"]["inUse"] == 1, "the pool to count the pod")
    settle()
    proxy.inject({"service": "api", "match": "GET /apis/openstack.org/v1/kuryringresses", "action": "hang"})
    CONTROLLER.systemctl("restart")
    pods.delete("first")
    until(lambda: pool()["status"]["ports"].get(used) == 2, "the port to be plugged afresh")
    pods.start("second")
    assert port_of(pods, "second") != used
    until(lambda: pool()["status"]["inUse"] == 2, "both ports to count as in use")
    proxy.inject()
    until(lambda: pool()["status"]["inUse"] == 1, "the used port to be free", 180)


def test_a_pod_under_a_policy_is_back_on_its_address_after_a_reboot(pods):
    client, server = pods.start("client", "node2"), pods.start("server")
    before = port_of(pods, "server")
    groups = port(before)["security_groups"]
    policies.apply(policies.document(pods.namespace, "own", {"ingress": [{"from": [{"podSelector": {}}]}]}))
    until(lambda: port(before)["security_groups"] != groups and policies.are_applied(), "the policy")
    reboot("node1")
    until(lambda: client.echoes(server.addresses[0], 1), "the pod to be back on its address")
    assert port_of(pods, "server") == before
    pods.kubectl("delete pods,networkpolicies --all --force --grace-period 0")
    until(lambda: not exists(before), "the port to go with its pod")


@pytest.mark.without("pools")
@pytest.mark.parametrize(("conf", "awaited"), [("", "create its port"), (SMALL + "ports_pool_min = 0", "pool")])
def test_a_pod_that_waits_for_a_busy_neutron_is_told_so(pods, proxy, configure, conf, awaited):
    configure("control", proxy.CONTROLLER_CONF + conf)
    proxy.inject({"service": "neutron", "match": "POST /v2.0/ports", "action": "delay", "seconds": 45, "times": 1})
    pods.create("web")
    message = await_warning(pods, "web", "WaitingForPort")
    assert "waits for Neutron" in message and awaited in message
    assert pods.running("web").addresses


@pytest.mark.without("pools")
def test_an_unpooled_port_outlasts_its_pod_while_it_is_a_member(pods, services, configure):
    configure("control", "[collector]\ninterval = 2\ngrace_period = 1")
    addresses = {name: pods.start(name).addresses[0] for name in ("before", "after")}
    ports = {name: port_of(pods, name) for name in addresses}
    services.create(selector=None, ipFamilyPolicy="SingleStack")
    services.set_endpoints(*addresses.values())
    services.await_members(*addresses.values())

    # After the restart below, only the collector knows of this port.
    pods.delete("before")
    until(lambda: not pods.get("before", "kuryrport"), "the KuryrPort to go")
    CONTROLLER.restart()
    pods.delete("after")
    assert pods.start("after").addresses[0] not in addresses.values()
    until(lambda: attempt("control", "kuryrctl gc").stdout.count("a load balancer sends to it") == 2, "both to be held")
    assert all(map(exists, ports.values()))

    services.set_endpoints()
    until(lambda: not any(map(exists, ports.values())), "the ports to go")
