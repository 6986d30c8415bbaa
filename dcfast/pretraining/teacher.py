"""The teacher's features of each training image, computed once and kept on disk.

The cache knows them by the teacher's weights and the image's content, so a stopped pass resumes,
and another run on any of the same images finds them. A run keeps its own copy too, and so resumes
where there is neither that cache nor the teacher.
"""

import logging
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcfast.artifacts.files import digest, load_tensors, save_tensors
from dcfast.config import Config
from dcfast.config.format_2 import without_implied
from dcfast.config.schema import DataSettings
from dcfast.engine.speed import Autocast, resolve_precision
from dcfast.errors import DamagedFile, UserError
from dcfast.evaluation.features import BLOCK_ROWS, Features, feature_batches, feature_width
from dcfast.methods.distill import DistillSettings
from dcfast.models.channels import adapt_channels
from dcfast.models.sizes import as_flag, in_pixels, shaped_like, takes_one_size
from dcfast.pixels import format_for_learning
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import open_weights
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import PixelFormat, Split, cache_folder

log = logging.getLogger(__name__)

USUAL_SIZE = 224
SECONDS_BETWEEN_SAVES = 20


def open_teacher(config: Config, split: Split) -> StoredEncoder | None:
    """None where the run has no teacher, or has no more need of it."""
    settings, folder = config.method, RunFolder(config.run.dir)
    if not isinstance(settings, DistillSettings) or _has_own_copy(folder):
        return None
    try:
        teacher = open_weights(settings.teacher, settings.teacher_size or USUAL_SIZE)
    except UserError as error:
        raise UserError(f"method.teacher cannot be used: {error}") from None
    size = settings.teacher_size or teacher.spec.image_size
    spec = teacher.spec.model_copy(update=_teacher_framing(teacher, size, config))
    spec = spec.with_format(_teacher_format(teacher.spec.format, config, split))
    network = adapt_channels(teacher.network, teacher.spec, spec.channels, "method.teacher")
    try:
        feature_width(network, spec, World())
    except (AssertionError, RuntimeError) as error:
        raise UserError(
            f"The teacher takes no method.teacher_size of {as_flag(size)}: {error}"
        ) from None
    return StoredEncoder(network, spec, teacher.step, teacher.total_steps)


def _teacher_framing(teacher: StoredEncoder, size: Size, config: Config) -> dict[str, Any]:
    """The teacher sees all that its student sees of an image, with the pixels of `size`."""
    own, fit = teacher.spec.fit, config.data.fit
    if not takes_one_size(teacher.network):
        size = shaped_like(size, config.data.image_size, teacher.network.patch_side)
    # Of two ways to show the whole image, it gets the one that it was trained with.
    return {"image_size": size, "fit": fit if "crop" in (own, fit) else own, "eval_crop": 1.0}


def _teacher_format(own: PixelFormat, config: Config, split: Split) -> PixelFormat:
    """A teacher that knows bands and a range sees those, even where its student sees others."""
    if own.is_ordinary or config.pixel_format is None:
        return config.encoder_spec.format
    if own.range is None and own.channels == config.pixel_format.channels:
        return config.pixel_format
    try:
        return format_for_learning(own, split, DataSettings())
    except UserError:  # Its advice is about data.bands, which are the student's alone.
        raise UserError(
            f"method.teacher reads files of {own.file_bands} bands, which those in {split.path} "
            "are not. Choose a teacher that was trained on such files, or on RGB."
        ) from None


def teacher_features(
    config: Config, teacher: StoredEncoder | None, split: Split, world: World
) -> Tensor | None:
    """A standardised float16 row for each image, the same on every rank."""
    if not isinstance(config.method, DistillSettings):
        return None
    folder = RunFolder(config.run.dir)
    if teacher is not None:
        weights = sorted(teacher.network.state_dict().items())
        # Earlier releases left their ordinary format out of the names that their runs recorded.
        is_implied = teacher.spec.format == PixelFormat(revision=1)
        spec = teacher.spec.model_dump(exclude={"pixel_format"} if is_implied else None)
        name = digest(without_implied(spec), *(tensor.numpy() for _, tensor in weights))
        if folder.has_pretrained() and folder.read_record().get("teacher_digest") != name:
            raise UserError(
                f"{folder.teacher_features} is missing, and method.teacher holds other weights "
                "than the run began with. Put either back."
            )
        rows, found = _features(config, teacher, name, split, world)
        if world.is_main:
            save_tensors(folder.teacher_features, "features", _standardised(rows, found), {})
            folder.update_record({"teacher_digest": name, "teacher_features": _digest_of(rows)})
        world.barrier()
    rows = load_tensors(folder.teacher_features, "features")[0]["values"]
    if folder.read_record().get("teacher_features") != _digest_of(rows):
        raise UserError(
            f"{folder.teacher_features} is not the file that the run began with. Put that back, or "
            "remove this one to compute it again."
        )
    return rows


def _has_own_copy(folder: RunFolder) -> bool:
    return folder.is_finished() or (folder.has_pretrained() and folder.teacher_features.exists())


def _digest_of(rows: Tensor) -> str:
    return digest(*(block.numpy() for block in rows.split(BLOCK_ROWS)))


def _features(
    config: Config, teacher: StoredEncoder, name: str, split: Split, world: World
) -> tuple[Tensor, Tensor]:
    """Every image's row, and whether it has one: an unreadable image has none."""
    precision = resolve_precision(config.train.precision, world.device)
    network = Autocast(teacher.network, world.device, precision)
    cache = cache_folder() / "teachers" / f"{name}-{precision}"
    rows = torch.zeros(len(split), teacher.network.feature_width, dtype=torch.float16)
    found = torch.zeros(len(split), dtype=torch.bool)
    # Each rank reads and fills in its own share, since nodes may not see one another's cache.
    share = np.arange(world.rank, len(split), world.size)
    hashes = split.hashes.view("S16")
    for known, values in _cached_parts(cache):
        order = known.argsort()
        places = order[known.searchsorted(hashes[share], sorter=order).clip(max=len(known) - 1)]
        hits = known[places] == hashes[share]
        rows[share[hits]], found[share[hits]] = values[places[hits]], True
    missing = share[~found.numpy()[share]]
    log.info(
        "Teacher %s at %s: %d images are in its cache, and %d are left.",
        teacher.spec.backbone,
        in_pixels(teacher.spec.image_size),
        len(share) - len(missing),
        len(missing),
    )
    workers, started, done = config.data.workers, time.monotonic(), 0
    batches = feature_batches(network, teacher.spec, split, missing, world.device, workers=workers)
    for indices in _filled(rows, batches):
        found[indices], done = True, done + len(indices)
        _store(cache, hashes[indices.numpy()], rows[indices])
        left = round((time.monotonic() - started) * (len(missing) / done - 1))
        log.info("teacher %d/%d  %s left", done, len(missing), timedelta(seconds=left))
    teacher.network.cpu()
    for block in (*rows.split(64 * BLOCK_ROWS), found) if world.size > 1 else ():
        block.copy_(world.all_reduce_sum(block.to(world.device, torch.float32)))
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


def _standardised(rows: Tensor, found: Tensor) -> dict[str, Tensor]:
    """Each column gets zero mean and unit variance, in place and a block at a time."""
    blocks, count = rows.split(BLOCK_ROWS), found.sum()
    mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / count
    square = torch.stack([block.double().square().sum(0) for block in blocks]).sum(0) / count
    deviation = (square - mean.square()).clamp(min=0).sqrt()
    # A column that hardly varies is rounding noise, which must not be blown up.
    deviation = deviation.clamp(min=max(0.1 * float(deviation.mean()), 1e-12))
    for block, known in zip(blocks, found.split(BLOCK_ROWS), strict=True):
        block.copy_((block - mean) / deviation * known[:, None])
    return {"values": rows}
