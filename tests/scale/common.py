"""What every module of the run shares."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
# Each controller has a user of its own in Kubernetes and in Keystone, so that the servers can tell who did what.
USERS = ("kuryr", "kuryr-second", "kuryr-third")
DAEMON_USER = "kuryr-node"
# The API server's. It is on the run's loopback device, and the real daemon reaches it from another network namespace.
ADDRESS = "192.0.2.1"
READS = ("GET", "get", "list", "watch")


class Failure(Exception):
    """The run cannot go on. The message names the cause and where to look."""


async def until(
    done: Callable[[], object], seconds: float, complaint: Callable[[], str], interval: float = 0.1
) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise Failure(f"after {seconds:.0f} s {complaint()}")
        await asyncio.sleep(interval)
