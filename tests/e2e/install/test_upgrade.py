"""A cluster that the last release set up and runs is upgraded as CHANGELOG.md says, under traffic."""

import json
import shutil

import pytest
from support import policies
from support.installs import only
from support.lab import CONF, NODES, SERVICES, SHARE, attempt, kubectl, kuryrctl, neutron, octavia, sh, until
from support.pods import Host, Pods, RunningPing, running_stream, template
from support.policies import labelled
from support.published import await_nodes
from support.rollouts import Deployment, steady_calls
from support.services import NEIGHBOUR, NODE_ADDRESSES, Services

pytestmark = pytest.mark.upgrade

RELEASED = "11.0.0"
INTERNAL = {"annotations": {"service.beta.kubernetes.io/openstack-internal-load-balancer": "true"}}
ECHO = {"selector": {"role": "web"}, "ports": [{"port": 8080}]}
CALLERS = [{"podSelector": labelled(role="client")}, policies.block("203.0.113.0/24")]
NEW_KURYRCTL = "/tmp/kuryr/usr/bin/kuryrctl"


def install_new(machine):
    role = "controller" if machine == "control" else "daemon"
    sh(machine, f"dpkg --install --force-confold /lab/share/new/kuryr-{{common,{role}}}_*.deb")
    SERVICES[machine].await_ready()


def start_released():
    sh("control", "/lab/guest/external-network; kuryrctl bootstrap --openrc /root/keystonerc_admin")
    for node in NODES:
        for name in "kuryr.conf", "node.kubeconfig":
            text = sh("control", f"cat /etc/kuryr/nodes/{node}/{name}")
            sh(node, f"install -m 600 /dev/stdin /etc/kuryr/{name}", text)
    for machine, service in SERVICES.items():
        assert RELEASED in sh(machine, "kuryrctl --version")
        service.systemctl("start")
    kubectl("wait --for condition=Ready nodes --all --timeout 170s")
    sh("node1", "/lab/guest/public-net")


def run(pods, name, role, node):
    pods.apply("v1", "Pod", name, template(node=node), labels={"role": role})
    return pods.running(name)


def resources():
    """The ids of all that an upgrade must not rebuild."""
    # An idle port with the common base group can serve no pod any more, since each node now has a group of its own.
    base, used = policies.groups().get("base", {}).get("id"), kubectl("get kuryrports -A -o jsonpath={..interface_id}")
    ports = [it for it in neutron("ports")["ports"] if it["id"] in used or base not in it["security_groups"]]
    found = {kind: octavia(kind)[kind] for kind in ("loadbalancers", "listeners", "pools")}
    found["members"] = [member for pool in found["pools"] for member in pool["members"]]
    found["ports"] = [port for port in ports if port["device_owner"] != "network:floatingip"]
    return {f"{kind} {it['id']}" for kind, items in found.items() for it in items}


def ports_of(pods, *names):
    return [pods.interface(name)["port_id"] for name in names]


def test_an_upgrade_rebuilds_nothing_and_cuts_no_traffic():
    start_released()
    kubectl("create namespace shop; kubectl -n shop wait --for create serviceaccount/default")
    pods, outside = Pods("shop"), Host("node1", "ip netns exec public", ["203.0.113.1"])
    services = Services(pods)
    policy = {"podSelector": labelled(role="web"), "ingress": [{"from": CALLERS}]}
    policies.apply(policies.document("shop", "web", policy))
    web, client = run(pods, "web", "web", "node1"), run(pods, "client", "client", "node1")
    stranger = run(pods, "stranger", "stranger", "node2")
    cluster_ip = services.create(type="LoadBalancer", **ECHO)["clusterIP"]
    services.create("private", INTERNAL, type="LoadBalancer", **ECHO)
    services.create("on-node", externalIPs=NODE_ADDRESSES["node2"][:1], **ECHO)
    services.create("grab", externalIPs=NODE_ADDRESSES["node1"][:1], **ECHO)
    (floating_ip,), (exposed,) = (
        until(lambda it=it: services.ingress(it), "a floating IP") for it in ("web", "private")
    )
    for name in "web", "private", "on-node", "grab":
        services.settled(name)
    until(lambda: client.echoes(cluster_ip, 1) and outside.echoes(floating_ip, 1), "the Service")
    until(lambda: outside.echoes(exposed, 1), "the internal Service to be public, which is the released fault")
    assert not stranger.echoes(web.addresses[0], 1)
    rolling = Deployment(pods, 1, name="rolling")
    # The client reaches this pod through the load balancer first and directly later, so it may use a source port twice.
    # The lab's userspace datapath forgets the first call while the pod still has it in TIME_WAIT, and loses the second.
    pods.running(*rolling.names()).run("sysctl -w net.ipv4.tcp_max_tw_buckets=0")
    spec = services.create("rolling", type="NodePort")
    calls = [
        (client, spec["clusterIP"], 80),
        *((NEIGHBOUR, it[0], spec["ports"][0]["nodePort"]) for it in NODE_ADDRESSES.values()),
    ]
    services.settled("rolling")
    before, ports = resources(), ports_of(pods, "web", "client", "stranger")
    replaced = {f"members {it['id']}" for name in ("web", "private") for it in services.status(name)["members"]}

    (SHARE / "new").mkdir()
    for package in "common", "controller", "daemon":
        shutil.copy(only(f"kuryr-{package}_*.deb"), SHARE / "new")
    sh("control", "dpkg-deb --extract /lab/share/new/kuryr-common_*.deb /tmp/kuryr")

    def affected():
        done = attempt("control", f"{NEW_KURYRCTL} -o json migrate check")
        assert done.returncode == 3, done.stdout + done.stderr
        return sorted({change["object"] for change in json.loads(done.stdout)["changes"]})

    assert affected() == ["Service shop/grab", "Service shop/on-node", "Service shop/private"]
    sh("control", f"printf '[grants]\\nnode_addresses = shop:{NODE_ADDRESSES['node2'][0]}\\n' >>{CONF}")
    assert affected() == ["Service shop/grab", "Service shop/private"]

    with (
        RunningPing(client, web.addresses[0]),
        running_stream(client, cluster_ip),
        steady_calls(*calls),
        running_stream(outside, floating_ip, "stream-from-outside"),
    ):
        sh("control", f"{NEW_KURYRCTL} manifests | kubectl apply -f -")
        for machine in "control", *NODES:
            install_new(machine)
            # Until the last node has its turn, old daemons serve the new controller's ports.
            newcomer = run(pods, f"after-{machine}", "client", "node2")
            until(lambda it=newcomer: it.echoes(cluster_ip, 1), "a new pod to call the Service")
        until(policies.are_applied, "the policy to be applied")
        until(lambda: not outside.echoes(exposed, 1), "the internal Service to lose its floating IP")
        # The open connection from outside has to outlast this change of members.
        for name in "web", "private":
            await_nodes(services, "node1", name=name)
        until(lambda: kuryrctl("status")[0] == 0, "`kuryrctl status` to be content")

    assert before - resources() == replaced
    assert ports_of(pods, "web", "client", "stranger") == ports
    assert services.ingress() == [floating_ip]
    assert client.echoes(web.addresses[0]) and not stranger.echoes(web.addresses[0], 1)
    # From here on the nodes serve the Service, so it can roll out while their daemons are upgraded once more.
    pods.kubectl("scale deployment/rolling --replicas 10")
    rolling.finish()
    with steady_calls(*calls):
        rolling.restart()
        for name in NODES:
            install_new(name)
        rolling.finish()
    for machine, service in SERVICES.items():
        assert RELEASED not in sh(machine, "kuryrctl --version")
        assert service.show("NRestarts") == "0"
        assert sh(machine, f"ls /var/lib/{service.unit}").startswith("token-")
        code, said = kuryrctl("doctor", machine)
        assert code == 0, said
