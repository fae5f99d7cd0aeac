"""The GPU check behind `make test-gpu`.

It runs on a machine where ringrl is not installed, so importing it puts this checkout on the path.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "src"

sys.path[:0] = [str(SOURCE), str(ROOT / "tests/support")]
