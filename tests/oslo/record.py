#!/usr/bin/env python3
"""Records in cases.json what oslo.config makes of each case there.

A case has `files`, an `option` and perhaps `env`. This script fills in `oslo`: the option's value, or "ERROR".
Where Kuryr differs on purpose, `kuryr` holds its answer and `why` the reason. src/config/tests/oslo.rs reads the
result. After adding a case, run this with oslo.config installed.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from oslo_config import cfg  # type: ignore[import-not-found, unused-ignore]

CASES = Path(__file__).with_name("cases.json")


def declare() -> Any:
    """One option of each type, under the names and defaults that Kuryr has."""
    conf = cfg.ConfigOpts()
    conf.register_opts([cfg.BoolOpt("debug", default=False), cfg.StrOpt("log_dir", deprecated_name="logdir")])
    neutron = [
        cfg.StrOpt("username", deprecated_name="user_name"),
        cfg.StrOpt("password", secret=True),
        cfg.StrOpt("region_name"),
    ]
    conf.register_opts(neutron, group="neutron")
    defaults = [cfg.ListOpt("resource_tags", default=[]), cfg.IntOpt("network_device_mtu", default=0)]
    conf.register_opts(defaults, group="neutron_defaults")
    return conf


def answer(case: dict[str, Any]) -> object:
    section, name = case["option"].split(".")
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, case.get("env", {}), clear=True):
        args = []
        for index, text in enumerate(case["files"]):
            path = Path(directory, f"{index}.conf")
            path.write_bytes(text.encode())
            args.append(f"--config-file={path}")
        conf = declare()
        try:
            conf(args, default_config_files=[], default_config_dirs=[])
            return conf[name] if section == "DEFAULT" else conf[section][name]
        except (cfg.Error, ValueError, RecursionError):
            return "ERROR"


def main() -> None:
    cases = json.loads(CASES.read_text())
    lines = [json.dumps({**case, "oslo": answer(case)}) for case in cases]
    CASES.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
