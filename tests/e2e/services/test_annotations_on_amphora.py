"""cloud-provider-openstack's annotations, in the configuration that Octavia writes for HAProxy and in its traffic.

The lab's Amphora makes no port for a floating IP, so the clients call the same listeners on the cluster IP.
"""

import re

import pytest
from support.ingress import chain_in, issue
from support.lab import CONTROL, SHARE, barbican, call, log_in, octavia, sh, until
from support.published import PREFIX, annotate, annotations, await_nodes

pytestmark = [pytest.mark.ingress, pytest.mark.usefixtures("layer7")]
NO_FLOATING_IPS = "[neutron_defaults]\nexternal_svc_net =\n"
# Answers an HTTP request with its lines, which include a PROXY header of version 1.
MIRROR = r"""cat >/tmp/reply <<'END'
printf 'HTTP/1.0 200 OK\r\n\r\n'
while read -r line && [ ${#line} -gt 1 ]; do echo "$line"; done
END
exec socat TCP-LISTEN:8080,fork,reuseaddr EXEC:'sh /tmp/reply'"""


def rendered(services):
    """Waits for Octavia, starts HAProxy with the load balancer's configuration, and returns that."""
    before = None
    while (status := services.settled(pause=1)) != before:
        before = status
        sh("control", "sleep 2")
    sh(
        "node2",
        f"/lab/guest/amphora serve {sh('control', '/lab/guest/render-balancer ' + status['loadbalancer']['id'])}",
    )
    return (SHARE / "amphora/haproxy.cfg").read_text()


def fetch(client, url):
    return until(lambda: client.attempt(f"curl -sk -m 3 {url}").stdout, f"an answer from {url}")


def stored_certificate(undo, certificate):
    bundle = sh(
        "control",
        "cat >/run/pem; openssl pkcs12 -export -in /run/pem -passout pass: | base64 -w0",
        certificate.key + certificate.chain,
    )
    body = {"payload": bundle, "payload_content_type": "application/octet-stream", "payload_content_encoding": "base64"}
    reference = call(f"http://{CONTROL}:9311/v1/secrets", "POST", body, log_in("kuryr"))["secret_ref"]
    undo.callback(barbican, f"secrets/{reference.rpartition('/')[2]}", "DELETE")
    return reference


def test_limits_timeouts_the_algorithm_and_health_monitors_come_and_go(pods, services, configure):
    configure("control", NO_FLOATING_IPS)
    settings = {
        "lb_method": ("LEAST_CONNECTIONS", "balance leastconn"),
        "connection_limit": ("77", "maxconn 77"),
        "timeout_client_data": ("71000", "timeout client 71000"),
        "timeout_member_data": ("72000", "timeout server 72000"),
        "timeout_member_connect": ("7300", "timeout connect 7300"),
        "timeout_tcp_inspect": ("74", "tcp-request inspect-delay 74"),
        "enable_health_monitor": ("true", " check "),
        "health_monitor_delay": ("7", "inter 7s"),
        "health_monitor_timeout": ("6", "timeout check 6s"),
        "health_monitor_max_retries": ("2", "rise 2"),
        "health_monitor_max_retries_down": ("4", "fall 4"),
    }
    services.backend("one")
    metadata = annotations(**{name: value for name, (value, _) in settings.items()})
    address = services.create(metadata=metadata, type="LoadBalancer")["clusterIP"]
    await_nodes(services)
    text = rendered(services)
    assert [line for _, line in settings.values() if line not in text] == []
    services.load_balancer_client().await_replies({"one"}, address)

    annotate(services, **dict.fromkeys(settings))
    text = rendered(services)
    assert [line for _, line in settings.values() if line in text] == []
    assert pods.events("FieldNotHonoured") == []


def test_the_backend_learns_the_client_from_a_header(pods, services, configure):
    configure("control", NO_FLOATING_IPS)
    services.backend("one", script=MIRROR)
    client = services.load_balancer_client()
    address = services.create(metadata=annotations(proxy_protocol="true"), type="LoadBalancer")["clusterIP"]
    rendered(services)
    assert fetch(client, f"http://{address}/").startswith(f"PROXY TCP4 {client.addresses[0]} {address} ")
    annotate(services, proxy_protocol="v2")
    assert "send-proxy-v2" in rendered(services)

    annotate(services, proxy_protocol=None, x_forwarded_for="true")
    rendered(services)
    assert re.findall(r"(?i)x-forwarded-for: (\S+)", fetch(client, f"http://{address}/")) == [client.addresses[0]]
    assert pods.events("FieldNotHonoured") == []


def test_tls_ends_at_the_load_balancer_with_a_granted_certificate(pods, services, configure, undo):
    certificate = issue("shop.test")
    reference = stored_certificate(undo, certificate)
    configure("control", NO_FLOATING_IPS)
    services.backend("one", script=MIRROR)
    client = services.load_balancer_client()
    metadata = annotations(default_tls_container_ref=reference, x_forwarded_for="true")
    address = services.create(metadata=metadata, type="LoadBalancer", ports=[{"port": 443, "targetPort": 8080}])[
        "clusterIP"
    ]
    services.await_event("NotGranted", f"{PREFIX}default-tls-container-ref")

    configure("control", f"{NO_FLOATING_IPS}[grants]\ncertificates = {pods.namespace}:{reference.rpartition('/')[2]}")
    until(lambda: [it["protocol"] for it in services.children("listeners")] == ["TERMINATED_HTTPS"], "the listener")
    rendered(services)
    assert client.addresses[0] in fetch(client, f"https://{address}/")
    assert chain_in(client.run(f"openssl s_client -showcerts -connect {address}:443 </dev/null")) == certificate.chain
    annotate(services, x_forwarded_for="false")
    assert "forwardfor" not in rendered(services)


def test_the_flavor_and_the_zone_are_set_at_creation(pods, services, configure, undo):
    def make(kind, path, key="id", **fields):
        made = octavia(path, "POST", {kind: {"name": "east", **fields}})[kind][key]
        undo.callback(octavia, f"{path}/{made}", "DELETE")
        return made

    data = '{"loadbalancer_topology": "SINGLE"}'
    profile = make("flavorprofile", "flavorprofiles", provider_name="amphora", flavor_data=data)
    flavor = make("flavor", "flavors", flavor_profile_id=profile)
    fields = {"provider_name": "amphora", "availability_zone_data": "{}"}
    profile = make("availability_zone_profile", "availabilityzoneprofiles", **fields)
    zone = make("availability_zone", "availabilityzones", "name", availability_zone_profile_id=profile)
    configure("control", NO_FLOATING_IPS)
    services.create(metadata=annotations(availability_zone="west"), type="LoadBalancer")
    services.await_event("KuryrEnsureLBError", f"{PREFIX}availability-zone")
    annotate(services, availability_zone=zone)
    services.settled()
    annotate(services, flavor_id=flavor)
    services.await_event("FieldNotHonoured", f"{PREFIX}flavor-id")

    pods.kubectl("delete kuryrloadbalancer web")
    services.settled()
    assert [(it["flavor_id"], it["availability_zone"]) for it in services.load_balancers()] == [(flavor, zone)]
