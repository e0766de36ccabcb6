"""Source ranges, internal addresses and timeouts of Ingresses, as Octavia has them and HAProxy applies them."""

from ipaddress import ip_address, ip_network

import pytest
from support.ingress import ONLY_INGRESSES, Gateway, kuryr_ingresses, listed, listeners, path, put_class, rule, settle
from support.lab import SHARE, kuryrctl, neutron, sh, until

pytestmark = [pytest.mark.ingress, ONLY_INGRESSES]
NGINX = "nginx.ingress.kubernetes.io/"


def annotated(annotations):
    return {"annotations": annotations}


def allowed():
    """Octavia enforces the ranges of a listener with a security group, which the lab's Amphora does not make."""
    return {it["loadbalancers"][0]["id"]: it["allowed_cidrs"] or [] for it in listed("listeners")}


def test_an_ingress_with_source_ranges_moves_to_its_own_load_balancer_and_back(shop):
    admin = rule("shop.test", path("/admin", "service2"))
    shop.ingress("open", rule("shop.test", path("/", "service1")))
    shop.ingress("admin", admin)
    gateway = Gateway(shared := shop.address("admin"))
    gateway.expect({"http://shop.test/": "service1", "http://shop.test/admin": "service2"})
    (first,) = allowed()

    shop.ingress("admin", admin, metadata=annotated({f"{NGINX}whitelist-source-range": "198.51.100.7"}))
    until(lambda: shop.addresses("admin") not in ([], [shared]), "the new address", 300)
    settle()
    (own,) = (it for it in listed("loadbalancers") if it["id"] != first)
    assert {id_: set(cidrs) for id_, cidrs in allowed().items()} == {
        first: set(),
        own["id"]: {"198.51.100.7/32", f"{own['vip_address']}/32"},
    }
    assert kuryrctl(f"explain ingress {shop.namespace}/admin")[0] == 0
    for balancer, address, answers in (
        (own["id"], shop.address("admin"), ["503", "service2"]),
        (first, shared, ["service1", "503"]),
    ):
        sh("node2", f"/lab/guest/amphora serve {sh('control', f'/lab/guest/render-balancer {balancer}')}")
        gateway.address = address
        until(lambda it=answers: gateway.ask("http://shop.test/", "http://shop.test/admin") == it, f"{answers}")

    shop.ingress("admin", admin)
    until(lambda: shop.addresses("admin") == [shared] and len(kuryr_ingresses()) == 1, "the shared address", 300)
    assert list(allowed()) == [first]


def test_an_internal_ingress_has_no_floating_ip_and_a_class_limits_all_of_its_own(shop):
    shop.ingress("web", rule(None, path("/", "service1")), metadata=annotated({"kuryr.openstack.org/internal": "true"}))
    assert ip_address(shop.address("web")) in ip_network("10.96.0.0/16")
    assert neutron("floatingips")["floatingips"] == []
    put_class(annotations={"kuryr.openstack.org/source-ranges": "10.244.0.0/16"})
    until(lambda: "10.244.0.0/16" in (listeners()[80]["allowed_cidrs"] or []), "the class's ranges")


def test_timeouts_reach_haproxy_and_are_reset(shop):
    def timeouts(annotations):
        shop.ingress("web", rule(None, path("/", "service1")), metadata=annotated(annotations))
        Gateway(shop.address("web")).expect({"http://shop.test/": "service1"})
        text = (SHARE / "amphora/haproxy.cfg").read_text()
        return [it in text for it in ("timeout client 3600000", "timeout server 3600000", "timeout connect 7000")]

    assert timeouts({f"{NGINX}proxy-read-timeout": "3600", f"{NGINX}proxy-connect-timeout": "7"}) == [True] * 3
    assert timeouts({f"{NGINX}proxy-read-timeout": "1h"}) == [False] * 3
    assert "proxy-read-timeout" in shop.warning("web", "FieldNotHonoured")
