"""Each test breaks one thing, and `kuryrctl doctor` must name the cause and a remedy."""

import time

import pytest
from support.features import await_steady_state
from support.ingress import put_class
from support.lab import (
    CONF,
    CONTROL,
    CONTROLLER,
    SERVICES,
    ids,
    keystone,
    kubectl,
    kuryrctl,
    log_in,
    neutron,
    sh,
    until,
    write,
)

pytestmark = pytest.mark.operations
EXTRA = "/etc/kuryr/broken.conf"
# The lab's API server is on no node, so this warning is right. tests/e2e/services/test_api_server.py tests its remedy.
ALWAYS_THERE = ("API server 192.0.2.10", "warning")


def complaints(machine="control", more=""):
    """Returns the doctor's failures and warnings by subject. `more` overrides kuryr.conf for the doctor alone."""
    write(machine, EXTRA, more)
    sh(machine, f"chgrp kuryr {EXTRA}; chmod 640 {EXTRA}")
    code, said = kuryrctl(f"doctor --config-file {CONF} --config-file {EXTRA}", machine)
    sh(machine, f"rm {EXTRA}")
    found = [it for it in said.get("controller", []) + said.get("daemon", []) if it["verdict"] in ("failed", "warning")]
    assert code == (3 if any(it["verdict"] == "failed" for it in found) else 0)
    found = [it for it in found if (it["subject"], it["verdict"]) != ALWAYS_THERE]
    return {it["subject"]: f"{it['verdict']}: {it['detail']}" for it in found}


def names(subject, *words, machine="control", more=""):
    found = complaints(machine, more)
    assert all(word in found.get(subject, "") for word in words), found
    return found[subject]


def apply_remedy(complaint):
    sh("control", complaint.split("`")[1])
    until(lambda: not complaints(), "the remedy to work")


@pytest.fixture(autouse=True)
def healthy_before():
    for service in SERVICES.values():
        service.await_ready()
    await_steady_state()


@pytest.mark.parametrize("machine", SERVICES)
def test_a_healthy_machine_draws_no_complaint(machine):
    assert complaints(machine) == {}


@pytest.mark.parametrize(
    ("more", "subject", "words"),
    [
        ("[vif_pool]\nports_pool_min = many", "kuryr.conf", ["failed", "broken.conf:2", "not a whole number"]),
        ("[neutron]\npassword = wrong", "Keystone", ["failed", "refused the credentials"]),
        (f"[neutron]\nauth_url = http://{CONTROL}:1", "Keystone", ["cannot be reached", "Check that it runs"]),
        ("[neutron]\nregion_name = Mars", "Neutron", ["region_name", "It has: public in RegionOne"]),
        ("[neutron_defaults]\npod_subnet = absent", "Pod network", ['no subnet with the id or name "absent"']),
        ("[neutron_defaults]\npod_subnet = service", "Pod range", ["overlaps the Service range 10.96.0.0/17"]),
        ("[neutron_defaults]\nservice_subnet = pod", "Service range", ["does not hold the cluster's Service range"]),
        ("[neutron_defaults]\nexternal_svc_net = pod-net", "External network", ["is not external"]),
        ("[neutron_defaults]\nnetwork_device_mtu = 9000", "MTU", ["warning", "9000 is more than", "1442"]),
        ("[kubernetes]\nendpoints_driver_octavia_provider = f5", "Octavia", ["no provider f5", "ovn"]),
        (f"[kubernetes]\napi_root = https://{CONTROL}:1", "Kubernetes", ["cannot be reached"]),
    ],
)
def test_a_wrong_setting(more, subject, words):
    names(subject, *words, more=more)


def test_a_file_that_the_controller_cannot_read(undo):
    undo.callback(sh, "control", "chgrp kuryr /etc/kuryr/token")
    sh("control", "chgrp root /etc/kuryr/token")
    apply_remedy(names("kuryr.conf", "failed", "who cannot read /etc/kuryr/token"))


def test_a_secret_that_everybody_can_read():
    sh("control", "chmod 644 /etc/kuryr/token")
    apply_remedy(names("kuryr.conf", "warning", "Every user can read"))


def test_a_user_who_may_not_bind_ports(undo):
    user = keystone("users", "POST", {"user": {"name": "plain", "password": "plain"}})["user"]["id"]
    undo.callback(keystone, f"users/{user}", "DELETE")
    (member,) = keystone("roles?name=member")["roles"]
    keystone(f"projects/{ids()['PROJECT']}/users/{user}/roles/{member['id']}", "PUT")
    more = "[neutron]\nusername = plain\npassword = plain"
    names("OpenStack rights", "failed", "may not bind a port", "the role service", more=more)
    (service,) = keystone("roles?name=service")["roles"]
    keystone(f"projects/{ids()['PROJECT']}/users/{user}/roles/{service['id']}", "PUT")
    assert complaints(more=more) == {}


def test_an_application_credential_near_its_end(undo):
    ((user,), token) = keystone("users?name=kuryr")["users"], log_in("kuryr")
    path, end = f"users/{user['id']}/application_credentials", time.strftime("%F", time.gmtime(time.time() + 3 * 86400))
    body = {"application_credential": {"name": "brief", "expires_at": f"{end}T12:00:00"}}
    made = keystone(path, "POST", body, token)["application_credential"]
    undo.callback(keystone, f"{path}/{made['id']}", "DELETE", None, token)
    more = f"""[neutron]
auth_type = v3applicationcredential
application_credential_id = {made["id"]}
application_credential_secret = {made["secret"]}"""
    names("OpenStack credentials", "warning", f"expire soon, on {end} 12:00", more=more)


@pytest.mark.parametrize(
    ("token", "subject", "words"),
    [
        ("kubectl -n kube-system create token kuryr-controller --duration 1h", "Kubernetes credentials", "expire soon"),
        ("kubectl -n kuryr-nodes create token node1 --duration 9000h", "Kubernetes roles", "We may not list pods"),
        ("echo nonsense", "Kubernetes credentials", "does not accept them. Issue new ones"),
    ],
)
def test_a_wrong_token(undo, token, subject, words):
    undo.callback(sh, "control", "rm /etc/kuryr/other")
    sh("control", f"{token} | install -m 640 -g kuryr /dev/stdin /etc/kuryr/other")
    names(subject, words, more="[kubernetes]\ntoken_file = /etc/kuryr/other")


def test_an_outdated_definition():
    kubectl("annotate crd kuryrnetworks.openstack.org --overwrite kuryr.openstack.org/revision=0")
    apply_remedy(names("Definitions", "failed", "kuryrnetworks.openstack.org"))


def test_a_quota_that_is_used_up(undo):
    path = f"quotas/{ids()['PROJECT']}"
    undo.callback(neutron, path, "PUT", {"quota": {"port": -1}})
    neutron(path, "PUT", {"quota": {"port": 1, "force": True}})
    apply_remedy(names("Quota", "failed", "The quota for port is used up"))


def test_a_subnet_that_is_full(create):
    network = create("network", name="tiny")["id"]
    subnet = create("subnet", network_id=network, cidr="10.9.0.0/30", ip_version=4, enable_dhcp=False)["id"]
    create("port", network_id=network)
    names("Addresses", "failed", "10.9.0.0/30 is used up", more=f"[neutron_defaults]\npod_subnet = {subnet}")


def test_a_service_subnet_with_neutrons_usual_allocation_and_no_router(create):
    network = create("network", name="careless")["id"]
    subnet = create("subnet", network_id=network, cidr="10.96.0.0/16", ip_version=4, enable_dhcp=False)["id"]
    more = f"[neutron_defaults]\nservice_subnet = {subnet}"
    names("Service range", "failed", "allocation pool 10.96.0.2-10.96.255.254 overlaps", more=more)
    names("Router", "failed", f"openstack router add subnet {ids()['ROUTER']} {subnet}", more=more)


def test_a_disabled_router():
    neutron(f"routers/{ids()['ROUTER']}", "PUT", {"router": {"admin_state_up": False}})
    apply_remedy(names("Router", "failed", "disabled"))


def test_a_group_that_lets_nothing_out_or_in(create):
    group = create("security_group", name="shut")
    more = f"[neutron_defaults]\npod_security_groups = {group['id']}"
    for rule in group["security_group_rules"]:
        neutron(f"security-group-rules/{rule['id']}", "DELETE")
    for family in "IPv4", "IPv6":
        sh("control", names("Security group", "failed", f"lets {family} out", more=more).split("`")[1])
    for cidr in "10.244.0.0/16", "fd00:244::/64":
        sh("control", names("Security group", "failed", f"admits {cidr}", more=more).split("`")[1])
    assert complaints(more=more) == {}


def test_a_node_that_neutron_knows_by_another_name(configure):
    configure("node1", "[cni_daemon]\nneutron_host = elsewhere")
    names("Nodes", "failed", "node1 (elsewhere)", "neutron_host")


def test_a_stopped_controller(undo):
    undo.callback(CONTROLLER.systemctl, "start")
    CONTROLLER.systemctl("stop")
    names("Service", "failed", "kuryr-controller does not run")


def test_a_controller_that_hangs(undo):
    undo.callback(CONTROLLER.systemctl, "restart")
    undo.callback(CONTROLLER.systemctl, "kill -s CONT")
    CONTROLLER.systemctl("kill -s STOP")
    names("Service", "warning", "If kuryr-controller is paused or hangs, restart it")


def test_a_class_of_ours_that_no_handler_serves(undo):
    more = "[kubernetes]\nenabled_handlers = vif"
    assert "Ingress" not in complaints(more=more)
    put_class()
    undo.callback(kubectl, "delete ingressclasses --all")
    names("Ingress", "warning", "enabled_handlers lacks ingress", more=more)


@pytest.mark.parametrize(
    ("more", "subject", "words"),
    [
        ("[os_vif_ovs]\novsdb_connection = unix:/run/absent.sock", "OVSDB", "Start Open vSwitch"),
        ("[neutron_defaults]\novs_bridge = br-absent", "Bridge", "has no bridge br-absent"),
        ("[cni_daemon]\nnode_name = node9", "Node", "the cluster has no node node9"),
        ("[cni_daemon]\ncni_conf_dir = /etc/absent", "CNI directory", "has no configuration"),
    ],
)
def test_a_wrong_setting_on_a_node(more, subject, words):
    names(subject, "failed", words, machine="node1", more=more)


@pytest.mark.parametrize(
    ("damage", "repair", "subject", "words"),
    [
        ("echo {} >/etc/cni/net.d/05-old.conf", "rm /etc/cni/net.d/05-old.conf", "CNI directory", "05-old.conf"),
        ("mv /opt/cni/bin/kuryr-cni /root", "mv /root/kuryr-cni /opt/cni/bin", "CNI plugin", "/opt/cni/bin has no"),
        ("chmod -x /opt/cni/bin/kuryr-cni", "chmod +x /opt/cni/bin/kuryr-cni", "CNI plugin", "that can be run"),
        ("echo { kuryr-cni >/etc/cni/net.d/0.conf", "rm /etc/cni/net.d/0.conf", "CNI directory", "is not JSON"),
        ("systemctl stop ovn-controller", "systemctl start ovn-controller", "Neutron's agent", "does not run"),
        ("ip link set br-phy mtu 1400", "ip link set br-phy mtu 1500", "Tunnel MTU", "1442 takes 1500 in geneve"),
        ("systemctl stop kuryr-daemon", "systemctl start kuryr-daemon", "Service", "kuryr-daemon does not run"),
    ],
)
def test_a_damaged_node(undo, damage, repair, subject, words):
    undo.callback(sh, "node1", repair)
    sh("node1", damage)
    names(subject, words, machine="node1")
