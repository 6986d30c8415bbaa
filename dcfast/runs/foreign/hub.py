"""A model's folder, as timm and transformers lay it out, on this machine or on Hugging Face's hub.

Only configurations and weights are ever fetched.
"""

import logging
from contextlib import suppress
from pathlib import Path

from dcfast.errors import UserError, first_line
from dcfast.runs.foreign.cards import CONFIG, PROCESSOR_CONFIG
from dcfast.runs.foreign.tensor_files import shard_names

log = logging.getLogger(__name__)

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def fetch_configuration(model: str) -> Path:
    """The folder in the hub's cache that now holds it."""
    config = _fetch(model, CONFIG)
    if b'"model_type"' in config.read_bytes():
        with suppress(_Absent):
            _fetch(model, PROCESSOR_CONFIG)
    return config.parent


def processor_file(model: str) -> Path | None:
    """How images are prepared for a model that transformers itself has loaded from the hub."""
    if cached_file(model, CONFIG) is None:
        return None
    with suppress(_Absent):
        return cached_file(model, PROCESSOR_CONFIG) or _fetch(model, PROCESSOR_CONFIG)
    return None


def fetch_weights(model: str) -> Path:
    log_download(model)
    faults = []
    for name in WEIGHT_FILES:
        try:
            path = _fetch(model, name)
        except _Absent as fault:
            faults.append(fault)
            continue
        for shard in shard_names(path) if name.endswith(".json") else ():
            _fetch(model, shard)
        return path
    raise faults[0]


def log_download(model: str) -> None:
    if not any(cached_file(model, name) for name in WEIGHT_FILES):
        log.info("Downloading %s from huggingface.co.", model)


def cached_file(model: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = model.partition("@")
    with suppress(ValueError):  # It is no name on the hub.
        path = try_to_load_from_cache(repository, name, revision=revision or None)
        return Path(path) if isinstance(path, str) else None
    return None


def not_fetched(name: str, model: str, error: Exception) -> str:
    return (
        f"{name} could not be fetched ({first_line(error)}). With no network, fetch "
        f"model.safetensors and the .json files from huggingface.co/{model} on another machine, "
        "and name that model.safetensors in its place: --model.weights FILE for the encoder, and "
        "--method.teacher FILE for the teacher. --cfg small_cpu trains from nothing."
    )


class _Absent(UserError):
    """The model has no such file."""


def _fetch(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    repository, _, revision = model.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # The hub's client raises errors of many families.
        message = not_fetched(model, model, error)
        if name == CONFIG:
            message = f"{model} is neither a run folder, nor a file, nor a timm model. {message}"
        is_absent = isinstance(error, EntryNotFoundError)
        # With no network, the cache remembers which files a model lacks. Going on without one
        # that it has would give other statistics.
        if isinstance(error, LocalEntryNotFoundError) and name == PROCESSOR_CONFIG:
            known = try_to_load_from_cache(repository, name, revision=revision or None)
            is_absent = known is not None
        raise (_Absent if is_absent else UserError)(message) from None
