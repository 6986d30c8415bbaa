"""Folders of image files: masks are set aside, then splits are found, and then classes."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby, product
from pathlib import Path

from dcfast_loaders.dataset.split import Dataset, Split
from dcfast_loaders.dataset.stores import FileStore, Names
from dcfast_loaders.sources.classes import ClassIndex
from dcfast_loaders.sources.file_list import apply_tables, stem_of
from dcfast_loaders.sources.files import read_lines, report_left_out
from dcfast_loaders.sources.listing import Listing
from dcfast_loaders.sources.splits import (
    HELD_OUT,
    IMAGE_WORDS,
    MASK_WORDS,
    TRAIN,
    UNLABELLED,
    Samples,
    build_dataset,
    qualifiers,
    side_of,
    words,
)
from dcfast_loaders.system.errors import DataError

logger = logging.getLogger(__name__)

Folder = tuple[str, ...]
"""The names on the way from the root to a folder."""

KAGGLE_IMAGENET = "ILSVRC/Data/CLS-LOC"
SHORT_TRAIN, SHORT_HELD_OUT = {"tr", "trn"}, {"te", "ts", "tst", "va", "vl"}
NEVER_CLASSES = {*IMAGE_WORDS, "jpegimages", "fold", "split"}
# What the pictures' own folder is called where masks lie beside it.
PICTURES = {*IMAGE_WORDS, "jpegimages", "photos", "pictures", "rgb", "frames", "input", "inputs"}
_MASK = "((cp_)?masks|mask|seg|segmentation|gt|label)"
MASK_AFFIX = re.compile(rf"[ _.-]{_MASK}([_-]?\d+)?$|^{_MASK}[_-]", re.I)
PICTURE_AFFIX = re.compile(r"[ _.-][a-z]+$|^(image|img)[_-]", re.I)


def images_folder(root: Path) -> Path:
    return root / KAGGLE_IMAGENET if (root / KAGGLE_IMAGENET).is_dir() else root


def read_folder(root: Path, listing: Listing, *, labels: bool) -> Dataset:
    """`listing` is that of the root's `images_folder`."""
    base, listed, tables = listing.root, listing.require_images(), listing.tables
    images = _without_masks(base, {tuple(f.split("/")[:-1]): names for f, names in listed.items()})
    splits = _split_folders(base, images)
    sides = _sides(base, images, splits)
    classes = _classes(base, images, sides, splits) if labels else {}

    found = Samples([], [], [])
    for folder, side in sides.items():
        found.names.extend(map(_prefix(folder).__add__, images[folder]))
        found.labels.extend([classes.get(folder, "")] * len(images[folder]))
        found.sides.extend([side] * len(images[folder]))
    depth = max(len(_common(images)) + 1, len(next(iter(splits), ())))
    found = apply_tables(base, _tables_nearby(tables, listed, sides, depth), found, labels=labels)
    if TRAIN not in found.sides:
        raise DataError(
            f"{base} holds out images such as {found.names[0]}, but has no training split beside "
            "them. Add a folder named train, or name the one folder to train on."
        )
    for folder in (folder for folder in splits if labels and splits[folder] == "val"):
        _label_imagenet_val(found, base.joinpath(*folder), root)

    def place(side: str, names: list[str]) -> Split:
        own = [_prefix(folder) for folder in splits if splits[folder] == side]
        top = own[0] if own and all(n.startswith(own[0]) for n in (min(names), max(names))) else ""
        store = FileStore(Names((name[len(top) :] for name in names), f"{base / top}/"))
        return Split(base / top, store)

    return build_dataset(found, place)


def _tables_nearby(
    tables: list[str], listed: Collection[str], used: Iterable[Folder], depth: int
) -> Iterator[str]:
    """Those above the images that are used, and those in a folder that has no images."""
    above = {_prefix(folder[:n]) for folder in used for n in range(depth + 1)}
    for table in tables:
        folder = table[: table.rfind("/") + 1]
        # Apart from the images, a text file is more likely one image's boxes than a list.
        may_lie_apart = folder.count("/") <= depth and not table.lower().endswith(".txt")
        if folder in above or (may_lie_apart and not any(f.startswith(folder) for f in listed)):
            yield table


def _without_masks(root: Path, images: dict[Folder, list[str]]) -> dict[Folder, list[str]]:
    """Masks lie in a folder beside the pictures' own, or beside each picture."""
    mask_folders = set()
    for parent, names in _children(images).items():
        masks = {name for name in names if MASK_WORDS & set(words(name))}
        for name, other in product(masks, names.keys() - masks):
            is_pictures = PICTURES & set(words(other)) and qualifiers(other) <= {*PICTURES, "dir"}
            if side_of(name) == side_of(other) and (side_of(name) or is_pictures):
                mask_folders.add((*parent, name))
            elif set(words(name)) - MASK_WORDS == set(words(other)):
                _require_other_files(root, images, (*parent, name), (*parent, other))
    kept, dropped = {}, []
    for folder, files in images.items():
        whole = any(folder[: n + 1] in mask_folders for n in range(len(folder)))
        masks = set(files) if whole else _mask_files(files)
        dropped += [_prefix(folder) + name for name in sorted(masks)]
        if len(masks) < len(files):
            kept[folder] = [name for name in files if name not in masks] if masks else files
    if dropped:
        report_left_out(len(dropped), root / dropped[0], "they are masks of the images beside them")
    return kept


def _require_other_files(
    root: Path, images: dict[Folder, list[str]], masks: Folder, other: Folder
) -> None:
    """face_mask is a class beside face, but with the same files' names it may hold their masks."""
    first, second = ({stem_of(name) for name in images.get(f, ())} for f in (masks, other))
    if first and first == second:
        raise DataError(
            f"{root.joinpath(*masks)} could be a class, or the masks of {other[-1]}. Move it away, "
            "or rename it without that word if it is a class."
        )


def _mask_files(files: list[str]) -> set[str]:
    """1_mask.png and mask_1.png are masks beside 1.png, 1_image.png or image_1.png."""
    text = "".join(files).lower()
    if not any(word in text for word in ("mask", "seg", "gt", "label")):
        return set()
    stems = {name: name.rpartition(".")[0] for name in files}
    pictures = {stem for stem in stems.values() if not MASK_AFFIX.search(stem)}
    known = pictures | {PICTURE_AFFIX.sub("", stem) for stem in pictures}
    return {n for n, s in stems.items() if s not in pictures and MASK_AFFIX.sub("", s) in known}


def _split_folders(root: Path, folders: Collection[Folder]) -> dict[Folder, str]:
    """The split folders at the topmost level that has any, each with its side."""
    folders = [folder for folder in folders if not _is_unlabelled(folder)]
    children, wrappers = _children(folders), len(_common(folders))
    for depth in range(max(map(len, folders), default=0)):
        found = {
            (*parent, name): side
            for parent, names in children.items()
            if len(parent) == depth
            for name, side in _splits_among(root.joinpath(*parent), names).items()
        }
        if depth >= wrappers and set(found.values()) - {TRAIN}:
            return found
        # With images directly inside and no split beside it, "train" is a class: the vehicle.
        if depth <= wrappers and any(found[f] == TRAIN and f in children for f in found):
            return found
    return {}


def _splits_among(parent: Path, names: Collection[str]) -> dict[str, str]:
    """seg_train and seg_test match, so they are splits. bullet_train and test_tube are classes."""
    sides = {name: side for name in names if (side := side_of(name))}
    if any("invalid" in words(name) for name in names):
        sides = {name: side for name, side in sides.items() if side != "valid"}
    short = {word for name in names if name not in sides for word in words(name)[:1]}
    if 1 < len(names) <= 3 and short & SHORT_TRAIN and short <= SHORT_TRAIN | SHORT_HELD_OUT:
        raise _splits_or_classes(parent, names)
    found = {
        name: side
        for name, side in sides.items()
        if not qualifiers(name)
        or any(qualifiers(n) == qualifiers(name) and s != side for n, s in sides.items())
    }
    if len(sides) == len(names) and TRAIN in sides.values() and len(set(sides.values())) > 1:
        if not found:
            raise _splits_or_classes(parent, names)
        found = {name: side for name, side in sides.items() if side not in found.values()} | found
    # Shards such as train.X1 and train.X2 are joined, but train_extra is no part of train.
    for side in set(found.values()):
        pattern = rf"{side}(ing)?(\d{{4}})?"
        bare = [name for name in found if found[name] == side and re.fullmatch(pattern, name, re.I)]
        if first := min(bare, key=lambda name: (words(name), name), default=None):
            found = {name: s for name, s in found.items() if s != side or name == first}
    return found


def _splits_or_classes(parent: Path, names: Collection[str]) -> DataError:
    return DataError(
        f"{' and '.join(sorted(names)[:4])} in {parent} could be splits or classes. "
        "Rename them: splits as train, val and test, and classes without those words."
    )


def _sides(
    root: Path, images: dict[Folder, list[str]], splits: dict[Folder, str]
) -> dict[Folder, str]:
    """The side of each folder whose images are used."""
    if not splits:
        return dict.fromkeys(images, TRAIN)
    if TRAIN not in splits.values():
        raise DataError(
            f"{root.joinpath(*next(iter(splits)))} looks like a held-out split, but there is no "
            "training split beside it. Rename it, or name the one folder to train on."
        )
    depth = len(next(iter(splits)))
    sides = {f: splits.get(f[:depth]) or (UNLABELLED if _is_unlabelled(f) else "") for f in images}
    for top, group in groupby(images, lambda folder: folder[:depth]):
        within = [folder[depth:] for folder in group]
        inner = _split_folders(root.joinpath(*top), within) if splits.get(top) == TRAIN else {}
        if held_out := next((folder for folder in inner if inner[folder] != TRAIN), None):
            raise DataError(
                f"{root.joinpath(*top, *held_out)} looks like a held-out split, but lies in the "
                "training split. Move or rename it."
            )
    for _, group in groupby((f for f in images if not sides[f]), lambda folder: folder[:1]):
        names = [_prefix(folder) + name for folder in group for name in images[folder]]
        report_left_out(len(names), root / names[0], "they lie outside the split folders")
    return {folder: side for folder, side in sides.items() if side}


def _classes(
    root: Path, images: dict[Folder, list[str]], sides: dict[Folder, str], splits: dict[Folder, str]
) -> dict[Folder, str]:
    """An image's class is its topmost folder that is neither a split nor shared by all."""
    depth = len(next(iter(splits), ()))
    classes: dict[Folder, str] = {}
    known = ClassIndex(())
    for side in (TRAIN, *HELD_OUT):
        folders = [f for f in sides if sides[f] == side and not _is_unlabelled(f[depth:])]
        above = {folder[: max(0, depth - 1)] for folder in folders}
        if len(above) > 1 and len({folder[depth : depth + 1] for folder in folders}) > 1:
            raise DataError(
                f"{root} has several folders with splits and classes of their own, such as "
                f"{root.joinpath(*min(above))}. Name one of them."
            )
        paths = {f: f[: max(0, depth - 1)] + f[depth:] for f in folders}
        shared = _common(paths.values())
        # A held-out split may have a single class, whose folder all its images then share.
        level = next((n for n, name in enumerate(shared) if name in known), len(shared))
        if known.classes and level == len(shared) and set(paths.values()) == {shared} != {()}:
            level -= bool(qualifiers(shared[-1]) - {"unknown"})
        found = {folder: path[level] for folder, path in paths.items() if len(path) > level}
        if strays := [folder for folder in folders if folder not in found]:
            if len(set(found.values())) > 1:
                logger.warning(
                    "The %s images in %s count as unlabelled, because %s lies outside their "
                    "subfolders. If those are classes, move every image into one.",
                    *(side, root, _prefix(strays[0]) + images[strays[0]][0]),
                )
        elif not all(IMAGE_WORDS & set(words(n)) and not qualifiers(n) for n in found.values()):
            classes |= found
            if side == TRAIN:
                known = ClassIndex(sorted(set(found.values())))
                _check_class_names(root, known.classes)
    return classes


def _check_class_names(root: Path, names: Collection[str]) -> None:
    for name in names:
        meaning = set(words(name))
        if not meaning or not meaning <= MASK_WORDS | NEVER_CLASSES:
            continue
        rivals = [other for other in names if other != name]
        # Such a word may name a class: as label_0, among many others, or as mask beside no_mask.
        may_be_class = (
            any(map(str.isdigit, name))
            or (len(names) > 2 and name.lower() + "s" in MASK_WORDS)
            or any(name.lower().rstrip("s") in other.lower() for other in rivals)
        )
        if meaning <= NEVER_CLASSES or not may_be_class:
            raise DataError(
                f"The folder {name!r} in {root} does not look like a class, and lies beside "
                f"{rivals[0]!r}. Name the one folder that holds the pictures to train on, or "
                "rename it if it is a class."
            )


def _label_imagenet_val(found: Samples, val: Path, root: Path) -> None:
    """Tiny ImageNet and Kaggle's ImageNet start each line of a table with a name and its class."""
    tables = [val / "val_annotations.txt", root / "LOC_val_solution.csv"]
    if table := next(filter(Path.is_file, tables), None):
        rows = (re.findall(r'[^\s,;"]+', line) for line in read_lines(table))
        classes = {stem_of(row[0]): row[1] for row in rows if len(row) > 1}
        for row, (name, label, side) in enumerate(zip(*found, strict=True)):
            if side == "val" and not label:
                if stem_of(name) not in classes:
                    raise DataError(f"{table} gives no class for {Path(name).name}.")
                found.labels[row] = classes[stem_of(name)]


def _children(folders: Iterable[Folder]) -> dict[Folder, dict[str, None]]:
    children: dict[Folder, dict[str, None]] = {}
    for folder in folders:
        for depth, name in enumerate(folder):
            children.setdefault(folder[:depth], {})[name] = None
    return children


def _common(folders: Iterable[Folder]) -> Folder:
    return tuple(os.path.commonprefix(list(folders)))  # noqa: RUF071


def _is_unlabelled(folder: Folder) -> bool:
    return any(side_of(name) == UNLABELLED for name in folder)


def _prefix(folder: Folder) -> str:
    return "".join(f"{name}/" for name in folder)
