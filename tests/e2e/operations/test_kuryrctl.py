"""`kuryrctl status`, `explain` and `connectivity`, on a cluster that is well and on one that is not."""

import pytest
from support.features import all_but
from support.lab import CONTROLLER, SERVICES, attempt, ids, kubectl, kuryrctl, neutron, octavia, sh, until

pytestmark = [pytest.mark.operations, pytest.mark.usefixtures("steady_state")]


def explain(what, machine="control"):
    """Returns all links of the explanation by subject, and the details of those that failed."""
    code, said = kuryrctl(f"explain {what}", machine)
    broken = {it["subject"]: it["detail"] for it in said["links"] if it["verdict"] == "failed"}
    assert code == (3 if broken else 0)
    return {it["subject"]: it for it in said["links"]}, broken


def run_commands(links, machine="control"):
    for command in (command for link in links.values() for command in link["commands"]):
        assert sh(machine if command.startswith("ovs-vsctl") else "control", command), command


@pytest.mark.without("pools")
def test_status_counts_what_is_well_and_lists_what_is_stuck(pods, undo):
    pods.start("fine")
    code, said = kuryrctl("status")
    assert (code, said["leader"], said["stuck"]) == (0, "control", []), said
    assert [said["counts"][part] for part in ("nodes", "pods")] == [{"well": 2, "all": 2}, {"well": 1, "all": 1}]

    quota = f"quotas/{ids()['PROJECT']}"
    undo.callback(neutron, quota, "PUT", {"quota": {"port": -1}})
    neutron(quota, "PUT", {"quota": {"port": 1, "force": True}})
    pods.create("starved")
    pods.event("QuotaExceeded")
    SERVICES["node2"].systemctl("stop")
    code, said = kuryrctl("status")
    stuck = {it["name"]: it["cause"] for it in said["stuck"]}
    assert (code, set(stuck)) == (3, {"node2", f"{pods.namespace}/starved"})
    assert "does not run" in stuck["node2"] and "quota" in stuck[f"{pods.namespace}/starved"]
    assert "quota" in explain(f"pod {pods.namespace}/starved")[1]["KuryrPort"]
    assert len(attempt("control", "kuryrctl status").stdout.splitlines()) <= 24


def test_status_sees_a_controller_that_was_killed(pods):
    sh("control", "systemctl kill --signal STOP kuryr-controller")
    try:
        until(lambda: kuryrctl("status")[1]["leader"] is None, "the Lease to stand still")
    finally:
        sh("control", "systemctl kill --signal CONT kuryr-controller")
    until(lambda: kuryrctl("status")[0] == 0, "the controller to lead again")


def test_explain_follows_a_pod_to_its_interface(pods):
    pods.start("web", "node2")
    port, name = pods.interface("web")["port_id"], f"pod web -n {pods.namespace}"
    until(lambda: not explain(name)[1], "a whole chain")
    links, _ = explain(name)
    assert list(links) == ["Pod", "Node", "KuryrPort", "Neutron port", "OVS interface"]
    assert {link["verdict"] for link in links.values()} == {"ok"}
    run_commands(links, "node2")
    on_the_node, _ = explain(name, "node2")
    assert [on_the_node[it]["verdict"] for it in ("Neutron port", "OVS interface")] == ["skipped", "ok"]

    CONTROLLER.systemctl("stop")
    sh("node2", f"ip link set tap{port[:11]} down")
    assert "is down" in explain(name)[1]["OVS interface"]
    sh("node2", f"ovs-vsctl del-port tap{port[:11]}")
    assert list(explain(name)[1]) == ["OVS interface"]
    neutron(f"ports/{port}", "DELETE")
    assert "has been deleted" in explain(name)[1]["Neutron port"]


def test_explain_follows_a_service_to_its_members(pods, services):
    services.create()
    services.settled()
    name = f"service {pods.namespace}/web"
    assert list(explain(name)[1]) == ["Endpoints"]
    services.backend("one")
    address = pods.running("one").addresses[0]
    (member,) = services.await_members(address)
    links, broken = explain(name)
    assert (broken, links["Members 80/TCP"]["detail"]) == ({}, f"{address}:8080")
    assert explain("service kubernetes")[1] == {}
    run_commands(links)

    CONTROLLER.systemctl("stop")
    octavia(f"pools/{services.children('pools')[0]['id']}/members/{member['id']}", "DELETE")
    until(lambda: f"leads to {address}:8080" in explain(name)[1].get("Members 80/TCP", ""), "the member to be missed")


def test_explain_follows_a_policy_to_its_rules_and_ports(pods, configure):
    configure("control", all_but("policies"))
    pods.start("web")
    rule = {"from": [{"ipBlock": {"cidr": "198.51.100.0/24"}}], "ports": [{"port": 443}]}
    pods.apply("networking.k8s.io/v1", "NetworkPolicy", "office", {"podSelector": {}, "ingress": [rule]})
    name = f"policy {pods.namespace}/office"
    assert "has no effect" in explain(name)[1]["KuryrNetworkPolicy"]
    configure("control", "")
    until(lambda: not explain(name)[1], "the policy to be applied")
    links, _ = explain(name)
    assert [links[it]["detail"] for it in ("Rule", "Ports")] == [
        "tcp 443 from 198.51.100.0/24",
        "1 in the right groups",
    ]
    run_commands(links)

    CONTROLLER.systemctl("stop")
    (recorded,) = pods.get("office", "kuryrnetworkpolicy")["status"]["securityGroupRules"]
    neutron(f"security-group-rules/{recorded['id']}", "DELETE")
    neutron(f"ports/{pods.interface('web')['port_id']}", "PUT", {"port": {"security_groups": []}})
    assert list(explain(name)[1]) == ["Rule", "Ports"]


def test_connectivity_shows_a_tunnel_that_drops_large_packets(pods, undo):
    undo.callback(sh, "node2", "ovs-vsctl set interface data mtu_request=1500")
    sh("node2", "ovs-vsctl set interface data mtu_request=1000")
    code, said = kuryrctl("connectivity --image lab.test/tools:1")
    failed = {it["test"] for it in said["tests"] if it["result"] == "FAIL"}
    assert (code, failed - {"Service"}) == (3, {"large packets"}), said
    assert {it["test"] for it in said["tests"] if it["result"] == "skip"} == {"DNS"}


def test_connectivity_says_why_a_pod_does_not_start_and_tidies_up(pods):
    code, said = kuryrctl("connectivity --image lab.test/absent:1 --node node1 --timeout 10s")
    assert code == 3 and all("mage" in it["note"] for it in said["tests"]), said
    assert (
        attempt(
            "control", "timeout --preserve-status -s INT 3 kuryrctl connectivity --image lab.test/tools:1"
        ).returncode
        == 1
    )
    until(lambda: "connectivity" not in kubectl("get namespaces"), "its namespaces to go")


def test_there_is_colour_only_on_a_terminal():
    assert "\x1b[" not in sh("control", "kuryrctl status")
    assert "\x1b[32mok" in sh("control", "TERM=xterm script -qc 'kuryrctl status' /dev/null")
