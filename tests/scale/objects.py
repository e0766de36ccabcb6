"""The Kubernetes objects of the simulated cluster, about as large as real ones."""

import ipaddress
import uuid

from scale.common import Json

IMAGE = "registry.example/shop/web:1.42.7"


def app(name: str) -> Json:
    return {"podSelector": {"matchLabels": {"app.kubernetes.io/name": name}}}


def pod(name: str, node: str, app: str = "web") -> Json:
    probe = {"httpGet": {"path": "/healthz", "port": "http"}, "initialDelaySeconds": 5, "periodSeconds": 10}
    container = {
        "name": "web",
        "image": IMAGE,
        "args": ["--listen=:8080", "--log-format=json"],
        "env": [{"name": f"SHOP_SETTING_{n}", "value": f"https://backend-{n}.shop.example/v1"} for n in range(8)],
        "ports": [{"name": "http", "containerPort": 8080}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "livenessProbe": probe,
        "readinessProbe": probe,
    }
    labels = {"app.kubernetes.io/name": app, "app.kubernetes.io/part-of": "shop", "pod-template-hash": "7c5ddbdf54"}
    return {
        "metadata": {"name": name, "labels": labels, "annotations": {"prometheus.io/scrape": "true"}},
        "spec": {"nodeName": node, "containers": [container]},
    }


def running(address: str, now: str) -> Json:
    conditions = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    container = {
        "name": "web",
        "image": IMAGE,
        "imageID": f"{IMAGE}@sha256:{'5e' * 32}",
        "containerID": f"containerd://{'c7' * 32}",
        "ready": True,
        "started": True,
        "restartCount": 0,
        "state": {"running": {"startedAt": now}},
    }
    status = {
        "phase": "Running",
        "podIP": address,
        "podIPs": [{"ip": address}],
        "startTime": now,
        "conditions": [{"type": kind, "status": "True", "lastTransitionTime": now} for kind in conditions],
        "containerStatuses": [container],
    }
    return {"status": status}


def service(name: str) -> Json:
    ports = [{"name": "http", "port": 80, "targetPort": 8080}]
    return {"metadata": {"name": name}, "spec": {"selector": app(name)["podSelector"]["matchLabels"], "ports": ports}}


def endpoint_slice(namespace: str, name: str, pods: dict[str, tuple[str, str]]) -> Json:
    """`pods` has the node and the address of each pod, by its name."""
    manager = {"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"}
    endpoints = [
        {
            "addresses": [address],
            "conditions": {"ready": True, "serving": True, "terminating": False},
            "nodeName": node,
            "targetRef": {
                "kind": "Pod",
                "namespace": namespace,
                "name": pod,
                "uid": str(uuid.uuid5(uuid.NAMESPACE_DNS, pod)),
            },
        }
        for pod, (node, address) in pods.items()
    ]
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name, **manager}},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": endpoints,
    }


def ready_node(name: str, number: int) -> Json:
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    status = {
        "addresses": [{"type": "InternalIP", "address": str(ipaddress.IPv4Address("198.18.0.1") + number)}],
        "conditions": [{"type": "Ready", "status": "True"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    return {"metadata": {"name": name, "labels": labels}, "status": status}


def kuryr_node(name: str, node_uid: str) -> Json:
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}
    return {
        "apiVersion": "openstack.org/v1",
        "kind": "KuryrNode",
        "metadata": {"name": name, "ownerReferences": [owner]},
    }


def port_of(kuryr_port: Json) -> tuple[str, str] | None:
    """The port's id and address, once the KuryrPort has them."""
    if not (interface := kuryr_port.get("status", {}).get("vifs", {}).get("eth0")):
        return None
    data = "versioned_object.data"
    vif = interface["vif"][data]
    subnet = vif["network"][data]["subnets"][data]["objects"][0][data]
    return vif["id"], subnet["ips"][data]["objects"][0][data]["address"]
