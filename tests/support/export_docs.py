"""The preprocessing that docs/deploying.md gives for exported files, taken from that page."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/deploying.md"


def documented(name):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (code,) = (block for block in blocks if f"def {name}(" in block)
    names = {}
    exec(code, names)
    return names[name]


make_transform = documented("make_transform")
