"""Stored files: each is stamped with its format, written whole or not at all, and checksummed."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dcfast.errors import DamagedFile, UserError
from dcfast_kernels import __version__
from dcfast_loaders import atomic_write

FORMAT_VERSIONS = {
    "run": 3,
    "checkpoint": 1,
    "encoder": 3,
    "classifier": 3,
    "target": 1,
    "features": 1,
    "evaluation": 1,
}


def stamp(kind: str) -> dict[str, Any]:
    return {
        "kind": kind,
        "format_version": FORMAT_VERSIONS[kind],
        "made_by": f"dcfast {__version__}",
    }


def check_stamp(path: Path, record: Mapping[str, Any], kind: str) -> None:
    if record.get("kind") != kind or not isinstance(record.get("format_version"), int):
        raise DamagedFile(f"{path} is not a dcfast {kind} file.")
    if record["format_version"] > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} is in format {record['format_version']}, from {record.get('made_by')}. "
            f"This release reads formats up to {FORMAT_VERSIONS[kind]}: upgrade dcfast."
        )


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def save_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], record: Mapping[str, Any]
) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({**stamp(kind), **record})
    metadata = {"dcfast": text, "crc32": _checksum(text, stored)}
    write_bytes(path, safetensors.torch.save(stored, metadata))


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        # safetensors takes only UTF-8 names, and would call a missing file a damaged one.
        with (
            path.open("rb") as opened,
            safetensors.safe_open(f"/dev/fd/{opened.fileno()}", framework="pt") as file,
        ):
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        text = metadata.get("dcfast", "{}")
        record = json.loads(text)
    except (safetensors.SafetensorError, ValueError) as error:
        raise DamagedFile(f"{path} is damaged, or is no safetensors file ({error}).") from None
    check_stamp(path, record, kind)
    if metadata.get("crc32") != _checksum(text, tensors):
        raise DamagedFile(f"{path} is damaged: its contents do not match its checksum.")
    return tensors, record


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def digest(*parts: Any) -> str:
    """A short name for arrays, bytes and JSON values."""
    hashed = hashlib.blake2b(digest_size=6)
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tobytes()
        hashed.update(part if isinstance(part, bytes) else json.dumps(part).encode())
    return hashed.hexdigest()
