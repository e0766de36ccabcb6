"""Settings that only the real services can prove right or wrong."""

import re
import uuid

import pytest
from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROL, CONTROLLER, SERVICES, attempt, ids, keystone, kubectl, log_in, sh, until, write

PKI = "/run/test-pki"
TLS = f"[neutron]\nauth_url = https://{CONTROL}:15443/v3\n"
CLIENT = f"certfile = {PKI}/apiserver-kubelet-client.crt\nkeyfile = {PKI}/apiserver-kubelet-client.key\n"


@pytest.fixture(scope="module", autouse=True)
def readable_pki(proxy):
    sh("control", f"cp -rT /lab/share/pki {PKI}; chown -R kuryr {PKI}")
    yield
    sh("control", f"rm -r {PKI}")


@pytest.mark.parametrize(
    ("text", "option", "explanation"),
    [
        ("[neutron]\nregion_name = Atlantis", "region_name", "public in RegionOne"),
        ("[neutron]\nendpoint_type = admin", "endpoint_type", "public in RegionOne"),
        ("[neutron]\npassword = hunter2", "password", "refused the credentials"),
        ("[neutron]\nuser_domain_id = default\npassword = hunter2", "password", "refused the credentials"),
        ("[neutron]\ncafile = /no/such/file", "cafile", "No such file"),
        ("[neutron]\ncafile = /etc/hostname", "cafile", "holds no certificate"),
        (f"{TLS}{CLIENT}cafile = {PKI}/front-proxy-ca.crt", "cafile", "not signed by an authority"),
        (f"[kubernetes]\nssl_ca_crt_file = {PKI}/front-proxy-ca.crt", "ssl_ca_crt_file", "not signed by an authority"),
        ("[neutron_defaults]\npod_subnet = absent", "pod_subnet", "openstack subnet list"),
        ("[neutron_defaults]\npod_subnet = pod,service-v6", "pod_subnet", "different networks"),
        ("[neutron_defaults]\npod_security_groups = a&b=c", "pod_security_groups", 'name "a&b=c"'),
        ("[neutron_defaults]\nproject = absent", "project", "openstack project list"),
        ("[neutron_defaults]\nproject = {id_of_project}", "project", "placeholder"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", value)[-24:],
)
def test_a_wrong_setting_stops_the_start_for_good(configure, text, option, explanation):
    configure("control", text, restart=False)
    line = sh("control", "wc -l </etc/kuryr/kuryr.conf")
    assert attempt("control", "systemctl restart kuryr-controller").returncode != 0
    assert (CONTROLLER.show("ExecMainStatus"), CONTROLLER.show("SubState")) == ("78", "failed")
    log = CONTROLLER.log()
    assert re.search(rf"/etc/kuryr/kuryr.conf:{line}: \[\w+\] {option}: .*{re.escape(explanation)}", log), log
    assert "hunter2" not in log


def test_the_units_log_says_why_a_start_failed_even_if_journald_lags(configure):
    absent = f"/no/such/{uuid.uuid4()}"
    configure("control", f"[neutron]\ncafile = {absent}", restart=False)
    sh("control", "systemctl kill --signal STOP systemd-journald")
    try:
        assert attempt("control", "systemctl restart kuryr-controller").returncode != 0
    finally:
        sh("control", "systemctl kill --signal CONT systemd-journald")
    errors = sh("control", "journalctl --sync; journalctl -u kuryr-controller -p err -o cat")
    assert errors.count(absent) == 1, errors


@pytest.mark.without("pools", "services")
def test_what_pods_can_do_without_is_reported_and_pods_work(create, pods, configure):
    network = create("network", name="overlapping")
    create("subnet", name="overlapping", network_id=network["id"], cidr="10.96.0.0/16", ip_version=4, enable_dhcp=False)
    wrong = "network_device_mtu = 9000\nexternal_svc_net = absent\nservice_subnet = overlapping"
    configure("control", f"[neutron_defaults]\n{wrong}\n[namespace_subnet]\npod_router = absent")
    for expected in [
        "network_device_mtu: 9000 is more than",
        "external_svc_net: Neutron has no network",
        "pod_router: Neutron has no router",
        "service_subnet: the subnet's allocation pool 10.96.0.2-10.96.255.254 overlaps",
    ]:
        until(lambda expected=expected: expected in CONTROLLER.log(), expected, 20)
    assert "mtu 1442" in pods.start("web").run("ip link show eth0")


def application_credential(undo):
    (user,) = keystone("users?name=kuryr")["users"]
    path = f"users/{user['id']}/application_credentials"
    body = {"application_credential": {"name": "k8s", "secret": "hunter2 #1"}}
    made = keystone(path, "POST", body, log_in("kuryr"))["application_credential"]
    undo.callback(keystone, f"{path}/{made['id']}", "DELETE")
    return "auth_type = v3applicationcredential\napplication_credential_secret = hunter2 #1\n", made["id"]


@pytest.mark.without("pools")
@pytest.mark.parametrize(
    "method",
    [
        "credential id",
        "tls",
        *(pytest.param(it, marks=pytest.mark.slow) for it in ("ids", "token", "credential name", "no region")),
    ],
)
def test_every_way_to_log_in_works_and_keeps_its_secret(pods, configure, undo, method):
    secret = "hunter2"
    if method == "ids":
        (user,) = keystone("users?name=kuryr")["users"]
        text = f"[neutron]\nuser_id = {user['id']}\nproject_id = {ids()['PROJECT']}\nregion_name = RegionOne"
    elif method == "token":
        secret = log_in("kuryr")
        text = f"[neutron]\nauth_type = v3token\ntoken = {secret}"
    elif method == "tls":
        text = f"{TLS}{CLIENT}cafile = {PKI}/ca.crt"
    elif method == "no region":
        (service,) = keystone("services?type=load-balancer")["services"]
        endpoint = {"service_id": service["id"], "interface": "admin", "url": f"http://{CONTROL}:9876"}
        undo.callback(
            keystone, "endpoints/" + keystone("endpoints", "POST", {"endpoint": endpoint})["endpoint"]["id"], "DELETE"
        )
        text = ""
    else:
        common, made = application_credential(undo)
        text = f"[neutron]\n{common}application_credential_" + (
            f"id = {made}" if method == "credential id" else "name = k8s"
        )
    configure("control", f"{text}\n[DEFAULT]\ndebug = true")
    assert pods.start("web").addresses
    log = CONTROLLER.log()
    assert "Neutron POST ports" in log
    # Every Keystone token begins with "gAAAAA", and every Kubernetes token with "eyJ".
    assert not any(text in log for text in (secret, "gAAAAA", "eyJ"))


@pytest.mark.slow
def test_a_kubernetes_token_is_read_again_when_it_changes(pods, undo):
    good = sh("control", "cat /etc/kuryr/token")
    undo.callback(write, "control", "/etc/kuryr/token", good)
    write("control", "/etc/kuryr/token", "expired\n")
    pods.create("web")
    until(lambda: "does not accept our credentials" in CONTROLLER.log(), "the refusal")
    write("control", "/etc/kuryr/token", good + "\n")
    assert pods.running("web").addresses
    CONTROLLER.await_ready()


def test_in_a_pod_the_service_account_is_used(pods, configure, undo):
    account, drop_in = "/run/secrets/kubernetes.io/serviceaccount", "/run/systemd/system/kuryr-daemon.service.d"
    undo.callback(sh, "node1", f"rm -r /run/secrets {drop_in}; systemctl daemon-reload")
    # As the token of a pod, it names its node.
    bound = "--bound-object-kind Node --bound-object-name node1"
    write("node1", f"{account}/token", kubectl(f"-n kube-system create token kuryr-cni {bound}"))
    variables = f"KUBERNETES_SERVICE_HOST={CONTROL} KUBERNETES_SERVICE_PORT_HTTPS=6443 KUBERNETES_NODE_NAME=node1"
    write("node1", f"{drop_in}/pod.conf", f"[Service]\nEnvironment={variables}\n")
    sh("node1", f"cp /etc/kuryr/ca.crt {account}; systemctl daemon-reload")
    configure("node1", "[kubernetes]\napi_root =\nssl_verify_server_crt = true\n", replace=True)
    assert pods.start("web").addresses


@pytest.mark.slow
def test_the_controller_installs_missing_definitions(pods, configure):
    CONTROLLER.systemctl("stop")
    kubectl("delete customresourcedefinitions kuryrports.openstack.org kuryrnodes.openstack.org")
    # A port that is made before node2 has reported its host name again cannot be bound, and becomes an orphan.
    configure("control", SHORT_GRACE_PERIOD)
    assert pods.start("web", "node2").addresses
    assert kubectl("apply --dry-run=server -o name -f <(kuryrctl manifests)").count("customresourcedefinition") == 8
    for service in SERVICES.values():
        service.await_ready()


def test_the_log_goes_to_a_file_when_asked(configure):
    for machine, service in ("control", CONTROLLER), ("node1", SERVICES["node1"]):
        configure(machine, "[DEFAULT]\nlog_file = /var/log/kuryr/test.log")
        text = sh(machine, "cat /var/log/kuryr/test.log; rm /var/log/kuryr/test.log")
        assert re.search(r"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \d+ INFO kuryr\S+ \[-\] Serving ", text), text
        assert "Serving" not in service.log()


@pytest.mark.slow
def test_the_watchdog_is_fed():
    for service in SERVICES.values():
        assert service.show("WatchdogUSec") == "1min"
    first = CONTROLLER.show("WatchdogTimestampMonotonic")
    until(lambda: CONTROLLER.show("WatchdogTimestampMonotonic") != first, "the next ping", 50)
