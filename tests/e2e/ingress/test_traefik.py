"""The commands of docs/traefik.md, taken from the page itself."""

import json
import re
from collections.abc import Iterator

import pytest
from support.installs import ROOT
from support.lab import NODES, kubectl, sh, until
from support.pods import Host, Pods
from support.services import Services, floating_ips

pytestmark = pytest.mark.traefik

MANIFEST = "/usr/share/kuryr/traefik/traefik.yaml"
HOME = "/root/traefik"
# socat would take the punctuation of an inline command for its own, so the command is a file.
TELL_THE_HEADERS = r"""cat >/tmp/reply <<'END'
headers=$(while read -r line && [ ${#line} -gt 1 ]; do echo "$line"; done)
printf 'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %s\r\n\r\n%s' ${#headers} "$headers"
END
exec socat TCP4-LISTEN:8080,fork,reuseaddr EXEC:'sh /tmp/reply'"""


def command_blocks() -> list[str]:
    page = (ROOT / "docs/traefik.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert page.count("```") == 2 * len(blocks), "the page has a block that this test would not run"
    return blocks


def as_reader(outside: Host, script: str) -> str:
    """A reader reaches both the API server and the public network. In the lab, only `curl` leaves the node."""
    return sh(outside.machine, f'cd {HOME}; curl() {{ {outside.prefix} curl "$@"; }}\n{script}')


def received(output: str) -> dict[str, str]:
    """The headers that the backend says it got."""
    return dict(re.findall(r"^([\w-]+): (.*)$", output, re.MULTILINE))


def replicas() -> list[dict]:
    found = json.loads(kubectl("-n traefik get pods -o json"))["items"]
    return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]


@pytest.fixture
def reader(services: Services, outside: Host) -> Iterator[Host]:
    """Provides what the page downloads or assumes: the image, the CRDs and the Service shop/web."""
    (version,) = re.findall(r"image: \S+:(\S+)", sh(outside.machine, f"cat {MANIFEST}"))
    archive = f"/opt/extra/traefik/traefik-{version}.tar"
    for node in NODES:
        sh(node, f"[ -e {archive} ] || {{ echo 'run tests/lab/fetch-traefik'; exit 1; }}")
        sh(node, f"ctr -n k8s.io images import {archive}")
    sh(outside.machine, f"mkdir -p {HOME}; /lab/guest/gateway-crds >{HOME}/standard-install.yaml")
    kubectl("create namespace shop")
    try:
        shop = Services(Pods("shop"))
        shop.pods.kubectl("wait --for create serviceaccount/default")
        shop.backend("web", "node2", TELL_THE_HEADERS)
        shop.create()
        shop.pods.running("web")
        yield outside
    finally:
        kubectl("delete namespace shop traefik --ignore-not-found")
        kubectl("delete clusterrole,clusterrolebinding,ingressclass traefik --ignore-not-found")
        as_reader(outside, f"kubectl delete --ignore-not-found -f standard-install.yaml; rm -r {HOME}")


def test_the_manual_publishes_an_ingress_and_an_httproute(reader, undo):
    download, install, make_ingress, call_ingress, make_route, call_route, remove = command_blocks()
    assert re.fullmatch(r"curl \S+ https://\S+/standard-install\.yaml\n", download)

    as_reader(reader, install)
    (address,) = Services(Pods("traefik")).ingress("traefik")
    assert address in [it["floating_ip_address"] for it in floating_ips()]
    assert sorted(pod["spec"]["nodeName"] for pod in replicas()) == list(NODES)

    for make, call, host, scheme in (
        (make_ingress, call_ingress, "shop.example.com", "https"),
        (make_route, call_route, "api.example.com", "http"),
    ):
        as_reader(reader, make)
        headers = received(as_reader(reader, call))
        assert (headers["Host"], headers["X-Forwarded-Proto"]) == (host, scheme)
        assert headers["X-Forwarded-For"] == reader.addresses[0]

    shop = Pods("shop")
    assert [it["ip"] for it in shop.get("shop", "ingress")["status"]["loadBalancer"]["ingress"]] == [address]
    gateway = shop.get("shop", "gateway")["status"]
    assert [it["value"] for it in gateway["addresses"]] == [address]
    assert {it["type"]: it["status"] for it in gateway["conditions"]} == {"Accepted": "True", "Programmed": "True"}
    (parent,) = shop.get("api", "httproute")["status"]["parents"]
    assert {it["type"]: it["status"] for it in parent["conditions"]} == {"Accepted": "True", "ResolvedRefs": "True"}

    served = reader.run(f"openssl s_client -connect {address}:443 -servername shop.example.com | openssl x509")
    assert served == as_reader(reader, "cat shop.crt")

    for host, path in ("shop.example.com", "/"), ("api.example.com", "/v2"), ("other.example.com", "/v1"):
        call = f"curl -sS -m 5 -o /dev/null -w '%{{http_code}}' -H 'Host: {host}' http://{address}{path}"
        assert reader.run(call) == "404", (host, path)

    def callers() -> set[tuple[str, str]]:
        call = f"curl -fsS -m 5 -H 'Host: api.example.com' http://{address}/v1"
        headers = [received(reader.run(call)) for _ in range(8)]
        return {(it["X-Forwarded-Server"], it["X-Forwarded-For"]) for it in headers}

    everyone = {(pod["metadata"]["name"], reader.addresses[0]) for pod in replicas()}
    until(lambda: callers() == everyone, "each replica to name the client")
    assert "forbidden" not in kubectl("-n traefik logs --tail -1 -l app.kubernetes.io/name=traefik")

    status = f"curl -s -m 10 -o /dev/null -w '%{{http_code}}\\n' -H 'Host: api.example.com' http://{address}/v1"
    old = " ".join(f"pod/{pod['metadata']['name']}" for pod in replicas())
    reader.spawn(undo, "traefik-calls", f"for n in $(seq 2000); do {status}; sleep 0.1; done")
    kubectl("-n traefik rollout restart deployment/traefik")
    kubectl("-n traefik rollout status deployment/traefik")
    kubectl(f"-n traefik wait --for delete {old} --timeout 90s")
    statuses = sh(reader.machine, "systemctl stop traefik-calls; cat /run/traefik-calls.log").split()
    assert set(statuses) == {"200"}, f"of {len(statuses)} calls, these failed: {[it for it in statuses if it != '200']}"
    assert sorted(pod["spec"]["nodeName"] for pod in replicas()) == list(NODES)

    as_reader(reader, remove)
    assert address not in [it["floating_ip_address"] for it in floating_ips()]
