"""NetworkPolicies as pods, labels and Services change, with the results written out by hand."""

import json

import pytest
from support import policies, pools
from support.features import SHORT_GRACE_PERIOD
from support.lab import CONTROLLER, NODES, SERVICES, SHARE, ids, kubectl, neutron, sh, until
from support.pods import Host, Pods, RunningPing
from support.policies import BOTH_WAYS, SHARED_GROUPS, await_access, block, groups, labelled, start_server
from support.services import NO_LOAD_BALANCER, NODE_ADDRESSES, TRANSLATE, node, node_interface

pytestmark = pytest.mark.policy
WEB = [{"name": it.lower(), "port": 8080, "targetPort": 80, "protocol": it} for it in ("TCP", "UDP")]
FROM_CLIENT = [{"from": [{"podSelector": labelled(role="client")}]}]


@pytest.fixture
def policy(pods):
    return lambda name, **spec: policies.apply(policies.document(pods.namespace, name, spec))


@pytest.fixture
def other_namespace(pods):
    """A second namespace."""
    other = Pods(f"{pods.namespace}-abroad")
    kubectl(f"create namespace {other.namespace}")
    other.kubectl("wait --for create serviceaccount/default")
    yield other
    other.kubectl("delete pods --all --force --grace-period 0")
    kubectl(f"delete namespace {other.namespace} --ignore-not-found")


def server(pods, name, on="node1", ports=(), **labels):
    start_server(pods, name, on, ports, **labels)
    pods.kubectl(f"wait --for condition=Ready pod/{name} --timeout 90s")
    return pods.running(name)


def at(host, *ports):
    return [f"{address} {port}" for address in host.addresses for port in ports or [80]]


def frontend(services, name="web", **spec):
    return [f"{services.create(name, ports=WEB, **spec)['clusterIP']} 8080"]


def groups_of(pods, name):
    purposes = {group["id"]: purpose.split("/")[0] for purpose, group in groups().items()}
    port = neutron(f"ports/{pods.interface(name)['port_id']}")["port"]
    return sorted((purposes | {ids()["POD_SECURITY_GROUP"]: "usual"})[it] for it in port["security_groups"])


def is_applied(pods, name):
    return (pods.get(name, "kuryrnetworkpolicy") or {}).get("status", {}).get("applied")


def test_an_unlabelled_pod_is_not_matched_and_all_namespaces_exclude_the_outside(pods, services, policy, outside, undo):
    outside.spawn(undo, "probe", "exec /lab/guest/probe serve 80")
    bare, web, client = server(pods, "bare"), server(pods, "web", role="web"), server(pods, "client", role="client")
    inside = at(bare) + at(web) + frontend(services)
    await_access(client, inside + at(outside), [])
    policy(
        "out", podSelector=labelled(role="client"), policyTypes=["Egress"], egress=[{"to": [{"namespaceSelector": {}}]}]
    )
    policy("in", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    await_access(client, inside, at(outside))
    await_access(bare, at(client) + at(outside), at(web))


def test_directions_protocols_ranges_and_the_last_policy(pods, policy):
    web, client = server(pods, "web", role="web"), server(pods, "client", "node2", role="client")
    policy("guard", podSelector=labelled(role="web"), policyTypes=["Ingress"])
    await_access(client, [], at(web))
    await_access(web, at(client), [])
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    await_access(client, at(web, 80, 81), [])
    assert client.pings(web.addresses[0])
    for first, allowed, refused in (81, at(web, 81), at(web, 80)), (80, at(web, 80, 81), []):
        ports = [{"protocol": it, "port": first, "endPort": 82} for it in ("TCP", "UDP", "SCTP")]
        policy("guard", podSelector=labelled(role="web"), ingress=[{"ports": ports}])
        await_access(client, allowed, refused)
    acls = sh("control", "ovn-nbctl --db tcp:192.0.2.10:6641 --bare --columns match list acl")
    assert "sctp.dst >= 80 && sctp.dst <= 82" in acls
    pods.kubectl("delete networkpolicy guard")
    until(lambda: groups_of(pods, "web") == ["usual"], "the pod to be open again")
    until(lambda: client.pings(web.addresses[0]), "a ping")


def test_access_follows_labels_namespaces_and_selectors(pods, services, policy, other_namespace):
    web, client, far = server(pods, "web", role="web"), server(pods, "client", "node2"), server(other_namespace, "far")
    calls, friends = at(web) + frontend(services), {"namespaceSelector": labelled(team="friends")}
    policy("guard", ingress=[*FROM_CLIENT, {"from": [friends]}])
    for caller, change in (
        (client, f"-n {pods.namespace} pod client role"),
        (far, f"namespace {other_namespace.namespace} team"),
    ):
        kubectl(f"label {change}={'client' if caller is client else 'friends'}")
        await_access(caller, calls, [])
        kubectl(f"label {change}-")
        await_access(caller, [], calls)
    await_access(web, [], at(client))
    policy("guard", podSelector=labelled(role="web"), ingress=[{"from": [friends]}])
    await_access(web, at(client), [])
    await_access(client, [], calls)
    kubectl(f"label namespace {other_namespace.namespace} team=friends")
    await_access(far, calls, [])
    kubectl(f"delete namespace {other_namespace.namespace}")
    until(lambda: len(peers := [it for it in groups() if it.startswith("peers")]) == 1 and peers, "one peer group")
    (peers,) = (group["id"] for purpose, group in groups().items() if purpose.startswith("peers"))
    # A pool deletes the port only after the node has unplugged it, which may be after the namespace has gone.
    until(lambda: not neutron(f"ports?security_groups={peers}")["ports"], "the peer group to be empty")


def test_exceptions_belong_to_their_block(pods, policy):
    web, one, two, three = server(pods, "web", role="web"), *(pods.start(name) for name in ("one", "two", "three"))
    first, second, target = f"{one.addresses[0]}/32", f"{two.addresses[0]}/32", at(web)[:1]
    policy("most", podSelector=labelled(role="web"), ingress=[{"from": [block("10.244.0.0/16", first, second)]}])
    await_access(three, target, at(web)[1:])
    for caller in one, two:
        await_access(caller, [], target)
    policy("one", podSelector=labelled(role="web"), ingress=[{"from": [block(first)]}])
    await_access(one, target, [])
    await_access(two, [], target)


def test_a_port_name_is_resolved_in_each_pod(pods, policy):
    def named(number):
        return tuple({"name": it.lower(), "containerPort": number, "protocol": it} for it in ("TCP", "UDP"))

    names = [{"port": it.lower(), "protocol": it} for it in ("TCP", "UDP")]
    client, stranger = server(pods, "client", role="client"), pods.start("stranger")
    policy("in", podSelector=labelled(guarded="yes"), ingress=[{"ports": names}])
    policy("out", podSelector=labelled(role="client"), policyTypes=["Egress"], egress=[{"ports": names}])
    old, new = server(pods, "old", ports=named(80), guarded="yes"), server(pods, "new", ports=named(81), guarded="yes")
    unguarded = server(pods, "unguarded", ports=named(81))
    await_access(stranger, at(old, 80) + at(new, 81), at(old, 81) + at(new, 80))
    await_access(client, at(old, 80) + at(new, 81) + at(unguarded, 81), at(unguarded, 80))
    pods.kubectl("delete pod new unguarded")
    until(lambda: not any(purpose.endswith("/81") for purpose in groups()), "the groups for 81 to go")
    await_access(client, at(old, 80), at(old, 81))


def test_under_a_default_deny_a_service_passes_the_allowed_and_no_node_is_a_way_round(pods, services, policy):
    to_web = [
        {
            "to": [{"podSelector": labelled(role="web")}],
            "ports": [{"port": 80, "protocol": it["protocol"]} for it in WEB],
        }
    ]
    policy("deny", policyTypes=BOTH_WAYS)
    policy("in", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    policy("out", policyTypes=["Egress"], egress=to_web)
    published = tuple({"containerPort": 80, "hostPort": 18082, "protocol": it["protocol"]} for it in WEB)
    web, client = server(pods, "web", ports=published, role="web"), server(pods, "client", "node2", role="client")
    ports = [it | {"nodePort": 30880} for it in WEB]
    calls = [f"{services.create(type='NodePort', ports=ports)['clusterIP']} 8080"]
    await_access(client, calls, at(web, 81))
    await_access(web, calls, at(client))
    await_access(server(pods, "stranger"), [], calls + at(web))
    node_ports = [f"{NODE_ADDRESSES['node1'][0]} 18082", *(f"{NODE_ADDRESSES[name][0]} 30880" for name in NODES)]
    neighbour = Host("control", "", [])
    policy("subnet", podSelector=labelled(role="web"), ingress=[{"from": [block("10.244.0.0/16")]}])
    until(policies.are_applied, "the policy for the subnet")
    await_access(neighbour, [], node_ports)
    services.await_event("ClientHidden", "NodePort of Service")
    await_access(client, node_ports, [])
    policy("subnet", podSelector=labelled(role="web"), ingress=[{"from": [block("192.0.2.10/32")]}])
    # The `hostPort` shows the pod its clients, and so does every other way to the same port through the pod's own node.
    await_access(neighbour, node_ports[:2], node_ports[2:])
    policy("subnet", podSelector=labelled(role="web"), ingress=[{}])
    await_access(neighbour, node_ports, [])


@pools.WITH_AND_WITHOUT
def test_a_pod_made_with_its_policy_is_never_open(pods, pooled):
    target = server(pods, "target").addresses[0]
    for number in range(4):
        name = f"caged-{number}"
        script = f"while echo {pods.namespace}-{name} | socat -u - UDP:{target}:80; do sleep 0.01; done"
        metadata = {"namespace": pods.namespace, "name": name, "labels": {"role": name}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": policies.template(script)}
        cage = {"podSelector": labelled(role=name), "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 9}]}]}
        policies.apply(policies.document(pods.namespace, name, cage), pod)
        pods.running(name)
        assert groups_of(pods, name) == ["open-ingress", "rules"]
    assert not any(pods.namespace in token for token in policies.heard())
    pods.kubectl("delete networkpolicy caged-3")
    until(lambda: f"{pods.namespace}-caged-3" in policies.heard(), "the freed pod's datagram")


@pytest.mark.parametrize(
    ("quota", "flag"), [("security_group_rule", "--secgroup-rules`"), ("security_group", "--secgroups`")]
)
def test_a_quota_leaves_pods_tighter_and_the_event_says_what_to_raise(pods, services, policy, quota, flag):
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    path = f"quotas/{ids()['PROJECT']}"
    neutron(path, "PUT", {"quota": {quota: 1, "force": True}})
    try:
        # These need more security groups than the controller keeps spare.
        peers = [{"podSelector": labelled(role=role)} for role in ("one", "two", "three", "four", "five")]
        policy("first", podSelector=labelled(role="web"), ingress=[{"from": peers}])
        services.await_event("QuotaExceeded", flag)
        policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
        await_access(client, [], at(web))
        await_access(client, [], at(server(pods, "late", role="web")))
        assert flag in policies.check(f"{pods.namespace}/client", f"{pods.namespace}/web", "80").stdout
    finally:
        neutron(path, "PUT", {"quota": {quota: -1}})
    await_access(client, at(web) + at(pods.running("late")), [])
    until(policies.are_applied, "the policies to be applied")


def test_what_is_changed_by_hand_is_repaired_and_a_restart_writes_nothing(pods, policy, faults, configure):
    web, stranger = server(pods, "web", role="web"), pods.start("stranger")
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    await_access(stranger, [], at(web))
    until(lambda: groups().keys() >= SHARED_GROUPS and policies.are_applied(), "the spare groups")
    until(lambda: not any(groups()[f"spare-{n}"]["security_group_rules"] for n in (1, 2, 3, 4)), "them to be empty")
    pools.await_rest()
    CONTROLLER.systemctl("stop")
    faults.forget_requests()
    configure("control", f"{faults.CONTROLLER_CONF}[octavia_defaults]\ndrift_check_interval = 2")
    until(lambda: faults.answered("neutron GET /v2.0/security-groups?") > 6, "a few surveys")
    assert [call for call in faults.requests("neutron") if " GET " not in call] == []
    group = pods.get("guard", "kuryrnetworkpolicy")["status"]["securityGroupId"]
    rule = {"security_group_id": group, "direction": "ingress", "project_id": ids()["PROJECT"]}
    rule = neutron("security-group-rules", "POST", {"security_group_rule": rule})["security_group_rule"]["id"]
    until(lambda: rule not in json.dumps(groups()), "the rule to be removed")
    neutron(f"ports/{pods.only_port('web')['id']}", "PUT", {"port": {"security_groups": [ids()["POD_SECURITY_GROUP"]]}})
    CONTROLLER.restart()
    until(lambda: groups_of(pods, "web") == ["base", "open-egress", "rules"], "the port to be put back")
    await_access(stranger, [], at(web))


@pytest.mark.parametrize("call", ["POST /v2.0/security-group", "PUT /v2.0/security-groups", "PUT /v2.0/ports"])
def test_a_lost_reply_leaves_no_duplicate_and_no_gap(pods, policy, faults, configure, call):
    configure("control", faults.CONTROLLER_CONF + SHORT_GRACE_PERIOD)
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    faults.inject({"service": "neutron", "match": call, "action": "lose-reply", "times": 2})
    policy("guard", ingress=FROM_CLIENT)
    until(policies.are_applied, "the policy")
    await_access(web, [], at(client))
    await_access(client, at(web), [])
    count = len(SHARED_GROUPS) + 2
    until(lambda: json.dumps(neutron("security-groups?fields=description")).count("policy/") == count, "no duplicate")


def test_a_large_group_that_loses_its_rules_is_replaced(pods, policy):
    web, client = server(pods, "web", role="web"), pods.start("client")
    policy("guard", podSelector=labelled(role="web"), ingress=[{"ports": [{"port": port} for port in range(70, 90)]}])
    until(policies.are_applied, "the policy")
    old = pods.get("guard", "kuryrnetworkpolicy")["status"]["securityGroupId"]
    policy(
        "guard",
        podSelector=labelled(role="web"),
        ingress=[{"ports": [{"port": 81, "protocol": it["protocol"]} for it in WEB]}],
    )
    await_access(client, at(web, 81), at(web, 80))
    until(lambda: old not in json.dumps(groups()) and policies.are_applied(), "the old group to go")


def test_through_a_service_a_pod_reaches_just_the_backends_that_its_policies_allow(pods, services, policy):
    for name in "a", "b", "c":
        services.backend(name)
        pods.kubectl(f"label pod {name} kind={name}")
    client, address = server(pods, "client", "node2", role="client"), services.create()["clusterIP"]
    for name in "a", "b":
        egress = [{"to": [{"podSelector": labelled(kind=name)}]}]
        policy(name, podSelector=labelled(role="client"), policyTypes=["Egress"], egress=egress)
    until(policies.are_applied, "the policies")
    until(lambda: client.replies(address, times=25) == {"a", "b", "none"}, "two of the three backends to answer")
    assert pods.events("ServicePartlyAllowed") == []


def test_beside_kube_proxy_a_backend_admits_a_pod_by_its_label_through_the_service(pods, services, policy, undo):
    undo.callback(until, lambda: not node_interface("node2")["kubeProxy"], "kube-proxy to be missed")
    undo.callback(sh, "node2", "/lab/guest/kube-proxy stop")
    sh("node2", "/lab/guest/kube-proxy start")
    server(pods, "web", role="web")
    calls = [f"{services.create(metadata=NO_LOAD_BALANCER, ports=WEB)['clusterIP']} 8080"]
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    await_access(server(pods, "client", "node2", role="client"), calls, [])
    await_access(server(pods, "stranger", "node2"), [], calls)


def test_an_egress_block_decides_about_a_nodes_address(pods, policy):
    client = server(pods, "client", role="client")

    def reached():
        calls = (f"curl -ksm 2 https://{NODE_ADDRESSES[name][0]}:10250/" for name in NODES)
        return [client.attempt(call).returncode == 0 for call in calls]

    for peer, expected in (
        (block("192.0.2.12/32"), [False, True]),
        (block("10.0.0.0/8"), [False, False]),
        (block("0.0.0.0/0", "192.0.2.12/32"), [True, False]),
    ):
        policy("out", policyTypes=["Egress"], egress=[{"to": [peer], "ports": [{"port": 10250}]}])
        until(lambda expected=expected: reached() == expected, f"{peer} to hold")


def test_a_load_balancer_with_a_forbidden_backend_is_closed_and_says_so(pods, services, policy):
    client, _ = server(pods, "client", role="client"), server(pods, "good", role="web", kind="good")
    pods.kubectl(f"annotate pod client {TRANSLATE}=false")
    calls, egress = frontend(services), [{"to": [{"podSelector": labelled(kind="good")}]}]
    policy("out", podSelector=labelled(role="client"), policyTypes=["Egress"], egress=egress)
    until(policies.are_applied, "the policy")
    await_access(client, calls, [])
    server(pods, "bad", role="web")
    services.await_event("ServicePartlyAllowed", f"{pods.namespace}/web")
    await_access(client, [], calls)
    pods.delete("bad")
    await_access(client, calls, [])


def test_behind_kube_proxy_a_policy_fails_closed_and_says_so(pods, services, policy, undo, configure):
    configure("control", "[kubernetes]\nuse_kube_proxy = true")
    undo.callback(
        until, lambda: not any(node_interface(name)["kubeProxy"] for name in NODES), "kube-proxy to be missed"
    )
    for name in NODES:
        undo.callback(sh, name, "/lab/guest/kube-proxy stop")
        sh(name, "/lab/guest/kube-proxy start")
    until(lambda: all(node_interface(name)["kubeProxy"] for name in NODES), "kube-proxy to be noticed")
    web, calls = server(pods, "web", role="web"), frontend(services)
    strangers = [pods.start(name, name) for name in NODES]
    await_access(strangers[0], calls, [])
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    services.await_event("ClientHidden", "kube-proxy")
    for stranger in strangers:
        await_access(stranger, [], calls + at(web))
    await_access(server(pods, "client", "node2", role="client"), at(web), calls)
    asked = [(f"{pods.namespace}/web", "80"), (f"service/{pods.namespace}/web", "8080")]
    assert [policies.check(f"{pods.namespace}/client", *call).returncode for call in asked] == [0, 3]
    policy("guard", podSelector=labelled(role="web"), ingress=[{}])
    await_access(strangers[1], calls, [])


def test_the_check_names_the_policy_and_turning_policies_off_is_told(pods, services, policy, configure):
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    policy("guard", ingress=FROM_CLIENT)
    until(policies.are_applied, "the policy")
    names = [f"{pods.namespace}/{name}" for name in ("client", "web")]
    allowed, refused = policies.check(*names, "80"), policies.check(*names[::-1], "53/udp")
    assert (allowed.returncode, refused.returncode) == (0, 3)
    assert f"rule 1 of {pods.namespace}/guard" in allowed.stdout
    assert f"no rule of {pods.namespace}/guard" in refused.stdout
    assert "There is no pod default/absent" in policies.check("default/absent", names[0], "80").stderr
    configure("control", "[kubernetes]\nenabled_handlers = vif,service")
    services.await_event("PolicyNotEnforced", "enabled_handlers")
    await_access(web, at(client), [])
    until(lambda: not groups(), "the groups to go")
    until(lambda: "not enforced" in policies.check(*names[::-1], "80").stdout, "the check to tell")
    configure("control", "")
    await_access(web, [], at(client))


def test_the_python_kuryrs_group_is_kept_and_its_finalizers_let_go(pods, policy):
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    CONTROLLER.systemctl("stop")
    group = {
        "project_id": ids()["PROJECT"],
        "description": f"Kuryr-Kubernetes Network Policy {pods.namespace}/guard SG",
    }
    group = neutron("security-groups", "POST", {"security_group": group})["security_group"]["id"]
    neutron(f"ports/{pods.only_port('web')['id']}", "PUT", {"port": {"security_groups": [group]}})
    pods.kubectl("""patch kuryrport web --type merge -p '{"status": {"securityGroups": null}}'""")
    document = policies.document(pods.namespace, "guard", {"podSelector": labelled(role="web"), "ingress": FROM_CLIENT})
    document["metadata"]["finalizers"] = ["kuryr.openstack.org/networkpolicy-finalizer"]
    spec = {"podSelector": labelled(role="web"), "policyTypes": ["Ingress"], "ingressSgRules": [], "egressSgRules": []}
    old_object = {"apiVersion": "openstack.org/v1", "kind": "KuryrNetworkPolicy", "spec": spec}
    policies.apply(document, document | old_object | {"status": {"securityGroupId": group, "securityGroupRules": []}})
    CONTROLLER.restart()
    await_access(client, at(web), [])
    until(lambda: "finalizers" not in pods.get("guard", "networkpolicy")["metadata"], "the finalizer to go")
    assert " group=policy/rules/" in neutron(f"security-groups/{group}")["security_group"]["description"]
    assert group in pods.only_port("web")["security_groups"]


def test_an_isolated_pod_admits_its_own_node_and_no_other(pods, policy):
    web = server(pods, "web", role="web")
    await_access(node("node2"), at(web), [])
    policy("deny")
    await_access(node("node2"), [], at(web))
    await_access(node("node1"), at(web), [])
    node_interfaces = [json.loads(kubectl(f"get kuryrnode {name} -o json"))["spec"]["uplink"] for name in NODES]
    own, other = (it["subnets"][0]["address"] for it in node_interfaces)
    assert [policies.check(it, f"{pods.namespace}/web", "80").returncode for it in ("node", own, other)] == [0, 0, 3]
    policy("node2", ingress=[{"from": [block(f"{other}/32")]}])
    await_access(node("node2"), at(web)[:1], at(web)[1:])


def test_a_policy_for_one_direction_keeps_the_limits_of_pod_security_groups(pods, policy, create, configure):
    near, far = server(pods, "near"), server(pods, "far", "node2")
    group = create("security_group", name="limited")
    for rule in group["security_group_rules"]:
        neutron(f"security-group-rules/{rule['id']}", "DELETE")
    for direction in "ingress", "egress":
        rule = {"direction": direction, "remote_ip_prefix": f"{near.addresses[0]}/32"}
        owner = {"security_group_id": group["id"], "project_id": group["project_id"]}
        neutron("security-group-rules", "POST", {"security_group_rule": rule | owner})
    # A policy for both directions keeps these two out of pod_security_groups.
    others = {"matchExpressions": [{"key": "role", "operator": "DoesNotExist"}]}
    policy("open", podSelector=others, policyTypes=BOTH_WAYS, ingress=[{}], egress=[{}])
    until(policies.are_applied, "the policy")
    configure("control", "[neutron_defaults]\npod_security_groups = limited")
    policy("in", podSelector=labelled(role="in"), policyTypes=["Ingress"])
    policy("out", podSelector=labelled(role="out"), policyTypes=["Egress"])
    start_server(pods, "out", role="out")
    caller, callee = server(pods, "in", role="in"), pods.running("out")
    await_access(caller, at(near)[:1], at(far))
    await_access(near, at(callee)[:1], at(caller))
    await_access(far, [], at(callee))


def test_a_policy_does_not_lift_a_limit_that_has_just_been_set(pods, policy, create, configure):
    group = create("security_group", name="limited")
    owner = {"security_group_id": group["id"], "project_id": group["project_id"]}
    rule = neutron("security-group-rules", "POST", {"security_group_rule": {"direction": "ingress"} | owner})
    slowly = "[neutron_defaults]\npod_security_groups = limited\n[octavia_defaults]\ndrift_check_interval = 3600"
    configure("control", slowly)
    web, client = server(pods, "web", role="web"), server(pods, "client")
    await_access(client, at(web)[:1], [])
    neutron(f"security-group-rules/{rule['security_group_rule']['id']}", "DELETE")
    await_access(client, [], at(web))
    policy("out", podSelector=labelled(role="web"), policyTypes=["Egress"], egress=[{}])
    until(policies.are_applied, "the policy")
    assert groups()["open-ingress"]["security_group_rules"] == []
    await_access(client, [], at(web))


def test_a_pod_is_closed_before_its_peers_have_joined_and_none_is_cut_off(pods, policy, faults, other_namespace):
    web, stranger = server(pods, "web", role="web"), other_namespace.start("stranger")
    names = [f"client-{number}" for number in range(4)]
    for name in names:
        start_server(pods, name, role="client")
    clients = [pods.running(name) for name in names]
    stuck = "|".join(pods.interface(name)["port_id"] for name in names)
    faults.inject({"service": "neutron", "match": f"PUT /v2.0/ports/({stuck})", "action": "status", "status": 503})
    with RunningPing(clients[0], web.addresses[0]):
        policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
        await_access(stranger, [], at(web))
        for client in clients:
            await_access(client, at(web), [])
        assert not policies.are_applied()
        faults.inject()
        until(policies.are_applied, "the peers to join")
    assert groups_of(pods, "web") == ["base", "open-egress", "rules"]
    await_access(clients[-1], at(web), [])


def test_hundreds_of_policies_hold_up_no_other_namespace(pods, services, policy, faults, other_namespace):
    web, client, stranger = (server(pods, name, role=name) for name in ("web", "client", "stranger"))
    # This delay leaves each new group with Neutron's default rules, which allow all egress, for a while.
    faults.inject({"service": "neutron", "match": "DELETE /v2.0/security-group-rules", "action": "delay", "seconds": 3})
    spec = {"podSelector": labelled(role="none"), "ingress": [{}]}
    policies.apply(*(policies.document(other_namespace.namespace, f"p{number}", spec) for number in range(300)))
    until(lambda: faults.requests("neutron DELETE /v2.0/security-group-rules"), "the crowd's first group")
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    await_access(stranger, [], at(web))
    await_access(client, at(web) + frontend(services), [])
    assert sum(purpose.startswith("rules/") for purpose in groups()) < 150
    other_namespace.kubectl(
        f"delete --raw /apis/networking.k8s.io/v1/namespaces/{other_namespace.namespace}/networkpolicies"
    )


def test_the_namespace_that_has_used_up_the_groups_makes_room(pods, policy, configure, undo, other_namespace):
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    until(lambda: groups().keys() == SHARED_GROUPS, "the shared groups")
    path = f"quotas/{ids()['PROJECT']}"
    used = neutron(f"{path}/details")["quota"]["security_group"]["used"]
    undo.callback(neutron, path, "PUT", {"quota": {"security_group": -1}})
    neutron(path, "PUT", {"quota": {"security_group": used + 5}})
    configure("control", "")
    peers = [{"podSelector": labelled(number=str(number))} for number in range(20)]
    policies.apply(policies.document(other_namespace.namespace, "many", {"ingress": [{"from": peers}]}))
    assert "--secgroups`" in other_namespace.event("PolicyNotInFull")
    until(lambda: len(groups()) == len(SHARED_GROUPS) + 5 and "spare-4" not in groups(), "the quota to be used up")
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    until(lambda: is_applied(pods, "guard"), "the modest policy")
    await_access(client, at(web), [])
    assert not is_applied(other_namespace, "many")


def test_a_peer_group_outlasts_the_rules_that_name_it_and_its_deletion_holds_up_no_policy(pods, policy, faults):
    web, client = server(pods, "web", role="web"), server(pods, "client", role="client")
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    until(policies.are_applied, "the policy")
    by_kind = {purpose.split("/")[0]: group["id"] for purpose, group in groups().items()}
    own, peers = (f"DELETE /v2.0/security-groups/{by_kind[kind]}" for kind in ("rules", "peers"))
    faults.inject(
        {"service": "neutron", "match": own, "action": "delay", "seconds": 3},
        {"service": "neutron", "match": peers, "action": "hang"},
    )
    pods.kubectl("delete networkpolicy guard")
    until(lambda: faults.requests(f"neutron {peers}"), "the peer group's turn")
    calls = (SHARE / "requests.log").read_text()
    assert calls.index(f"done neutron {own}") < calls.index(f"neutron {peers}")
    policy("guard", podSelector=labelled(role="web"), ingress=FROM_CLIENT)
    until(policies.are_applied, "the policy")
    assert by_kind["peers"] not in json.dumps(pods.get("guard", "kuryrnetworkpolicy")["status"]["groups"])
    await_access(client, at(web), [])
    faults.inject()
    # That ends the call which hangs.
    CONTROLLER.restart()


def test_a_policy_restricts_running_pods_while_neutron_is_down(pods, services, policy):
    web, client = server(pods, "web", role="web"), server(pods, "client", "node2", role="client")
    stranger, cluster_ip = server(pods, "stranger", role="stranger"), frontend(services, metadata=NO_LOAD_BALANCER)
    await_access(stranger, at(web, 80, 81) + cluster_ip, [])
    guard = {"podSelector": labelled(role="web"), "policyTypes": BOTH_WAYS}
    on_port_80 = [{"port": 80, "protocol": it} for it in ("TCP", "UDP")]
    sh("control", "systemctl stop neutron")
    try:
        to_client = [{"to": FROM_CLIENT[0]["from"]}]
        policy("guard", **guard, ingress=[{**FROM_CLIENT[0], "ports": on_port_80}], egress=to_client)
        await_access(stranger, at(client), at(web, 80, 81) + cluster_ip, filtered=True)
        await_access(client, at(web) + cluster_ip, at(web, 81), filtered=True)
        await_access(web, at(client), at(stranger), filtered=True)
        await_access(node("node1"), at(web, 80, 81), [], filtered=True)
        assert policies.filtered_pods() == ["web"]

        pods.kubectl("label --overwrite pod/stranger role=client")
        await_access(stranger, at(web), at(web, 81), filtered=True)

        # A filter that no daemon renews ends by itself, and a daemon that starts writes it again.
        SERVICES["node1"].systemctl("stop")
        until(lambda: "ipv4" not in web.run("nft list set inet kuryr_temporary_filter filtered"), "the filter to end")
        await_access(client, at(web, 80, 81), [], filtered=True)
        SERVICES["node1"].restart()
        await_access(client, at(web), at(web, 81), filtered=True)
        assert "Temporary filter" in sh("control", f"kuryrctl explain pod {pods.namespace}/web || true")

        # A daemon removes the filter that an earlier one has left.
        SERVICES["node1"].systemctl("stop")
        pods.kubectl("label --overwrite pod/web role=none")
        until(lambda: not policies.filtered_pods(), "the controller to lift the filter")
        SERVICES["node1"].restart()
        until(lambda: "kuryr_temporary_filter" not in web.run("nft list tables"), "the table to go")
        pods.kubectl("label --overwrite pod/web role=web")
    finally:
        sh("control", "systemctl start neutron")
        SERVICES["node1"].restart()
    until(policies.are_applied, "the policy to be applied", 180)
    until(lambda: "kuryr_temporary_filter" not in web.run("nft list tables"), "the table to go")
    await_access(client, at(web), at(web, 81))


def test_a_new_policy_with_a_few_dozen_rules_interrupts_no_traffic_that_it_allows(pods, policy):
    web, client = server(pods, "web"), server(pods, "client", role="client")
    blocks = [block("192.0.2.0/24"), *(block(f"198.51.100.{2 * n}/32") for n in range(20))]
    with RunningPing(client, web.addresses[0]):
        egress = [{"to": [*blocks, {"podSelector": {}}]}]
        policy("out", podSelector=labelled(role="client"), policyTypes=["Egress"], egress=egress)
        until(policies.are_applied, "the policy to be applied")
