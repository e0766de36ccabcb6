"""Certificates on their way from Secrets through Barbican and Octavia to HAProxy's handshake."""

import re

import pytest
from support.ingress import ONLY_INGRESSES, Certificate, Gateway, backend, issue, listeners, settle, stored, tls
from support.lab import attempt, until

pytestmark = [pytest.mark.ingress, ONLY_INGRESSES]


def secure(tenant, name, *hosts, **spec):
    """Creates an Ingress that uses the Secret of the same name. It has no rules, which saves Octavia time."""
    tenant.ingress(name, defaultBackend=backend("service1"), tls=[tls(name, *hosts)], **spec)


def in_use():
    listener = listeners()[443]
    return {listener["default_tls_container_ref"], *listener["sni_container_refs"]}


def test_sni_picks_the_certificate_and_no_namespace_takes_anothers_host(shop, rival):
    oldest = shop.secret("oldest", issue("shop.test", "www.shop.test"))
    secure(shop, "oldest", "shop.test", "www.shop.test")
    gateway = Gateway(shop.address("oldest"))
    wildcard = shop.secret("any", issue("*.any.test", key="rsa:2048"))
    secure(shop, "any", "*.any.test")
    own = rival.secret("own", issue("rival.test"))
    secure(rival, "own", "rival.test")
    # It is the certificate's names that HAProxy goes by, whatever the Ingress says.
    rival.secret("greedy", issue("greedy.test", "www.shop.test"))
    secure(rival, "greedy", "greedy.test")
    assert "www.shop.test" in rival.warning("greedy", "CertificateNotUsed")
    gateway.reload()
    shown = {"shop.test": oldest, "www.shop.test": oldest, "a.any.test": wildcard, "rival.test": own}
    shown |= dict.fromkeys(["greedy.test", "unknown.test", None], oldest)
    assert {host: gateway.certificate(host) for host in shown} == {host: it.chain for host, it in shown.items()}
    assert stored() == in_use() and len(stored()) == 3


def test_a_changed_secret_is_renewed_and_an_invalid_one_is_not(shop):
    hosts = {"default": "shop.test", "second": "second.test"}
    for name, host in hosts.items():
        shop.secret(name, issue(host))
        secure(shop, name, host)
        shop.address(name)
    settle()
    old, listener = stored(), listeners()[443]["id"]
    assert len(old) == 2

    renewed = {host: shop.secret(name, issue(host)) for name, host in hosts.items()}
    until(lambda: not stored() & old, "the old certificates to be deleted", pause=1)
    gateway = Gateway(shop.address("default"))
    assert {host: gateway.certificate(host) for host in renewed} == {host: it.chain for host, it in renewed.items()}
    new = stored()
    assert (len(new), in_use(), listeners()[443]["id"]) == (2, new, listener)

    shop.secret("default", Certificate(issue("shop.test").chain, renewed["shop.test"].key))
    assert "default" in shop.warning("default", "CertificateNotUsed")
    settle()
    assert stored() == in_use() == new


def test_keys_that_octavia_or_haproxy_would_refuse_cost_only_their_own_host(shop):
    keys = {"weak": "rsa:1024", "edwards": "ed25519", "good": "ec -pkeyopt ec_paramgen_curve:P-384"}
    made = {name: shop.secret(name, issue(f"{name}.test", key=key)) for name, key in keys.items()}
    for name in ["missing", *keys]:
        secure(shop, name, f"{name}.test")
    for name in "missing", "weak", "edwards":
        assert name in shop.warning(name, "CertificateNotUsed")
    gateway = Gateway(shop.address("good"))
    assert gateway.certificate("good.test") == made["good"].chain
    gateway.expect({"https://good.test/": "service1"})
    assert len(stored()) == 1


def test_a_certificate_that_has_expired_or_is_for_another_host_is_reported(shop):
    old = shop.secret("old", issue("old.test", expired=True))
    shop.secret("astray", issue("elsewhere.test"))
    for name in "old", "astray":
        secure(shop, name, f"{name}.test")
    assert "expired on 2020-02-02" in shop.warning("old", "CertificateNotUsed")
    assert "is not for astray.test" in shop.warning("astray", "CertificateNotUsed")
    assert Gateway(shop.address("old")).certificate("old.test") == old.chain


def test_only_named_secrets_are_read_and_only_where_that_is_allowed(shop, proxy, configure):
    def may(verb):
        account = "system:serviceaccount:kube-system:kuryr-controller"
        return attempt(
            "control", f"kubectl -n {shop.namespace} auth can-i {verb} secrets --as {account}"
        ).stdout.strip()

    assert [may(verb) for verb in ("get", "list", "watch")] == ["yes", "no", "no"]
    shop.kubectl("delete rolebinding kuryr-ingress")
    try:
        assert may("get") == "no"
        proxy.forget_requests()
        configure("control", proxy.CONTROLLER_API_CONF)
        for name in "named", "foreign", "unnamed":
            shop.secret(name, issue(f"{name}.test"))
        secure(shop, "foreign", "foreign.test", ingressClassName="other")
        secure(shop, "named", "named.test")
        assert "kuryr:ingress-secrets" in shop.warning("named", "CertificateNotUsed")
        assert stored() == set()
    finally:
        shop.let_secrets_be_read()
    until(lambda: 443 in listeners(), "the certificate to be used", pause=1)
    settle()
    asked = {re.sub(r"\?$", "", it) for it in proxy.requests("api ") if "/secrets" in it}
    assert asked == {f"api GET /api/v1/namespaces/{shop.namespace}/secrets/named"}
