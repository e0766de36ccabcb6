"""A pod with a floating IP, new or the user's own."""

import pytest
from support.lab import CONTROLLER, cluster_id, kuryrctl, neutron, until
from support.pod_options import (
    assert_no_orphans,
    await_echo,
    await_warning,
    create_pod,
    explained,
    floating,
    floating_address,
    is_waiting,
    start,
)
from support.services import floating_ips

pytestmark = pytest.mark.choices


def test_a_pod_is_reached_on_a_new_floating_ip_which_goes_with_it(pods, operator, outside):
    operator.grant(external_networks="public-net")
    start(pods, "web", "node2", floating_network="public-net")
    (ip,) = floating_ips()
    address = ip["floating_ip_address"]
    assert (floating_address(pods, "web"), ip["port_id"]) == (address, pods.interface("web")["port_id"])
    assert ip["description"].startswith(f"kuryr cluster={cluster_id()} ")
    await_echo(outside, address)
    assert address in explained(pods, "web")
    assert_no_orphans()
    assert pods.events() == []
    pods.kubectl("delete pod web")
    until(lambda: not floating_ips(), "the floating IP to go", 30)


def test_a_users_floating_ip_passes_from_pod_to_pod_and_is_only_detached(pods, operator, outside):
    ip = operator.floating_ip()
    address = ip["floating_ip_address"]
    operator.grant(floating_ips=address)
    start(pods, "first", floating_ip=address)
    assert floating_address(pods, "first") == address
    await_echo(outside, address)

    create_pod(pods, "second", "node2", floating_ip=address)
    assert address in await_warning(pods, "second", "FloatingIpUnavailable")
    assert is_waiting(pods, "second") and floating(ip)["port_id"] == pods.interface("first")["port_id"]
    pods.kubectl("delete pod first")
    pods.running("second")
    await_echo(outside, address)
    assert address in explained(pods, "second")
    assert_no_orphans()

    pods.kubectl("delete pod second")
    until(lambda: floating(ip)["port_id"] is None, "the floating IP to be detached", 30)
    assert [floating(ip)[key] for key in ("description", "tags")] == ["mine", []]


def test_a_floating_ip_that_the_user_moved_is_missed_and_left_where_it_is(pods, operator):
    elsewhere, ip = operator.port("elsewhere"), operator.floating_ip()
    address = ip["floating_ip_address"]
    operator.grant(floating_ips=address)
    start(pods, "web", floating_ip=address)
    explained(pods, "web")
    neutron(f"floatingips/{ip['id']}", "PUT", {"floatingip": {"port_id": None}})
    code, said = kuryrctl(f"explain pod {pods.namespace}/web")
    assert code == 3 and [link for link in said["links"] if link["verdict"] == "failed" and address in str(link)], said

    neutron(f"floatingips/{ip['id']}", "PUT", {"floatingip": {"port_id": elsewhere["id"]}})
    CONTROLLER.restart()
    pods.kubectl("delete pod web")
    until(lambda: not pods.get("web", "kuryrport"), "the KuryrPort to go")
    assert floating(ip)["port_id"] == elsewhere["id"]
