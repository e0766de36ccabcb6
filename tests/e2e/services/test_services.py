"""Each kind of Service, with traffic through the OVN provider. test_hooks.py has the calls that the nodes serve."""

import pytest
from support.lab import NODES, attempt, ids, sh, until, vm
from support.pods import Host
from support.pools import WITH_AND_WITHOUT
from support.rollouts import Deployment, steady_calls
from support.services import DUAL, NODE_ADDRESSES, answer, floating_ips, node

long = pytest.mark.services


def test_a_service_answers_pods_by_name_and_a_vm_by_address(pods, services, undo):
    """CoreDNS is ready only if kubelet's probe reaches it, and it reaches default/kubernetes."""
    undo.callback(vm, "remove", "vm", "node2")
    machine = Host("node2", "ip netns exec vm", vm("add", "vm", "node2"))
    services.backend("one")
    services.backend("two", "node2")
    client = pods.start("client", "node2")
    addresses = services.create(**DUAL)["clusterIPs"]
    services.start_dns()
    for caller in client, machine, node("node1"):
        for address in addresses:
            caller.await_replies({"one", "two"}, address)
    services.settled("kube-dns")
    assert until(lambda: called(pods, "web"), "a reply by name") in ("one", "two")
    assert pods.events() == []


def called(pods, name, port=80):
    call = f"kubectl -n {pods.namespace} exec client -- socat -u -T 3 TCP:{name}:{port},connect-timeout=2 -"
    return attempt("control", call).stdout.strip()


@long
@pytest.mark.parametrize(("mode", "subnet"), [("L2", "POD_SUBNET"), ("L3", "SERVICE_SUBNET")])
def test_both_member_modes_carry_traffic_also_back_to_the_caller(pods, services, configure, mode, subnet):
    configure("control", f"[octavia_defaults]\nmember_mode = {mode}\n[neutron_defaults]\nresource_tags = k8s")
    services.backend("one")
    backend, address = pods.running("one"), services.create()["clusterIP"]
    for caller in services.load_balancer_client(), backend:
        caller.await_replies({"one"}, address)
    (member,) = services.await_members(backend.addresses[0])
    assert (member["subnet_id"], member["tags"]) == (ids()[subnet], ["k8s"])


@long
def test_ipv6_alone_and_then_dual_stack(pods, services):
    services.backend("one")
    client = services.load_balancer_client()
    client.await_replies({"one"}, services.create(ipFamilies=["IPv6"])["clusterIP"])
    services.change(**DUAL, ipFamilies=["IPv6", "IPv4"])
    for address in reversed(pods.get("web", "service")["spec"]["clusterIPs"]):
        client.await_replies({"one"}, address)
    services.await_event("LoadBalancerRebuilt", "addresses")


@long
def test_ports_are_edited_and_untouched_ones_keep_serving(pods, services):
    named = {"ports": [{"name": "http", "containerPort": 8080}]}
    services.backend("one", script=f"{answer('other', 9090)} & {answer('one')}", container=named)
    tcp = {"name": "tcp", "port": 80, "targetPort": "http"}
    udp = {"name": "udp", "port": 80, "targetPort": 8080, "protocol": "UDP"}
    client = services.load_balancer_client()
    address = services.create(ports=[tcp, udp, {"name": "moves", "port": 81, "targetPort": 8080}])["clusterIP"]
    for port, protocol in (80, "TCP"), (80, "UDP"), (81, "TCP"):
        client.await_replies({"one"}, address, port, protocol)
    before = {(it["protocol"], it["port"]): it["id"] for it in services.settled()["listeners"]}

    sctp = {"name": "sctp", "port": 83, "targetPort": 8083, "protocol": "SCTP"}
    services.change(ports=[tcp, udp | {"targetPort": 9090}, {"name": "moves", "port": 82, "targetPort": 9090}, sctp])

    def listeners():
        assert client.replies(address, times=3) == {"one"}
        status = services.status()
        found = {(it["protocol"], it["port"]): it["id"] for it in status["listeners"]}
        return "settled" in status and ("SCTP", 83) in found and found

    after = until(listeners, "the new listeners")
    assert set(after) == {("TCP", 80), ("UDP", 80), ("TCP", 82), ("SCTP", 83)}
    assert [after[key] for key in [("TCP", 80), ("UDP", 80)]] == [before["TCP", 80], before["UDP", 80]]
    assert len(services.children("listeners")) == len(services.children("pools")) == 4
    client.await_replies({"other"}, address, 82)
    client.await_replies({"other"}, address, 80, "UDP")
    assert client.replies(address, 81) == {"none"}
    # The lab's kernel may lack SCTP.
    vips = sh("control", "ovn-nbctl --bare --columns vips find load_balancer protocol=sctp")
    assert vips == f"{address}:83={pods.running('one').addresses[0]}:8083"


@long
def test_ten_ports_of_two_protocols_all_answer(pods, services):
    services.backend("one")
    protocols = {port: "UDP" if port % 5 == 0 else "TCP" for port in range(80, 90)}
    ports = [{"name": f"p{port}", "port": port, "targetPort": 8080, "protocol": it} for port, it in protocols.items()]
    client = services.load_balancer_client()
    pods.running("one")
    address = services.create(ports=ports)["clusterIP"]
    status = services.settled(seconds=400)
    assert [len(status[kind]) for kind in ("listeners", "pools", "members")] == [10, 10, 10]
    for port, protocol in protocols.items():
        client.await_replies({"one"}, address, port, protocol)
    pods.kubectl("delete service web")
    until(lambda: not services.load_balancers(), "the load balancer to go", 400)


@long
def test_members_follow_the_ready_endpoints_down_to_none(pods, services):
    probe = {"readinessProbe": {"exec": {"command": ["test", "!", "-e", "/tmp/ill"]}, "periodSeconds": 1}}
    for name in "one", "two":
        services.backend(name, container=probe)
    client, address = services.load_balancer_client(), services.create()["clusterIP"]
    one, two = (pods.running(name).addresses[0] for name in ("one", "two"))
    client.await_replies({"one", "two"}, address)
    (load_balancer,) = services.load_balancers()
    pods.kubectl("exec two -- touch /tmp/ill")
    services.await_members(one)
    until(lambda: client.replies(address, times=12) == {"one"}, "the unready pod to get no calls")
    services.change(publishNotReadyAddresses=True)
    services.await_members(one, two)
    client.await_replies({"one", "two"}, address)
    pods.kubectl("delete pods one two")
    services.await_members()
    services.backend("three")
    client.await_replies({"three"}, address)
    assert [it["id"] for it in services.load_balancers()] == [load_balancer["id"]]


@long
def test_a_terminating_pod_serves_only_while_no_other_is_ready(pods, services):
    lingers = {"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", "until [ -e /tmp/go ]; do sleep 1; done"]}}}}
    services.backend("old", container=lingers, terminationGracePeriodSeconds=300)
    client, address = services.load_balancer_client(), services.create()["clusterIP"]
    client.await_replies({"old"}, address)
    pods.kubectl("delete pod old --wait=false")
    until(lambda: '"terminating": true' in pods.kubectl("get endpointslices -o json"), "the slice to say so")
    assert client.replies(address, times=30) == {"old"}
    services.backend("new")
    services.await_members(pods.running("new").addresses[0])
    pods.kubectl("exec old -- touch /tmp/go")


@long
def test_headless_external_name_and_no_selector(pods, services, configure, undo):
    services.backend("one", role="headless")
    client = services.load_balancer_client()
    services.create("headless", clusterIP="None")
    services.create("alias", type="ExternalName", externalName=f"headless.{pods.namespace}.svc.cluster.local")
    services.start_dns()
    for name in "headless", "alias":
        assert until(lambda name=name: called(pods, name, 8080), f"a reply from {name}") == "one"
        assert (services.status(name), services.load_balancers(name)) == ({}, [])

    # A VM outside the pod subnet, which only the router leads to.
    place = "--network", "service-net", "--fixed-ip", "subnet=service", "--security-group", "kuryr-sg"
    undo.callback(vm, "remove", "far", "node2")
    (far,) = vm("add", "far", "node2", *place)
    Host("node2", "ip netns exec far", [far]).spawn(undo, "far", answer("far"))
    services.set_endpoints(far)
    client.await_replies({"far"}, services.create(selector=None)["clusterIP"])
    configure("control", "[octavia_defaults]\nmember_mode = L2")
    services.await_event("KuryrSkipMember", far)


@long
def test_a_users_floating_ip_survives_and_an_allocated_one_goes(create, pods, services, configure, outside):
    own = create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"])
    configure("control", f"[grants]\nfloating_ips = {pods.namespace}:{own['floating_ip_address']}")
    services.backend("one")
    services.create(type="LoadBalancer")
    services.create("own", type="LoadBalancer", selector={"role": "web"}, loadBalancerIP=own["floating_ip_address"])
    (allocated,) = until(services.ingress, "a floating IP")
    assert until(lambda: services.ingress("own"), "the user's floating IP") == [own["floating_ip_address"]]
    for address in allocated, own["floating_ip_address"]:
        outside.await_replies({"one"}, address)

    services.change(type="ClusterIP")
    until(lambda: len(floating_ips()) == 1, "the allocated address to go with the type")
    services.change(type="LoadBalancer")
    outside.await_replies({"one"}, until(services.ingress, "a new floating IP")[0])
    services.clear()
    assert [(ip["id"], ip["port_id"]) for ip in floating_ips()] == [(own["id"], None)]


@long
def test_external_ips_work_on_a_node_and_as_a_floating_ip(create, pods, services, configure, outside):
    own = create("floatingip", floating_network_id=ids()["PUBLIC_NETWORK"])["floating_ip_address"]
    grants = f"floating_ips = {pods.namespace}:{own}\nnode_addresses = {pods.namespace}:192.0.2.12"
    configure("control", f"[grants]\n{grants}")
    services.backend("one")
    services.create(externalIPs=["192.0.2.12", own])
    Host("control", "", []).await_replies({"one"}, "192.0.2.12")
    outside.await_replies({"one"}, own)
    assert services.ingress() == []


@long
def test_a_node_port_works_on_every_node(pods, services):
    services.backend("one")
    ports = [{"name": it.lower(), "port": 80, "targetPort": 8080, "protocol": it} for it in ("TCP", "UDP")]
    spec = services.create(type="NodePort", ports=ports, **DUAL)
    pods.start("client").await_replies({"one"}, spec["clusterIP"])
    for name in NODES:
        for address in NODE_ADDRESSES[name]:
            for port in spec["ports"]:
                for caller in Host("control", "", []), node(name):
                    caller.await_replies({"one"}, address, port["nodePort"], port["protocol"])


@long
def test_affinity_keeps_a_client_with_one_backend(pods, services):
    for name in "one", "two":
        services.backend(name)
    client, backends = services.load_balancer_client(), [pods.running(name).addresses[0] for name in ("one", "two")]
    address = services.create(sessionAffinity="ClientIP")["clusterIP"]
    services.await_members(*backends)
    until(lambda: client.replies(address, times=3) != {"none"}, "a reply")
    assert client.replies(address, times=30) in ({"one"}, {"two"})
    services.change(sessionAffinity="None")
    client.await_replies({"one", "two"}, address)


@long
@pytest.mark.parametrize("address", ["10.96.0.53", "fd00:96::53"])
def test_a_udp_client_with_one_source_port_follows_the_backend(pods, services, undo, address):
    client = services.load_balancer_client()
    target = f"UDP6:[{address}]" if ":" in address else f"UDP4:{address}"
    loop = f"while :; do (while sleep 0.2; do echo; done) | socat - {target}:80,sourceport=40000; done"
    client.spawn(undo, "udp", loop)
    services.backend("old")
    pods.running("old")
    services.create(clusterIP=address, ports=[{"port": 80, "targetPort": 8080, "protocol": "UDP"}])
    until(lambda: sh("node2", "tail -n 1 /run/udp.log") == "old", "a reply on the flow that began too early")
    services.backend("new")
    pods.running("new")
    pods.kubectl("label pod old role-")
    until(lambda: sh("node2", "tail -n 1 /run/udp.log") == "new", "a reply from the new backend")


@long
@WITH_AND_WITHOUT
def test_a_slow_rolling_update_drops_no_request_to_the_load_balancer(pods, services, pooled):
    web = Deployment(pods, 3, pre_stop=25)
    client, address = services.load_balancer_client(), services.create()["clusterIP"]
    client.await_replies(old := web.names(), address)
    with steady_calls((client, address, 80)) as replies:
        web.restart()
        client.await_replies(new := web.finish(), address)
    assert replies == old | new
