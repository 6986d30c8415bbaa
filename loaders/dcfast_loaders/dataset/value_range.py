"""The values that become black and white, from a sample of one band's images.

No fixed percentile serves: fluorescence may light one pixel in ten thousand, and as many may be
hot. But optics spread any real signal over neighbouring pixels, and a hot pixel stands alone.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcfast_loaders.images.raster import FILLS, as_floats

Floats = NDArray[np.floating[Any]]

# An image's bulk leaves out this share of its pixels at each end.
TAIL = 0.01
# Signal lies this many median absolute deviations, or four sigmas of noise, from the median.
STANDS_OUT = 6
# The range widens this much at most to hold the brightest signal, so the bulk keeps its contrast.
MOST_WIDENING = 4
# Medians and percentiles come from about this many of an image's pixels.
SAMPLED_PIXELS = 2**15
MOST_PIXELS, STRIP_ROWS = 2**23, 64
# With fewer images, none can be called the odd one out.
ENOUGH_IMAGES = 8
# Images are flat if most fill less than this share of the range, which is then added at each end.
FLAT = 1 / 8


class Levels(NamedTuple):
    """One band of one image, from its darkest value to its brightest."""

    least: float
    dark: float
    """The darkest value that is no dead pixel."""
    low: float
    """Where the bulk of the image and of its signal begins."""
    median: float
    high: float
    bright: float
    most: float
    is_blank: bool
    """Whether it is mostly a flat fill far below the rest, such as a scene's empty border."""

    def times(self, gain: float) -> "Levels":
        least, dark, low, median, high, bright, most = (gain * value for value in self[:-1])
        return Levels(least, dark, low, median, high, bright, most, self.is_blank)


def levels_of(band: NDArray[Any]) -> Levels | None:
    """Summarise one band (height, width). Return None if it holds no data."""
    # Of a huge scene, even strips are enough. They are wide enough to keep pixels' neighbours.
    strips = np.arange(len(band)) // STRIP_ROWS % math.ceil(band.size / MOST_PIXELS) == 0
    plane = as_floats(band[strips])
    least, most = _ends(plane)
    for end in {least, most}.intersection(FILLS):
        plane[plane == end] = np.nan
    floor, top = _ends(plane)
    if np.isnan(floor):
        flat = Levels(least, least, least, least, least, least, most, is_blank=True)
        return flat if least >= 0 else None
    # A flat floor that lies far below all else is a fill too, such as 0 beside 290 kelvins.
    above = np.where(plane > floor, plane, np.nan)
    second, is_blank = _ends(above)[0], floor == top == 0
    if second - floor > 2 * (top - second) > 0:
        is_blank = bool(2 * np.count_nonzero(plane == floor) > plane.size)
        plane = plane if is_blank else above
    values = plane[~np.isnan(plane)]
    sample = values[:: len(values) // SAMPLED_PIXELS | 1]
    median = float(np.median(sample))
    noise = float(np.median(np.abs(sample - median)))
    low, dark = _upper(-plane, -sample, -median, noise)
    high, bright = _upper(plane, sample, median, noise)
    return Levels(least, -dark, -low, median, high, bright, most, is_blank)


def _ends(plane: Floats) -> tuple[float, float]:
    return float(np.fmin.reduce(plane, None)), float(np.fmax.reduce(plane, None))


def _upper(plane: Floats, sample: Floats, median: float, noise: float) -> tuple[float, float]:
    """Where the bulk ends, and the brightest value that is no hot pixel."""
    high = peak = float(np.quantile(sample, 1 - TAIL, method="nearest"))
    # Each pixel counts only as far as a neighbour in its row and one in its column bear it out.
    down = np.fmax(plane[2:, 1:-1], plane[:-2, 1:-1])
    across = np.fmax(plane[1:-1, 2:], plane[1:-1, :-2])
    solid = np.minimum(plane[1:-1, 1:-1], np.minimum(down, across))
    if len(signal := solid[solid > median + STANDS_OUT * noise]):
        high = max(high, float(np.quantile(signal, 0.9, method="nearest")))
        peak = max(high, float(signal.max()))
    # A small spot's own centre is brighter than its neighbours.
    return high, float(plane.max(initial=peak, where=plane <= 2 * peak - median))


def black_and_white(images: list[Levels]) -> tuple[float, float]:
    """One range for a band, from its levels in each image."""
    if not images:
        return 0.0, 1.0
    filled = [image for image in images if not image.is_blank]
    table = np.array(filled if 2 * len(filled) > len(images) else images, float)
    if len(table) >= ENOUGH_IMAGES:
        # One frame may be wrong as a whole. One that only has bright signal in it is kept.
        odd = int(np.abs(table[:, 3] - np.median(table[:, 3])).argmax())
        black, white = _joint(rest := np.delete(table, odd, axis=0))
        reach = MOST_WIDENING * (white - black)
        table = table if white - reach <= table[odd, 3] <= black + reach or not reach else rest
    black, white = _joint(table)
    if black == white:  # Single pixels on a flat ground are all the signal there is.
        black, white = table[:, 0].min(), table[:, 6].max()
    if black == white:
        black, white = sorted((0, 2 * black or 1))
    return float(black), float(white)


def with_headroom(images: list[Levels], black: float, white: float) -> tuple[float, float]:
    """Leave room at both ends for flat images, such as tiles of a map of heights.

    One that lay just beyond the measured ones would lose all of its detail, not just its peaks.
    """
    spans = [image.bright - image.dark for image in images if not image.is_blank]
    room = FLAT * (white - black)
    is_flat = bool(spans) and np.median(spans) < room
    medians = [image.median for image in images if not image.is_blank]
    if is_flat and np.ptp(medians) > (white - black) / 2:
        return black - room, white + room
    return black, white


def _joint(table: NDArray[np.float64]) -> tuple[float, float]:
    """The range of all but one image in a hundred, widened for their rarer values."""
    _, dark, low, _, high, bright, *_ = np.sort(table, axis=0).T
    rare = len(table) // 100
    spare = (MOST_WIDENING - 1) * (high[-1 - rare] - low[rare])
    floor, ceiling = low[rare] - spare, high[-1 - rare] + spare
    black = dark.min(initial=max(dark[rare], floor), where=dark >= floor)
    white = bright.max(initial=min(bright[-1 - rare], ceiling), where=bright <= ceiling)
    return black, white
