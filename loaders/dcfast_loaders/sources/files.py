"""The text files that describe a data set, and the image files that they name."""

import logging
import os
import re
import unicodedata
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from dcfast_loaders.images import dicom
from dcfast_loaders.images.decode import ARRAY_SUFFIXES, SUFFIXES
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**30
START_BYTES = 2**18
MOST_FOLDERS = 200
_SUFFIXES = "|".join(re.escape(suffix[1:]) for suffix in SUFFIXES + ARRAY_SUFFIXES + dicom.SUFFIXES)
# Other dots belong to the name, which may be a DICOM UID.
_SUFFIX = re.compile(rf"\.(?:{_SUFFIXES})(?:\.(?:{_SUFFIXES}))*(?![^/])")

nfc = partial(unicodedata.normalize, "NFC")


def read_lines(path: Path, most: int | None = None) -> list[str]:
    """With `most`, only so many lines, and no more than the start of the file is read."""
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if not most and path.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(f"{path} has more than the limit of {MAX_TEXT_BYTES:,} bytes for a list.")
    with path.open("rb") as file:
        data = file.read(START_BYTES if most else -1)
    if most and len(data) == START_BYTES and not data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        data = data.rstrip(bytes(range(128, 256)))  # A character that is cut short is no UTF-8.
    text = _text(data)
    if "\0" in text:
        raise DataError(f"{path} is not a text file. Save it as CSV or text, in UTF-8.")
    return text.splitlines(keepends=True)[:most]


def report_left_out(
    count: int, example: object, reason: str, level: int = logging.WARNING, *, kind: str = "image"
) -> None:
    """Nothing is dropped in silence. `reason` follows "because"."""
    what, shown = f"{count:,} {kind}{'s' * (count != 1)}", str(example).replace("\n", "\\n")
    logger.log(level, "Left out %s, such as %s, because %s.", what, shown, reason)


def stem_of(path: str) -> str:
    """A file's name, in lower case and without an image's suffix."""
    return stems_of([path.rpartition("/")[2]])[0]


def stems_of(files: list[str]) -> list[str]:
    return _SUFFIX.sub("", nfc("/".join(files)).lower()).split("/")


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
        if written.count("/") > MOST_FOLDERS:
            return None
        name = os.fsdecode(written.encode(errors="replace"))
        # Unlike Path.is_file, this takes a name that is too long as absent.
        if os.path.isfile(f"{self.folder}/{name}" if name[:1] != "/" else name):  # noqa: PTH113
            return name
        found = self._entry(written)
        return found if found and os.path.isfile(self.folder / found) else None  # noqa: PTH113

    def _entry(self, written: str, *, is_folder: bool = False) -> str | None:
        parent, slash, last = written.rpartition("/")
        prefix, entries = self._listing(parent + slash)
        matches = entries.get(nfc(last), [])
        if len(matches) > 1 and not is_folder:
            raise DataError(
                f"{written!r} could mean {' or '.join(sorted(matches))} in "
                f"{self.folder / prefix}. Give the whole name."
            )
        return prefix + matches[0] if matches else None

    def _listing(self, written: str) -> tuple[str, dict[str, list[str]]]:
        """A folder as the disk spells it, and its entries under each name that they answer to."""
        if written not in self._listings:
            prefix, entries = os.fsdecode(written.encode(errors="replace")), defaultdict(list)
            if not written.isascii() and (found := self._entry(written[:-1], is_folder=True)):
                prefix = f"{found}/"
            with suppress(OSError):
                # Arrays come last, since 1 means 1.png even where 1.npy lies beside it.
                names = os.listdir(self.folder / prefix)  # noqa: PTH208
                for name in sorted(names, key=lambda name: name.lower().endswith(ARRAY_SUFFIXES)):
                    text = name if name.isascii() else _text(os.fsencode(name))
                    entries[text := nfc(text)].append(name)
                    stem, lower = text.rpartition(".")[0], text.lower()
                    is_array = lower.endswith(ARRAY_SUFFIXES) and stem not in entries
                    if is_array or lower.endswith(SUFFIXES):
                        entries[stem].append(name)
            self._listings[written] = prefix, entries
        return self._listings[written]


def _text(data: bytes) -> str:
    """A byte order mark decides; then valid UTF-8 is UTF-8, and the rest is Windows-1252."""
    if not data:  # The library would log that it could not decode it.
        return ""
    from bs4.dammit import UnicodeDammit  # It is slow to import, and a folder seldom needs it.

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
