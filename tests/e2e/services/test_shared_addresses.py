"""Services that have the same floating IP."""

import pytest
from support.lab import ids, kubectl, until
from support.pods import Pods
from support.published import address_of, floating_ip, publish, second_client
from support.rollouts import steady_calls
from support.services import Services

pytestmark = pytest.mark.published


def on(port):
    return [{"port": port, "targetPort": 8080}]


def test_two_services_that_name_a_free_address_at_once_both_answer_on_it(pods, services, outside, create, configure):
    address = create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"])["floating_ip_address"]
    configure("control", f"[grants]\nfloating_ips = {pods.namespace}:{address}")
    ports = {"mail": 25, "imap": 143}
    for name, port in ports.items():
        services.backend(name, role=name)
        services.create(name, type="LoadBalancer", loadBalancerIP=address, ports=on(port))
    client = pods.start("client", "node2")
    for name, port in ports.items():
        assert address_of(services, name) == address
        for caller in outside, client:
            caller.await_replies({name}, address, port)
    assert pods.events() == []
    pods.kubectl("delete services --all")
    until(lambda: floating_ip(address)["port_id"] is None, "the address to be detached")


def test_an_allocated_address_lasts_until_its_last_service_and_each_has_its_own_ranges(pods, services, outside, undo):
    stranger = second_client(outside, undo)
    services.backend("one")
    address = publish(services)
    with steady_calls((outside, address, 80)):
        publish(services, "admin", loadBalancerIP=address, ports=on(81), loadBalancerSourceRanges=["203.0.113.1/32"])
        publish(services, "third", loadBalancerIP=address, ports=on(82))
        services.create("clash", type="LoadBalancer", loadBalancerIP=address, ports=on(81))
        services.await_event("NoFloatingIP", "Service admin has port 81/TCP on it")
        outside.await_replies({"one"}, address, 82)
        assert [stranger.replies(address, port) for port in (80, 81, 82)] == [{"one"}, {"none"}, {"one"}]
        assert (outside.replies(address, 81), services.ingress("clash")) == ({"one"}, [])
        pods.kubectl("delete service clash third")
        until(lambda: len(services.settled()["listeners"]) == 2, "the third listener to go")

    pods.kubectl("delete service web")
    until(lambda: not services.settled("admin").get("floatingIpShared"), "the address to pass on")
    outside.await_replies({"one"}, address, 81)
    assert (stranger.replies(address, 81), services.ingress("admin")) == ({"none"}, [address])
    pods.kubectl("delete service admin")
    until(lambda: not floating_ip(address), "the address to be deleted")


def test_another_namespace_needs_a_grant_that_spells_the_address_out(pods, services, outside, configure):
    services.backend("one")
    address = publish(services)
    other = Services(Pods(f"{pods.namespace}-other"))
    kubectl(f"create namespace {other.pods.namespace}")
    try:
        other.pods.kubectl("wait --for create serviceaccount/default")
        configure("control", f"[grants]\nfloating_ips = {other.pods.namespace}:*")
        other.backend("guest")
        other.create(type="LoadBalancer", loadBalancerIP=address, ports=on(81))
        other.await_event("NotGranted", f"`{other.pods.namespace}:{address}` to [grants] floating_ips")
        assert (outside.replies(address, 81), other.ingress()) == ({"none"}, [])

        configure("control", f"[grants]\nfloating_ips = {other.pods.namespace}:{address}")
        assert address_of(other) == address
        outside.await_replies({"guest"}, address, 81)
        other.pods.kubectl("annotate service web service.beta.kubernetes.io/openstack-internal-load-balancer=true")
        outside.await_replies({"none"}, address, 81)
        assert outside.replies(address) == {"one"}
    finally:
        other.pods.kubectl("delete pods,services --all --force --grace-period 0")
        kubectl(f"delete namespace {other.pods.namespace} --wait=false")
