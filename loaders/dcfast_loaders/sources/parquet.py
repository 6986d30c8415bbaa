"""Parquet and Arrow files, as Hugging Face's datasets library writes them."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from dcfast_loaders.sources.columns import LABEL_TITLES, PICTURE_TITLES
from dcfast_loaders.sources.samples import Column, NoImagesError, cell_text, columns_of, one_line
from dcfast_loaders.sources.shard_files import Locate, Location, ShardContents, damaged
from dcfast_loaders.sources.words import MASK_WORDS, title_key, words
from dcfast_loaders.system.errors import DataError

NAME_TITLES = ("path", "filepath", "filename", "imagepath", "key")
ROWS_PER_READ = 32
READ_BUFFER_BYTES = 2**20
ARROW_FILE, ARROW_START, ARROW_END = b"ARROW1", b"\xff" * 4, b"\xff" * 4 + bytes(4)


class _File(NamedTuple):
    schema: pa.Schema
    batches: Callable[[list[str]], Iterator[pa.RecordBatch]]
    """Gives these columns, a few rows at a time."""
    about: pq.FileMetaData | None = None


def copy_size(path: Path) -> int:
    """The bytes of the images, from the file's ends alone. One that was cut short has no end."""
    with _opened(path) as (schema, _, about):
        image = _image_column(path, schema)
        if about is None:
            return path.stat().st_size
        groups = map(about.row_group, range(about.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        own = (image, f"{image}.bytes")
        # Never 0, which would mean that the file needs no copy.
        return sum(c.total_uncompressed_size for c in chunks if c.path_in_schema in own) or 1


def read_shard(path: Path, locate: Locate) -> tuple[ShardContents, list[Location]]:
    names, locations = list[str](), list[Location]()

    def records() -> Iterator[dict[str, Any]]:
        for row in _rows(file, [image]):
            cell = row.pop(image)
            cell = cell if isinstance(cell, dict) else {"bytes": cell}
            locations.append(locate(cell["bytes"], 0))
            own_name = row.pop(name, None)
            names.append(cell_text(cell.get("path") or own_name) or "")
            yield row

    with _opened(path) as file:
        image = _image_column(path, file.schema)
        name = _titled(file.schema.names, NAME_TITLES)
        columns = _columns(path, file.schema, records(), but=(image, name))
        if file.about and len(locations) != file.about.num_rows:
            raise damaged(path, f"it has {len(locations):,} of {file.about.num_rows:,} rows")
    pa.default_memory_pool().release_unused()
    if locations and all(size < 0 for _, size, _ in locations):
        raise DataError(f"{path} holds only the paths of images. Name the folder that has them.")
    return ShardContents(names, columns, {}), locations


def read_columns(path: Path, most: int | None = None) -> list[Column]:
    """The first `most` rows of a table that names images, and does not hold them."""
    with _opened(path) as file:
        columns = _columns(path, file.schema, islice(_rows(file, []), most))
    return [column.named(column.classes, path) if column.classes else column for column in columns]


@contextmanager
def _opened(path: Path) -> Iterator[_File]:
    """A row group may hold gigabytes, so it is read through a buffer and never whole."""
    options = {"buffer_size": READ_BUFFER_BYTES, "pre_buffer": False}
    with path.open("rb") as raw:
        try:
            if raw.read(len(ARROW_FILE)).startswith((ARROW_FILE, ARROW_START)):
                with pa.memory_map(str(path)) as mapped:
                    yield _arrow(mapped)
                return
            file = pq.ParquetFile(raw, page_checksum_verification=True, **options)
            yield _File(
                file.schema_arrow,
                lambda names: file.iter_batches(ROWS_PER_READ, columns=names, use_threads=False),
                file.metadata,
            )
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise damaged(path, error) from error


def _arrow(mapped: pa.MemoryMappedFile) -> _File:
    """`save_to_disk` writes a stream, which could be cut between two batches and still be read."""
    if mapped.read_at(len(ARROW_FILE), 0) == ARROW_FILE:
        reader = pa.ipc.open_file(mapped)
        whole = map(reader.get_batch, range(reader.num_record_batches))
    elif mapped.read_at(len(ARROW_END), max(0, mapped.size() - len(ARROW_END))) == ARROW_END:
        reader = whole = pa.ipc.open_stream(mapped)
    else:
        raise ValueError("it lacks the end mark of an Arrow stream")

    def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in whole:
            batch.validate(full=True)  # A damaged offset would otherwise be followed.
            for start in range(0, len(batch), ROWS_PER_READ):
                yield batch.select(names).slice(start, ROWS_PER_READ)

    return _File(reader.schema, batches)


def _rows(file: _File, also: list[str]) -> Iterator[dict[str, Any]]:
    """Of the columns that could be cells of a text table, and of those in `also`."""

    def is_plain(field: pa.Field) -> bool:
        kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        is_listed = "list" in str(kind) and title_key(field.name) in LABEL_TITLES
        plain = ("string", "large_string", "int", "uint", "float", "double", "bool")
        return is_listed or str(kind).startswith(plain)

    for batch in file.batches([*also, *(field.name for field in file.schema if is_plain(field))]):
        yield from batch.to_pylist()


def _columns(
    path: Path, schema: pa.Schema, records: Iterator[dict[str, Any]], but: Sequence[str] = ()
) -> list[Column]:
    cells = {column.title: column.cells for column in columns_of(records)}
    classes = _class_names(path, schema)
    titles = [title for title in schema.names if title not in but]
    return [Column(title, cells.get(title, []), classes.get(title, ())) for title in titles]


def _image_column(path: Path, schema: pa.Schema) -> str:
    def is_binary(kind: pa.DataType) -> bool:
        return str(kind) in ("binary", "large_binary", "binary_view")

    features = _features(path, schema)
    found = [
        field.name
        for field in schema
        if features.get(field.name, {}).get("_type", "Image") in ("Image", "Value")
        and (
            any(part.name == "bytes" and is_binary(part.type) for part in field.type)
            if pa.types.is_struct(field.type)
            else is_binary(field.type) and title_key(field.name) in PICTURE_TITLES
        )
    ]
    found = [name for name in found if not MASK_WORDS & set(words(name))]
    if not found:
        raise NoImagesError(
            f"{path} has no column of images, but only {schema.names[:10]}. dcfast reads a column "
            "such as `image` that holds the bytes of one image file in each row."
        )
    if column := found[0] if len(found) == 1 else _titled(found, PICTURE_TITLES):
        return column
    raise DataError(f"{path} has several columns of images, {found}. Name one of them `image`.")


def _titled(columns: list[str], titles: tuple[str, ...]) -> str:
    return next(
        (column for title in titles for column in columns if title_key(column) == title), ""
    )


def _class_names(path: Path, schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each ClassLabel column. ImageNet has two classes called crane."""
    found = {}
    for column, feature in _features(path, schema).items():
        if feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list):
            counts = Counter(names := [one_line(str(name)) for name in feature["names"]])
            found[column] = [
                name if name and counts[name] == 1 else f"{name} ({number})".lstrip()
                for number, name in enumerate(names)
            ]
    return found


def _features(path: Path, schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """What the datasets library says of each column, in the file or else beside it."""
    stored, info = (schema.metadata or {}).get(b"huggingface"), path.with_name("dataset_info.json")
    # Another library may have written either.
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        about = json.loads(stored)["info"] if stored else json.loads(info.read_bytes())
        return {name: each for name, each in about["features"].items() if isinstance(each, dict)}
    return {}
