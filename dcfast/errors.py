"""Faults that the user can put right, which are shown as one message with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its text is the whole message: what is wrong, and what to do about it."""


class DamagedFile(UserError):
    """A file that is cut short, altered or not ours at all."""


def user_message(error: BaseException) -> str | None:
    """The message to show for `error`, or None where it is a bug and deserves its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    # Imported late, because the loaders bring in torch and a misspelt key should not wait for it.
    from dcfast_loaders import DataError

    return str(error) if isinstance(error, DataError) else None


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that the user most likely meant by `word`."""
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """Another library's reason, to quote inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
