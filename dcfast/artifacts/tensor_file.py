"""Tensors and a JSON record in one safetensors file, under a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dcfast.artifacts.atomic import write_bytes
from dcfast.artifacts.stamp import DamagedFile, check_stamp, stamp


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
