"""Writes `docs/settings.md` from the schema, so that the two cannot drift apart."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from dcfast.config.keys import SECTIONS, effects
from dcfast.methods import METHODS
from dcfast.settings import EVALUATIONS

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
- An unknown key, a wrong type or a value out of range is an error. Paths are relative to the
  working folder.
- A key marked *resumable* may change when a run resumes. A change to any other is refused by name.
- The column "read by" names the evaluations that read a key as well.
"""
METHODS_INTRODUCTION = """\
`name` selects one of the methods below or [one of your own](extending.md), and is `barlow` unless
you set it. Another method's key is an error. A recipe can give each method a table of its own,
which applies only while that method is selected. Switching `name` in the file is then the same as
passing `--method.name`.

```toml
[method]
name = "barlow"

[method.barlow]
width = 4096
optimizer.loss_scale = 0.012
```

Keys written straight under `[method]` belong to the method that the file names, and so do a
`coloring.weight` above 0 and `optimizer.loss_scale`. Passing another `--method.name` drops them.
"""
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def settings_page() -> str:
    lines = [INTRODUCTION]
    for section, models in SECTIONS.items():
        lines.append(f"## [{section}]\n")
        if section != "method":
            lines += _table(section, models[0])
            continue
        lines.append(METHODS_INTRODUCTION)
        for name, model in METHODS.built_in.items():
            lines.append(f"### {name}\n\nIts λ is {model.coloring_weight:g} before scaling.\n")
            lines += _table(section, model)
    return "\n".join(lines)


def _table(section: str, model: Any) -> list[str]:
    schema = model.model_json_schema()["properties"]
    lines = ["| key | default | values | | read by | meaning |", "|---" * 6 + "|"]
    for name, field in model.model_fields.items():
        if field.description:
            own = effects(f"{section}.{name}")
            default = "" if name == "weight" else _default(field)
            cells = [f"`{name}`", default, _values(schema[name]), "resumable" * own.resumable]
            cells += [", ".join(sorted(own.read_by & EVALUATIONS)), field.description]
            lines.append(f"| {' | '.join(cells)} |")
    return [*lines, ""]


def _default(field: FieldInfo) -> str:
    return "" if field.is_required() or field.default is None else f"`{json.dumps(field.default)}`"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(_values(one) for one in schema["anyOf"] if one.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"{len(schema['prefixItems'])} × {_values(schema['prefixItems'][0])}"
    if schema["type"] == "array":
        return f"a list of {_values(schema['items'])}"
    bounds = [f"{sign} {schema[bound]}" for bound, sign in BOUNDS.items() if bound in schema]
    return f"{schema.get('format', schema['type'])} {', '.join(bounds)}".strip()


if __name__ == "__main__":
    print(settings_page(), end="")
