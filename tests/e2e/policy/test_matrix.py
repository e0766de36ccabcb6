"""Real traffic against the evaluator, in every cell of the grid, under policies that cover every field."""

import time
from ipaddress import ip_network

import pytest
from support.grid import OUTSIDE, SERVICE_PORT, grid_under
from support.policies import BOTH_WAYS, PER_NAMESPACE, block, labelled

pytestmark = pytest.mark.policy

A, B, C = (labelled(pod=name) for name in "abc")
X, Y, Z = (labelled(ns=name) for name in "xyz")
DENY_IN, DENY_OUT, DENY = {"policyTypes": ["Ingress"]}, {"policyTypes": ["Egress"]}, {"policyTypes": BOTH_WAYS}


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


def pods(selector):
    return {"podSelector": selector}


def spaces(selector):
    return {"namespaceSelector": selector}


def udp(port=None):
    return {"protocol": "UDP", "port": port}


def admit(*peers, ports=(), on=None):
    return {"podSelector": on or {}, "ingress": [{"from": peers, "ports": ports}], **DENY_IN}


def let_out(*peers, ports=(), on=None):
    return {"podSelector": on or {}, "egress": [{"to": peers, "ports": ports}], **DENY_OUT}


def host(grid, pod, family=0):
    return f"{grid.address(pod, family)}/{128 if family else 32}"


# Each is a list of namespaces and policies, or a function of the grid that gives one.
SETS = {
    "default_deny_with_one_way_through": [
        *((name, DENY) for name in "xy"),
        ("x", admit(spaces(Y) | pods(B), ports=[{"port": 80}, udp(80)], on=A)),
        ("y", let_out(spaces(X) | pods(A), on=B)),
    ],
    "named_ports_both_ways": [
        ("x", admit(ports=[{"port": "web-tcp"}])),
        ("y", let_out(spaces({}), ports=[{"port": "web-tcp"}, udp("web-udp")])),
    ],
    "exceptions_and_a_policy_that_allows_one_of_them": lambda grid: [
        ("x", admit(block("10.0.0.0/8", host(grid, "y/a"), host(grid, "y/b")))),
        ("x", admit(block(host(grid, "y/a")), on=A)),
    ],
    "no_policy": [],
    "allow_all": [("x", {"ingress": [{}], "egress": [{}], **DENY})],
    "deny_ingress": [("x", DENY_IN)],
    "deny_egress": [("x", DENY_OUT)],
    "deny_both_for_one_pod": [("x", pods(A) | DENY)],
    "types_left_out": [("x", pods(A)), ("y", {"egress": [{"to": [pods(A)]}]})],
    "rules_of_a_type_that_is_not_listed": [
        ("x", {"ingress": [{"from": [pods(A)]}], "egress": [{}], **DENY_OUT}),
        ("y", {"egress": [{"to": [pods(A)]}], **DENY_IN}),
    ],
    "from_own_namespace": [("x", admit(pods({})))],
    "from_pods": [("x", admit(pods(B), on=A))],
    "from_a_namespace": [("x", admit(spaces(Y)))],
    "from_all_namespaces": [("x", admit(spaces({}), on=A))],
    "from_namespace_and_pod": [("x", admit(spaces(Y) | pods(B)))],
    "from_namespace_or_pod": [("x", admit(spaces(Y), pods(B)))],
    "expressions_in_and_not_in": [
        ("x", admit(spaces(expression("ns", "NotIn", "x")) | pods(expression("pod", "In", "a", "b")), on=A))
    ],
    "expressions_on_existence": [
        ("x", admit(pods(expression("pod", "DoesNotExist")), on=expression("pod", "Exists"))),
        ("y", admit(spaces(expression("ns", "Exists") | Z), on=expression("absent", "DoesNotExist"))),
    ],
    "one_tcp_port": [("x", admit(ports=[{"port": 81}]))],
    "one_udp_port_from_pods": [("x", admit(spaces(Z), ports=[udp(80)]))],
    "a_protocol_without_a_port": [("x", admit(ports=[udp()])), ("y", let_out(ports=[{"protocol": "TCP"}]))],
    "sctp_opens_nothing_else": [("x", admit(ports=[{"protocol": "SCTP", "port": 80}]))],
    "port_ranges": [
        ("x", admit(ports=[{"port": 79, "endPort": 80}, udp(81) | {"endPort": 9000}])),
        ("y", let_out(ports=[{"port": 80, "endPort": 32767}])),
    ],
    "a_named_port_from_pods": [("x", admit(spaces(Y), ports=[udp("web-udp"), {"port": "absent"}]))],
    "two_rules": [
        ("x", {"ingress": [{"from": [pods(B)], "ports": [{"port": 80}]}, {"from": [spaces(Z)], "ports": [udp(81)]}]})
    ],
    "two_policies_add_up": [
        ("x", admit(spaces(Y), ports=[{"port": 80}])),
        ("x", admit(spaces(Z), on=A)),
        ("x", DENY_IN),
    ],
    "an_egress_policy_does_not_open_ingress": [
        ("x", DENY_IN),
        ("x", let_out(pods(A))),
        ("y", DENY_OUT),
        ("y", admit()),
    ],
    "from_the_vm": lambda grid: [
        ("x", admit(block(f"{grid.vm.addresses[0]}/32"), block(f"{grid.vm.addresses[1]}/128")))
    ],
    "from_anywhere_in_one_family": [("x", admit(block("0.0.0.0/0"))), ("y", admit(block("::/0")))],
    "from_anywhere_but": lambda grid: [
        ("x", admit(block("0.0.0.0/0", "10.0.0.0/8"), block("::/0", "fc00::/7"), on=A)),
        ("y", admit(block(str(ip_network(host(grid, "z/c", 1)).supernet(10)), host(grid, "z/c", 1)), on=B)),
    ],
    "to_pods": [("x", let_out(pods(B), on=A))],
    "to_all_namespaces": [("x", let_out(spaces({})))],
    "to_a_namespace_on_a_port": [("x", let_out(spaces(Y), ports=[{"port": 80}, udp(81)]))],
    "to_the_services_own_port": [
        ("x", let_out(block("0.0.0.0/0"), block("fd00:96::/108"), ports=[udp(SERVICE_PORT)], on=A))
    ],
    "to_a_named_port_anywhere": [("x", let_out(ports=[{"port": "web-tcp"}]))],
    "to_a_named_port_in_a_block": lambda grid: [
        ("x", let_out(block("10.0.0.0/8", host(grid, "y/a")), ports=[udp("web-udp")]))
    ],
    "to_the_outside_only": [("x", let_out(block("0.0.0.0/0", "10.0.0.0/8")))],
    "to_all_but_one_pod_and_one_host": lambda grid: [
        ("x", let_out(block("10.0.0.0/8", host(grid, "y/b")), block(host(grid, "z/a", 1)), on=A)),
        ("y", let_out(block("203.0.113.0/24", f"{OUTSIDE}/32"), on=A)),
    ],
    "to_cluster_ips_but_not_their_backends": [("x", let_out(block("10.96.0.0/16"), block("fd00:96::/108")))],
    "both_ends_must_agree": [("x", let_out(spaces(Y) | pods(A), spaces(Z))), ("y", admit(spaces(X) | pods(C)))],
}
ALL_OPEN = ("no_policy", "allow_all")


@pytest.fixture(scope="module", params=["shared", "namespace"])
def grid(request):
    with grid_under(PER_NAMESPACE * (request.param == "namespace")) as grid:
        yield grid


@pytest.mark.parametrize("name", SETS)
def test_each_cell_matches_the_evaluator(grid, name):
    grid.set_policies(SETS[name](grid) if callable(SETS[name]) else SETS[name])
    expected = grid.expected()
    assert set(expected.values()) == {True, name in ALL_OPEN}
    deadline = time.monotonic() + 60
    while wrong := grid.wrong(expected):
        assert time.monotonic() < deadline, f"{len(wrong)} of {len(expected)}: {sorted(wrong.items())[:30]}"
    assert grid.are_ready()
