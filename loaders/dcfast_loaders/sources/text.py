"""Read the small text files that describe a data set."""

from pathlib import Path

from charset_normalizer import from_bytes

from dcfast_loaders.errors import DataError

MAX_TEXT_BYTES = 2**30
# What editors and spreadsheets write.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise DataError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DataError(f"{path} has more than the limit of {MAX_TEXT_BYTES:,} bytes for a list.")
    # File names are no language, so the test that text reads like one is switched off.
    text = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=100).best()
    if text is None or "\0" in str(text):
        raise DataError(f"{path} is not a text file. Save it as CSV or text, in UTF-8.")
    return str(text).lstrip("\ufeff").splitlines(keepends=True)
