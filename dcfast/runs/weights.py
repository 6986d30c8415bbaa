"""The one opener of weights, whichever command asks and whoever wrote them.

`dcfast.settings.weights_source` says what a name means.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dcfast.artifacts.files import check_stamp
from dcfast.errors import DamagedFile, UserError
from dcfast.models.backbone import Backbone
from dcfast.models.spec import EncoderSpec
from dcfast.models.transformers_backbone import is_transformers_model
from dcfast.runs.encoder_file import StoredEncoder, open_encoder
from dcfast.runs.folder import RunFolder
from dcfast.runs.foreign import hub
from dcfast.runs.foreign.cards import (
    CONFIG,
    PROCESSOR_CONFIG,
    Card,
    card_in,
    timm_card,
    transformers_card,
)
from dcfast.runs.foreign.opening import open_file, open_timm_name
from dcfast.settings import HUB_PREFIX, MODULE_PREFIX, path_as_text, weights_source
from dcfast_kernels.augment import Size

CHOICE = "#"
# Beside a model that was exported for transformers, whose files have no place for it.
RECORD = "dcfast.json"


def open_weights(
    source: str | Path, image_size: Size | None, backbone: str | None = None
) -> StoredEncoder:
    """`source` is what `weights_source` gave. `backbone` says what a plain state dict is.

    A file of dcfast's keeps its own size, and so does any other if `image_size` is None.
    """
    encoder = _open(source, image_size, backbone, quiet=False)
    require_finite(encoder.network.state_dict(), str(source))
    return encoder


def open_for_inference(source: str | Path, image_size: Size | None = None) -> StoredEncoder:
    """The encoder as a command feeds it that trains on no views."""
    encoder = open_weights(source, image_size)
    if isinstance(source, Path) and not is_plain_state_dict(source):
        return encoder
    # Nothing is known of the images, and a central crop would lose the sides of a wide one.
    spec = encoder.spec
    feeding = {"fit": "squash"} if spec.fit == "crop" else {"trim": spec.eval_crop}
    return replace(encoder, spec=spec.model_copy(update=feeding))


def named_source(given: str | os.PathLike[str]) -> str | Path:
    """`weights_source` for a command's argument, which is a name even if it came as a `Path`."""
    try:
        source = weights_source(os.fspath(given))
    except ValueError as error:
        raise UserError(f"'{os.fspath(given)}' cannot be opened: {error}.") from None
    as_given = Path(given).expanduser() if isinstance(source, Path) else None
    return as_given if as_given and as_given.absolute() == source else source


def architecture_of(source: str | Path, image_size: Size) -> Backbone:
    """The network that `source` names, to ask about its shape. No weights are downloaded."""
    if isinstance(source, Path) or source.startswith(MODULE_PREFIX):
        return _open(source, image_size, None, quiet=True).adapted
    card = _card_on_hub(source) if source.startswith(HUB_PREFIX) else None
    card = card or Card(backbone=source.partition(".")[0])
    return card.spec(image_size, card.channels).build()


def configured_card(source: str | Path) -> Card | None:
    """What the model's own configuration says, as far as that is on this machine."""
    if isinstance(source, Path):
        path = split_choices(source)[0]
        is_model = is_model_folder(path) or (path.name in hub.WEIGHT_FILES and path.is_file())
        return card_in(path if path.is_dir() else path.parent) if is_model else None
    if source.startswith(HUB_PREFIX):
        config = hub.cached_file(source.removeprefix(HUB_PREFIX), CONFIG)
        return card_in(config.parent) if config else None
    return None if source.startswith(MODULE_PREFIX) else timm_card(source)


def _open(
    source: str | Path, size: Size | None, backbone: str | None, *, quiet: bool
) -> StoredEncoder:
    if isinstance(source, str):
        return _open_name(source, size)
    path, choices = split_choices(source)
    _refuse_other_files(path)
    if not _is_foreign(path):
        if choices:
            raise UserError(f"{path} holds one encoder, so leave out '{CHOICE}{choices[0]}'.")
        return open_encoder(path)
    file = file_of(path)
    if file.is_dir():
        raise UserError(f"{path} has a {CONFIG}, but no {hub.WEIGHT_FILES[0]}.")
    network, spec = open_file(file, size, choices, backbone, quiet=quiet)
    if spec.is_transformers and _is_exported(file):
        spec = _exported_spec(file.with_name(RECORD)).model_copy(update={"backbone": spec.backbone})
    return StoredEncoder(network, spec)


def _open_name(name: str, size: Size | None) -> StoredEncoder:
    if name.startswith(MODULE_PREFIX):
        raise UserError(
            f"{name} was a module in a Python program, whose code dcfast cannot store. "
            "Pass that module to `dcfast.pretrain` again."
        )
    if not name.startswith(HUB_PREFIX):
        return StoredEncoder(*open_timm_name(name, size))
    _card_on_hub(name)  # So that a model which cannot be used is not downloaded.
    return _open(hub.fetch_weights(name.removeprefix(HUB_PREFIX)), size, None, quiet=False)


def _card_on_hub(name: str) -> Card:
    model = name.removeprefix(HUB_PREFIX)
    card = card_in(hub.fetch_configuration(model))
    if card is None:
        raise UserError(f"{model} is a model of neither timm nor transformers.")
    return card


def _refuse_other_files(path: Path) -> None:
    if not path.exists():
        raise UserError(
            f"{path} is neither a run folder, nor a file, nor a timm model. "
            f"A model on Hugging Face's hub is written {HUB_PREFIX}OWNER/NAME."
        )
    if path.is_file() and path.suffix == ".onnx":
        raise UserError(f"{path} is an ONNX graph, which has no state dict. Name its run.")
    if path.is_file() and path.suffix == ".pkl":
        raise UserError(
            f"{path} is a pickle, which dcfast does not open, because one can run any code. "
            "Name the run, or a file exported in another format."
        )


def _exported_spec(path: Path) -> EncoderSpec:
    try:
        record = json.loads(path.read_bytes())
        check_stamp(path, record, "encoder")
        return EncoderSpec.model_validate(record["spec"])
    except (ValueError, LookupError, AttributeError, RecursionError):
        raise DamagedFile(f"{path} is damaged.") from None


def split_choices(source: Path) -> tuple[Path, list[str]]:
    """`last.ckpt#teacher` is a file and a choice within it, unless a file has that whole name."""
    words = source.name.split(CHOICE)
    for count in range(len(words), 0, -1):
        path = source.parent / CHOICE.join(words[:count])
        if any(words[:count]) and os.path.exists(path):  # noqa: PTH110  It takes any length.
            return path, [word for word in words[count:] if word]
    return source, []


def is_on_disk(source: str | Path) -> bool:
    """Whether `source` names weights that are on this machine now, and not a download."""
    if isinstance(source, str):
        return False
    path = split_choices(source)[0]
    return path.is_file() or RunFolder(path).encoder.is_file() or bool(hub.weights_in(path))


def is_same_source(recorded: str | None, source: str | Path) -> bool:
    """Once `models/first` has gone with its folder, that name reads as a model on the hub."""
    if isinstance(source, str) and source.startswith(HUB_PREFIX) and recorded != source:
        source = Path(source.removeprefix(HUB_PREFIX)).absolute()
    return recorded == path_as_text(source)


def is_model_folder(path: Path) -> bool:
    """Whether timm or transformers wrote this folder, so that it is no run."""
    is_run = RunFolder(path).record.exists() or RunFolder(path).encoder.exists()
    return path.is_dir() and not is_run and bool(hub.weights_in(path) or (path / CONFIG).exists())


def is_plain_state_dict(source: Path) -> bool:
    """Whether these are weights that dcfast did not write, in a file or in a model's folder."""
    file = file_of(source)
    return _is_foreign(file) and not _is_exported(file)


def file_of(source: Path) -> Path:
    """The file that is read for `source`, which may be a model's folder or carry a choice."""
    path = split_choices(source)[0]
    return (hub.weights_in(path) or path) if is_model_folder(path) else path


def _is_exported(file: Path) -> bool:
    return file.name in hub.WEIGHT_FILES and file.with_name(RECORD).is_file()


def _is_foreign(path: Path) -> bool:
    if path.is_dir():
        return is_model_folder(path)
    with path.open("rb") as file:  # A safetensors header follows its length.
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, 1 << 24))
    is_stamped = b'"dcfast":' in header or b'"dcfast.coloring_target"' in header
    return not (header.startswith(b"{") and is_stamped)


def require_finite(tensors: Mapping[str, Tensor], name: str) -> None:
    for key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(
                f"{name} has weights that are not finite, in {key}. Its training may have "
                "diverged, so use an earlier checkpoint."
            )


def statistics_of(module: nn.Module) -> dict[str, Any]:
    """The `mean` and `std` that timm or transformers gives for a module from Python, if any."""
    listed = getattr(module, "pretrained_cfg", {})
    origin = str(module.name_or_path) if is_transformers_model(module) else ""
    if origin:
        local = Path(origin, PROCESSOR_CONFIG)
        file = local if local.is_file() else hub.processor_file(origin)
        listed = transformers_card("", file.parent).model_dump() if file else {}
    return {name: tuple(listed[name]) for name in ("mean", "std") if name in listed}
