#!/usr/bin/env python3
"""`python launch.py ARGS` is `ringrl train ARGS`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    # Use this interpreter if it has ringrl, and otherwise the one that `make` set up.
    python = sys.executable if find_spec("ringrl") else Path(__file__).parent / ".venv/bin/python"
    if not Path(python).exists():
        print("ringrl is not installed. Run `make setup` or `pip install .` here.", file=sys.stderr)
        sys.exit(2)
    os.execv(python, [str(python), "-P", "-m", "ringrl", "train", *sys.argv[1:]])
