"""The settings of the loss: the method, coloring on top of it, and coloring's target."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from dcfast.config.section import (
    NamedSection,
    OptionalLocation,
    Positive,
    Probability,
    Section,
    setting,
)

MAX_WIDTH = 65_536
# VAEs that have had fewer steps are close to random networks. One epoch of 16,000 images, the
# shortest stage of the published studies, is just longer.
MIN_TARGET_STEPS = 60

MethodName = Literal["barlow", "simclr", "byol", "simsiam", "swav", "wmse", "dino", "vicreg"]

# A method reads the head's three keys, and those that it lists here.
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "barlow": {"alpha": 0.0051, "correlation": "cross", "shared": True},
    "simclr": {"width": 128, "hidden_width": 2048, "layers": 2, "temperature": 0.2},
    "byol": {
        "width": 256,
        "hidden_width": 4096,
        "layers": 2,
        "predictor_width": 4096,
        "momentum": 0.99,
    },
    "simsiam": {"predictor_width": 512, "stop_gradient": True},
    "swav": {
        "width": 128,
        "hidden_width": 2048,
        "layers": 2,
        "prototypes": 3000,
        "frozen_epochs": 1.0,
        "temperature": 0.1,
        "target_temperature": 0.05,
        "local_views": 0,
    },
    "wmse": {"width": 64, "hidden_width": 1024, "layers": 2, "views": 4},
    "dino": {
        "width": 256,
        "hidden_width": 2048,
        "prototypes": 4096,
        "frozen_epochs": 1.0,
        "temperature": 0.1,
        "target_temperature": 0.04,
        "momentum": 0.996,
        "local_views": 0,
    },
    "vicreg": {"invariance": 25.0, "variance": 25.0, "covariance": 1.0},
}
# The methods' gradients differ in size by thousands of times, so one λ cannot suit them all. Each
# of these gives coloring about the same share of the first step's gradient at the tap.
COLORING_WEIGHTS = {
    "barlow": 5e-4,
    "simclr": 5e-6,
    "byol": 2e-6,
    "simsiam": 2e-7,
    "swav": 8e-7,
    "wmse": 2e-6,
    "dino": 6e-7,
    "vicreg": 4e-5,
}


def _as_number(tap: int | str | None) -> int | str | None:
    """A flag gives text, which must mean the same run as a recipe's number."""
    return int(tap) if isinstance(tap, str) and tap.isdecimal() else tap


class HeadSettings(Section):
    width: int = setting(2048, "The head's output width.", ge=2, le=MAX_WIDTH)
    hidden_width: int | None = setting(
        None, "The width of its hidden layers. Unset, the output's.", ge=2, le=MAX_WIDTH
    )
    layers: int = setting(3, "Its linear layers, with BatchNorm and ReLU between.", ge=1, le=8)


class MethodSettings(NamedSection, HeadSettings):
    defaults_by_name: ClassVar[dict[str, dict[str, Any]]] = METHOD_DEFAULTS

    name: MethodName = setting(
        "barlow", "Switching it by a flag brings that method's defaults for this whole section."
    )
    alpha: float = setting(0.0051, "α, the weight of W's off-diagonal entries.", ge=0)
    correlation: Literal["cross", "auto"] = setting(
        "cross", "W correlates two views, or one view with itself."
    )
    shared: bool = setting(True, "`false` gives each view an encoder and a head of its own.")
    temperature: Positive = setting(0.1, "Divides the similarities before the softmax.")
    target_temperature: float = setting(
        0.04, "The same for the targets: DINO's teacher, and SwAV's ε.", ge=0.015
    )
    predictor_width: int = setting(512, "The predictor's hidden width.", ge=2, le=MAX_WIDTH)
    stop_gradient: bool = setting(True, "`false` takes away SimSiam's guard against collapse.")
    momentum: Probability = setting(0.99, "The teacher's, at first. It rises to 1 on a cosine.")
    prototypes: int = setting(4096, "How many are learnt.", ge=2, le=4 * MAX_WIDTH)
    frozen_epochs: float = setting(
        1.0, "How long the prototypes wait to be trained: a tenth of the run at most.", ge=0
    )
    views: int = setting(2, "Full-size views of each image.", ge=2, le=16)
    local_views: int = setting(0, "Small views besides the two full ones.", ge=0, le=16)
    invariance: float = setting(25.0, "The weight of the views' squared distance.", ge=0)
    variance: float = setting(25.0, "The weight of the hinge on each column's spread.", ge=0)
    covariance: float = setting(1.0, "The weight of the off-diagonal covariances.", ge=0)

    @property
    def full_views(self) -> int:
        return 1 if self.correlation == "auto" else self.views

    @property
    def loss_scale(self) -> float:
        """Brings the gradient to a size that SGD can follow, as LARS does for biases and norms."""
        if self.name == "barlow":
            # Its first loss is near (d + α d² / 25) / 2.
            return float(f"{2 / (self.width + self.alpha * self.width**2 / 25):.2g}")
        return 0.1 if self.name == "vicreg" else 1.0

    def _unread(self) -> set[str]:
        read = {"name", *HeadSettings.model_fields, *METHOD_DEFAULTS[self.name]}
        return set(MethodSettings.model_fields) - read

    @model_validator(mode="after")
    def _every_key_is_read(self) -> Self:
        for key in sorted(self.model_fields_set & self._unread()):
            readers = " and ".join(name for name, keys in METHOD_DEFAULTS.items() if key in keys)
            raise ValueError(f"{key} is a setting of {readers}, but the method is {self.name}")
        return self

    @model_serializer(mode="wrap")
    def _only_what_is_read(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key not in self._unread()}


class ColoringSettings(HeadSettings):
    weight: float = setting(
        COLORING_WEIGHTS["barlow"],
        "λ, the weight of the coloring loss. 0 turns it off. Unset, the method's own.",
        ge=0,
    )
    decay: bool = setting(False, "Ours, not the paper's: λ falls to 0 on a cosine.")
    tap: Annotated[int | str | None, AfterValidator(_as_number)] = setting(
        None,
        "A layer number or a module name. Unset, the first convolution of a ResNet's last block, "
        "or another encoder's last layer but one.",
    )
    correlation: Literal["cross", "auto"] = setting(
        "cross", "C and E correlate two views, or one view with itself."
    )
    target: OptionalLocation = setting(None, "A target file. Unset, the run builds one.", free=True)

    @property
    def view_count(self) -> int:
        return 2 if self.correlation == "cross" else 1


class TargetSettings(Section):
    kind: Literal["vae", "autoencoder", "identity"] = setting(
        "vae", "What E is taken from. `identity` is a control, and trains nothing."
    )
    epochs: int = setting(5, "Epochs of training for the VAEs.", ge=1)
    min_steps: int = setting(
        MIN_TARGET_STEPS,
        "Small data gets more epochs, to reach this many steps, and at least `lr` at any batch "
        "size. Giving `target.epochs` as a flag makes it 0.",
        ge=0,
    )
    lr: Positive = setting(1e-3, "Their AdamW rate, for each 256 samples of a batch.")
    kl_weight: float = setting(0.02, "The KL term's weight against the squared error.", ge=0)
    inputs: Literal["auto", "plain", "standardized"] = setting(
        "auto",
        "What the VAEs see. `standardized` (ours) takes away each view's mean colour and contrast. "
        "`auto` picks it where two views have clearly more in common that way.",
    )
    require_signal: Literal["auto", "always", "never"] = setting(
        "auto",
        "Train with λ = 0 if E is no more than chance. `auto` makes an exception of a file that "
        f"you name, and of a stage that you cut below {MIN_TARGET_STEPS} steps.",
    )
    basis: Literal["learnt", "aligned", "random"] = setting(
        "learnt",
        "E's singular vectors. `aligned` (ours) turns the second VAE's latents to match the "
        "first's. `random` is a control, which keeps only E's spectrum.",
    )
    spectrum_power: float = setting(
        1.0, "Ours: raise E's singular values to this power, and keep their sum.", gt=0, le=1
    )
    rank: int = setting(0, "Store E as factors of this rank. 0 keeps it whole.", ge=0)
