"""Services behind a floating IP: the time until the first reply, and the calls that a rollout loses."""

import json
import time
from collections.abc import Callable

from contestants import NODES, Json, Lab, Measured, fresh_lab

REPLICAS = 20
FEW_REPLICAS = 3
ROLLOUTS = 10
# With the pods as members a rollout keeps Octavia busy for minutes, and one is enough to show the loss.
ROLLOUTS_WITH_PODS = 1
CREATIONS_IN_A_ROUND = 3
# A call that is lost shows only when its time is up.
CALL_TIMEOUT = 6
ANSWER = "trap exit TERM; socat TCP-LISTEN:8080,fork,reuseaddr EXEC:hostname,nofork & wait"
DEPLOYMENT = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "web"},
    "spec": {
        "replicas": REPLICAS,
        "selector": {"matchLabels": {"app": "web"}},
        "template": {
            "metadata": {"labels": {"app": "web"}},
            "spec": {
                "containers": [
                    {
                        "name": "main",
                        "image": "lab.test/tools:1",
                        "command": ["sh", "-c", ANSWER],
                        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
                        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
                    }
                ]
            },
        },
    },
}


class Rollouts:
    """An ordinary Deployment behind a Service of type LoadBalancer, which a host outside calls ten times a second."""

    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        lab.on("control", "sh", "-c", 'echo "$0" | kubectl create -f -', json.dumps(DEPLOYMENT))
        self.kubectl("expose deployment web --type LoadBalancer --port 80 --target-port 8080")
        self.kubectl("wait --for jsonpath={.status.loadBalancer.ingress} service/web --timeout 2m")
        self.address = self.kubectl("get service web -o jsonpath={.status.loadBalancer.ingress[0].ip}")

    def kubectl(self, arguments: str) -> str:
        return self.lab.run("lab", "kubectl", *arguments.split())

    def finish(self, replicas: int = REPLICAS) -> None:
        self.kubectl("rollout status deployment/web --timeout 10m")
        while len(self.kubectl("get pods -l app=web -o name").split()) > replicas:
            time.sleep(1)

    def calls_during(self, change: Callable[[], None]) -> Json:
        self.finish()
        self.kubectl("wait --for jsonpath={.status.settled} kuryrloadbalancer/web --timeout 10m")
        quiet = self.lab.measure("quiet")
        run = "systemd-run -q --collect -u calls -p StandardOutput=truncate:/run/calls.log ip netns exec public"
        self.lab.on(NODES[0], *run.split(), "/lab/guest/steady-calls", self.address, "80")
        change()
        time.sleep(CALL_TIMEOUT)
        self.lab.on(NODES[0], "systemctl", "stop", "calls")
        lines = self.lab.on(NODES[0], "cat", "/run/calls.log").splitlines()
        return quiet | {"calls": len(lines), "failed": sum(line.startswith("failed") for line in lines)}

    def roll(self, times: int) -> None:
        for _ in range(times):
            self.kubectl("rollout restart deployment/web")
            self.finish()

    def drain(self) -> None:
        self.kubectl(f"drain {NODES[1]}")
        self.finish()
        self.kubectl(f"uncordon {NODES[1]}")

    def shrink(self) -> None:
        self.kubectl(f"scale deployment/web --replicas {FEW_REPLICAS}")
        self.finish(FEW_REPLICAS)

    def regrow(self) -> None:
        self.kubectl(f"scale deployment/web --replicas {REPLICAS}")


def floating_ips(rounds: int) -> Measured:
    with fresh_lab("Services behind a floating IP") as lab:
        lab.run("kuryr", "deploy")
        lab.on(NODES[0], "/lab/guest/public-net")
        yield "kuryr", "creation", lab.measure("published", f"--rounds={rounds * CREATIONS_IN_A_ROUND}")
        # The lab's userspace datapath may drop tunnelled packets when a link comes or goes, unless it caches no flow.
        for node in NODES:
            lab.on(node, "ovs-vsctl", "set", "open", ".", "other_config:flow-limit=0")
        web = Rollouts(lab)
        yield "nodes", "rollouts", web.calls_during(lambda: web.roll(ROLLOUTS))
        yield "nodes", "drain", web.calls_during(web.drain)
        yield "nodes", "scale", web.calls_during(web.shrink)
        web.regrow()
        web.kubectl('patch service web --patch {"spec":{"allocateLoadBalancerNodePorts":false}}')
        yield "pods", "rollouts", web.calls_during(lambda: web.roll(ROLLOUTS_WITH_PODS))
        yield "pods", "scale", web.calls_during(web.shrink)
