"""Pods and pools under Neutron's Open vSwitch agent, which has no `ovn-installed`."""

import pytest
from support.lab import SHARE, kubectl, neutron, until
from support.pods import MTU
from support.pools import SMALL, listed, settle

pytestmark = pytest.mark.ovs


@pytest.fixture(autouse=True)
def agent_lab():
    assert (SHARE / "backend").read_text().strip() == "ovs", "these need `make test-ovs`"
    assert kubectl("get kuryrnodes -o jsonpath={..status.backend}") == "ovs ovs"


@pytest.mark.without("pools")
@pytest.mark.parametrize("pooled", [False, True], ids=["on demand", "pooled"])
def test_a_pods_first_packet_passes_and_its_firewall_is_in_place(create, pods, configure, pooled):
    group = create("security_group", name="echo-only")
    for family in "IPv4", "IPv6":
        rule = {"direction": "ingress", "ethertype": family, "protocol": "tcp", "port_range_min": 8080}
        neutron(
            "security-group-rules",
            "POST",
            {"security_group_rule": {"security_group_id": group["id"], "port_range_max": 8080, **rule}},
        )
    configure("control", (SMALL if pooled else "") + "[neutron_defaults]\npod_security_groups = echo-only")
    if pooled:
        settle()
    server, far = pods.start("server"), pods.start("far", "node2")
    assert all(map(far.echoes, server.addresses)) and not far.pings(server.addresses[0], MTU)
    pods.create(
        "first", script=f"socat -u /dev/null TCP:{server.addresses[0]}:8080,connect-timeout=0.9", restartPolicy="Never"
    )
    assert until(lambda: {pods.get("first")["status"]["phase"]} & {"Succeeded", "Failed"}, "its end") == {"Succeeded"}
    assert pods.events() == []


def test_a_pooled_port_is_active_before_its_pod_and_is_not_reused(pods):
    warm = set(listed())
    assert {neutron(f"ports/{port}")["port"]["status"] for port in warm} == {"ACTIVE"}
    pods.start("web")
    port = pods.interface("web")["port_id"]
    assert port in warm
    pods.delete("web")
    until(lambda: not neutron(f"ports?id={port}")["ports"] and port not in listed(), "the port to be deleted")
