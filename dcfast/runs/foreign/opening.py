"""From another program's file, or one of timm's names, to a network that holds the weights."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dcfast.errors import UserError, first_line
from dcfast.models.backbone import Backbone
from dcfast.models.names import RESNETS, split_name
from dcfast.models.sizes import USUAL_SIZE, in_pixels
from dcfast.models.spec import BUILT_IN, SMALL_NETS, EncoderSpec
from dcfast.runs.foreign.cards import Card, card_in, cards_in, named_card, timm_card
from dcfast.runs.foreign.hub import WEIGHT_FILES, log_download, not_fetched
from dcfast.runs.foreign.search import Candidate, Search, choose, places, where
from dcfast.runs.foreign.tensor_files import read_checkpoint
from dcfast_kernels.augment import Size, sides

log = logging.getLogger(__name__)

Opened = tuple[Backbone, EncoderSpec]

SMALL_IMAGE = 32


def open_timm_name(name: str, size: Size | None) -> Opened:
    import timm  # It takes a second, which most runs need not wait for.

    card, listed = timm_card(name), timm.get_pretrained_cfg(name)
    on_hub = (listed and listed.hf_hub_id) or f"timm/{name}"
    spec = card.spec(size or card.size or USUAL_SIZE, card.channels)
    log_download(on_hub)
    try:
        return _through_timm(spec, model_name=name), spec
    except (AssertionError, TypeError) as error:
        raise _wrong_size(spec, error) from None
    except Exception as error:  # The hub's client raises errors of many families.
        if "size mismatch" in str(error):
            raise _wrong_size(spec, error) from None
        raise UserError(not_fetched(name, on_hub, error)) from None


def open_file(
    path: Path, size: Size | None, choices: Sequence[str], backbone: str | None, *, quiet: bool
) -> Opened:
    """Each of `choices` is an architecture, or else a part of the file."""
    named = [choice for choice in choices if _is_architecture(choice)]
    part = ".".join(choice for choice in choices if choice not in named)
    backbone = named[0] if named else backbone
    card = _card_for(path, backbone)
    # A config.json may be another file's, unless this one has the name that goes with it.
    is_named = card is not None and (bool(backbone) or path.name in WEIGHT_FILES)
    checkpoint = read_checkpoint(path)
    cards = [card] if card else []
    if not is_named:
        cards += dict.fromkeys(cards_in(checkpoint.notes))
    search = Search(cards, size, may_guess=not is_named)
    found = search.encoders(checkpoint.tensors)
    if not found:
        raise _no_encoder(path, search.nearest, is_named=is_named)
    try:
        taken = choose(found, part) if part else found[0]
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if not quiet:
        _log_choice(path, taken, found, is_guess=taken.card not in cards)
    return _built(taken, size)


def _is_architecture(word: str) -> bool:
    import timm

    name = split_name(word)[0].removeprefix("timm/")
    return name in SMALL_NETS or timm.is_model(name)


def _card_for(path: Path, backbone: str | None) -> Card | None:
    """The configuration beside the file, unless the user names another architecture."""
    named = named_card(backbone) if backbone else None
    is_model_file = path.name in WEIGHT_FILES
    try:
        beside = card_in(path.parent)
    except UserError:
        if is_model_file:
            raise
        log.warning("The config.json beside %s is passed over, as it cannot be used.", path)
        beside = None
    if beside is None or named is None:
        return beside or named
    if named.architecture != beside.architecture:
        return named
    has_arguments = named.backbone != named.architecture
    return beside.model_copy(update={"backbone": named.backbone}) if has_arguments else beside


def _no_encoder(path: Path, nearest: Candidate | None, *, is_named: bool) -> UserError:
    advice = (
        f"Name its architecture in model.backbone, or as in '{path.name}#resnet34'. A model of "
        "transformers' needs its config.json beside it."
    )
    if nearest is None:
        return UserError(f"{path} holds no encoder that dcfast knows by its shapes. {advice}")
    inside = f" {where(nearest)}" if nearest.place else ""
    return UserError(
        f"{path} does not fit {nearest.spec.architecture} in {len(nearest.misfits)} keys{inside}: "
        f"{nearest.misfits[0]}." + ("" if is_named else f" That is the nearest guess. {advice}")
    )


def _log_choice(
    path: Path, taken: Candidate, found: Sequence[Candidate], *, is_guess: bool
) -> None:
    spec = taken.spec
    log.info(
        "From %s, dcfast takes the %s%s%s, with the mean %s and the deviation %s.",
        *(path, spec.architecture, f" {where(taken)}" if taken.place else ""),
        ", which it knows only by its shapes" if is_guess else "",
        *([round(value, 4) for value in values] for values in (spec.mean, spec.std)),
    )
    if taken.left_out:
        log.info("It leaves out %s.", ", ".join(taken.left_out))
    if others := [candidate for candidate in found if candidate is not taken]:
        example = f"{path.name}#{others[0].place[:-1]}"
        log.info("The file also has %s. To take another, write '%s'.", places(others), example)


def _built(taken: Candidate, size: Size | None) -> Opened:
    own_size = taken.card.size or _size_from_shapes(taken)
    spec = taken.spec.model_copy(update={"image_size": size or own_size})
    takes_any_size = spec.is_transformers or spec.backbone in BUILT_IN
    if takes_any_size or not (taken.needs_timm or spec.image_size != taken.spec.image_size):
        return spec.restore(taken.tensors), spec
    overlay = {"state_dict": taken.tensors, "input_size": (spec.channels, *sides(own_size))}
    try:
        return _through_timm(spec, pretrained_cfg_overlay=overlay), spec
    except (AssertionError, RuntimeError, ValueError) as error:
        raise _wrong_size(spec, error) from None


def _size_from_shapes(taken: Candidate) -> Size:
    """What weights that come with no configuration were most likely trained at."""
    if taken.spec.small_stem or taken.spec.backbone in SMALL_NETS:
        return SMALL_IMAGE
    places, patch = (taken.tensors.get(key) for key in ("pos_embed", "patch_embed.proj.weight"))
    if places is not None and patch is not None and (places.ndim, patch.ndim) == (3, 4):
        return math.isqrt(places.shape[1]) * patch.shape[-1]
    return USUAL_SIZE


def _through_timm(spec: EncoderSpec, **options: Any) -> Backbone:
    """timm fits a transformer's position embeddings to the size."""
    import timm

    from dcfast.models.timm_backbone import as_backbone, timm_arguments

    arguments = timm_arguments(spec.backbone, spec.image_size, spec.channels, small_stem=False)
    arguments |= options
    model: Any = timm.create_model(arguments.pop("model_name"), pretrained=True, **arguments)
    if spec.backbone in RESNETS:
        return spec.restore(model.state_dict())
    model.pretrained_cfg.pop("state_dict", None)
    return as_backbone(model).eval()


def _wrong_size(spec: EncoderSpec, error: Exception) -> UserError:
    return UserError(
        f"timm cannot fit the weights of {spec.architecture} to images of "
        f"{in_pixels(spec.image_size)}: {first_line(error).rstrip(':')}."
    )
