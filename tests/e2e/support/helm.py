"""Helm and the chart, on the lab's machine `control`."""

import json
import shutil
import subprocess
from functools import cache
from typing import Any

from support.installs import ROOT, run
from support.lab import LAB, SHARE

CHART = "/lab/share/chart"


@cache
def install_helm() -> None:
    """Puts Helm and the chart, as the packages ship it, where the lab's machines see them."""
    run(ROOT / "tools/checker", "helm", "version")
    shutil.copy(shutil.which("helm") or ROOT / "target/checkers/helm/bin/helm", SHARE / "helm")
    shutil.copytree(ROOT / "etc/kuryr/helm", SHARE / "chart", dirs_exist_ok=True)


def try_helm(*arguments: str, **values: Any) -> subprocess.CompletedProcess[str]:
    install_helm()
    command = [LAB, "on", "control", "/lab/share/helm", *arguments, *(["--values", "-"] if values else [])]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=1200)


def helm(*arguments: str, **values: Any) -> str:
    """Returns all that Helm prints, which includes the logs of its hooks."""
    done = try_helm(*arguments, **values)
    assert done.returncode == 0, f"helm {arguments}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr
