"""The kernel's Open vSwitch datapath, SCTP and Debian's own kernel. In the lab only a QEMU guest has these."""

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.guests import Guest, booted, link_of
from support.lab import leftovers, sh, until
from support.services import DUAL, NO_LOAD_BALANCER, TCP_AND_UDP, answer

pytestmark = [pytest.mark.bindings, pytest.mark.usefixtures("chassis_booted")]


@pytest.fixture(scope="module")
def chassis_booted():
    with booted("chassis"):
        yield


@pytest.fixture
def chassis(pods, undo):
    guest = Guest("chassis", pods, undo)
    yield guest
    guest.close()
    until(lambda: not leftovers("chassis"), "the links and bridge ports to go")


def test_a_veth_on_the_kernel_datapath_carries_traffic(pods, chassis):
    far, web = pods.start("far", "node2"), chassis.start("web")
    assert link_of(web)["linkinfo"]["info_kind"] == "veth"
    datapath = sh("chassis", "ovs-dpctl show")
    assert "system@ovs-system" in datapath and f"tap{pods.interface('web')['port_id'][:11]}" in datapath
    assert_traffic(web, far)
    assert_kuryrctl_finds_no_problem(pods, "web", "chassis")


def test_an_sctp_service_answers(services, chassis):
    server = chassis.start("server", "exec socat SCTP4-LISTEN:8080,fork,reuseaddr EXEC:'echo server'", role="web")
    client = chassis.start("client", "")
    address = services.create(ports=[{"port": 80, "targetPort": 8080, "protocol": "SCTP"}])["clusterIP"]
    services.await_members(server.addresses[0])
    assert [listener["protocol"] for listener in services.children("listeners")] == ["SCTP"]
    client.await_replies({"server"}, address, protocol="SCTP")


def test_the_hooks_serve_cluster_ips_on_debians_kernel(pods, services, chassis):
    services.backend("far", "node2", role="far")
    client = chassis.start("client", answer("near"), role="near")
    for name in "far", "near":
        for address in services.create(name, NO_LOAD_BALANCER, ports=TCP_AND_UDP, **DUAL)["clusterIPs"]:
            for protocol in "TCP", "UDP":
                client.await_replies({name}, address, protocol=protocol)
