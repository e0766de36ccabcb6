"""Counts the Kubernetes requests of the controllers and the real daemon from the API server's audit log."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from scale.common import DAEMON_USER, READS, USERS, Json


def policy() -> Json:
    """One line for each request, written when it arrives. So refused requests and open watches count too."""
    return {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete", "Panic"],
        "rules": [{"level": "Metadata", "users": [*USERS, DAEMON_USER]}, {"level": "None"}],
    }


class Request(NamedTuple):
    verb: str
    # The path and the selectors, which tell one watch from another.
    subject: str

    @classmethod
    def of(cls, event: Json) -> "Request":
        url = urlsplit(event["requestURI"])
        selectors = [values[0] for name, values in parse_qs(url.query).items() if name.endswith("Selector")]
        return cls(event["verb"], " ".join([url.path, *selectors]))


class Audit:
    def __init__(self, log: Path) -> None:
        self.log = log
        self._offset = 0
        self._counts: Counter[str] = Counter()
        self._writes: Counter[str] = Counter()
        self._writers: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._of_daemon: list[Request] = []

    def daemon_requests(self) -> list[Request]:
        """So far, in their order. Everything else here is about the controllers."""
        self._catch_up()
        return self._of_daemon.copy()

    def requests(self) -> Counter[str]:
        """So far, by verb and resource, such as "patch kuryrportpools/status"."""
        self._catch_up()
        return self._counts.copy()

    def writes(self) -> Counter[str]:
        """So far, by user, but for leases."""
        self._catch_up()
        return self._writes.copy()

    def writers(self) -> dict[tuple[str, str], set[str]]:
        """Who has changed each object, by its resource and name. The log has no name for what is being created."""
        self._catch_up()
        return dict(self._writers)

    def _catch_up(self) -> None:
        with self.log.open("rb") as lines:
            lines.seek(self._offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                event = json.loads(line)
                if event["user"]["username"] == DAEMON_USER:
                    self._of_daemon.append(Request.of(event))
                    continue
                target = event.get("objectRef", {})
                resource = "/".join(target[part] for part in ("resource", "subresource") if part in target)
                self._counts[f"{event['verb']} {resource or event['requestURI']}"] += 1
                if event["verb"] not in READS and resource != "leases":
                    self._writes[user := event["user"]["username"]] += 1
                    if "name" in target:
                        self._writers[target["resource"], target["name"]].add(user)
