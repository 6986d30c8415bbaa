"""Data sources and four loaders that give the same views from one seed.

The names here are the whole interface. The folders below hold them in layers, each of which
imports only the ones before it: system, images, dataset, sources and loading.
"""

from dcfast_loaders.dataset.measure import measure_format
from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.images.decode import SUFFIXES
from dcfast_loaders.images.pixel_format import ORDINARY, PixelFormat
from dcfast_loaders.images.scaling import RangeError
from dcfast_loaders.loading.choose import make_loader
from dcfast_loaders.loading.feeder import to_device
from dcfast_loaders.loading.loader import Batch, Loader
from dcfast_loaders.loading.order import epoch_order, read_or_replace
from dcfast_loaders.loading.plain import Preprocessing, plain_batches
from dcfast_loaders.loading.sheet import draw_sheet, shown_channels
from dcfast_loaders.loading.views import Fit, ViewSpec
from dcfast_loaders.sources import open_dataset, open_files, open_images
from dcfast_loaders.sources.files import ImageFinder, read_lines
from dcfast_loaders.sources.map_style import wrap_dataset
from dcfast_loaders.sources.packing import pack
from dcfast_loaders.sources.splits import check_overlap
from dcfast_loaders.system import extras
from dcfast_loaders.system.cache import cache_folder
from dcfast_loaders.system.errors import BadImageError, DataError, MissingExtraError
from dcfast_loaders.system.files import atomic_write, locked
from dcfast_loaders.system.hashing import UNREADABLE
from dcfast_loaders.system.memory import free_memory, memory_limit
from dcfast_loaders.system.workers import (
    STOP_SIGNALS,
    StuckWorkerError,
    default_workers,
    parallel_map,
    release_stuck_workers,
)

__all__ = [
    "ORDINARY",
    "STOP_SIGNALS",
    "SUFFIXES",
    "UNREADABLE",
    "BadImageError",
    "Batch",
    "DataError",
    "Dataset",
    "Fit",
    "ImageFinder",
    "Loader",
    "MissingExtraError",
    "PixelFormat",
    "Preprocessing",
    "RangeError",
    "Split",
    "StuckWorkerError",
    "ViewSpec",
    "atomic_write",
    "cache_folder",
    "check_overlap",
    "default_workers",
    "draw_sheet",
    "epoch_order",
    "extras",
    "free_memory",
    "locked",
    "make_loader",
    "measure_format",
    "memory_limit",
    "open_dataset",
    "open_files",
    "open_images",
    "pack",
    "parallel_map",
    "plain_batches",
    "read_lines",
    "read_or_replace",
    "release_stuck_workers",
    "shown_channels",
    "to_device",
    "wrap_dataset",
]
