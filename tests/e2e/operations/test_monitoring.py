"""Metrics, request ids and `systemctl reload`."""

import re
from pathlib import Path

import pytest
from support import pools
from support.lab import CONTROLLER, SERVICES, attempt, keystone, sh, until

pytestmark = pytest.mark.operations
MONITORING = Path(__file__).parents[3] / "etc/kuryr/monitoring"


def scrape(machine="control"):
    text = sh(machine, f"curl -fsS http://127.0.0.1:{9654 if machine == 'control' else 9655}/metrics")
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in samples}


def ready_ports():
    return [pool.get("status", {}).get("ready") or 0 for pool in pools.pools()]


def test_a_pod_shows_in_the_metrics_and_the_dashboard_asks_only_for_those_there_are(pods, services):
    # The restart sets the counters to zero, and the fill makes the controller create ports.
    CONTROLLER.restart()
    pools.kuryrctl(f"fill --ports {max(map(pools.idle, pools.pools())) + 1}")
    before = scrape("node1")
    pods.start("web")
    malformed = {"loadbalancer.openstack.org/connection-limit": "many"}
    pods.apply("v1", "Service", "odd", {"type": "LoadBalancer", "ports": [{"port": 80}]}, annotations=malformed)
    until(pods.events, "a warning")
    controller, daemon = scrape(), scrape("node1")
    for series in (
        'kuryr_pool_claims_total{result="hit"}',
        'kuryr_pods{state="served"}',
        "kuryr_pod_creation_latency_count",
    ):
        assert controller[series] == 1, series
    assert controller['kuryr_openstack_calls_total{service="Neutron",method="POST",resource="ports",outcome="ok"}'] > 0
    assert controller['kuryr_critical_lb_state{lb_name="default/kubernetes",kuryr_critical_lb_state="ACTIVE"}'] == 1
    assert controller['kuryr_quota_free_count{resource="ports"}'] == -1
    for phase in "port", "plug", "traffic":
        series = f'kuryr_pod_start_phase_seconds_count{{phase="{phase}"}}'
        assert daemon[series] == before.get(series, 0) + 1

    asked = {name for file in MONITORING.iterdir() for name in re.findall(r"\bkuryr_[a-z_]+", file.read_text())}
    assert asked - {series.split("{")[0] for series in controller | daemon} == set()


@pytest.mark.without("pools")
def test_a_write_is_logged_with_the_id_that_neutron_logs(pods):
    pods.start("web")
    request = re.findall(r"POST ports .*\((req-[0-9a-f-]+)\)", CONTROLLER.log())[-1]
    assert request in sh("control", f"journalctl -o cat REQUEST_ID={request}")
    assert request in sh("control", "journalctl --sync; journalctl -o cat -u neutron -n 3000")


def test_a_reload_applies_the_log_level_and_pool_sizes(pods, configure):
    larger = max(map(pools.idle, pools.pools())) + 1
    process = CONTROLLER.show("MainPID")
    assert "Neutron GET" not in CONTROLLER.log()
    changes = f"[vif_pool]\nports_pool_min = {larger}\n[DEFAULT]\ndebug = true\n[collector]\ninterval = 77"
    configure("control", changes, restart=False)
    CONTROLLER.systemctl("reload")
    until(lambda: min(ready_ports()) >= larger, "larger pools")
    until(lambda: scrape() and "Neutron GET" in CONTROLLER.log(), "a line of debug")
    assert "Only a restart applies [collector] interval" in CONTROLLER.log()
    assert CONTROLLER.show("MainPID") == process


@pytest.mark.parametrize(
    ("machine", "text", "words"),
    [
        ("control", "[DEFAULT]\ndebug = true\n[vif_pool]\nports_pool_min = many", "not a whole number"),
        ("control", "[DEFAULT]\ndebug = true\n[neutron]\npassword = wrong", "Keystone refused"),
        ("node1", "[DEFAULT]\ndebug = true\n[kubernetes]\nssl_client_key_file = /etc/absent", "/etc/absent"),
    ],
)
def test_a_bad_file_leaves_the_old_settings(pods, configure, machine, text, words):
    service = SERVICES[machine]
    configure(machine, text, restart=False)
    assert attempt(machine, f"systemctl reload {service.unit}").returncode != 0
    assert re.search(f"the old settings stay.*{words}", service.log())
    pods.start("web")
    assert (scrape(machine)["kuryr_reload_failed"], service.probe("ready")) == (1, "ok")
    assert not sh(machine, f"journalctl -q -p 7..7 _SYSTEMD_INVOCATION_ID={service.show('InvocationID')}")


@pytest.mark.without("pools")
def test_a_reload_takes_a_new_password_from_the_credential_store(pods):
    (user,) = keystone("users?name=kuryr")["users"]
    process = CONTROLLER.show("MainPID")

    def rotate(password):
        keystone(f"users/{user['id']}", "PATCH", {"user": {"password": password}})
        sh("control", f"printf {password} >/etc/credstore/kuryr.password; sleep 1")
        CONTROLLER.systemctl("reload")

    try:
        rotate("rotated")
        pods.start("web")
        assert "rotated" not in CONTROLLER.log()
    finally:
        rotate("kuryr")
    assert CONTROLLER.show("MainPID") == process
