"""The text files that describe a data set, and the image files that they name."""

import logging
import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from bs4.dammit import UnicodeDammit

from dcfast_loaders.images.decode import SUFFIXES
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**30


def read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(f"{path} has more than the limit of {MAX_TEXT_BYTES:,} bytes for a list.")
    text = _text(path.read_bytes())
    if "\0" in text:
        raise DataError(f"{path} is not a text file. Save it as CSV or text, in UTF-8.")
    return text.splitlines(keepends=True)


def report_left_out(count: int, example: object, reason: str, level: int = logging.WARNING) -> None:
    """Nothing is dropped in silence. `reason` follows "because"."""
    images = "1 image" if count == 1 else f"{count:,} images"
    logger.log(level, "Left out %s, such as %s, because %s.", images, example, reason)


class ImageFinder:
    """Finds the file that a written path means.

    The path may have backslashes, lack its suffix, or spell its accents in another way than the
    disk does. A relative one starts from `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[str, tuple[str, dict[str, list[str]]]] = {}

    def __call__(self, written: str) -> str | None:
        """The path as the disk spells it, or None if there is no such file."""
        written = written.replace("\\", "/")
        name = os.fsdecode(written.encode())
        # Unlike Path.is_file, this takes a name that is too long as absent.
        if os.path.isfile(f"{self.folder}/{name}" if name[:1] != "/" else name):  # noqa: PTH113
            return name
        found = self._entry(written)
        return found if found and os.path.isfile(self.folder / found) else None  # noqa: PTH113

    def _entry(self, written: str, *, is_folder: bool = False) -> str | None:
        parent, slash, last = written.rpartition("/")
        prefix, entries = self._listing(parent + slash)
        matches = entries.get(unicodedata.normalize("NFC", last), [])
        if len(matches) > 1 and not is_folder:
            raise DataError(
                f"{written!r} could mean {' or '.join(sorted(matches))} in "
                f"{self.folder / prefix}. Give the whole name."
            )
        return prefix + matches[0] if matches else None

    def _listing(self, written: str) -> tuple[str, dict[str, list[str]]]:
        """A folder as the disk spells it, and its entries under each name that they answer to."""
        if written not in self._listings:
            prefix, entries = os.fsdecode(written.encode()), defaultdict(list)
            if not written.isascii() and (found := self._entry(written[:-1], is_folder=True)):
                prefix = f"{found}/"
            with suppress(OSError):
                for name in os.listdir(self.folder / prefix):  # noqa: PTH208
                    text = name if name.isascii() else _text(os.fsencode(name))
                    entries[text := unicodedata.normalize("NFC", text)].append(name)
                    if text.lower().endswith(SUFFIXES):
                        entries[text.rpartition(".")[0]].append(name)
            self._listings[written] = prefix, entries
        return self._listings[written]


def _text(data: bytes) -> str:
    """A byte order mark decides; then valid UTF-8 is UTF-8, and the rest is Windows-1252."""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
