"""The file that makes a folder a pack. Later releases must go on reading version 1."""

from pydantic import BaseModel, PositiveInt

NAME = "dcfast-pack.json"
VERSION = 1


class PackedSplit(BaseModel):
    """Describes train.beton or val.beton."""

    count: PositiveInt
    checksum: str
    fingerprint: str
    """That of the split it was packed from, so that a run can resume on either."""
    names: list[str]
    faults: dict[int, str]
    """Why each bad image could not be read."""


class Manifest(BaseModel):
    format: str = "dcfast-pack"
    format_version: int
    made_by: str
    classes: list[str]
    train: PackedSplit
    val: PackedSplit | None = None
