"""Counts one user's Kubernetes requests from the API server's audit log."""

import json
from collections import Counter
from pathlib import Path

from scale.common import Json


def policy(user: str) -> Json:
    """One line for each request, written when it arrives. So refused requests and open watches count too."""
    return {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete", "Panic"],
        "rules": [{"level": "Metadata", "users": [user]}, {"level": "None"}],
    }


class Audit:
    def __init__(self, log: Path) -> None:
        self.log = log
        self._offset = 0
        self._counts: Counter[str] = Counter()

    def requests(self) -> Counter[str]:
        """So far, by verb and resource, such as "patch kuryrportpools/status"."""
        with self.log.open("rb") as lines:
            lines.seek(self._offset)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                event = json.loads(line)
                target = event.get("objectRef", {})
                resource = "/".join(target[part] for part in ("resource", "subresource") if part in target)
                self._counts[f"{event['verb']} {resource or event['requestURI']}"] += 1
        return self._counts.copy()
