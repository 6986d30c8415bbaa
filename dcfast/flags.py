"""A command's words as flags, before anything is known of the settings."""

from collections.abc import Sequence

from dcfast.errors import UserError

REPEATABLE_FLAGS = ("data.unlabelled", "unlabelled")
SEVERAL_ROOTS = " To pre-train on more images as well, name them with --data.unlabelled."


def group_flags(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name with the words that follow it. Words before the first have no name."""
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--") and word[2:3] not in ("", "="):
            key, equals, text = word[2:].partition("=")
            groups.append((key, [text] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            groups.append(("", [word]))
    return groups


def refuse_repeated_flags(words: Sequence[str]) -> None:
    """A parser would keep the last value, and drop the others in silence."""
    seen: dict[str, list[str]] = {}
    for key, texts in group_flags(words):
        if seen.setdefault(key, texts[:1]) != texts[:1] and key not in REPEATABLE_FLAGS:
            first, second = ("".join(value) for value in (seen[key], texts[:1]))
            raise UserError(
                f"--{key} is given twice, as '{first}' and as '{second}'. Give it once."
                f"{SEVERAL_ROOTS if key == 'data.root' else ''}"
            )
