"""Each test runs against the lab's Octavia and the stand-in of `make scale`, so that the two cannot drift apart."""

import pytest
from contracts.clients import BOTH, connect
from support.lab import until

pytestmark = pytest.mark.services


@pytest.fixture(scope="module", params=BOTH)
def cloud(request):
    yield from connect(request.param, "load-balancer", "/v2/lbaas")


def test_the_versions_and_the_providers_are_listed(cloud):
    _, listed, _ = cloud.send(cloud.url.removesuffix("v2/lbaas"), "GET", None, "")
    assert "v2.28" in [version["id"] for version in listed["versions"]]
    assert [provider["name"] for provider in cloud.call("providers?limit=500")["providers"]] == ["ovn"]


def test_a_tree_is_created_found_changed_and_deleted(cloud):
    def member(n):
        return {"address": f"10.244.255.{n}", "protocol_port": 8080, "subnet_id": cloud.ids["SERVICE_SUBNET"]}

    def send(path, method="GET", body=None):
        return cloud.send(f"{cloud.url}/{path}", method, body, cloud.token)[:2]

    def settled():
        return until(lambda: (it := cloud.call(path)["loadbalancer"])["provisioning_status"] == "ACTIVE" and it, path)

    pool = {"name": "pool", "protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT"}
    listener = {"protocol": "TCP", "protocol_port": 80, "default_pool": {**pool, "members": [member(1)]}}
    place = {"vip_address": "10.96.99.1", "vip_subnet_id": cloud.ids["SERVICE_SUBNET"]}
    fields = {"description": "mark", "project_id": cloud.ids["PROJECT"], "provider": "ovn", **place}
    made = cloud.call("loadbalancers", "POST", {"loadbalancer": {**fields, "listeners": [listener]}})["loadbalancer"]
    path, own = f"loadbalancers/{made['id']}", f"load_balancer_id={made['id']}"
    assert made["provisioning_status"] == "PENDING_CREATE"
    balancer = settled()
    assert fields.items() <= balancer.items() and balancer["vip_port_id"] and balancer["updated_at"]
    assert cloud.listed("loadbalancers", "&".join(map("=".join, place.items()))) == [made["id"]]
    assert cloud.listed("loadbalancers", "vip_address=10.96.99.2") == []
    ((listener,), (found,)) = (cloud.call(f"{kind}?{own}")[kind] for kind in ("listeners", "pools"))
    assert (balancer["listeners"], balancer["pools"]) == ([{"id": listener["id"]}], [{"id": found["id"]}])
    assert listener["default_pool_id"] == found["id"] and pool.items() <= found.items()

    members = f"pools/{found['id']}/members"
    (first,) = until(
        lambda: [it for it in cloud.call(members)["members"] if it["provisioning_status"] == "ACTIVE"], members
    )
    cloud.call(members, "POST", {"member": member(2)})
    settled()
    cloud.call(f"{members}/{first['id']}", "DELETE")
    settled()
    assert [it["address"] for it in cloud.call(members)["members"]] == ["10.244.255.2"]

    cloud.call(f"{path}?cascade=true", "DELETE")
    until(lambda: send(path)[0] == 404, "the balancer to go")
    assert made["id"] in send(path)[1]["faultstring"]
    assert (cloud.listed("listeners", own), cloud.listed("pools", own)) == ([], [])
