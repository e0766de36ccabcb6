"""A network and a project for each namespace."""

import json

import pytest
from support import policies, pools
from support.features import SHORT_GRACE_PERIOD, controller_settings
from support.lab import CONTROLLER, ids, keystone, kubectl, neutron, pod_ports, until
from support.pods import Pods, template
from support.policies import PER_NAMESPACE, namespace_networks
from support.services import load_balancers, node

pytestmark = [pytest.mark.policy, pytest.mark.usefixtures("networks_go")]
ANNOTATION = "openstack.org/kuryr-project"


@pytest.fixture(scope="module", autouse=True)
def network_per_namespace():
    with controller_settings(PER_NAMESPACE + SHORT_GRACE_PERIOD):
        yield


@pytest.fixture
def networks_go(services, pods):
    yield
    kubectl(f"delete namespace {pods.namespace} --ignore-not-found --timeout 170s")
    until(lambda: not namespace_networks(), "the networks to go")


def make(namespace):
    kubectl(f"create namespace {namespace}")
    kubectl(f"-n {namespace} wait --for create serviceaccount/default")
    return Pods(namespace)


def network_of(pods):
    return namespace_networks()[pods.get(pods.namespace, "namespace")["metadata"]["uid"]]


def is_gone(pods):
    return pods.get(pods.namespace, "namespace") is None


def test_a_namespace_goes_in_order_while_all_in_it_is_in_progress(pods, services, faults, configure):
    configure("control", faults.CONTROLLER_CONF)
    services.backend("one")
    address = services.create()["clusterIP"]
    node("node2").await_replies({"one"}, address)
    network, mark = network_of(pods)["id"], pod_ports()[0]["description"].split(" pool=")[0]
    detached = {"network_id": network, "project_id": ids()["PROJECT"], "description": f"{mark} pod=gone"}
    neutron("ports", "POST", {"port": detached})
    faults.inject({"service": "neutron", "match": "POST /v2.0/ports", "action": "delay", "seconds": 4})
    for number in range(4):
        services.backend(f"late-{number}", f"node{number % 2 + 1}")
    services.create("second", selector={"role": "web"})
    faults.forget_requests()
    kubectl(f"delete namespace {pods.namespace} --wait=false")
    until(lambda: is_gone(pods), "the namespace to go", 170)
    steps = ("DELETE /v2/lbaas", "DELETE /v2.0/ports", "remove_router_interface", "DELETE /v2.0/networks")
    calls = faults.requests("")
    load_balancer, port, interface, last = ([n for n, call in enumerate(calls) if step in call] for step in steps)
    assert max(load_balancer + port) < min(interface) <= max(interface) < min(last), calls
    assert (namespace_networks(), pod_ports(), pools.pools()) == ({}, [], [])
    assert [it["name"] for it in load_balancers()] == ["default/kubernetes"]
    assert "rror" not in CONTROLLER.log()


def test_a_recreated_namespace_gets_a_new_network_and_an_unused_namespace_none(pods):
    unused = [f"{pods.namespace}-{number}" for number in range(10)]
    kubectl(
        "create -f -",
        "".join(json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": it}}) for it in unused),
    )
    pods.start("old")
    old = network_of(pods)["id"]
    # The namespace is deleted by force, so that the old network is still there when the new one is made.
    CONTROLLER.systemctl("stop")
    kubectl(f"delete namespace {pods.namespace} --wait=false")
    for name in f"kuryrnetwork {pods.namespace}", "kuryrport old":
        pods.kubectl(f"""patch {name} --type merge -p '{{"metadata": {{"finalizers": null}}}}'""")
    until(lambda: is_gone(pods), "the namespace to go")
    make(pods.namespace).create("new")
    CONTROLLER.restart()
    new = pods.running("new")
    until(lambda: len(namespace_networks()) == 1, "the old network to go")
    assert network_of(pods)["id"] != old
    assert all(node("node2").echoes(address) for address in new.addresses)
    kubectl(f"delete namespace {' '.join(unused)} {pods.namespace} --timeout 170s")
    assert node("node2").echoes(make(pods.namespace).start("third").addresses[0])
    assert len(namespace_networks()) == 1


def test_lost_replies_make_nothing_twice_and_a_vm_keeps_its_network(pods, faults):
    calls = ("POST /v2.0/networks", "POST /v2.0/subnets", "PUT /v2.0/routers")
    faults.inject(*({"service": "neutron", "match": call, "action": "lose-reply", "times": 1} for call in calls))
    pod = pods.start("web")
    assert all(node("node2").echoes(address) for address in pod.addresses)
    ((network,), status) = namespace_networks().values(), pods.get(pods.namespace, "kuryrnetwork")["status"]
    assert (len(network["subnets"]), status["netId"], status["routerId"]) == (2, network["id"], ids()["ROUTER"])
    foreign = {"network_id": network["id"], "project_id": ids()["PROJECT"], "device_owner": "compute:nova"}
    foreign = neutron("ports", "POST", {"port": foreign})["port"]["id"]
    kubectl(f"delete namespace {pods.namespace} --wait=false")
    until(lambda: foreign in kubectl("get events -A --field-selector reason=NetworkInUse"), "an Event on the VM's port")
    assert len(neutron(f"ports?network_id={network['id']}&device_id={ids()['ROUTER']}")["ports"]) == 2
    neutron(f"ports/{foreign}", "DELETE")


def test_a_namespace_may_name_an_allowed_project_only(pods, services, configure, undo):
    project = keystone("projects", "POST", {"project": {"name": pods.namespace}})["project"]["id"]
    undo.callback(keystone, f"projects/{project}", "DELETE")
    drivers = "".join(f"{it}_project_driver = annotation\n" for it in ("pod", "service", "namespace", "network_policy"))
    configure("control", f"[kubernetes]\n{drivers}allowed_projects = {project}")
    kubectl(f"annotate namespace {pods.namespace} {ANNOTATION}={'f' * 32}")
    services.backend("one")
    assert "allowed_projects" in pods.event("ProjectRefused")
    assert (pod_ports(), namespace_networks()) == ([], {})
    kubectl(f"annotate namespace {pods.namespace} {ANNOTATION}={project} --overwrite")
    policies.apply(policies.document(pods.namespace, "guard", {"ingress": [{"from": [{"podSelector": {}}]}]}))
    pods.apply("v1", "Pod", "client", template(node="node2"))
    pods.running("client").await_replies({"one"}, services.create()["clusterIP"])
    (group,) = (group for purpose, group in policies.groups().items() if purpose.startswith("rules"))
    made = [pods.only_port("one"), network_of(pods), group, *services.load_balancers()]
    assert [it["project_id"] for it in made] == [project] * 4
    configure("control", "")
    pods.kubectl("delete networkpolicy guard")
    until(lambda: group["id"] not in json.dumps(policies.groups()), "the group to go, although its driver has")


def test_pods_stay_within_reach_when_the_driver_is_changed(pods, configure):
    old = pods.start("old")
    configure("control", "[kubernetes]\npod_subnets_driver = default")
    assert pods.start("new").addresses[0].startswith("10.244.")
    until(lambda: "10.128.0.0/14" not in node("node2").run("ip route"), "the route to the pool to go")
    until(lambda: all(node("node2").echoes(address) for address in old.addresses), "the old pod to answer")


def test_many_networks_at_once_survive_conflicts_and_lose_no_update(pods, faults, configure, undo):
    configure("control", faults.CONTROLLER_CONF)
    conflict = {"service": "neutron", "action": "status", "status": 409, "times": 3}
    faults.inject({**conflict, "match": "POST /v2.0/subnets"}, {**conflict, "match": "PUT /v2.0/routers"})
    spaces = [make(f"{pods.namespace}-{n}") for n in range(6)]
    try:
        for space in spaces:
            space.create("web")
        # Somebody else takes from the same pool, and changes the same router, meanwhile.
        network = neutron("networks", "POST", {"network": {"project_id": ids()["PROJECT"]}})["network"]["id"]
        undo.callback(neutron, f"networks/{network}", "DELETE")
        fields = {"network_id": network, "subnetpool_id": ids()["SUBNET_POOL"], "ip_version": 4}
        theirs = neutron("subnets", "POST", {"subnet": {**fields, "project_id": ids()["PROJECT"]}})["subnet"]
        router, interface = f"routers/{ids()['ROUTER']}", {"subnet_id": theirs["id"]}
        neutron(f"{router}/add_router_interface", "PUT", interface)
        undo.callback(neutron, f"{router}/remove_router_interface", "PUT", interface)
        hosts = [space.running("web") for space in spaces]
        assert all(hosts[0].pings(address) for host in hosts[1:] for address in host.addresses)
        assert hosts[0].pings(theirs["gateway_ip"])
        assert [len(network["subnets"]) for network in namespace_networks().values()] == [2] * len(spaces)
    finally:
        kubectl(f"delete namespace {' '.join(space.namespace for space in spaces)} --timeout 170s")
