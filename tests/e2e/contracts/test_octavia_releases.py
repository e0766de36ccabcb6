"""What differs between the releases of the OVN provider. The stand-in imitates the release that the lab runs."""

import contextlib

import pytest
from contracts.clients import REAL_AND_RUST, connect
from contracts.load_balancers import LoadBalancer
from support.lab import SHARE, until

pytestmark = [pytest.mark.services, pytest.mark.releases]

POOL = {"name": "web", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"}


@pytest.fixture(scope="module")
def release():
    return (SHARE / "release").read_text().strip()


@pytest.fixture(scope="module", params=REAL_AND_RUST)
def cloud(request, release):
    yield from connect(request.param, *([] if release == "default" else [release]))


@pytest.fixture(scope="module")
def balancer(octavia, project):
    further = [{"subnet_id": project.v6, "ip_address": "fd00:9::11"}]
    fields = {"project_id": project.id, "vip_subnet_id": project.v4, "additional_vips": further, "pools": [POOL]}
    with contextlib.closing(LoadBalancer(octavia, **fields)) as made:
        made.settle()
        yield made


def test_the_oldest_lists_a_second_address_that_has_no_port_and_takes_no_members(
    release, neutron, octavia, project, balancer
):
    found = balancer.settle()
    assert [vip["ip_address"] for vip in found["additional_vips"]] == ["fd00:9::11"]
    ports = neutron.rows("ports", f"fixed_ips=ip_address=fd00:9::11&fixed_ips=subnet_id={project.v6}")
    member = {"address": "fd00:9::101", "protocol_port": 8080, "subnet_id": project.v6}
    answer = octavia.send(f"pools/{found['pools'][0]['id']}/members", "POST", {"member": member})
    assert (len(ports), answer.status) == ((0, 501) if release == "oldest" else (1, 201))


def test_only_the_newest_has_added_all_members_of_a_batch_when_it_unlocks(release, octavia, project, balancer):
    """The oldest is too quick for a poll to tell, so `make test-oldest` leaves this test out."""
    pool = balancer.settle()["pools"][0]["id"]
    members = [{"address": f"10.9.0.{n}", "protocol_port": 8080, "subnet_id": project.v4} for n in range(101, 109)]
    assert octavia.send(f"pools/{pool}/members", "PUT", {"members": members}).status == 202
    until(
        lambda: octavia.get("loadbalancers", balancer.id)["provisioning_status"] == "ACTIVE", "its unlocking", pause=0
    )
    statuses = {member["provisioning_status"] for member in balancer.members(pool).values()}
    assert ("PENDING_CREATE" in statuses) == (release != "newest")
