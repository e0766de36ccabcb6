"""OpenShift's Routes, under a definition of our own: tests/lab/guest/route-crd.yaml."""

import pytest
from support.ingress import (
    CLASS,
    ONLY_INGRESSES,
    UNSERVED,
    Gateway,
    await_no_load_balancer,
    issue,
    listed,
    listeners,
    path,
    rule,
    stored,
)
from support.lab import CONTROLLER, kubectl, until

pytestmark = [pytest.mark.ingress, ONLY_INGRESSES, pytest.mark.usefixtures("route_api")]


@pytest.fixture(scope="module")
def route_api(tenants):
    kubectl("apply -f /lab/guest/route-crd.yaml")
    kubectl("wait --for condition=Established -f /lab/guest/route-crd.yaml")
    CONTROLLER.restart()
    yield
    kubectl("delete -f /lab/guest/route-crd.yaml")


def edge(certificate, insecure):
    own = {"certificate": certificate.chain, "key": certificate.key}
    return {"termination": "edge", "insecureEdgeTerminationPolicy": insecure, **own}


def entry(tenant, name, admitted="True"):
    def find():
        entries = tenant.get(name, "route").get("status", {}).get("ingress", [])
        wanted = {"type": "Admitted", "status": admitted}.items()
        return [it for it in entries if any(wanted <= condition.items() for condition in it["conditions"])]

    (found,) = until(find, f"{name} to have Admitted={admitted}", 300, 1)
    return found


def test_routes_are_created_changed_and_deleted(shop):
    certificate = issue("edge.test")
    shop.route("plain", "plain.test", "service1", path="/app")
    shop.route("edge", "edge.test", "service2", tls=edge(certificate, "None"))
    shop.route(
        "allow", "allow.test", "service1", 8081, tls={"termination": "edge", "insecureEdgeTerminationPolicy": "Allow"}
    )
    shop.route("through", "through.test", "service1", tls={"termination": "passthrough"})
    status = entry(shop, "plain")
    assert (status["routerName"], status["host"]) == (CLASS, "plain.test")
    assert "edge" in shop.warning("through", "FieldNotHonoured")
    entry(shop, "through", "False")
    gateway = Gateway(status["routerCanonicalHostname"])
    table = {
        "http://plain.test/app/a": "service1",
        "http://plain.test/apple": UNSERVED,
        "https://plain.test/app": UNSERVED,
        "http://edge.test/": UNSERVED,
        "https://edge.test/": "service2",
        "http://allow.test/": "service1-other",
        "https://allow.test/": "service1-other",
        "http://through.test/": UNSERVED,
        "https://through.test/": UNSERVED,
    }
    gateway.expect(table)
    assert gateway.certificate("edge.test") == certificate.chain

    old, renewed = stored(), issue("edge.test")
    shop.route("edge", "edge.test", "service2", tls=edge(renewed, "Redirect"))
    shop.route("plain", "moved.test", "service3")
    shop.kubectl("delete route allow")
    gateway.reload()
    table = {
        "http://edge.test/a?b": "302 https://edge.test/a?b",
        "https://edge.test/": "service2",
        "http://plain.test/app": UNSERVED,
        "http://moved.test/": "service3",
        "https://allow.test/": UNSERVED,
    }
    gateway.expect(table)
    assert gateway.certificate("edge.test") == renewed.chain
    assert entry(shop, "plain")["host"] == "moved.test"
    assert stored() == {listeners()[443]["default_tls_container_ref"]} != old
    assert len(listed("pools")) == 2

    shop.kubectl("delete routes --all")
    await_no_load_balancer()


def test_a_route_takes_nothing_from_an_older_ingress_and_its_host_stays_text(shop, rival):
    shop.ingress("web", rule("shop.test", path("/", "service1"), path("/cart/open", "service2")))
    address = shop.address("web")
    rival.route("grab", "shop.test", "rival")
    rival.route("fair", "rival.test", "rival")
    odd = [".*", "x|shop.test", "-m found", "a.test #", "b.test\n    http-request deny"]
    for number, host in enumerate(odd):
        rival.route(f"odd-{number}", host, "rival", path="/odd")
    # HAProxy redirects before it picks a backend, whatever the policies' positions are.
    redirect = edge(issue("other.test"), "Redirect")
    shop.route("redirect", "shop.test", "service3", path="/cart", tls=redirect)
    rival.route("login", "shop.test", "rival", path="/login")
    assert "shop.test" in rival.warning("grab", "HostAndPathTaken")
    entry(rival, "grab", "False")
    assert entry(rival, "fair")["routerCanonicalHostname"] == address
    table = {f"http://{host}/odd": UNSERVED for host in ("any.test", "x", "a.test", "b.test")}
    table |= {"http://shop.test/odd": "service1", "http://shop.test/login": "service1"}
    table |= {"http://shop.test/cart/open": "service2"}
    table |= {"http://rival.test/": "rival", "http://shop.test/cart/a": "302 https://shop.test/cart/a"}
    Gateway(address).expect(table)
    assert all("DNS name" in rival.warning(f"odd-{number}", "FieldNotHonoured") for number in range(len(odd)))
