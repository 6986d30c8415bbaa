"""The Python interface, which the commands call too."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dcfast.config.loading import typed_settings
from dcfast.data import Images
from dcfast.engine.loggers import Logger
from dcfast.errors import UserError, nearest
from dcfast.evaluation.embedding import Preprocess, embed_split, encoder_for
from dcfast.evaluation.encoders import open_eval_encoder
from dcfast.evaluation.settings import reading_settings
from dcfast.models.custom import PREFIX, using_module
from dcfast.runs.encoder_file import load_encoder_file
from dcfast.runtime.imports import importing
from dcfast.runtime.launch import join_by_flags, join_world
from dcfast.runtime.process import borrowed_process
from dcfast_loaders import DataError, Split, open_images, wrap_dataset


class MapDataset(Protocol):
    """Its items are images, or pairs of an image and a label."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


PathLike = str | os.PathLike[str]
Data = PathLike | MapDataset | Mapping[str, MapDataset]
Encoder = PathLike | nn.Module


def pretrain(
    data: Data | None,
    out: PathLike | None,
    *,
    recipe: PathLike | None = None,
    model: str | nn.Module | None = None,
    settings: Mapping[str, Any] | None = None,
    loggers: Sequence[Logger] = (),
    transform: Callable[[Tensor], Tensor] | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    teacher: Encoder | None = None,
) -> dict[str, Any]:
    """Pre-train an encoder in the run folder `out`, or resume doing so, and return the summary.

    `data` and `out` may be None where the recipe names them. `model` is a backbone's name, or a
    module that maps images to one row of features each, which then holds the trained weights.
    Each logger is called with a stage's name, its step and a dict of metrics.

    `transform` maps a batch of finished views to another. `optimizer` is called with parameter
    groups and `lr`. `teacher` is a module, or whatever `method.teacher` takes.
    """
    with importing():
        from dcfast.pretraining import run
        from dcfast.pretraining.resolve import Program, joined_run

    flags = typed_settings(settings or {})
    if out is not None:
        _give(flags, "run.dir", os.fspath(out), "out")
    if not all(map(callable, loggers)):
        raise UserError(
            "A logger is a function of (stage, step, metrics). Names go in run.loggers."
        )
    for name, given in {"transform": transform, "optimizer": optimizer}.items():
        if given is not None and not callable(given):
            raise UserError(f"`{name}` must be a function or a class, not {type(given).__name__}.")
    if optimizer is not None:  # A LARS recipe's learning rate would be a trap for it.
        flags.setdefault("optimizer.name", "adamw")
    if isinstance(teacher, nn.Module):
        _give(flags, "method.teacher", PREFIX + type(teacher).__qualname__, "teacher")
    elif teacher is not None:
        _give(flags, "method.teacher", os.fspath(teacher), "teacher")
    program = Program(
        images=Images(_given_data(data, flags)),
        module=model if isinstance(model, nn.Module) else None,
        teacher=teacher if isinstance(teacher, nn.Module) else None,
        transform=transform,
        optimizer=optimizer,
        loggers=loggers,
    )
    with _session(), ExitStack() as stack:
        if isinstance(model, nn.Module):
            _give(flags, "model.backbone", stack.enter_context(using_module(model)), "model")
        elif model is not None:
            _give(flags, "model.backbone", model, "model")
        resolved, world = stack.enter_context(joined_run(recipe, flags, program))
        summary = run.pretrain(resolved, world)
        if isinstance(model, nn.Module):
            trained = load_encoder_file(resolved.folder.encoder)
            model.load_state_dict(trained.network.state_dict())
            # So that `evaluate` and `embed` feed the module as it was trained.
            vars(model)["preprocess"] = Preprocess(trained.spec)
    return summary


def evaluate(
    task: str,
    encoder: Encoder,
    *,
    data: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    loggers: Sequence[Logger] = (),
) -> dict[str, Any] | None:
    """Score an encoder, and return what `TASK.json` holds in the folder for results, `out`.

    `task` is knn, linear, finetune, detect or segment. The result is None only where
    `run.stop_after_steps` paused the work.
    """
    with importing():
        from dcfast.evaluation import evaluate as evaluations

    if task not in evaluations.PROTOCOLS:
        guess = nearest(task, evaluations.PROTOCOLS)
        raise UserError(f"There is no evaluation '{task}'. Did you mean '{guess}'?")
    flags = typed_settings(settings or {})
    with _session(), join_by_flags(flags) as world:
        held = _given_data(data, flags)
        folder = None if out is None else Path(out)
        return evaluations.evaluate(
            task, encoder, flags, world, out=folder, held=held, loggers=loggers
        )


def embed(
    encoder: Encoder, images: PathLike | MapDataset, *, settings: Mapping[str, Any] | None = None
) -> tuple[NDArray[np.float32], list[str]]:
    """Return a row of features for each readable image, and those images' paths.

    `settings` may hold `data.fit`, `data.bands` and `data.range`, in place of the encoder's own.
    """
    reading = reading_settings(typed_settings(settings or {}))
    with _session(), join_world() as world:
        split = _given_images(images)
        return embed_split(encoder_for(open_eval_encoder(encoder), split, reading), split, world)


def load_encoder(
    encoder: PathLike,
    *,
    images: PathLike | MapDataset | None = None,
    settings: Mapping[str, Any] | None = None,
) -> nn.Module:
    """The encoder in eval mode. Its `preprocess` turns an image into the tensor that it takes.

    With `images`, it gets the bands and the range that `embed` would use for those.
    """
    reading = reading_settings(typed_settings(settings or {}))
    if (reading.bands or reading.range) and images is None:
        raise UserError("`settings` say how images are read, so give some as `images=` too.")
    with _session():
        opened = open_eval_encoder(encoder).fitted(reading)
        if images is not None:
            opened = encoder_for(opened, _given_images(images), reading)
    for network in (opened.network, opened.without_adapter().network):
        vars(network)["preprocess"] = Preprocess(opened.spec)
    return opened.network.eval()


@contextmanager
def _session() -> Iterator[None]:
    """A caller may be under `no_grad`, and should need to catch only one kind of error."""
    try:
        with borrowed_process(), torch.inference_mode(False), torch.enable_grad():
            yield
    except DataError as error:
        raise UserError(str(error)) from None


def _given_images(images: PathLike | MapDataset) -> Split:
    if isinstance(images, str | os.PathLike):
        return open_images(Path(images))
    return wrap_dataset(images, labels=False).train


def _given_data(data: Data | None, flags: dict[str, Any]) -> Data | None:
    """A path goes into `flags`. Images that are held in Python are returned."""
    if data is None:
        return None
    is_path = isinstance(data, str | os.PathLike)
    _give(flags, "data.root", os.fspath(data) if is_path else "", "data")  # type: ignore[arg-type]
    return None if is_path else data


def _give(flags: dict[str, Any], key: str, value: str, argument: str) -> None:
    if flags.setdefault(key, value) != value:
        raise UserError(f"{key} is given both in settings and as `{argument}`. Give it once.")
