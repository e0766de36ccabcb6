"""The lab's etcd and kube-apiserver, with nothing else of Kubernetes."""

import asyncio
import contextlib
import json
import os
import secrets
import ssl
import subprocess
import time
from pathlib import Path

from scale import audit
from scale.common import ADDRESS, DAEMON_USER, USERS, Failure
from scale.kube import PORT, Kube
from scale.process import Process

CACHE = Path(os.environ.get("LAB_CACHE", "/var/tmp/kuryr-lab"))
BIN = CACHE / "kubernetes/bin"
URL = f"https://{ADDRESS}:{PORT}"
# Trades memory for CPU time, which is what limits the run.
LAZY_COLLECTOR = {"GOGC": "400", "GOMEMLIMIT": "10GiB"}


def from_image(program: str, folder: str = "bin") -> list[str | Path]:
    """The image's own loader and libraries, since the host's may be older."""
    for loader in (CACHE / "image/usr/lib").glob("*-linux-gnu/ld-linux*"):
        return [loader, "--library-path", loader.parent, CACHE / "image/usr" / folder / program]
    raise Failure(f"{CACHE} holds no lab image: run 'make lab-image', or set LAB_CACHE")


def output_of(command: list[str | Path], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, env={})
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} failed: {done.stderr}")
    return done.stdout


class ControlPlane:
    def __init__(self, scratch: Path, logs: Path, cleanup: contextlib.ExitStack) -> None:
        self._scratch, self._cleanup = scratch, cleanup
        self._admin_token = secrets.token_hex()
        self.ca_file = scratch / "apiserver.crt"
        self.token_files = {user: scratch / f"{user}.token" for user in (*USERS, DAEMON_USER)}
        self.audit = audit.Audit(scratch / "audit.log")

        tokens = f"{self._admin_token},admin,admin,system:masters\n"
        for user, file in self.token_files.items():
            file.write_text(token := secrets.token_hex())
            tokens += f"{token},{user},{user},kuryr:{'nodes' if user == DAEMON_USER else 'controllers'}\n"
        (scratch / "tokens.csv").write_text(tokens)
        (scratch / "audit.json").write_text(json.dumps(audit.policy()))
        key = scratch / "service-accounts.key"
        key.write_text(output_of([*from_image("openssl"), "genrsa", "2048"]))

        etcd = [f"--data-dir={scratch}/etcd", "--unsafe-no-fsync", f"--quota-backend-bytes={2**33}", "--log-level=warn"]
        etcd += ["--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379"]
        self.etcd = Process([*from_image("etcd"), *etcd], logs / "etcd.log", LAZY_COLLECTOR)
        cleanup.callback(self.etcd.kill)
        server = [
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={ADDRESS}",
            f"--secure-port={PORT}",
            f"--advertise-address={ADDRESS}",
            # The Service `kubernetes` gets no endpoint, since no pod calls it.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/17",
            f"--cert-dir={scratch}",
            "--authorization-mode=RBAC",
            f"--token-auth-file={scratch}/tokens.csv",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--audit-policy-file={scratch}/audit.json",
            f"--audit-log-path={self.audit.log}",
            # In megabytes. A rotation would lose counts.
            "--audit-log-maxsize=100000",
        ]
        self.server = Process([BIN / "kube-apiserver", *server], logs / "kube-apiserver.log", LAZY_COLLECTOR)
        cleanup.callback(self.server.kill)

    def client(self) -> Kube:
        client = Kube(self.ca_file, self._admin_token)
        self._cleanup.callback(client.close)
        return client

    async def await_ready(self) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            # The server writes its certificate as it starts.
            with contextlib.suppress(OSError, ssl.SSLError):
                if (await self.client().send("GET", "/readyz"))[0] == 200:
                    return
            await asyncio.sleep(0.5)
        raise Failure(f"the API server is not ready after two minutes: see {self.server.log}")

    def apply(self, manifests: str) -> None:
        kubectl: list[str | Path] = [BIN / "kubectl", f"--server={URL}", f"--certificate-authority={self.ca_file}"]
        kubectl += [f"--token={self._admin_token}", "--kubeconfig=/dev/null", f"--cache-dir={self._scratch}/kubectl"]
        output_of([*kubectl, "create", "--validate=false", "--filename=-"], manifests)
        output_of([*kubectl, "wait", "--for=condition=Established", "--all", "customresourcedefinitions"])
