"""Services that cloud-provider-openstack has served. The test makes its load balancers, names and statuses by hand."""

import json

import pytest
from support.lab import CONTROLLER, ids, kuryrctl, neutron, octavia, until
from support.published import PREFIX, annotations, floating_ip, forwarding_address

pytestmark = pytest.mark.published
FINALIZER = "service.kubernetes.io/load-balancer-cleanup"


def old_load_balancer(services, name, ports, tags=()):
    """Its members are the pod itself, so that it answers while the controller is stopped."""
    member = {"address": services.pods.running("one").addresses[0], "protocol_port": 8080}
    pool = {"protocol": "TCP", "lb_algorithm": "SOURCE_IP_PORT", "members": [member]}
    fields = {
        "name": f"kube_service_prod_{services.pods.namespace}_{name}",
        "tags": [f"kube_service_prod_{services.pods.namespace}_{it}" for it in (name, *tags)],
        "project_id": ids()["PROJECT"],
        "vip_subnet_id": ids()["SERVICE_SUBNET"],
        "listeners": [
            {"protocol": "TCP", "protocol_port": it, "default_pool": {**pool, "name": str(it)}} for it in ports
        ],
    }
    return octavia("loadbalancers", "POST", {"loadbalancer": fields})["loadbalancer"]


def attach(balancer, description):
    until(
        lambda: octavia(f"loadbalancers/{balancer['id']}")["loadbalancer"]["provisioning_status"] == "ACTIVE", "Octavia"
    )
    fields = {
        "floating_network_id": ids()["PUBLIC_NETWORK"],
        "project_id": ids()["PROJECT"],
        "description": description,
    }
    made = neutron("floatingips", "POST", {"floatingip": {**fields, "port_id": balancer["vip_port_id"]}})
    return made["floatingip"]["floating_ip_address"]


def served(services, name, port, balancer, address, **spec):
    metadata = annotations(load_balancer_id=balancer["id"], load_balancer_address=address) | {"finalizers": [FINALIZER]}
    services.create(
        name,
        metadata,
        type="LoadBalancer",
        selector={"role": "web"},
        ports=[{"port": port, "targetPort": 8080}],
        **spec,
    )
    status = json.dumps({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}})
    services.pods.kubectl(f"patch service {name} --subresource status --type merge --patch-file /dev/stdin", status)


def forecast():
    return {it["object"].split("/")[1]: it for it in kuryrctl("migrate check")[1]["moves"]}


def test_each_service_keeps_its_floating_ip_as_migrate_check_says(pods, services, outside, configure):
    services.backend("one")
    shared, single = old_load_balancer(services, "mail", [25, 143], ["post"]), old_load_balancer(services, "web", [80])
    allocated = attach(shared, f"Floating IP for Kubernetes external service {pods.namespace}/mail from cluster prod")
    provided = attach(single, "")
    calls = {"mail": (allocated, 25), "post": (allocated, 143), "web": (provided, 80)}
    try:
        CONTROLLER.systemctl("stop")
        served(services, "mail", 25, shared, allocated)
        served(services, "post", 143, shared, allocated)
        served(services, "web", 80, single, provided, loadBalancerIP=provided)
        CONTROLLER.restart()
        for name, (address, port) in calls.items():
            outside.await_replies({"one"}, address, port)
            until(lambda it=name: services.status(it).get("members"), f"the load balancer of {name}")
            assert "cloud_provider_cluster_name = prod" in forecast()[name]["effect"]
        services.await_event("NoFloatingIP", "kuryrctl migrate check")
        assert [floating_ip(it)["port_id"] for it in (allocated, provided)] == [
            it["vip_port_id"] for it in (shared, single)
        ]

        configure("control", "[octavia_defaults]\ncloud_provider_cluster_name = staging", restart=False)
        assert [forecast()[name]["keeps_address"] for name in ("mail", "web")] == [False, False]
        configure("control", "[octavia_defaults]\ncloud_provider_cluster_name = prod", restart=False)
        for name, move in forecast().items():
            assert move["keeps_address"] and calls[name][0] in move["effect"]
        CONTROLLER.restart()
        until(lambda: FINALIZER not in pods.kubectl("get services -o yaml"), "the Services to move over")
    finally:
        for balancer in shared, single:
            octavia(f"loadbalancers/{balancer['id']}?cascade=true", "DELETE")
    until(lambda: "kube_service" not in str(octavia("loadbalancers")), "the old load balancers to go")
    for name, (address, port) in calls.items():
        assert (services.ingress(name), outside.replies(address, port, times=4)) == ([address], {"one"})
        assert pods.get(name, "service")["metadata"]["annotations"][f"{PREFIX}load-balancer-address"] == address
    assert forwarding_address("node2") in str(services.settled("mail")["members"])

    services.clear()
    assert floating_ip(allocated) is None
    neutron(f"floatingips/{floating_ip(provided)['id']}", "DELETE")
