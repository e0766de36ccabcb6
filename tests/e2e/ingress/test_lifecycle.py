"""The lifecycle of Ingresses and of their load balancer, against real Octavia and Barbican."""

import pytest
from support.features import SHORT_GRACE_PERIOD
from support.ingress import (
    CLASS,
    ONLY_INGRESSES,
    UNSERVED,
    Gateway,
    await_no_load_balancer,
    await_only,
    backend,
    both,
    everything,
    issue,
    kuryr_ingresses,
    listed,
    listeners,
    members,
    path,
    put_class,
    redirected,
    rule,
    settle,
    stored,
    tls,
)
from support.lab import CONTROLLER, ids, kubectl, kuryrctl, neutron, octavia, sh, until
from support.services import floating_ips

pytestmark = [pytest.mark.ingress, ONLY_INGRESSES]


def member(tenant, pod, port=8080):
    return tenant.get(pod)["status"]["podIP"], port


def test_ingresses_are_created_changed_and_deleted(shop, rival, undo):
    before = everything()
    shop.secret("web", issue("shop.test"))
    shop.ingress("web", rule("shop.test", path("/", "service1")), tls=[tls("web", "shop.test")])
    rival.ingress("web", rule("rival.test", path("/", "rival")))
    gateway = Gateway(shop.address("web"))
    gateway.expect(redirected({"shop.test/": "service1"}) | both({"rival.test/": "rival"}))
    ((load_balancer,), (floating,)) = listed("loadbalancers"), floating_ips()
    assert rival.address("web") == floating["floating_ip_address"] == gateway.address
    assert floating["port_id"] == load_balancer["vip_port_id"]
    assert neutron(f"ports/{load_balancer['vip_port_id']}")["port"]["name"] == "kuryr-ingress"
    assert members() == {member(shop, "service1"), member(rival, "rival")}
    assert stored() == {listeners()[443]["default_tls_container_ref"]}

    shop.ingress("web", rule("shop.test", path("/new", "service2")))
    gateway.reload()
    gateway.expect({"http://shop.test/new": "service2", "http://shop.test/": UNSERVED, "http://rival.test/": "rival"})
    assert members() == {member(shop, "service2"), member(rival, "rival")}
    assert (list(listeners()), stored()) == ([80], set())

    undo.callback(shop.kubectl, "label pod service3 service2-")
    shop.kubectl("label pod service3 service2=yes")
    rival.kubectl("delete ingress web")
    gateway.reload()
    assert set(gateway.ask(*["http://shop.test/new"] * 4)) == {"service2", "service3"}
    gateway.expect({"http://rival.test/": UNSERVED})
    assert [len(listed(kind)) for kind in ("pools", "l7policies")] == [1, 1]
    assert [it["id"] for it in listed("loadbalancers")] == [load_balancer["id"]]
    assert (shop.warnings("web"), rival.warnings("web")) == ({}, {})

    shop.kubectl("delete ingress web")
    await_no_load_balancer()
    CONTROLLER.restart()
    settle()
    assert ([it["id"] for it in floating_ips()], listed("loadbalancers")) == ([floating["id"]], [])

    shop.ingress("web", rule("shop.test", path("/", "service1")))
    assert shop.address("web") == gateway.address
    gateway.reload()
    gateway.expect({"http://shop.test/": "service1"})

    shop.kubectl("delete ingress web")
    await_no_load_balancer()
    kubectl(f"delete ingressclass {CLASS}")
    await_only(before)


def test_a_host_belongs_to_the_first_namespace_until_it_is_shared_or_given_up(shop, rival, configure):
    anywhere = rule(None, path("/login", "rival"))
    rival.ingress("older", anywhere)
    rival.address("older")
    shop.ingress("web", rule("shop.test", path("/cart", "service1")))
    gateway = Gateway(shop.address("web"))
    free = rule("shop.test", path("/free", "rival"))
    rival.ingress("older", anywhere, rule("shop.test", path("/cart", "rival")), free)
    assert f"`{rival.namespace}:shop.test`" in rival.warning("older", "HostAndPathTaken")
    CONTROLLER.restart()
    gateway.reload()
    table = {"http://shop.test/cart": "service1", "http://other.test/login": "rival"}
    gateway.expect(table | {"http://shop.test/free": UNSERVED, "http://shop.test/login": UNSERVED})
    assert shop.warnings("web") == {}

    rival.ingress("older", anywhere, free)
    configure("control", f"[grants]\nshared_hosts = {rival.namespace}:shop.test")
    gateway.reload()
    gateway.expect(table | {"http://shop.test/free": "rival", "http://shop.test/login": "rival"})

    shop.kubectl("delete ingress web")
    configure("control", "")
    gateway.reload()
    gateway.expect({"http://shop.test/cart": UNSERVED, "http://shop.test/free": "rival"})


def test_port_80_redirects_but_for_acme_challenges_and_annotated_ingresses(shop):
    challenge = "/.well-known/acme-challenge/token"
    shop.secret("web", issue("shop.test"))
    web = {"tls": [tls("web", "shop.test")]}
    shop.ingress("web", rule("shop.test", path("/", "service1")), **web)
    shop.ingress("solver", rule("shop.test", path(challenge, "service2", kind="Exact")))
    gateway = Gateway(shop.address("web"))
    gateway.expect(redirected({"shop.test/a?b": "service1"}) | {f"http://shop.test{challenge}": "service2"})

    plain = {"annotations": {"nginx.ingress.kubernetes.io/ssl-redirect": "false"}}
    shop.ingress("web", rule("shop.test", path("/", "service1")), metadata=plain, **web)
    gateway.reload()
    gateway.expect(both({"shop.test/": "service1"}))


def explained(tenant, name):
    code, output = kuryrctl(f"explain ingress {tenant.namespace}/{name}")
    return code, [(link["subject"], link["verdict"], link["detail"]) for link in output["links"]]


def test_explain_follows_each_path_and_names_the_broken_ones(shop, rival):
    shop.secret("web", issue("shop.test"))
    shop.ingress("web", rule("shop.test", path("/cart", "service1")), tls=[tls("web", "shop.test")])
    shop.address("web")
    own = rule("rival.test", path("/free", "rival"), path("/no", "absent"))
    rival.ingress("grab", rule("shop.test", path("/cart", "rival")), own)
    rival.address("grab")
    settle()

    code, links = explained(shop, "web")
    subjects = [
        "Ingress",
        "KuryrIngress",
        "Address",
        "Certificate",
        "Load balancer",
        "Port 80",
        "Path",
        "Port 443",
        "Path",
    ]
    assert (code, [it[:2] for it in links]) == (0, [(subject, "ok") for subject in subjects])
    assert links[-3][2].endswith("is redirected to https://shop.test")
    assert links[-1][2].endswith("{}:{}".format(*member(shop, "service1")))

    code, links = explained(rival, "grab")
    backend_link, no, cart, _no_on_443 = (detail for _, verdict, detail in links if verdict == "failed")
    assert code == 3 and "absent does not exist" in backend_link and "no ready endpoint" in no
    assert f"/cart of shop.test leads to {shop.namespace}/service1" in cart


def test_special_characters_in_paths_are_matched_literally(shop):
    """Each path has characters that are special in a regular expression, in Octavia's templates or to HAProxy."""
    can_be_sent = ["/a.b/(c|d)*+[e]{2}^$", "/f&g'h\"<i>", "/j\\d/${HOME}/%41"]
    cannot = ["/k#l", "/m /n\t/o", "/p\n    http-request deny"]
    paths = [path(it, "service1") for it in can_be_sent + cannot] + [path("/.*&'", "service2", kind="Exact")]
    shop.ingress("odd", rule(None, *paths), defaultBackend=backend("fallback"))
    gateway = Gateway(shop.address("odd"))
    table = {it + rest: "service1" for it in can_be_sent for rest in ("", "/more")} | {"/.*&'": "service2"}
    near = ["/", "/aXb/cee", "/d", "/f", "/f&amp;g", "/j1", "/j\\d/${HOME}/A", "/k", "/m", "/n", "/o", "/p", "/x&'"]
    gateway.expect({f"http://any.test{it}": answer for it, answer in (table | dict.fromkeys(near, "fallback")).items()})
    assert shop.warnings("odd") == {}


def test_what_cannot_be_served_is_reported_and_the_rest_goes_on(shop):
    bucket = {"resource": {"apiGroup": "k8s.example.com", "kind": "StorageBucket", "name": "icon-assets"}}
    icons = {"path": "/icons", "pathType": "ImplementationSpecific", "backend": bucket}
    shop.ingress("resource", rule(None, icons), defaultBackend=bucket)
    shop.ingress("long", rule(None, path("/" + "a" * 300, "service1")))
    shop.ingress("web", rule(None, path("/", "service1"), path("/absent", "absent"), path("/port", "service1", 81)))
    assert "resource" in shop.warning("resource", "FieldNotHonoured")
    assert "too long" in shop.warning("long", "FieldNotHonoured")
    until(lambda: any("absent" in it for it in shop.events("BackendNotFound")), "an Event about the Service")
    gateway = Gateway(shop.address("web"))
    gateway.expect({"http://a.test/": "service1", "http://a.test/absent": UNSERVED, "http://a.test/port": UNSERVED})


@pytest.fixture
def theirs(tenants, create, undo):
    """Makes an operator's load balancer with a floating IP. Its listener on port 80 sends everything to `fallback`."""

    def make(collection, kind, **fields):
        made = octavia(collection, "POST", {kind: fields})[kind]
        until(lambda: listed("loadbalancers")[0]["provisioning_status"] == "ACTIVE", f"the {kind}")
        return made["id"]

    subnet = neutron(f"subnets/{ids()['SERVICE_SUBNET']}")["subnet"]
    port = create("port", network_id=subnet["network_id"], fixed_ips=[{"subnet_id": subnet["id"]}])
    floating = create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"], port_id=port["id"])
    vip = {"vip_port_id": port["id"], "vip_subnet_id": subnet["id"], "vip_address": port["fixed_ips"][0]["ip_address"]}
    load_balancer = make("loadbalancers", "loadbalancer", project_id=ids()["PROJECT"], **vip)
    undo.callback(until, lambda: not listed("loadbalancers"), "the operator's load balancer to go")
    undo.callback(octavia, f"loadbalancers/{load_balancer}?cascade=true", "DELETE")
    listener = make("listeners", "listener", loadbalancer_id=load_balancer, protocol="HTTP", protocol_port=80)
    pool = make("pools", "pool", listener_id=listener, protocol="HTTP", lb_algorithm="ROUND_ROBIN")
    make(f"pools/{pool}/members", "member", address=member(tenants.shop, "fallback")[0], protocol_port=8080)
    policy = make("l7policies", "l7policy", listener_id=listener, action="REDIRECT_TO_POOL", redirect_pool_id=pool)
    make(f"l7policies/{policy}/rules", "rule", type="PATH", compare_type="EQUAL_TO", value="/theirs")
    return load_balancer, floating["floating_ip_address"]


def test_an_existing_load_balancer_is_handed_back_as_it_was_found(theirs, shop):
    def state():
        found = [it for kind in ("loadbalancers", "listeners", "pools", "l7policies") for it in listed(kind)]
        return [{**it, "updated_at": None} for it in found], members(), [it["port_id"] for it in floating_ips()]

    (load_balancer, address), before, resources = theirs, state(), everything()
    put_class(annotations={"kuryr.openstack.org/load-balancer": load_balancer})
    shop.secret("web", issue("shop.test"))
    shop.ingress("web", rule("shop.test", path("/", "service1")), tls=[tls("web", "shop.test")])
    assert shop.address("web") == address
    ours = redirected({"shop.test/": "service1"})
    Gateway(address).expect(ours | {"http://a.test/theirs": "fallback", "http://a.test/": "fallback"})

    shop.kubectl("delete ingress web")
    await_only(resources)
    assert state() == before


def test_a_certificate_outlasts_its_class_only_while_a_listener_has_it(theirs, shop, configure):
    def is_idle():
        return listed("loadbalancers")[0]["provisioning_status"] == "ACTIVE"

    configure("control", SHORT_GRACE_PERIOD + "interval = 3")
    put_class(annotations={"kuryr.openstack.org/load-balancer": theirs[0]})
    shop.secret("web", issue("shop.test"))
    shop.ingress("web", defaultBackend=backend("service1"), tls=[tls("web", "shop.test")])
    shop.address("web")
    settle()
    listener, (certificate,) = listeners()[443]["id"], stored()
    octavia("l7policies", "POST", {"l7policy": {"listener_id": listener, "action": "REJECT"}})
    until(is_idle, "the operator's policy")
    kubectl(f"delete ingressclass {CLASS}")
    until(lambda: not kuryr_ingresses(), "the KuryrIngress to go", 300)
    assert "stays: a listener has it" in sh("control", "kuryrctl gc --delete") and stored() == {certificate}

    octavia(f"listeners/{listener}", "DELETE")
    until(lambda: not stored(), "the certificate to go")


def test_a_serving_class_moves_to_a_named_load_balancer_and_its_own_goes(theirs, shop):
    (load_balancer, address), resources = theirs, everything()
    shop.ingress("web", rule("shop.test", path("/", "service1")))
    assert shop.address("web") != address
    assert len(listed("loadbalancers")) == 2

    put_class(annotations={"kuryr.openstack.org/load-balancer": load_balancer})
    until(lambda: shop.addresses("web") == [address], "the Ingress to move")
    until(
        lambda: [it["id"] for it in listed("loadbalancers")] == [load_balancer], "the class's own load balancer to go"
    )
    Gateway(address).expect({"http://shop.test/": "service1", "http://a.test/": "fallback"})

    shop.kubectl("delete ingress web")
    await_only(resources)
