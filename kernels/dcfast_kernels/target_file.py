"""The file that holds a coloring target: safetensors, with a versioned and checksummed header."""

import json
import os
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = "dcfast.coloring_target"
VERSION = 1


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    provenance: dict[str, Any]
    truncation_error: float


def as_stored(provenance: dict[str, Any]) -> dict[str, Any]:
    """`provenance` as a file would give it back. One that cannot be stored fails now."""
    try:
        return json.loads(json.dumps(dict(provenance)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"provenance must be a dict that JSON can hold: {error}") from error


def write(path: Path, contents: Contents) -> None:
    from safetensors.torch import save

    tensors = {name: tensor.cpu() for name, tensor in contents.tensors.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "provenance": json.dumps(contents.provenance),
        "truncation_error": repr(contents.truncation_error),
        "crc32": _checksum(tensors),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Contents:
    """Raises ValueError with the cause; the caller names the path."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise ValueError("it is a folder" if path.is_dir() else "there is no such file")
    try:
        # safetensors takes only UTF-8 names.
        with path.open("rb") as opened, safe_open(f"/dev/fd/{opened.fileno()}", "pt") as file:
            metadata = file.metadata() or {}
            _check_format(metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"it is damaged, or not a safetensors file ({error})") from error
    except OSError as error:
        raise ValueError(f"it cannot be read ({error})") from error

    if set(tensors) not in ({"matrix"}, {"u", "v"}):
        raise ValueError(f"it is damaged: it holds the tensors {sorted(tensors)}")
    if metadata.get("crc32") != _checksum(tensors):
        raise ValueError("it is damaged: its values do not match their checksum")
    try:
        provenance = json.loads(metadata["provenance"])
        return Contents(tensors, provenance, float(metadata["truncation_error"]))
    except (KeyError, ValueError) as error:
        raise ValueError(f"its header is damaged ({error!r})") from error


def _check_format(metadata: dict[str, str]) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise ValueError("it is a safetensors file, but not a dcfast coloring target")
    if int(version) > VERSION:
        raise ValueError(
            f"its format version {version} is newer than this release's {VERSION}; upgrade dcfast"
        )


def _checksum(tensors: dict[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
