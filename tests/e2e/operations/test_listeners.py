"""The services' TCP ports, which anybody may connect to."""

import pytest
from support.lab import CONTROLLER, SERVICES, sh, until
from support.pods import Host

pytestmark = pytest.mark.operations
IDLE = 1100
OLD_PLUGINS_PORT = 5036


def hold_idle_connections(undo, service, port):
    """Opens more connections than systemd lets a service have open files, as a user other than root."""
    unit = f"idle-{port}"
    script = f"for n in {{1..{IDLE}}}; do exec {{fd}}<>/dev/tcp/127.0.0.1/{port}; done; echo held; exec sleep 1000"
    nobody = f"prlimit --nofile={2 * IDLE} setpriv --reuid nobody --regid nogroup --clear-groups"
    Host(service.machine, nobody, []).spawn(undo, unit, f"exec bash -c '{script}'")
    # The old plugin's port reads the kernel's whole table of sockets for each caller, which is slow on a busy host.
    what, seconds = f"{IDLE} connections to port {port}", 600 if port == OLD_PLUGINS_PORT else 90
    until(lambda: "held" in sh(service.machine, f"cat /run/{unit}.log"), what, seconds)


def test_idle_connections_stop_neither_probes_nor_pods(pods, configure, undo):
    daemon = SERVICES["node1"]
    configure("node1", "[cni_daemon]\nserve_old_shim = true")
    of_daemon = [(daemon, port) for port in (8090, 9655, OLD_PLUGINS_PORT)]
    for service, port in *of_daemon, (CONTROLLER, 8082), (CONTROLLER, 9654):
        hold_idle_connections(undo, service, port)
        assert int(sh(service.machine, f"ls /proc/{service.show('MainPID')}/fd | wc -l")) < 300
        assert service.probe("alive") == "ok"
    assert pods.start("web").pings(pods.start("other", "node2").addresses[0])
