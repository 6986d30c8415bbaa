"""Writes `docs/settings.md` from the schema, so that the two cannot drift apart."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from dcfast.config.keys import SECTIONS, is_free
from dcfast.config.methods import COLORING_WEIGHTS
from dcfast.config.section import NamedSection

INTRODUCTION = """\
# Settings

<!-- Generated from the schema by `make docs`. -->

A recipe is a TOML file with the sections below. `--cfg` takes a file, or else the name of a bundled
recipe. `dcfast recipes` lists those, and `dcfast recipes NAME > mine.toml` starts one of your own.

```sh
dcfast train --cfg r18_cifar10 --data.root cifar --train.epochs 200 --views.crop_scale 0.2,1
```

- Any key can be given as a flag, which wins over the recipe. An empty value takes back a path, as
  in `--data.classes ""`. A switch with no value, such as `--run.profile`, is turned on.
- A method reads `width`, `hidden_width`, `layers` and the keys that its name brings. Another
  method's key is an error.
- An unknown key, a wrong type or a value out of range is an error. Paths are relative to the
  working folder.
- A key marked *free* may change when a run resumes. A change to any other is refused by name.
"""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def settings_page() -> str:
    lines = [INTRODUCTION]
    for section, model in SECTIONS.items():
        schema = model.model_json_schema()["properties"]
        lines += [f"## [{section}]\n", "| key | default | values | | meaning |", "|---" * 5 + "|"]
        for name, field in model.model_fields.items():
            free = "free" if is_free(f"{section}.{name}") else ""
            cells = [f"`{name}`", _default(field), _values(schema[name]), free, field.description]
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
        if issubclass(model, NamedSection):
            lines += ["| `name` | brings |", "|---|---|"]
            for name, defaults in model.defaults_by_name.items():
                listed = [f"`{key}` {json.dumps(value)}" for key, value in defaults.items()]
                if name in COLORING_WEIGHTS:
                    listed.append(f"`coloring.weight` {COLORING_WEIGHTS[name]:g}")
                lines.append(f"| `{name}` | {', '.join(listed)} |")
            lines.append("")
    return "\n".join(lines)


def _default(field: FieldInfo) -> str:
    return "" if field.is_required() or field.default is None else f"`{json.dumps(field.default)}`"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_values(one) for one in schema["anyOf"] if one.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"{len(schema['prefixItems'])} × {_values(schema['prefixItems'][0])}"
    bounds = [f"{sign} {schema[bound]}" for bound, sign in BOUNDS.items() if bound in schema]
    return f"{schema.get('format', schema['type'])} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    print(settings_page(), end="")
