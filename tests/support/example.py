"""Registers the example package's method, so that every test of all methods takes it too."""

import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "moco"

Moco = runpy.run_path(str(EXAMPLE / "dcfast_moco.py"))["Moco"]
