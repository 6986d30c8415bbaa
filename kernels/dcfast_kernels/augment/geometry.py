"""A view's size, and where in the view a box's pixels go."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Size = int | tuple[int, int]
"""One side of a square, or a height and a width."""
Boxes = NDArray[np.int64]
"""Rows of top, left, height and width."""


class Crops(NamedTuple):
    """What the back ends cut from each image."""

    boxes: Boxes
    """Each lies within its image."""
    places: Boxes | None = None
    """The part of its view that each box is resized to. None is all of it."""
    fill: Sequence[float] = ()
    """The colour around those parts, on the images' own scale."""

    def of(self, rows: slice) -> "Crops":
        places = None if self.places is None else self.places[rows]
        return Crops(self.boxes[rows], places, self.fill)


def sides(size: Size) -> tuple[int, int]:
    """A size as its height and width."""
    height, width = size if isinstance(size, Sequence) else (size, size)
    return height, width


def overlap(boxes: ArrayLike, extents: ArrayLike, size: Size) -> tuple[Boxes, Boxes]:
    """For boxes that may reach past their images: the parts inside, and their places in the view.

    `extents` are the images' heights and widths. A place is at least one pixel each way.
    """
    corner, length = np.split(np.asarray(boxes, np.int64), 2, -1)
    start, stop = np.maximum(corner, 0), np.minimum(corner + length, extents)
    view = np.array(sides(size))
    first = np.minimum(np.round((start - corner) * view / length), view - 1)
    last = np.maximum(np.round((stop - corner) * view / length), first + 1)
    places = np.concatenate([first, last - first], -1).astype(np.int64)
    return np.concatenate([start, stop - start], -1), places


def fill_values(fill: Sequence[float], *, deep: bool) -> list[float]:
    """A colour from 0 to 1, as the values that float or uint8 images would hold."""
    colour = np.clip(fill, 0, 1)
    return (colour if deep else np.round(255 * colour)).tolist()
