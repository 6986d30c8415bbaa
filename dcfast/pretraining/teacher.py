"""The teacher's features of each training image, computed once and kept on disk.

The cache knows them by the teacher's weights and the image's content, so a stopped pass resumes,
and another run on any of the same images finds them. A run keeps its own copy too, and so resumes
where there is neither that cache nor the teacher.
"""

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dcfast.artifacts.files import digest, load_tensors, save_tensors
from dcfast.config.parts import Feeding, Networks
from dcfast.config.schema import DataSettings
from dcfast.engine.speed import Autocast, resolve_precision
from dcfast.errors import DamagedFile, UserError
from dcfast.evaluation.features import (
    BLOCK_ROWS,
    Features,
    feature_batches,
    feature_width,
    rank_share,
)
from dcfast.methods.method import TeacherSettings
from dcfast.models.channels import adapt_channels
from dcfast.models.sizes import USUAL_SIZE, as_flag, in_pixels, shaped_like, takes_one_size
from dcfast.models.spec import EncoderSpec
from dcfast.pixels import format_for_learning
from dcfast.pretraining.given_module import as_teacher
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder, RunState
from dcfast.runs.upgrades import teacher_as_first_named
from dcfast.runs.weights import open_weights
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import PixelFormat, Split, cache_folder

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 20


def open_teachers(
    networks: Networks, module: nn.Module | None, split: Split, state: RunState
) -> list[StoredEncoder]:
    """Empty once the run has no need of them. `module` is a program's, and is the first."""
    settings = networks.method
    has_features = state.has_pretrained and state.folder.teacher_features.exists()
    if not networks.teachers or state.is_finished or (has_features and module is None):
        return []
    assert isinstance(settings, TeacherSettings)
    sources = teacher_sources(networks, module)
    teachers = [open_teacher(each, settings.teacher_size, networks.spec, split) for each in sources]
    if record := state.binding_record:
        implied = record.implied_of_teacher
        teachers = [replace(each, spec=each.spec.model_copy(update=implied)) for each in teachers]
    if has_features and record and record.teacher_digest != _name_of_all(teachers):
        raise UserError(
            f"{state.folder.path} began with another teacher than this module. "
            "Pass that one to resume it, or choose another folder."
        )
    return [] if has_features else teachers


def teacher_sources(networks: Networks, module: nn.Module | None) -> list[str | Path | nn.Module]:
    return [*networks.teachers] if module is None else [module, *networks.teachers[1:]]


def open_teacher(
    source: str | Path | nn.Module, size: int | None, student: EncoderSpec, split: Split
) -> StoredEncoder:
    """With no `size`, at the one that dcfast trained it at, or else at the usual one."""
    try:
        if isinstance(source, nn.Module):
            teacher = as_teacher(source, size, student)
        else:
            teacher = open_weights(source, size or USUAL_SIZE)
    except UserError as error:
        raise UserError(f"method.teacher cannot be used: {error}") from None
    shown = size or teacher.spec.image_size
    teacher = beside_student(teacher, shown, student, split, "method.teacher")
    try:
        feature_width(teacher.network, teacher.spec, World())
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"The teacher takes no method.teacher_size of {as_flag(shown)}: {error}"
        ) from None
    return teacher


def beside_student(
    encoder: StoredEncoder, size: Size, student: EncoderSpec, split: Split, name: str
) -> StoredEncoder:
    """A frozen encoder, fed with as much of each image as the student is, and the same bands."""
    spec = encoder.spec.model_copy(update=_teacher_framing(encoder, size, student))
    spec = spec.with_format(_teacher_format(encoder.spec.format, student, split))
    return StoredEncoder(adapt_channels(encoder.adapted, encoder.spec, spec.channels, name), spec)


def _name_of_all(teachers: Sequence[StoredEncoder]) -> str:
    return "+".join(map(_name_of, teachers))


def _name_of(teacher: StoredEncoder) -> str:
    weights = sorted(teacher.network.state_dict().items())
    return digest(teacher_as_first_named(teacher.spec), *(tensor.numpy() for _, tensor in weights))


def _teacher_framing(teacher: StoredEncoder, size: Size, student: EncoderSpec) -> dict[str, Any]:
    """The teacher sees all that its student sees of an image, with the pixels of `size`."""
    own, fit = teacher.spec.fit, student.fit
    if not takes_one_size(teacher.network):
        size = shaped_like(size, student.image_size, teacher.network.patch_side)
    # Of two ways to show the whole image, it gets the one that it was trained with.
    fit = fit if "crop" in (own, fit) else own
    return {"image_size": size, "fit": fit, "eval_crop": 1.0, "trim": 1.0}


def _teacher_format(own: PixelFormat, student: EncoderSpec, split: Split) -> PixelFormat:
    """A teacher that knows bands and a range sees those, even where its student sees others."""
    if own.is_ordinary or student.pixel_format is None:
        return student.format
    if own.range is None and own.channels == student.channels:
        return student.format
    try:
        return format_for_learning(own, split, DataSettings())
    except UserError:  # Its advice is about data.bands, which are the student's alone.
        raise UserError(
            f"method.teacher reads files of {own.file_bands} bands, which those in {split.path} "
            "are not. Choose a teacher that was trained on such files, or on RGB."
        ) from None


def store_features(
    teachers: Sequence[StoredEncoder], split: Split, feeding: Feeding, state: RunState, world: World
) -> None:
    """Write a standardised float16 row for each image into the run's folder."""
    folder, names, started = state.folder, _name_of_all(teachers), time.monotonic()
    if state.has_pretrained and state.record and state.record.teacher_digest != names:
        raise UserError(
            f"{folder.teacher_features} is missing, and method.teacher holds other weights "
            "than the run began with. Put either back."
        )
    each = zip(teachers, names.split("+"), strict=True)
    tables = [_standardised(*_features(feeding, one, name, split, world)) for one, name in each]
    if world.is_main:
        rows = torch.cat(tables, 1) if len(tables) > 1 else tables[0]
        save_tensors(folder.teacher_features, "features", {"values": rows}, {})
        folder.update_record(teacher_digest=names, teacher_features=_digest_of(rows))
    folder.add_seconds("teachers", started, world)


def store_adapted_features(rows: Tensor, found: Tensor, folder: RunFolder, world: World) -> None:
    if world.is_main:
        save_tensors(
            folder.adapted_features, "features", {"values": _standardised(rows, found)}, {}
        )
        folder.update_record(adapted_features=_digest_of(rows))
    world.barrier()


def stored_features(folder: RunFolder) -> Tensor:
    record = folder.read_record()
    advice = "Put that back, or remove this one to compute it again."
    return _stored(folder.teacher_features, record.teacher_features if record else None, advice)


def stored_targets(folder: RunFolder) -> Tensor:
    """What the run's method learns from."""
    record = folder.read_record()
    if record and record.adapted_features:
        return _stored(folder.adapted_features, record.adapted_features, "Put that back.")
    return stored_features(folder)


def _stored(path: Path, expected: str | None, advice: str) -> Tensor:
    if not path.exists():
        raise UserError(f"{path} is missing.")
    rows = load_tensors(path, "features")[0]["values"]
    if _digest_of(rows) != expected:
        raise UserError(f"{path} is not the file that the run began with. {advice}")
    return rows


def cached_features(
    encoder: StoredEncoder, split: Split, feeding: Feeding, world: World
) -> Features:
    """This rank's share, as `extract_features` gives it, but through the teachers' cache."""
    rows, found = _features(feeding, encoder, _name_of(encoder), split, world)
    share = torch.from_numpy(rank_share(len(split), world))
    readable = share[found[share]]
    return Features(rows[readable].float(), readable)


def _digest_of(rows: Tensor) -> str:
    return digest(*(block.numpy() for block in rows.split(BLOCK_ROWS)))


def _features(
    feeding: Feeding, teacher: StoredEncoder, name: str, split: Split, world: World
) -> tuple[Tensor, Tensor]:
    """Every image's row, and whether it has one: an unreadable image has none."""
    precision = resolve_precision(feeding.train.precision, world.device)
    network = Autocast(teacher.network, world.device, precision)
    cache = cache_folder() / "teachers" / f"{name}-{precision}"
    rows = torch.zeros(len(split), teacher.network.feature_width, dtype=torch.float16)
    found = torch.zeros(len(split), dtype=torch.bool)
    # Each rank reads and fills in its own share, since nodes may not see one another's cache.
    share = np.arange(world.rank, len(split), world.size)
    hashes = split.hashes.view("S16")
    wanted, first, of_image = np.unique(hashes[share], return_index=True, return_inverse=True)
    for known, values in _cached_parts(cache) if len(share) else ():
        places = wanted.searchsorted(known).clip(max=len(wanted) - 1)
        hits = wanted[places] == known
        images = share[first[places[hits]]]
        rows[images], found[images] = values[hits], True
    originals = share[first[of_image]]
    copies, originals = share[originals != share], originals[originals != share]
    rows[copies], found[copies] = rows[originals], found[originals]
    missing = share[~found.numpy()[share]]
    log.info(
        "%s at %s: %d images are in its cache, and %d are left.",
        teacher.spec.architecture,
        in_pixels(teacher.spec.image_size),
        len(share) - len(missing),
        len(missing),
    )
    workers = feeding.workers
    batches = feature_batches(network, teacher.spec, split, missing, world.device, workers=workers)
    with closing(batches):
        for indices in _filled(rows, batches):
            found[indices] = True
            _store(cache, hashes[indices.numpy()], rows[indices])
    teacher.network.cpu()
    world.sum_in_place(rows, found)
    return rows, found


def _filled(rows: Tensor, batches: Iterator[Features]) -> Iterator[Tensor]:
    """Write the batches into `rows`, and every so often yield the positions that are new."""
    unsaved, saved_at = [], time.monotonic()
    for batch in batches:
        rows[batch.indices] = values = batch.values.half()
        if not values.isfinite().all():
            raise UserError("method.teacher gives features that are not finite.")
        unsaved.append(batch.indices)
        if time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
            yield torch.cat(unsaved)
            unsaved, saved_at = [], time.monotonic()
    if unsaved:
        yield torch.cat(unsaved)


def _cached_parts(cache: Path) -> Iterator[tuple[np.ndarray, Tensor]]:
    for path in sorted(cache.glob("*.safetensors")):
        try:
            part = load_tensors(path, "features")[0]
        except DamagedFile as error:
            log.warning("%s It is computed again.", error)
            path.unlink(missing_ok=True)
            continue
        yield part["hashes"].numpy().view("S16"), part["values"]


def _store(cache: Path, hashes: np.ndarray, values: Tensor) -> None:
    part = {"hashes": torch.from_numpy(hashes.view(np.uint8)), "values": values}
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        save_tensors(cache / f"{uuid.uuid4().hex}.safetensors", "features", part, {})
    except OSError as error:
        log.warning("The teacher's features cannot be cached in %s: %s.", cache, error.strerror)


def _standardised(rows: Tensor, found: Tensor) -> Tensor:
    """Each column gets zero mean and unit variance, in place and a block at a time."""
    blocks, count = rows.split(BLOCK_ROWS), found.sum()
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / count
    square = torch.stack([block.double().square().sum(0) for block in blocks]).sum(0) / count
    deviation = (square - mean.square()).clamp(min=0).sqrt()
    # A column that hardly varies is rounding noise, which must not be blown up.
    deviation = deviation.clamp(min=max(0.1 * float(deviation.mean()), 1e-12))
    for block, known in zip(blocks, found.split(BLOCK_ROWS), strict=True):
        block.copy_((block - mean) / deviation * known[:, None])
    return rows
