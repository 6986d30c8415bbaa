"""How the values in a data set's files become the channels that the network sees."""

from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_CHANNELS = 16


@dataclass(frozen=True)
class PixelFormat:
    """`PixelFormat()` reads ordinary pictures as RGB, and scales 16 bits by their whole range.

    The fields are plain values, so `PixelFormat(**json.loads(json.dumps(asdict(f)))) == f`.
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

    def __post_init__(self) -> None:
        # JSON turns tuples into lists, which can be neither hashed nor compared with tuples.
        if self.bands is not None:
            object.__setattr__(self, "bands", tuple(map(int, self.bands)))
        if self.range is not None:
            pairs = tuple((float(black), float(white)) for black, white in self.range)
            object.__setattr__(self, "range", pairs)
        if not 1 <= self.channels <= MAX_CHANNELS:
            raise ValueError(f"channels must be from 1 to {MAX_CHANNELS}, not {self.channels}")
        for name, values in (("bands", self.bands), ("range", self.range)):
            if values is not None and len(values) != self.channels:
                raise ValueError(f"{name} must have one entry for each of {self.channels} channels")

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
            return f"{what}, in 8 bits"
        pairs = self.range[:1] if len(set(self.range)) == 1 else self.range
        spans = ", ".join(f"{black:.7g} to {white:.7g}" for black, white in pairs)
        return f"{what}; black to white is {spans}"


ORDINARY = PixelFormat()
