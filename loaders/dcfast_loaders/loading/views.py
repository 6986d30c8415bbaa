"""What a view is, and the one source of each sample's crop box and effects."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from dcfast_kernels.augment import MAX_SIGMA, Interpolation, ViewParams
from dcfast_loaders.loading.order import CROP, EFFECTS, uniform
from dcfast_loaders.system.errors import DataError

# The range of aspect ratios and the number of tries in torchvision's RandomResizedCrop.
MAX_ASPECT = 4 / 3
CROP_TRIES = 10


@dataclass(frozen=True)
class ViewSpec:
    """One augmented view. The flips, `jitter`, `gray`, `blur` and `solarize` are probabilities."""

    size: int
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
    """The chance of turning by 0, 90, 180 or 270 degrees, so that at 1 all four are as likely."""

    def __post_init__(self) -> None:
        if max(self.blur_sigma) > MAX_SIGMA:
            raise DataError(f"blur_sigma is {self.blur_sigma}, but may not exceed {MAX_SIGMA}.")


@dataclass(frozen=True)
class ViewSampler:
    """Draws one view's parameters as a pure function of (seed, epoch, sample index, view)."""

    spec: ViewSpec
    seed: int
    view: int

    def boxes(self, epoch: int, indices: ArrayLike, extents: ArrayLike) -> NDArray[np.int64]:
        """Rows of top, left, height and width, for images whose (height, width) are `extents`."""
        draws = uniform((self.seed, epoch, CROP, self.view), indices, 2 * CROP_TRIES + 2)
        height, width = np.reshape(extents, (-1, 2)).T
        area = height * width * _between(*self.spec.crop_scale, draws[:CROP_TRIES])
        aspect = np.exp(math.log(MAX_ASPECT) * _between(-1, 1, draws[CROP_TRIES:-2]))
        tall, wide = np.sqrt(area / aspect).round(), np.sqrt(area * aspect).round()
        fits = (tall > 0) & (tall <= height) & (wide > 0) & (wide <= width)
        first, found = (fits.argmax(0), np.arange(len(height))), fits.any(0)
        # Where no try fits, take the largest central box of an allowed aspect ratio.
        tall = np.where(found, tall[first], np.minimum(height, (width * MAX_ASPECT).round()))
        wide = np.where(found, wide[first], np.minimum(width, (height * MAX_ASPECT).round()))
        top = np.where(found, draws[-2] * (height - tall + 1), (height - tall) / 2)
        left = np.where(found, draws[-1] * (width - wide + 1), (width - wide) / 2)
        return np.stack([top, left, tall, wide], 1).astype(np.int64)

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
        return ViewParams(
            flip=torch.from_numpy(flip < spec.flip),
            jitter=torch.from_numpy(amounts).float(),
            order=torch.from_numpy(draws[4:8].T.argsort(1)),
            gray=torch.from_numpy(gray < spec.gray),
            sigma=torch.from_numpy(sigma).float(),
            solarize=torch.from_numpy(solarize < spec.solarize),
            vertical_flip=torch.from_numpy(vertical_flip < spec.vertical_flip),
            quarter_turns=torch.from_numpy((4 * angle).astype(int) * (turn < spec.quarter_turns)),
        )


def _between(low: float | NDArray, high: float | NDArray, draws: NDArray) -> NDArray[np.float64]:
    return low + (high - low) * draws
