"""The kernel's Open vSwitch datapath and SCTP. In the lab only a QEMU guest has the kernel modules for these."""

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem, assert_traffic
from support.guests import Guest, booted, link_of
from support.lab import leftovers, sh, until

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
