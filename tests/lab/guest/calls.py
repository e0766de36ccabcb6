"""A pod on node2 that calls port 80 at a steady rate, and when each server on node1 begins or ceases to answer it."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cluster import Json, Namespace, until

SHARE = Path("/lab/share")
CALLS_A_SECOND = 60
SILENCE = 3


def answer(port: int) -> str:
    """A script that answers with its pod's name."""
    return f"""exec python3 -c 'import socket
server = socket.create_server(("", {port}))
while True:
    with server.accept()[0] as client:
        client.send(socket.gethostname().encode())'"""


class Caller:
    def __init__(self, space: Namespace, settle: Callable[[], bool], outside: bool = False) -> None:
        """With `outside`, the calls come from the network namespace `public` on node1."""
        self._settle, self.was_quiet = settle, True
        self.call("0.0.0.0", 0)
        self._log = (SHARE / "calls.log").open("w+")
        # By server: when the first reply came, and when the last call that it answered was sent.
        self._first: dict[str, float] = {}
        self._last: dict[str, float] = {}
        if outside:
            space.start(
                "caller",
                "exec nsenter --net=/run/netns/public /lab/guest/caller",
                "node1",
                as_node=True,
                privileged=True,
            )
        else:
            space.start("caller", "exec /lab/guest/caller", "node2", as_node=True)

    def call(self, address: str, rate: float) -> None:
        (SHARE / "calls.new").write_text(f"{address} {rate}")
        (SHARE / "calls.new").rename(SHARE / "calls.order")

    def _listen(self) -> None:
        for sent, answered, name in map(str.split, self._log.readlines()):
            self._first.setdefault(name, float(answered))
            self._last[name] = float(sent)

    def begin(self, address: str, rate: float) -> float:
        """Waits until the lab is quiet first."""
        self.call(address, 0)
        self.was_quiet &= self._settle()
        return self.aim(address, rate)

    def aim(self, address: str, rate: float) -> float:
        """Turns to this address at once, and forgets who has answered so far."""
        self.call(address, rate)
        time.sleep(0.2)
        self._listen()
        self._first.clear()
        return time.time()

    def heard(self, name: str) -> float:
        def first() -> float | None:
            self._listen()
            return self._first.get(name)

        return until(first, f"{name} to answer", 0.1)

    def first_reply(self) -> float:
        def first() -> float | None:
            self._listen()
            return min(self._first.values(), default=None)

        return until(first, "an answer", 0.1)

    def last_heard(self, name: str, since: float) -> float:
        def last() -> float | None:
            self._listen()
            at = max(since, self._last.get(name, 0))
            return at if time.time() > at + SILENCE else None

        return until(last, f"{name} to fall silent", 0.1)

    def figures(self, samples: Mapping[str, Sequence[float]]) -> Json:
        medians = {f"{name}_s": statistics.median(values) for name, values in samples.items()}
        rounded = {name: [round(value, 3) for value in values] for name, values in samples.items()}
        return {"quiet": self.was_quiet, **medians, "seconds": rounded}
