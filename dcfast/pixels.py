"""The bands and the range that images are read with: the settings', an encoder's, or measured."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.models.channels import channel_mismatch
from dcfast.models.spec import EncoderSpec
from dcfast_loaders import ORDINARY, DataError, PixelFormat, RangeError, Split, measure_format

log = logging.getLogger(__name__)

# Two ranges that share less of their joint span are taken for other units, such as 12 bits and 16.
LEAST_OVERLAP = 1 / 8
# Images that pass an encoder's range by more than this share of it are learnt with their own.
MOST_EXCESS = 1 / 8
# Earlier releases did not record their dimmest image. It is taken to peak at this share of white.
ASSUMED_DIMMEST = 1 / 16


def format_for_run(
    own: PixelFormat, split: Split, settings: DataSettings, scored: Split | None
) -> PixelFormat:
    """For a new run, which follows today's rules even if an earlier release wrote its start."""
    if own.revision != ORDINARY.revision:
        is_deep = own.range is not None and not own.scales_8_bit
        own = replace(own, revision=ORDINARY.revision, keeps_depth=is_deep)
    format = format_for_learning(own, split, settings)
    _count_unread(split)
    if scored:
        scored.with_format(format).check_fit()
    return format


def encoder_format(
    spec: EncoderSpec,
    split: Split,
    settings: DataSettings,
    *,
    learns: bool,
    scored: Split | None = None,
    classifies: bool = False,
) -> PixelFormat | None:
    """How a stored encoder reads these images.

    `learns`: a classifier or a detector is fitted to them, and is then scored on `scored`.
    `classifies`: the encoder gives classes, which no range that is measured now could be true to.
    """
    _count_unread(split)
    if spec.pixel_format is None and not (settings.bands or settings.range):
        _warn_of_old_scaling(split)
        return None
    if learns:
        format = format_for_learning(spec.format, split, settings)
        if scored:
            scored.with_format(_guarded(format)).check_fit()
    else:
        format = _format_for_inference(spec.format, split, settings, may_measure=not classifies)
    adopt_format(format)
    return format


def fixed_spec(spec: EncoderSpec, split: Split, settings: DataSettings, name: str) -> EncoderSpec:
    """For a classifier or a graph, which can be adapted to no other channels or range."""
    found = spec.with_format(encoder_format(spec, split, settings, learns=False, classifies=True))
    if found.channels != spec.channels:
        raise channel_mismatch(name, spec.channels, found.channels)
    return found


def image_format(spec: EncoderSpec, split: Split) -> PixelFormat:
    """How an encoder reads a split of one image, on which no range is ever measured."""
    own = spec.format
    if spec.pixel_format is None:
        return own
    try:
        if own.range:
            return _checked(own, split)
        if not _has_deep(split):
            return own
        if split.store.header(0).fractions:  # However dark, these are a picture.
            return replace(own, keeps_depth=own.revision > 1)
        found = _format_for_inference(own, split, DataSettings(), may_measure=False)
    except (DataError, UserError) as error:
        raise UserError(str(error).replace("train[0]", "the image")) from None
    # Reading it with the encoder's own format names the bands that it lacks.
    return found if found.channels == own.channels else own


def format_for_learning(own: PixelFormat, split: Split, settings: DataSettings) -> PixelFormat:
    """For a run or an evaluation, whose encoder knows the format `own`.

    These store the format that they use, so images in other units can have a range of their own.
    """
    found = _measured(own, split, settings)
    kept = _with_own_range(own, found, settings)
    if kept is None or (own.keeps_depth and not found.keeps_depth):
        return found
    if own.keeps_depth:
        has_8_bit = own.has_8_bit or found.has_8_bit
        kept = replace(
            kept, bits=own.bits or found.bits, seen=own.seen or found.seen, has_8_bit=has_8_bit
        )
    if own.range_is_chosen:
        split.with_format(kept).check_fit()
    elif _has_deep(split) and (_is_far(kept, found) or not _fits(_guarded(kept), split)):
        log.info("These images lie far from the encoder's range (%s), so they get their own.", own)
        return found
    return kept


def adopt_format(format: PixelFormat | None) -> None:
    """Say how the images are read, and keep a GPU from rounding deep ones."""
    if format and not format.is_ordinary:
        log.info("Pixels: %s.", format)
    if format and format.keeps_depth:  # cuDNN's TF32 would leave the first layer 11 bits.
        torch.backends.cudnn.allow_tf32 = False


def _format_for_inference(
    own: PixelFormat, split: Split, settings: DataSettings, *, may_measure: bool
) -> PixelFormat:
    """An encoder's range always holds here, since a few dark images must stay dark."""
    found = _measured(own, split, settings)
    if kept := _with_own_range(own, found, settings):
        if own.revision == 1 and not (own.scales_8_bit or _has_deep(split)):
            log.warning(
                "The encoder's range is for deep images, and does not apply to these 8-bit ones. "
                "They match its deep images only if they were scaled by that range."
            )
        return _checked(kept, split)
    if settings.range or own.channels not in (found.channels, ORDINARY.channels):
        return found
    if found.range is None:
        return replace(found, keeps_depth=found.keeps_depth or own.keeps_depth)
    whole_scale = replace(found, range=None, seen=None, bits=None, has_8_bit=False)
    if own.range is None and found.keeps_depth and _fits(whole_scale, split):
        return whole_scale
    if not may_measure or len(split) == 1:
        known = own.range or ((0, 1 if own.keeps_depth else 255),)
        raise UserError(
            f"The encoder knows values from {_as_span(known)}, but those of "
            f"{split.names[0] if len(split) == 1 else split.path} run from "
            f"{_as_span(found.range)}. Measuring a range on that would take its brightness away. "
            "Give the values that are black and white in such images, as in --data.range=0,4095. "
            "In Python, `load_encoder` also takes a set of them as `images=`."
        )
    log.warning(
        "The encoder has no range for such images, so one is measured on these. "
        "To read other images alike, give them --data.range=%s",
        _as_flag(found.range),
    )
    return found


def _measured(own: PixelFormat, split: Split, settings: DataSettings) -> PixelFormat:
    if own.bands and own.file_bands and not settings.bands:
        _require_layout(own, split)
    return measure_format(
        split,
        bands=settings.bands or own.bands,
        range=np.reshape(settings.range, (-1, 2)).tolist(),
        file_bands=own.file_bands,
        revision=own.revision,
    )


def _require_layout(own: PixelFormat, split: Split) -> None:
    """A band's number means the same only in files with the same bands."""
    counts = [file.header.bands for file in split.sampled_files]
    if counts and own.file_bands not in counts:
        raise UserError(
            f"The encoder reads {list(own.bands or ())} of {own.file_bands} bands, but the images "
            f"in {split.path} have {counts[0]}. Name those that match in data.bands."
        )


def _with_own_range(
    own: PixelFormat, found: PixelFormat, settings: DataSettings
) -> PixelFormat | None:
    """None where the encoder has no range, or where its range says nothing of these values."""
    is_deeper = own.scales_8_bit and found.range is not None
    # In files of another layout, the bands that the encoder knows may just have other numbers.
    are_other_bands = own.bands != found.bands and own.file_bands == found.file_bands
    if own.range is None or settings.range or own.channels != found.channels:
        return None
    if is_deeper or are_other_bands:
        return None
    layout = found if settings.bands else own
    return replace(own, bands=layout.bands, file_bands=layout.file_bands, rgb=layout.rgb)


def _checked(own: PixelFormat, split: Split) -> PixelFormat:
    """An encoder's format for new images, which are then each checked as they are read."""
    format = _guarded(own)
    # In training, a chosen window lets every outlier through. New images must be like the old.
    format = replace(format, range_is_chosen=False) if format.seen else format
    split.with_format(format).check_fit()
    return format


def _guarded(format: PixelFormat) -> PixelFormat:
    """An earlier release's measured range is all that is known of its images."""
    if format.seen or format.range is None or format.range_is_chosen:
        return format
    seen = tuple((black, ASSUMED_DIMMEST * white, white) for black, white in format.range)
    return replace(format, seen=seen)


def _fits(format: PixelFormat, split: Split) -> bool:
    try:
        split.with_format(format).check_fit()
    except RangeError:
        return False
    return True


def _is_far(own: PixelFormat, found: PixelFormat) -> bool:
    # Deep images get no range of their own only if they are floats from 0 to 1.
    span = found.range or ((0, 1),) * found.channels
    black, white = np.array([own.range, span]).transpose(2, 0, 1)
    shared, joint = white.min(0) - black.max(0), white.max(0) - black.min(0)
    is_wider = (joint > (1 + MOST_EXCESS) * (white[0] - black[0])).any()
    if own.keeps_depth and (is_wider or found.bits not in (None, own.bits)):
        return True
    return bool((shared < LEAST_OVERLAP * joint).all())


def _has_deep(split: Split) -> bool:
    return any(file.header.is_deep for file in split.sampled_files)


def _count_unread(split: Split) -> None:
    files = [file for file in split.sampled_files if file.header.unread]
    if files:
        about = "About " * (len(split.sampled_files) < len(split))
        log.warning(
            "%s%d of the files in %s hold more than one image, and only the first is read. %s "
            "holds %s. To use them all, save each as a file of its own.",
            *(about, round(sum(file.weight for file in files)), split.path),
            *(split.store.names[files[0].row], files[0].header.unread),
        )


def _warn_of_old_scaling(split: Split) -> None:
    with suppress(DataError):
        found = measure_format(split, revision=1)
        if not found.is_ordinary:
            every_band = f"--data.bands={','.join(map(str, range(found.channels)))}"
            log.warning(
                "This encoder is from an earlier release, and reads images as that did: as RGB, "
                "with 16 bits scaled by their whole range. To read these in full, give %s",
                f"--data.range={_as_flag(found.range)}" if found.range else every_band,
            )


def _as_flag(pairs: tuple[tuple[float, float], ...]) -> str:
    shown = pairs[:1] if len(set(pairs)) == 1 else pairs
    return ",".join(repr(value).removesuffix(".0") for pair in shown for value in pair)


def _as_span(pairs: tuple[tuple[float, float], ...]) -> str:
    return f"{np.min(pairs):.7g} to {np.max(pairs):.7g}"
