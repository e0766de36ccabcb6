"""What kubelet and the API server do with nested pods: probes, logs and exec."""

import pytest
from support import policies
from support.features import all_but, controller_settings
from support.guests import NESTED_NODE, PATIENCE, mixed, parent
from support.lab import kubectl, until
from support.services import answer, node

pytestmark = [pytest.mark.bindings, NESTED_NODE]
# Port 8080 tells the pod's name. Port 8081 serves the file /tmp/ready over HTTP, for as long as that exists.
WEB = f"touch /tmp/ready; httpd -p 8081 -h /tmp; {answer('web')}"
TIMES = {"periodSeconds": 3, "timeoutSeconds": 10}
PROBES = {
    "startupProbe": {"tcpSocket": {"port": 8081}, "failureThreshold": 60, **TIMES},
    "readinessProbe": {"httpGet": {"port": 8081, "path": "/ready"}, "failureThreshold": 1, **TIMES},
}


@pytest.fixture(scope="module", autouse=True)
def mixed_cluster(nested_booted):
    with controller_settings(all_but() + mixed()):
        yield


def container_of(pods, name):
    return pods.get(name)["status"]["containerStatuses"][0]


def await_readiness(pods, name, is_ready):
    until(lambda: container_of(pods, name)["ready"] == is_ready, f"the readiness of {name} to be {is_ready}", PATIENCE)


def test_the_node_has_its_ports_addresses_and_serves_logs_and_exec(pods, vlan):
    internal = kubectl("""get node nested -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}'""")
    assert set(internal.split()) == {entry["ip_address"] for entry in parent()["fixed_ips"]}
    web = vlan.start("web", f"echo started; {answer('web')}")
    kubectl("wait --for condition=Ready node/nested")
    assert pods.kubectl("logs web") == "started"
    assert f"inet {web.addresses[0]}/" in pods.kubectl("exec web -- ip address show eth0")


@pytest.mark.parametrize("driver", ["vlan", "macvlan"])
def test_an_http_probe_decides_whether_a_service_calls_the_pod(pods, services, driver, request):
    client, web = pods.start("client", "node2"), request.getfixturevalue(driver).start("web", WEB, PROBES, role="web")
    address = services.create()["clusterIP"]
    await_readiness(pods, "web", True)
    client.await_replies({"web"}, address)
    pods.kubectl("exec web -- rm /tmp/ready")
    await_readiness(pods, "web", False)
    client.await_replies({"none"}, address)
    assert client.replies(web.addresses[0], 8080) == {"web"}
    pods.kubectl("exec web -- touch /tmp/ready")
    client.await_replies({"web"}, address)


def test_a_failed_tcp_probe_restarts_the_container_on_the_same_port(pods, vlan):
    probes = {**PROBES, "livenessProbe": {"tcpSocket": {"port": 8081}, "failureThreshold": 2, **TIMES}}
    client, web = pods.start("client", "node2"), vlan.start("web", WEB, probes)
    await_readiness(pods, "web", True)
    before = pods.interface("web")
    assert container_of(pods, "web")["restartCount"] == 0
    pods.kubectl("exec web -- killall httpd")
    until(lambda: container_of(pods, "web")["restartCount"] == 1, "the container to be restarted", PATIENCE)
    await_readiness(pods, "web", True)
    assert pods.interface("web") == before
    client.await_replies({"web"}, web.addresses[0], 8080)


def test_probes_reach_a_pod_that_a_policy_isolates(pods, vlan):
    policies.apply(policies.document(pods.namespace, "shut", {"policyTypes": policies.BOTH_WAYS}))
    web = vlan.start("web", WEB, PROBES)
    until(policies.are_applied, "the policy to be applied")
    await_readiness(pods, "web", True)
    pods.kubectl("exec web -- rm /tmp/ready")
    await_readiness(pods, "web", False)
    pods.kubectl("exec web -- touch /tmp/ready")
    await_readiness(pods, "web", True)
    assert node("node2").replies(web.addresses[0], 8080) == {"none"}
