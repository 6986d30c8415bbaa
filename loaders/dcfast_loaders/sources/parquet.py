"""Parquet files of images, as Hugging Face's datasets library writes them."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dcfast_loaders.sources.shard_files import Locate, Location, ShardContents, damaged
from dcfast_loaders.sources.splits import MASK_WORDS, words
from dcfast_loaders.sources.table import LABEL_TITLES, NoImagesError, cell_text, title_key
from dcfast_loaders.system.errors import DataError

IMAGE_COLUMNS = (
    *("image", "img", "images", "imagebytes", "imgbytes", "jpg", "jpeg", "png", "webp"),
    *("photo", "picture", "pixelvalues", "bytes", "content"),
)
NAME_COLUMNS = ("path", "filepath", "filename", "imagepath", "key")
ROWS_PER_READ = 32
READ_BUFFER_BYTES = 2**20


def copy_size(path: Path) -> int:
    """The bytes of the images, from the footer alone. A file that was cut short has no footer."""
    with _opened(path) as file:
        image, about = _image_column(path, file.schema_arrow), file.metadata
        groups = map(about.row_group, range(about.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        own = (image, f"{image}.bytes")
        # Never 0, which would mean that the file needs no copy.
        return sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in own) or 1


def read_shard(path: Path, locate: Locate) -> tuple[ShardContents, list[Location]]:
    with _opened(path) as file:
        schema = file.schema_arrow
        image, named = _image_column(path, schema), _class_names(schema)
        label, warning = _label_column(path, schema, named)
        split, name = _titled(schema.names, ("split",)), _titled(schema.names, NAME_COLUMNS)
        found, locations = ShardContents([], [], [], named.get(label, []), {}, warning), []
        columns = [column for column in (image, label, split, name) if column]
        for batch in file.iter_batches(ROWS_PER_READ, columns=columns, use_threads=False):
            for row in batch.to_pylist():
                cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                locations.append(locate(cell["bytes"], 0))
                found.names.append(cell_text(cell.get("path") or row.get(name)))
                found.labels.append(cell_text(row.get(label)))
                found.splits.append(cell_text(row.get(split)))
        if len(locations) != file.metadata.num_rows:
            raise damaged(path, f"it has {len(locations):,} of {file.metadata.num_rows:,} rows")
    pa.default_memory_pool().release_unused()
    if locations and all(size < 0 for _, size, _ in locations):
        raise DataError(f"{path} holds only the paths of images. Name the folder that has them.")
    words_of = {str(number): word for number, word in enumerate(named.get(split, ()))}
    return found._replace(splits=[words_of.get(cell, cell) for cell in found.splits]), locations


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    """A row group may hold gigabytes, so it is read through a buffer and never whole."""
    options = {"buffer_size": READ_BUFFER_BYTES, "pre_buffer": False}
    with path.open("rb") as raw:
        try:
            yield pq.ParquetFile(raw, page_checksum_verification=True, **options)
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise damaged(path, error) from error


def _image_column(path: Path, schema: pa.Schema) -> str:
    def is_binary(kind: pa.DataType) -> bool:
        return str(kind) in ("binary", "large_binary", "binary_view")

    features = _features(schema)
    found = [
        field.name
        for field in schema
        if features.get(field.name, {}).get("_type", "Image") in ("Image", "Value")
        and (
            any(part.name == "bytes" and is_binary(part.type) for part in field.type)
            if pa.types.is_struct(field.type)
            else is_binary(field.type) and title_key(field.name) in IMAGE_COLUMNS
        )
    ]
    found = [name for name in found if not MASK_WORDS & set(words(name))]
    if not found:
        raise NoImagesError(
            f"{path} has no column of images, but only {schema.names[:10]}. dcfast reads a column "
            "such as `image` that holds the bytes of one image file in each row."
        )
    if column := found[0] if len(found) == 1 else _titled(found, IMAGE_COLUMNS):
        return column
    raise DataError(f"{path} has several columns of images, {found}. Name one of them `image`.")


def _label_column(path: Path, schema: pa.Schema, named: dict[str, list[str]]) -> tuple[str, str]:
    """The column of classes, or else a warning if some column might have been it."""
    plain = [field.name for field in schema if not pa.types.is_nested(field.type)]
    plain = [name for name in plain if "binary" not in str(schema.field(name).type)]
    declared = [name for name in plain if name in named and title_key(name) != "split"]
    # CIFAR-100 has fine and coarse labels. Its archive is read with the fine ones too.
    titles = (LABEL_TITLES[0], "finelabel", *LABEL_TITLES[1:], "cls")
    only = declared[0] if len(declared) == 1 else ""
    if column := _titled(declared, titles) or _titled(plain, titles) or only:
        return column, ""
    if rivals := declared or [n for n in schema.names if {"label", "labels"} & set(words(n))]:
        return "", f"{path} has no column `label` with one class in each row, but only {rivals}."
    return "", ""


def _titled(columns: list[str], titles: tuple[str, ...]) -> str:
    return next(
        (column for title in titles for column in columns if title_key(column) == title), ""
    )


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column. ImageNet has two classes called crane."""
    found = {}
    for column, feature in _features(schema).items():
        if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
            counts = Counter(names := list(map(str, feature["names"])))
            found[column] = [
                name if name and counts[name] == 1 else f"{name} ({number})".lstrip()
                for number, name in enumerate(names)
            ]
    return found


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (KeyError, TypeError, AttributeError):  # Another library wrote the file.
        return {}
