"""The files that only say something about a picture: its masks, and arrays beside it."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from dcfast_loaders.images.decode import ARRAY_SUFFIXES
from dcfast_loaders.sources.files import report_left_out, stem_of, stems_of
from dcfast_loaders.sources.layout import children_of
from dcfast_loaders.sources.samples import Folder, Group
from dcfast_loaders.sources.words import IMAGE_WORDS, MASK_WORDS, qualifiers, side_of, words
from dcfast_loaders.system.errors import DataError

# What the pictures' own folder is called where masks lie beside it.
PICTURES = {*IMAGE_WORDS, "jpegimages", "photos", "pictures", "rgb", "frames", "input", "inputs"}
_MASK = "((cp_)?masks|mask|seg|segmentation|gt|label)"
MASK_WORD = re.compile(_MASK, re.I)
MASK_AFFIX = re.compile(rf"[ _.-]{_MASK}([_-]?\d+)?$|^{_MASK}[_-]", re.I)
PICTURE_AFFIX = re.compile(r"[ _.-][a-z]+$|^(image|img)[_-]", re.I)
NOTE_WORDS = {
    *MASK_WORDS,
    *("features", "feats", "embeddings", "latents", "depth", "targets", "mean", "std", "stats"),
}
MOST_NOTES = 20


def without_masks(root: Path, groups: list[Group]) -> list[Group]:
    """Masks lie in a folder beside the pictures' own, or beside each picture."""
    folders, masks = _mask_folders(root, groups), []
    for group in groups:
        ancestors = (group.folder[: n + 1] for n in range(len(group.folder)))
        is_whole = not folders.isdisjoint(ancestors)
        masks.append(set(group.files) if is_whole else _mask_files(group.files))
    return _without(root, groups, masks, "they are masks of the images beside them")


def without_notes(root: Path, groups: list[Group]) -> list[Group]:
    """An array is an image, unless its name or its place ties it to other images."""
    arrays = [_arrays(group.files) for group in groups]
    if not any(arrays):
        return groups
    has_pictures = sum(map(len, arrays)) < sum(len(group.files) for group in groups)
    parents, notes = children_of(group.folder for group in groups), []
    for group, own in zip(groups, arrays, strict=True):
        is_above = group.folder in parents and len(own) == len(group.files) <= MOST_NOTES
        is_apart = has_pictures and any(map(_names_notes, group.folder[-2:]))
        pictures = {stem_of(name) for name in group.files if name not in own} if own else set()
        stems = {name: stem_of(name) for name in own}
        tied = {n for n, s in stems.items() if {s, PICTURE_AFFIX.sub("", s)} & pictures}
        named = {name for name, stem in stems.items() if _names_notes(stem)}
        notes.append(own if is_above or is_apart else tied | named)
    return _without(root, groups, notes, "they are arrays about the images beside them")


def _without(root: Path, groups: list[Group], files: list[set[str]], reason: str) -> list[Group]:
    kept, count, example = [], 0, ""
    for group, dropped in zip(groups, files, strict=True):
        if dropped:
            stays = np.array([name not in dropped for name in group.files])
            count, example = count + int((~stays).sum()), example or group.prefix + min(dropped)
            group = replace(group, rows=group.rows[stays], files=[*compress(group.files, stays)])
        if group.files:
            kept.append(group)
    if count:
        report_left_out(count, root / example, reason)
    return kept


def _mask_folders(root: Path, groups: list[Group]) -> set[Folder]:
    found, files = set(), {group.folder: group.files for group in groups}
    for parent, names in children_of(files).items():
        masks = [name for name in names if MASK_WORDS & set(words(name))]
        if not masks:
            continue
        sides, others = set(), defaultdict(list)
        for other in names.keys() - masks:
            others[frozenset(words(other))].append(other)
            is_pictures = PICTURES & set(words(other)) and qualifiers(other) <= {*PICTURES, "dir"}
            if side_of(other) or is_pictures:
                sides.add(side_of(other))
        stems = {}
        for name in masks:
            if side_of(name) in sides:
                found.add((*parent, name))
                continue
            # face_mask is a class beside face, but with the same files' names it may hold masks.
            meaning = frozenset(words(name)) - MASK_WORDS
            if meaning not in stems:
                stems[meaning] = {_stems(files, (*parent, o)): o for o in sorted(others[meaning])}
            own = _stems(files, (*parent, name)) if stems[meaning] else None
            if own and own in stems[meaning]:
                raise DataError(
                    f"{root.joinpath(*parent, name)} could be a class, or the masks of "
                    f"{stems[meaning][own]}. Move it away, or rename it without that word if it "
                    "is a class."
                )
    return found


def _stems(files: dict[Folder, list[str]], folder: Folder) -> frozenset[str]:
    return frozenset(stems_of(files[folder]) if folder in files else ())


def _mask_files(files: list[str]) -> set[str]:
    """1_mask.png and mask_1.png are masks beside 1.png, 1_image.png or image_1.png."""
    text = "".join(files).lower()
    if not any(word in text for word in ("mask", "seg", "gt", "label")):
        return set()
    suspects = (name.rpartition(".")[0] or name for name in filter(MASK_WORD.search, files))
    if not any(map(MASK_AFFIX.search, suspects)):
        return set()
    stems = {name: name.rpartition(".")[0] or name for name in files}
    pictures = {stem for stem in stems.values() if not MASK_AFFIX.search(stem)}
    known = pictures | {PICTURE_AFFIX.sub("", stem) for stem in pictures}
    return {n for n, s in stems.items() if s not in pictures and MASK_AFFIX.sub("", s) in known}


def _arrays(files: list[str]) -> set[str]:
    text = "".join(files).lower()
    if not any(suffix in text for suffix in ARRAY_SUFFIXES):
        return set()
    return {name for name in files if name.lower().endswith(ARRAY_SUFFIXES)}


def _names_notes(name: str) -> bool:
    """As labels or train_features does, and label_0 does not."""
    return not any(map(str.isdigit, name)) and frozenset() < qualifiers(name) <= NOTE_WORDS
