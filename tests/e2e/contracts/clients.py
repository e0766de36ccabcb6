"""One client for the lab's cloud and for the stand-in of `make scale`."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from support.lab import CONTROL, ids, sh

BOTH = ["real", "stand-in"]


class Cloud:
    def __init__(self, shell: Callable[[str], str], keystone: str, ids: dict[str, str], kind: str, root: str) -> None:
        self.shell, self.keystone, self.ids = shell, keystone, ids
        self.token = ""
        _, reply, self.token = self.log_in("kuryr")
        (service,) = (entry for entry in reply["token"]["catalog"] if entry["type"] == kind)
        (url,) = (endpoint["url"] for endpoint in service["endpoints"] if endpoint["interface"] == "public")
        self.url = url.rstrip("/") + root

    def send(self, url: str, method: str, body: Any, token: str) -> tuple[int, Any, str]:
        command = ["curl", "-sS", "-m", "60", "--noproxy", "*", "-X", method, "-H", f"X-Auth-Token: {token}", url]
        command += ["-w", r"\n%{http_code} %header{x-subject-token}"]
        command += [] if body is None else ["--json", json.dumps(body)]
        text, _, last = self.shell(shlex.join(command)).rpartition("\n")
        status, _, issued = last.partition(" ")
        return int(status), json.loads(text) if text.strip() else None, issued

    def log_in(self, password: str) -> tuple[int, Any, str]:
        kuryr = {"name": "kuryr", "domain": {"name": "Default"}}
        identity = {"methods": ["password"], "password": {"user": {**kuryr, "password": password}}}
        body = {"auth": {"identity": identity, "scope": {"project": kuryr}}}
        return self.send(f"{self.keystone}/v3/auth/tokens", "POST", body, "")

    def call(self, path: str, method: str = "GET", body: Any = None) -> Any:
        status, reply, _ = self.send(f"{self.url}/{path}", method, body, self.token)
        assert status == {"POST": 201, "DELETE": 204}.get(method, 200), reply
        return reply

    def refusal(self, path: str, method: str = "GET", body: Any = None) -> tuple[int, str]:
        status, reply, _ = self.send(f"{self.url}/{path}", method, body, self.token)
        return status, reply["NeutronError"]["type"]

    def listed(self, collection: str, query: str) -> list[str]:
        return sorted(row["id"] for row in self.call(f"{collection}?{query}&fields=id")[collection.replace("-", "_")])

    def delete_all(self, collection: str, query: str) -> None:
        for key in self.listed(collection, query):
            self.call(f"{collection}/{key}", "DELETE")


def on_this_host(script: str) -> str:
    return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def connect(which: str, kind: str, root: str) -> Iterator[Cloud]:
    """`kind` is the service's type in the catalog."""
    if which == "real":
        yield Cloud(lambda script: sh("control", script), f"http://{CONTROL}:5000", ids(), kind, root)
        return
    command, pipe = [sys.executable, "-B", "-m", "scale.cloud"], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe) as server:
        started = json.loads(server.stdout.readline())
        yield Cloud(on_this_host, started["url"], started["ids"], kind, root)
