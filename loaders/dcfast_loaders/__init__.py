"""Data sources and four loaders that give the same views from one seed."""

from dcfast_loaders.dataset.measure import measure_format
from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.images.pixel_format import PixelFormat
from dcfast_loaders.loading.choose import make_loader
from dcfast_loaders.loading.loader import Batch, Loader
from dcfast_loaders.loading.plain import plain_batches
from dcfast_loaders.loading.sheet import draw_sheet
from dcfast_loaders.loading.views import ViewSpec
from dcfast_loaders.sources import open_dataset, open_images
from dcfast_loaders.sources.map_style import wrap_dataset
from dcfast_loaders.sources.packing import pack
from dcfast_loaders.sources.splits import check_overlap
from dcfast_loaders.system.errors import DataError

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
