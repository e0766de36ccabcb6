"""The install that the Python Kuryr's users know: files written by hand, and the programs in the foreground."""

import contextlib
import subprocess

import pytest
from support.lab import CONTROL, CONTROLLER, LAB, SERVICES, ids, sh, vm, write

CNI_CONF = """{
    "cniVersion": "0.3.1",
    "name": "kuryr",
    "type": "kuryr-cni",
    "kuryr_conf": "/root/kuryr.conf",
    "debug": true
}"""


@contextlib.contextmanager
def in_foreground(service, command, log):
    """Runs the command in place of the systemd unit. At the end it sends Ctrl-C, and the program must exit cleanly."""
    service.systemctl("stop")
    with log.open("w") as stderr:
        script = f"echo $$ >/run/foreground.pid; exec {command}"
        process = subprocess.Popen([LAB, "on", service.machine, "sh", "-c", script], stderr=stderr)
    try:
        service.await_ready()
        yield
    finally:
        sh(service.machine, "kill -INT $(cat /run/foreground.pid)")
        assert process.wait(30) == 0, log.read_text()


@pytest.mark.without("pools", "services")
def test_a_pod_pings_a_vm(create, pods, proxy, undo, tmp_path):
    """The file that it writes has pools and Services off, and names other subnets than the lab's."""
    subnets = {}
    for name, cidr in ("demo-pod", "10.1.0.0/16"), ("demo-service", "10.2.0.0/16"):
        network = create("network", name=name)
        subnets[name] = create("subnet", name=name, network_id=network["id"], cidr=cidr, ip_version=4)["id"]
    undo.callback(vm, "remove", "vm", "node2")
    (vm_address,) = vm("add", "vm", "node2", "--network", "demo-pod", "--security-group", "kuryr-sg")
    controller_file = f"""[DEFAULT]use_stderr = true
bindir = /usr/libexec/kuryr

[kubernetes]
api_root = https://{CONTROL}:6443
token_file = /etc/kuryr/token
ssl_ca_crt_file = /etc/kuryr/ca.crt
enabled_handlers = vif,kuryrport  # lb, lbaasspec
vif_pool_driver = noop
connect_nodes = false

[neutron]
auth_url = http://{CONTROL}:5000/v3
username = kuryr
user_domain_name = Default
password = kuryr
project_name = kuryr
project_domain_name = Default
auth_type = password

[neutron_defaults]
ovs_bridge = br-int
pod_security_groups = {ids()["POD_SECURITY_GROUP"]}
pod_subnet = {subnets["demo-pod"]}
project = {ids()["PROJECT"]}
service_subnet = {subnets["demo-service"]}
"""
    write("control", "/root/kuryr.conf", controller_file)
    write("node1", "/root/kuryr.conf", proxy.NODE_CONF)
    shim, cni = "/opt/cni/bin/kuryr-cni", "/etc/cni/net.d"
    undo.callback(sh, "node1", f"mv /root/kuryr-cni {shim}; mv /root/*.conflist {cni}; rm {cni}/10-kuryr.conf")
    write("node1", f"{cni}/10-kuryr.conf", CNI_CONF)
    sh(
        "node1",
        f"mv {shim} {cni}/10-kuryr.conflist /root; ln -s /usr/bin/kuryr-cni {shim}; systemctl restart containerd",
    )

    controller_log, daemon_log = tmp_path / "controller", tmp_path / "daemon"
    with (
        in_foreground(CONTROLLER, "kuryr-k8s-controller --config-file /root/kuryr.conf", controller_log),
        in_foreground(SERVICES["node1"], "kuryr-daemon --config-file /root/kuryr.conf -d", daemon_log),
    ):
        pod = pods.start("demo")
        assert pod.addresses[0].startswith("10.1.")
        assert " 0% packet loss" in pods.kubectl(f"exec demo -- ping -c 2 {vm_address}")
        assert sh("node1", f"ls {cni}") == "10-kuryr.conf"
    assert "kuryr.conf:1:" in controller_log.read_text() and "enabled_handlers" in controller_log.read_text()
    assert "DEBUG" in daemon_log.read_text()
