"""Traffic on warm ports."""

from support import policies, pools
from support.bindings import assert_traffic
from support.lab import CONTROLLER, NODES, attempt, kuryrctl, neutron, sh, until

OPENSTACK = "neutron keystone octavia"


def test_pods_carry_traffic_on_ports_that_were_plugged_before_them_and_give_them_back(pods):
    warm = {node: pools.listed(node) for node in NODES}
    assert_traffic(*(pods.start(node, node) for node in NODES))
    ports = {node: pods.interface(node)["port_id"] for node in NODES}
    assert all(ports[node] in warm[node] for node in NODES)

    port = ports["node1"]
    pods.delete("node1")
    used = warm["node1"][port]["generation"]
    until(lambda: pools.pool()["status"]["ports"].get(port, 0) > used, "the port to be plugged again")
    heir = pods.start("heir")
    assert pods.interface("heir")["port_id"] in warm["node1"]
    assert_traffic(heir, pods.running("node2"))


def test_a_pod_starts_under_its_policies_while_the_controller_and_openstack_are_down(pods, configure):
    def guard(port):
        rule = {
            "from": [{"podSelector": policies.labelled(role="friend")}],
            "ports": [{"port": port}, {"port": port, "protocol": "UDP"}],
        }
        spec = {"podSelector": policies.labelled(role="db"), "ingress": [rule]}
        policies.apply(policies.document(pods.namespace, "guard", spec))

    def start(name, role, node):
        policies.start_server(pods, name, node, role=role)
        return pods.running(name)

    guard(80)
    # Pods in a rollout leave their pools with more than one idle port.
    for number in range(2):
        start(f"first-db-{number}", "db", "node1")
    start("first-friend", "friend", "node2")
    until(policies.are_applied, "the policy")
    pools.await_rest()

    def ports_in_use():
        return sum(pool["in_use"] for pool in kuryrctl("pool list")[1]["pools"])

    before = ports_in_use()
    CONTROLLER.systemctl("stop")
    sh("control", f"systemctl stop {OPENSTACK}")
    try:
        db, friend, stranger = (
            start("db", "db", "node1"),
            start("friend", "friend", "node2"),
            start("other", "", "node2"),
        )
        assert not any(pods.get(name, "kuryrport") for name in ("db", "friend", "other"))
        on_80, on_81 = ([f"{address} {port}" for address in db.addresses] for port in (80, 81))
        policies.await_access(friend, on_80, on_81)
        policies.await_access(stranger, [], on_80 + on_81)
        until(lambda: ports_in_use() == before + 3, "the nodes' choices to be counted")
        counts = kuryrctl("status")[1]["counts"]["pods"]
        assert counts["well"] == counts["all"]
        last_link = kuryrctl(f"explain pod {pods.namespace}/db")[1]["links"][-1]
        assert "has yet to record" in last_link["detail"]

        # The idle ports of the pod's class have the rules of the policy's last generation.
        guard(81)
        configure("node1", "[cni_daemon]\nvif_annotation_timeout = 5")
        policies.start_server(pods, "late", role="db")
        start("plain", "", "node1")
        assert "NetworkPolicy is created or edited" in pods.event("CNITimeoutKuryrPortRegistry")
        assert not pods.get("late")["status"].get("podIP")
    finally:
        sh("control", f"systemctl start {OPENSTACK}")
        until(lambda: attempt("control", "curl -s http://192.0.2.10:9696/").returncode == 0, "Neutron to answer")
        CONTROLLER.restart()
    late = pods.running("late")
    recorded = neutron(f"ports/{pods.interface('db')['port_id']}")["port"]
    assert {it["ip_address"] for it in recorded["fixed_ips"]} == set(db.addresses)
    policies.await_access(friend, [f"{it.addresses[0]} 81" for it in (db, late)], [f"{db.addresses[0]} 80"])
