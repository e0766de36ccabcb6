"""`make chaos`: workloads come and go under one fault after another. The seed fixes what happens, but not when."""

import contextlib
import os
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import active_active, chaos_faults, chaos_workloads, policies, pools
from support.features import FEATURES, all_but, controller_settings
from support.lab import (
    CONTROLLER,
    SERVICES,
    STANDBY,
    inventory,
    kubectl,
    nodes_are_clean,
    sh,
    start_standby,
    until,
)
from support.rollouts import steady_calls
from support.services import load_balancers, vip_ports

pytestmark = pytest.mark.chaos

SEED = int(os.environ.get("CHAOS_SEED", "1"))
MINUTES = float(os.environ.get("CHAOS_MINUTES", "20"))
# How many are active. Beside a single one, a second stands by.
IS_GROUP = {"3": True, "1": False}[os.environ.get("CHAOS_CONTROLLERS", "3")]
STEADY = {"controller": STANDBY, "daemon": SERVICES["node2"]}
TIMEOUT = 300


def resident_mib(service):
    return int(sh(service.machine, f"ps -o rss= -p {service.show('MainPID')}")) / 1024


def steady_processes():
    return [service.show("MainPID") for service in STEADY.values()]


def octavia_leftovers():
    """Returns the load balancers and their ports, except for those of the Service `default/kubernetes`."""
    needed = [it["id"] for it in load_balancers("default/kubernetes")]
    found = [f"{it['name']} {it['id']} {it['provisioning_status']}" for it in load_balancers()] + vip_ports()
    return [it for it in found if not any(id_ in it for id_ in needed)]


class Soak:
    def __init__(self, proxy):
        self.proxy, self.workloads, self.over = proxy, chaos_workloads.Workloads(SEED), threading.Event()
        self.faults, self.freed, self.revived, self.samples = Counter(), 0, 0, 0
        self.memory = {name: [] for name in STEADY}
        self.began = time.monotonic()
        self.group, self.processes, self.sparing_from = None, None, None
        self.controllers = chaos_faults.Controllers(
            (CONTROLLER, STANDBY), lambda: next(iter(active_active.serving()), None)
        )

    @contextlib.contextmanager
    def further_controllers(self):
        if IS_GROUP:
            with active_active.formed() as self.group:
                self.controllers = chaos_faults.Controllers(active_active.MEMBERS, self.group.leader)
                yield
        else:
            start_standby()
            yield
            STANDBY.systemctl("stop")

    def say(self, text):
        print(f"[{time.strftime('%T')} {time.monotonic() - self.began:4.0f} s] {text}", flush=True)

    def churn(self):
        while not self.over.wait(1):
            with contextlib.suppress(AssertionError):
                self.workloads.step()

    def disturb(self):
        rng = random.Random(SEED)
        all_faults = list(chaos_faults.all_faults(self.proxy.inject, rng, self.controllers).items())
        while True:
            for name, fault in rng.sample(all_faults, len(all_faults)):
                if self.over.wait(rng.uniform(5, 25)):
                    return
                # Any controller may be ended in the first quarter, whose memory is not judged.
                if not self.processes and time.monotonic() > self.sparing_from:
                    self.controllers.spared = STEADY["controller"]
                    self.processes = steady_processes()
                self.say(name)
                fault()
                self.faults[name] += 1

    def check(self):
        self.samples += 1
        assert chaos_workloads.shared_addresses() == []
        assert [token for token in chaos_workloads.heard() if token.startswith("intruder")] == []
        if self.group:
            self.group.check()
        self.freed += chaos_faults.free_stuck_load_balancers()

    def run(self):
        deadline = time.monotonic() + MINUTES * 60
        self.sparing_from = time.monotonic() + MINUTES * 60 / 4
        with ThreadPoolExecutor() as background:
            threads = [background.submit(self.churn), background.submit(self.disturb)]
            try:
                while time.monotonic() < deadline and not any(thread.done() for thread in threads):
                    self.check()
                    for name, service in STEADY.items() if self.processes else ():
                        self.memory[name].append(resident_mib(service))
                    time.sleep(3)
            finally:
                self.over.set()
            for thread in threads:
                thread.result()

    def await_none(self, find_fault):
        """Waits until the function finds no fault, and returns the seconds that this took."""
        began = time.monotonic()
        while fault := find_fault():
            self.check()
            self.revived += chaos_faults.free_stranded_custom_resources()
            assert time.monotonic() < began + TIMEOUT, fault
            time.sleep(2)
        return time.monotonic() - began

    def growth(self, name):
        """Returns the median memory in the second quarter of the run and in the last.

        The first quarter has no samples.
        """
        samples, quarter = self.memory[name], len(self.memory[name]) // 3
        return statistics.median(samples[:quarter]), statistics.median(samples[-quarter:])


@pytest.mark.without(*FEATURES)
def test_a_soak_in_faults_ends_with_no_violation_and_no_leak(proxy):
    """It starts with every feature off, to learn what OpenStack holds without Kuryr, and then turns them all on."""
    mode, subnets = ("shared", "") if SEED % 2 else ("per namespace", policies.PER_NAMESPACE)
    conf = f"{subnets}{pools.SMALL}{proxy.CONTROLLER_API_CONF}{proxy.CONTROLLER_CONF}timeout = 20\n"
    # The wait for a balancer's lost work begins anew with each leader.
    conf += "[neutron_defaults]\nlbaas_activation_timeout = 60\n"
    conf += "[collector]\ngrace_period = 20\ninterval = 60\n" + active_active.ACTIVE * IS_GROUP
    soak, before = Soak(proxy), inventory()
    with controller_settings(all_but() + conf), soak.further_controllers():
        daemon = STEADY["daemon"].show("MainPID")
        soak.workloads.found()
        soak.run()
        converging = soak.await_none(chaos_workloads.divergence)
        with steady_calls(soak.workloads.rolling_call()):
            soak.workloads.rolling.restart()
            soak.workloads.rolling.finish()
        assert steady_processes() == soak.processes and daemon in soak.processes
        if soak.group:
            soak.group.await_split(*active_active.MEMBERS)
        soak.say("deleting the workloads")
        names = [it["metadata"]["name"] for it in chaos_workloads.listing("namespaces")]
        kubectl(f"delete namespace {' '.join(names)} --wait=false")
        soak.await_none(lambda: chaos_workloads.listing("namespaces,kuryrports,kuryrloadbalancers,kuryrnetworks"))
        soak.await_none(lambda: policies.groups().keys() - policies.SHARED_GROUPS)
        # The collector needs two passes for what a killed Octavia has left, once no Service has the address.
        soak.say(f"left for the collector: {octavia_leftovers()}")
        soak.await_none(octavia_leftovers)
    soak.await_none(lambda: inventory() ^ before)
    until(nodes_are_clean, "the nodes to be clean")

    friends = sum(count for token, count in chaos_workloads.heard().items() if token.startswith("friend"))
    made = " / ".join(str(soak.workloads.done[kind]) for kind in ("pod", "service", "networkpolicy", "namespace"))
    memory = [soak.growth(name) for name in STEADY]
    freed = f"{soak.freed} / {soak.revived}"
    cells = [SEED, mode, soak.faults.total(), made, soak.samples, f"{friends:,}", freed, f"{converging:.0f} s"]
    print("\n|", " | ".join(map(str, cells + [f"{early:.1f}, {late:.1f}" for early, late in memory])), "|")
    assert friends > 0 and soak.workloads.done["rollout"] > 0
    assert all(late < early * 1.15 for early, late in memory)
