"""One client for the lab's cloud and for its two stand-ins.

The stand-in in Rust serves `tests/controller/`. The one in Python serves `make scale`, and imitates less.
"""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from contracts import relay
from support.lab import CONTROL, LAB, ids

Json = dict[str, Any]

TESTS = Path(__file__).parents[2]
STAND_INS = Path(os.environ.get("STAND_INS", TESTS.parent / "target/debug/stand-ins")).absolute()
REAL_AND_RUST = ["real", "rust"]
ALL_CLOUDS = [*REAL_AND_RUST, "python"]
DEFAULT_DOMAIN = {"domain": {"name": "Default"}}
# What follows the catalog's URL, by the service's type.
ROOTS = {"network": "/v2.0", "load-balancer": "/v2/lbaas", "key-manager": "/v1"}


@dataclass(frozen=True)
class Answer:
    status: int
    body: Any
    headers: dict[str, str]


def singular(collection: str) -> str:
    name = collection.rpartition("/")[2].replace("-", "_")
    return name.removesuffix("ies") + "y" if name.endswith("ies") else name.removesuffix("s")


@dataclass(frozen=True)
class Api:
    """One service, called with one token."""

    exchange: Callable[..., Any]
    url: str
    token: str = ""

    def send(self, path: str, method: str = "GET", body: Any = None, revision: int | None = None) -> Answer:
        headers = {"X-Auth-Token": self.token}
        if revision is not None:
            headers["If-Match"] = f"revision_number={revision}"
        return Answer(*self.exchange(method, f"{self.url}/{path}", headers, body))

    def call(self, path: str, method: str = "GET", body: Any = None) -> Any:
        answer = self.send(path, method, body)
        assert answer.status == {"POST": 201, "DELETE": 204}.get(method, 200), answer.body
        return answer.body

    def refusal(self, path: str, method: str = "GET", body: Any = None, revision: int | None = None) -> tuple[int, str]:
        """The status, with Neutron's type of error or else with Octavia's message."""
        answer = self.send(path, method, body, revision)
        assert answer.status >= 400, answer.body
        return answer.status, answer.body.get("faultstring") or answer.body["NeutronError"]["type"]

    def get(self, collection: str, key: str) -> Json:
        return self.call(f"{collection}/{key}")[singular(collection)]

    def create(self, collection: str, **fields: Any) -> Json:
        return self.call(collection, "POST", {singular(collection): fields})[singular(collection)]

    def update(self, collection: str, key: str, **fields: Any) -> Json:
        return self.call(f"{collection}/{key}", "PUT", {singular(collection): fields})[singular(collection)]

    def delete(self, collection: str, key: str) -> None:
        self.call(f"{collection}/{key}", "DELETE")

    def refuses_to_create(self, collection: str, **fields: Any) -> tuple[int, str]:
        return self.refusal(collection, "POST", {singular(collection): fields})

    def refuses_to_update(self, collection: str, key: str, **fields: Any) -> tuple[int, str]:
        return self.refusal(f"{collection}/{key}", "PUT", {singular(collection): fields})

    def rows(self, collection: str, query: str = "") -> list[Json]:
        return self.call(f"{collection}?{query}")[collection.rpartition("/")[2].replace("-", "_")]

    def listed(self, collection: str, query: str) -> list[str]:
        return sorted(row["id"] for row in self.rows(collection, f"{query}&fields=id"))

    def delete_all(self, collection: str, query: str) -> None:
        for key in self.listed(collection, query):
            self.delete(collection, key)


class Cloud:
    """A cloud as one user of the project `kuryr` sees it. `ids` has the names of the lab's `ids.env`."""

    def __init__(self, anonymous: Api, ids: dict[str, str], user: str = "kuryr") -> None:
        self.anonymous = anonymous
        self.ids = ids
        self.login = self.log_in(password_of(user, "kuryr"))
        self.keystone = Api(anonymous.exchange, anonymous.url, self.login.headers["x-subject-token"])

    def log_in(self, identity: Json, project: str | None = "kuryr") -> Answer:
        auth = {"identity": {"methods": list(identity), **identity}}
        scope = {"scope": {"project": {"name": project, **DEFAULT_DOMAIN}}} if project else {}
        return self.anonymous.send("auth/tokens", "POST", {"auth": auth | scope})

    def api(self, service_type: str) -> Api:
        (service,) = (entry for entry in self.login.body["token"]["catalog"] if entry["type"] == service_type)
        (url,) = (endpoint["url"] for endpoint in service["endpoints"] if endpoint["interface"] == "public")
        return Api(self.keystone.exchange, url.rstrip("/") + ROOTS[service_type], self.keystone.token)

    def add_user(self, undo: contextlib.ExitStack, role: str) -> Json:
        """Its password is `kuryr`."""
        user = self.keystone.create("users", name=unique(), password="kuryr", domain_id="default")
        undo.callback(self.keystone.delete, "users", user["id"])
        (found,) = self.keystone.rows("roles", f"name={role}")
        path = f"projects/{self.ids['PROJECT']}/users/{user['id']}/roles/{found['id']}"
        assert self.keystone.send(path, "PUT").status == 204
        return user

    def as_user(self, user: Json) -> "Cloud":
        return Cloud(self.anonymous, self.ids, user["name"])


def unique() -> str:
    return f"contract-{uuid.uuid4().hex[:12]}"


def password_of(user: str, password: str) -> Json:
    return {"password": {"user": {"name": user, "password": password, **DEFAULT_DOMAIN}}}


def part(found: Json, expected: Json) -> Json:
    """Those fields of `found` that `expected` has."""
    return {name: found.get(name) for name in expected}


def connect(which: str, *choices: str) -> Iterator[Cloud]:
    """`choices` are further arguments for the stand-in in Rust."""
    command = {
        "real": [LAB, "on", "control", "python3", "-c", Path(relay.__file__).read_text()],
        "rust": [STAND_INS, "openstack", *choices],
        "python": [sys.executable, "-B", "-m", "scale.cloud"],
    }[which]
    with subprocess.Popen(command, cwd=TESTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def exchange_in_lab(*arguments: Any) -> Any:
            print(json.dumps(arguments), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if which == "real":
            yield Cloud(Api(exchange_in_lab, f"http://{CONTROL}:5000/v3"), ids())
        else:
            started = json.loads(process.stdout.readline())
            keystone = started["url"] + ("/identity/v3" if which == "rust" else "/v3")
            yield Cloud(Api(relay.exchange, keystone), started["ids"])
