"""Nodes that join with kubelet's credentials and the shipped kuryr.conf, and tokens that last for ten minutes."""

import re
import subprocess
import time
from datetime import datetime

import pytest
from support.installs import ROOT, namespace, present, run
from support.lab import (
    CONF,
    CONTROL,
    CONTROLLER,
    LAB,
    NODES,
    SERVICES,
    Service,
    attempt,
    kubectl,
    kuryrctl,
    neutron,
    sh,
    until,
)
from support.pods import Pods
from support.policies import labelled
from support.services import Services

pytestmark = [pytest.mark.joining, pytest.mark.usefixtures("cluster")]

KUBELET = "/etc/kubernetes/kubelet.conf"
SHIPPED = ROOT / "etc/kuryr/kuryr.conf"
THIRD = Service("node3", "kuryr-daemon", 8090)
PODS = Pods("default")


@pytest.fixture(scope="module")
def cluster():
    """node1 has its token in a file, and node2 joins by itself."""
    sh("control", r"printf '[token]\nexpiration = 600\n' >>/etc/keystone/keystone.conf; systemctl restart keystone")
    until(lambda: attempt("control", f"curl -fs http://{CONTROL}:5000/v3").returncode == 0, "Keystone")
    sh("control", "kuryrctl bootstrap --openrc /root/keystonerc_admin --valid-for 10m")
    for name in "kuryr.conf", "node.kubeconfig":
        sh("node1", f"install -m 600 /dev/stdin /etc/kuryr/{name}", sh("control", f"cat /etc/kuryr/nodes/node1/{name}"))
    for service in SERVICES.values():
        service.systemctl("start")
    kubectl("wait --for condition=Ready nodes --all --timeout 150s")
    PODS.start("first")


def token_for(account, kubeconfig_of, acting_as=None):
    impersonation = f"--as system:serviceaccount:kuryr-nodes:{acting_as}" if acting_as else ""
    return attempt(
        kubeconfig_of, f"kubectl --kubeconfig {KUBELET} {impersonation} -n kuryr-nodes create token {account}"
    )


def is_accepted(token):
    login = f"--kubeconfig /dev/null --server https://{CONTROL}:6443 --certificate-authority /lab/share/pki/ca.crt"
    return attempt("control", f"kubectl {login} --token {token} get node node1").returncode == 0


def ports_on(host):
    return neutron(f"ports?binding:host_id={host}")["ports"]


def test_a_node_joins_with_the_shipped_file():
    assert sh("node2", "md5sum </etc/kuryr/kuryr.conf") == sh("node2", "md5sum", SHIPPED.read_text())
    assert present("node2", "/etc/kuryr/*", "/var/lib/kuryr-daemon/*") == [CONF]
    assert PODS.start("joined", "node2").pings(PODS.running("first").addresses[0])
    code, said = kuryrctl("doctor --strict", "node2")
    assert code == 0 and "fetched with those of kubelet" in str(said), said


def test_no_kubelet_gets_the_token_of_another_node():
    assert is_accepted(token_for("node2", "node2", acting_as="node2").stdout)
    for acting_as in None, "node1", "node2":
        assert "forbidden" in token_for("node1", "node2", acting_as).stderr


def test_a_revoked_token_is_replaced_without_a_restart():
    process, old = SERVICES["node2"].show("MainPID"), token_for("node2", "node2", acting_as="node2").stdout
    kubectl("-n kuryr-nodes delete serviceaccount node2")
    until(lambda: not is_accepted(old), "the old tokens to end")
    assert PODS.start("after-revoking", "node2").pings(PODS.running("first").addresses[0])
    assert SERVICES["node2"].show("MainPID") == process


def test_a_third_node_runs_a_pod_with_no_command_on_the_controllers_machine_and_leaves_nothing(undo):
    undo.callback(run, LAB, "remove", "node3")
    subprocess.run([LAB, "add", "node3"], check=True, stdin=subprocess.DEVNULL, timeout=600)
    sh("node3", "dpkg --install /lab/share/packages/kuryr-{common,daemon}.deb")
    # As in a machine image, the daemon starts before kubelet has credentials. And the Node is not named as its host is.
    sh("node3", f"mv {KUBELET} /root; hostname other; systemctl start kuryr-daemon")
    assert "Waiting for this machine to join a cluster" in THIRD.show("StatusText")
    sh("node3", f"mv /root/kubelet.conf {KUBELET}")
    THIRD.await_ready()
    assert PODS.start("third", "node3").echoes(PODS.running("first").addresses[0])
    token = token_for("node3", "node3", acting_as="node3").stdout
    assert is_accepted(token) and ports_on("node3")

    kubectl("drain node3 --force --grace-period 1")
    sh("node3", "systemctl stop kubelet")
    kubectl("delete node node3")
    until(lambda: not is_accepted(token), "its tokens to end")
    assert "forbidden" in token_for("node3", "node3", acting_as="node3").stderr
    until(lambda: not ports_on("node3"), "its ports to go", 300)
    assert THIRD.show("NRestarts") == "0"


def count(metrics, pattern):
    return sum(float(line.split()[-1]) for line in metrics.splitlines() if re.match(pattern, line))


def failed_calls():
    of_controller = sh("control", "curl -fsS http://127.0.0.1:9654/metrics")
    return {
        "OpenStack": count(of_controller, r'kuryr_openstack_calls_total\{.*outcome="(?!ok")'),
        "Kubernetes": count(kubectl("get --raw /metrics"), r'authentication_attempts\{result="(?!success")'),
        "refused by Keystone": CONTROLLER.log().count("refused our token"),
    }


def test_half_an_hour_on_ten_minute_tokens_has_no_failed_call_and_no_restart():
    end = datetime.fromisoformat(sh("control", "openstack token issue -f value -c expires"))
    assert end.timestamp() < time.time() + 601
    processes = {machine: service.show("MainPID") for machine, service in SERVICES.items()}
    before, began, rounds = failed_calls(), time.time(), 0
    while time.time() < began + 30 * 60:
        with namespace() as pods:
            services = Services(pods)
            services.backend("web", on=NODES[rounds % 2])
            spec = {"podSelector": labelled(role="web"), "ingress": [{"from": [{"podSelector": {}}]}]}
            pods.apply("networking.k8s.io/v1", "NetworkPolicy", "web", spec)
            client = services.load_balancer_client(on=NODES[1 - rounds % 2])
            client.await_replies({"web"}, services.create()["clusterIP"])
        rounds += 1
        time.sleep(30)
    print(f"{rounds} rounds")
    assert failed_calls() == before
    assert {machine: service.show("MainPID") for machine, service in SERVICES.items()} == processes
    for machine, service in SERVICES.items():
        assert sh(machine, f"journalctl -q -u {service.unit} -p warning --since @{began:.0f}") == ""
    assert SERVICES["node1"].log().count("Renewed the Kubernetes token") > 10
