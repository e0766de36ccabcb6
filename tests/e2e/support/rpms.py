"""rpm on the lab's machines, and stand-ins for what an Enterprise Linux would have."""

import shutil
from pathlib import Path

from support.installs import ROOT, only, run
from support.lab import SHARE, sh

OURS = ("kuryr-common", "kuryr-controller", "kuryr-daemon")
DIRECTORY = SHARE / "rpms"
PYTHON_KURYR = "openstack-kuryr-kubernetes"


def fetch_rpm(scratch: Path) -> None:
    """The machines have no route out, so the host's apt downloads what their image lacks."""
    (scratch / "lists" / "partial").mkdir(parents=True)
    settings = {
        "Dir": SHARE.parents[1] / "image",
        "Dir::State::status": SHARE.parents[1] / "image/var/lib/dpkg/status",
        "Dir::State::lists": scratch / "lists",
        "Dir::Cache": scratch,
        "Dir::Cache::archives": DIRECTORY,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "rpm")


def build(spec: Path, scratch: Path, suffix: str = "", **macros: str | Path) -> None:
    macros |= {"_topdir": scratch, "_rpmdir": DIRECTORY, "_rpmfilename": f"%%{{NAME}}{suffix}.rpm"}
    run("rpmbuild", "-bb", "--nodeps", *(f"--define={name} {value}" for name, value in macros.items()), spec)


def build_next_release(scratch: Path) -> None:
    """Rebuilds the source package with a later release number and the same programs."""
    programs = scratch / "unpacked"
    programs.mkdir()
    for name in OURS:
        run("sh", "-c", 'rpm2archive - <"$1" | tar -xz -C "$2"', "-", DIRECTORY / f"{name}.rpm", programs)
    run("rpm", "--install", "--nodeps", f"--define=_topdir {scratch}", only("kuryr-*.src.rpm"))
    build(scratch / "SPECS/kuryr.spec", scratch, ".next", dist=".next", programs=programs / "usr/bin")


def prepare(scratch: Path) -> None:
    """Leaves each package in /lab/share/rpms, as NAME.rpm."""
    (DIRECTORY / "partial").mkdir(parents=True, exist_ok=True)
    fetch_rpm(scratch)
    for name in OURS:
        shutil.copy(only(f"{name}-[0-9]*.rpm"), DIRECTORY / f"{name}.rpm")
    build_next_release(scratch)
    needs = run("rpm", "--query", "--requires", "--package", *(DIRECTORY / f"{name}.rpm" for name in OURS))
    # dpkg has installed these, which rpm cannot know.
    system = {need for need in needs.splitlines() if "kuryr" not in need and not need.startswith("rpmlib(")}
    build(ROOT / "tests/e2e/install/stand-ins.spec", scratch, system=", ".join(sorted(system)))


def install(machine: str, *names: str, options: str = "") -> None:
    files = " ".join(f"/lab/share/rpms/{name}.rpm" for name in names)
    output = sh(machine, f"rpm --upgrade {options} {files} 2>&1")
    assert "scriptlet failed" not in output, output


def upgrade(machine: str, *names: str) -> None:
    install(machine, *(f"{name}.next" for name in names))


def installed(machine: str) -> set[str]:
    return set(sh(machine, r"rpm --query --all --queryformat '%{NAME}\n'").split()) - {"system"}


def erase(machine: str) -> None:
    if names := installed(machine):
        output = sh(machine, f"rpm --erase {' '.join(names)} 2>&1")
        assert "scriptlet failed" not in output, output
