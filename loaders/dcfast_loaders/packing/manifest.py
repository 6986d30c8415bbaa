"""The file that makes a folder a pack. Later releases must go on reading version 1."""

from pydantic import BaseModel, PositiveInt

NAME = "dcfast-pack.json"
VERSION = 1


class PackedSplit(BaseModel):
    """Describes train.beton or val.beton."""

    count: PositiveInt
    checksum: str
    fingerprint: str
    """The format 1 fingerprint of the split it was packed from."""
    names: list[str]
    faults: dict[int, str]
    """Why each bad image could not be read."""
    converted: dict[int, tuple[str, str]] = {}
    """For each image that is not stored as its file's bytes: its hash here, and the file's.

    So a run can resume on a pack of its data, and an image that changes in the pack is noticed.
    """


class Manifest(BaseModel):
    format: str = "dcfast-pack"
    format_version: int
    made_by: str
    classes: list[str]
    train: PackedSplit
    val: PackedSplit | None = None
