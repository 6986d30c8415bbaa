"""Each evaluation's settings: its protocol's defaults, with the user's flags on top."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from dcfast.config import Config, build_config
from dcfast.config.keys import decides, effects, flatten
from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.evaluation.encoders import EvalEncoder
from dcfast.settings import EVALUATIONS
from dcfast_kernels.augment import Size

log = logging.getLogger(__name__)

_DETECTION = {
    # torchvision decodes boxes in the network's precision, and bf16 would round them to 4 pixels.
    "train": {"batch_size": 16, "precision": "fp32"},
    # 0.02 at 16 images.
    "optimizer": {"name": "sgd", "lr": 0.32, "weight_decay": 1e-4},
}
DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "knn": {},
    "linear fast": {"train": {"epochs": 50, "batch_size": 1024, "precision": "fp32"}},
    "linear paper": {"train": {"epochs": 500, "batch_size": 256, "precision": "fp32"}},
    "finetune": {
        "train": {"epochs": 30, "batch_size": 256},
        "optimizer": {"name": "adamw"},
        "views": {
            "crop_scale": [0.35, 1.0],
            "jitter": 0.0,
            "gray": 0.0,
            "blur": [0.0, 0.0],
            "solarize": [0.0, 0.0],
        },
    },
    "detect": {**_DETECTION, "eval": {"steps": 24_000}},
    "segment": {**_DETECTION, "eval": {"steps": 90_000}},
}


def check_flags(task: str, keys: Iterable[str]) -> None:
    for key in keys:
        if not effects(key).read_by & EVALUATIONS:
            raise UserError(f"{key} is a setting of pre-training, which no evaluation reads.")
        if task not in effects(key).read_by:
            log.warning("%s has no effect on `dcfast eval %s`.", key, task)


def evaluation_config(task: str, encoder: EvalEncoder, flags: Mapping[str, Any]) -> Config:
    """Of the run's own settings, its data, its [eval] and its speed settings carry over."""
    data = encoder.spec.model_dump(include={"image_size", "fit", "eval_crop", "mean", "std"})
    carried: dict[str, Any] = {}
    engine: dict[str, Any] = {}
    run: dict[str, Any] = {"dir": str(encoder.results)}
    if encoder.run and encoder.run.config.exists():
        own = encoder.run.read_config(with_method=False)
        listing = {"root", "classes", "label_column", "workers"}
        data |= own.data.model_dump(mode="json", include=listing)
        data["hold_out"] = own.data.hold_out and "data.root" not in flags
        run["loggers"] = own.run.loggers
        carried = own.eval.model_dump(exclude_defaults=True)
        # What the run demanded of its own machine is automatic here, where it may not be possible.
        speed = own.engine.model_dump(include={"compile", "cuda_graph", "kernels"})
        engine = {name: value for name, value in speed.items() if value in (False, "torch")}
    elif "data.root" not in flags:
        raise UserError(f"{encoder.name} has no data of its own. Give some with --data.root.")

    if flags.get("data.root") == "":  # A program's own images, which no list of classes fits.
        data.pop("classes", None)
    protocol = flags.get("eval.protocol", carried.get("protocol", "fast"))
    defaults = DEFAULTS[f"linear {protocol}" if task == "linear" else task]
    tables = {
        **defaults,
        "run": run,
        "data": data,
        "engine": engine,
        "eval": defaults.get("eval", {}) | carried,
    }
    return build_config(tables, {"optimizer.loss_scale": 1.0, **flags})


def deciding_settings(task: str, config: Config) -> dict[str, Any]:
    """The settings that the result depends on. The others may change when it resumes."""
    settings = {
        key: value
        for key, value in flatten(config).items()
        if decides(key, task) or (key.startswith("eval.") and task in effects(key).read_by)
    }
    # The format stands for these two, since it may also be the encoder's or be measured.
    del settings["data.bands"], settings["data.range"]
    # Stored results are named by their settings, so later ones count only where they matter.
    if config.optimizer.betas is None:
        settings.pop("optimizer.betas", None)
    if config.optimizer.name != "muon":
        settings.pop("optimizer.newton_schulz_steps", None)
    format = config.encoder_spec.format
    return settings if format.is_ordinary else settings | {"pixel_format": format.as_record()}


def reading_settings(flags: Mapping[str, Any]) -> DataSettings:
    """The settings of a command that only runs an encoder."""
    if others := sorted(flags.keys() - {"data.bands", "data.range", "data.fit"}):
        raise UserError(
            f"{others[0]} has no effect here. Only data.bands, data.range and data.fit have."
        )
    return data_settings(flags)


def asked_size(flags: Mapping[str, Any]) -> Size | None:
    """`data.image_size` if it is among the flags. An encoder is opened for it, before the rest."""
    if (size := flags.get("data.image_size")) is None:
        return None
    return data_settings({"data.image_size": size}).image_size


def data_settings(flags: Mapping[str, Any]) -> DataSettings:
    return build_config({"run": {"dir": "."}}, flags).data
