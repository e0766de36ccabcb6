"""A namespace of the lab's Kubernetes, for measurements.

It keeps connections open and watches, since starting kubectl costs more CPU time than starting a pod.
"""

import base64
import http.client
import json
import os
import re
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

CONTROL = "192.0.2.10"
TIMEOUT = 240

T = TypeVar("T")
Json = dict[str, Any]


def until(find: Callable[[], T | None], what: str, interval: float = 0.5, timeout: float = TIMEOUT) -> T:
    deadline = time.monotonic() + timeout
    while (found := find()) is None:
        if time.monotonic() > deadline:
            sys.exit(f"waited {timeout} s for {what}: see the CNI's journals and `kubectl get events -A`")
        time.sleep(interval)
    return found


def lab_ids() -> dict[str, str]:
    return dict(line.split("=") for line in Path("/lab/share/ids.env").read_text().split())


def admin_tls() -> ssl.SSLContext:
    context = ssl.create_default_context(cafile="/lab/share/pki/ca.crt")
    parts = re.findall(r"client-(?:certificate|key)-data: (\S+)", Path(os.environ["KUBECONFIG"]).read_text())
    with tempfile.NamedTemporaryFile() as pem:
        pem.write(b"".join(map(base64.b64decode, parts)))
        pem.flush()
        context.load_cert_chain(pem.name)
    return context


def is_ready(pod: Json) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = f"/api/v1/namespaces/{name}"
        self.pods: dict[str, Json] = {}
        self._changed = threading.Condition()
        self._tls = admin_tls()
        self._thread = threading.local()
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        until(lambda: self.items(f"{self.path}/serviceaccounts") or None, "the default ServiceAccount", 0.1)
        watch = self._connect(None)
        watch.request("GET", f"{self.path}/pods?watch=true&resourceVersion=0")
        threading.Thread(target=self._follow, args=[watch.getresponse()], daemon=True).start()

    def _connect(self, timeout: float | None) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(CONTROL, 6443, context=self._tls, timeout=timeout)

    def _follow(self, events: http.client.HTTPResponse) -> None:
        for event in map(json.loads, events):
            name = event["object"]["metadata"]["name"]
            with self._changed:
                if event["type"] == "DELETED":
                    del self.pods[name]
                else:
                    self.pods[name] = event["object"]
                self._changed.notify_all()

    def call(self, method: str, path: str, body: Json | None = None) -> str:
        # The API server closes a connection that has been idle for 90 s.
        if time.monotonic() > getattr(self._thread, "expires", 0):
            self._thread.connection = self._connect(TIMEOUT)
        self._thread.expires = time.monotonic() + 60
        connection: http.client.HTTPSConnection = self._thread.connection
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": kind})
        response = connection.getresponse()
        text = response.read().decode()
        if response.status >= 300:
            sys.exit(f"Kubernetes answered {method} {path} with {response.status}: {text}")
        return text

    def items(self, path: str) -> list[Json]:
        return list(json.loads(self.call("GET", path))["items"])

    def wait(self, condition: Callable[[], object], what: str) -> None:
        """Waits until the condition holds. It is checked whenever `pods` changes."""
        with self._changed:
            if not self._changed.wait_for(condition, TIMEOUT):
                sys.exit(f"waited {TIMEOUT} s for {what}: see the CNI's journals and `kubectl get events -A`")

    @staticmethod
    def pod_spec(script: str, node: str, as_node: bool = False) -> Json:
        """With `as_node`, the script runs with the node's files."""
        container: Json = {"name": "main", "image": "lab.test/tools:1", "command": ["sh", "-c", script]}
        spec = {"nodeName": node, "automountServiceAccountToken": False, "containers": [container]}
        if as_node:
            container["command"][:0] = ["chroot", "/node"]
            container["volumeMounts"] = [{"name": "node", "mountPath": "/node"}]
            spec["volumes"] = [{"name": "node", "hostPath": {"path": "/"}}]
        return spec

    def start(
        self, name: str, script: str, node: str, role: str = "", as_node: bool = False, privileged: bool = False
    ) -> float:
        """Creates a pod, and returns the time just before the request was sent."""
        spec = self.pod_spec(script, node, as_node)
        if privileged:
            spec["containers"][0]["securityContext"] = {"privileged": True}
        pod = {"metadata": {"name": name, "labels": {"role": role or name}}, "spec": spec}
        sent = time.time()
        self.call("POST", f"{self.path}/pods", pod)
        return sent

    def ready(self, *names: str) -> None:
        self.wait(lambda: all(n in self.pods and is_ready(self.pods[n]) for n in names), f"{', '.join(names)} to run")

    def log(self, name: str) -> list[tuple[float, str]]:
        text = self.call("GET", f"{self.path}/pods/{name}/log?timestamps=true")
        lines = (line.split(" ", 1) for line in text.splitlines())
        return [(datetime.fromisoformat(stamp).timestamp(), words) for stamp, words in lines]

    def logged(self, name: str, wanted: str, since: float = 0) -> float:
        """Returns the time at which the pod first logged the wanted line."""
        return until(
            lambda: next((at for at, text in self.log(name) if at > since and text == wanted), None),
            f"{name} to log '{wanted}'",
        )

    def delete(self, name: str) -> None:
        self.call("DELETE", f"{self.path}/pods/{name}")
        self.wait(lambda: name not in self.pods, f"{name} to go")

    def clear(self) -> None:
        self.call("DELETE", f"{self.path}/pods")
        self.wait(lambda: not self.pods, "the pods to go")
