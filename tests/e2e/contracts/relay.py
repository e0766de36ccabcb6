"""Makes HTTP calls for the contract tests.

The lab's network cannot be reached from the host, so this also runs as a program on `control`. There it reads the
arguments of each call from a line of JSON, and prints the answer as another.
"""

import contextlib
import http.client
import json
import sys
from typing import Any
from urllib.parse import urlsplit


def exchange(method: str, url: str, headers: dict[str, str], body: Any) -> tuple[int, Any, dict[str, str]]:
    """Returns the status, the body and the headers of the answer."""
    parts = urlsplit(url)
    target = f"{parts.path}?{parts.query}".removesuffix("?")
    headers = {"Accept": "application/json", "Content-Type": "application/json", **headers}
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request(method, target, None if body is None else json.dumps(body), headers)
        answer = connection.getresponse()
        text = answer.read().strip()
    received = {name.lower(): value for name, value in answer.getheaders()}
    return answer.status, json.loads(text) if text else None, received


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(exchange(*json.loads(line))), flush=True)
