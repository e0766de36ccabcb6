"""Throughput out of a VM: through a VLAN subport, and through an overlay on the VM's own port."""

import json

from contestants import Json, Lab, Measured, fresh_lab

SECONDS = 10
MIXED = ("vif_pool_driver = multi_pool", "[vif_pool]", "vif_pool_mapping = neutron-vif:noop,nested-vlan:noop")


def field(lab: Lab, subject: str, path: str) -> str:
    return lab.run("lab", "kubectl", "get", subject, f"--output=jsonpath={{{path}}}")


def create_pod(lab: Lab, name: str, node: str) -> None:
    placement = f"--overrides={json.dumps({'spec': {'nodeName': node}})}"
    lab.run("lab", "kubectl", "run", name, "--image=lab.test/tools:1", placement, "--command", "--", "iperf3", "-s")


def pid_of(lab: Lab, pod: str, node: str) -> str:
    container = field(lab, f"pod/{pod}", ".status.containerStatuses[0].containerID").split("//")[1]
    return lab.on(node, "cat", f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/init.pid")


def in_server(lab: Lab, *command: str) -> None:
    lab.on("node2", "nsenter", "--net", "--target", pid_of(lab, "server", "node2"), *command)


def start_subport(lab: Lab, server: str) -> tuple[str, str]:
    """Returns the caller's network namespace in the guest and the address to call, as does `start_overlay`."""
    lab.on("nested", "systemctl", "start", "kuryr-daemon")
    create_pod(lab, "client", "nested")
    lab.run("lab", "kubectl", "wait", "--for=condition=Ready", "pod/client", "--timeout=240s")
    lab.on("nested", "ip", "netns", "attach", "client", pid_of(lab, "client", "nested"))
    return "client", server


def start_overlay(lab: Lab, server: str) -> tuple[str, str]:
    guest = field(lab, "node/nested", ".status.addresses[0].address")
    lab.on("nested", "/lab/guest/overlay", "1", server)
    in_server(lab, "/lab/guest/overlay", "2", guest)
    lab.on("node2", "ip", "netns", "exec", "overlay", "iperf3", "--server", "--daemon")
    return "overlay", "172.31.2.2"


def stream(lab: Lab, namespace: str, address: str) -> Json:
    inside = ("nested", "ip", "netns", "exec", namespace)
    lab.on(*inside, "ping", "-c", "1", "-w", "30", address)
    figures = lab.measure("quiet")
    for key, options in ("out_mbit_s", []), ("in_mbit_s", ["--reverse"]):
        report = json.loads(lab.on(*inside, "iperf3", "--json", "-c", address, f"--time={SECONDS}", "-O1", *options))
        figures[key] = round(report["end"]["sum_received"]["bits_per_second"] / 1e6, 1)
    return figures | {"mss": report["start"]["tcp_mss_default"]}


def throughput(parts: set[str], rounds: int) -> Measured:
    starters = {"nested-vlan": start_subport, "vxlan": start_overlay}
    if not parts & starters.keys():
        return
    with fresh_lab("a nested node", extras=True) as lab:
        lab.deploy(pools=False)
        if "nested-vlan" in parts:
            lab.reconfigure(*MIXED)
        lab.run("lab", "qemu", "start", "nested")
        create_pod(lab, "server", "node2")
        lab.run("lab", "kubectl", "wait", "--for=condition=Ready", "pod/server", "--timeout=90s")
        # With it on, TCP inside the pod's own tunnel does not get through the userspace datapath. It is off for both.
        in_server(lab, "ethtool", "-K", "eth0", "tx", "off")
        server = field(lab, "pod/server", ".status.podIP")
        paths = {name: start(lab, server) for name, start in starters.items() if name in parts}
        # Even when idle, these take a third of the emulated CPU.
        lab.on("nested", "systemctl", "stop", "kubelet", "containerd")
        # Alternating, so that a host whose speed drifts favours neither.
        for _ in range(rounds):
            for name, path in paths.items():
                yield name, "stream", stream(lab, *path)
