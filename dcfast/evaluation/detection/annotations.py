"""Images with objects in them, as either benchmark gives them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcfast.artifacts.files import digest
from dcfast.errors import UserError
from dcfast_loaders import BadImageError, ImageFinder, open_files


@dataclass(frozen=True)
class Picture:
    path: Path
    extent: tuple[int, int]
    """The height and width that its annotations assume, or zeros where they do not say."""
    boxes: NDArray[np.float64]
    """Rows of left, top, right and bottom. The first pixel runs from 0 to 1."""
    labels: NDArray[np.int64]
    """Classes, from 0."""
    ignored: NDArray[np.bool_]
    """Difficult objects and crowd regions. Finding one is neither right nor wrong."""
    masks: list[Any] | None = None
    """As COCO stores them: polygons, or run lengths."""

    def only(self, kept: NDArray[np.bool_]) -> "Picture":
        masks = self.masks and [mask for mask, keep in zip(self.masks, kept, strict=True) if keep]
        boxes, labels, ignored = self.boxes[kept], self.labels[kept], self.ignored[kept]
        return Picture(self.path, self.extent, boxes, labels, ignored, masks)

    def has_area(self) -> NDArray[np.bool_]:
        return np.asarray((self.boxes[:, 2:] > self.boxes[:, :2]).all(1))


@dataclass(frozen=True)
class Detections:
    """What a detector saw in one picture."""

    boxes: NDArray[np.floating]
    labels: NDArray[np.int64]
    scores: NDArray[np.floating]
    masks: list[Any] | None = None


Scorer = Callable[[Sequence[Picture], Sequence[Detections]], dict[str, float]]


class Pictures:
    def __init__(self, listing: Path, pictures: Sequence[Picture]) -> None:
        if not pictures:
            raise UserError(f"{listing} gives no images to use.")
        if missing := [picture.path for picture in pictures if not picture.path.is_file()]:
            raise UserError(
                f"{listing} names images that are missing: {len(missing)} in all, "
                f"such as {missing[0]}."
            )
        self.listing, self.items = listing, pictures
        self.split = open_files(listing, (str(picture.path) for picture in pictures))

    def __len__(self) -> int:
        return len(self.items)

    def pixels(self, index: int) -> NDArray[Any]:
        """(channels, height, width)."""
        picture, pixels = self.items[index], self.split.read(index).numpy()
        if all(picture.extent) and picture.extent != pixels.shape[1:]:
            raise BadImageError(
                f"{picture.path} is {pixels.shape[2]}×{pixels.shape[1]} when upright, but its "
                f"annotations are for {picture.extent[1]}×{picture.extent[0]}."
            )
        return pixels


@dataclass(frozen=True)
class Benchmark:
    train: Pictures
    """Only pictures with an object to learn from, and only those objects."""
    test: Pictures
    classes: Sequence[str]
    score: Scorer
    record: Mapping[str, Any]
    """What a result says about its data."""

    def __post_init__(self) -> None:
        learnt = {picture.path.resolve() for picture in self.train.items}
        if both := next((p.path for p in self.test.items if p.path.resolve() in learnt), None):
            raise UserError(
                f"{both} is in both {self.train.listing} and {self.test.listing}. "
                "An image that is learnt from cannot be scored, so remove it from one."
            )

    @property
    def digest(self) -> str:
        pictures = (*self.train.items, *self.test.items)
        each = [digest(p.path.name, p.boxes, p.labels, p.ignored, p.masks) for p in pictures]
        return digest(self.train.split.fingerprint, self.test.split.fingerprint, each)


def image_path(find: ImageFinder, names: Sequence[str]) -> Path:
    """The first of these that exists, read as in a file list. `Pictures` reports a missing one."""
    for name in filter(None, names):
        # Labelling tools often write the whole path that the image had on their own machine.
        for written in (name, PureWindowsPath(name).name):
            if found := find(written):
                return find.folder / found
    return find.folder / names[0]


def learnable(listing: Path, pictures: Sequence[Picture]) -> Pictures:
    with_area = (picture.only(picture.has_area()) for picture in pictures)
    return Pictures(listing, [picture for picture in with_area if len(picture.boxes)])


def scorable(listing: Path, pictures: Sequence[Picture]) -> Pictures:
    if all(picture.ignored.all() for picture in pictures):
        raise UserError(f"The images in {listing} have no annotated objects to score against.")
    return Pictures(listing, pictures)
