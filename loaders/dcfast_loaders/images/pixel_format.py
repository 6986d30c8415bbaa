"""How the values in a data set's files become the channels that the network sees."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

MAX_CHANNELS = 16
REVISION_1_FIELDS = (
    *("channels", "bands", "range", "file_bands"),
    *("rgb", "scales_8_bit", "range_is_chosen"),
)


@dataclass(frozen=True)
class PixelFormat:
    """`PixelFormat()` reads ordinary pictures as 8-bit RGB.

    Store it with `as_record`, which JSON can hold, and read it back with `from_record`.
    """

    channels: int = 3
    bands: tuple[int, ...] | None = None
    """The files' bands to use, counted from 0. None takes them all, and repeats gray to three."""
    range: tuple[tuple[float, float], ...] | None = None
    """For each channel, the values that become black and white."""
    file_bands: int | None = None
    """How many bands each file must have. None takes any gray or RGB picture."""
    rgb: bool = True
    """False where three channels are not red, green and blue."""
    scales_8_bit: bool = False
    """Whether `range` also applies to 8-bit files, which otherwise keep their values."""
    range_is_chosen: bool = False
    """Whether a user chose `range`, which may then be a narrow window of the values on purpose."""
    keeps_depth: bool = False
    """Whether pixels are float32, from 0 for black to 1 for white. Otherwise they are uint8."""
    bits: int | None = None
    """The depth that `range` is stated in. A file that declares another is scaled to it."""
    seen: tuple[tuple[float, float, float], ...] | None = None
    """For each channel: the black that was measured, the dimmest image's peak, and the white."""
    has_8_bit: bool = False
    """Whether 8-bit images were measured beside the deep ones that `range` is for."""
    revision: int = 2
    """1 where an earlier release stored it. Its encoder then keeps that release's reading."""

    def __post_init__(self) -> None:
        # JSON turns tuples into lists, which can be neither hashed nor compared with tuples.
        if self.bands is not None:
            object.__setattr__(self, "bands", tuple(map(int, self.bands)))
        for name in ("range", "seen"):
            if (rows := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(tuple(map(float, row)) for row in rows))
        if any(len(pair) != 2 for pair in self.range or ()):
            raise ValueError("range must hold pairs of black and white")
        if not 1 <= self.channels <= MAX_CHANNELS:
            raise ValueError(f"channels must be from 1 to {MAX_CHANNELS}, not {self.channels}")
        for name, values in (("bands", self.bands), ("range", self.range), ("seen", self.seen)):
            if values is not None and len(values) != self.channels:
                raise ValueError(f"{name} must have one entry for each of {self.channels} channels")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(**{"revision": 1, **record})

    def as_record(self) -> dict[str, Any]:
        """Revision 1 keeps the record that it had, since stored digests cover that."""
        record = asdict(self)
        if self.revision == 1:
            return {name: record[name] for name in REVISION_1_FIELDS}
        return record

    @property
    def is_ordinary(self) -> bool:
        """Whether it reads 8-bit gray and RGB pictures as they are, and knows of no others."""
        return self.keeps_pictures and self.range is None and self.file_bands is None

    @property
    def rounds_every_picture(self) -> bool:
        """Whether Pillow reads all that it can, however deep, as for earlier ordinary encoders."""
        return self.revision == 1 and self.is_ordinary

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the pixels that images are read as."""
        return np.dtype(np.float32 if self.keeps_depth else np.uint8)

    @property
    def is_rgb(self) -> bool:
        """Whether colour operators apply. They do to gray that is repeated to three channels."""
        return self.channels == 3 and self.rgb

    @property
    def takes_pictures(self) -> bool:
        """Whether files are read as gray or RGB pictures, with transparency laid over white."""
        return self.is_rgb and self.bands is None

    @property
    def keeps_pictures(self) -> bool:
        """Whether 8-bit gray and RGB files keep their bytes, so any JPEG decoder will do."""
        return self.takes_pictures and not self.scales_8_bit and not self.keeps_depth

    def __str__(self) -> str:
        if self.bands is not None:
            what = f"band{'s' * (self.channels > 1)} {', '.join(map(str, self.bands))}"
        else:
            what = "gray or RGB" if self.is_rgb else f"{self.channels} bands"
        if self.range is None:
            return f"{what}, " + ("from 0 to 1" if self.keeps_depth else "in 8 bits")
        depth = f", in {self.bits} bits" if self.bits else ""
        return f"{what}; black to white is {in_words(self.range)}{depth}"


def in_words(pairs: Iterable[Iterable[float]]) -> str:
    """A range for each channel, given only once if they all agree."""
    spans = [f"{black:.7g} to {white:.7g}" for black, white in pairs]
    return spans[0] if len(set(spans)) == 1 else ", ".join(spans)


ORDINARY = PixelFormat()
