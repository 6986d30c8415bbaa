"""What the folders in a path mean: which are splits, and which are classes."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import groupby
from pathlib import Path

from dcfast_loaders.sources.classes import ClassIndex
from dcfast_loaders.sources.files import report_left_out
from dcfast_loaders.sources.samples import Folder, Group
from dcfast_loaders.sources.words import (
    HELD_OUT,
    IMAGE_WORDS,
    MASK_WORDS,
    TRAIN,
    UNLABELLED,
    qualifiers,
    side_of,
    words,
)
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

SHORT_TRAIN, SHORT_HELD_OUT = {"tr", "trn"}, {"te", "ts", "tst", "va", "vl"}
SHORT_FORMS = SHORT_TRAIN | SHORT_HELD_OUT
NEVER_CLASSES = {*IMAGE_WORDS, "jpegimages", "fold", "split"}
CLASS_WORDS = {"class", "label", "category", "cat", "grade", "level", "stage", "type", "digit"}
PART_WORDS = {"part", "batch", "chunk", "shard", "download", "archive", "upload", "half"}
OUTSIDE = "outside"
"""In place of a side, for images that lie beside the split folders."""


def split_folders(
    root: Path, folders: Iterable[Folder], *, may_be_classes: bool = True
) -> dict[Folder, str]:
    """The split folders at the topmost level that has any, each with its side."""
    folders = [folder for folder in folders if not is_unlabelled(folder)]
    children, wrappers = children_of(folders), len(common_folder(folders))
    for depth, parents in groupby(sorted(children, key=len), len):
        found = {
            (*parent, name): side
            for parent in parents
            for name, side in splits_among(root, parent, children[parent], may_be_classes).items()
        }
        if depth >= wrappers and set(found.values()) - {TRAIN}:
            return found
        # With images directly inside and no split beside it, "train" is a class: the vehicle.
        if depth <= wrappers and any(found[f] == TRAIN and f in children for f in found):
            return found
    return {}


def splits_among(
    root: Path, parent: Folder, names: Collection[str], may_be_classes: bool = True
) -> dict[str, str]:
    """seg_train and seg_test match, so they are splits. bullet_train and test_tube are classes."""
    sides = {name: side for name in names if (side := side_of(name))}
    if any("invalid" in words(name) for name in names):
        sides = {name: side for name, side in sides.items() if side != "valid"}
    shorts = [set(words(n)) & SHORT_FORMS for n in names if n not in sides]
    short = set().union(*shorts) if all(shorts) else set()
    if short & SHORT_TRAIN and (sides or short & SHORT_HELD_OUT):
        raise _splits_or_classes(root.joinpath(*parent), names)
    partners = defaultdict(set)
    for name, side in sides.items():
        partners[qualifiers(name)].add(side)
    found = {
        name: side
        for name, side in sides.items()
        if not (may_be_classes and qualifiers(name)) or len(partners[qualifiers(name)]) > 1
    }
    if len(sides) == len(names) and TRAIN in sides.values() and len(set(sides.values())) > 1:
        if not found:
            raise _splits_or_classes(root.joinpath(*parent), names)
        taken = set(found.values())
        found = {name: side for name, side in sides.items() if side not in taken} | found
    for side in set(found.values()):
        own = [name for name in found if found[name] == side]
        for name in set(own) - _the_split_itself(side, own):
            del found[name]
    return found


def _the_split_itself(side: str, names: list[str]) -> set[str]:
    """Parts such as train.X1 and train.X2 are joined, but train_extra is no part of train."""
    bare = [name for name in names if re.fullmatch(rf"{side}(ing)?(\d{{4}})?", name, re.I)]
    if bare:
        return {min(bare, key=lambda name: (words(name), name))}
    least = min(map(qualifiers, names), key=len)
    return {name for name in names if not (least and least < qualifiers(name))}


def _splits_or_classes(parent: Path, names: Collection[str]) -> DataError:
    return DataError(
        f"{' and '.join(sorted(names)[:4])} in {parent} could be splits or classes. "
        "Rename them: splits as train, val and test, and classes without those words."
    )


def sides_of(
    root: Path, folders: Collection[Folder], splits: dict[Folder, str]
) -> dict[Folder, str]:
    """The side of each folder, given the split folders."""
    if TRAIN not in splits.values():
        raise DataError(
            f"{root.joinpath(*next(iter(splits)))} looks like a held-out split, but there is no "
            "training split beside it. Rename it, name the one folder to train on, or list the "
            "images with a column 'split'."
        )
    depth, within = len(next(iter(splits))), defaultdict(list)
    for folder in folders:
        if splits.get(folder[:depth]) == TRAIN:
            within[folder[:depth]].append(folder[depth:])
    for top, own in within.items():
        inner = split_folders(root.joinpath(*top), own)
        if held_out := next((folder for folder in inner if inner[folder] != TRAIN), None):
            raise DataError(
                f"{root.joinpath(*top, *held_out)} looks like a held-out split, but lies in the "
                "training split. Move or rename it."
            )
    return {
        folder: splits.get(folder[:depth], UNLABELLED if is_unlabelled(folder) else OUTSIDE)
        for folder in folders
    }


def report_outside(root: Path, groups: list[Group]) -> None:
    outside = (group for group in groups if group.side == OUTSIDE)
    for _, same_top in groupby(outside, lambda group: group.folder[:1]):
        first, *others = same_top
        count = sum(len(group.files) for group in (first, *others))
        example = root / first.prefix / first.files[0]
        report_left_out(count, example, "they lie outside the split folders")


def class_folders(root: Path, groups: list[Group], splits: dict[Folder, str]) -> dict[Group, str]:
    """An image's class is its topmost folder that is neither a split nor shared by all."""
    depth = len(next(iter(splits), ()))
    classes: dict[Group, str] = {}
    known = ClassIndex(())
    for side in (TRAIN, *HELD_OUT):
        own = [g for g in groups if (g.side or TRAIN) == side]
        cuts = {group: depth if group.folder[:depth] in splits else 0 for group in own}
        own = [group for group in own if not is_unlabelled(group.folder[cuts[group] :])]
        above = {group: group.folder[: max(0, cuts[group] - 1)] for group in own}
        if len({*above.values()}) > 1 and len({g.folder[depth : depth + 1] for g in own}) > 1:
            raise DataError(
                f"{root} has several folders with splits and classes of their own, such as "
                f"{root.joinpath(*min(above.values()))}. Name one of them."
            )
        paths = {group: above[group] + group.folder[cuts[group] :] for group in own}
        shared = common_folder(paths.values())
        # A held-out split may have a single class, whose folder all its images then share.
        level = next((n for n, name in enumerate(shared) if name in known), len(shared))
        if known.classes and level == len(shared) and set(paths.values()) == {shared} != {()}:
            is_numbered = not (words(shared[-1]) or words(known.classes[0]))
            level -= is_numbered or bool(qualifiers(shared[-1]) - {"unknown"})
        found = {group: path[level] for group, path in paths.items() if len(path) > level}
        if strays := [group for group in own if group not in found]:
            if len(set(found.values())) > 1:
                logger.warning(
                    "The %s images in %s count as unlabelled, because %s lies outside their "
                    "subfolders. If those are classes, move every image into one.",
                    *(side, root, strays[0].prefix + strays[0].files[0]),
                )
        elif not all(IMAGE_WORDS & set(words(n)) and not qualifiers(n) for n in found.values()):
            classes |= found
            if side == TRAIN:
                known = ClassIndex(sorted(set(found.values())))
                _check_class_names(root, known.classes)
    return classes


def look_like_parts(names: Collection[str]) -> bool:
    """Whether folders only count off the parts of a download, as batch1 or 2023 does."""
    meanings = {frozenset(word for word in words(name) if len(word) > 1) for name in names}
    if all(meaning & PART_WORDS for meaning in meanings):
        return True
    if all(name.isdecimal() for name in names):
        return all(len(name) > 1 for name in names)
    return len(meanings) == 1 and any(own and not own & CLASS_WORDS for own in meanings)


def _check_class_names(root: Path, names: Collection[str]) -> None:
    for name in names:
        meaning = set(words(name))
        if not meaning or not meaning <= MASK_WORDS | NEVER_CLASSES:
            continue
        # Such a word may name a class: as label_0, among many others, or as mask beside no_mask.
        may_be_class = (
            any(map(str.isdigit, name))
            or (len(names) > 2 and name.lower() + "s" in MASK_WORDS)
            or any(name.lower().rstrip("s") in other.lower() for other in names if other != name)
        )
        if meaning <= NEVER_CLASSES or not may_be_class:
            rival = next(other for other in names if other != name)
            raise DataError(
                f"The folder {name!r} in {root} does not look like a class, and lies beside "
                f"{rival!r}. Name the one folder that holds the pictures to train on, or "
                "rename it if it is a class."
            )


def children_of(folders: Iterable[Folder]) -> dict[Folder, dict[str, None]]:
    children: dict[Folder, dict[str, None]] = {}
    for folder in folders:
        for depth, name in enumerate(folder):
            children.setdefault(folder[:depth], {})[name] = None
    return children


def common_folder(folders: Iterable[Folder]) -> Folder:
    return tuple(os.path.commonprefix(list(folders)))  # noqa: RUF071


def is_unlabelled(folder: Folder) -> bool:
    return any(side_of(name) == UNLABELLED for name in folder)
