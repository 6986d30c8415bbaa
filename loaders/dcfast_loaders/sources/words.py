"""The words by which people name splits, pictures and masks."""

import re
import unicodedata
from functools import lru_cache

TRAIN, UNLABELLED = "train", "unlabelled"
HELD_OUT = (
    *("val", "valid", "validation", "test", "testing"),
    *("dev", "eval", "evaluation", "holdout", "heldout"),
)
"""In order of preference."""
# A name with several of these words takes the first: test_unlabeled is held out.
SIDES = {
    **{word: word for word in HELD_OUT},
    **dict.fromkeys(("unlabeled", "unlabelled", "unannotated", "nolabel", "nolabels"), UNLABELLED),
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
}
IMAGE_WORDS = {"image", "images", "img", "imgs"}
FILLERS = {*IMAGE_WORDS, "set", "data", "dataset", "split", "files", "list", "labeled", "labelled"}
_MASKS = ("mask", "label", "annotation", "ann", "segmentation", "seg", "trimap")
MASK_WORDS = {*_MASKS, *(f"{word}s" for word in _MASKS), "gt", "groundtruth"}
_JOINED = re.compile(rf"\b({'|'.join(SIDES)})({'|'.join(FILLERS | MASK_WORDS)})\b")
_PAIRS = re.compile(r"\b(ground|hold|held|no|un) (truth|out|labels?|labell?ed)\b")


@lru_cache(2**16)
def words(name: str) -> tuple[str, ...]:
    """The words of seg_train, TrainSet, trainset or train2017, in lower case and without digits."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    spaced = " ".join(re.findall(r"[^\W\d_]+", name))
    return tuple(_JOINED.sub(r"\1 \2", _PAIRS.sub(r"\1\2", spaced)).split())


def side_of(name: str) -> str | None:
    """The split that a word of this name stands for."""
    found = words(name)
    return next((side for word, side in SIDES.items() if word in found), None)


def qualifiers(name: str) -> frozenset[str]:
    """What a name says beyond its split: nothing in train_images, and `tube` in test_tube."""
    return frozenset(words(name)).difference(FILLERS, SIDES)


def title_key(title: str) -> str:
    """Titles of columns are compared in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).lower())
