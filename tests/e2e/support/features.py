"""The controller's settings, and the state that the cluster comes to rest in under them.

Tests run in the configuration that Kuryr ships. The marker `without` turns features off for a test that cannot make
its point otherwise.
"""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from functools import cache

from support import policies, pools
from support.lab import CONF, CONTROLLER, NODES, at_once, attempt, ids, kubectl, kuryrctl, neutron, sh, until, write
from support.leaks import await_no_leak, has_octavia
from support.pods import Pods
from support.services import Services, load_balancers, node_interface, vip_ports

FEATURES = ("pools", "services", "policies")
SHORT_GRACE_PERIOD = "[collector]\ngrace_period = 2\n"
TURNED_OFF = re.compile(r"(?s)# A test has turned these off\.\n.*?# Here the lab's own settings begin\.\n")


def all_but(*off: str) -> str:
    """Returns the lines of kuryr.conf that turn these features off and the others on."""
    assert set(off) <= set(FEATURES), f"{off} must be among {FEATURES}"
    has_pools, has_services, has_policies = (feature not in off for feature in FEATURES)
    handlers = ["vif", "ingress"] + ["service"] * has_services + ["policy"] * has_policies
    return f"""[kubernetes]
enabled_handlers = {",".join(handlers)}
vif_pool_driver = {"neutron" if has_pools else "noop"}
connect_nodes = {str(has_services).lower()}
pod_security_groups_driver = {"policy" if has_policies else "default"}
"""


def read_conf() -> str:
    return sh("control", f"cat {CONF}") + "\n"


def turn_off(features: Collection[str]) -> None:
    """Turns these features off, and turns those that an earlier call turned off on again."""
    before = read_conf()
    lines = f"# A test has turned these off.\n{all_but(*features)}# Here the lab's own settings begin.\n"
    after = (lines if features else "") + TURNED_OFF.sub("", before)
    if after != before:
        write("control", CONF, after)
        CONTROLLER.restart()


@contextlib.contextmanager
def controller_settings(text: str) -> Iterator[None]:
    """Adds to kuryr.conf for longer than one test. The fixture `configure` does so for a single test."""
    lines = f"\n{text.strip()}\n" if text else ""

    def apply(conf: str) -> None:
        write("control", CONF, conf)
        CONTROLLER.restart()

    await_steady_state()
    apply(read_conf() + lines)
    try:
        await_steady_state()
        yield
    finally:
        apply(read_conf().replace(lines, ""))
    await_steady_state()
    await_no_leak()


@cache
def _effective_options(_conf: str) -> dict[str, str]:
    return {it["option"]: it["value"] for it in kuryrctl("config check")[1]["settings"]}


def effective_options() -> dict[str, str]:
    return _effective_options(read_conf())


def keeps_default_pools(options: dict[str, str]) -> bool:
    return (options["vif_pool_driver"], options["pod_subnets_driver"]) == ("neutron", "default")


def remove_other_pools() -> None:
    """Deletes the pools that a test's subnets and security groups have caused, which would linger for five minutes."""
    keep_default = keeps_default_pools(effective_options())

    def is_default(pool: dict) -> bool:
        network = pool["spec"]["network"]
        subnets = {subnet["id"] for subnet in network["subnets"]}
        is_on_pod_subnets = subnets == {ids()["POD_SUBNET"], ids()["POD_SUBNET_V6"]}
        return is_on_pod_subnets and network["securityGroups"] == [ids()["POD_SECURITY_GROUP"]]

    def others() -> list[str]:
        return [it["metadata"]["name"] for it in pools.pools() if not (keep_default and is_default(it))]

    if names := others():
        kubectl(f"delete kuryrportpools {' '.join(names)} --wait=false --ignore-not-found")
        until(lambda: not others(), "the test's pools to go", 180)


def await_steady_state() -> None:
    """Waits until each feature that is on has all that it keeps at rest, and each that is off has left nothing."""
    options = effective_options()
    handlers, connects_nodes = options["enabled_handlers"].split(","), options["connect_nodes"] == "true"
    waits = [
        _await_default_pools if keeps_default_pools(options) else _await_no_pools,
        _await_connected_nodes if connects_nodes else _await_disconnected_nodes,
        _await_api_load_balancer if "service" in handlers else _remove_load_balancers,
    ]
    if "policy" not in handlers:
        waits.append(_await_no_policy_groups)
    elif connects_nodes:
        waits.append(_await_shared_policy_groups)
    at_once(*waits)


def _await_no_pools() -> None:
    until(lambda: not pools.pools(), "the pools to go", 180)


def _await_api_load_balancer() -> None:
    if has_octavia():
        Services(Pods("default")).settled("kubernetes")


def _await_shared_policy_groups() -> None:
    until(lambda: policies.groups().keys() >= policies.SHARED_GROUPS, "the shared security groups")


def _await_no_policy_groups() -> None:
    until(lambda: not policies.groups(), "the policies' security groups to go")
    until(lambda: not kubectl("get kuryrnetworkpolicies,kuryrsecuritygroups -A -o name"), "their objects to go")


def _await_default_pools() -> None:
    def are_full() -> bool:
        found = pools.pools()
        if any("request" in pool["spec"] for pool in found):
            pools.kuryrctl("reset")
            return False
        nodes = sorted(pool["spec"]["nodeName"] for pool in found if pool["spec"]["nodeName"] in NODES)
        return nodes == list(NODES) and all(map(pools.is_settled, found))

    until(are_full, "each node to have one full pool", 180)


def _await_connected_nodes() -> None:
    for name in NODES:
        until(lambda name=name: node_interface(name).get("port"), f"the port of {name}")
        until(lambda name=name: attempt(name, "grep portmap /etc/cni/net.d/*").stdout, f"{name} to chain portmap")


def _await_disconnected_nodes() -> None:
    state = "ip -o link; ip rule; ip -6 rule; nft list tables; ovs-vsctl list-ports br-int; cat /etc/cni/net.d/*"
    traces = f"({state}) | grep -E 'kuryr0|lookup 107|inet kuryr|portmap' || true"
    until(lambda: not any(sh(name, traces) for name in NODES), "the nodes to leave the pod network")
    until(lambda: not neutron("ports?device_owner=compute:kuryr-node")["ports"], "the nodes' ports to go")
    until(lambda: not neutron("security-groups?name=kuryr-nodes")["security_groups"], "their security group to go")


def _remove_load_balancers() -> None:
    """A controller without the handler keeps a load balancer until its KuryrLoadBalancer is deleted."""
    if json.loads(kubectl("get kuryrloadbalancers -A -o json"))["items"]:
        kubectl("delete kuryrloadbalancers -A --all")
        left = load_balancers() + vip_ports()
        assert not left, left
