"""Pods with several interfaces, from NetworkAttachmentDefinitions."""

import json

import pytest
from support import policies
from support.bindings import assert_kuryrctl_finds_no_problem
from support.guests import link_of
from support.lab import attempt, ids, kubectl, leftovers, pod_ports, sh, until
from support.pods import MTU, template
from support.pools import ports_in_use
from support.sandbox import Sandbox

NETWORKS = "k8s.v1.cni.cncf.io/networks"
STATUS = "k8s.v1.cni.cncf.io/network-status"
FURTHER = "[grants]\nsubnets = test-*:red, test-*:blue\n"
PREFIXES = {"red": "10.71.0.", "blue": "10.72.0."}


@pytest.fixture(autouse=True)
def networks(create, pods, configure):
    """Makes two networks. No router joins them, so a packet that arrives has used the interface on its own network."""
    configure("control", FURTHER)
    kubectl("wait --for condition=Established crd/network-attachment-definitions.k8s.cni.cncf.io")
    made = {}
    for name, prefix in PREFIXES.items():
        made[name] = create("network", name=name)["id"]
        fields = {"name": name, "cidr": f"{prefix}0/24", "ip_version": 4, "enable_dhcp": False}
        subnet = create("subnet", network_id=made[name], **fields)
        annotations = {"openstack.org/kuryr-config": json.dumps({"subnetId": subnet["id"]})}
        pods.apply("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", name, {}, annotations=annotations)
    return made


def create_pod(pods, name, wanted, spec):
    annotation = wanted if isinstance(wanted, str) else json.dumps(wanted)
    return pods.apply("v1", "Pod", name, spec, annotations={NETWORKS: annotation})


def sandbox_for(pods, undo, name, wanted):
    """The pod has a volume that never appears, so kubelet makes no sandbox and leaves the CNI calls to the test."""
    spec = template(volumes=[{"name": "absent", "configMap": {"name": "absent"}}])
    spec["containers"][0]["volumeMounts"] = [{"name": "absent", "mountPath": "/absent"}]
    return Sandbox(undo, pods, name, create_pod(pods, name, wanted, spec))


def interfaces(host):
    return {link["ifname"] for link in json.loads(host.run("ip -j link")) if link["link_type"] == "ether"}


def status_of(pods, name):
    """Returns the entries of the pod's network-status annotation by interface."""
    text = until(lambda: pods.get(name)["metadata"]["annotations"].get(STATUS), f"the network status of {name}")
    return {entry["interface"]: entry for entry in json.loads(text)}


def test_each_of_three_interfaces_carries_traffic_in_either_form_of_the_annotation(pods, networks):
    requested = {"name": "red", "interface": "signal", "ips": ["10.71.0.77/24"], "mac": "02:00:00:71:00:77"}
    uid = create_pod(pods, "short", f"red, {pods.namespace}/blue", template())
    create_pod(pods, "long", [requested, {"name": "blue", "namespace": pods.namespace}], template(node="node2"))
    short, long = pods.running("short"), pods.running("long")
    assert {port["network_id"] for port in pod_ports(uid)} == {ids()["POD_NETWORK"], *networks.values()}
    assert interfaces(short) == {"eth0", "eth1", "eth2"}
    (unnamed,) = interfaces(long) - {"eth0", "signal"}
    assert unnamed in ("eth1", "eth2")

    for name, host, caller, (red, blue) in (
        ("short", short, long, ("eth1", "eth2")),
        ("long", long, short, ("signal", unnamed)),
    ):
        status = status_of(pods, name)
        assert status.keys() == {"eth0", red, blue}
        assert [interface for interface, entry in status.items() if entry.get("default")] == ["eth0"]
        assert sorted(status["eth0"]["ips"]) == sorted(host.addresses)
        for interface, network in (red, "red"), (blue, "blue"):
            assert status[interface]["name"] == f"{pods.namespace}/{network}"
            assert status[interface]["ips"][0].startswith(PREFIXES[network])
        for interface, entry in status.items():
            link = link_of(host, interface)
            assert link["address"] == entry["mac"]
            assert {it["local"] for it in link["addr_info"] if it["scope"] == "global"} == set(entry["ips"])
            assert all(caller.pings(address, MTU) and caller.echoes(address) for address in entry["ips"])
        assert [route["dev"] for route in json.loads(host.run("ip -j route show default"))] == ["eth0"]

    signal = status_of(pods, "long")["signal"]
    assert (signal["ips"], signal["mac"]) == (["10.71.0.77"], requested["mac"])
    assert_kuryrctl_finds_no_problem(pods, "long", "node2")


@pytest.mark.bindings
def test_a_missing_definition_gives_no_port_and_no_interface(pods, configure, undo):
    configure("node1", "[cni_daemon]\nvif_annotation_timeout = 2")
    sandbox = sandbox_for(pods, undo, "web", "red,green")
    assert "green" in pods.event("InvalidNetworks")
    assert "code" in sandbox.call("ADD")
    assert (interfaces(sandbox), ports_in_use()) == (set(), [])


@pytest.mark.bindings
def test_an_address_that_is_taken_gives_no_interface(create, pods, configure, undo, networks):
    create("port", network_id=networks["blue"], fixed_ips=[{"ip_address": "10.72.0.9"}])
    configure("node1", "[cni_daemon]\nvif_annotation_timeout = 2")
    sandbox = sandbox_for(pods, undo, "web", [{"name": "red"}, {"name": "blue", "ips": ["10.72.0.9"]}])
    until(lambda: any("10.72.0.9" in message for message in pods.events()), "an Event that names the address")
    assert "code" in sandbox.call("ADD")
    assert (interfaces(sandbox), leftovers("node1")) == (set(), [])


@pytest.mark.bindings
def test_an_interface_that_cannot_be_made_takes_the_others_along(pods, undo):
    sandbox = sandbox_for(pods, undo, "web", "red,blue")
    sandbox.run("ip link add eth2 type bridge")
    assert "code" in sandbox.call("ADD")
    assert (interfaces(sandbox), leftovers("node1")) == ({"eth2"}, [])
    sandbox.run("ip link delete eth2")
    sandbox.add()
    assert interfaces(sandbox) == {"eth0", "eth1", "eth2"}
    assert sandbox.call("DEL") is None
    assert (interfaces(sandbox), leftovers("node1")) == (set(), [])


@pytest.mark.bindings
def test_a_policy_covers_a_further_interface(pods):
    for name in "web", "caller":
        pods.apply("v1", "Pod", name, template(), annotations={NETWORKS: "red"}, labels={"role": name})
    caller, _ = pods.running("caller"), pods.running("web")
    (address,) = status_of(pods, "web")["eth1"]["ips"]
    assert caller.echoes(address)
    policies.apply(policies.document(pods.namespace, "shut", {"podSelector": policies.labelled(role="web")}))
    until(lambda: not caller.echoes(address, 1), "the policy to shut eth1")
    pods.kubectl("delete networkpolicy shut")
    until(lambda: caller.echoes(address, 1), "eth1 to open again")


@pytest.mark.bindings
def test_a_tenant_cannot_define_a_network(pods):
    pods.kubectl("create rolebinding all --clusterrole cluster-admin --user tenant")
    annotate = f"kubectl --as tenant -n {pods.namespace} annotate --overwrite net-attach-def red"
    assert "in every namespace" in attempt("control", f"{annotate} openstack.org/kuryr-config={{}}").stderr
    sh("control", f"{annotate} other=thing")


@pytest.mark.bindings
def test_the_manifests_cannot_delete_a_kind_that_others_use():
    assert "kind: NetworkAttachmentDefinition" not in sh("control", "kuryrctl manifests")
