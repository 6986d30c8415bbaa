"""Extracting features a part at a time, so that a stopped evaluation keeps the parts it has."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dcfast.artifacts.stamp import DamagedFile
from dcfast.artifacts.tensor_file import load_tensors, save_tensors
from dcfast.errors import UserError
from dcfast.evaluation.features import Features, feature_batches, no_features
from dcfast.evaluation.session import Session
from dcfast.pretraining.collapse import collapse_signs, collapse_warning
from dcfast_loaders import Split

log = logging.getLogger(__name__)

SMALLEST_PART = 4096
MOST_PARTS = 50


def frozen_features(session: Session, train: Split, test: Split) -> tuple[Features, Features]:
    """Both splits' features, whole on every rank."""
    pair = _features(session, train, "training"), _features(session, test, "test")
    if warning := collapse_warning(collapse_signs(pair[0].values), pair[0].values.shape):
        log.warning(warning)
    return pair


def _features(session: Session, split: Split, role: str) -> Features:
    world = session.world
    size = max(SMALLEST_PART, -(-len(split) // MOST_PARTS))
    stops = [min(stop, len(split)) for stop in range(size, len(split) + size, size)]
    paths = [session.work / f"{role}-{stop}.safetensors" for stop in stops]

    parts = list(_stored(paths))
    # Ranks must agree, and one of them may not see the others' disk.
    kept = -world.largest(-len(parts))[0]
    del parts[kept:]
    start = stops[kept - 1] if kept else 0
    if kept:
        log.info("Resuming with the features of %d %s images.", start, role)
    new_parts = _extract(session, split, start, stops[kept:])
    for part, stop, path in zip(new_parts, stops[kept:], paths[kept:], strict=True):
        if not part.values.isfinite().all():
            raise UserError(f"{session.subject.name} gives features that are not finite.")
        if world.is_main:
            save_tensors(path, "features", vars(part), {})
        parts.append(part)
        log.info("Features of %d/%d %s images.", stop, len(split), role)

    features = Features.joined(parts)
    if not len(features.indices):
        raise UserError(f"None of the {role} images in {split.path} can be read.")
    return features


def _stored(paths: list[Path]) -> Iterator[Features]:
    for path in paths:
        try:
            yield Features(**load_tensors(path, "features")[0])
        except FileNotFoundError:
            return
        except DamagedFile as error:
            log.warning("%s It is computed again.", error)
            return


def _extract(session: Session, split: Split, start: int, stops: list[int]) -> Iterator[Features]:
    """Every rank's rows up to each stop. One pass feeds them all, so its workers stay busy."""
    network, spec, world = session.subject.network, session.spec, session.world
    rest = split.subset(np.arange(start, len(split)))
    batches = feature_batches(network, spec, rest, world, workers=session.config.data.workers)
    ahead = no_features(network, spec, world)
    for stop in stops:
        read = [ahead]
        for batch in batches:
            read.append(Features(batch.values, batch.indices + start))
            if read[-1].indices[-1] >= stop:
                break
        rows = Features.joined(read)
        ahead = rows[rows.indices >= stop]
        yield rows[rows.indices < stop].gathered(world)
