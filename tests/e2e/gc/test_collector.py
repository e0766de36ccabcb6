"""Orphans, drift, `kuryrctl gc` and `kuryrctl uninstall`."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support import policies, pools
from support.features import FEATURES, SHORT_GRACE_PERIOD, all_but
from support.lab import (
    CONF,
    CONTROLLER,
    LAB,
    SERVICES,
    attempt,
    cluster_id,
    ids,
    inventory,
    kubectl,
    neutron,
    nodes_are_clean,
    octavia,
    pod_ports,
    sh,
    until,
)
from support.pools import inventory_without_pools, ports_in_use
from support.services import Services, floating_ips, load_balancers

OFTEN = SHORT_GRACE_PERIOD + "interval = 3\n"
BY_HAND = "[collector]\nmax_deletions = 0\ninterval = 3"
ON_NODE1 = {"binding:host_id": "node1"}


def ports(count, description, **fields):
    port = {"device_owner": "compute:kuryr", "network_id": ids()["POD_NETWORK"], "project_id": ids()["PROJECT"]}
    made = neutron("ports", "POST", {"ports": [{**port, "description": description, **fields}] * count})
    return {port["id"] for port in made["ports"]}


def ours(owner):
    return f"kuryr cluster={cluster_id()} {owner}"


def kuryrctl(arguments, stdin=""):
    return attempt("control", f"kuryrctl {arguments}", stdin)


def counters():
    """Returns the restore counter that Kubernetes has, and a list of those that OpenStack has."""
    lease = kubectl("-n kube-system get lease kuryr-counter --ignore-not-found -o json")
    names = [scope["name"] for scope in neutron("address-scopes")["address_scopes"]]
    in_openstack = [name.removeprefix(ours("counter=")) for name in names if name.startswith(ours("counter="))]
    return lease and json.loads(lease)["metadata"]["annotations"]["kuryr.openstack.org/counter"], in_openstack


def agreed_counter():
    in_kubernetes, in_openstack = counters()
    return in_openstack == [in_kubernetes] and in_kubernetes


def remove_by_force(pods, name):
    pods.kubectl(f"""patch {name} --type merge -p '{{"metadata": {{"finalizers": null}}}}'""")
    pods.kubectl(f"delete {name} --ignore-not-found")


@pytest.mark.recovery
def test_a_restored_cluster_deletes_no_orphan_until_the_operator_confirms(pods, configure):
    """To imitate a snapshot from just before a Service was made, the test removes it and resets the counter."""
    services = Services(pods)
    configure("control", OFTEN)
    before, snapshot = inventory_without_pools(), until(agreed_counter, "the counter")
    services.create(type="LoadBalancer")
    until(services.ingress, "the floating IP")
    services.settled()
    until(lambda: agreed_counter() not in (False, snapshot), "the Service to be counted")
    CONTROLLER.systemctl("stop")
    remove_by_force(pods, "kuryrloadbalancer/web")
    pods.kubectl("delete service web")
    kubectl(f"-n kube-system annotate --overwrite lease kuryr-counter kuryr.openstack.org/counter={snapshot}")
    newer = inventory_without_pools()
    for _ in range(2):
        CONTROLLER.restart()
        until(lambda: CONTROLLER.log().count("No orphan is deleted") > 1, "two passes past the grace period")
        assert inventory_without_pools() == newer and len(services.load_balancers()) == len(floating_ips()) == 1
    assert "restored from a snapshot" in kuryrctl("gc").stdout
    assert "restored from a snapshot" in kuryrctl("uninstall --yes").stderr
    assert kuryrctl("gc --delete").returncode == 0
    until(lambda: inventory_without_pools() == before, "the load balancer and its floating IP to go")
    ports(1, ours("pod=gone"))
    until(lambda: not ports_in_use(), "the collector to go on")


@pytest.mark.recovery
def test_after_a_restore_a_load_balancers_members_keep_their_addresses_and_its_floating_ip_can_be_kept(pods, configure):
    """The imitated snapshot is older than the pod and its Service, so it lists the pod's port as unused."""
    services, manual = Services(pods), (Path(__file__).parents[3] / "docs/restoring-etcd.md").read_text()
    configure("control", SHORT_GRACE_PERIOD)
    pools.settle()
    snapshot, unused = until(agreed_counter, "the counter"), pools.pool()
    services.backend("late")
    port_id = pods.interface("late")["port_id"]
    services.create(type="LoadBalancer", allocateLoadBalancerNodePorts=False)
    (address,) = until(services.ingress, "the floating IP")
    services.await_members(pods.running("late").addresses[0])
    until(lambda: agreed_counter() not in (False, snapshot), "the Service to be counted")
    CONTROLLER.systemctl("stop")
    pods.delete("late")
    for name in "kuryrport/late", "kuryrloadbalancer/web", "service/web":
        remove_by_force(pods, name)
    kubectl(f"-n kube-system annotate --overwrite lease kuryr-counter kuryr.openstack.org/counter={snapshot}")
    assert pools.pool()["spec"]["ports"][port_id] == unused["spec"]["ports"][port_id]
    CONTROLLER.restart()
    until(lambda: "Ports stay reserved" in CONTROLLER.log(), "the hold")
    pools.kuryrctl("drain")
    assert port_id in {port["id"] for port in pod_ports()}
    for command in "doctor", "status":
        done = kuryrctl(command)
        assert done.returncode == 3 and "restored from a snapshot" in " ".join(done.stdout.split()), done

    (keep,) = re.findall(r"openstack floating ip set .*", manual)
    subprocess.run([LAB, *keep.replace("ADDRESS", address).split()], check=True)
    assert kuryrctl("gc --delete").returncode == 0
    until(lambda: not services.load_balancers(), "the load balancer to go")
    (kept,) = floating_ips()
    configure("control", f"{SHORT_GRACE_PERIOD}[grants]\nfloating_ips = {pods.namespace}:{address}")
    services.create(type="LoadBalancer", loadBalancerIP=address)
    assert until(services.ingress, "the same floating IP") == [address]
    until(lambda: pools.pool()["status"]["inUse"] == 0, "the port to be free")
    services.clear()
    neutron(f"floatingips/{kept['id']}", "DELETE")


@pytest.mark.recovery
def test_another_kuryrs_ports_stay_and_lists_name_the_project(pods, faults, configure):
    (kept,) = ports(1, "", **ON_NODE1)
    ports(1, ours("pod=gone"))
    configure("control", faults.CONTROLLER_CONF + OFTEN)
    until(lambda: len(ports_in_use()) < 2, "our orphan to go")
    assert [port["id"] for port in ports_in_use()] == [kept] and kept not in kuryrctl("gc").stdout
    neutron(f"ports/{kept}", "DELETE")
    lists = faults.requests("neutron GET /v2.0/ports?device_owner=compute%3Akuryr&")
    assert lists and all(f"project_id={ids()['PROJECT']}" in request for request in lists)


@pytest.mark.recovery
@pytest.mark.without("pools")
def test_deleting_most_of_the_ports_needs_force(pods, configure):
    pods.start("web")
    kept, orphans = pods.only_port("web")["id"], ports(11, ours("pod=gone"))
    configure("control", OFTEN)
    # The other three are the pod's port and the two nodes' own ports.
    until(lambda: CONTROLLER.log().count("11 of this cluster's 14 ports seem to be orphans") > 1, "two passes")
    listing, refusal = kuryrctl("gc"), kuryrctl("gc --delete")
    assert listing.returncode == 0 and all(port in listing.stdout for port in orphans) and kept not in listing.stdout
    assert refusal.returncode == 1 and "--force" in refusal.stderr and len(pod_ports()) == 12
    assert kuryrctl("gc --delete --force").returncode == 0
    assert [port["id"] for port in pod_ports()] == [kept]


@pytest.mark.recovery
def test_custom_resources_in_a_force_deleted_namespace_hold_nothing_and_are_reported(pods, configure):
    configure("control", policies.PER_NAMESPACE + OFTEN)
    pods.start("web")
    CONTROLLER.systemctl("stop")
    kubectl(f"delete namespace {pods.namespace} --wait=false")
    until(lambda: not pods.get("web"), "the pod to go")
    forced = json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": pods.namespace}, "spec": {}})
    kubectl(f"replace --raw /api/v1/namespaces/{pods.namespace}/finalize -f -", forced)
    told = f"Namespace {pods.namespace} is gone, but"
    until(lambda: told in kuryrctl("gc").stdout, "gc to tell")
    assert told in kuryrctl("uninstall --yes").stderr
    CONTROLLER.restart()
    until(lambda: told in CONTROLLER.log(), "the log to tell")
    until(lambda: not pod_ports() and not policies.namespace_networks(), "the port and the network to go")
    sh("control", kuryrctl("gc").stdout.split("`")[1])
    until(lambda: not kubectl("get kuryrports,kuryrnetworks -A -o name"), "the custom resources to go")
    kubectl(f"wait --for delete namespace/{pods.namespace}; kubectl create namespace {pods.namespace}")


@pytest.mark.recovery
def test_only_this_clusters_orphans_go(pods, configure, create, undo):
    configure("control", BY_HAND)
    project, before = {"project_id": ids()["PROJECT"]}, inventory_without_pools()

    def resources(mark, address):
        subnet = {"vip_subnet_id": ids()["SERVICE_SUBNET"], "vip_address": address, "name": f"{pods.namespace}/web"}
        fields = {**subnet, **project, "description": mark("service=gone")}
        load_balancer = octavia("loadbalancers", "POST", {"loadbalancer": fields})["loadbalancer"]["id"]
        floating = {"floating_network_id": ids()["PUBLIC_NETWORK"], "description": mark("service=gone")}
        network = {"name": f"uid/{pods.namespace}", "description": mark("namespace=gone")}
        ip = neutron("floatingips", "POST", {"floatingip": floating | project})["floatingip"]["id"]
        net = neutron("networks", "POST", {"network": network | project})["network"]["id"]
        return load_balancer, ip, net, *ports(1, mark("pod=gone"))

    for n, mark in enumerate([lambda owner: f"kuryr cluster=other {owner}", lambda _: ""]):
        load_balancer, ip, net, port = resources(mark, f"10.96.100.{n + 1}")
        undo.callback(
            until, lambda b=load_balancer: b not in [it["id"] for it in load_balancers()], "the load balancer to go"
        )
        undo.callback(octavia, f"loadbalancers/{load_balancer}?cascade=true", "DELETE")
        undo.callback(neutron, f"floatingips/{ip}", "DELETE")
        undo.callback(neutron, f"networks/{net}", "DELETE")
    create(
        "port", network_id=ids()["POD_NETWORK"], fixed_ips=[], device_owner="compute:nova", description=ours("pod=x")
    )
    theirs, foreign_ports = inventory_without_pools(), ports_in_use()
    orphans = resources(ours, "10.96.100.9")
    until(lambda: kuryrctl("gc").stdout.count("orphan: ") == len(orphans), "kuryrctl gc to list them")
    assert all(orphan in kuryrctl("gc").stdout for orphan in orphans)
    configure("control", SHORT_GRACE_PERIOD)
    until(lambda: inventory_without_pools() <= theirs, "the orphans to go")
    assert inventory_without_pools() == theirs > before
    for port in foreign_ports:
        neutron(f"ports/{port['id']}", "DELETE")


@pytest.mark.recovery
def test_a_running_pods_drift_is_repaired_or_named(pods, configure):
    configure("control", OFTEN)
    unbound, off_bridge, client = pods.start("unbound"), pods.start("off-bridge"), pods.start("client", "node2")
    pods.start("lost")
    neutron(f"ports/{pods.only_port('lost')['id']}", "DELETE")
    neutron(f"ports/{pods.only_port('unbound')['id']}", "PUT", {"port": {"binding:host_id": ""}})
    sh("node1", f"ovs-vsctl del-port tap{pods.only_port('off-bridge')['id'][:11]}")
    assert "Delete the pod" in pods.event("PortLost")
    until(lambda: pods.only_port("unbound")["binding:host_id"] == "node1", "the port to be bound again")
    until(lambda: client.pings(off_bridge.addresses[0]), "the pod to be on the bridge again")
    assert client.echoes(unbound.addresses[0]) and len(pods.events("PortLost")) == 1


def populate(pods):
    services = Services(pods)
    services.backend("web")
    services.create(type="LoadBalancer")
    spec = {"ingress": [{"from": [{"podSelector": {}}]}]}
    policies.apply(policies.document(pods.namespace, "guard", spec))
    pods.running("web")
    until(lambda: services.ingress() and services.settled()["members"], "the Service to be published")
    until(policies.are_applied, "the policy")


@pytest.mark.recovery
def test_malformed_custom_resources_of_every_kind_hold_nothing_up(pods):
    def store(kind, name, **fields):
        body = {"apiVersion": "openstack.org/v1", "kind": kind, "metadata": {"name": name}, **fields}
        pods.kubectl("create --validate=false -f -", json.dumps(body))

    CONTROLLER.systemctl("stop")
    uid = pods.create_without_sandbox("odd")
    old_vif = {"eth0": {"default": True, "vif": {"versioned_object.name": "VIFBridge"}}}
    store("KuryrPort", "odd", spec={"podUid": uid, "podNodeName": "node1"}, status={"vifs": old_vif})
    store("KuryrPort", "bare", spec={"podUid": "gone", "podNodeName": "node1"})
    store("KuryrLoadBalancer", "bare", spec={"ip": "nonsense"})
    store("KuryrNetwork", "bare")
    rules = {"ingressSgRules": [], "egressSgRules": [], "podSelector": {}, "policyTypes": []}
    store("KuryrNetworkPolicy", "bare", spec=rules, status={"securityGroupRules": [], "securityGroupId": "?"})
    for service in SERVICES.values():
        service.restart()
    assert "Delete the pod" in pods.event("UnusableKuryrPort")
    populate(pods)
    assert CONTROLLER.probe("ready") == "ok"
    pods.kubectl("delete pods,services,networkpolicies,kuryrnetworks --all")


@pytest.mark.without(*FEATURES)
@pytest.mark.recovery
def test_uninstall_asks_first_and_leaves_nothing(pods, undo):
    """It starts with every feature off, to learn what OpenStack holds without Kuryr, and then turns them all on."""
    before, original = inventory(), sh("control", f"cat {CONF}")
    undo.callback(subprocess.run, [LAB.with_name("kuryr"), "start"], check=True)
    undo.callback(sh, "control", f"cat >{CONF}", original + "\n")
    sh("control", f"cat >>{CONF}", all_but() + policies.PER_NAMESPACE + pools.SMALL)
    CONTROLLER.restart()
    populate(pods)
    pods.kubectl("""patch pod web --type merge -p '{"metadata": {"labels": {"seen": "yes"}}}'""")
    refusal = kuryrctl("uninstall", "uninstall\n")
    assert "Stop every kuryr-controller" in refusal.stderr and "Type" not in refusal.stdout
    CONTROLLER.systemctl("stop")
    pods.kubectl(
        """patch pod web --type merge -p '{"metadata": {"finalizers": ["kuryr.openstack.org/pod-finalizer"]}}'"""
    )
    # A KuryrPort that names an unmarked port shows that the cluster had the Python Kuryr.
    neutron(f"ports/{pods.interface('web')['port_id']}", "PUT", {"port": {"description": ""}})
    _idle, plugged = ports(2, "", **ON_NODE1)
    sh("node1", f"ovs-vsctl add-port br-int other -- set interface other type=internal external_ids:iface-id={plugged}")
    undo.callback(sh, "node1", "ovs-vsctl --if-exists del-port other")
    until(lambda: neutron(f"ports/{plugged}")["port"]["status"] == "ACTIVE", "the other Kuryr's port to be active")
    assert all(counters())
    full, declined = inventory(), kuryrctl("uninstall", "no\n")
    assert declined.returncode == 1 and "1 pod will have no network" in declined.stdout and inventory() == full
    network = pods.get(pods.namespace, "kuryrnetwork")["status"]["netId"]
    (vm,) = ports(1, "", network_id=network, device_owner="compute:nova")
    done = kuryrctl("uninstall", "uninstall\n")
    assert done.returncode == 0 and f"Network {network} is not deleted, since port {vm}" in done.stdout, done
    assert f"Port {plugged} has no mark" in done.stdout and [port["id"] for port in pod_ports()] == [plugged]
    for port in vm, plugged:
        neutron(f"ports/{port}", "DELETE")
    assert kuryrctl("uninstall --yes").returncode == 0
    assert (inventory(), counters()) == (before, ("", []))
    assert (
        kubectl("get kuryrports,kuryrportpools,kuryrloadbalancers,kuryrnetworks,kuryrnetworkpolicies -A -o name") == ""
    )
    assert "kuryr" not in json.dumps([pods.get("web")["metadata"].get(key) for key in ("finalizers", "annotations")])
    assert Services(pods).ingress() == [] and "kuryr" not in kubectl("-n kube-system get leases -o name")
    pods.kubectl("delete pods,services,networkpolicies --all")
    until(lambda: nodes_are_clean() and "kuryr0" not in sh("node1", "ip link"), "the nodes to be clean")
    sh("control", f"cat >{CONF}", original + "\n")
