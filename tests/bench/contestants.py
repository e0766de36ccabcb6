"""What is measured of each contestant. Each function here takes a fresh lab."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

LAB = Path(__file__).resolve().parents[1] / "lab"
NODES = ("node1", "node2")
BURST = 50
FEW_PODS = 10
SOME_PODS = 30
# These take about ten minutes, the period of the controller's slowest timer. A shorter run could fall between timers.
CHURN_PODS = 750
DEBUG_CHURN_PODS = 100
BACKENDS = (10, 50)
SERVICES = (100, 10_000)
CHANGE_RUNS_IN_A_ROUND = 4
SERVICE_PORTS = (10, 30)
POLICY_ROUNDS = 7
FIRST_POD_ROUNDS = 5
FAILOVER_ROUNDS = 3
WORKERS = 20
PYTHON_POLICIES = """\
enabled_handlers = vif,kuryrport,service,endpoints,kuryrloadbalancer,\
policy,kuryrnetworkpolicy,pod_label,namespace,kuryrnetwork
pod_subnets_driver = namespace
pod_security_groups_driver = policy
service_security_groups_driver = policy"""
# A measurement that does not use the shipped configuration starts from these lines of the controller's [kubernetes]
# section, and turns on what it measures.
ONLY_PODS = (
    "enabled_handlers = vif",
    "pod_security_groups_driver = default",
    "vif_pool_driver = noop",
    "multi_vif_drivers = noop",
    "connect_nodes = false",
    "[collector]",
    "grace_period = 2",
    "[kubernetes]",
)
WITHOUT_HOOKS = ("vif_pool_driver = neutron", "connect_nodes = true", "socket_hooks = false")
STARTED = time.monotonic()

Json = dict[str, Any]
# Contestant, measurement and figures.
Measured = Iterator[tuple[str, str, Json]]


def say(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


class Lab:
    def __init__(self, backend: str = "ovn", extras: bool = False, suffix: str = "") -> None:
        self.environment = os.environ | {
            # Not LAB_NAME, which a user may have exported for a lab that is to stay.
            "LAB_NAME": os.environ.get("BENCH_LAB_NAME", "bench") + suffix,
            "LAB_BACKEND": backend,
            "LAB_EXTRAS": str(int(extras)),
            "LAB_NODES": str(len(NODES)),
            # The Python Kuryr works in no other way, and all are to have the same lab.
            "LAB_FQDN": "0",
            # Like `kuryrctl bootstrap` and the other contestants, the lab gives pods IPv4 alone.
            "LAB_POD_SUBNET": "pod",
            "LAB_POOL_MIN": "",
        }

    def run(self, script: str, *arguments: str) -> str:
        command = [str(LAB / script), *arguments]
        done = subprocess.run(command, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}bench: '{' '.join(command)}' failed: the lines above say why")
        return done.stdout

    def on(self, machine: str, *command: str) -> str:
        return self.run("lab", "on", machine, *command)

    def spawn(self, machine: str, *command: str) -> subprocess.Popen[str]:
        arguments = [str(LAB / "lab"), "on", machine, *command]
        return subprocess.Popen(
            arguments, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def measure(self, measurement: str, *options: str, count: int = 0) -> Json:
        figures: Json = json.loads(self.on("control", "/lab/guest/measure", measurement, f"--count={count}", *options))
        del figures["measurement"]
        return figures

    def deploy_as_shipped(self) -> None:
        """Runs Kuryr with the options that `kuryrctl bootstrap` writes, and waits until it has come to rest."""
        self.run("kuryr", "deploy")
        self.measure("quiet", "--pools")

    def deploy(self, pools: bool, services: bool = False, policies: bool = False, load_balancers: bool = True) -> None:
        handlers = ["vif"] + ["service"] * services + ["policy"] * policies
        options = [f"enabled_handlers = {','.join(handlers)}"]
        options += ["vif_pool_driver = neutron"] * pools
        options += ["connect_nodes = true"] * services
        options += ["pod_security_groups_driver = policy"] * policies
        options += ["[octavia_defaults]", "load_balancers_for_all_services = false"] * (not load_balancers)
        self.run("kuryr", "install")
        self.run("kuryr", "configure")
        self.reconfigure(*options)

    def use_bridge(self) -> None:
        for node in NODES:
            self.on(node, "/lab/guest/bridge-cni")
        self.run("lab", "kubectl", "wait", "--for=condition=Ready", "nodes", "--all", "--timeout=90s")

    def start_python(self, options: str = "") -> None:
        with tempfile.NamedTemporaryFile("w") as extra:
            print(f"[kubernetes]\n{options}", file=extra, flush=True)
            self.run("python-kuryr", "start", extra.name)

    def reconfigure(self, *options: str) -> None:
        self.on("control", "/lab/guest/configure-kuryr", "pod", *ONLY_PODS, *options)
        self.run("kuryr", "start")
        if "vif_pool_driver = neutron" in options:
            self.measure("quiet", "--pools")

    def memory(self, prefix: str) -> Json:
        return self.measure("quiet") | {
            "controller_kib": int(self.on("control", "/lab/guest/pss", f"{prefix}-controller")),
            "daemon_kib": int(self.on("node1", "/lab/guest/pss", f"{prefix}-daemon")),
        }

    def daemon_cpu_seconds(self) -> float:
        """Of all the threads of node1's daemon together."""
        process = self.on("node1", "systemctl", "show", "--property=MainPID", "--value", "kuryr-daemon").strip()
        threads = self.on("node1", "sh", "-c", f"cat /proc/{process}/task/*/schedstat").splitlines()
        return sum(int(line.split()[0]) for line in threads) / 1e9


@contextmanager
def fresh_lab(purpose: str, backend: str = "ovn", extras: bool = False, suffix: str = "") -> Iterator[Lab]:
    lab = Lab(backend, extras, suffix)
    say(f"booting a lab for {purpose}")
    lab.run("lab", "down")
    try:
        lab.run("lab", "up")
        yield lab
    except SystemExit:
        subprocess.run([LAB / "kuryr", "logs"], env=lab.environment, stdout=sys.stderr, check=False)
        raise
    finally:
        lab.run("lab", "down")


def bridge(pods: int) -> Measured:
    with fresh_lab("bridge") as lab:
        lab.use_bridge()
        yield "bridge", "pods", lab.measure("pods", count=pods)
        yield "bridge", "burst", lab.measure("burst", "--keep", count=BURST)


def kuryr(name: str, backend: str, pods: int) -> Measured:
    with fresh_lab(name, backend) as lab:
        lab.deploy_as_shipped()
        yield name, "memory", lab.memory("kuryr")
        yield name, "pods", lab.measure("pods", "--pools", count=pods)
        yield name, "burst", lab.measure("burst", "--pools", "--keep", count=BURST)


def python(name: str, driver: str) -> Measured:
    with fresh_lab(name) as lab:
        lab.start_python(f"vif_pool_driver = {driver}")
        yield name, "pods", lab.measure("pods", count=FEW_PODS)
        yield name, "memory", lab.memory("python-kuryr")


def churn() -> Measured:
    with fresh_lab("pods that come and go") as lab:
        lab.deploy_as_shipped()
        yield "kuryr", "churn", lab.measure("churn", "--pools", count=CHURN_PODS)
        lab.on("control", "/lab/guest/configure-kuryr", "pod", "port_debug = true")
        lab.run("kuryr", "start")
        yield "kuryr", "debug-churn", lab.measure("churn", "--pools", "--ports", count=DEBUG_CHURN_PODS)


def without_pools() -> Measured:
    with fresh_lab("Kuryr without pools") as lab:
        lab.deploy(pools=False)
        yield "noop", "pods", lab.measure("pods", count=FEW_PODS)


def services(rounds: int) -> Measured:
    def with_backends(lab: Lab, name: str, *options: str) -> Measured:
        for size, count in zip(("few", "many"), BACKENDS, strict=True):
            yield name, size, lab.measure("service", f"--rounds={rounds}", *options, count=count)

    with fresh_lab("Services on the nodes") as lab:
        lab.deploy(pools=True, services=True)
        yield "kuryr", "memory", lab.memory("kuryr")
        yield from with_backends(lab, "kuryr", "--sharp")
        lab.measure("quiet")
        for node in NODES:
            lab.on(node, "/lab/guest/kube-proxy", "start")
        lab.reconfigure(*WITHOUT_HOOKS)
        yield from with_backends(lab, "kube-proxy", "--sharp")


def load_balancers(rounds: int) -> Measured:
    few, many = BACKENDS
    with fresh_lab("Services through Octavia") as lab:
        lab.deploy(pools=True, services=True)
        lab.reconfigure(*WITHOUT_HOOKS, "enabled_handlers = vif,service")
        yield "kuryr", "few", lab.measure("service", f"--rounds={rounds}", count=few)
        yield "octavia", "few", lab.measure("octavia", f"--rounds={rounds}", count=few)
        yield "kuryr", "many", lab.measure("service", count=many)


def many_services(rounds: int) -> Measured:
    """Gives each size a lab, because the same work takes a fifth more or less CPU time from one minute to the next."""

    def change(lab: Lab) -> Json:
        before = lab.daemon_cpu_seconds()
        figures = lab.measure("change")
        return figures | {"cpu_s": (lab.daemon_cpu_seconds() - before) / figures["changes"]}

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        labs: dict[str, Lab] = {}
        for count in SERVICES:
            name = f"services-{count}"
            lab = labs[name] = stack.enter_context(fresh_lab(f"{count} Services", suffix=str(count)))
            lab.deploy(pools=True, services=True, policies=True, load_balancers=False)
            # Filling counts from the size of the node's table, so that must have come to rest.
            lab.measure("quiet")
            yield name, "fill", lab.measure("fill", "--keep", count=count)
        for _ in range(rounds * CHANGE_RUNS_IN_A_ROUND):
            quiet = {"quiet": all(lab.measure("quiet")["quiet"] for lab in labs.values())}
            for name, figures in zip(labs, list(threads.map(change, labs.values())), strict=True):
                yield name, "change", quiet | figures
        # This comes last because its pods make the pools grow, which gives the daemon other work.
        for name, lab in labs.items():
            yield name, "connect", lab.measure("connect")
            yield name, "memory", lab.memory("kuryr")


def python_services(rounds: int) -> Measured:
    with fresh_lab("the Python Kuryr's Services") as lab:
        lab.start_python()
        yield "python", "few", lab.measure("service", f"--rounds={rounds}", count=BACKENDS[0])


def policies(parts: set[str]) -> Measured:
    def workers(lab: Lab, name: str, *options: str) -> Measured:
        for _ in range(FIRST_POD_ROUNDS):
            yield name, "first", lab.measure("first", *options)
        yield name, "scaleup", lab.measure("scaleup", *options, count=WORKERS)

    rounds = f"--rounds={POLICY_ROUNDS}"
    if "kuryr-policies" in parts:
        with fresh_lab("policies") as lab:
            lab.deploy_as_shipped()
            yield "kuryr", "policy", lab.measure("policy", rounds)
            yield from workers(lab, "kuryr", "--pools")
    if "bridge-policies" in parts:
        with fresh_lab("bridge") as lab:
            lab.use_bridge()
            yield from workers(lab, "bridge")
    if "python-policies" in parts:
        with fresh_lab("the Python Kuryr's policies") as lab:
            lab.start_python(PYTHON_POLICIES)
            yield "python", "policy", lab.measure("policy", rounds)


def stress() -> Measured:
    with fresh_lab("tenants under load") as lab:
        lab.deploy_as_shipped()
        for measurement in "alone", "peers", "crowd", "large", "turns", "backlog":
            yield "kuryr", measurement, lab.measure(measurement)
        for count in SERVICE_PORTS:
            yield "kuryr", f"ports-{count}", lab.measure("ports", count=count)


def failover() -> Measured:
    with fresh_lab("failover") as lab:
        lab.deploy(pools=False)
        yield "noop", "failover", lab.measure("failover", f"--rounds={FAILOVER_ROUNDS}")
        lab.reconfigure("vif_pool_driver = neutron")
        yield "kuryr", "failover", lab.measure("failover", f"--rounds={FAILOVER_ROUNDS}")
