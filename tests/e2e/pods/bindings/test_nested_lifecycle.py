"""Nested pods with further networks, orphans, the Python Kuryr's subports, and a user with few rights."""

import json

import pytest
from support.bindings import assert_kuryrctl_finds_no_problem
from support.guests import LINGERING, NESTED_NODE, await_nothing_left, kind_on_own_network, link_of, mixed, trunk
from support.lab import CONTROLLER, ids, keystone, kubectl, kuryrctl, neutron

pytestmark = [pytest.mark.bindings, NESTED_NODE]
NESTED = "[kubernetes]\npod_vif_driver = nested-vlan\nvif_pool_driver = nested\n"


def detach(port):
    neutron(f"trunks/{trunk()['id']}/remove_subports", "PUT", {"sub_ports": [{"port_id": port}]})


def test_a_further_interface_on_the_pods_own_subnet_answers_for_itself(pods, vlan, configure):
    grant = f"[grants]\nsubnets = {pods.namespace}:pod, {pods.namespace}:pod-v6"
    configure("control", f"{mixed()}{grant}")
    kubectl("wait --for condition=Established crd/network-attachment-definitions.k8s.cni.cncf.io")
    for name, config in ("tagged", {}), ("paired", {"driverType": "nested-macvlan"}):
        annotations = {"openstack.org/kuryr-config": json.dumps(config)}
        pods.apply("k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition", name, {}, annotations=annotations)
    vlan.create("web", annotations={"k8s.v1.cni.cncf.io/networks": "tagged,paired"})
    far, web = pods.start("far", "node2"), vlan.running("web")
    kinds = [link_of(web, f"eth{n}")["linkinfo"]["info_kind"] for n in range(3)]
    assert kinds == ["vlan", "vlan", kind_on_own_network()]
    assigned = [entry for n in range(3) for entry in link_of(web, f"eth{n}")["addr_info"]]
    addresses = [entry["local"] for entry in assigned if entry["scope"] == "global"]
    assert len(addresses) == 6 and [address for address in addresses if not far.pings(address)] == []
    assert_kuryrctl_finds_no_problem(pods, "web", "nested")


def test_a_subport_taken_off_under_a_running_pod_is_reported(pods, vlan, configure):
    configure("control", mixed())
    vlan.start("web", "")
    detach(pods.interface("web")["port_id"])
    CONTROLLER.restart()
    assert "taken off its trunk" in pods.event("PortLost")
    code, answer = kuryrctl(f"explain pod web -n {pods.namespace}")
    assert code == 3 and "does not have the port as VLAN 1" in json.dumps(answer)


def test_a_vlan_id_is_taken_from_a_sandbox_whose_pod_is_gone(pods, vlan, configure):
    configure("control", mixed())
    old = vlan.start("old", "", LINGERING)
    vlan.linger("old")
    vlan.delete("old")
    await_nothing_left()
    new = vlan.start("new", "")
    assert link_of(new)["linkinfo"]["info_data"]["id"] == 1 and new.pings("10.244.0.1")
    assert "eth0" not in old.run("ip link")


def test_the_member_role_is_enough(pods, vlan, configure, undo):
    user = keystone("users", "POST", {"user": {"name": pods.namespace, "password": "plain"}})["user"]["id"]
    undo.callback(keystone, f"users/{user}", "DELETE")
    (member,) = keystone("roles?name=member")["roles"]
    keystone(f"projects/{ids()['PROJECT']}/users/{user}/roles/{member['id']}", "PUT")
    login = f"[neutron]\nusername = {pods.namespace}\npassword = plain\nproject_id = {ids()['PROJECT']}"
    configure("control", NESTED + login)
    assert vlan.start("web", "").pings("10.244.0.1")
    configure("control", f"{NESTED}vif_pool_driver = noop\n{login}")
    vlan.stop("web")
    await_nothing_left()
