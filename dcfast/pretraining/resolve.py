"""From what a user asked for to one resolved run. Nothing after this decides a setting.

The settings come from a recipe and flags, then from the starting weights, then from what an
earlier release's run implied, and last from the images.
"""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from dcfast.config import Config, build_config, changed, to_toml
from dcfast.config.keys import flatten
from dcfast.config.loading import Tables
from dcfast.config.parts import Feeding, Networks, Stepping, TargetStage
from dcfast.config.recipes import find_recipe
from dcfast.config.schema import AdapterSettings
from dcfast.data import Images
from dcfast.engine.loggers import Logger
from dcfast.engine.plan import describe_callable
from dcfast.errors import UserError
from dcfast.models.spec import EncoderSpec
from dcfast.pixels import format_for_run
from dcfast.pretraining import defaults, given_module
from dcfast.pretraining.initial_weights import InitialWeights, open_initial_weights
from dcfast.runs.binding import Binding, shown
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder, RunState, read_recipe_or_run
from dcfast.runtime.launch import join_by_flags
from dcfast.runtime.world import World
from dcfast_loaders import ORDINARY, Dataset, PixelFormat

log = logging.getLogger(__name__)

# Left out of `config.toml`, so that a copy of it neither writes to the original nor stops again.
OF_ONE_COMMAND = {"run": {"dir", "stop_after_steps"}}


@dataclass(frozen=True)
class Program:
    """What a program hands to a run, which no recipe can hold."""

    images: Images = field(default_factory=Images)
    module: nn.Module | None = None
    teacher: nn.Module | None = None
    transform: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    loggers: Sequence[Logger] = ()


@dataclass(frozen=True)
class ResolvedRun:
    config: Config
    state: RunState
    """What its folder held when it was resolved."""
    data: Dataset
    start: InitialWeights | None
    """Weights that know something, which the run protects and is bound to."""
    program: Program

    @property
    def folder(self) -> RunFolder:
        return self.state.folder

    @property
    def spec(self) -> EncoderSpec:
        return self.config.encoder_spec

    @property
    def feeding(self) -> Feeding:
        return Feeding.of(self.config)

    @property
    def networks(self) -> Networks:
        return Networks.of(self.config)

    @property
    def stepping(self) -> Stepping:
        return Stepping.of(self.config)

    @property
    def adapter(self) -> AdapterSettings:
        return self.config.adapter

    @property
    def target_stage(self) -> TargetStage:
        return TargetStage.of(self.config)

    @property
    def binding(self) -> Binding:
        given = {"transform": self.program.transform, "optimizer": self.program.optimizer}
        return Binding(
            settings=flatten(self.config),
            toml=to_toml(self.config, exclude=OF_ONE_COMMAND),
            data=self.data,
            pixel_format=self.config.pixel_format,
            weights_digest=self.start.digest if self.start else None,
            program={name: describe_callable(each) for name, each in given.items() if each},
        )

    def first_encoder(self) -> StoredEncoder | None:
        """What the folder keeps a copy of. A program's module is overwritten, so it always is."""
        if self.start:
            return self.start.encoder
        if self.program.module is None or self.state.has_weights:
            return None
        return StoredEncoder(self.spec.build(), self.spec)


@contextmanager
def joined_run(
    recipe: str | os.PathLike[str] | None, flags: Mapping[str, Any], program: Program
) -> Iterator[tuple[ResolvedRun, World]]:
    """Join the job's other ranks, and resolve the run that a command asks for."""
    with ExitStack() as stack:
        if recipe is None:  # The choices depend on the world.
            world = stack.enter_context(join_by_flags(flags))
            config = choose_settings(None, flags, program, world)
        else:
            config = choose_settings(recipe, flags, program, World())
            world = stack.enter_context(join_by_flags(flatten(config)))
        yield resolve(config, flags, program), world


def choose_settings(
    recipe: str | os.PathLike[str] | None, flags: Mapping[str, Any], program: Program, world: World
) -> Config:
    """A recipe's settings with `flags` on top. With no recipe, dcfast chooses for the images."""
    tables = None if recipe is None else read_recipe_or_run(find_recipe(os.fspath(recipe)))
    usual = tables["run"]["dir"] if tables else str(defaults.folder_for(flags))
    flags = {"run.dir": usual, **flags}
    place = build_config({}, {"run.dir": flags["run.dir"]}).run.dir
    state = RunFolder(place).read_state()
    if program.module is not None:
        if flags.get("adapter.rank"):
            raise UserError(
                "A module is to hold the result, and has no place for an adapter. Leave "
                "adapter.rank out, or name the weights in model.weights."
            )
        flags = given_module.implied_flags(program.module, state, flags) | flags
        flags["adapter.rank"] = 0
    if tables is None:
        tables = default_recipe(flags, state, program, world)
    if program.module is not None:
        given_module.forget_other_module(tables, state)
    return build_config(tables, flags)


def default_recipe(
    flags: Mapping[str, Any], state: RunState, program: Program, world: World
) -> Tables:
    """The choices are stored with the run, which then resumes with them on any machine."""
    if state.binding_record and state.folder.config.exists():
        log.info("Using the settings that %s began with.", state.folder.path)
        return defaults.for_this_machine(read_recipe_or_run(state.folder.config), world)
    tables = defaults.base_recipe(flags)
    asked = build_config(tables, flags)
    train = program.images.listed(asked.data).train
    fixed = defaults.Asked(
        teacher=next(iter(Networks.of(asked).teachers), None) if program.teacher is None else None,
        fit=asked.data.fit,
        bands=asked.data.bands,
        epochs=asked.train.epochs if "train.epochs" in flags else None,
        from_nothing=asked.model.weights is None,
        adapts=asked.adapter.rank > 0,
    )
    choices = defaults.choose(train, fixed, world)
    for key, value in choices.items():
        section, name = key.split(".")
        own = tables[section]
        (own.setdefault(asked.method.name, {}) if section == "method" else own)[name] = value
    defaults.log_choices(flatten(build_config(tables, flags)), choices, flags)
    return tables


def resolve(
    config: Config, flagged: Collection[str] = (), program: Program | None = None
) -> ResolvedRun:
    """`flagged` are the settings that the user named outright. Nothing is written."""
    program = program or Program()
    state = RunFolder(config.run.dir).read_state()
    # A module can be built only once the images' channels are known.
    is_of_module = program.module is not None and given_module.is_start(config.model.weights, state)
    start = None
    if config.model.weights and not is_of_module:
        config, start = _with_start(config, state)
    if state.binding_record:
        config = changed(config, _kept_settings(config, state, flagged))
    data = program.images.listed(config.data, state.listing_rules)
    if state.binding_record:  # It measured its images once, whatever a later release finds.
        config = config.with_format(state.binding_record.pixel_format)
    else:
        own = start.encoder.spec.format if start else ORDINARY
        own = given_module.known_format(program.module) if is_of_module else own
        config = _with_measured_format(config, own, data)
    if start:
        config = config.with_interpolation(start.encoder.spec.interpolation)
    if is_of_module:
        spec = config.encoder_spec
        start = InitialWeights.of(StoredEncoder(spec.build(), spec), "the module")
    data = data.with_format(config.encoder_spec.format)
    return ResolvedRun(config, state, data, start, program)


def _with_start(config: Config, state: RunState) -> tuple[Config, InitialWeights]:
    start = open_initial_weights(config.model, config.data, state)
    config = changed(config, start.implied_settings(config.model, config.data))
    start.require_fit(config.encoder_spec)
    return config, start


def _kept_settings(config: Config, state: RunState, flagged: Collection[str]) -> dict[str, Any]:
    """An earlier release's run keeps what it did in place of the settings that came later."""
    record = state.binding_record
    assert record is not None
    # A share of the centre, or a recipe's own fit, counts as asking for that fit.
    named = {*flagged, "data.fit"} if "fit" in config.data.model_fields_set else set(flagged)
    keys = [key for key in record.implied_keys if key not in named]
    if not keys:
        return {}
    stored, wanted = record.every_setting(), flatten(config)
    kept = {key: stored[key] for key in keys if stored[key] != wanted.get(key, stored[key])}
    if kept:
        values = ", ".join(f"{key} {shown(value)}" for key, value in kept.items())
        log.info("%s was begun by an earlier release, and keeps its %s.", state.folder.path, values)
    return kept


def _with_measured_format(config: Config, own: PixelFormat, data: Dataset) -> Config:
    format = format_for_run(own, data.train, config.data, data.val)
    for name in ("mean", "std"):
        count = len(getattr(config.data, name))
        if count not in (1, own.channels, format.channels):
            raise UserError(
                f"data.{name} has {count} values, but the images give {format.channels} channels. "
                "Give one value for each channel, or one for all."
            )
    return config.with_format(format)


def resolve_for_preview(config: Config, program: Program) -> tuple[Feeding, Dataset]:
    """As a new run would read its images. A download brings no format, and so is not fetched."""
    own, state = ORDINARY, RunFolder(config.run.dir).read_state()
    if isinstance(config.model.weights, Path):
        config, start = _with_start(config, state)
        own = start.encoder.spec.format
    data = program.images.listed(config.data)
    feeding = Feeding.of(_with_measured_format(config, own, data))
    return feeding, data.with_format(feeding.spec.format)
