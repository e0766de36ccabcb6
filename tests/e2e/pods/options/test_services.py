"""Pods with options, as backends and clients of Services."""

import pytest
from support.lab import sh, until
from support.pod_options import (
    OFTEN,
    StatefulSet,
    annotations,
    await_echo,
    create_pod,
    explained,
    floating_address,
    start,
)
from support.pods import template
from support.services import answer, floating_ips, node_interface

pytestmark = pytest.mark.choices


def backend(pods, name, on, **options):
    spec = template(answer(name), on)
    spec["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 8080}, "periodSeconds": 1}
    pods.apply("v1", "Pod", name, spec, annotations=annotations(**options), labels={"role": "web"})


def test_a_subnet_has_probes_backends_and_clients_once_it_is_on_the_router(services, pods, operator, undo):
    office = operator.subnet("office", "10.81.0.0/24")
    operator.port("ledger")
    operator.grant("[kubernetes]\nuse_kube_proxy = true", subnets="office", ports="ledger")
    backend(pods, "one", "node1", subnet="office")
    backend(pods, "two", "node2", subnet="office")
    backend(pods, "borrower", "node2", port="ledger")
    create_pod(pods, "web", script=answer("web"), subnet="office")
    names, frontend = {"one", "two", "borrower", "web"}, services.create()["clusterIP"]
    # Without a probe it is a member, although no client can reach it.
    services.await_event("MemberNotRouted", office["cidr"])

    operator.route(office)
    pods.kubectl("wait --for condition=Ready pods --all --timeout 45s")
    assert "not on the pods' router" not in explained(pods, "one")
    services.await_members(*(pods.running(name).addresses[0] for name in names))
    for client in start(pods, "insider", subnet="office"), pods.start("ordinary"):
        client.await_replies(names, frontend)

    undo.callback(until, lambda: not node_interface("node1")["kubeProxy"], "kube-proxy to be missed")
    undo.callback(sh, "node1", "/lab/guest/kube-proxy stop")
    sh("node1", "/lab/guest/kube-proxy start")
    until(lambda: node_interface("node1").get("kubeProxy"), "kube-proxy to be noticed")
    pods.start("beside-kube-proxy").await_replies(names, frontend)


def test_a_service_follows_a_lasting_pod_that_also_has_a_floating_ip(services, pods, operator, outside):
    operator.grant(OFTEN, lasting=True, external_networks="public-net")
    db = StatefulSet(pods, lasting_address="true", floating_network="public-net")
    frontend = services.create("db", ports=[{"port": 8080}])["clusterIP"]
    client, address = pods.start("client"), pods.running("db-0").addresses[0]
    services.await_members(address, name="db")
    await_echo(client, frontend)
    db.move("node2")
    pods.running("db-0")
    services.await_members(address, name="db")
    await_echo(client, frontend)
    await_echo(outside, floating_address(pods, "db-0"))
    pods.kubectl("delete statefulset db")
    until(lambda: not floating_ips(), "the floating IP to go")
