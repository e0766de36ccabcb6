"""A plain tenant's cluster of VMs, from an empty project to the removal. Each test goes on from the one before."""

import contextlib
import json

import pytest
from support.guests import PATIENCE, Guest, TenantCluster, parent, trunk
from support.helm import CHART, helm, try_helm
from support.installs import CONFLIST, PLUGIN, only
from support.lab import CONTROL, attempt, inventory, kubectl, neutron, sh, until, write
from support.pods import Host, Pods, RunningPing
from support.policies import labelled
from support.services import Services, answer

pytestmark = pytest.mark.tenant

VALUES = {"openstack": {"secretName": "cloud-config"}}
WAIT = "--timeout=15m"
PUBLISH_CLUSTER_INFO = f"""kubeadm init phase bootstrap-token --kubeconfig $KUBECONFIG --config /dev/stdin <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {{advertiseAddress: {CONTROL}}}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
END"""
PODS = Pods("default")


def everything():
    others = (f"{kind} {it['id']}" for kind in ("routers", "trunks") for it in neutron(kind)[kind])
    return inventory() | {*others, *(it["id"] for it in neutron("address-scopes")["address_scopes"])}


def as_tenant(arguments):
    return attempt("control", f"OS_CLIENT_CONFIG_FILE={TenantCluster.CLOUDS} OS_CLOUD=openstack kuryrctl {arguments}")


def await_ready(node):
    condition = f"get node {node} -o 'jsonpath={{.status.conditions[?(@.type==\"Ready\")].status}}'"
    until(lambda: kubectl(condition) == "True", f"{node} to be Ready", 2 * PATIENCE, pause=2)


def our_pods():
    return json.loads(kubectl("-n kube-system get pods -l '!job-name' -o json"))["items"]


@contextlib.contextmanager
def forbidden(rule):
    """Has Neutron allow this rule only to administrators. It reads its policy file again when that changes."""
    write("control", "/etc/neutron/policy.yaml", f'"{rule}": "role:admin"\n')
    try:
        sh("control", "systemctl restart neutron")
        until(lambda: attempt("control", f"curl -fs http://{CONTROL}:9696/").returncode == 0, "Neutron", PATIENCE)
        yield
    finally:
        write("control", "/etc/neutron/policy.yaml", "{}\n")


@pytest.fixture(scope="module")
def stack():
    with contextlib.ExitStack() as stack:
        yield stack
        for label in "name=kuryr-controller", "app=kuryr-cni":
            print(attempt("control", f"kubectl -n kube-system logs --prefix --tail 40 -l {label}").stdout)


@pytest.fixture(scope="module")
def cluster(stack):
    cluster = TenantCluster(stack)
    cluster.add_node("nested", only("kuryr-*-image.tar"))
    sh("control", PUBLISH_CLUSTER_INFO)
    kubectl(f"-n kube-system create secret generic cloud-config --from-file clouds.yaml={cluster.CLOUDS}")
    return cluster


@pytest.fixture(scope="module")
def server(cluster):
    return cluster.add_server("server", on="node1")


@pytest.fixture(scope="module")
def before(server):
    return everything()


@pytest.fixture(scope="module")
def guest(before, stack):
    print(helm("install", "kuryr", CHART, WAIT, **VALUES))
    await_ready("nested")
    return Guest("nested", PODS, contextlib.ExitStack())


def test_a_dry_run_says_what_only_an_administrator_could_add(before):
    done = as_tenant("-o json bootstrap --dry-run")
    assert done.returncode == 0, done.stdout
    steps = json.loads(done.stdout)["steps"]
    skipped = " ".join(it["detail"] for it in steps if it["action"] == "skip")
    assert "openstack quota set --ports 5000" in skipped and "may not create QoS policies" in skipped
    assert ("keep", "router", "cluster") in {(it["action"], it["what"], it["name"]) for it in steps}
    assert everything() == before


def test_a_right_that_turns_out_to_be_missing_leaves_nothing_half_made(before):
    with forbidden("create_security_group_rule"):
        done = try_helm("install", "kuryr", CHART, WAIT, **VALUES)
    assert done.returncode != 0 and "create_security_group_rule" in done.stderr, done.stderr
    assert everything() == before
    assert not kubectl("-n kube-system get deployments,daemonsets -o name")
    helm("uninstall", "kuryr")


def test_bootstrap_sets_the_packages_up_with_the_tenants_credential(before):
    conf = "--config-file /root/packages/kuryr.conf --kubeconfig $KUBECONFIG"
    done = as_tenant("bootstrap --directory /root/packages --no-admission-policies")
    assert done.returncode == 0, done.stdout + done.stderr
    text = sh("control", "cat /root/packages/kuryr.conf")
    assert "\npod_vif_driver = nested-vlan\n" in text and "\napplication_credential_secret = " in text
    assert everything() > before
    for _ in "first", "again":
        sh("control", f"kuryrctl uninstall --all --yes {conf}")
        assert everything() == before
    sh("control", "kuryrctl manifests | kubectl delete --ignore-not-found -f -")


def test_helm_install_alone_leads_to_a_pod_that_reaches_a_service_and_a_vm(guest, server):
    guest.start("web", answer("web"), role="web")
    address = Services(PODS).create()["clusterIP"]
    client = guest.start("client")
    client.await_replies({"web"}, address)
    assert client.echoes(server.addresses[0], 20) and server.echoes(client.addresses[0], 20)
    until(lambda: server.replies(address) == {"web"}, "the VM to reach the cluster IP", PATIENCE)
    assert trunk()["description"].endswith(" node=nested")


def test_doctor_finds_no_failure_and_names_what_a_member_lacks(guest):
    doctor = "kubectl -n kube-system exec deployment/kuryr-controller -- kuryrctl doctor --config-dir /etc/kuryr"
    said = " ".join(sh("control", doctor).split())
    assert "it may create trunks" in said and "may not create QoS policies" in said


def test_the_tenant_gets_policies_and_floating_ips(guest, server):
    client, services = PODS.running("client"), Services(PODS)
    services.create("public", type="LoadBalancer", selector={"role": "web"})
    status = until(lambda: PODS.get("public", "service")["status"]["loadBalancer"], "a floating IP", PATIENCE)
    sh("node1", "/lab/guest/public-net")
    Host("node1", "ip netns exec public", []).await_replies({"web"}, status["ingress"][0]["ip"])

    web = PODS.running("web").addresses[0]
    spec = {"podSelector": labelled(role="web"), "ingress": [{"from": [{"podSelector": {}}]}]}
    PODS.apply("networking.k8s.io/v1", "NetworkPolicy", "pods-only", spec)
    until(lambda: server.replies(web, 8080) == {"none"}, "the policy to keep the VM out", PATIENCE)
    client.await_replies({"web"}, web, 8080)


def test_helm_upgrade_loses_no_ping(guest, server):
    old = {pod["metadata"]["uid"] for pod in our_pods()}
    chosen = kubectl("-n kube-system get configmap kuryr-bootstrap -o jsonpath={.data}")
    with RunningPing(server, PODS.running("client").addresses[0]):
        helm(
            "upgrade", "kuryr", CHART, "--reset-then-reuse-values", "--wait", WAIT, config={"DEFAULT": {"debug": False}}
        )
        until(lambda: not old & {pod["metadata"]["uid"] for pod in our_pods()}, "the old pods to go", PATIENCE)
    assert kubectl("-n kube-system get configmap kuryr-bootstrap -o jsonpath={.data}") == chosen
    assert guest.start("later").pings(server.addresses[0])


def test_a_later_node_gets_a_trunk_that_does_not_block_the_deletion_of_its_vm(cluster, guest):
    cluster.add_node("nested2", only("kuryr-*-image.tar"))
    await_ready("nested2")
    there = Guest("nested2", PODS, contextlib.ExitStack()).start("there")
    there.await_replies({"web"}, PODS.get("web", "service")["spec"]["clusterIP"])

    port = parent("nested2")["id"]
    cluster.delete_vm("nested2")
    until(lambda: not neutron(f"trunks?port_id={port}")["trunks"], "the trunk to go", PATIENCE)
    neutron(f"ports/{port}", "DELETE")
    kubectl("delete node nested2")
    until(lambda: port not in json.dumps(neutron("ports?fields=description")), "the node's ports to go", PATIENCE)


def test_after_the_documented_removal_nothing_of_ours_is_left(guest, before):
    assert {status["restartCount"] for pod in our_pods() for status in pod["status"]["containerStatuses"]} == {0}
    print(helm("upgrade", "kuryr", CHART, "--reuse-values", "--set", "removeFromOpenStack=true", WAIT))
    assert everything() == before
    kubectl("drain nested --ignore-daemonsets --force --grace-period 1")
    helm("uninstall", "kuryr", "--wait", WAIT)
    sh("control", "kubectl get crds -o name | grep '/kuryr.*[.]openstack[.]org$' | xargs kubectl delete")
    sh("nested", f"rm {PLUGIN} {CONFLIST}")
    kinds = "clusterroles,clusterrolebindings,roles,serviceaccounts,configmaps,secrets,jobs,pods,namespaces"
    # Kubernetes would delete it after an hour.
    kubectl("-n kube-system delete job kuryr-bootstrap")
    until(lambda: "kuryr" not in kubectl(f"get -A -o name {kinds}"), "Kuryr's objects to go", PATIENCE)
    assert everything() == before
