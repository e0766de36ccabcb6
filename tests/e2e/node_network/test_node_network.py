"""The node on the pod network, and kube-proxy through it."""

import json
import re

import pytest
from support import pools
from support.lab import CONTROLLER, NODES, SERVICES, attempt, kubectl, neutron, sh, until, write
from support.pods import SERVE, RunningPing
from support.services import (
    NEIGHBOUR,
    NODE_ADDRESSES,
    TELL_THE_CLIENT,
    answer,
    api_service_withheld,
    node,
    node_interface,
)

pytestmark = pytest.mark.services
USE_KUBE_PROXY = "[kubernetes]\nuse_kube_proxy = true"


def start_kube_proxy(undo, name, mode="nftables"):
    undo.callback(until, lambda: not node_interface(name)["kubeProxy"], "kube-proxy to be missed")
    undo.callback(sh, name, "/lab/guest/kube-proxy stop")
    sh(name, f"/lab/guest/kube-proxy start {mode}")
    until(lambda: node_interface(name)["kubeProxy"], "kube-proxy to be noticed")


def table():
    # By its path, since one test puts another nft before it.
    return attempt("node1", "for it in kuryr kuryr-services; do /usr/sbin/nft list table inet $it; done").stdout


def node_events():
    return kubectl("get events -A --field-selector reason=NodeNotConnected")


def reaches_the_api(pod):
    return pod.attempt("curl -fs -m 2 --cacert /lab/share/pki/ca.crt https://10.96.0.1/livez").stdout == "ok"


def test_nodes_reach_pods_and_pods_reach_only_what_is_published(pods, services):
    services.backend("probed", container={"readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}})
    pods.kubectl("wait --for condition=Ready pod/probed --timeout 90s")
    pod = pods.start("web")
    for name in NODES:
        assert all(node(name).echoes(address) for address in pod.addresses)
    own = sh("node1", "ip -j -4 address show kuryr0 | jq -r '.[0].addr_info[0].local'")
    assert pod.pings(own)
    assert pod.attempt(f"socat -u /dev/null TCP:{own}:8090,connect-timeout=2").returncode != 0
    until(lambda: reaches_the_api(pod), "default/kubernetes")
    pools.await_rest()
    with RunningPing(node("node2"), pod.addresses[0]):
        for service in SERVICES.values():
            service.restart()


def test_the_nodes_table_link_and_bridge_port_are_repaired(pods, services):
    pod = pods.start("web", "node2")
    for damage in "nft delete table inet kuryr", "ip link delete kuryr0", "ovs-vsctl del-port kuryr0-br":
        sh("node1", damage)
        until(lambda: "inet kuryr" in sh("node1", "nft list tables"), "the table")
        until(lambda: node("node1").pings(pod.addresses[0]), f"the node to recover from {damage}")


def test_a_table_that_is_emptied_or_edited_is_restored(services):
    services.backend("one")
    port = services.create(type="NodePort")["ports"][0]["nodePort"]
    NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES["node1"][0], port)

    def content():
        # nft lists chains in the order of their creation, which a table that is written anew does not keep.
        return [sorted(re.split(r"(?<=\n\t})\s+|\n(?=\t\w)", it)) for it in table().split("table inet ")[1:]]

    whole = content()
    assert len(whole) == 2
    for damage in (
        "flush table inet kuryr",
        "delete table inet kuryr-services",
        "insert rule inet kuryr guard_node accept",
    ):
        sh("node1", f"nft {damage}")
        until(lambda: content() == whole, f"the table to recover from {damage}")
    NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES["node1"][0], port)


def test_an_nft_that_hangs_is_killed_and_run_again(services, undo):
    hanging = "/usr/local/sbin/nft"
    undo.callback(sh, "node1", f"rm -f {hanging}")
    write("node1", hanging, "#!/bin/sh\nexec sleep 1000\n")
    sh("node1", f"chmod +x {hanging}; /usr/sbin/nft delete table inet kuryr")
    until(lambda: "nft hung" in node_events(), "the Event")
    sh("node1", f"rm {hanging}")
    until(lambda: "guard_node" in table() and not node_interface("node1").get("trouble"), "the table")
    daemons_processes = "/sys/fs/cgroup/system.slice/kuryr-daemon.service/cgroup.procs"
    until(lambda: len(sh("node1", f"cat {daemons_processes}").split()) == 1, "no nft to be left")


def test_a_udp_client_that_called_before_the_service_existed_is_answered(services, undo):
    services.backend("one")
    clients = {"early-v4": f"UDP4-DATAGRAM:{NODE_ADDRESSES['node1'][0]}"}
    clients["early-v6"] = f"UDP6-DATAGRAM:[{NODE_ADDRESSES['node1'][1]}]"
    for unit, target in clients.items():
        NEIGHBOUR.spawn(undo, unit, f"while sleep 0.5; do echo; done | socat - {target}:30053")
    services.pods.running("one")
    ports = [{"port": 53, "targetPort": 8080, "nodePort": 30053, "protocol": "UDP"}]
    services.create(type="NodePort", ipFamilyPolicy="RequireDualStack", ports=ports)
    for unit in clients:
        until(lambda unit=unit: "one" in sh("control", f"cat /run/{unit}.log"), f"a reply to {unit}")


def test_a_nodes_port_that_is_deleted_or_disabled_is_repaired(pods, services, configure):
    configure("control", "[octavia_defaults]\ndrift_check_interval = 3600")
    pod, old = pods.start("web", "node2"), node_interface("node1")["port"]
    neutron(f"ports/{old}", "DELETE")
    until(lambda: node_interface("node1").get("port") not in (None, old), "a new port")
    until(lambda: node("node1").pings(pod.addresses[0]), "the new port to work")
    assert old in node_events()
    configure("control", "[octavia_defaults]\ndrift_check_interval = 3")
    path = f"ports/{node_interface('node1')['port']}"
    neutron(path, "PUT", {"port": {"admin_state_up": False}})
    until(lambda: neutron(path)["port"]["admin_state_up"], "the port to be enabled")
    until(lambda: node("node1").pings(pod.addresses[0]), "it to work again")


def test_a_host_network_process_is_a_backend(pods, services):
    services.backend("on-host", script=answer("on-host", 18080), hostNetwork=True)
    spec = services.create(
        type="NodePort", ipFamilyPolicy="RequireDualStack", ports=[{"port": 80, "targetPort": 18080}]
    )
    for caller in pods.start("near"), pods.start("far", "node2"), *map(node, NODES):
        for address in spec["clusterIPs"]:
            caller.await_replies({"on-host"}, address)
    for name in NODES:
        NEIGHBOUR.await_replies({"on-host"}, NODE_ADDRESSES[name][0], spec["ports"][0]["nodePort"])


def test_a_host_port_leads_to_its_pod(pods, services):
    services.backend("one", container={"ports": [{"containerPort": 8080, "hostPort": 18081}]})
    for caller in NEIGHBOUR, node("node1"), pods.running("one"), pods.start("far", "node2"):
        for address in NODE_ADDRESSES["node1"]:
            caller.await_replies({"one"}, address, 18081)
    node("node1").await_replies({"one"}, "127.0.0.1", 18081)
    assert node("node2").replies("127.0.0.1", 18081) == {"none"}


def test_a_host_port_shows_the_client_also_in_a_new_sandbox(pods, services):
    services.backend("one", script=TELL_THE_CLIENT, container={"ports": [{"containerPort": 8080, "hostPort": 18081}]})
    address, far = NODE_ADDRESSES["node1"][0], pods.start("far", "node2")
    for caller in NEIGHBOUR, far:
        caller.await_replies({caller.addresses[0]}, address, 18081)
    sandbox = sh("node1", "cat /run/kuryr/attachments/*.json | jq -r 'select(.pod.name == \"one\").container_id'")
    sh("node1", f"ctr -n k8s.io tasks kill -s KILL {sandbox}")
    until(lambda: pods.get("one")["status"]["containerStatuses"][0]["restartCount"], "a new sandbox")
    NEIGHBOUR.await_replies({NEIGHBOUR.addresses[0]}, address, 18081)


def test_pods_reach_what_kubernetes_knows_of_on_a_node_and_nothing_else(pods, services, configure, undo):
    """A VM on the pods' network is no pod, and has no way to the nodes' own addresses."""
    for port in 2222, 2223:
        node("node1").spawn(undo, f"own-{port}", answer("node", port))
    declared = [{"containerPort": 9100, "protocol": it} for it in ("TCP", "UDP")]
    services.backend("exporter", script=answer("exporter", 9100), hostNetwork=True, container={"ports": declared})
    callers = pods.start("near"), pods.start("far", "node2")
    for caller in callers:
        for address in NODE_ADDRESSES["node1"]:
            for protocol in "TCP", "UDP":
                caller.await_replies({"exporter"}, address, 9100, protocol)
        for address, _ in NODE_ADDRESSES.values():
            call = f"curl -ksm 2 -o /dev/null https://{address}:10250/healthz"
            until(lambda caller=caller, call=call: caller.attempt(call).returncode == 0, "kubelet")
    address, far = NODE_ADDRESSES["node1"][0], callers[1]
    own = kubectl("get kuryrnode node1 -o jsonpath={.spec.uplink.subnets[0].address}")
    assert far.replies(address, 2222) == far.replies(own, 2222) == {"none"}

    configure("control", "[kubernetes]\nextra_host_ports = 2222")
    far.await_replies({"node"}, address, 2222)
    assert far.replies(address, 2223) == {"none"}
    pods.delete("exporter")
    until(lambda: not neutron("security-group-rules?port_range_min=9100")["security_group_rules"], "the port to close")


def test_a_pod_reaches_the_public_network_through_the_router(pods, services, outside, undo):
    outside.spawn(undo, "outside", SERVE)
    for name in NODES:
        pod = pods.start(name, name)
        until(lambda pod=pod: pod.echoes(outside.addresses[0]), f"a pod on {name} to get out")


def test_a_listener_on_kube_proxys_ports_is_no_kube_proxy(services, undo):
    for port in 10249, 10256:
        listen = f"socat TCP4-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr EXEC:true"
        node("node1").spawn(undo, f"listener-{port}", listen)
    services.backend("one")
    port = services.create(type="NodePort")["ports"][0]["nodePort"]
    NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES["node1"][0], port)
    assert not node_interface("node1")["kubeProxy"]


def test_kube_proxy_is_noticed_in_legacy_iptables(services, undo):
    for program in "iptables", "ip6tables":
        undo.callback(sh, "node1", f"update-alternatives --auto {program}")
        sh("node1", f"update-alternatives --set {program} /usr/sbin/{program}-legacy")
    start_kube_proxy(undo, "node1", "iptables")
    assert "KUBE-SERVICES" not in sh("node1", "nft list ruleset")


def test_the_rules_of_a_stopped_kube_proxy_keep_no_node_port_shut(services, undo):
    start_kube_proxy(undo, "node1", "iptables")
    sh("node1", "systemctl stop kube-proxy")
    # A daemon that has heard from it waits a minute for it to come back.
    SERVICES["node1"].restart()
    services.backend("one")
    port = services.create(type="NodePort")["ports"][0]["nodePort"]
    NEIGHBOUR.await_replies({"one"}, NODE_ADDRESSES["node1"][0], port)


def test_beside_kube_proxy_a_tenant_takes_no_address_without_a_grant(pods, services, configure, undo):
    """The tenant wants an address that node1 calls and that no Node lists, such as Keystone's."""
    elsewhere, tenant = "192.0.2.113", pods.tenant()
    undo.callback(sh, "control", f"ip address del {elsewhere}/32 dev lo")
    sh("control", f"ip address add {elsewhere}/32 dev lo")
    NEIGHBOUR.spawn(undo, "own", answer("owner", 80))
    services.backend("one")
    services.create(type="LoadBalancer")
    services.settled()

    def patch(fields, options=""):
        return attempt("control", f"{tenant} patch service web {options} --type merge -p '{json.dumps(fields)}'")

    naming = {"spec": {"externalIPs": [elsewhere]}}
    until(lambda: patch(naming, "--dry-run=server").returncode == 0, "it to be admitted without kube-proxy")
    start_kube_proxy(undo, "node1")
    until(lambda: patch(naming, "--dry-run=server").returncode != 0, "a refusal")
    assert f"`{pods.namespace}:{elsewhere}` to [grants] node_addresses" in patch(naming).stderr
    status = {"status": {"loadBalancer": {"ingress": [{"ip": elsewhere}]}}}
    assert "kube-proxy would give" in patch(status, "--subresource status").stderr
    node("node1").await_replies({"owner"}, elsewhere)

    until(lambda: pods.get("web", "service")["status"]["loadBalancer"].get("ingress"), "the floating IP")
    ports = [{"name": f"p{port}", "port": port, "targetPort": 8080} for port in (80, 81)]
    assert patch({"spec": {"ports": ports}}).returncode == 0

    configure("control", f"[grants]\nnode_addresses = {pods.namespace}:{elsewhere}")
    until(lambda: patch(naming).returncode == 0, "the grant to count")
    node("node1").await_replies({"one"}, elsewhere)


def test_beside_octavia_pods_use_kube_proxy_only_if_the_option_says_so(pods, services, configure, undo):
    start_kube_proxy(undo, "node1")
    services.backend("one", "node2", TELL_THE_CLIENT)
    frontend, client, stuck = services.create()["clusterIP"], pods.start("client"), pods.start("stuck")
    services.settled()
    client.await_replies({client.addresses[0]}, frontend)
    assert "10.96." not in client.run("ip route")

    # A link that is down takes no route.
    stuck.run("ip link set eth0 down")
    configure("control", USE_KUBE_PROXY)
    forwarding = kubectl("get kuryrnode node1 -o jsonpath={.spec.uplink.subnets[0].forwardingAddress}")
    client.await_replies({forwarding}, frontend)
    until(lambda: "stuck has outdated routes" in SERVICES["node1"].log(), "the warning")
    stuck.run("ip link set eth0 up")
    until(lambda: "10.96." in stuck.run("ip route"), "the second attempt")

    configure("control", "")
    client.await_replies({client.addresses[0]}, frontend)


@pytest.mark.parametrize("mode", ["nftables", "iptables"])
def test_with_octavia_stopped_kube_proxy_serves(pods, services, configure, undo, mode):
    early = pods.start("early", "node2")
    for name in NODES:
        start_kube_proxy(undo, name, mode)
    undo.callback(CONTROLLER.restart)
    undo.callback(sh, "control", "/lab/guest/octavia start")
    if mode == "nftables":
        # As on a cloud that never had Octavia, whose kernel has no socket hooks.
        configure("control", "[kubernetes]\nsocket_hooks = false", restart=False)
        with api_service_withheld():
            sh("control", "systemctl stop octavia")
    else:
        # The API's load balancer outlives Octavia, and would keep the pods on balancers.
        configure("control", USE_KUBE_PROXY, restart=False)
    sh("control", "systemctl stop octavia")
    CONTROLLER.restart()
    services.backend("one")
    services.backend("two", "node2")
    spec = services.create(type="NodePort", ipFamilyPolicy="RequireDualStack")
    services.start_dns()
    for caller in early, pods.start("client"), pods.running("one"), node("node1"):
        for address in spec["clusterIPs"]:
            caller.await_replies({"one", "two"}, address)
        assert reaches_the_api(caller)
    assert pods.kubectl("exec client -- socat -u TCP:web:80 -") in ("one", "two")
    port = spec["ports"][0]["nodePort"]
    for name in NODES:
        NEIGHBOUR.await_replies({"one", "two"}, NODE_ADDRESSES[name][0], port)
        assert str(port) not in sh(name, "nft list table inet kuryr-services")
    assert "Services do not" not in CONTROLLER.show("StatusText")
    assert services.status() == {}
    # For the check that nothing is left.
    pods.kubectl("delete services --all")
    sh("control", "/lab/guest/octavia start")
