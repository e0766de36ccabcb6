"""Calls kuryr-cni on node1 as a container runtime would."""

import json
import shlex
import uuid

from support.lab import attempt, sh
from support.pods import Host


def cni(command, config=None, stdin=None, **variables):
    """Returns what the plugin printed: None, a result or an error. Anything else on standard output fails."""
    config = {"cniVersion": "1.1.0", "name": "test", "type": "kuryr-cni", **(config or {})}
    environment = " ".join(f"CNI_{name}={shlex.quote(value)}" for name, value in variables.items())
    script = f"CNI_COMMAND={command} {environment} /opt/cni/bin/kuryr-cni"
    done = attempt("node1", script, json.dumps(config) if stdin is None else stdin)
    printed = json.loads(done.stdout) if done.stdout else None
    assert (done.returncode != 0) == (printed is not None and "code" in printed), done
    return printed


class Sandbox(Host):
    def __init__(self, undo, pods, pod, uid, interface="eth0"):
        self.id = uuid.uuid4().hex
        super().__init__("node1", f"ip netns exec {self.id}", [])
        arguments = f"IgnoreUnknown=1;K8S_POD_NAMESPACE={pods.namespace};K8S_POD_NAME={pod}"
        self.variables = {
            "CONTAINERID": self.id,
            "NETNS": f"/run/netns/{self.id}",
            "IFNAME": interface,
            "ARGS": arguments + (f";K8S_POD_UID={uid}" if uid else ""),
        }
        sh("node1", f"ip netns add {self.id}")
        undo.callback(self.destroy)

    def call(self, command, config=None, **overrides):
        return cni(command, config, **{**self.variables, **overrides})

    def add(self, config=None):
        result = self.call("ADD", config)
        assert "ips" in result, result
        self.addresses = [entry["address"].split("/")[0] for entry in result["ips"]]
        return result

    def destroy(self):
        sh("node1", f"[ ! -e /run/netns/{self.id} ] || ip netns delete {self.id}")
