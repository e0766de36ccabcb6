"""What docs/security.md promises, tried with the rights of a node and of a tenant."""

import json
from ipaddress import ip_address

import pytest
from support.lab import CONTROL, NODES, SERVICES, attempt, ids, kubectl, kuryrctl, sh, until
from support.pods import template
from support.services import NODE_ADDRESSES

NODE2 = "kubectl --kubeconfig /etc/kuryr/kubeconfig"
REPORT = (
    "curl -s --fail-with-body --cacert /etc/kuryr/ca.crt -X PATCH -H 'Content-Type: application/merge-patch+json' "
    """-d '{{"status": {{"neutronHost": "elsewhere"}}}}' """
    f"https://{CONTROL}:6443/apis/openstack.org/v1/kuryrnodes/{{}}/status?dryRun=All"
)


def report_on(node, namespace, account):
    token = kubectl(f"-n {namespace} create token {account}")
    return attempt("control", f"{REPORT.format(node)} -H 'Authorization: Bearer {token}'")


def refusal(machine, script, stdin=""):
    done = attempt(machine, script, stdin)
    assert done.returncode != 0, done
    return done.stderr


def test_a_node_has_no_openstack_credentials_and_changes_only_its_own_objects():
    for node in NODES:
        assert sh(node, "cat /etc/kuryr/kuryr.conf; ls /etc/credstore || true").count("password") == 0
    assert report_on("node2", "kuryr-nodes", "node2").returncode == 0
    assert "only its own objects" in report_on("node1", "kuryr-nodes", "node2").stdout
    assert "name no node" in report_on("node2", "kube-system", "kuryr-cni").stdout
    certificate = "--cert /etc/kuryr/client.crt --key /etc/kuryr/client.key"
    assert "only its own objects" in attempt("node1", f"{REPORT.format('node2')} {certificate}").stdout
    for verb in "patch kuryrnodes", "patch kuryrports", "patch kuryrportpools", "patch pods", "create leases":
        assert attempt("node2", f"{NODE2} auth can-i -A {verb}").stdout.strip() == "no"


def create_service(command, external_ip):
    spec = {"externalIPs": [external_ip], "ports": [{"port": 22}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "ssh"}, "spec": spec}
    return attempt("control", f"{command} -f -", json.dumps(service))


def test_a_tenant_names_the_clusters_own_addresses_only_with_a_grant(pods, configure):
    command, (four, six) = f"{pods.tenant()} --dry-run=server create", NODE_ADDRESSES["node2"]
    # The connected nodes report that they have no kube-proxy, so other addresses need no grant.
    until(lambda: create_service(command, "198.51.100.7").returncode == 0, "an outside address to be admitted")
    for address in four, six, CONTROL, "10.244.9.9", "fd00:244::9", "10.96.0.10":
        assert "is for a node, an API server" in create_service(command, address).stderr, address
    configure("control", f"[grants]\nnode_addresses = {pods.namespace}:{four}")
    until(lambda: create_service(command, four).returncode == 0, "the grant to count")
    assert "is for a node, an API server" in create_service(command, six).stderr


@pytest.mark.slow
@pytest.mark.without("services")
def test_without_connected_nodes_a_tenant_names_any_external_ip_only_with_a_grant(pods, configure):
    tenant, (four, six), reserved = pods.tenant(), NODE_ADDRESSES["node2"], "is for a node, an API server"

    def create(address, command=f"{tenant} --dry-run=server create"):
        return create_service(command, address)

    until(lambda: f"`{pods.namespace}:{four}` to [grants] node_addresses" in create(four).stderr, "a refusal")
    for address in CONTROL, six, ip_address(six).exploded.upper(), "10.244.9.9", "fd00:244::9", "10.96.0.10":
        assert reserved in create(address).stderr, address
    for spelling in f"0{four}", f"::ffff:{four}", "::ffff:c000:20c":
        assert create(spelling).returncode != 0, spelling
    # These are not the cluster's own. They take a grant too, since no node is connected that could rule kube-proxy out.
    for address in f"{four}0", f"{six}:0", "10.245.0.0", "198.51.100.7":
        assert "kube-proxy would give" in create(address).stderr, address

    assert create(four, f"kubectl -n {pods.namespace} create").returncode == 0
    sh("control", f"{tenant} label service ssh made=before")
    rename = json.dumps({"spec": {"ports": [{"port": 22, "name": "ssh", "targetPort": 2222}]}})
    sh("control", f"{tenant} patch service ssh --type merge -p '{rename}'")
    move = json.dumps({"spec": {"ports": [{"port": 10250}]}})
    assert reserved in refusal("control", f"{tenant} patch service ssh --type merge -p '{move}'")
    pods.kubectl("delete service ssh")

    dual_stack = {"type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 22}]}
    pods.apply("v1", "Service", "status", dual_stack)
    status = json.dumps({"status": {"loadBalancer": {"ingress": [{"ip": four}]}}})
    assert reserved in refusal(
        "control", f"{tenant} patch service status --subresource status --type merge -p '{status}'"
    )
    own = pods.get("status", "service")["spec"]["clusterIPs"][1]
    pods.kubectl(f"patch service status --subresource status --type merge -p '{status.replace(four, own)}'")
    single_stack = json.dumps({"spec": {"ipFamilyPolicy": "SingleStack", "ports": [{"port": 10250}]}})
    sh("control", f"{tenant} patch service status --type merge -p '{single_stack}'")

    configure("control", f"[grants]\nnode_addresses = other:{six}, {pods.namespace[:3]}*:{four}\nfloating_ips = *:*")
    until(lambda: create(four).returncode == 0, "the grant to count")
    assert reserved in create(six).stderr
    assert "kube-proxy would give" in create("198.51.100.7").stderr

    assert create("198.51.100.7", f"kubectl -n {pods.namespace} create").returncode == 0
    code, said = kuryrctl("migrate check")
    assert code == 3, said
    assert f"`{pods.namespace}:198.51.100.7` to [grants] node_addresses" in str(said["changes"])


def test_a_tenant_writes_no_kuryr_port_and_names_no_project(pods):
    tenant, server = pods.tenant(), pods.start("victim")
    forged = pods.get("victim", "kuryrport") | {"metadata": {"name": "thief"}}
    assert "written by kuryr-controller" in refusal("control", f"{tenant} create -f -", json.dumps(forged))
    annotate = f"{tenant} annotate --dry-run=server namespace {pods.namespace}"
    assert "needs the verb use" in refusal("control", f"{annotate} openstack.org/kuryr-project={ids()['PROJECT']}")
    sh("control", f"{annotate} other=thing")
    claims = {"kuryr.openstack.org/interfaces": json.dumps({"eth0": pods.interface("victim")})}
    pods.apply("v1", "Pod", "thief", template(), annotations=claims)
    thief = pods.running("thief")
    assert thief.addresses != server.addresses and thief.echoes(server.addresses[0])
    pods.delete("thief")
    until(lambda: not pods.get("thief", "kuryrport"), "the thief's KuryrPort to go")
    assert pods.only_port("victim")["status"] == "ACTIVE"


def test_both_ways_to_the_daemon_are_for_root_alone_and_refuse_a_flood(configure):
    post = "curl -s -o /dev/null -w '%{http_code}' --json @- http://127.0.0.1:5036/delNetwork"
    call = json.dumps({"CNI_CONTAINERID": "none", "CNI_IFNAME": "eth0"})
    assert attempt("node1", post, call).stdout == "000"
    configure("node1", "[cni_daemon]\nserve_old_shim = true")
    nobody, flood = "setpriv --reuid nobody", "head -c 3M /dev/zero"
    assert [sh("node1", command, call) for command in (post, f"{nobody} {post}")] == ["204", "403"]
    assert attempt("node1", f"{flood} | {post}").stdout == "400"
    socket = "socat -t 5 - UNIX:/run/kuryr/cni.sock"
    assert "Permission denied" in refusal("node1", f"{nobody} {socket}")
    assert "over 2 MiB" in attempt("node1", f"head -c 2M /dev/zero | {socket}").stdout


@pytest.mark.recovery
def test_a_kubeconfig_that_checks_no_certificate_is_warned_about(configure):
    sh(
        "node2",
        "sed 's/certificate-authority: [^}]*/insecure-skip-tls-verify: true/' /etc/kuryr/kubeconfig >/run/blind",
    )
    configure("node2", "[kubernetes]\nkubeconfig = /run/blind", replace=True)
    assert "insecure-skip-tls-verify" in SERVICES["node2"].log()
