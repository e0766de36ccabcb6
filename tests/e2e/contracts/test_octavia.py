"""What all three clouds must agree on: the lab's Octavia with the OVN provider, and both stand-ins."""

import dataclasses

import pytest
from contracts.clients import ALL_CLOUDS, connect
from support.lab import until

pytestmark = pytest.mark.services


@pytest.fixture(scope="module", params=ALL_CLOUDS)
def cloud(request):
    yield from connect(request.param)


def test_the_versions_and_the_providers_are_listed(octavia):
    listed = dataclasses.replace(octavia, url=octavia.url.removesuffix("/v2/lbaas"), token="").call("")
    assert "v2.28" in [version["id"] for version in listed["versions"]]
    assert [provider["name"] for provider in octavia.call("providers?limit=500")["providers"]] == ["ovn"]


def test_a_tree_is_created_found_changed_and_deleted(cloud, octavia):
    def member(n):
        return {"address": f"10.244.255.{n}", "protocol_port": 8080, "subnet_id": cloud.ids["SERVICE_SUBNET"]}

    def settled():
        return until(lambda: (it := octavia.call(path)["loadbalancer"])["provisioning_status"] == "ACTIVE" and it, path)

    pool = {"name": "pool", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"}
    listener = {"protocol": "TCP", "protocol_port": 80, "default_pool": {**pool, "members": [member(1)]}}
    # Neither Kubernetes nor Neutron gives this address out.
    place = {"vip_address": "10.96.128.0", "vip_subnet_id": cloud.ids["SERVICE_SUBNET"]}
    fields = {"description": "mark", "project_id": cloud.ids["PROJECT"], "provider": "ovn", **place}
    made = octavia.call("loadbalancers", "POST", {"loadbalancer": {**fields, "listeners": [listener]}})["loadbalancer"]
    path, own = f"loadbalancers/{made['id']}", f"load_balancer_id={made['id']}"
    assert made["provisioning_status"] == "PENDING_CREATE"
    balancer = settled()
    assert fields.items() <= balancer.items() and balancer["vip_port_id"] and balancer["updated_at"]
    assert octavia.listed("loadbalancers", "&".join(map("=".join, place.items()))) == [made["id"]]
    assert octavia.listed("loadbalancers", "vip_address=10.96.255.254") == []
    ((listener,), (found,)) = (octavia.call(f"{kind}?{own}")[kind] for kind in ("listeners", "pools"))
    assert (balancer["listeners"], balancer["pools"]) == ([{"id": listener["id"]}], [{"id": found["id"]}])
    assert listener["default_pool_id"] == found["id"] and pool.items() <= found.items()

    members = f"pools/{found['id']}/members"
    (first,) = until(
        lambda: [it for it in octavia.call(members)["members"] if it["provisioning_status"] == "ACTIVE"], members
    )
    octavia.call(members, "POST", {"member": member(2)})
    settled()
    octavia.call(f"{members}/{first['id']}", "DELETE")
    settled()
    assert [it["address"] for it in octavia.call(members)["members"]] == ["10.244.255.2"]

    octavia.call(f"{path}?cascade=true", "DELETE")
    until(lambda: octavia.send(path).status == 404, "the load balancer to go")
    assert made["id"] in octavia.refusal(path)[1]
    assert (octavia.listed("listeners", own), octavia.listed("pools", own)) == ([], [])
