#!/usr/bin/python3
"""The entry point of `make scale`. See `--help`.

`run` is a link to this file, because mypy cannot check two scripts of one name and tests/bench has a `run` too.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scale.main import main

sys.exit(main())
