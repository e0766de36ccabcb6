"""cloud-provider-openstack's annotations on the OVN provider. test_annotations_on_amphora.py has the other provider."""

from ipaddress import ip_address, ip_network

import pytest
from support.lab import ids, kubectl, neutron, octavia, sh, until
from support.published import PREFIX, address_of, annotate, annotations, await_nodes, floating_ip, publish
from support.rollouts import steady_calls
from support.services import TCP_AND_UDP, floating_ips

pytestmark = pytest.mark.published
SOME_ID = "0a1b2c3d-0000-4000-8000-000000000000"


def is_in(address, cidr):
    return ip_address(address) in ip_network(cidr)


def test_the_floating_ip_comes_from_the_subnet_with_that_id_name_or_tag(services, outside, create, undo):
    cidr = "198.18.0.0/24"
    subnet = create(
        "subnet", name="dmz-1", network_id=ids()["PUBLIC_NETWORK"], cidr=cidr, ip_version=4, enable_dhcp=False
    )
    neutron(f"subnets/{subnet['id']}/tags", "PUT", {"tags": ["dmz", "small"]})
    undo.callback(outside.run, f"ip route del {cidr}")
    outside.run(f"ip route add {cidr} dev eth0")
    services.backend("one")
    cases = {
        "by-id": annotations(floating_subnet_id=subnet["id"]),
        "by-name": annotations(floating_subnet="dmz-*"),
        "by-tags": annotations(floating_subnet_tags="&dmz,small"),
    }
    for name, metadata in cases.items():
        address = publish(services, name, metadata)
        assert is_in(address, cidr)
        outside.await_replies({"one"}, address)

    annotate(services, "by-tags", floating_subnet_tags="office")
    services.await_event("NoFloatingIP", f"{PREFIX}floating-subnet-tags")
    outside.await_replies({"none"}, address)
    annotate(services, "by-tags", floating_subnet_tags="!dmz")
    other = address_of(services, "by-tags")
    assert is_in(other, "203.0.113.0/24")
    outside.await_replies({"one"}, other)
    assert floating_ip(address) is None


def test_another_network_than_the_default_needs_a_grant(pods, services, outside, create, configure):
    create("network", name="elsewhere", **{"router:external": True})
    default = "[neutron_defaults]\nexternal_svc_net = elsewhere\n"
    configure("control", default)
    services.backend("one")
    services.create(metadata=annotations(floating_network_id=ids()["PUBLIC_NETWORK"]), type="LoadBalancer")
    services.await_event("NotGranted", f"{PREFIX}floating-network-id")
    assert (floating_ips(), services.ingress()) == ([], [])
    configure("control", f"{default}[grants]\nexternal_networks = {pods.namespace}:public-net")
    outside.await_replies({"one"}, address_of(services))


def test_a_kept_address_outlasts_its_service_and_serves_the_next_without_a_grant(pods, services, outside, undo):
    services.backend("one")
    address = publish(services, metadata=annotations(keep_floatingip="true"))
    undo.callback(neutron, f"floatingips/{floating_ip(address)['id']}", "DELETE")
    services.clear()
    assert floating_ip(address)["port_id"] is None
    assert publish(services, loadBalancerIP=address) == address
    outside.await_replies({"one"}, address)

    regretted = publish(services, "regretted", annotations(keep_floatingip="true"))
    annotate(services, "regretted", keep_floatingip="false")
    until(lambda: floating_ip(regretted)["description"].startswith("kuryr cluster="), "the mark")
    services.clear()
    assert [it["floating_ip_address"] for it in floating_ips()] == [address]


def test_the_status_shows_a_host_name(pods, services, outside):
    def annotated():
        return pods.get("web", "service")["metadata"]["annotations"].get(f"{PREFIX}load-balancer-address")

    services.backend("one")
    assert publish(services, metadata=annotations(hostname="Shop.example.com")) == "shop.example.com"
    outside.await_replies({"one"}, address := until(annotated, "the annotation"))
    annotate(services, hostname="www.example.com")
    until(lambda: services.ingress() == ["www.example.com"], "the new name")
    annotate(services, hostname="no name")
    until(lambda: services.ingress() == [address], "the address")
    assert [f"{PREFIX}hostname" in text for text in pods.events()] == [True]


def test_a_health_monitor_takes_a_silent_node_out_before_kubernetes_notices(pods, services, outside, undo):
    def monitors():
        fields = "type", "delay", "timeout", "max_retries", "max_retries_down"
        return sorted([it[name] for name in fields] for it in octavia("healthmonitors")["healthmonitors"])

    services.backend("one")
    address = publish(services, ports=TCP_AND_UDP[:1])
    await_nodes(services)
    with steady_calls((outside, address, 80)):
        pace = {"health_monitor_delay": "2", "health_monitor_timeout": "1", "health_monitor_max_retries": "2"}
        annotate(services, enable_health_monitor="true", health_monitor_max_retries_down="2", **pace)
        until(lambda: monitors() == [["TCP", 2, 1, 2, 2]] and services.settled(), "the health monitor")
    until(lambda: {it["operating_status"] for it in await_nodes(services)} == {"ONLINE"}, "both nodes to answer probes")
    try:
        sh(
            "node2",
            "nft 'add table inet silent; add chain inet silent every { type filter hook prerouting priority -400; }'",
        )
        sh("node2", "nft add rule inet silent every iifname kuryr0 drop")
        until(lambda: "ERROR" in {it["operating_status"] for it in await_nodes(services)}, "the probes to fail")
        assert outside.replies(address, times=12) == {"one"}
    finally:
        sh("node2", "nft delete table inet silent")
    annotate(services, health_monitor_delay="3")
    services.change(ports=TCP_AND_UDP)
    until(lambda: monitors() == [["TCP", 3, 1, 2, 2], ["UDP-CONNECT", 3, 1, 2, 2]], "the new pace")
    outside.await_replies({"one"}, address, 80, "UDP")
    annotate(services, enable_health_monitor="false")
    until(lambda: not monitors() and services.settled(), "the health monitors to go")
    assert (outside.replies(address, times=12), pods.events()) == ({"one"}, [])


def test_only_selected_nodes_are_members(services, outside, undo):
    undo.callback(kubectl, "label node node2 edge-")
    kubectl("label node node2 edge=yes")
    services.backend("one")
    address = publish(services, metadata=annotations(node_selector="edge=yes, kubernetes.io/os"))
    await_nodes(services, "node2")
    outside.await_replies({"one"}, address)


def test_what_the_provider_lacks_gets_an_event_and_the_service_still_answers(pods, services, outside):
    lacking = {
        "lb_method": "ROUND_ROBIN",
        "connection_limit": "10",
        "timeout_client_data": "1000",
        "timeout_member_data": "1000",
        "timeout_member_connect": "1000",
        "timeout_tcp_inspect": "1000",
        "x_forwarded_for": "true",
        "availability_zone": "east",
        "health_monitor_delay": "5",
        "time_out": "1",
        **dict.fromkeys(["flavor_id", "network_id", "subnet_id", "port_id", "member_subnet_id"], SOME_ID),
        "load_balancer_id": SOME_ID,
    }
    services.backend("one")
    metadata = annotations(**lacking)
    outside.await_replies({"one"}, publish(services, metadata=metadata))
    told = " ".join(pods.events())
    assert [name for name in metadata["annotations"] if f"{name} " not in told] == []

    plain = annotations(lb_method="SOURCE_IP_PORT", connection_limit="-1", proxy_protocol="false")
    outside.await_replies({"one"}, publish(services, "plain", plain))
    assert not services.settled("plain").get("notices")


def test_what_would_leave_the_service_more_open_detaches_the_address(services, outside):
    services.backend("one")
    address = publish(services)
    for name, value in {
        "proxy_protocol": "true",
        "default_tls_container_ref": f"https://barbican.test/v1/secrets/{SOME_ID}",
        "class": "office",
        "floating_network_id": SOME_ID,
        "floating_subnet": "~(",
    }.items():
        outside.await_replies({"one"}, address)
        annotate(services, **{name: value})
        until(lambda it=name: any(it.replace("_", "-") in text for text in services.pods.events()), f"{name}'s Event")
        outside.await_replies({"none"}, address)
        until(lambda: not services.ingress(), "the status to be empty")
        annotate(services, **{name: None})
        assert address_of(services) == address
