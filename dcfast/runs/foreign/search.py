"""Finding the encoder among a checkpoint's tensors, by their names and shapes.

Every group of tensors whose names begin alike is held against the architectures that it could be.
So nothing here knows what any trainer calls its encoder.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dcfast.errors import UserError
from dcfast.models.names import RESNETS
from dcfast.models.sizes import USUAL_SIZE
from dcfast.models.spec import BUILT_IN, EncoderSpec
from dcfast.models.transformers_backbone import converted, stock_model
from dcfast.runs.foreign.cards import Card
from dcfast_kernels.augment import MAX_CHANNELS, Size
from dcfast_loaders import ORDINARY

Tensors = Mapping[str, Tensor]

# Where nothing names the architecture, one tensor's name shows its family, and the length of that
# tensor's last axis shows which of them to try.
FAMILIES: dict[str, dict[int, list[str]]] = {
    r"(layer1|[34])\.0\.conv1\.weight": {
        3: ["resnet18", "resnet34"],
        1: [
            *("resnet50", "resnet101", "resnet152", "wide_resnet50_2", "wide_resnet101_2"),
            *("resnext50_32x4d", "resnext101_32x8d"),
        ],
    },
    r"blocks\.0\.conv\.weight": {3: ["small"]},
    r"edges\.conv\.weight": {3: ["shallow"]},
    r"blocks\.(0\.)?0\.ls1\.gamma": {
        width: [f"vit_{name}_patch14_dinov2", f"vit_{name}_patch14_reg4_dinov2"]
        for width, name in {384: "small", 768: "base", 1024: "large", 1536: "giant"}.items()
    },
    r"cls_token": {
        192: ["vit_tiny_patch16_224"],
        384: [f"vit_small_patch{patch}_224" for patch in (16, 8, 32)],
        768: [f"vit_base_patch{patch}_224" for patch in (16, 8, 32)],
        1024: ["vit_large_patch16_224"],
        1280: ["vit_huge_patch14_224"],
    },
    r"stages\.0\.(blocks\.)?0\.gamma": {
        96: ["convnext_tiny", "convnext_small"],
        128: ["convnext_base"],
        192: ["convnext_large"],
    },
    r"layers\.0\.blocks\.0\.attn\.relative_position_bias_table": {
        3: ["swin_tiny_patch4_window7_224", "swin_small_patch4_window7_224"],
        4: ["swin_base_patch4_window7_224"],
        6: ["swin_large_patch4_window7_224"],
    },
}
# Parts that serve only training, and that no shape gives away.
TRAINING_PART = re.compile(r"fc\d*|head.*|classifier.*|decoder.*|mask_token|queue.*|prototypes")
# Of several copies, trainers score a teacher or a moving average, and never a source of targets.
SCORED_COPY = re.compile(r"teacher|(?<![a-z])ema(?![a-z])")
TARGET_COPY = re.compile(r"momentum|target|(?<![a-z])(k|key)(?![a-z])")


@dataclass(frozen=True)
class Candidate:
    """One group of a file's tensors, held against one architecture."""

    place: str
    """How the names of its tensors begin in the file."""
    card: Card
    spec: EncoderSpec
    tensors: dict[str, Tensor]
    misfits: list[str]
    left_out: list[str] = field(default_factory=list)
    needs_timm: bool = False
    """Whether timm must rename or resize the tensors."""


class Search:
    def __init__(self, cards: Sequence[Card], size: Size | None, *, may_guess: bool) -> None:
        self._cards, self._size, self._may_guess = cards, size, may_guess
        self._outlines: dict[EncoderSpec, Any] = {}
        self.nearest: Candidate | None = None
        """Of all that did not fit."""

    def encoders(self, tensors: Tensors) -> list[Candidate]:
        """Each encoder among `tensors`, with the one that its trainer would use first."""
        found: dict[str, Candidate] = {}
        groups = _groups(tensors)
        # The innermost first, so that an encoder which holds its own moving average fits too.
        for place in sorted(groups, key=len, reverse=True):
            inner = {p[len(place) :].partition(".")[0] for p in found if p.startswith(place)}
            group = {k: v for k, v in groups[place].items() if k.partition(".")[0] not in inner}
            for candidate in self._tried(place, group) if group else ():
                if not candidate.misfits:
                    found[place] = candidate
                    break
                if self.nearest is None or len(candidate.misfits) < len(self.nearest.misfits):
                    self.nearest = candidate
        return _ranked([found[place] for place in groups if place in found])

    def _tried(self, place: str, group: Tensors) -> Iterator[Candidate]:
        for card in [*self._cards, *(_guesses(group) if self._may_guess else ())]:
            spec = card.spec(self._size or card.size or USUAL_SIZE, ORDINARY.channels)
            if card.is_transformers:
                yield from self._as_transformers(place, card, group)
                continue
            outline = self._outline(spec)
            if place and 2 * len(group) < len(list(outline.parameters())):
                continue
            for tensors in _spellings(group, outline):
                yield self._compared(place, card, spec, tensors)

    def _as_transformers(self, place: str, card: Card, group: Tensors) -> Iterator[Candidate]:
        spec = card.spec(self._size or card.size or USUAL_SIZE, card.channels)
        outline = self._outline(spec)
        first = next(iter(outline.state_dict())).partition(".")[0]
        if not place or any(key.startswith(f"{first}.") for key in group):
            yield Candidate(place, card, spec, *converted(outline, group))

    def _compared(self, place: str, card: Card, spec: EncoderSpec, given: Tensors) -> Candidate:
        spec = _with_stem_of(given, card, spec, self._outline(spec))
        outline = self._outline(spec)
        misfits, left_out = _differences(outline, given)
        needs_timm = False
        if misfits and (renamed := _converted_by_timm(given, spec, outline)):
            remaining, dropped = _differences(outline, renamed)
            if len(remaining) < len(misfits):
                misfits, left_out, needs_timm = remaining, dropped, True
        tensors = {key: tensor for key, tensor in given.items() if key not in left_out}
        parts = list(dict.fromkeys(key.partition(".")[0] for key in left_out))
        return Candidate(place, card, spec, tensors, misfits, parts, needs_timm)

    def _outline(self, spec: EncoderSpec) -> Any:
        """The network, only for its names and shapes."""
        if spec not in self._outlines:
            try:
                with torch.device("meta"):
                    outline = stock_model(spec.backbone) if spec.is_transformers else spec.build()
            except RuntimeError:  # Some of timm's models compute their widths with tensors.
                outline = spec.build()
            self._outlines[spec] = outline
        return self._outlines[spec]


def _groups(tensors: Tensors) -> dict[str, dict[str, Tensor]]:
    """For each way that names begin, those tensors under the rest of their names."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name[:1000]))):
            groups[name[:cut]][name[cut:]] = tensor
    return groups


def _guesses(group: Tensors) -> Iterator[Card]:
    for pattern, members in FAMILIES.items():
        lengths = {t.shape[-1] for key, t in group.items() if re.fullmatch(pattern, key) and t.ndim}
        for length in sorted(lengths & members.keys()):
            yield from (Card(backbone=name) for name in members[length])


def _spellings(group: Tensors, outline: nn.Module) -> Iterator[Tensors]:
    """The tensors under each set of names that they could stand for."""
    yield group
    if all(key.partition(".")[0].isdecimal() for key in group):
        # `nn.Sequential(*model.children())` numbers the parts. Small images may skip the pool.
        parts = [name for name, _ in outline.named_children()]
        yield _numbers_replaced(group, parts)
        without_pool = _numbers_replaced(group, [name for name in parts if name != "maxpool"])
        if _has_small_stem(without_pool):
            yield without_pool
    # FSDP wants a transformer's blocks in a few chunks, within which they keep their numbers.
    joined = {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key): t for key, t in group.items()}
    if joined.keys() != group.keys() and len(joined) == len(group):
        yield joined


def _numbers_replaced(group: Tensors, parts: Sequence[str]) -> dict[str, Tensor]:
    names = {str(number): name for number, name in enumerate(parts)}
    pieces = ((key.partition("."), tensor) for key, tensor in group.items())
    return {names.get(first, first) + dot + rest: tensor for (first, dot, rest), tensor in pieces}


def _has_small_stem(tensors: Tensors) -> bool:
    return "conv1.weight" in tensors and tensors["conv1.weight"].shape[2:] == (3, 3)


def _with_stem_of(given: Tensors, card: Card, spec: EncoderSpec, outline: nn.Module) -> EncoderSpec:
    """Weights for satellites, scanners and small images come with a first layer of their own."""
    filters = ((key, t) for key, t in outline.state_dict().items() if key.endswith("weight"))
    name, usual = next(filters)
    channels = ORDINARY.channels
    if name in given and given[name].ndim == usual.ndim == 4 and usual.shape[1] == channels:
        channels = given[name].shape[1] if 0 < given[name].shape[1] <= MAX_CHANNELS else channels
    small_stem = spec.backbone in RESNETS and _has_small_stem(given)
    return card.spec(spec.image_size, channels, small_stem=small_stem)


def _differences(outline: Any, given: Tensors) -> tuple[list[str], list[str]]:
    """What does not fit, in words, and the names of the tensors that only training needs."""
    wanted = outline.state_dict()
    heads = _heads(given, wanted, outline.feature_width)
    misfits, left_out = [], []
    for key in sorted(wanted.keys() | given.keys()):
        if key not in wanted and key.partition(".")[0] in heads:
            left_out.append(key)
        elif key not in wanted:
            misfits.append(f"the encoder has no {key}")
        elif key not in given:
            if not key.endswith("num_batches_tracked"):
                misfits.append(f"{key} is missing")
        elif given[key].shape != wanted[key].shape:
            shapes = tuple(given[key].shape), tuple(wanted[key].shape)
            misfits.append(f"{key} has the shape {shapes[0]}, where {shapes[1]} is needed")
    return misfits, left_out


def _heads(given: Tensors, wanted: Tensors, width: int) -> set[str]:
    """A head reads the features. Any other extra part might change them, so it is not dropped."""
    own, heads = {key.partition(".")[0] for key in wanted}, set()
    for key, tensor in given.items():
        part = key.partition(".")[0]
        reads_features = tensor.ndim == 2 and tensor.shape[1] == width and "pool" not in part
        if TRAINING_PART.fullmatch(part) or (reads_features and part not in own):
            heads.add(part)
    return heads


def _converted_by_timm(given: Tensors, spec: EncoderSpec, outline: Any) -> Tensors | None:
    """timm knows the names that each model's authors used, and how to resize its embeddings."""
    if spec.backbone in BUILT_IN:
        return None
    import timm

    family = sys.modules[timm.models.model_entrypoint(spec.architecture).__module__]
    wanted = outline.state_dict()
    # It would resample filters too, which makes another model of them.
    if any(
        key.endswith(".weight") and key in wanted and t.ndim == 4 and t.shape != wanted[key].shape
        for key, t in given.items()
    ):
        return None
    convert = getattr(family, "checkpoint_filter_fn", None) or getattr(family, "_filter_fn", None)
    try:
        return convert(dict(given), outline) if convert else None
    except Exception:  # It was written for weights that fit, and fails on others in any way.
        return None


def _ranked(found: list[Candidate]) -> list[Candidate]:
    """A teacher of another architecture than its student's is not what was trained."""

    def rank(candidate: Candidate) -> tuple[bool, bool, bool]:
        place = candidate.place.lower()
        return (
            bool(trained) and candidate.spec.backbone != trained[0].spec.backbone,
            not SCORED_COPY.search(place),
            bool(TARGET_COPY.search(place)),
        )

    trained = [candidate for candidate in found if "teacher" not in candidate.place.lower()]
    return sorted(found, key=rank)


def choose(found: Sequence[Candidate], part: str) -> Candidate:
    """The encoder whose place is `part`, or else holds it as whole words."""
    exact = [candidate for candidate in found if candidate.place == f"{part}."]
    chosen = exact or [candidate for candidate in found if f".{part}." in f".{candidate.place}"]
    if not chosen:
        raise UserError(f"It has no encoder under '{part}'. It has {places(found)}.")
    return chosen[0]


def places(found: Sequence[Candidate]) -> str:
    return ", ".join(f"a {candidate.spec.architecture} {where(candidate)}" for candidate in found)


def where(candidate: Candidate) -> str:
    return f"under '{candidate.place[:-1]}'" if candidate.place else "at its top"
