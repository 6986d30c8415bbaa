"""`figures.json`: the figures that the docs quote, each with the machine that it came from."""

import json
from pathlib import Path

from filelock import FileLock

from closing_table import environment

FIGURES = Path(__file__).with_name("figures.json")


def read_figures(table, path=FIGURES):
    return json.loads(path.read_text(encoding="utf-8")).get(table, []) if path.exists() else []


def record(table, key, values, path=FIGURES):
    """Put a row into a table, in place of any with the same `key`. It may name its own machine."""
    with FileLock(path.with_suffix(".lock")):
        tables = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        others = [row for row in tables.get(table, []) if not key.items() <= row.items()]
        tables[table] = [*others, key | values | ({} if "hardware" in values else environment())]
        path.write_text(json.dumps(tables, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
