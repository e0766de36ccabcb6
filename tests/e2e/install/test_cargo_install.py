"""The programs as `cargo install --git` builds them, which is without the repository's .cargo/config.toml."""

import os

import pytest
from support.installs import PLUGIN, ROOT, configure_as_deployed, debs_purged, namespace, pod_test, run
from support.lab import NODES, SERVICES, SHARE, sh, write
from support.leaks import await_no_leak

pytestmark = pytest.mark.packages

# It outlives the test, so that only the first run compiles the dependencies.
TARGET = os.environ.get("TEST_CARGO_INSTALL_TARGET", str(ROOT / "target" / "cargo-install"))


def test_the_programs_of_the_last_commit_run_the_pod_test(undo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("git", "clone", ROOT, "clone")
    source = ["--locked", "--git", (tmp_path / "clone").as_uri(), "kuryr"]
    run(ROOT / "tools" / "cargo", "install", "--force", "--root", SHARE / "cargo", "--target-dir", TARGET, *source)
    programs = sorted(path.name for path in (SHARE / "cargo" / "bin").iterdir())
    assert programs == ["kuryr-cni", "kuryr-controller", "kuryr-daemon", "kuryrctl"]

    undo.enter_context(debs_purged())
    for machine, service in SERVICES.items():
        unit = f"/etc/systemd/system/{service.unit}.service"
        undo.callback(sh, machine, f"systemctl stop {service.unit}; rm -f {unit} /usr/local/bin/kuryr* {PLUGIN}")
        sh(machine, "install -t /usr/local/bin /lab/share/cargo/bin/*")
        text = (tmp_path / "clone" / "systemd" / f"{service.unit}.service").read_text()
        write(machine, unit, text.replace("/usr/bin/kuryr", "/usr/local/bin/kuryr"))
        if machine in NODES:
            sh(machine, f"ln -s /usr/local/bin/kuryr-cni {PLUGIN}")
        configure_as_deployed(machine)
        sh(machine, "systemctl daemon-reload")
        service.restart()
        assert sh(machine, f"readlink /proc/{service.show('MainPID')}/exe") == f"/usr/local/bin/{service.unit}"
    with namespace() as pods:
        pod_test(pods)
    await_no_leak()
