"""Ports that look free and are not: in a cloned cluster, after a reboot, or while a load balancer sends to them."""

import json

import pytest
from support import policies
from support.lab import CONTROLLER, attempt, cluster_id, kubectl, neutron, pod_ports, reboot, until
from support.pod_options import port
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
    # The nodes of a real copy refuse the original's ports, which are bound to other hosts. The lab's nodes would not.
    for name in kubectl("get kuryrportpools -o name").split():
        kubectl(f"""patch {name} --type merge -p '{{"spec": {{"offer": null}}}}'""")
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
