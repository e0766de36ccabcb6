"""The controller under test: its configuration, its restarts and its peak memory over all of them."""

import asyncio
import contextlib
import time
from pathlib import Path

from scale import control_plane, wire
from scale.cloud import Cloud
from scale.common import USERS, Failure
from scale.process import Process

POOL_IDLE_SECONDS = 30
DRIFT_SECONDS = 30


def health_port(user: str) -> int:
    return 8082 + USERS.index(user)


def configuration(plane: control_plane.ControlPlane, cloud: Cloud, handlers: str | None, user: str) -> str:
    """Without `handlers`, every feature is as it is shipped."""
    ids = cloud.neutron.ids
    features = f"""\
vif_pool_driver = neutron
multi_vif_drivers = noop
connect_nodes = false
enabled_handlers = {handlers}
pod_security_groups_driver = {"policy" if "policy" in (handlers or "") else "default"}
"""
    return f"""\
[DEFAULT]
use_stderr = true

[kubernetes]
api_root = {control_plane.URL}
token_file = {plane.token_files[user]}
ssl_ca_crt_file = {plane.ca_file}
ssl_verify_server_crt = true
{features if handlers else ""}
[neutron]
auth_type = password
auth_url = {cloud.url}/v3
username = {user}
password = kuryr
user_domain_name = Default
project_name = kuryr
project_domain_name = Default

[neutron_defaults]
ovs_bridge = br-int
project = {ids["PROJECT"]}
pod_subnet = {ids["POD_SUBNET"]}
pod_security_groups = {ids["POD_SECURITY_GROUP"]}
service_subnet = {ids["SERVICE_SUBNET"]}

[vif_pool]
ports_pool_idle_time = {POOL_IDLE_SECONDS}

[octavia_defaults]
drift_check_interval = {DRIFT_SECONDS}

[health_server]
port = {health_port(user)}

[prometheus_exporter]
controller_exporter_port = {9654 + USERS.index(user)}
"""


class Controller:
    process: Process

    def __init__(self, program: Path, user: str, conf: Path, log: Path, cleanup: contextlib.ExitStack) -> None:
        self._command: list[str | Path] = [program, "--config-file", conf]
        self.user, self._log, self._cleanup = user, log, cleanup
        self.peak_rss = self.peak_pss = 0.0

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self.process = Process(self._command, self._log, {})
        self._cleanup.callback(self.process.kill)
        tasks.create_task(self._sample(self.process))

    async def _sample(self, process: Process) -> None:
        """The kernel keeps the peak of RSS, but not of PSS."""
        while process.running:
            self.memory_mib()
            await asyncio.sleep(0.5)

    def memory_mib(self) -> dict[str, float]:
        now = self.process.memory_mib()
        self.peak_rss, self.peak_pss = max(self.peak_rss, now["peak_rss"]), max(self.peak_pss, now["pss"])
        return now

    async def stop(self) -> None:
        self.memory_mib()
        await self.process.stop()

    async def await_ready(self) -> None:
        deadline, answer = time.monotonic() + 180, b"no answer"
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                reader, writer = await asyncio.open_connection("127.0.0.1", health_port(self.user))
                with contextlib.closing(writer):
                    writer.write(wire.message("GET /ready HTTP/1.1", {"Host": "127.0.0.1"}, b""))
                    (_, status, _), headers = await wire.read_head(reader)
                    if status == "200":
                        return
                    answer = await wire.read_body(reader, headers)
            await asyncio.sleep(0.2)
        raise Failure(f"the controller is not ready after three minutes ({answer.decode()}): see {self._log}")
