"""A frugal Kubernetes client: a few kept connections, and no reply parsed unless it is wanted."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from scale import wire
from scale.common import ADDRESS, Failure, Json

PORT = 6443
CONNECTIONS = 12
JSON = "application/json"
# The cheapest for the server to write.
UNREAD = f"application/vnd.kubernetes.protobuf, {JSON}"
METADATA_ONLY = f"{JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
OWN_METADATA = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
KURYR = "/apis/openstack.org/v1"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Kube:
    def __init__(self, ca_file: Path, token: str) -> None:
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._token = token
        self._idle: list[Connection] = []
        self._turns = asyncio.Semaphore(CONNECTIONS)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _connect(self) -> Connection:
        return await asyncio.open_connection(ADDRESS, PORT, ssl=self._tls, limit=2**22)

    def _message(self, method: str, path: str, body: Json | None, accept: str) -> bytes:
        headers = {"Host": ADDRESS, "Authorization": f"Bearer {self._token}", "User-Agent": "scale"}
        headers |= {"Accept": accept, "Content-Type": "application/merge-patch+json" if method == "PATCH" else JSON}
        return wire.message(f"{method} {path} HTTP/1.1", headers, json.dumps(body).encode() if body else b"")

    async def send(self, method: str, path: str, body: Json | None = None, accept: str = UNREAD) -> tuple[int, bytes]:
        async with self._turns:
            # The server closes connections that have been idle for long.
            self._idle = [idle for idle in self._idle if not idle[0].at_eof() and not idle[1].is_closing()]
            reader, writer = self._idle.pop() if self._idle else await self._connect()
            try:
                writer.write(self._message(method, path, body, accept))
                (_, status, _), headers = await wire.read_head(reader)
                reply = await wire.read_body(reader, headers)
            except (asyncio.IncompleteReadError, OSError) as error:
                raise Failure(f"{method} {path} broke off ({error!r}): see kube-apiserver.log") from None
            self._idle.append((reader, writer))
            return int(status), reply

    async def call(self, method: str, path: str, body: Json | None = None, accept: str = UNREAD) -> bytes:
        status, reply = await self.send(method, path, body, accept)
        if status >= 300:
            raise Failure(f"{method} {path} gave {status} {reply[:600]!r}: see kube-apiserver.log")
        return reply

    async def pages(self, path: str, accept: str = JSON) -> AsyncIterator[Json]:
        marker = ""
        while True:
            page = json.loads(await self.call("GET", f"{path}?limit=500&continue={marker}", accept=accept))
            yield page
            if not (marker := page["metadata"].get("continue")):
                return

    async def items(self, path: str, accept: str = JSON) -> AsyncIterator[Json]:
        async for page in self.pages(path, accept):
            for item in page["items"] or ():
                yield item

    async def follow(self, path: str, handle: Callable[[str, Json], None]) -> None:
        """Hands over every object and every change, for ever. After a gap it lists again, as `LISTED`."""
        version = ""
        while True:
            if not version:
                async for page in self.pages(path):
                    version = page["metadata"]["resourceVersion"]
                    for item in page["items"]:
                        handle("LISTED", item)
            async for event in self._watch(f"{path}?watch=1&allowWatchBookmarks=true&resourceVersion={version}"):
                version = "" if event["type"] == "ERROR" else event["object"]["metadata"]["resourceVersion"]
                if event["type"] not in ("ERROR", "BOOKMARK"):
                    handle(event["type"], event["object"])
            await asyncio.sleep(0.1)

    async def _watch(self, path: str) -> AsyncIterator[Json]:
        reader, writer = await self._connect()
        try:
            writer.write(self._message("GET", path, None, JSON))
            (_, status, _), _ = await wire.read_head(reader)
            # A watch cache that is still filling answers 429.
            if status == "429":
                return
            if status != "200":
                raise Failure(f"GET {path} gave {status}: see kube-apiserver.log")
            rest = b""
            async for chunk in wire.read_chunks(reader):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield json.loads(line)
        except (asyncio.IncompleteReadError, ConnectionError):
            # The server drops a watcher that falls behind.
            return
        finally:
            writer.transport.abort()
