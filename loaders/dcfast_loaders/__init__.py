"""Data sources and four loaders that give the same views from one seed."""

from dcfast_loaders.choose import make_loader
from dcfast_loaders.errors import DataError
from dcfast_loaders.loader import Batch, Loader
from dcfast_loaders.measure import measure_format
from dcfast_loaders.packing import pack
from dcfast_loaders.pixel_format import PixelFormat
from dcfast_loaders.plain import plain_batches
from dcfast_loaders.sheet import draw_sheet
from dcfast_loaders.sources import open_dataset, open_images
from dcfast_loaders.sources.map_style import wrap_dataset
from dcfast_loaders.sources.splits import check_overlap
from dcfast_loaders.split import Dataset, Split
from dcfast_loaders.views import ViewSpec

__all__ = [
    "Batch",
    "DataError",
    "Dataset",
    "Loader",
    "PixelFormat",
    "Split",
    "ViewSpec",
    "check_overlap",
    "draw_sheet",
    "make_loader",
    "measure_format",
    "open_dataset",
    "open_images",
    "pack",
    "plain_batches",
    "wrap_dataset",
]
