"""The proxy that makes OpenStack and Kubernetes misbehave, and that logs each request."""

import json
import uuid
from typing import Any

from support.lab import CONTROL, SHARE, attempt, sh, until


def set_faults(*rules: dict[str, Any]) -> None:
    # The id keeps a rule's count apart from that of an equal rule before it.
    (SHARE / "faults.new").write_text(json.dumps([{**rule, "id": uuid.uuid4().hex} for rule in rules]))
    (SHARE / "faults.new").rename(SHARE / "faults.json")


class Proxy:
    """Controls tests/lab/guest/fault-proxy. The top of that script lists the actions that a rule can have."""

    CONTROLLER_CONF = f"[neutron]\nauth_url = http://{CONTROL}:15000\nendpoint_type = internal\n"
    CONTROLLER_API_CONF = f'[kubernetes]\napi_root = http://{CONTROL}:18002\ntoken_file = ""\n'
    NODE_CONF = f"[kubernetes]\napi_root = http://{CONTROL}:18001\n"

    inject = staticmethod(set_faults)

    def start(self) -> None:
        sh(
            "control",
            "systemctl -q is-active fault-proxy || systemd-run -q --collect -u fault-proxy /lab/guest/fault-proxy",
        )
        until(lambda: attempt("control", f"curl -fs http://{CONTROL}:19696/").returncode == 0, "the proxy")

    def stop(self) -> None:
        sh("control", "systemctl stop fault-proxy")

    def forget_requests(self) -> None:
        (SHARE / "requests.log").write_text("")

    def requests(self, prefix: str) -> list[str]:
        lines = (SHARE / "requests.log").read_text().splitlines()
        return [line for line in lines if line.startswith(prefix) and not line.startswith("done ")]

    def answered(self, prefix: str) -> int:
        return (SHARE / "requests.log").read_text().count(f"done {prefix}")
