"""Ingresses and Routes as the tests write them, their load balancer, and requests through real HAProxy."""

import contextlib
import json
import re
import shlex
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from support.lab import barbican, inventory, kubectl, octavia, pod_ports, sh, until
from support.pods import Host, Pods, template

Json = dict[str, Any]

CLASS = "kuryr"
# These tests compare all that Octavia and Neutron hold, so neither Services nor pools may add to it.
ONLY_INGRESSES = pytest.mark.without("pools", "services")
OUTSIDE = Host("node1", "ip netns exec public", ["203.0.113.1"])
UNSERVED = "503"

# Answers with its argument, and then with the headers that the load balancer has added.
REPLY = r"""#!/bin/sh
while read -r line && [ ${#line} -gt 1 ]; do case $line in [Xx]-[Ff]orwarded-*) added="$added $line";; esac; done
printf 'HTTP/1.0 200 OK\r\n\r\n%s%s' "$1" "$added" | tr -d '\r'
"""
# A Service's first port names its target, and the second leads to a port whose answer differs.
PORTS = [
    {"name": "http", "port": 80, "targetPort": "web"},
    {"name": "other", "port": 4200, "targetPort": 8081},
    {"name": "plain", "port": 8080},
]


@dataclass(frozen=True)
class Certificate:
    chain: str
    key: str


def issue(*hosts: str, key: str = "ec -pkeyopt ec_paramgen_curve:P-256", expired: bool = False) -> Certificate:
    """Returns a certificate with its issuer and no common name. The key is EC, which Octavia checks faster than RSA."""
    authority = "/lab/share/pki/front-proxy-ca"
    validity = "-not_before 20200101000000Z -not_after 20200202000000Z" if expired else ""
    made = sh(
        "control",
        f"""openssl req -x509 -newkey {key} -noenc -keyout - -CA {authority}.crt -CAkey {authority}.key -subj /O=lab \
            {validity} -addext basicConstraints=CA:FALSE \
            -addext 'subjectAltName={",".join(f"DNS:{it}" for it in hosts)}'
        cat {authority}.crt""",
    )
    return Certificate(chain_in(made), made.partition("-----BEGIN CERTIFICATE")[0])


def chain_in(text: str) -> str:
    return "".join(re.findall(r"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\n", text + "\n"))


def backend(service: str, port: int | str = 80) -> Json:
    return {"service": {"name": service, "port": {"number" if isinstance(port, int) else "name": port}}}


def path(text: str, service: str, port: int | str = 80, kind: str = "Prefix") -> Json:
    return {"path": text, "pathType": kind, "backend": backend(service, port)}


def rule(host: str | None, *paths: Json) -> Json:
    return {"host": host, "http": {"paths": paths}}


def tls(secret: str, *hosts: str) -> Json:
    return {"secretName": secret, "hosts": hosts}


def put(api_version: str, kind: str, metadata: Json, **fields: Any) -> None:
    """Creates or changes an object. A field that an earlier call set, and this one does not, is removed."""
    body = {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}
    kubectl("apply --validate=false -f -", json.dumps(body))


def put_class(name: str = CLASS, controller: str = "kuryr.openstack.org/ingress", **metadata: Any) -> None:
    put("networking.k8s.io/v1", "IngressClass", {"name": name, **metadata}, spec={"controller": controller})


class Tenant(Pods):
    """A namespace with web servers."""

    def __init__(self, prefix: str) -> None:
        super().__init__(f"{prefix}-{uuid.uuid4().hex[:8]}")
        kubectl(f"create namespace {self.namespace}")
        self.kubectl("wait --for create serviceaccount/default")

    def put(self, api_version: str, kind: str, name: str, metadata: Json | None = None, **fields: Any) -> None:
        put(api_version, kind, {"namespace": self.namespace, "name": name, **(metadata or {})}, **fields)

    def server(self, name: str, on: str = "node1") -> None:
        """Starts a pod that answers with its name, behind a Service of that name."""
        listen = "socat TCP-LISTEN:{},fork,reuseaddr EXEC:'sh /tmp/reply {}'".format
        spec = template(f'echo "$REPLY" >/tmp/reply; {listen(8080, name)} & {listen(8081, f"{name}-other")}', on)
        spec["containers"][0] |= {
            "env": [{"name": "REPLY", "value": REPLY}],
            "ports": [{"name": "web", "containerPort": 8080}],
        }
        self.apply("v1", "Pod", name, spec, labels={name: "yes"})
        self.apply("v1", "Service", name, {"selector": {name: "yes"}, "ports": PORTS})

    def let_secrets_be_read(self) -> None:
        """Creates the RoleBinding that docs/ingress.md asks for."""
        self.kubectl(
            "create rolebinding kuryr-ingress --clusterrole=kuryr:ingress-secrets"
            " --serviceaccount=kube-system:kuryr-controller --group=kuryr:controllers"
        )

    def secret(self, name: str, certificate: Certificate) -> Certificate:
        data = {"tls.crt": certificate.chain, "tls.key": certificate.key}
        self.put("v1", "Secret", name, type="kubernetes.io/tls", stringData=data)
        return certificate

    def ingress(self, name: str, *rules: Json, metadata: Json | None = None, **spec: Any) -> None:
        spec = {"ingressClassName": CLASS, "rules": rules, **spec}
        self.put("networking.k8s.io/v1", "Ingress", name, metadata, spec=spec)

    def route(self, name: str, host: str, service: str, port: int | str = "http", **spec: Any) -> None:
        spec = {"host": host, "to": {"kind": "Service", "name": service}, "port": {"targetPort": port}, **spec}
        self.put("route.openshift.io/v1", "Route", name, spec=spec)

    def addresses(self, name: str) -> list[str]:
        return [it["ip"] for it in self.get(name, "ingress")["status"]["loadBalancer"].get("ingress", [])]

    def address(self, name: str) -> str:
        (address,) = until(lambda: self.addresses(name), f"the address of {name}", 600, 1)
        return address

    def warnings(self, name: str) -> dict[str, str]:
        """Returns the messages of the Warning Events on one object, by reason."""
        found = json.loads(self.kubectl(f"get events --field-selector involvedObject.name={name} -o json"))["items"]
        return {it["reason"]: it["message"] for it in found if it["type"] == "Warning"}

    def warning(self, name: str, reason: str) -> str:
        return until(lambda: self.warnings(name).get(reason), f"an Event {reason} on {name}", pause=1)

    def close(self) -> None:
        self.kubectl("delete pods --all --force --grace-period 0")
        kubectl(f"delete namespace {self.namespace} --wait=false")


def listed(kind: str) -> list[Json]:
    """The tests have one load balancer at a time, so all that Octavia lists belongs to that one."""
    return octavia(kind)[kind]


def listeners() -> dict[int, Json]:
    return {it["protocol_port"]: it for it in listed("listeners")}


def members() -> set[tuple[str, int]]:
    each = (it for pool in listed("pools") for it in octavia(f"pools/{pool['id']}/members")["members"])
    return {(it["address"], it["protocol_port"]) for it in each}


def stored() -> set[str]:
    return {it["secret_ref"] for it in barbican("secrets?limit=100")["secrets"]}


def everything() -> set[str]:
    children = {f"{kind} {it['id']}" for kind in ("listeners", "pools", "l7policies") for it in listed(kind)}
    return inventory() | children | stored()


def kuryr_ingresses() -> list[Json]:
    return json.loads(kubectl("get kuryringresses -o json"))["items"]


def settle() -> None:
    """Waits until the KuryrIngress is settled and stays unchanged, since "settled" may date from before the change."""

    def is_settled() -> bool:
        before = kuryr_ingresses()
        time.sleep(2)
        return (
            bool(before) and all(it.get("status", {}).get("settled") for it in before) and kuryr_ingresses() == before
        )

    until(is_settled, "the class to settle", 1200, 0)


def await_only(expected: set[str]) -> None:
    """Waits until no IngressClass has a load balancer, and OpenStack holds exactly these resources."""
    with contextlib.suppress(AssertionError):
        until(lambda: not kuryr_ingresses() and everything() == expected, "the load balancer to go", pause=1)
    assert (kuryr_ingresses(), everything()) == ([], expected)


def await_no_load_balancer() -> None:
    """Waits until the IngressClass serves nothing, and has kept only its address."""
    until(
        lambda: [it["status"].get("settled") for it in kuryr_ingresses()] == ["no balancer"],
        "the load balancer to go",
        300,
        1,
    )
    assert (listed("loadbalancers"), stored()) == ([], set())


class Gateway:
    """HAProxy with the load balancer's current configuration, called from the public network."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.reload()

    def reload(self) -> None:
        settle()
        (load_balancer,) = listed("loadbalancers")
        vip = sh("control", f"/lab/guest/render-balancer {load_balancer['id']}")
        sh("node2", f"/lab/guest/amphora serve {vip}")
        # Neutron's agents take their time over a new floating IP and address pair.
        until(lambda: self.ask("http://any.test/") != ["000"], "HAProxy to be reached")

    def curl(self, url: str) -> str:
        """Returns a command that sends the path unchanged. It accepts any certificate; `certificate` checks those."""
        scheme, host, target = re.split("://|(?=/)", url, maxsplit=2)
        where = ["--connect-to", f"::{self.address}:{443 if scheme == 'https' else 80}", "--request-target", target]
        return shlex.join(["curl", "-sk", "-m", "3", *where, f"{scheme}://{host}/"])

    def ask(self, *urls: str) -> list[str]:
        """Returns for each URL the pod that answered, or else the HTTP status and location. "000" means no answer."""
        show = r"-w '\n%{http_code} %header{location}\t'"
        replies = OUTSIDE.run("\n".join(f"{self.curl(url)} {show} || true" for url in urls) + "\necho end")
        parts = (reply.rpartition("\n") for reply in replies.split("\t")[:-1])
        return [body.split()[0] if status.startswith("200") else status.strip() for body, _, status in parts]

    def answers(self, urls: Any) -> dict[str, str]:
        return dict(zip(urls, self.ask(*urls), strict=True))

    def expect(self, table: dict[str, str]) -> None:
        assert self.answers(table) == table

    def forwarded(self, url: str) -> dict[str, str]:
        """Returns the X-Forwarded-* headers that the pod received."""
        return dict(re.findall(r"x-forwarded-(\w+): (\S+)", OUTSIDE.run(self.curl(url)).lower()))

    def certificate(self, host: str | None) -> str:
        """Returns the certificate chain that is presented for this server name."""
        name = f"-servername {host}" if host else "-noservername"
        return chain_in(OUTSIDE.run(f"openssl s_client -showcerts -connect {self.address}:443 {name} </dev/null"))


def both(table: dict[str, str]) -> dict[str, str]:
    return {f"{scheme}://{url}": answer for url, answer in table.items() for scheme in ("http", "https")}


def redirected(table: dict[str, str]) -> dict[str, str]:
    """Returns the expected answers for hosts that have a certificate, whose port 80 redirects to HTTPS."""
    return both(table) | {f"http://{url}": f"302 https://{url}" for url in table}


@dataclass
class Tenants:
    shop: Tenant
    # Its name sorts first, so that only age can explain a claim that it loses.
    rival: Tenant


@contextlib.contextmanager
def tenants_with_servers() -> Iterator[Tenants]:
    tenants = Tenants(Tenant("test-shop"), Tenant("test-rival"))
    servers = {"service1": "node1", "service2": "node2", "service3": "node1", "fallback": "node2"}
    try:
        for name, node in servers.items():
            tenants.shop.server(name, node)
        tenants.rival.server("rival")
        for tenant, names in (tenants.shop, servers), (tenants.rival, ["rival"]):
            tenant.let_secrets_be_read()
            tenant.kubectl(f"wait --for condition=Ready --timeout 120s pod {' '.join(names)}")
        yield tenants
    finally:
        tenants.shop.close()
        tenants.rival.close()
    until(lambda: not pod_ports(), "the pods' ports to go")


@contextlib.contextmanager
def leaving_nothing() -> Iterator[None]:
    """Keeps the IngressClass for the block. It is deleted first, which removes the whole load balancer in one call."""
    before = everything()
    put_class()
    try:
        yield
    finally:
        routes = ",routes" if kubectl("get crd routes.route.openshift.io --ignore-not-found") else ""
        kubectl("delete ingressclasses --all")
        kubectl(f"delete ingresses{routes},events --all-namespaces --all")
        await_only(before)
