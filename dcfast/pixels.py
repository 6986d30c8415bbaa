"""The bands and the range that images are read with: the settings', an encoder's, or measured."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.models.spec import EncoderSpec
from dcfast_loaders import DataError, PixelFormat, Split, measure_format
from dcfast_loaders.images.pixel_format import ORDINARY

log = logging.getLogger(__name__)

# Two ranges that share less of their joint span are taken for other units, such as 12 bits and 16.
LEAST_OVERLAP = 1 / 8


def encoder_format(
    spec: EncoderSpec, split: Split, settings: DataSettings, *, learns: bool
) -> PixelFormat | None:
    """How a stored encoder reads these images. `learns`: a classifier or a detector is fitted."""
    if spec.pixel_format is None and not (settings.bands or settings.range):
        _warn_of_old_scaling(split)
        return None
    choose = format_for_learning if learns else _format_for_inference
    log_format(format := choose(spec.format, split, settings))
    return format


def format_for_learning(own: PixelFormat, split: Split, settings: DataSettings) -> PixelFormat:
    """For a run or an evaluation, whose encoder knows the format `own`.

    These store the format that they use, so images in other units can have a range of their own.
    """
    found = _measured(own, split, settings)
    if (kept := _with_own_range(own, found, settings)) is None:
        return found
    if _is_far(own, found, split):
        log.info("These images lie far from the encoder's range (%s), so they get their own.", own)
        return found
    return kept


def _format_for_inference(own: PixelFormat, split: Split, settings: DataSettings) -> PixelFormat:
    """An encoder's range always holds here, since a few dark images must stay dark."""
    found = _measured(own, split, settings)
    if (kept := _with_own_range(own, found, settings)) is None:
        can_be_fed = own.channels in (found.channels, ORDINARY.channels)
        if found.range and can_be_fed and not settings.range:
            if len(split) == 1:
                raise UserError(
                    f"The encoder has no range for {split.names[0]}, and measuring one image would "
                    "take its brightness away. Name a set of such images, or give their black and "
                    "white, such as --data.range=0,4095."
                )
            log.warning(
                "The encoder has no range for such images, so one is measured on these. "
                "To read other images alike, give them --data.range=%s",
                _as_flag(found.range),
            )
        return found
    if _is_far(own, found, split):
        log.warning(
            "These images lie far from the encoder's range (%s), and are read with it. That is "
            "right if they are just darker, brighter or flatter than its own. Only if they are in "
            "other units, give the black and white of those units as data.range.",
            own,
        )
    elif found.range is None and not (own.scales_8_bit or _has_deep(split)):
        log.warning(
            "The encoder's range is for deep images, and does not apply to these 8-bit ones. They "
            "match its deep images only if they were scaled by that range."
        )
    return kept


def _warn_of_old_scaling(split: Split) -> None:
    with suppress(DataError):
        if (found := measure_format(split)) != ORDINARY:
            every_band = f"--data.bands={','.join(map(str, range(found.channels)))}"
            log.warning(
                "This encoder is from an earlier release, and reads images as that did: as RGB, "
                "with 16 bits scaled by their whole range. To read these in full, give %s",
                f"--data.range={_as_flag(found.range)}" if found.range else every_band,
            )


def log_format(format: PixelFormat | None) -> None:
    if format not in (None, ORDINARY):
        log.info("Pixels: %s.", format)


def _measured(own: PixelFormat, split: Split, settings: DataSettings) -> PixelFormat:
    pairs = np.reshape(settings.range, (-1, 2)).tolist()
    given = None if not pairs else pairs[0] if len(pairs) == 1 else pairs
    if own.bands and own.file_bands and not settings.bands:
        _require_layout(own, split)
    bands = settings.bands or own.bands
    found = measure_format(split, bands=bands, range=given, file_bands=own.file_bands)
    return replace(found, range_is_chosen=bool(given))


def _require_layout(own: PixelFormat, split: Split) -> None:
    """A band's number means the same only in files with the same bands."""
    counts = [header.bands for header in split.probe(split.store.header)]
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


def _has_deep(split: Split) -> bool:
    return any(header.is_deep for header in split.probe(split.store.header))


def _is_far(own: PixelFormat, found: PixelFormat, split: Split) -> bool:
    if own.range_is_chosen or not (found.range or _has_deep(split)):
        return False
    # Deep images get no range of their own only if they are floats from 0 to 1.
    span = found.range or ((0, 1),) * found.channels
    black, white = np.array([own.range, span]).transpose(2, 0, 1)
    shared, joint = white.min(0) - black.max(0), white.max(0) - black.min(0)
    return bool((shared < LEAST_OVERLAP * joint).all())


def _as_flag(pairs: tuple[tuple[float, float], ...]) -> str:
    shown = pairs[:1] if len(set(pairs)) == 1 else pairs
    return ",".join(repr(value).removesuffix(".0") for pair in shown for value in pair)
