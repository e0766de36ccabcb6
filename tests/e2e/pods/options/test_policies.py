"""No pod option may weaken a NetworkPolicy."""

import pytest
from support import policies
from support.lab import CONTROLLER, ids, neutron, until
from support.pod_options import (
    TWO_PORTS,
    await_echo,
    await_warning,
    create_pod,
    explained,
    open_ports,
    port,
    port_of,
    remove_kuryr_ports,
    start,
)

pytestmark = pytest.mark.choices


def test_a_policy_replaces_a_pods_and_a_ports_own_groups_for_as_long_as_it_lasts(pods, operator):
    own = operator.group("own", 81)
    borrowed = operator.port("borrowed", security_groups=[own])
    operator.grant(security_groups="own", ports="borrowed")
    create_pod(pods, "grouped", script=TWO_PORTS, security_groups="own")
    create_pod(pods, "ported", script=TWO_PORTS, port="borrowed")
    client = start(pods, "client", "node2")

    def await_open(names, numbers):
        for name in names:
            server = pods.running(name)
            until(lambda server=server: open_ports(client, server) == numbers, f"only {numbers} of {name}", 60)

    def guard():
        others = {"matchExpressions": [{"key": "role", "operator": "NotIn", "values": ["client"]}]}
        spec = {"podSelector": others, "ingress": [{"ports": [{"port": 82}]}]}
        policies.apply(policies.document(pods.namespace, "guard", spec))
        until(policies.are_applied, "the policy")

    await_open(["grouped", "ported"], {81})
    guard()
    late = start(pods, "late", script=TWO_PORTS, security_groups="own")
    assert 81 not in open_ports(client, late)
    names = ["grouped", "ported", "late"]
    await_open(names, {82})
    for name in names:
        assert pods.running(name).pings(client.addresses[0]), "it keeps the group's egress rules"
        assert own not in port_of(pods, name)["security_groups"]
        await_warning(pods, name, "SecurityGroupsSetAside")
        explained(pods, name)

    CONTROLLER.restart()
    pods.kubectl("delete networkpolicy guard")
    await_open(names, {81})
    assert [port_of(pods, name)["security_groups"] for name in names] == [[own]] * 3

    guard()
    pods.kubectl("delete pod ported")
    until(lambda: port(borrowed["id"])["device_owner"] == "", "the port to be handed back")
    assert port(borrowed["id"])["security_groups"] == [own]


def test_a_chosen_group_with_no_rule_for_the_isolated_direction_stays(pods, operator):
    label, guarded = operator.group("web"), operator.group("database")
    rule = {"security_group_id": guarded, "project_id": ids()["PROJECT"], "direction": "ingress"}
    neutron("security-group-rules", "POST", {"security_group_rule": rule | {"remote_group_id": label}})
    operator.grant(security_groups="web,database")
    database = start(pods, "database", "node2", security_groups="database")
    early = start(pods, "early", security_groups="web")
    others = {"matchExpressions": [{"key": "role", "operator": "NotIn", "values": ["database"]}]}
    policies.apply(policies.document(pods.namespace, "deny", {"podSelector": others}))
    until(policies.are_applied, "the policy")
    late, stranger = start(pods, "late", security_groups="web"), start(pods, "stranger")
    for caller in early, late:
        await_echo(caller, database.addresses[0])
        assert not database.echoes(caller.addresses[0], 1)
    assert not stranger.echoes(database.addresses[0], 2)
    assert pods.events("SecurityGroupsSetAside") == []


def test_a_policy_knows_a_peer_that_has_groups_or_a_port_of_its_own(pods, operator):
    own = operator.group("own")
    operator.port("borrowed", security_groups=[own])
    operator.grant(security_groups="own", ports="borrowed")
    friends = {"matchExpressions": [{"key": "role", "operator": "In", "values": ["grouped", "ported"]}]}
    spec = {"podSelector": policies.labelled(role="web"), "ingress": [{"from": [{"podSelector": friends}]}]}
    policies.apply(policies.document(pods.namespace, "friends", spec))
    create_pod(pods, "grouped", "node2", security_groups="own")
    create_pod(pods, "ported", "node2", port="borrowed")
    create_pod(pods, "stranger", "node2", security_groups="own")
    web = start(pods, "web")
    for name in "grouped", "ported":
        await_echo(pods.running(name), web.addresses[0])
        assert not web.echoes(pods.running(name).addresses[0], 1)
    assert not pods.running("stranger").echoes(web.addresses[0], 2)


def test_a_port_whose_kuryr_port_was_forced_out_does_not_keep_a_policys_groups(pods, operator):
    operator.port("borrowed")
    operator.grant(ports="borrowed")
    spec = {"podSelector": policies.labelled(role="web"), "ingress": [{"ports": [{"port": 82}]}]}
    policies.apply(policies.document(pods.namespace, "shut", spec))
    until(policies.are_applied, "the policy")
    web, client = start(pods, "web", port="borrowed"), pods.start("client", "node2")
    of_policies = {it["id"] for purpose, it in policies.groups().items() if purpose.startswith("rules/")}
    (shut,) = of_policies & set(port_of(pods, "web")["security_groups"])
    remove_kuryr_ports(pods, "web")
    assert shut in port_of(pods, "web")["security_groups"] and not client.echoes(web.addresses[0], 1)
    pods.kubectl("delete networkpolicy shut")
    until(lambda: shut not in port_of(pods, "web")["security_groups"], "the port to leave the policy's group", 30)
