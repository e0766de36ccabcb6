"""The stand-in Keystone, Neutron and Octavia on one loopback port. The user, password and project are all `kuryr`.

The other `USERS` have that password and project too.
`python -m scale.cloud` prints its URL and ids as a line of JSON, and serves until its standard input ends.
"""

import asyncio
import contextlib
import json
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from urllib.parse import parse_qs, urlencode

from scale import wire
from scale.common import USERS, Json
from scale.neutron import PORT_FILTERS, Neutron, refuse_unknown
from scale.octavia import VERSIONS, Octavia
from scale.table import Refusal, Table

OCTAVIA = "/load-balancer"
EXTENSIONS = ["security-groups-rules-belongs-to-default-sg", "stateful-security-group"]


@dataclass(frozen=True)
class Latency:
    """Seconds for every call to Neutron or Octavia, and on top of that for each port that a call creates."""

    call: float = 0
    port: float = 0


@dataclass(frozen=True)
class Call:
    user: str
    service: str
    method: str


class Cloud:
    def __init__(self, latency: Latency) -> None:
        self.neutron, self.octavia = Neutron(), Octavia()
        self.latency = latency
        self.url = ""
        # By method and collection, such as "POST ports", whatever the answer. Logins are not counted.
        self.requests: Counter[str] = Counter()
        self.octavia_requests: Counter[str] = Counter()
        # Calls that a real cloud might have served. A run that has any has measured something else.
        self.unserved: set[str] = set()
        self.requests_by_user: Counter[str] = Counter()
        self.in_flight: list[Call] = []
        # By service.
        self.most_in_flight: Counter[str] = Counter()
        # For each port and each balancer that was ever made: the user, and the port's node or the balancer's name.
        self.ports_made: list[tuple[str, str]] = []
        self.balancers_made: list[tuple[str, str]] = []
        self._tokens = {user: uuid.uuid4().hex for user in USERS}
        self._users = {token: user for user, token in self._tokens.items()}

    async def listen(self) -> asyncio.Server:
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        return server

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                (method, target, _), headers = await wire.read_head(reader)
                status, reply = await self._answer(method, target, headers, await wire.read_body(reader, headers))
                sent = {"Content-Type": "application/json"}
                if "token" in reply:
                    sent["X-Subject-Token"] = self._tokens[reply["token"]["user"]["name"]]
                body = json.dumps(reply).encode() if reply else b""
                writer.write(wire.message(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", sent, body))
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            writer.close()

    async def _answer(self, method: str, target: str, headers: dict[str, str], body: bytes) -> tuple[int, Json]:
        path, _, query = target.partition("?")
        is_octavias = path.startswith(OCTAVIA)
        try:
            request = json.loads(body or b"{}")
            if (method, path) == ("POST", "/v3/auth/tokens"):
                return self._log_in(request["auth"]["identity"]["password"]["user"])
            if path == f"{OCTAVIA}/":
                return 200, VERSIONS
            _, _, *parts = path.removeprefix(OCTAVIA).replace("/lbaas/", "/").split("/")
            (self.octavia_requests if is_octavias else self.requests)[f"{method} {parts[0]}"] += 1
            if not (user := self._users.get(headers.get("x-auth-token", ""))):
                return 401, {"error": {"code": 401, "message": "The request you have made requires authentication."}}
            created = len(request.get("ports", [request])) if (method, parts) == ("POST", ["ports"]) else 0
            with self._serving(Call(user, "Octavia" if is_octavias else "Neutron", method)):
                await asyncio.sleep(self.latency.call + created * self.latency.port)
            route = self._route_octavia if is_octavias else self._route
            status, reply = route(method, parts, parse_qs(query, keep_blank_values=True), request)
            if status == 201:
                self._credit(user, reply)
            return status, reply
        except Refusal as error:
            refusal = error
        except (LookupError, TypeError, ValueError) as error:
            refusal = Refusal(400, "HTTPBadRequest", f"The stand-in cannot serve this: {error!r}")
        if refusal.kind == "HTTPBadRequest":
            self.unserved.add(f"{method} {path}: {refusal}")
        if is_octavias:
            return refusal.status, {"faultcode": "Client", "faultstring": str(refusal)}
        return refusal.status, {"NeutronError": {"type": refusal.kind, "message": str(refusal), "detail": ""}}

    @contextlib.contextmanager
    def _serving(self, call: Call) -> Iterator[None]:
        self.requests_by_user[call.user] += 1
        self.in_flight.append(call)
        self.most_in_flight |= Counter(it.service for it in self.in_flight)
        try:
            yield
        finally:
            self.in_flight.remove(call)

    def _credit(self, user: str, made: Json) -> None:
        ports = [made["port"]] if "port" in made else made.get("ports", [])
        self.ports_made += [(user, port["binding:host_id"]) for port in ports]
        if "loadbalancer" in made:
            self.balancers_made.append((user, made["loadbalancer"].get("name", "")))

    def _log_in(self, user: Json) -> tuple[int, Json]:
        if user["name"] not in USERS or user["password"] != "kuryr":
            return 401, {"error": {"code": 401, "message": "The request you have made requires authentication."}}
        now = datetime.now(UTC)
        endpoint = {"interface": "public", "region": "RegionOne", "region_id": "RegionOne"}
        token = {
            "issued_at": f"{now:%Y-%m-%dT%H:%M:%S.%fZ}",
            "expires_at": f"{now + timedelta(hours=1):%Y-%m-%dT%H:%M:%S.%fZ}",
            "user": {"id": user["name"], "name": user["name"]},
            "project": {"id": self.neutron.project, "name": "kuryr"},
            "catalog": [
                {"type": "network", "name": "neutron", "endpoints": [endpoint | {"url": self.url}]},
                {"type": "load-balancer", "name": "octavia", "endpoints": [endpoint | {"url": self.url + OCTAVIA}]},
            ],
        }
        return 201, {"token": token}

    def _route(self, method: str, parts: list[str], query: dict[str, list[str]], body: Json) -> tuple[int, Json]:
        neutron, noun = self.neutron, parts[0].replace("-", "_")[:-1]
        match method, *parts:
            case "GET", "network-ip-availabilities", key:
                return 200, {"network_ip_availability": neutron.availability(key)}
            case "GET", "extensions":
                return 200, {"extensions": [{"alias": alias} for alias in EXTENSIONS]}
            case "GET", "qos", "policies":
                # The collector asks. No pod here has a limit.
                return 200, {"policies": []}
            case "GET", "quotas", project, "details":
                return 200, {"quota": neutron.quota_details(project)}
            case "PUT", "quotas", project:
                neutron.port_quotas[project] = body["quota"]["port"]
                return 200, body
            case "DELETE", "quotas", project:
                del neutron.port_quotas[project]
                return 204, {}
            case "POST", "ports" if "ports" in body:
                return 201, {"ports": neutron.create_ports(body["ports"])}
            case "POST", "ports":
                return 201, {"port": neutron.create_ports([body["port"]])[0]}
            case "PUT", "ports", key:
                return 200, {"port": neutron.update_port(key, body["port"])}
            case "POST", "security-group-rules" if noun in body:
                return 201, {noun: neutron.groups.add_rules([body[noun]])[0]}
            case "POST", "security-group-rules":
                return 201, {"security_group_rules": neutron.groups.add_rules(body["security_group_rules"])}
            case "PUT", ("security-groups" | "address-scopes") as collection, key:
                neutron.tables[collection].get(key).update(body[noun])
                return 200, {noun: neutron.tables[collection].get(key)}
            case "PUT", "ports", key, "tags":
                neutron.ports.get(key)["tags"] = body["tags"]
                return 200, body
            case "GET", collection:
                return 200, self._list(collection, neutron.tables[collection], query)
            case "GET", collection, key:
                return 200, {noun: neutron.tables[collection].get(key)}
            case "POST", collection:
                return 201, {noun: neutron.create(collection, body[noun])}
            case "DELETE", collection, key:
                neutron.delete(collection, key)
                return 204, {}
        raise Refusal(400, "HTTPBadRequest", "The stand-in has no such call: see tests/scale/cloud.py")

    def _route_octavia(
        self, method: str, parts: list[str], query: dict[str, list[str]], body: Json
    ) -> tuple[int, Json]:
        octavia = self.octavia
        octavia.catch_up()
        match method, *parts:
            case "GET", collection:
                return 200, self._list(collection, octavia.tables[collection], query)
            case "GET", "loadbalancers", key:
                return 200, {"loadbalancer": octavia.balancers.get(key)}
            case "POST", "loadbalancers":
                return 201, {"loadbalancer": octavia.create(body["loadbalancer"])}
            case "DELETE", "loadbalancers", key if query == {"cascade": ["true"]}:
                octavia.delete(key)
                return 204, {}
            case "GET", "pools", pool, "members":
                return 200, {"members": octavia.members_of(pool)}
            case "POST", "pools", pool, "members":
                return 201, {"member": octavia.add_member(pool, body["member"])}
            case "DELETE", "pools", pool, "members", key:
                octavia.remove_member(pool, key)
                return 204, {}
        raise Refusal(400, "HTTPBadRequest", "The stand-in has no such call: see tests/scale/cloud.py")

    def _list(self, collection: str, table: Table, query: dict[str, list[str]]) -> Json:
        filters = {name: values for name, values in query.items() if name not in ("fields", "limit", "marker")}
        if collection == "ports":
            if groups := filters.pop("security_groups", None):
                filters["id"] = [port for group in groups for port in self.neutron.groups.members[group]]
            if conditions := filters.pop("fixed_ips", None):
                filters["id"] = self.neutron.ports_at(conditions, filters.get("id", table.rows))
            refuse_unknown(set(filters), PORT_FILTERS)
        limit, fields = int(query.get("limit", ["0"])[0]) or None, query.get("fields")
        rows = table.page(filters, query.get("marker", [""])[0], limit)
        key = collection.replace("-", "_")
        reply: Json = {key: [{name: row[name] for name in fields if name in row} for row in rows] if fields else rows}
        # Neutron does not look ahead, so a full last page has a link too.
        if len(rows) == limit:
            following = urlencode(query | {"marker": [rows[-1]["id"]]}, doseq=True)
            reply[f"{key}_links"] = [{"rel": "next", "href": f"{self.url}/v2.0/{collection}?{following}"}]
        return reply


async def serve_alone() -> None:
    cloud = Cloud(Latency())
    cloud.neutron.add_host("node1")
    async with await cloud.listen():
        print(json.dumps({"url": cloud.url, "ids": cloud.neutron.ids}), flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve_alone())
