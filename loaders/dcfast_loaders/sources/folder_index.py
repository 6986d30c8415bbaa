"""Find the image that a table's cell means. It may give only the end of a path, or only an id."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from dcfast_loaders.images.decode import SUFFIXES
from dcfast_loaders.sources.files import nfc, stem_of, stems_of
from dcfast_loaders.sources.layout import OUTSIDE
from dcfast_loaders.sources.samples import Group, rows_of, texts
from dcfast_loaders.system.errors import DataError

# Where more files than this share a name, as 1.jpg in every class, their folders are indexed too.
FEW = 8


class FolderIndex:
    """One index serves every table in a folder, and each part is built when it is first needed."""

    def __init__(self, names: Sequence[str], groups: list[Group], *, any_suffix: bool) -> None:
        """With `any_suffix`, 1.jpg also finds the 1.png that it has since been converted to."""
        self._names, self._any_suffix = names, any_suffix
        self._used = [group for group in groups if group.side != OUTSIDE]
        self._above_used = {above for group in self._used for above in _above(group)}
        self._above_any = {above for group in groups for above in _above(group)}
        self._by_end: dict[str, dict[str, list[str]]] = {}

    def is_left_out(self, folder: str) -> bool:
        """Whether the images below this folder all lie outside the splits."""
        return folder in self._above_any and folder not in self._above_used

    def lies_apart(self, folder: str) -> bool:
        return folder not in self._above_any

    @cached_property
    def rows(self) -> dict[str, int]:
        return {self._names[row]: row for row in rows_of(self._used).tolist()}

    @cached_property
    def stems(self) -> set[str]:
        return {stem for group in self._used for stem in stems_of(group.files)}

    def find(self, table: Path, folder: str, side: str, written: str) -> str | None:
        """`folder` is the table's own, and `side` is the split that its name gives."""
        written = written.replace("\\", "/").removeprefix("./")
        if stem_of(written) not in self.stems:
            return None
        for start in (folder, "", f"{folder}{table.stem}/"):
            if start + written in self.rows:
                return start + written
        # A table is about the images below its folder, unless it lies in a folder of its own.
        below = folder if folder in self._above_used else ""
        matches = self._ending_as(written, below)
        if self._any_suffix and not matches and written.lower().endswith(SUFFIXES):
            matches = self._ending_as(written.rpartition(".")[0], below)
        if len(matches) > 1 and side:
            matches = [name for name in matches if self._sides[self.rows[name]] == side] or matches
        if len(matches) > 1:
            raise DataError(
                f"In {table}, {written!r} could mean {matches[0]} or {matches[1]}. "
                "Give each image's whole path from the table's folder."
            )
        return matches[0] if matches else None

    def _ending_as(self, written: str, below: str) -> list[str]:
        end, matches = nfc(f"/{written}"), []
        for name in self._candidates(below + written):
            path = nfc(f"/{name}")
            spellings = (path, path.rpartition(".")[0])
            is_alike = any(each.endswith(end) or end.endswith(each) for each in spellings)
            if is_alike and name.startswith(below):
                matches.append(name)
        return matches

    def _candidates(self, path: str) -> list[str]:
        stem = stem_of(path)
        if len(names := self._by_stem[stem]) <= FEW:
            return names
        if stem not in self._by_end:
            self._by_end[stem] = defaultdict(list)
            for name in names:
                for end in _ends(name):
                    self._by_end[stem][end].append(name)
        return next(filter(None, map(self._by_end[stem].get, _ends(path))))

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        by_stem = defaultdict(list)
        for group in self._used:
            for row, stem in zip(group.rows.tolist(), stems_of(group.files), strict=True):
                by_stem[stem].append(self._names[row])
        return by_stem

    @cached_property
    def _sides(self) -> list[str]:
        sides = texts(len(self._names))
        for group in self._used:
            sides[group.rows] = group.side
        return sides.tolist()


def _above(group: Group) -> Iterator[str]:
    yield (prefix := "")
    for name in group.folder:
        yield (prefix := f"{prefix}{name}/")


def _ends(path: str) -> Iterator[str]:
    """The path's folder, then that without its first name, and so on to nothing."""
    parts = nfc(path).split("/")[:-1]
    return ("/".join(parts[start:]) for start in range(len(parts) + 1))
