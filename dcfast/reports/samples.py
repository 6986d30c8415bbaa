"""Small pictures of a run's own images: the views that it trains on, and nearest neighbours."""

import io
from dataclasses import dataclass, replace
from pathlib import Path

import torch.nn.functional as F
from PIL import Image

from dcfast.config.parts import Feeding
from dcfast.data import fifth_of
from dcfast.evaluation.features import extract_features
from dcfast.models.sizes import as_size
from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runtime.world import World
from dcfast_kernels.augment import sides
from dcfast_loaders import Dataset, Split, draw_sheet, shown_channels

ROWS = 8
NEIGHBOURS = 7
SEARCHED_IMAGES = 5000
LARGEST_SIDE = 128


@dataclass(frozen=True)
class Tile:
    png: bytes
    caption: str
    file: str
    labelled: bool
    wrong: bool
    """A neighbour of another class than its query's."""


def sample_views(feeding: Feeding, data: Dataset, count: int = ROWS) -> bytes:
    views, mean = feeding.view_specs(), feeding.spec.mean
    return _png(draw_sheet(data.train, views, seed=feeding.seed, count=count, mean=mean))


def nearest_neighbours(
    data: Dataset, encoder: StoredEncoder, world: World, workers: int | None = None
) -> list[list[Tile]]:
    """For a few images: the image, and then the training images nearest to it by cosine."""
    searched, asked = (data.train, data.val) if data.val else fifth_of(data)
    splits = searched.sample(SEARCHED_IMAGES), asked.sample(ROWS)
    bank, queries = (
        extract_features(encoder.adapted, encoder.spec, split, world, workers=workers)
        for split in splits
    )
    similarities = F.normalize(queries.values) @ F.normalize(bank.values).T
    nearest = bank.indices[similarities.topk(min(NEIGHBOURS, len(bank))).indices]
    rows = []
    for query, found in zip(queries.indices.tolist(), nearest.tolist(), strict=True):
        first = _tile(splits[1], query, data, encoder.spec)
        rows.append([first, *(_tile(splits[0], each, data, encoder.spec, first) for each in found)])
    return rows


def _tile(
    split: Split, index: int, data: Dataset, spec: EncoderSpec, query: Tile | None = None
) -> Tile:
    from torchvision.transforms.functional import to_pil_image  # A preview need not wait for it.

    shape = sides(spec.image_size)
    scale = min(1, LARGEST_SIDE / max(shape))
    size = as_size([max(1, round(scale * side)) for side in shape])
    small = replace(spec.preprocessing, size=size)
    file = Path(split.names[index]).name
    label = -1 if split.labels is None else int(split.labels[index])
    caption = file if label < 0 else data.classes[label]
    wrong = query is not None and query.labelled and label >= 0 and caption != query.caption
    shown, _ = shown_channels(split.format)
    picture = to_pil_image(small.pixels(split, index)[shown])
    return Tile(_png(picture), caption, file, label >= 0, wrong)


def _png(picture: Image.Image) -> bytes:
    png = io.BytesIO()
    picture.save(png, "png")
    return png.getvalue()
