"""Pods are Neutron ports, and carry traffic like any other."""

import itertools
import json

import pytest
from support import pools
from support.lab import CONTROLLER, NODES, SERVICES, attempt, ids, kubectl, kuryrctl, neutron, sh, until, vm, write
from support.pods import MTU, SERVE, Host, RunningPing, template


def test_pods_on_two_nodes_and_a_vm_reach_each_other(pods, undo):
    undo.callback(vm, "remove", "vm", "node2")
    guest = Host("node2", "ip netns exec vm", vm("add", "vm", "node2"))
    sh("node2", f"systemd-run -q --collect {guest.prefix} sh -c '{SERVE}'")
    hosts = [pods.start("a", "node1"), pods.start("b", "node2"), guest]
    for source, target in itertools.permutations(hosts, 2):
        assert [":" in address for address in target.addresses] == [False, True]
        for address in target.addresses:
            assert source.pings(address, MTU), (source, address)
            assert source.echoes(address), (source, address)
    assert not hosts[0].pings(guest.addresses[0], MTU + 1)
    assert pods.events() == []


def test_the_first_connection_of_a_pod_succeeds(pods):
    four, six = pods.start("server").addresses
    call = "socat -u /dev/null TCP:{}:8080,connect-timeout=0.9"
    # The limit is below TCP's first retransmission, so the very first packet must pass.
    for name, address in ("four", four), ("six", f"[{six}]"):
        pods.create(name, script=call.format(address), restartPolicy="Never")
        phase = until(lambda name=name: {pods.get(name)["status"]["phase"]} & {"Succeeded", "Failed"}, "its end")
        assert phase == {"Succeeded"}


@pools.WITH_AND_WITHOUT
def test_the_pod_its_neutron_port_and_its_bridge_port_agree(pods, pooled):
    pod = pods.start("web", "node2")
    port, interface = pods.only_port("web"), pods.interface("web")
    assert port["binding:host_id"] == "node2.lab.test"
    assert kubectl("get kuryrnode node2 -o jsonpath={.status.neutronHost}") == "node2.lab.test"
    cluster = kubectl("get namespace kube-system -o jsonpath={.metadata.uid}")
    owner = f"pool={pools.pool('node2')['metadata']['name']}" if pooled else f"pod={pods.get('web')['metadata']['uid']}"
    assert (port["description"], port["device_id"]) == (f"kuryr cluster={cluster} {owner}", owner)
    assert (port["name"], port["security_groups"]) == ("", [ids()["POD_SECURITY_GROUP"]])
    assert (interface["port_id"], interface["mac"]) == (port["id"], port["mac_address"])
    assert interface["addresses"] == [f"{pod.addresses[0]}/16", f"{pod.addresses[1]}/64"]
    assert {fixed["ip_address"] for fixed in port["fixed_ips"]} == set(pod.addresses)
    tap = "tap" + port["id"][:11]
    assert sh("node2", f"ovs-vsctl port-to-br {tap}") == "br-int"
    row = json.loads(sh("node2", f"ovs-vsctl -f json --columns external_ids list interface {tap}"))["data"][0][0][1]
    expected = {"iface-id": port["id"], "attached-mac": port["mac_address"], "iface-status": "active"}
    assert expected.items() <= dict(row).items()
    until(lambda: pods.kubectl("get kuryrport web -o wide --no-headers").split()[-2:] == [port["id"], "true"], "active")
    status_line = "Serving 1 pod on 2 nodes, and 1 Service"
    until(lambda: CONTROLLER.show("StatusText") == status_line, "the controller's status line")
    entry = sh("node2", f"journalctl --sync; journalctl -o cat OBJECT={pods.namespace}/web PORT={port['id']}")
    assert tap in entry
    for machine, command in (
        ("control", f"explain pod {pods.namespace}/web"),
        ("control", "doctor"),
        ("node2", "doctor"),
    ):
        code, said = kuryrctl(command, machine)
        assert code == 0, said


@pytest.mark.slow
@pytest.mark.without("pools")
def test_a_rule_added_with_openstack_takes_effect(create, pods, configure):
    group = create("security_group", name="closed")
    configure("control", "[neutron_defaults]\npod_security_groups = closed")
    server, client = pods.start("server"), pods.start("client", "node2")
    assert not client.echoes(server.addresses[0], timeout=2)
    sh("control", f"openstack security group rule create --ingress --protocol tcp --dst-port 8080 {group['id']}")
    until(lambda: client.echoes(server.addresses[0], timeout=1), "the rule to apply")
    assert not client.echoes(server.addresses[1], timeout=2)


@pytest.mark.without("pools", "services")
def test_ipv6_alone_with_tags_names_and_a_lower_mtu(pods, configure):
    subnet = ids()["POD_SUBNET_V6"]
    defaults = f"pod_subnet = {subnet}\nresource_tags = k8s,a b\nnetwork_device_mtu = 1300\nproject = kuryr"
    configure("control", f"[neutron_defaults]\n{defaults}\n[kubernetes]\nport_debug = true")
    server, client = pods.start("server"), pods.start("client", "node2")
    (address,) = server.addresses
    assert address.startswith("fd00:244:") and client.echoes(address)
    assert client.pings(address, 1300) and not client.pings(address, 1301)
    port = pods.only_port("server")
    assert (port["name"], sorted(port["tags"])) == (f"{pods.namespace}/server", ["a b", "k8s"])
    assert port["project_id"] == ids()["PROJECT"]


@pytest.mark.without("pools", "services")
@pytest.mark.slow
def test_a_subnets_routes_reach_the_pod(create, pods, configure):
    network = create("network", name="routed")
    routes = [{"destination": "172.16.0.0/12", "nexthop": "10.9.0.7"}]
    # Neutron allows a gateway outside the subnet.
    fields = {"cidr": "10.9.0.0/24", "gateway_ip": "10.8.0.1", "host_routes": routes}
    create("subnet", name="routed", network_id=network["id"], ip_version=4, enable_dhcp=False, **fields)
    configure("control", "[neutron_defaults]\npod_subnet = routed")
    found = json.loads(pods.start("web").run("ip -json route"))
    assert {route["dst"]: route.get("gateway") for route in found} == {
        "default": "10.8.0.1",
        "10.9.0.0/24": None,
        "172.16.0.0/12": "10.9.0.7",
    }


@pytest.mark.slow
def test_tcp_works_on_a_userspace_bridge_without_tso(pods, undo):
    def set_tso(enabled):
        sh("node1", f"ovs-vsctl set open . other_config:userspace-tso-enable={enabled}; systemctl restart ovs-vswitchd")

    assert "tx-checksumming: on" in pods.start("before").run("ethtool -k eth0")
    undo.callback(set_tso, "true")
    set_tso("false")
    server, client = pods.start("server"), pods.start("client")
    assert "tx-checksumming: off" in client.run("ethtool -k eth0")
    assert all(map(client.echoes, server.addresses))


@pytest.mark.parametrize("how", ["restart", pytest.param("kill -s KILL", marks=pytest.mark.slow)])
def test_restarting_the_services_loses_no_packet(pods, how):
    server, client = pods.start("server"), pods.start("client", "node2")
    pools.await_rest()
    with RunningPing(client, server.addresses[0]):
        for service in SERVICES.values():
            before = service.show("InvocationID")
            service.systemctl(how)
            until(lambda service=service, before=before: service.show("InvocationID") != before, "a new process")
            service.await_ready()
    assert pods.start("later").pings(client.addresses[0])
    for service in SERVICES.values():
        service.restart()


def test_the_daemon_outlives_a_restart_of_ovsdb(pods):
    server = pods.start("server")
    sh("node1", "systemctl restart ovsdb-server")
    assert pods.start("client").pings(server.addresses[0])


def test_a_restart_of_an_idle_cluster_writes_nothing(pods, faults):
    pods.start("web")
    until(lambda: pods.kubectl("get kuryrport web -o wide --no-headers").endswith("true"), "the port to be active")
    pools.await_rest()
    kinds = "kuryrports,kuryrnodes,kuryrloadbalancers,customresourcedefinitions"
    before = pods.kubectl(f"get {kinds} -A -o jsonpath={{..resourceVersion}}")
    faults.forget_requests()
    for service in SERVICES.values():
        service.restart()
    until(lambda: faults.requests("neutron GET /v2.0/ports?device_owner"), "the search for orphaned ports")
    assert pods.kubectl(f"get {kinds} -A -o jsonpath={{..resourceVersion}}") == before
    for service in "neutron", "octavia":
        assert faults.requests(service) == faults.requests(f"{service} GET")


@pytest.mark.without("pools")
@pytest.mark.slow
def test_a_static_pod_keeps_its_port_when_its_mirror_is_deleted(pods, undo):
    manifest, mirror = "/etc/kubernetes/manifests/static.json", "static-node1"
    metadata = {"name": "static", "namespace": pods.namespace}
    undo.callback(sh, "node1", f"rm -f {manifest}")
    write(
        "node1",
        manifest,
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template(node=None)}),
    )
    static, port = pods.running(mirror), pods.interface(mirror)["port_id"]
    with RunningPing(pods.start("client", "node2"), static.addresses[0]):
        pods.delete(mirror)
        until(lambda: pods.get(mirror), "kubelet to make a new mirror", 150)
        assert pods.interface(mirror)["port_id"] == port
    # A pod of that name that is not a mirror ends the wait for another one.
    sh("node1", f"rm {manifest}")
    until(lambda: not pods.get(mirror), "the mirror to go")
    pods.start(mirror)
    assert neutron(f"ports?id={port}")["ports"] == []


def test_the_services_have_no_more_rights_than_they_need():
    def may(account, action):
        return attempt(
            "control", f"kubectl auth can-i --as system:serviceaccount:kube-system:{account} {action}"
        ).stdout

    assert may("kuryr-controller", "patch pods") == may("kuryr-cni", "watch kuryrports") == "yes\n"
    for action in "get secrets", "delete pods", "patch nodes", "patch customresourcedefinitions/other.example.org":
        assert may("kuryr-controller", action) == "no\n", action
    for action in "get secrets", "patch pods", "patch kuryrports", "patch nodes", "list pods":
        assert may("kuryr-cni", action) == "no\n", action
    assert all("[neutron]" not in sh(node, "cat /etc/kuryr/kuryr.conf") for node in NODES)
