"""A child process with its log, and what /proc says it costs."""

import asyncio
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from scale.common import Failure, until


class Process:
    def __init__(self, command: Sequence[str | Path], log: Path, env: dict[str, str]) -> None:
        self.log = log
        self._stopped = False
        with log.open("ab") as output:
            # Nothing is inherited, so that the caller's OS_ and KUBERNETES_ variables cannot point it elsewhere.
            self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env)

    @property
    def running(self) -> bool:
        """False once we have stopped it. Any other end is a failure."""
        if not self._stopped and (status := self._child.poll()) is not None:
            raise Failure(f"{self.log.stem} ended with status {status}: see {self.log}")
        return not self._stopped

    async def supervise(self) -> None:
        while self.running:
            await asyncio.sleep(0.5)

    async def stop(self) -> None:
        self._stopped = self.running
        self._child.terminate()
        await until(lambda: self._child.poll() is not None, 60, lambda: f"{self.log.stem} still runs: see {self.log}")

    def kill(self) -> None:
        self._stopped = True
        self._child.kill()
        self._child.wait()

    def cpu_seconds(self) -> float:
        user, system = self.read("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def memory_mib(self) -> dict[str, float]:
        text = self.read("status") + self.read("smaps_rollup")
        found = dict(re.findall(r"^(\w+):\s+(\d+) kB$", text, re.MULTILINE))
        return {name: int(found[key]) / 1024 for name, key in (("peak_rss", "VmHWM"), ("rss", "Rss"), ("pss", "Pss"))}

    def read(self, name: str) -> str:
        if not self.running:
            raise Failure(f"{self.log.stem} was measured after it was stopped: measure it first")
        return Path(f"/proc/{self._child.pid}/{name}").read_text()
