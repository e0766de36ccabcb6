"""What is not granted, or makes no sense, is refused, and the pod starts on no other network."""

import json

import pytest
from support.lab import inventory, kubectl, neutron, pod_ports
from support.pod_options import (
    StatefulSet,
    annotate,
    create_pod,
    floating,
    is_waiting,
    port,
    qos_policies,
    refused,
    start,
)
from support.pods import template
from support.pools import ports_in_use

pytestmark = pytest.mark.choices
OPTIONS = "subnets", "security_groups", "ports", "external_networks", "floating_ips", "qos_policies", "dns_names"
EVERYTHING = dict.fromkeys(OPTIONS, "*")


@pytest.mark.without("pools")
@pytest.mark.parametrize("grants", ["to nobody", "to another namespace"])
def test_a_namespace_that_is_not_listed_obtains_nothing(pods, operator, grants):
    subnet, group = operator.subnet("office", "10.81.0.0/24"), operator.group("own")
    made, ip, policy = operator.port("ledger"), operator.floating_ip(), operator.qos_policy("gold")
    by_id = grants == "to nobody"
    options = {
        "subnet": (subnet["id"] if by_id else "office", "subnets"),
        "address": ("10.244.200.1", "subnets"),
        "security_groups": (group if by_id else "own", "security_groups"),
        "port": (made["id"] if by_id else "ledger", "ports"),
        "floating_network": (ip["floating_network_id"] if by_id else "public-net", "external_networks"),
        "floating_ip": (ip["floating_ip_address"], "floating_ips"),
        "qos_policy": (policy if by_id else "gold", "qos_policies"),
        "dns_name": ("shop", "dns_names"),
    }
    if grants == "to nobody":
        operator.grant()
    else:
        # Its name is how the names of all the others begin.
        operator.grant(to=pods.namespace[:-1], lasting=True, **EVERYTHING)
    before, untouched, expected = inventory(), (port(made["id"]), floating(ip)), []

    for key, (value, option) in options.items():
        name, space = key.replace("_", "-"), operator.namespace(**{key: value})
        create_pod(pods, name, **{key: value})
        create_pod(space, name, "node2")
        expected += [(pods, name, option), (space, name, option)]
    space = operator.namespace(lasting_address="true")
    StatefulSet(pods, lasting_address="true")
    StatefulSet(space)
    expected += [(pods, "db-0", "lasting_addresses"), (space, "db-0", "lasting_addresses")]
    kubectl("wait --for condition=Established crd/network-attachment-definitions.k8s.cni.cncf.io")
    for name, config in ("further", {"subnetId": subnet["id"]}), ("further-own", {}):
        definition = {"openstack.org/kuryr-config": json.dumps(config)}
        pods.apply("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", name, {}, annotations=definition)
        pods.apply("v1", "Pod", name, template(), annotations={"k8s.v1.cni.cncf.io/networks": name})
        expected.append((pods, name, "subnets"))

    for space, name, option in expected:
        message = refused(space, name, "NotGranted")
        assert "[grants]" in message and option in message, message
    assert inventory() == before and len(qos_policies()) == 1
    assert (port(made["id"]), floating(ip)) == untouched
    pods.start("ordinary")
    assert len(pod_ports()) == 1 and all(is_waiting(space, name) for space, name, _ in expected)


@pytest.mark.without("pools")
def test_a_grant_gives_only_what_it_names(pods, operator):
    office = operator.subnet("office", "10.81.0.0/24")
    operator.subnet("office-v6", "fd00:81::/64", beside=office)
    operator.subnet("office-upstairs", "10.81.1.0/24", beside=office)
    operator.group("own")
    operator.grant(subnets="office", security_groups="own", dns_names="shop-*")
    create_pod(pods, "other-subnet", subnet="office-upstairs")
    create_pod(pods, "second-subnet", subnet="office,office-v6")
    create_pod(pods, "default-subnet", address="10.244.200.1")
    create_pod(pods, "second-group", security_groups="own,kuryr-sg")
    create_pod(pods, "other-name", dns_name="{pod}")
    for name in "other-subnet", "second-subnet", "default-subnet", "second-group", "other-name":
        refused(pods, name, "NotGranted")

    annotate(pods, "pod second-subnet", subnet="office")
    (address,) = pods.running("second-subnet").addresses
    assert address.startswith("10.81.0.")
    operator.grant(subnets="office*")
    assert pods.running("other-subnet").addresses[0].startswith("10.81.1.")


def test_a_malformed_unknown_or_conflicting_annotation_is_reported_and_can_be_corrected(pods, operator):
    operator.subnet("office", "10.81.0.0/24")
    operator.port("ledger")
    operator.qos_policy("gold")
    public = operator.floating_ip()["floating_ip_address"]
    operator.grant(lasting=True, **EVERYTHING)
    mistakes = {
        "unknown-key": {"subnets": "office"},
        "no-address": {"address": "10.244.300.1"},
        "one-family-twice": {"address": "10.244.200.1,10.244.200.2"},
        "outside-the-subnet": {"address": "10.82.0.9", "subnet": "office"},
        "two-networks": {"subnet": "office,pod-v6"},
        "port-and-subnet": {"port": "ledger", "subnet": "office"},
        "two-floating-ips": {"floating_ip": public, "floating_network": "public-net"},
        "no-boolean": {"lasting_address": "perhaps"},
        "no-statefulset": {"lasting_address": "true"},
        "no-dns-name": {"dns_name": "under_score!"},
        "no-bandwidth": {"ingress_bandwidth": "fast"},
        "empty-bandwidth": {"egress_bandwidth": ""},
    }
    for name, options in mistakes.items():
        create_pod(pods, name, **options)
    for name, options in mistakes.items():
        message = refused(pods, name, "InvalidAnnotation")
        assert any(key.replace("_", "-") in message for key in options), message
    assert ports_in_use() == [] and neutron("ports?device_owner=compute:kuryr-borrowed")["ports"] == []

    annotate(pods, "pod no-address", address="10.244.200.1")
    assert pods.running("no-address").addresses[0] == "10.244.200.1"
    assert start(pods, "client", "node2").echoes("10.244.200.1")


@pytest.mark.without("pools")
def test_a_subnet_that_overlaps_another_in_use_is_refused(pods, operator):
    operator.route(operator.subnet("routed", "10.81.0.0/24"))
    duplicates = {"of-routed": "10.81.0.0/25", "of-pods": "10.244.9.0/24", "of-services": "10.96.0.0/24"}
    duplicates["of-island"] = "10.84.0.0/23"
    for name, cidr in {**duplicates, "island": "10.84.0.0/24"}.items():
        operator.subnet(name, cidr)
    operator.grant(subnets="*")
    start(pods, "island", subnet="island")
    for name in duplicates:
        create_pod(pods, name, subnet=name)
    for name in duplicates:
        refused(pods, name, "InvalidAnnotation")
