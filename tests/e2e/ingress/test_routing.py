"""Requests from outside, through HAProxy as Octavia configures it, to pods. Each is made by HTTP and by HTTPS.

The examples are those of https://kubernetes.io/docs/concepts/services-networking/ingress/. Several of them claim the
same host, so they take turns on one load balancer.
"""

import pytest
from support.ingress import (
    ONLY_INGRESSES,
    UNSERVED,
    Gateway,
    backend,
    both,
    issue,
    leaving_nothing,
    path,
    redirected,
    rule,
    tls,
)

pytestmark = [pytest.mark.ingress, ONLY_INGRESSES]
EXAMPLE_OF_TLS = redirected({"https-example.foo.com/": "service1"})


@pytest.fixture(scope="module")
def gateway(tenants):
    """The documentation's TLS example stays for the whole module, so that the load balancer and port 443 stay too."""
    with leaving_nothing():
        host = "https-example.foo.com"
        tenants.shop.secret("testsecret-tls", issue(host))
        tenants.shop.ingress("tls-example", rule(host, path("/", "service1")), tls=[tls("testsecret-tls", host)])
        yield Gateway(tenants.shop.address("tls-example"))


@pytest.fixture
def serve(tenants, gateway):
    def serve(*rules, **spec):
        tenants.shop.ingress("example", *rules, **spec)
        gateway.reload()
        assert tenants.shop.warnings("example") == {}

    return serve


def test_tls(gateway):
    gateway.expect(EXAMPLE_OF_TLS | both({"foo.com/": UNSERVED}))


def test_a_single_service_takes_everything(serve, gateway):
    serve(defaultBackend=backend("fallback"))
    gateway.expect(both({"any.test/": "fallback", "any.test/a/b": "fallback"}) | EXAMPLE_OF_TLS)
    for scheme, port in ("http", "80"), ("https", "443"):
        assert gateway.forwarded(f"{scheme}://any.test/") == {"for": "203.0.113.1", "proto": scheme, "port": port}


def test_the_minimal_ingress_has_no_host(serve, gateway):
    serve(rule(None, path("/testpath", "service3")))
    gateway.expect(both({"any.test/testpath": "service3", "other.test/testpath/a": "service3", "any.test/": UNSERVED}))


def test_simple_fanout_with_ports_by_number_and_by_name(serve, gateway):
    by_number = path("/foo", "service1", 4200), path("/bar", "service2", 8080)
    serve(rule("foo.bar.com", *by_number, path("/named", "service2", "other")))
    table = {
        "foo.bar.com/foo": "service1-other",
        "foo.bar.com/foo/": "service1-other",
        "foo.bar.com/bar": "service2",
        "foo.bar.com/named": "service2-other",
        "foo.bar.com/": UNSERVED,
        "bar.foo.com/foo": UNSERVED,
    }
    gateway.expect(both(table))


def test_wildcard_hosts(serve, gateway):
    serve(rule("foo.bar.com", path("/bar", "service1")), rule("*.foo.com", path("/foo", "service2")))
    table = {
        "foo.bar.com/bar": "service1",
        "foo.bar.com/foo": UNSERVED,
        "bar.foo.com/foo": "service2",
        "baz.bar.foo.com/foo": UNSERVED,
        "foo.com/foo": UNSERVED,
        "barfoo.com/foo": UNSERVED,
        "BAR.Foo.com:8443/foo": "service2",
    }
    # A precise host comes first, though its path is shorter.
    gateway.expect(both(table) | redirected({"https-example.foo.com/foo": "service1"}))


def test_name_based_virtual_hosts(serve, gateway):
    serve(rule("foo.bar.com", path("/", "service1")), rule("bar.foo.com", path("/", "service2")))
    table = {
        "foo.bar.com/": "service1",
        "bar.foo.com/": "service2",
        "FOO.Bar.com/": "service1",
        "foo.bar.com:8080/": "service1",
        "fooxbar.com/": UNSERVED,
        "xfoo.bar.com/": UNSERVED,
        "foo.bar.com.test/": UNSERVED,
    }
    gateway.expect(both(table))


def test_a_rule_without_a_host_takes_what_the_others_leave(serve, gateway):
    first, second = rule("first.bar.com", path("/", "service1")), rule("second.bar.com", path("/", "service2"))
    serve(rule(None, path("/", "service3")), first, second)
    table = {
        "first.bar.com/": "service1",
        "second.bar.com/": "service2",
        "third.bar.com/": "service3",
        f"{gateway.address}/": "service3",
    }
    gateway.expect(both(table))


def test_path_types(tenants, serve, gateway):
    """Each set of paths in the documentation's table has a host to itself."""
    # Beside the rules, the default backend would cost a further policy for each host.
    tenants.shop.ingress("default", defaultBackend=backend("fallback"))
    serve(
        rule("root.test", path("/", "service1")),
        rule("exact.test", path("/foo", "service1", kind="Exact")),
        rule("exact-slash.test", path("/foo/", "service1", kind="Exact")),
        rule("foo.test", path("/foo", "service1")),
        rule("foo-slash.test", path("/foo/", "service1")),
        rule("bb.test", path("/aaa/bb", "service1")),
        rule("bbb.test", path("/aaa/bbb", "service1")),
        rule("bbb-slash.test", path("/aaa/bbb/", "service1")),
        rule("three.test", path("/", "service1"), path("/aaa", "service2"), path("/aaa/bbb", "service3")),
        rule("aaa.test", path("/aaa", "service1", kind="ImplementationSpecific")),
        rule("mixed.test", path("/foo", "service1"), path("/foo", "service2", kind="Exact")),
    )
    table = {
        "root.test/": "service1",
        "root.test/any/thing": "service1",
        "exact.test/foo": "service1",
        "exact.test/bar": "fallback",
        "exact.test/foo/": "fallback",
        "exact-slash.test/foo": "fallback",
        "exact-slash.test/foo/": "service1",
        "foo.test/foo": "service1",
        "foo.test/foo/": "service1",
        "foo-slash.test/foo": "service1",
        "foo-slash.test/foo/": "service1",
        "bb.test/aaa/bbb": "fallback",
        "bbb.test/aaa/bbb": "service1",
        "bbb-slash.test/aaa/bbb": "service1",
        "bbb.test/aaa/bbb/": "service1",
        "bbb.test/aaa/bbb/ccc": "service1",
        "bbb.test/aaa/bbbxyz": "fallback",
        "three.test/aaa/ccc": "service2",
        "three.test/aaa/bbb": "service3",
        "three.test/ccc": "service1",
        "aaa.test/ccc": "fallback",
        "mixed.test/foo": "service2",
        # What the documentation says in words, or leaves to us.
        "mixed.test/foo/": "service1",
        "aaa.test/aaa/b": "service1",
        "exact.test/FOO": "fallback",
        "foo.test/FOO": "fallback",
        "exact.test/foo?a=/b": "service1",
        "foo.test/bar/foo": "fallback",
        "unknown.test/foo": "fallback",
    }
    gateway.expect(both(table))
