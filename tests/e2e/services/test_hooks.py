"""Cluster IPs as the nodes serve them to their pods and processes, with the socket hooks."""

import pytest
from support.lab import NODES, SERVICES, kubectl, kuryrctl, sh, until, vm
from support.pods import SERVE, Host, template
from support.services import (
    DUAL,
    NEIGHBOUR,
    NO_LOAD_BALANCER,
    NODE_ADDRESSES,
    TCP_AND_UDP,
    TELL_THE_CLIENT,
    TRANSLATE,
    answer,
    node,
    octavia_stopped,
)

pytestmark = pytest.mark.services


def create(services, name="web", **spec):
    """Creates a Service that only the nodes can serve."""
    return services.create(name, NO_LOAD_BALANCER, **spec)


def test_every_kind_of_socket_is_served_and_sees_the_cluster_ip_while_octavia_is_stopped(pods, services):
    services.backend("one")
    client = pods.start("client", "node2")
    with octavia_stopped():
        v4, v6 = services.create(ports=TCP_AND_UDP, **DUAL)["clusterIPs"]
        for caller in client, pods.running("one"), *map(node, NODES):
            for address in v4, v6:
                caller.await_replies({"one"}, address)
            for address in v4, v6, f"::ffff:{v4}":
                seen = caller.python(f"""
                    to, family = ("{address}", 80), socket.AF_INET6 if ":" in "{address}" else socket.AF_INET
                    tcp, connected, loose = (socket.socket(family, it) for it in (1, 2, 2))
                    tcp.connect(to), connected.connect(to), connected.send(b"\\n"), loose.sendto(b"\\n", to)
                    peers = tcp.getpeername(), connected.getpeername(), connected.recvfrom(9)[1], loose.recvfrom(9)[1]
                    print(json.dumps([it[:2] for it in peers]))""")
                assert seen == [[address, 80]] * 4


def test_the_backend_sees_its_client_and_a_service_without_one_refuses(pods, services):
    client, address = pods.start("client", "node2"), create(services)["clusterIP"]
    call = f"socat -u TCP:{address}:80,connect-timeout=1 -"
    until(lambda: "Connection refused" in client.attempt(call).stderr, "a refusal")
    services.backend("one", script=TELL_THE_CLIENT)
    client.await_replies({client.addresses[0]}, address)


def test_a_udp_socket_keeps_its_backend_and_tells_two_services_with_one_backend_apart(pods, services):
    for name in "one", "two":
        services.backend(name)
    pods.kubectl("label pod one only=yes")
    client, both = pods.start("client", "node2"), create(services, ports=TCP_AND_UDP)["clusterIP"]
    first, second = (create(services, it, selector={"only": "yes"}, ports=TCP_AND_UDP)["clusterIP"] for it in "ab")
    client.await_replies({"one", "two"}, both)
    client.await_replies({"one"}, second)
    direct = pods.running("one").addresses[0]
    backends, in_turn, at_once = client.python(f"""
        line = socket.socket(type=socket.SOCK_DGRAM)
        def call(*targets):
            for to in targets:
                line.sendto(b"\\n", to)
            return [line.recvfrom(9) for _ in targets]
        targets = [("{first}", 80), ("{second}", 80), ("{direct}", 8080)]
        backends = [call(("{both}", 80))[0][0].decode() for _ in range(15)]
        in_turn = [call(it)[0][1][0] for it in targets * 2]
        print(json.dumps([backends, in_turn, [it[1][0] for it in call(*targets)]]))""")
    assert len(set(backends)) == 1
    assert (in_turn, at_once) == ([first, second, direct] * 2, [first, second, direct])


@pytest.mark.parametrize("address", ["10.96.0.53", "fd00:96::53"])
def test_a_connected_udp_socket_follows_the_backends_without_an_error(pods, services, undo, address):
    """The socket connects once, before the Service exists. One change falls into a stop of the daemon."""
    client = pods.start("client", "node2")
    target = f"UDP6:[{address}]" if ":" in address else f"UDP4:{address}"
    pods.create("udp", "node2", f"while sleep 0.2; do echo; done | socat - {target}:80", restartPolicy="Never")
    pods.running("udp")

    def serve_with(name):
        pods.kubectl("label pods --all role-")
        pods.kubectl(f"label pod {name} role=web")

    def await_reply(name):
        until(lambda: pods.kubectl("logs udp --tail 1") == name, f"a reply from {name}")

    for name in "a", "b", "c":
        services.backend(name, role="spare")
        pods.running(name)
    create(services, clusterIP=address, ports=TCP_AND_UDP)
    for name in "a", "b":
        serve_with(name)
        await_reply(name)
    SERVICES["node2"].systemctl("stop")
    serve_with("c")
    node("node1").await_replies({"c"}, address)
    assert client.replies(address) == {"b"}
    SERVICES["node2"].systemctl("start")
    await_reply("c")


def test_affinity_holds_from_the_first_call_and_across_a_restart_until_its_timeout(pods, services):
    names = "one", "two", "three"
    for name in names:
        services.backend(name)
    client = pods.start("client", "node2")
    spec = create(services, type="NodePort")
    address, node_port = spec["clusterIP"], (NODE_ADDRESSES["node2"][0], spec["ports"][0]["nodePort"])
    client.await_replies(set(names), address)
    services.change(sessionAffinity="ClientIP")
    calls = (client, (address, 80)), (node("node2"), (address, 80)), (NEIGHBOUR, node_port)

    def backends(times):
        return [caller.replies(*target, times=times) for caller, target in calls]

    kept = until(lambda: all(len(it) == 1 for it in backends(20)) and backends(1), "each client to keep a backend")
    SERVICES["node2"].restart()
    assert backends(20) == kept and {"none"} not in kept
    (left,) = kept[0]
    pods.kubectl(f"label pod {left} role-")
    until(lambda: not any(left in it for it in backends(1)), "the clients to leave that backend")
    assert all(len(it) == 1 for it in backends(20))

    services.change(sessionAffinityConfig={"clientIP": {"timeoutSeconds": 1}})
    seen = [set(), set(), set()]

    def have_moved():
        for so_far, now in zip(seen, backends(1), strict=True):
            so_far |= now
        return all(len(it) == 2 for it in seen)

    until(have_moved, "each client to get another backend", pause=1.2)


def test_the_internal_policy_and_traffic_distribution_keep_calls_near(pods, services, undo):
    services.backend("one")
    clients = {name: pods.start(f"client-{name}", name) for name in NODES}
    address = create(services, internalTrafficPolicy="Local")["clusterIP"]
    clients["node1"].await_replies({"one"}, address)
    assert clients["node2"].replies(address) == node("node2").replies(address) == {"none"}

    services.backend("two", "node2")
    services.change(internalTrafficPolicy="Cluster")
    clients["node2"].await_replies({"one", "two"}, address)
    undo.callback(kubectl, "label nodes --all topology.kubernetes.io/zone-")
    for name in NODES:
        kubectl(f"label node {name} topology.kubernetes.io/zone={name}")
    for distribution in "PreferClose", "PreferSameNode":
        services.change(trafficDistribution=distribution)
        for name, backend in zip(NODES, ("one", "two"), strict=True):
            until(lambda: clients[name].replies(address, times=20) == {backend}, f"{name} to keep its calls")  # noqa: B023
    pods.delete("two")
    clients["node2"].await_replies({"one"}, address)
    assert pods.events() == []


def test_the_external_policy_keeps_the_client_and_the_health_check_names_the_nodes_with_a_backend(pods, services):
    services.backend(
        "one", script="exec socat TCP6-LISTEN:8080,fork,reuseaddr,ipv6only=0 SYSTEM:'echo $SOCAT_PEERADDR'"
    )
    spec = services.create(type="LoadBalancer", externalTrafficPolicy="Local", **DUAL)
    port, client = spec["ports"][0]["nodePort"], pods.start("client", "node2")
    seen = "[0000:0000:0000:0000:0000:ffff:c000:020a]", "[2001:0db8:0000:0000:0000:0000:0000:0010]"
    for address, expected in zip(NODE_ADDRESSES["node1"], seen, strict=True):
        NEIGHBOUR.await_replies({expected}, address, port)
    empty = NODE_ADDRESSES["node2"][0]
    assert NEIGHBOUR.replies(empty, port) == {"none"}
    for caller in client, node("node2"):
        assert caller.replies(empty, port) != {"none"}

    def health(caller, name):
        url = f"http://{NODE_ADDRESSES[name][0]}:{spec['healthCheckNodePort']}/healthz"
        return caller.attempt(f"curl -sm 2 -o /dev/null -w '%{{http_code}}' {url}").stdout

    for caller in NEIGHBOUR, client:
        until(lambda caller=caller: [health(caller, name) for name in NODES] == ["200", "503"], "the health checks")
    pods.delete("one")
    until(lambda: health(NEIGHBOUR, "node1") == "503", "node1 to say that it has no backend")


def test_the_health_check_is_answered_when_kube_proxy_starts_beside_the_daemon(pods, services, undo):
    services.backend("one")
    port = services.create(type="LoadBalancer", externalTrafficPolicy="Local")["healthCheckNodePort"]

    def is_healthy():
        return NEIGHBOUR.attempt(f"curl -fsm 2 http://{NODE_ADDRESSES['node1'][0]}:{port}/healthz").returncode == 0

    until(is_healthy, "the daemon's health check")
    until(lambda: "chain cluster-" in sh("node1", "nft list table inet kuryr-services"), "the NodePort")
    undo.callback(sh, "node1", "/lab/guest/kube-proxy stop")
    sh("node1", "/lab/guest/kube-proxy start")
    until(lambda: "chain cluster-" not in sh("node1", "nft list table inet kuryr-services"), "kube-proxy to take over")
    assert is_healthy()
    SERVICES["node1"].restart()
    until(is_healthy, "the health check after a restart")


def test_a_sidecar_sees_the_cluster_ip_and_its_own_call_reaches_a_backend(pods, services, undo):
    """The pod redirects its TCP calls to a proxy that runs as the sidecar's user and asks where they were going."""
    services.backend("one")
    address = create(services, ports=TCP_AND_UDP)["clusterIP"]
    spec = template(SERVE, "node2")
    spec["containers"][0] |= {"name": "istio-proxy", "securityContext": {"runAsUser": 1337}}
    pods.apply("v1", "Pod", "meshed", spec)
    meshed = pods.running("meshed")
    meshed.run("iptables -t nat -A OUTPUT -p tcp -m owner ! --uid-owner 1337 -j REDIRECT --to-ports 15001")
    meshed.spawn(undo, "sidecar", "exec setpriv --reuid 1337 /lab/guest/sidecar 15001")
    meshed.await_replies({f"{address}:80=one"}, address)
    meshed.await_replies({"one"}, address, protocol="UDP")


def test_a_pod_that_opts_out_and_a_vm_use_the_load_balancer(pods, services, undo):
    undo.callback(vm, "remove", "vm", "node2")
    machine = Host("node2", "ip netns exec vm", vm("add", "vm", "node2"))
    services.backend("one")
    client, address = pods.start("client", "node2"), create(services)["clusterIP"]
    client.await_replies({"one"}, address)
    assert machine.replies(address) == {"none"}
    pods.kubectl(f"annotate pod client {TRANSLATE}=false")
    client.await_replies({"none"}, address)
    pods.kubectl("annotate service web kuryr.openstack.org/load-balancer-")
    for caller in client, machine:
        caller.await_replies({"one"}, address)


def test_with_the_option_only_a_service_that_asks_gets_a_load_balancer(pods, services, configure):
    configure("control", "[octavia_defaults]\nload_balancers_for_all_services = false")
    services.backend("one")
    client, address = pods.start("client", "node2"), services.create()["clusterIP"]
    client.await_replies({"one"}, address)
    until(lambda: not kubectl("get kuryrloadbalancers -A -o name"), "the API's load balancer to go")
    client.run("curl -fs -m 5 --cacert /lab/share/pki/ca.crt https://10.96.0.1/livez")
    assert kuryrctl(f"explain service {pods.namespace}/web")[0] == 0
    pods.kubectl("annotate service web kuryr.openstack.org/load-balancer=true")
    services.load_balancer_client("other").await_replies({"one"}, address)


def test_explain_shows_each_nodes_table_and_the_metrics_time_it(pods, services):
    def tables():
        code, output = kuryrctl(f"explain service {pods.namespace}/web")
        return code, {
            it["subject"]: (it["verdict"], it["detail"]) for it in output["links"] if "Table" in it["subject"]
        }

    def changes():
        metrics = sh("node2", "curl -s http://127.0.0.1:9655/metrics").splitlines()
        counts = dict(line.split() for line in metrics if line.startswith("kuryr_service") and "_count" in line)
        return [int(counts.get(f"kuryr_service_{it}_duration_seconds_count", 0)) for it in ("programming", "sync")]

    before, address = changes(), create(services)["clusterIP"]
    services.backend("one", script=answer("one"))
    entry = f"{address}:80/TCP to {pods.running('one').addresses[0]}:8080"
    until(lambda: tables() == (0, {"Table on node1, node2": ("ok", entry)}), "both tables")
    assert all(now > then for now, then in zip(changes(), before, strict=True))
    SERVICES["node2"].systemctl("stop")
    code, found = tables()
    assert (code, found["Table on node2"][0]) == (3, "failed")
