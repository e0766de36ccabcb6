"""Limits on a pod's bandwidth, and its name in Neutron's DNS."""

import json

import pytest
from support.lab import cluster_id, until
from support.pod_options import assert_no_orphans, create_pod, explained, port_of, qos_policies, start

pytestmark = pytest.mark.choices
IPERF = "iperf3 --server --port 5201 & exec iperf3 --server --port 5202"


def megabits(client, server):
    """Returns the rates into the server and out of it. The first second is left out, since a limit allows a burst."""
    until(lambda: len(server.run("ss -Hltn").splitlines()) == 2, "iperf3 to listen")
    run = f"iperf3 --json --client {server.addresses[0]} --omit 1 --time 3"
    reports = [json.loads(client.run(f"{run} {way}")) for way in ("--port 5201", "--port 5202 --reverse")]
    rates = [round(report["end"]["sum_received"]["bits_per_second"] / 1e6, 1) for report in reports]
    print(f"{server.addresses[0]}: {rates[0]} Mbit/s in, {rates[1]} out")
    return rates


def near(limit):
    """TCP loses some of a limit to the packets that it drops."""
    return pytest.approx(limit * 0.9, rel=0.4)


@pytest.mark.usefixtures("operator")
def test_the_standard_annotations_limit_each_direction_with_no_grant(pods):
    create_pod(pods, "limited", script=IPERF, ingress_bandwidth="8M", egress_bandwidth="24M")
    create_pod(pods, "one-way", script=IPERF, egress_bandwidth="8M")
    create_pod(pods, "free", script=IPERF)
    client = pods.start("client", "node2")
    assert min(megabits(client, pods.running("free"))) > 48
    assert megabits(client, pods.running("limited")) == [near(8), near(24)]
    inward, outward = megabits(client, pods.running("one-way"))
    assert inward > 48 and outward == near(8)
    assert pods.events() == []


@pytest.mark.usefixtures("operator")
def test_a_policy_for_bandwidth_goes_with_its_last_pod(pods):
    for name in "first", "second":
        create_pod(pods, name, ingress_bandwidth="10M")
    pods.running("first")
    pods.running("second")
    policy = port_of(pods, "second")["qos_policy_id"]
    assert all(it["description"].startswith(f"kuryr cluster={cluster_id()}") for it in qos_policies())
    assert_no_orphans()
    pods.kubectl("delete pod first")
    until(lambda: not pods.get("first", "kuryrport"), "the KuryrPort to go")
    until(lambda: [it["id"] for it in qos_policies()] == [policy], "one policy to be left", 30)
    assert port_of(pods, "second")["qos_policy_id"] == policy
    pods.kubectl("delete pod second")
    until(lambda: not qos_policies(), "the policy to go", 30)
    start(pods, "third", ingress_bandwidth="10M")
    assert [it["id"] for it in qos_policies()] == [port_of(pods, "third")["qos_policy_id"]]


def test_the_operators_qos_policy_limits_a_pod_and_outlives_it(pods, operator):
    policy = operator.qos_policy("bronze", ingress=24, egress=8)
    operator.grant(qos_policies="bronze")
    web = start(pods, "web", script=IPERF, qos_policy="bronze")
    assert megabits(pods.start("client", "node2"), web) == [near(24), near(8)]
    said = explained(pods, "web")
    assert policy in said or "bronze" in said
    pods.kubectl("delete pod web")
    until(lambda: not pods.get("web", "kuryrport"), "the KuryrPort to go")
    assert [(it["id"], len(it["rules"])) for it in qos_policies()] == [(policy, 2)]


def test_a_pod_is_found_by_its_dns_name(pods, operator):
    operator.grant(dns_names="shop-*")
    web, client = start(pods, "web", dns_name="shop-{pod}"), pods.start("client", "node2")
    assert port_of(pods, "web")["dns_name"] == "shop-web"
    # OVN answers for its ports, whichever server is asked.
    lookup = "busybox nslookup -type=a shop-web.lab.test 10.244.0.1"
    until(lambda: web.addresses[0] in client.attempt(lookup).stdout.split(), "the name to resolve", 30)
    assert "shop-web" in explained(pods, "web")
