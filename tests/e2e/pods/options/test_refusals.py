"""What is not granted, or makes no sense, is refused, and the pod starts on no other network."""

import pytest
from support.lab import neutron
from support.pod_options import (
    annotate,
    create_pod,
    refused,
    start,
)
from support.pools import ports_in_use

pytestmark = pytest.mark.choices
OPTIONS = "subnets", "security_groups", "ports", "external_networks", "floating_ips", "qos_policies", "dns_names"
EVERYTHING = dict.fromkeys(OPTIONS, "*")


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
