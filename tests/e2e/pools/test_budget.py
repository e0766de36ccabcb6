"""The pools with the sizes that Kuryr ships."""

import json

import pytest
from support import policies, pools
from support.bindings import assert_traffic
from support.lab import NODES, kubectl, pod_ports, until
from support.pods import template

pytestmark = pytest.mark.slow


def test_two_nodes_absorb_a_burst_and_get_ports_ready_for_a_deployment_under_a_new_policy(pods, configure):
    configure("control", "[vif_pool]\nports_pool_min =")
    try:
        until(lambda: [pools.idle(pool) >= 110 for pool in pools.pools()] == [True, True], "the pools to fill", 600)
        warm = {port["id"] for port in pod_ports()}
        assert len(warm) <= 240
        names = {f"{node}-{number}": node for node in NODES for number in range(20)}
        for name, node in names.items():
            pods.create(name, node)
        running = [pods.running(name) for name in names]
        ports = {pods.interface(name)["port_id"] for name in names}
        assert len(ports) == len(names) and ports <= warm
        assert_traffic(running[0], running[-1])

        # The quota keeps the Deployment from creating its pods, which stay upcoming.
        pods.kubectl("create quota none --hard pods=0")
        until(lambda: pods.get("none", "quota").get("status", {}).get("hard"), "the quota to be in force")
        guard = {"podSelector": policies.labelled(role="db"), "ingress": [{}]}
        policies.apply(policies.document(pods.namespace, "db", guard))
        labels = {"role": "db"}
        pod = {"metadata": {"labels": labels}, "spec": template(node=None)}
        pods.apply("apps/v1", "Deployment", "db", {"replicas": 4, "selector": {"matchLabels": labels}, "template": pod})

        def ahead():
            return [pools.idle(pool) for pool in pools.pools() if pool["spec"].get("offer", {}).get("groups")]

        until(lambda: ahead() == [2, 2], "each node to have ports for half of the Deployment")
        assert not json.loads(kubectl(f"-n {pods.namespace} get pods -l role=db -o json"))["items"]
    finally:
        pods.kubectl("delete deployments,pods,networkpolicies --all --force --grace-period 0")
        pools.kuryrctl("drain")
