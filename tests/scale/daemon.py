"""One real kuryr-daemon, in network, mount and cgroup namespaces of its own, with a real OVSDB but no switch."""

import asyncio
import contextlib
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from scale import control_plane, isolation
from scale.common import ADDRESS, DAEMON_USER, Failure, Json, until
from scale.control_plane import CACHE, from_image, output_of
from scale.process import Process
from scale.rig import Rig

NODE = "real-node"
LINK = "to-api"
OWN_ADDRESS = "192.0.2.2"
PATIENCE = 300
# The daemon attaches its hooks to the root of the cgroup tree that it sees, which this makes the run's own cgroup.
JOIN = 'echo 0 >"$0/cgroup.procs" && exec unshare --net --mount --cgroup sh -ec "$@"'
FURNISH = f"""
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t bpf bpf /sys/fs/bpf
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add {LINK} type veth peer name to-node netns 1
ip address add {OWN_ADDRESS}/24 dev {LINK}
ip link set {LINK} up
nsenter --net=/proc/1/ns/net sh -ec 'ip link set to-node up; ip route add {OWN_ADDRESS} dev to-node'
exec "$0" "$@"
"""


class Daemon:
    process: Process

    def __init__(self, rig: Rig) -> None:
        self._rig, self._home = rig, rig.setup.scratch / "node"
        self._socket = self._home / "db.sock"

    def _vsctl(self, *arguments: str) -> str:
        return output_of([*from_image("ovs-vsctl"), f"--db=unix:{self._socket}", "--no-wait", *arguments])

    async def _start_ovsdb(self) -> None:
        database, schema = self._home / "conf.db", CACHE / "image/usr/share/openvswitch/vswitch.ovsschema"
        output_of([*from_image("ovsdb-tool"), "create", database, schema])
        command = [*from_image("ovsdb-server", "sbin"), database, f"--remote=punix:{self._socket.name}"]
        server = Process(command, self._rig.setup.logs / "ovsdb-server.log", {"OVS_RUNDIR": str(self._home)})
        self._rig.cleanup.callback(server.kill)
        await until(lambda: server.running and self._socket.exists(), 30, lambda: f"OVSDB is not up: see {server.log}")
        ids = "external_ids:ovn-remote=none", f"external_ids:hostname={NODE}"
        self._vsctl("init", "--", "add-br", "br-int", "--", "set", "Open_vSwitch", ".", *ids)

    def _write_files(self) -> Path:
        plane, conf, nft = self._rig.plane, self._home / "kuryr.conf", self._home / "nft"
        nft.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, from_image("nft", "sbin")))} "$@"\n')
        nft.chmod(0o755)
        conf.write_text(f"""\
[DEFAULT]
use_stderr = true

[kubernetes]
api_root = {control_plane.URL}
token_file = {plane.token_files[DAEMON_USER]}
ssl_ca_crt_file = {plane.ca_file}

[cni_daemon]
node_name = {NODE}
cni_conf_dir = {self._home}/net.d

[os_vif_ovs]
ovsdb_connection = unix:{self._socket}
""")
        return conf

    async def start(self) -> None:
        self._home.mkdir()
        await self._start_ovsdb()
        program: list[str | Path] = [self._rig.setup.programs / "kuryr-daemon", "--config-file", self._write_files()]
        command: list[str | Path] = ["/bin/sh", "-c", JOIN, isolation.cgroup(), FURNISH, *program]
        environment = {"PATH": f"{self._home}:{os.environ['PATH']}"}
        self.process = Process(command, self._rig.setup.logs / "kuryr-daemon.log", environment)
        self._rig.cleanup.callback(self.process.kill)
        self._rig.endless += map(self._rig.tasks.create_task, (self.process.supervise(), self._answer_as_ovn()))

    async def _answer_as_ovn(self) -> None:
        """Marks each new interface as ovs-vswitchd and ovn-controller would."""
        while True:
            await asyncio.sleep(2)
            for name in self._vsctl("--bare", "--columns=name", "find", "Interface", "ofport=[]").split():
                self._vsctl("--if-exists", "set", "Interface", name, "ofport=1", "external_ids:ovn-installed=true")

    async def await_serving(self) -> int:
        """Returns the number of backends in its hooks."""

        def backends() -> list[str]:
            return re.findall(r"hooks are attached, with (\d+) backends", self.process.log.read_text())

        await until(backends, PATIENCE, lambda: f"the daemon has attached no hooks: see {self.process.log}")
        return int(backends()[-1])

    def bytes_received(self) -> int:
        """With the headers of TLS, TCP and IP."""
        if not (found := re.search(rf"{LINK}: *(\d+)", self.process.read("net/dev"))):
            raise Failure(f"the daemon has no link to {ADDRESS}: see {self.process.log}")
        return int(found[1])

    def since_start(self) -> Json:
        requests = self._rig.plane.audit.daemon_requests()
        return {"cpu_seconds": self.process.cpu_seconds(), "bytes": self.bytes_received(), "requests": len(requests)}

    @contextlib.contextmanager
    def costs(self) -> Iterator[Json]:
        """The result is filled in at the end of the block."""
        result: Json = {}
        began, before = time.monotonic(), self.since_start()
        yield result
        result |= {key: value - before[key] for key, value in self.since_start().items()}
        requests = self._rig.plane.audit.daemon_requests()[before["requests"] :]
        result["watches"] = sorted({it.subject for it in requests if it.verb == "watch"})
        result["other_requests"] = sum(it.verb != "watch" for it in requests)
        result["seconds"] = time.monotonic() - began
