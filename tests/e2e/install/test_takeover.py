"""The real Python Kuryr hands a running cluster over, and gets it back."""

import contextlib
import json
import subprocess
import uuid
from dataclasses import dataclass

import pytest
from support import policies
from support.features import FEATURES
from support.lab import (
    CONF,
    CONTROLLER,
    LAB,
    NODES,
    SERVICES,
    SHARE,
    attempt,
    ids,
    inventory,
    kubectl,
    neutron,
    nodes_are_clean,
    pod_ports,
    sh,
    until,
)
from support.pods import Host, Pods, RunningPing, running_stream, template
from support.policies import labelled
from support.sandbox import cni
from support.services import Services, api_service_withheld

# With its features off, the deployed controller leaves nothing in OpenStack for the Python Kuryr to find.
pytestmark = [pytest.mark.takeover, pytest.mark.without(*FEATURES)]

PYTHON_CONF = """[kubernetes]
vif_pool_driver = neutron
enabled_handlers = vif,kuryrport,service,endpoints,kuryrloadbalancer,policy,kuryrnetworkpolicy,pod_label{}
pod_security_groups_driver = policy
service_security_groups_driver = policy
[vif_pool]
ports_pool_min = 2
ports_pool_batch = 3
"""
SHARED = PYTHON_CONF.format("")
PER_NAMESPACE = PYTHON_CONF.format(",namespace,kuryrnetwork\npod_subnets_driver = namespace")
NOTHING_BUT_PODS = """[kubernetes]
vif_pool_driver = noop
enabled_handlers = vif
pod_security_groups_driver = default
connect_nodes = false
[collector]
grace_period = 2
"""
PYTHON_SHIM = "ln -sf /opt/extra/python-kuryr/bin/kuryr-cni /opt/cni/bin/kuryr-cni"
FROM_CLIENT = {"podSelector": labelled(role="web"), "ingress": [{"from": [{"podSelector": labelled(role="client")}]}]}


def script(name, *arguments):
    subprocess.run([LAB.with_name(name), *arguments], check=True)


def install(machine):
    """Installs our packages, and keeps the Python Kuryr's kuryr.conf."""
    role = "controller" if machine == "control" else "daemon"
    sh(machine, f"dpkg --install --force-confold /lab/share/packages/kuryr-{{common,{role}}}.deb")


def restart_with(more):
    sh("control", f"cat >>{CONF}", more)
    CONTROLLER.restart()


def take_over_controller():
    sh("control", "systemctl stop python-kuryr-controller")
    CONTROLLER.restart()


def take_over(node, old_shim=False):
    sh(node, "systemctl stop python-kuryr-daemon")
    install(node)
    if old_shim:
        sh(node, f"{PYTHON_SHIM}; printf '[cni_daemon]\\nserve_old_shim = true\\n' >>{CONF}")
    SERVICES[node].restart()


@dataclass
class Cluster:
    pods: Pods
    services: Services
    client: Host
    web: Host
    stranger: Host
    address: str
    # What was in OpenStack before the workloads.
    empty: set[str]

    def run(self, name, role, node="node1"):
        self.pods.apply("v1", "Pod", name, template(node=node), labels={"role": role})
        return self.pods.running(name)

    def serves_a_new_client(self, name, node="node1"):
        client = self.run(name, "client", node)
        if attempt("control", "systemctl is-active python-kuryr-controller").returncode == 0:
            # It reads the pods' addresses when a port becomes active, which may be before kubelet has published one.
            self.pods.kubectl(f"annotate --overwrite networkpolicy web newest={name}")
        until(lambda: client.echoes(self.web.addresses[0], 1) and client.echoes(self.address, 1), f"{name} to call")

    def identities(self):
        """Returns the ids of the running pods' ports, the load balancer, its floating IP and the networks."""
        ports = self.pods.kubectl("get kuryrports web client stranger -o jsonpath={..interface_id}")
        status, networks = self.services.status(), sorted(it for it in inventory() if it.startswith(("netw", "subn")))
        load_balancer = [it["id"] for it in self.services.load_balancers()], status["loadbalancer"]["id"]
        return ports, load_balancer, status["service_pub_ip_info"], self.services.ingress(), networks

    @contextlib.contextmanager
    def traffic(self):
        """Runs a ping, and a TCP stream through the Service. Neither may lose anything."""
        with RunningPing(self.client, self.web.addresses[0]), running_stream(self.client, self.address):
            yield

    def end(self):
        kubectl(f"delete namespace {self.pods.namespace} --timeout 170s")
        restart_with(NOTHING_BUT_PODS)
        until(lambda: inventory() == self.empty, "nothing to be left")
        until(nodes_are_clean, "the nodes to be clean")
        assert kubectl("get kuryrports,kuryrloadbalancers,kuryrnetworks,kuryrnetworkpolicies -A -o name") == ""


@pytest.fixture
def python_cluster():
    def start(conf):
        sh("control", "systemctl stop kuryr-controller; kuryrctl manifests | kubectl delete --ignore-not-found -f -")
        for machine in SERVICES:
            sh(machine, "dpkg --purge kuryr-controller kuryr-daemon kuryr-common; rm -rf /run/kuryr /etc/credstore/*")
        (SHARE / "python.conf").write_text(conf)
        empty, pods = inventory(), Pods(f"old-{uuid.uuid4().hex[:8]}")
        script("python-kuryr", "start", SHARE / "python.conf")
        kubectl(f"create namespace {pods.namespace}; kubectl label namespace {pods.namespace} old=yes")
        pods.kubectl("wait --for create serviceaccount/default")
        cluster = Cluster(pods, Services(pods), None, None, None, "", empty)
        cluster.web, cluster.client = cluster.run("web", "web"), cluster.run("client", "client")
        cluster.stranger = cluster.run("stranger", "stranger", "node2")
        # The Python Kuryr knows neither affinity nor classes.
        spec = {"type": "LoadBalancer", "sessionAffinity": "ClientIP", "loadBalancerClass": "example.org/other"}
        cluster.address = cluster.services.create(ports=[{"port": 8080}], **spec)["clusterIP"]
        until(lambda: cluster.services.ingress() and cluster.client.echoes(cluster.address, 1), "the Service")
        policies.apply(policies.document(pods.namespace, "web", FROM_CLIENT))
        until(lambda: not cluster.stranger.echoes(cluster.web.addresses[0], 1), "the policy to hold")
        until(lambda: cluster.client.echoes(cluster.address, 1), "the policy to allow")
        install("control")
        return cluster

    with api_service_withheld():
        yield start
        for machine in SERVICES:
            attempt(machine, "systemctl stop 'python-kuryr-*'")
        # So that one failure does not fail the rest.
        attempt("control", "systemctl stop kuryr-controller; kuryrctl uninstall --yes")
        kubectl("delete pods -A -l role --force")
        kubectl("delete namespaces -l old --timeout 170s")


def idle_ports(cluster):
    used = cluster.pods.kubectl("get kuryrports -o jsonpath={..interface_id}").split()
    return {port["id"] for port in pod_ports()} - set(used)


def pooled():
    return {
        port for pool in json.loads(kubectl("get kuryrportpools -o json"))["items"] for port in pool["spec"]["ports"]
    }


def port_of_a_new_client(cluster, name, node):
    cluster.serves_a_new_client(name, node)
    return cluster.pods.interface(name)["port_id"]


def apply_manifests():
    sh("control", "kuryrctl manifests | kubectl apply -f -")


def await_adoption(cluster):
    until(policies.are_applied, "the policy to be ours")
    cluster.services.settled()


def test_the_controller_first_and_then_node_by_node(python_cluster):
    cluster = python_cluster(PER_NAMESPACE)
    pods, web = cluster.pods, cluster.web.addresses[0]
    # One of the Python Kuryr's holes: this policy's group admits everybody.
    only_egress = {"podSelector": labelled(role="web"), "policyTypes": ["Egress"], "egress": [{}]}
    policies.apply(policies.document(pods.namespace, "hole", only_egress))
    until(lambda: cluster.stranger.echoes(web, 1), "the hole")
    report = sh("control", "kuryrctl migrate check")
    assert "1 floating IP, 1 load balancer, 3 ports, 1 network, 2 security groups" in report, report
    (stop,) = [line.split() for line in report.splitlines() if "/stranger " in line]
    assert (stop[1], stop[3]) == (f"{pods.namespace}/web", f"{pods.namespace}/web") and "/client " not in report
    before, group = cluster.identities(), pods.get("web", "kuryrnetworkpolicy")["status"]["securityGroupId"]
    with cluster.traffic():
        apply_manifests()
        take_over_controller()
        await_adoption(cluster)
        assert not cluster.stranger.echoes(web, 1)
        cluster.serves_a_new_client("by-the-python-daemon")
        idle = idle_ports(cluster)
        for node in NODES:
            take_over(node)
            cluster.serves_a_new_client(f"on-{node}", node)
        # The first pod on a node does not wait for this, so it may have a new port.
        until(lambda: idle and idle <= pooled(), "the idle ports to be in our pools")
        for node in NODES:
            ports = (port_of_a_new_client(cluster, f"later-{number}-on-{node}", node) for number in range(10))
            assert any(port in idle for port in ports), f"No pod on {node} got an idle port of the Python Kuryr"
    assert cluster.identities() == before
    assert pods.get("web", "kuryrnetworkpolicy")["status"]["securityGroupId"] == group
    cluster.services.await_event("FieldNotHonoured", "keeps the floating IP")

    pid = cluster.client.prefix.split()[-1]
    names = f"K8S_POD_NAMESPACE={pods.namespace};K8S_POD_NAME=client"
    sandbox = {"CONTAINERID": "old", "IFNAME": "eth0", "NETNS": f"/proc/{pid}/ns/net", "ARGS": names}
    assert cni("CHECK", **sandbox) is None
    assert cni("CHECK", **sandbox | {"ARGS": names.replace("client", "web")})["code"] == 3
    cluster.client.run("ip route delete default")
    assert "lacks the route" in cni("CHECK", **sandbox)["msg"]
    pods.kubectl("delete pod client")
    until(lambda: "which the Python Kuryr plugged, is unplugged" in SERVICES["node1"].log(), "the DEL")
    cluster.end()


def test_node_by_node_and_then_the_controller(python_cluster):
    cluster = python_cluster(SHARED)
    policies.apply(policies.document(cluster.pods.namespace, "deny", {"podSelector": labelled(role="stranger")}))

    def group_of_deny():
        return (cluster.pods.get("deny", "kuryrnetworkpolicy") or {}).get("status", {}).get("securityGroupId")

    until(group_of_deny, "the Python Kuryr's group")
    before = cluster.identities()
    with cluster.traffic():
        apply_manifests()
        for node in NODES:
            take_over(node, old_shim=node == "node2")
            cluster.serves_a_new_client(f"on-{node}", node)
        sh("control", "systemctl stop python-kuryr-controller")
        idle = idle_ports(cluster)
        assert "0 orphans" in sh("control", "kuryrctl gc --delete")
        take_over_controller()
        await_adoption(cluster)
        until(lambda: idle and idle <= pooled(), "the idle ports to be in our pools")
        for node in NODES:
            cluster.serves_a_new_client(f"later-on-{node}", node)
    assert cluster.identities() == before and not cluster.stranger.echoes(cluster.web.addresses[0], 1)
    assert group_of_deny() is None
    assert "rules: 0.\nNodes on which this Kuryr's daemon has not run: 0." in sh("control", "kuryrctl migrate check")
    cluster.end()


def test_going_back_and_forth_again(python_cluster):
    cluster = python_cluster(PER_NAMESPACE)
    pods, before = cluster.pods, cluster.identities()
    with cluster.traffic():
        apply_manifests()
        for node in NODES:
            take_over(node)
        take_over_controller()
        await_adoption(cluster)
        ours = cluster.run("ours", "client")
        restart_with("[kubernetes]\nconnect_nodes = false\n")
        until(lambda: not neutron("security-groups?name=kuryr-nodes")["security_groups"], "the nodes to leave")
        CONTROLLER.systemctl("stop")
        assert "run this again" in sh("control", "kuryrctl migrate back")
    # The Python controller takes a client out of our groups before its server has a group that admits it.
    sh("control", "systemctl start python-kuryr-controller")
    until(lambda: "is the Python Kuryr's" in sh("control", "kuryrctl migrate back"), "our groups to go", pause=5)
    until(lambda: cluster.client.echoes(cluster.address, 1), "the Python Kuryr's group to admit the client")
    with cluster.traffic():
        for node in NODES:
            sh(node, f"dpkg --purge kuryr-daemon; {PYTHON_SHIM}; systemctl start python-kuryr-daemon")
        cluster.serves_a_new_client("theirs")
    assert cluster.identities() == before and policies.groups() == {}
    assert ours.echoes(cluster.address) and not cluster.stranger.echoes(cluster.web.addresses[0], 1)
    pods.kubectl("delete pod ours")
    until(lambda: not pods.get("ours", "kuryrport"), "the Python Kuryr to release our pod's port")
    take_over_controller()
    for node in NODES:
        take_over(node)
    await_adoption(cluster)
    cluster.end()


def test_check_finds_state_from_before_victoria_and_a_short_quota(python_cluster, undo):
    cluster = python_cluster(SHARED)
    sh("control", "systemctl stop python-kuryr-controller")
    cluster.pods.apply("v1", "Pod", "ancient", template(), annotations={"openstack.org/kuryr-vif": "{}"})
    cluster.services.create("ancient", {"annotations": {"openstack.org/kuryr-lbaas-spec": "{}"}})
    quota = f"quotas/{ids()['PROJECT']}"
    neutron(quota, "PUT", {"quota": {"security_group": 4, "force": True}})
    everything, done = inventory(), attempt("control", "kuryrctl migrate check")
    neutron(quota, "PUT", {"quota": {"security_group": -1}})
    assert done.returncode == 3 and inventory() == everything
    assert done.stdout.count(f"before Victoria: {cluster.pods.namespace}/ancient.") == 2, done.stdout
    assert "openstack quota set --secgroups" in done.stdout
    cluster.pods.kubectl("delete pod,service ancient --force")
    # Uninstalling needs no takeover first.
    sh("control", "kuryrctl uninstall --yes")
    assert inventory() == cluster.empty
    kubectl(f"delete namespace {cluster.pods.namespace} --timeout 170s")
