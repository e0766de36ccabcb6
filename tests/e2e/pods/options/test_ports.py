"""A pod on a port that the operator made, which is handed back as it was found."""

import subprocess

import pytest
from support.lab import CONTROLLER, LAB, SERVICES, kubectl, neutron, pod_ports, sh, until
from support.pod_options import (
    BORROWED,
    OFTEN,
    StatefulSet,
    annotate,
    assert_no_orphans,
    await_echo,
    await_warning,
    create_pod,
    explained,
    floating,
    handed_over,
    is_waiting,
    port,
    qos_policies,
    refused,
    start,
)
from support.services import floating_ips

pytestmark = pytest.mark.choices


def state(made):
    """Returns the port's fields and floating IPs, without the fields that Neutron changes by itself."""
    now = port(made["id"])
    passing = "revision_number", "updated_at", "status"
    attached = [ip["id"] for ip in floating_ips() if ip["port_id"] == made["id"]]
    return {key: value for key, value in now.items() if key not in passing} | {"floating_ips": attached}


def assert_handed_back(found):
    until(lambda: port(found["id"])["device_owner"] == "", "the port to be handed back", 30)
    until(lambda: not kubectl("get kuryrports -A -o name | grep -v /client || true"), "the KuryrPorts to go", 30)
    assert state(found) == found


def test_a_port_is_used_as_it_is_and_handed_back_as_it_was(pods, operator, outside):
    fields = {"description": "the operator's", "dns_name": "ledger", "qos_policy_id": operator.qos_policy("gold")}
    made = operator.port("ledger", security_groups=[operator.group("own", 8080)], **fields)
    neutron(f"ports/{made['id']}/tags", "PUT", {"tags": ["precious"]})
    public = operator.floating_ip(port_id=made["id"])["floating_ip_address"]
    found = state(made)
    operator.grant(f"{OFTEN}[neutron_defaults]\nresource_tags = k8s\n[kubernetes]\nport_debug = true", ports="ledger")
    web, client = start(pods, "web", port="ledger"), pods.start("client", "node2")
    assert set(web.addresses) == {it["ip_address"] for it in made["fixed_ips"]}
    assert made["mac_address"] in web.run("ip link show eth0")
    assert client.echoes(web.addresses[0])
    await_echo(outside, public)
    in_use = state(made)
    assert (in_use["device_owner"], in_use["binding:host_id"]) == (BORROWED, "node1")
    for key in "security_groups", "qos_policy_id", "dns_name":
        assert in_use[key] == found[key]
    assert "borrowed" in explained(pods, "web").lower()
    assert_no_orphans()
    sh("control", "kuryrctl gc --delete --force")
    pods.kubectl("delete pod web")
    assert_handed_back(found)


def test_what_a_pod_adds_to_a_port_is_taken_off_again(pods, operator, outside):
    found = state(operator.port("plain", dns_name="before"))
    group = operator.group("own", 8080)
    operator.grant(ports="plain", security_groups="own", dns_names="*", external_networks="public-net")
    options = {"security_groups": "own", "dns_name": "during", "floating_network": "public-net"}
    start(pods, "web", port=found["id"], ingress_bandwidth="50M", **options)
    in_use, (policy,), (ip,) = state(found), qos_policies(), floating_ips()
    assert [in_use[key] for key in ("security_groups", "dns_name", "qos_policy_id")] == [
        [group],
        "during",
        policy["id"],
    ]
    await_echo(outside, ip["floating_ip_address"])
    CONTROLLER.systemctl("stop")
    pods.delete("web")
    CONTROLLER.restart()
    assert_handed_back(found)
    until(lambda: not (floating_ips() or qos_policies()), "the floating IP and the QoS policy to go", 30)


def test_a_port_that_is_in_use_is_not_taken(pods, operator):
    vms = state(operator.port("of-a-vm", device_owner="compute:nova", device_id="vm"))
    found = state(operator.port("wanted"))
    operator.port("spare")
    operator.grant(ports="*")
    start(pods, "first", port="wanted")
    for name, option in ("second", "wanted"), ("third", "of-a-vm"):
        create_pod(pods, name, "node2", port=option)
        refused(pods, name, "PortInUse")
    annotate(pods, "pod third", port="spare")
    third = pods.running("third")
    assert state(vms) == vms
    address = pods.running("first").addresses[0]
    with handed_over(address, "node1", "node2"):
        pods.delete("first")
        pods.running("second")
    await_echo(third, address)
    pods.kubectl("delete pods --all")
    assert_handed_back(found)


def test_each_ordinal_has_its_port_which_waits_for_a_stopped_daemon(pods, operator):
    found = [state(operator.port(f"port-of-db-{n}")) for n in range(2)]
    operator.grant(OFTEN, ports="port-of-*")
    db = StatefulSet(pods, replicas=2, port="port-of-{pod}")
    address, _, client = pods.running("db-0").addresses[0], pods.running("db-1"), pods.start("client", "node2")
    assert [pods.interface(f"db-{n}")["port_id"] for n in range(2)] == [it["id"] for it in found]
    with handed_over(address, "node1", "node2"):
        SERVICES["node1"].systemctl("stop")
        db.move("node2", force=True)
        await_warning(pods, "db-0", "PortNotReleased")
        pods.start("witness", "node2")
        held = port(found[0]["id"])
        assert is_waiting(pods, "db-0") and (held["device_owner"], held["binding:host_id"]) == (BORROWED, "node1")
        SERVICES["node1"].restart()
        pods.running("db-0")
    await_echo(client, address)
    pods.kubectl("delete statefulset/db pod/witness")
    for one in found:
        assert_handed_back(one)


def test_uninstall_hands_back_what_is_the_users_and_deletes_the_rest(pods, operator, undo):
    found, ip = state(operator.port("ledger", dns_name="before")), operator.floating_ip()
    operator.group("own")
    grants = {"ports": "*", "floating_ips": "*", "external_networks": "*", "security_groups": "*", "dns_names": "*"}
    operator.grant(lasting=True, **grants)
    options = {"floating_ip": ip["floating_ip_address"], "security_groups": "own", "dns_name": "during"}
    create_pod(pods, "web", port="ledger", egress_bandwidth="50M", **options)
    db = StatefulSet(pods, replicas=2, lasting_address="true", floating_network="public-net")
    for name in "web", "db-0", "db-1":
        pods.running(name)
    db.move("nowhere")
    undo.callback(subprocess.run, [LAB.with_name("kuryr"), "start"], check=True)
    CONTROLLER.systemctl("stop")
    sh("control", "kuryrctl uninstall --yes")
    assert state(found) == found
    assert (pod_ports(), qos_policies(), len(floating_ips()), floating(ip)["port_id"]) == ([], [], 1, None)
    pods.kubectl("delete statefulsets,pods --all")
