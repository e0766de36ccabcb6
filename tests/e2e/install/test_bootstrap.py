"""`kuryrctl bootstrap` on a lab with no project or network.

The tests without `cluster` need it empty and come first.
"""

import json
from ipaddress import ip_address, ip_network

import pytest
from support.lab import (
    CONF,
    CONTROL,
    CONTROLLER,
    NODES,
    SERVICES,
    attempt,
    inventory,
    keystone,
    kubectl,
    kuryrctl,
    neutron,
    pod_ports,
    sh,
    until,
    write,
)
from support.pod_options import explained, start
from support.pods import Pods
from support.services import Services

pytestmark = pytest.mark.bootstrap
RC = "--openrc /root/keystonerc_admin"

ADMIN = {"auth_url": f"http://{CONTROL}:5000/v3", "username": "admin", "user_domain_name": "Default"}
PROJECT = {"project_name": "admin", "project_domain_name": "Default"}
HORIZON = f"""export OS_AUTH_URL={ADMIN["auth_url"]}
export OS_PROJECT_NAME="admin" OS_USERNAME="admin"
echo "Password of $OS_USERNAME: "
read -sr OS_PASSWORD_INPUT
export OS_PASSWORD=$OS_PASSWORD_INPUT
"""


def everything():
    names = {f"{kind} {it['name']}" for kind in ("projects", "users") for it in keystone(kind)[kind]}
    objects = kubectl("get crd,clusterroles,serviceaccounts -A -o name")
    # A running controller grows and shrinks its pools at any time.
    in_openstack = inventory() - {f"ports {port['id']}" for port in pod_ports()}
    return in_openstack | names, objects, sh("control", "find /etc/kuryr -type f | sort | xargs md5sum")


def bootstrap(arguments=RC):
    """Runs bootstrap, and returns the steps that changed something."""
    code, said = kuryrctl(f"bootstrap {arguments}")
    assert code == 0, said
    return {(it["what"], it["name"]) for it in said["steps"] if it["action"] in ("create", "update")}


def refusal(arguments):
    before = everything()
    code, said = kuryrctl(f"bootstrap {arguments}")
    assert (code, everything()) == (1, before), said
    return said["error"]


def with_cloud(cloud, arguments="--dry-run", variables=""):
    """Runs bootstrap with this entry in clouds.yaml."""
    write("control", "/root/login/clouds.yaml", json.dumps({"clouds": {"it": cloud}}))
    command = f"OS_CLIENT_CONFIG_FILE=clouds.yaml {variables} kuryrctl bootstrap --os-cloud it {arguments}"
    return attempt("control", f"cd /root/login; {command}")


def roles_of(name):
    (user,) = keystone(f"users?name={name}")["users"]
    given = keystone(f"role_assignments?include_names=true&user.id={user['id']}")["role_assignments"]
    return {it["role"]["name"] for it in given}


def copy_to(node, *names):
    for name in names:
        sh(node, f"install -m 600 /dev/stdin /etc/kuryr/{name}", sh("control", f"cat /etc/kuryr/nodes/{node}/{name}"))


def test_a_dry_run_names_each_step_and_takes_none():
    before = everything()
    assert neutron("networks")["networks"] == []
    steps = bootstrap(f"{RC} --dry-run")
    assert {("project", "kuryr"), ("subnet", "kuryr-services-v6"), ("router", "kuryr"), ("file", CONF)} <= steps
    assert bootstrap("--os-cloud lab --dry-run") == steps
    assert everything() == before


def test_each_kind_of_entry_in_clouds_yaml_logs_in(undo):
    (admin,) = keystone("users?name=admin")["users"]
    path = f"users/{admin['id']}/application_credentials"
    made = keystone(path, "POST", {"application_credential": {"name": "ci"}})["application_credential"]
    undo.callback(keystone, f"{path}/{made['id']}", "DELETE")
    by_name = {"application_credential_name": "ci", "application_credential_secret": made["secret"]}
    write("control", "/root/login/clouds-public.yaml", json.dumps({"public-clouds": {"example": {"auth": ADMIN}}}))
    for cloud, password in (
        ({"auth": ADMIN | PROJECT, "regions": ["RegionOne"]}, "admin"),
        ({"profile": "example", "auth": {"password": "admin", **PROJECT}}, "another"),
        ({"auth_type": "v3applicationcredential", "auth": ADMIN | by_name}, "another"),
    ):
        done = with_cloud(cloud, variables=f"OS_PASSWORD={password}")
        assert done.returncode == 0, done.stderr


def test_horizons_file_asks_for_the_password_on_a_terminal():
    write("control", "/root/login/openrc", HORIZON)
    command = "kuryrctl bootstrap --openrc /root/login/openrc --dry-run"
    on_a_terminal = (
        f"(until grep -qs 'password of admin' screen; do sleep 1; done; echo admin) | script -qfec '{command}'"
    )
    assert "dry run" in sh("control", f"cd /root/login; export OS_PASSWORD=another; {on_a_terminal} screen")
    assert "dry run" in sh("control", f"OS_PASSWORD=admin {command}")


def test_a_login_that_does_not_verify_is_refused():
    auth = ADMIN | PROJECT | {"auth_url": f"https://{CONTROL}:5000/v3", "password": "admin"}
    assert "name the cloud's CA certificate" in with_cloud({"auth": auth, "verify": False}).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--pod-range 192.0.0.0/16", "overlaps the address of node node1"),
        ("--pod-range 10.96.200.0/24", "overlaps the subnet kuryr-services"),
        ("--pod-subnet absent", "--pod-subnet: Neutron has no subnet"),
        ("--service-range 10.50.0.0/24", "Kubernetes has 10.96.0.0/17"),
        ("--role absent", "Keystone has no role"),
        ("--user admin", "The user admin exists"),
        ("--node node1", "lacks Kuryr's roles"),
    ],
)
def test_a_mistake_is_reported_before_anything_is_made(arguments, words):
    assert words in refusal(f"{RC} {arguments}")


@pytest.fixture(scope="module")
def cluster():
    promised = bootstrap(f"{RC} --dry-run")
    assert bootstrap() == promised
    for node in NODES:
        copy_to(node, "kuryr.conf", "node.kubeconfig")
    for service in SERVICES.values():
        service.systemctl("start")
    kubectl("wait --for condition=Ready nodes --all --timeout 90s")
    services = Services(Pods("default"))
    services.backend("one", on="node2")
    return services


def test_a_pod_reaches_a_service(cluster):
    addresses = cluster.create(ipFamilyPolicy="RequireDualStack")["clusterIPs"]
    client = cluster.pods.start("client")
    for address in addresses:
        client.await_replies({"one"}, address)
    for machine in SERVICES:
        said = kuryrctl("doctor", machine)[1]
        found = said.get("controller", []) + said.get("daemon", [])
        complaints = {(it["subject"], it["verdict"]) for it in found if it["verdict"] in ("warning", "failed")}
        # The lab's API server is on no node, which doctor rightly says once the nodes have their ports.
        assert found and complaints <= {(f"API server {CONTROL}", "warning")}, found


def test_the_user_is_no_admin_and_a_pod_that_needs_one_is_told(cluster):
    assert roles_of("kuryr") == {"member", "service"}
    assert neutron("ports?name=kuryrctl-trial")["ports"] == []
    start(cluster.pods, "limited", ingress_bandwidth="10M")
    assert "admin" in cluster.pods.event("BandwidthNotLimited")
    assert "annotations have no effect" in explained(cluster.pods, "limited")


def test_every_connection_passes(cluster):
    cluster.start_dns()
    code, said = kuryrctl("connectivity --image lab.test/tools:1")
    assert (code, {it["result"] for it in said["tests"]}) == (0, {"pass"}), said
    assert {"large packets", "Service", "API server", "DNS", "policy denies"} <= {it["test"] for it in said["tests"]}
    until(lambda: "connectivity" not in kubectl("get namespaces"), "its namespace to go")


def test_neutron_keeps_out_of_the_service_range(cluster):
    (published,) = json.loads(kubectl("get servicecidrs -o json"))["items"]
    for name, cidr in zip(("kuryr-services", "kuryr-services-v6"), published["spec"]["cidrs"], strict=True):
        (subnet,) = neutron(f"subnets?name={name}")["subnets"]
        assert ip_network(cidr).subnet_of(ip_network(subnet["cidr"]))
        own = [subnet["gateway_ip"], *(end for pool in subnet["allocation_pools"] for end in pool.values())]
        assert all(ip_address(address) > ip_network(cidr)[-1] for address in own)


def test_only_root_and_the_controller_read_the_secrets(cluster):
    modes = sh("control", "cd /etc/kuryr; stat -c '%a %U:%G' kuryr.conf kubeconfig nodes/node1/node.kubeconfig")
    assert modes.splitlines() == ["640 root:kuryr", "640 root:kuryr", "600 root:root"]
    password = sh("control", f"sed -n 's/^password = //p' {CONF}")
    assert len(password) > 30
    assert password not in sh("control", f"kuryrctl bootstrap {RC} 2>&1; cat /etc/kuryr/nodes/*/*; journalctl -o cat")


def test_a_second_run_changes_nothing_and_a_third_repairs_what_was_lost(cluster):
    files = everything()[2]
    assert (bootstrap(), everything()[2]) == (set(), files)
    kubectl("delete clusterrolebinding kuryr:daemon")
    sh("control", "rm -r /etc/kuryr/nodes/node2")
    assert bootstrap() == {
        ("object", "clusterrolebinding/kuryr:daemon"),
        ("file", "/etc/kuryr/nodes/node2/kuryr.conf"),
        ("credentials", "/etc/kuryr/nodes/node2/node.kubeconfig"),
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--admit 192.0.2.0/24", "--admit is for a new group"),
        ("--project other", "it was made for the project"),
        ("--pod-subnet kuryr-services", "overlaps the Service subnet"),
    ],
)
def test_a_flag_that_conflicts_with_what_exists_is_refused(cluster, arguments, words):
    assert words in refusal(f"{RC} {arguments}")


def test_a_renewal_keeps_the_address_of_the_api_server(cluster):
    sh("control", f"install -D {CONF} /root/staged/kuryr.conf")
    bootstrap("--renew --directory /root/staged --api-root https://api.lab.test")
    bootstrap("--renew --directory /root/staged")
    assert "api.lab.test" in sh("control", "cat /root/staged/nodes/node1/node.kubeconfig")


def test_a_node_is_known_by_its_address_whatever_its_host_name(cluster):
    sh("node1", f"sed -i /node_name/d {CONF}")
    said = sh("node1", "unshare --uts sh -c 'hostname other; kuryrctl bootstrap --node node1'")
    assert "/etc/kuryr/node.kubeconfig" in said and "node_name = node1" in sh("node1", f"cat {CONF}")
    assert "is not a controller's" in attempt("node1", "kuryrctl bootstrap --renew").stderr


def test_one_nodes_credentials_are_renewed_without_a_restart(cluster):
    process = SERVICES["node1"].show("MainPID")
    kubectl("-n kuryr-nodes delete serviceaccount node1")
    until(lambda: "does not accept" in str(kuryrctl("doctor", "node1")), "the old token to be refused")
    assert bootstrap("--node node1") == {("credentials", "/etc/kuryr/nodes/node1/node.kubeconfig")}
    copy_to("node1", "node.kubeconfig")
    assert cluster.pods.start("after-renewal").pings(cluster.pods.running("one").addresses[0])
    assert SERVICES["node1"].show("MainPID") == process


def test_an_external_network_that_comes_later_gives_floating_ips(cluster, request):
    provider = {"provider:network_type": "flat", "provider:physical_network": "public", "router:external": True}
    public = neutron("networks", "POST", {"network": {"name": "public", **provider}})["network"]
    subnet = {"network_id": public["id"], "cidr": "203.0.113.0/24", "ip_version": 4, "enable_dhcp": False}
    neutron("subnets", "POST", {"subnet": subnet})
    assert bootstrap() == {("gateway", "kuryr"), ("file", CONF)}
    CONTROLLER.restart()
    cluster.create("public", type="LoadBalancer", selector={"role": "web"})
    status = until(lambda: cluster.pods.get("public", "service")["status"]["loadBalancer"], "a floating IP")
    request.getfixturevalue("outside").await_replies({"one"}, status["ingress"][0]["ip"])


def test_a_lost_password_is_reset_only_when_asked(cluster):
    sh("control", f"sed -i 's/^password = .*/password = wrong/' {CONF}")
    assert "has no password that works" in refusal(RC)
    assert bootstrap(f"{RC} --reset-password") == {("user", "kuryr"), ("file", CONF)}
    assert "= wrong" not in sh("control", f"cat {CONF}")
    CONTROLLER.systemctl("reload")
    assert kuryrctl("doctor")[0] == 0


def test_roles_that_cannot_bind_a_port_are_found_out_and_an_admin_is_left_alone(cluster):
    sh("control", f"install -D {CONF} /root/roles/kuryr.conf")
    another = f"{RC} --directory /root/roles --user another"
    code, said = kuryrctl(f"bootstrap {another} --role member")
    assert code == 1 and "may not bind a port" in said["error"] and "Pass --role admin" in said["error"], said
    assert ("role", "admin") in bootstrap(f"{another} --role admin")
    assert bootstrap(another) == set()
    bootstrap(f"{another} --reset-password")
    assert roles_of("another") == {"member", "admin"}


def test_among_several_regions_one_must_be_chosen_and_is_written_down(cluster, undo):
    keystone("regions", "POST", {"region": {"id": "Other"}})
    undo.callback(keystone, "regions/Other", "DELETE")
    (service,) = keystone("services?type=network")["services"]
    fields = {"service_id": service["id"], "interface": "public", "region_id": "Other", "url": f"http://{CONTROL}:9696"}
    endpoint = keystone("endpoints", "POST", {"endpoint": fields})["endpoint"]
    undo.callback(keystone, f"endpoints/{endpoint['id']}", "DELETE")
    sh("control", f"mkdir /root/regions; sed /^region_name/d {CONF} >/root/regions/kuryr.conf")
    cloud, there = {"auth": ADMIN | PROJECT | {"password": "admin"}}, "--directory /root/regions"
    assert "has the regions Other, RegionOne" in with_cloud(cloud, there).stderr
    done = with_cloud(cloud | {"regions": ["RegionOne", "Other"]}, there)
    assert done.returncode == 0, done.stderr
    assert "\nregion_name = RegionOne\n" in sh("control", "cat /root/regions/kuryr.conf")


def test_another_cluster_does_not_get_these_networks(cluster):
    as_another = "/^(pod|service)_s/d; /^.kubernetes.$/a cluster_id = two"
    sh("control", f"mkdir /root/other; sed -E '{as_another}' {CONF} >/root/other/kuryr.conf")
    assert "was made for another cluster" in refusal(f"{RC} --directory /root/other")


def test_the_manifests_are_filled_in_from_what_exists(cluster):
    sh("control", "cp -r /usr/share/kuryr/kubernetes /root/pods")
    changed = bootstrap(f"{RC} --in-pods --directory /root/pods --user in-pods --role service,member")
    assert {what for what, _ in changed} == {"user", "role", "file"}
    files = "--config-file /root/pods/kuryr.conf --config-file /root/pods/login.conf"
    settings = {it["option"]: it["value"] for it in kuryrctl(f"config check {files}")[1]["settings"]}
    assert (settings["api_root"], settings["username"]) == (f"https://{CONTROL}:6443", "in-pods")
    assert settings["pod_subnet"] in sh("control", f"cat {CONF}")
    assert "password" not in sh("control", "kubectl kustomize /root/pods | sed '/kind: ConfigMap/q'")
    sh("control", "cat /root/pods/login.conf >>/root/pods/kuryr.conf")
    assert "would become a ConfigMap" in refusal(f"{RC} --in-pods --directory /root/pods")
