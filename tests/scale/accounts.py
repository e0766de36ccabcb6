"""Compares the pods, the KuryrPorts, the pools and the workloads with what OpenStack holds."""

import json

from scale import objects
from scale.cloud import Cloud
from scale.common import Json
from scale.kube import KURYR, METADATA_ONLY, Kube
from scale.nodes import Assignment
from scale.workloads import Workload

ANNOTATION = "kuryr.openstack.org/interfaces"


async def discrepancies(kube: Kube, ports: dict[str, Json], started: dict[str, tuple[str, Assignment]]) -> list[str]:
    """`started` has, by pod name, the node and the port with which the pod began to run."""
    recorded = {item["metadata"]["name"]: objects.port_of(item) async for item in kube.items(f"{KURYR}/kuryrports")}
    annotations = {
        item["metadata"]["name"]: item["metadata"]["annotations"].get(ANNOTATION, "{}")
        async for item in kube.items("/api/v1/pods", METADATA_ONLY)
    }
    found = [f"the KuryrPort {name} has no pod" for name in recorded.keys() - started.keys()]
    users: dict[str, str] = {}
    for name, (node, given) in started.items():
        if (other := users.setdefault(given.port, name)) != name:
            found.append(f"{name} and {other} share the port {given.port}")
        if recorded.get(name) != (given.port, given.address):
            found.append(f"{name} started with the port {given.port}, but its KuryrPort has {recorded.get(name)}")
        if json.loads(annotations.get(name, "{}")).get("eth0", {}).get("port_id") != given.port:
            found.append(f"the annotation of {name} does not name its port {given.port}")
        if not (port := ports.get(given.port)):
            found.append(f"Neutron has no port {given.port}, which {name} uses")
        elif (port["binding:host_id"], port["fixed_ips"][0]["ip_address"]) != (node, given.address):
            found.append(f"in Neutron the port {given.port} of {name} is not {given.address} on {node}")
    pooled: set[str] = set()
    async for pool in kube.items(f"{KURYR}/kuryrportpools"):
        listed = set(pool["spec"].get("ports", {}))
        found += [f"the port {key} is in two pools" for key in listed & pooled]
        pooled |= listed
    found += [f"Neutron has no port {key}, which a pool lists" for key in pooled - ports.keys()]
    return found + [f"no pod or pool has the port {key}" for key in ports.keys() - users.keys() - pooled]


def of_workloads(cloud: Cloud, workloads: list[Workload], started: dict[str, tuple[str, Assignment]]) -> list[str]:
    """Each has a load balancer with its pods as the members, and its pods are in its policy's group if it has one."""
    balancers = {it["name"]: it["pools"] for it in cloud.octavia.balancers.rows.values()}
    groups, ports, found = cloud.neutron.groups.table.rows, cloud.neutron.ports.rows, []
    for workload in workloads:
        name, given = f"{workload.namespace}/{workload.name}", [started[pod][1] for pod in workload.pods]
        members = [it["address"] for pool in balancers.get(name, ()) for it in cloud.octavia.members_of(pool["id"])]
        if sorted(members) != sorted(it.address for it in given):
            found.append(f"{name} has the members {members}")
        own = f"sg/{workload.namespace}-{workload.name}"
        for port in (ports[it.port] for it in given if it.port in ports):
            names = [groups[key]["name"] for key in port["security_groups"]]
            if (own in names) != workload.is_isolated:
                found.append(f"the port {port['id']} of {name} is in {names}")
    return found
