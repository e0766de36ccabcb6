"""Kuryr in pods: the image of `make image` under the shipped manifests, on machines that have no Kuryr of their own."""

import json
import shutil

import pytest
from support import pools
from support.features import FEATURES
from support.installs import (
    CONFLIST,
    PLUGIN,
    ROOT,
    debs_purged,
    namespace,
    nothing_is_left,
    only,
    pod_test,
    present,
    run,
)
from support.lab import CONTROL, LAB, NODES, SHARE, attempt, inventory, kubectl, sh, until, write
from support.pods import Pods, RunningPing
from support.services import Services, node, node_interface

# With its features off, the deployed controller leaves nothing in OpenStack. The one in pods has them all on.
pytestmark = [pytest.mark.packages, pytest.mark.without(*FEATURES), pytest.mark.usefixtures("in_pods")]

DAEMONS = "daemonset/kuryr-cni-ds"
CONTROLLERS = "deployment/kuryr-controller"
MANIFESTS = "/lab/share/kubernetes"
TEMPLATE = "/etc/cni/net.d/kuryr.conflist.template"
SETTINGS = f"""
[kubernetes]
api_root = https://{CONTROL}:6443
[neutron_defaults]
pod_subnet = pod,pod-v6
pod_security_groups = kuryr-sg
service_subnet = service,service-v6
"""
LOGIN = f"""
auth_url = http://{CONTROL}:5000/v3
username = kuryr
password = kuryr
project_name = kuryr
default_domain_name = Default
"""


def system(arguments):
    return kubectl(f"-n kube-system {arguments}")


def roll_out(workload):
    system(f"rollout restart {workload}")
    system(f"rollout status {workload} --timeout 150s")


def our_pods():
    return json.loads(system("get pods -o json"))["items"]


def in_daemon(name, command):
    (pod,) = (it for it in our_pods() if it["spec"]["nodeName"] == name and "app" in it["metadata"]["labels"])
    return attempt("control", f"kubectl -n kube-system exec {pod['metadata']['name']} -- {command}")


def remove():
    """Removes Kuryr with the steps in docs/in-pods.md."""
    kuryrctl = "/lab/share/common/usr/bin/kuryrctl"
    sh("control", "dpkg --extract /lab/share/packages/kuryr-common.deb /lab/share/common")
    for label in "name=kuryr-controller", "app=kuryr-cni":
        print(attempt("control", f"kubectl -n kube-system logs --prefix --tail 30 -l {label}").stdout)
    system(f"delete --cascade=foreground {CONTROLLERS}")
    sh("control", f"{kuryrctl} uninstall --config-dir {MANIFESTS} --kubeconfig $KUBECONFIG --yes")
    assert not any(present(name, "/sys/class/net/kuryr0") for name in NODES)
    for name in NODES:
        kubectl(f"drain {name} --ignore-daemonsets --force --grace-period 1")
    kubectl(f"delete --cascade=foreground --ignore-not-found -k {MANIFESTS}")
    sh("control", f"{kuryrctl} manifests | kubectl delete --ignore-not-found -f -")
    for name in NODES:
        sh(name, f"rm {PLUGIN} {CONFLIST}")
        kubectl(f"uncordon {name}")


@pytest.fixture(scope="module")
def in_pods():
    """Replaces the packages with Kuryr in pods. Yields what OpenStack held before those started."""
    shutil.copy(only("kuryr-*-image.tar"), SHARE / "image.tar")
    manifests = shutil.copytree(ROOT / "etc/kuryr/kubernetes", SHARE / "kubernetes", dirs_exist_ok=True)
    for name, more in ("kuryr.conf", SETTINGS), ("login.conf", LOGIN):
        (manifests / name).write_text((manifests / name).read_text() + more)
    with debs_purged():
        before = inventory()
        for name in NODES:
            sh(name, "ctr -n k8s.io images import /lab/share/image.tar; rm -r /run/kuryr")
        # As on a new cluster, where only tolerations let the pods in.
        kubectl("wait --for condition=Ready=false nodes --all --timeout 90s")
        try:
            kubectl(f"apply -k {MANIFESTS}")
            for workload in CONTROLLERS, DAEMONS:
                system(f"rollout status {workload} --timeout 150s")
            kubectl("wait --for condition=Ready nodes --all --timeout 90s")
            until(lambda: all(node_interface(name).get("port") for name in NODES), "the nodes' ports")
            yield before
        finally:
            if system(f"get {CONTROLLERS} --ignore-not-found"):
                remove()


@pytest.fixture
def pods():
    with namespace() as pods:
        yield pods
    assert {status["restartCount"] for pod in our_pods() for status in pod["status"]["containerStatuses"]} == {0}


def test_the_image_runs_the_pod_test(pods):
    assert not any(present(name, "/usr/bin/kuryr*") for name in NODES)
    pod_test(pods)


def test_a_service_answers_on_its_cluster_ip_and_on_a_node_port(pods):
    services = Services(pods)
    services.backend("web")
    spec = services.create(type="NodePort")
    pods.start("client", "node2").await_replies({"web"}, spec["clusterIP"])
    # The image's nft has written the rule for this.
    node("node1").await_replies({"web"}, node("node2").addresses[0], spec["ports"][0]["nodePort"])


def test_a_rollout_loses_no_packet(pods):
    here, beside, there = pods.start("here"), pods.start("beside"), pods.start("there", "node2")
    # A userspace bridge may drop a tunnelled packet whenever it gets a port.
    pools.settle()
    before = {pod["metadata"]["uid"] for pod in our_pods()}
    plugin = sh("node1", f"stat -c %i {PLUGIN}")
    local, remote = RunningPing(here, beside.addresses[0]), RunningPing(there, here.addresses[0])
    with local, remote:
        for workload in DAEMONS, CONTROLLERS:
            roll_out(workload)
        until(lambda: not before & {pod["metadata"]["uid"] for pod in our_pods()}, "the old pods to go")
    print(f"answered: {len(local.answered())} on one node, and {len(remote.answered())} between two")
    # Written in place, the plugin would have been half there for a moment.
    assert sh("node1", f"stat -c %i {PLUGIN}") != plugin
    assert present("node1", "/opt/cni/bin/.kuryr*") == []
    assert pods.start("later").pings(here.addresses[0])


def test_an_operators_template_becomes_the_cni_configuration(pods, undo):
    own = '{"cniVersion": "1.0.0", "name": "kuryr", "plugins": [{"type": "kuryr-cni"}]}'
    undo.callback(roll_out, DAEMONS)
    undo.callback(sh, "node1", f"rm {TEMPLATE} {CONFLIST}")
    write("node1", TEMPLATE, own)
    roll_out(DAEMONS)
    assert pods.start("a").pings(pods.start("b").addresses[0])
    assert sh("node1", f"cat {CONFLIST}") == own
    assert "portmap" in sh("node2", f"cat {CONFLIST}")


def test_the_daemon_finds_the_new_sockets_of_a_restarted_open_vswitch(pods):
    server = pods.start("server")
    sh("node1", "systemctl restart ovsdb-server")
    assert pods.start("client").pings(server.addresses[0])


def test_pods_come_back_after_a_reboot():
    with namespace() as pods:
        client, server = pods.start("client", "node2"), pods.start("server")
        run(LAB, "reboot", "node1")
        until(lambda: client.echoes(server.addresses[0], 1), "the pod to be back on its address", 180)
        assert pods.start("later").pings(client.addresses[0])
    # The other tests take a restarted container for a crash.
    old = {pod["metadata"]["uid"] for pod in our_pods()}
    for workload in DAEMONS, CONTROLLERS:
        roll_out(workload)
    until(lambda: not old & {pod["metadata"]["uid"] for pod in our_pods()}, "the old pods to go")


def test_the_controller_trusts_a_private_ca_from_the_secret(pods, undo):
    pki, login = "/lab/share/pki", SHARE / "kubernetes/login.conf"
    listen = f"OPENSSL-LISTEN:15444,fork,reuseaddr,verify=0,cert={pki}/apiserver.crt,key={pki}/apiserver.key"
    sh("control", f"systemd-run -q --collect -u keystone-tls socat {listen} TCP:{CONTROL}:5000")
    undo.callback(sh, "control", "systemctl stop keystone-tls")
    system(f"create secret generic kuryr-certificates --from-file kuryr-ca-bundle.crt={pki}/ca.crt")
    undo.callback(system, "delete secret kuryr-certificates")

    def log_in_with(text):
        login.write_text(text)
        kubectl(f"apply -k {MANIFESTS}")
        roll_out(CONTROLLERS)

    plain = login.read_text()
    undo.callback(log_in_with, plain)
    log_in_with(f"{plain}auth_url = https://{CONTROL}:15444/v3\ncafile = /etc/ssl/certs/kuryr-ca-bundle.crt\n")
    assert pods.start("a").pings(pods.start("b").addresses[0])


def test_the_daemon_sees_the_nodes_processes_and_not_the_login():
    assert in_daemon("node1", "sh -c 'read -r name </host_proc/1/comm; echo $name'").stdout == "systemd\n"
    assert in_daemon("node1", "sh -c 'echo /etc/kuryr/*'").stdout == "/etc/kuryr/kuryr.conf\n"


def test_the_controller_is_not_root_and_has_no_capability():
    status = system(f"exec {CONTROLLERS} -- sh -c 'while read -r line; do echo $line; done </proc/1/status'")
    assert {"Uid: 1000 1000 1000 1000", f"CapBnd: {'0' * 16}", "NoNewPrivs: 1"} <= set(status.splitlines())


# Last, since the tests above need what it removes.
def test_removal_leaves_nothing_in_openstack_in_kubernetes_or_on_the_nodes(in_pods):
    Pods("default").start("still-running")
    assert inventory() > in_pods
    remove()
    assert inventory() == in_pods
    assert "kuryr" not in kubectl("get -A -o name crds,clusterroles,serviceaccounts,configmaps,secrets,pods")
    nothing_is_left()
    traces = "ip -o link; ip rule; ip -6 rule; nft list tables; ovs-vsctl list-ports br-int; ls /opt/cni/bin"
    for name in NODES:
        assert sh(name, f"({traces}) | grep -E 'kuryr|lookup 107' || true") == ""
