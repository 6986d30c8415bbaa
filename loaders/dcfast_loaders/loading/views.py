"""What a view is, and the one source of each sample's crop box and effects."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dcfast_kernels.augment import MAX_SIGMA, Interpolation, Size, ViewParams, sides
from dcfast_loaders.loading.order import CROP, EFFECTS, uniform
from dcfast_loaders.system.errors import DataError

Fit = Literal["crop", "squash", "pad"]
"""How an image meets a view of another shape: it loses its ends, is stretched, or is padded."""

# The range of aspect ratios and the number of tries in torchvision's RandomResizedCrop.
MAX_ASPECT = 4 / 3
CROP_TRIES = 10


@dataclass(frozen=True)
class ViewSpec:
    """One augmented view. The flips, `jitter`, `gray`, `blur` and `solarize` are probabilities."""

    size: Size
    """One side, or a height and a width."""
    crop_scale: tuple[float, float] = (0.08, 1.0)
    interpolation: Interpolation = "bicubic"
    flip: float = 0.5
    jitter: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.2
    hue: float = 0.1
    gray: float = 0.2
    blur: float = 0.0
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    solarize: float = 0.0
    vertical_flip: float = 0.0
    quarter_turns: float = 0.0
    """The chance of turning by 0, 90, 180 or 270 degrees, so that at 1 all four are as likely.

    A view that is not square turns by 0 or 180, since a quarter turn would change its shape.
    """
    fit: Fit = "crop"
    """Boxes are drawn on the image as it is, or as if squashed or padded to the view's shape."""

    def __post_init__(self) -> None:
        if max(self.blur_sigma) > MAX_SIGMA:
            raise DataError(f"blur_sigma is {self.blur_sigma}, but may not exceed {MAX_SIGMA}.")
        if self.fit not in get_args(Fit):
            raise DataError(f"fit must be crop, squash or pad, not {self.fit!r}.")

    @property
    def sides(self) -> tuple[int, int]:
        return sides(self.size)

    @property
    def is_square(self) -> bool:
        return self.sides[0] == self.sides[1]

    def frames(self, extents: NDArray[np.int64]) -> NDArray[np.int64]:
        """The heights and widths that boxes are drawn in: the images', with any padding."""
        if self.fit != "pad":
            return extents
        enlargement = (extents / self.sides).max(1, keepdims=True)
        return (enlargement * self.sides).round().astype(np.int64)


@dataclass(frozen=True)
class ViewSampler:
    """Draws one view's parameters as a pure function of (seed, epoch, sample index, view)."""

    spec: ViewSpec
    seed: int
    view: int

    def boxes(self, epoch: int, indices: ArrayLike, extents: ArrayLike) -> NDArray[np.int64]:
        """Rows of top, left, height and width, for images whose (height, width) are `extents`.

        Only a padded view's box can reach past its image, and none misses it.
        """
        spec, images = self.spec, np.reshape(extents, (-1, 2))
        draws = uniform((self.seed, epoch, CROP, self.view), indices, 2 * CROP_TRIES + 2)
        frames = spec.frames(images)
        height, width = frames.T
        # On an image that will be squashed, a box of the view's shape has the image's own.
        shape = width / height if spec.fit == "squash" else spec.sides[1] / spec.sides[0]
        area = height * width * _between(*spec.crop_scale, draws[:CROP_TRIES])
        aspect = shape * np.exp(math.log(MAX_ASPECT) * _between(-1, 1, draws[CROP_TRIES:-2]))
        tall, wide = np.sqrt(area / aspect).round(), np.sqrt(area * aspect).round()
        fits = (tall > 0) & (tall <= height) & (wide > 0) & (wide <= width)
        first, found = (fits.argmax(0), np.arange(len(height))), fits.any(0)
        # Where no try fits, take the largest central box of an allowed aspect ratio.
        widest = np.array([width / shape, height * shape]) * MAX_ASPECT
        largest = np.minimum(frames.T, np.maximum(widest.round(), 1))
        lengths = np.where(found, [tall[first], wide[first]], largest)
        if spec.fit == "pad":
            lowest, room = _padded_corners(images.T, frames.T, lengths)
        else:
            lowest, room = np.zeros_like(lengths), images.T - lengths
        steps = np.where(found, draws[-2:] * (room + 1), room / 2)
        return np.concatenate([lowest + np.floor(steps), lengths]).T.astype(np.int64, "C")

    def params(self, epoch: int, indices: ArrayLike) -> ViewParams:
        """Everything that follows the crop."""
        spec = self.spec
        draws = uniform((self.seed, epoch, EFFECTS, self.view), indices, 17)
        # A new effect takes new rows at the end, so that stored runs keep their views.
        flip, jitter, gray, blur, sigma, solarize, vertical_flip, turn, angle = draws[8:]
        neutral = np.array([1.0, 1.0, 1.0, 0.0])
        reach = np.array([spec.brightness, spec.contrast, spec.saturation, spec.hue])
        lowest = np.maximum(neutral - reach, [0, 0, 0, -0.5])
        amounts = _between(lowest, neutral + reach, draws[:4].T)
        amounts[jitter >= spec.jitter] = neutral
        sigma = _between(*spec.blur_sigma, sigma) * (blur < spec.blur)
        turns = (4 * angle).astype(int) if spec.is_square else 2 * (2 * angle).astype(int)
        return ViewParams(
            flip=torch.from_numpy(flip < spec.flip),
            jitter=torch.from_numpy(amounts).float(),
            order=torch.from_numpy(draws[4:8].T.argsort(1)),
            gray=torch.from_numpy(gray < spec.gray),
            sigma=torch.from_numpy(sigma).float(),
            solarize=torch.from_numpy(solarize < spec.solarize),
            vertical_flip=torch.from_numpy(vertical_flip < spec.vertical_flip),
            quarter_turns=torch.from_numpy(turns * (turn < spec.quarter_turns)),
        )


def _padded_corners(images: NDArray, frames: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """The first place where a box may start, and how far on the last is.

    It shows as little padding as its size allows. Drawn anywhere in the frame, most boxes on a
    long strip would hold nothing else.
    """
    start, slack = -((frames - images) // 2), images - lengths
    lowest = np.maximum(np.minimum(slack, 0), start)
    highest = np.minimum(np.maximum(slack, 0), start + frames - lengths)
    return lowest, highest - lowest


def _between(low: float | NDArray, high: float | NDArray, draws: NDArray) -> NDArray[np.float64]:
    return low + (high - low) * draws
