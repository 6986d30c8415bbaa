"""From a study file to the checked settings of every run in it."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dcfast.config import Config, build_config
from dcfast.config.keys import require_known
from dcfast.config.loading import dotted, parse_toml
from dcfast.config.recipes import find_recipe, find_study
from dcfast.errors import UserError, nearest
from dcfast.pretraining.resolve import Program, default_recipe
from dcfast.runs.folder import RunFolder, read_recipe_or_run
from dcfast.runs.upgrades import kept_by_study
from dcfast.runtime.world import World

MAX_RUNS = 10_000
MAX_NAME_BYTES = 200
# In a grid, this value leaves the key as it would be without the grid.
DEFAULT = "default"
SET_BY_THE_STUDY = {"run.seed": "seeds", "run.dir": "--run.dir"}


class StudyFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    recipe: str = ""
    seeds: Annotated[list[int], Field(min_length=1)] = [0, 1, 2]
    evaluations: list[Literal["linear", "finetune"]] = []
    settings: dict[str, Any] = {}
    arms: dict[str, dict[str, Any]] = {}
    grid: dict[str, Any] = {}


@dataclass(frozen=True)
class Cell:
    """One row of the table."""

    label: str
    against: str | None
    """The label of the row that this one is compared with, seed by seed."""
    runs: dict[int, Config]

    def run_name(self, seed: int) -> str:
        return f"{self.label}, seed {seed}"


@dataclass(frozen=True)
class Study:
    folder: Path
    cells: list[Cell]
    seeds: list[int]
    evaluations: list[str]


def load_study(name: str, flags: Mapping[str, Any]) -> Study:
    """`flags` win over the file, and `run.dir` among them is the folder of the whole study."""
    path = find_study(name)
    try:
        return _design(path, dict(flags))
    except UserError as error:
        raise UserError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _design(path: Path, flags: dict[str, Any]) -> Study:
    file = _read(path)
    folder = Path(flags.pop("run.dir", None) or f"runs/{path.stem}").expanduser().absolute()
    shared = _study_settings(file.settings)
    flags = _study_settings(flags)
    grid = _study_settings(file.grid)
    shared = kept_by_study(_run_formats(folder)) | shared
    if file.recipe:
        beside = path.parent / file.recipe
        tables = read_recipe_or_run(beside if beside.is_file() else find_recipe(file.recipe))
    else:
        world = World(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        settings, state = shared | flags | {"run.dir": str(folder)}, RunFolder(folder).read_state()
        tables = default_recipe(settings, state, Program(), world)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"In [grid], {key} needs a list of values.")
    arms = {name: _study_settings(settings) for name, settings in file.arms.items()} or {"": {}}
    seeds = list(dict.fromkeys(file.seeds))
    if (count := len(seeds) * len(arms) * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UserError(f"It asks for {count:,} runs, and the limit is {MAX_RUNS:,}.")

    cells: dict[str, Cell] = {}
    against = None
    for arm, own in arms.items():
        # With a grid, each arm's first point is its baseline. Without, the first arm is.
        against = None if grid else against
        for values in product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            words = [arm, *(f"{key} = {value}" for key, value in point.items())]
            label = ", ".join(filter(None, words)) or Path(file.recipe or "default").stem
            if (slug := _slug(label)) in cells:
                raise UserError(f"'{cells[slug].label}' and '{label}' would share a folder.")
            chosen = shared | own | {k: v for k, v in point.items() if v != DEFAULT} | flags
            runs = {}
            try:
                for seed in seeds:
                    of_run = {"run.seed": seed, "run.dir": str(folder / slug / f"seed-{seed}")}
                    runs[seed] = build_config(tables, chosen | of_run)
            except UserError as error:
                raise UserError(f"In '{label}': {error}") from None
            cells[slug] = Cell(label, against, runs)
            against = against or label
    return Study(folder, list(cells.values()), seeds, list(dict.fromkeys(file.evaluations)))


def _run_formats(folder: Path) -> Iterator[int]:
    """The formats that the study's runs began in, for those that have begun."""
    for path in folder.glob("*/seed-*/run.json"):
        with suppress(UserError):  # Running it names the fault.
            if record := RunFolder(path.parent).read_state().binding_record:
                yield record.began_in_format


def _read(path: Path) -> StudyFile:
    contents = parse_toml(path)
    for key in sorted(contents.keys() - StudyFile.model_fields.keys()):
        guess = nearest(key, StudyFile.model_fields)
        raise UserError(f"A study has no key '{key}'. Did you mean '{guess}'?")
    try:
        return StudyFile.model_validate(contents)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None


def _study_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    settings = dotted(table)
    for key in settings:
        require_known(key)
        if key in SET_BY_THE_STUDY:
            raise UserError(f"A study sets {key} for each run. Use {SET_BY_THE_STUDY[key]}.")
    return settings


def _slug(label: str) -> str:
    """A folder name, in one letter case since some file systems have only one."""
    slug = re.sub(r"[^\w.=+-]+", "-", label.lower().replace(" = ", "=")).strip(".-")
    if not 0 < len(slug.encode()) <= MAX_NAME_BYTES:
        raise UserError(f"'{label}' must have 1 to {MAX_NAME_BYTES} letters, to name a folder.")
    return slug
