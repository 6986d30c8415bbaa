"""transformers' image models as encoders, under transformers' own parameter names.

Only classes that the installed library holds are built, and only from their own settings. So no
configuration can name code to fetch or to run.
"""

import inspect
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from dcfast.errors import UserError, first_line
from dcfast.models.backbone import Stages, average_over_image, tokens_as_map
from dcfast.models.names import TRANSFORMERS, backbone_name, split_name
from dcfast.models.traced import CustomBackbone

# These fetch or import whatever their configuration names.
WRAPPERS = ("timm_backbone", "timm_wrapper")
POOLER = "add_pooling_layer"


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            "A transformers model needs the `transformers` extra. "
            "Install it with: pip install transformers"
        ) from None
    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """transformers draws bars and tables about what dcfast checks and reports itself."""
    console = require_transformers().utils.logging
    level, has_bars = console.get_verbosity(), console.is_progress_bar_enabled()
    console.set_verbosity(logging.CRITICAL)
    console.disable_progress_bar()
    try:
        yield
    finally:
        console.set_verbosity(level)
        if has_bars:
            console.enable_progress_bar()


def is_transformers_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(module, library.PreTrainedModel)


def name_from_config(settings: Mapping[str, Any]) -> str:
    """The backbone that a `config.json` describes. Of CLIP and its kind, that is the image half."""
    kind = settings["model_type"]
    half: Any = getattr(_config_class(kind), "sub_configs", {}).get("vision_config")
    if getattr(half, "model_type", None):
        kind, settings = half.model_type, settings.get("vision_config") or {}
    with torch.device("meta"):
        model = stock_model(backbone_name(TRANSFORMERS + kind, settings))
    # A classifier's checkpoint lacks this layer, whose random weights would then make the features.
    return _name_of(model, has_pooler=False)


def describe(model: Any) -> str | None:
    """The backbone's name that builds `model` again, if there is one."""
    try:
        name = _name_of(model, has_pooler=getattr(model, "pooler", None) is not None)
        with torch.device("meta"):
            rebuilt = stock_model(name)
    except UserError:
        return None
    return name if repr(rebuilt) == repr(model) and type(rebuilt) is type(model) else None


def _name_of(model: Any, *, has_pooler: bool) -> str:
    settings = _own_settings(type(model.config), model.config.to_dict())
    pools_by_default = getattr(model, "pooler", None) is not None and not _has_dense_pooler(model)
    if _takes(type(model).__init__, POOLER) and not (has_pooler or pools_by_default):
        settings[POOLER] = False
    return backbone_name(TRANSFORMERS + model.config.model_type, settings)


def stock_model(name: str, channels: int | None = None) -> Any:
    """transformers' own model of this name, with random weights."""
    architecture, given = split_name(name)
    kind = architecture.removeprefix(TRANSFORMERS)
    library, config_class = require_transformers(), _config_class(kind)
    model_class = library.MODEL_MAPPING.get(config_class, None)
    if (
        getattr(model_class, "main_input_name", None) != "pixel_values"
        or config_class.sub_configs
        or kind in WRAPPERS
    ):
        raise UserError(f"transformers' '{kind}' is not a plain encoder of images.")
    settings = _own_settings(config_class, given)
    if channels is not None and "num_channels" in config_class().to_dict():
        settings["num_channels"] = channels
    if "mask_ratio" in settings:  # Or a masked autoencoder would hide most of each image.
        settings["mask_ratio"] = 0.0
    options = {POOLER: given[POOLER]} if POOLER in given else {}
    try:
        return model_class(config_class(**settings), **options)
    except Exception as error:  # Its checks of a configuration raise errors of many families.
        raise UserError(f"transformers cannot build this {kind}: {first_line(error)}.") from None


def _config_class(kind: Any) -> Any:
    classes = require_transformers().CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in classes:
        raise UserError(
            f"The installed transformers has no model of the type '{kind}', and dcfast runs no "
            "code that comes with a model. A newer transformers may have it."
        )
    return classes[kind]


def _own_settings(config_class: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that this kind of model declares. One that all kinds share can name remote code."""
    shared = require_transformers().PreTrainedConfig().to_dict().keys()
    own = config_class().to_dict().keys() - shared - {"stage_names", "out_features", "out_indices"}
    return {key: value for key, value in settings.items() if key in own}


def _takes(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def _has_dense_pooler(model: Any) -> bool:
    return hasattr(getattr(model, "pooler", None), "dense")


class TransformersBackbone(CustomBackbone):
    """It holds the model's own parts, since the model as a child would rename the weights."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(model)[name] for name in shared}, model=model)
        self.config, base = model.config, model.base_model
        patch = getattr(base.config, "patch_size", 1)
        self._is_plain = isinstance(patch, int) and not hasattr(base.config, "depths")
        self.patch_side = patch if self._is_plain else 1
        self._options = {"return_dict": True}
        if _takes(base.forward, "interpolate_pos_encoding"):
            self._options["interpolate_pos_encoding"] = True
        self._shuffles = _takes(base.forward, "noise")
        self._has_class_token = any("cls_token" in name for name, _ in base.named_parameters())
        # Weight decay would wear away a head that no gradient reaches.
        unused = set(model.parameters()) - set(base.parameters())
        if _has_dense_pooler(base):
            unused |= set(base.pooler.parameters())
        for parameter in unused:
            parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        self.model.training = mode
        return super().train(mode)

    def forward(self, images: Tensor) -> Tensor:
        return self._pooled(self._run(images))

    def forward_stages(self, images: Tensor) -> Stages:
        """The maps are its hidden states, without the one that comes before the first stage."""
        output, config = self._run(images, output_hidden_states=True), self.model.base_model.config
        states = output.get("reshaped_hidden_states") or output.hidden_states
        count = len(getattr(config, "depths", ())) or getattr(config, "num_hidden_layers", 0)
        maps = [self._as_map(state, images) for state in states[-count:]]
        return Stages(self._pooled(output), maps)

    def _run(self, images: Tensor, **options: Any) -> Any:
        if self._shuffles:  # A masked autoencoder orders its patches by this.
            height, width = self._grid(images)
            order = torch.arange(height * width, device=images.device, dtype=torch.float32)
            options["noise"] = order.expand(len(images), -1)
        return self.model.base_model(pixel_values=images, **self._options, **options)

    def _pooled(self, output: Any) -> Tensor:
        """What transformers' own classifiers read."""
        last, pooled = output.last_hidden_state, output.get("pooler_output")
        if pooled is not None and not _has_dense_pooler(self.model.base_model):
            return pooled.flatten(1)
        if last.ndim == 4:
            return average_over_image(last)
        return last[:, 0] if self._has_class_token else last.mean(1)

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return images.shape[2] // self.patch_side, images.shape[3] // self.patch_side

    def _as_map(self, state: Tensor, images: Tensor) -> Tensor:
        if state.ndim == 4:
            return state
        if self.patch_side == 1:
            raise UserError(f"A {type(self.model).__name__} does not say where its tokens lie.")
        return tokens_as_map(state, self._grid(images))

    def no_weight_decay(self) -> set[str]:
        """What timm's transformers exempt."""
        embeddings = ("_token", "_tokens", "position_embeddings", "position_bias_table")
        return {name for name, _ in self.named_parameters() if name.endswith(embeddings)}

    def set_grad_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(
                f"transformers cannot recompute a {type(self.model).__name__}'s blocks. Use "
                "train.micro_batch_size in place of train.activation_checkpointing."
            )
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        """transformers renames weights from one release to another, and knows the old names."""
        if state_dict.keys() != self.state_dict().keys():
            state_dict, misfits = converted(self.model, state_dict)
            if misfits:
                raise UserError(f"The installed transformers cannot take these: {misfits[0]}.")
        return super().load_state_dict(state_dict, *args, **options)


def converted(model: Any, weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """A checkpoint under the names that `model` has, and what in it does not fit."""
    options = {POOLER: model.pooler is not None} if _takes(type(model).__init__, POOLER) else {}
    with quietly():
        loaded, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    parts = {name for name, _ in model.named_children()} - {"pooler", "embeddings"}
    extra = (key.removeprefix(f"{model.base_model_prefix}.") for key in report["unexpected_keys"])
    misfits = [f"{key} is missing" for key in report["missing_keys"]]
    misfits += [f"{entry[0]} has another shape" for entry in report["mismatched_keys"]]
    misfits += [f"the encoder has no {key}" for key in extra if key.partition(".")[0] in parts]
    return loaded.state_dict(), sorted(misfits)
