"""The lab's API server is on no node. kuryr-daemon on its machine connects it to pods and cluster IPs."""

import pytest
from support.lab import NODES, Service, attempt, kuryrctl, sh, until
from support.services import NEIGHBOUR, NO_LOAD_BALANCER

pytestmark = pytest.mark.services
DAEMON = Service("control", "kuryr-daemon", 8090)
HTTP = "mkdir /tmp/www; echo hello >/tmp/www/index.html; exec httpd -f -p 8080 -h /tmp/www"


def verdict():
    (found,) = (it for it in kuryrctl("doctor")[1]["controller"] if it["subject"].startswith("API server"))
    return found["verdict"]


def test_the_api_server_reaches_pods_and_cluster_ips_also_when_a_node_fails(pods, services, undo):
    assert verdict() == "warning"
    undo.callback(sh, "control", "dpkg --purge kuryr-daemon; ip route flush proto 107; rm -rf /run/kuryr")
    sh("control", "dpkg --install /lab/share/packages/kuryr-daemon.deb; systemctl enable --now kuryr-daemon")
    DAEMON.await_ready()
    assert (verdict(), kuryrctl("doctor")[0]) == ("ok", 0)
    services.backend("one", "node2", HTTP)
    address = services.create(metadata=NO_LOAD_BALANCER)["clusterIP"]
    proxied = f"kubectl get --request-timeout 3s --raw /api/v1/namespaces/{pods.namespace}/pods/one:8080/proxy/"

    def is_reached():
        return attempt("control", f"{proxied}; curl -sm 3 http://{address}/").stdout.split() == ["hello"] * 2

    until(is_reached, "the API server to reach the pod")
    assert f"through node {NODES[0]}" in DAEMON.show("StatusText")
    undo.callback(sh, NODES[0], "nft delete table inet cut")
    drop = "type filter hook prerouting priority -300; tcp dport { 8080, 8090 } drop"
    sh(NODES[0], f"nft 'table inet cut {{ chain arriving {{ {drop}; }}; }}'")
    until(is_reached, "the other node to take over")

    # Any other machine on the nodes' network gets no way to pods.
    other = "192.0.2.114"
    undo.callback(sh, "control", f"ip address del {other}/24 dev mgmt")
    sh("control", f"ip address add {other}/24 dev mgmt")
    assert NEIGHBOUR.attempt(f"curl -sm 2 --interface {other} http://{address}/").returncode != 0
