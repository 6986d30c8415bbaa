"""Direct Coloring: pull the correlation matrix C of a tapped layer towards the target E."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from dcfast.engine.plan import cosine_fall
from dcfast.engine.task import Tensors
from dcfast.methods.method import MethodSettings, RunContext
from dcfast.models.heads import MAX_WIDTH, HeadSettings, projection_head
from dcfast.settings import RUN, OptionalLocation, setting
from dcfast_kernels import ColoringTarget, coloring_loss

# Every method's λ is for `small_cpu` on CIFAR-10: heads of this width, and a first coloring loss
# of this much for each entry of C.
TUNED_WIDTH, TUNED_LOSS = 512, 0.122
# Measured there with untrained heads, and about the same from 128 to 4096 wide: the mean square of
# C's entries, and the gradient that each sends to the encoder, beside a cross-correlation's.
FIRST_SQUARE = {"cross": 0.013, "auto": 0.07}
FIRST_GRADIENT = {"cross": 1.0, "auto": 2.3}


def _as_number(tap: int | str | None) -> int | str | None:
    """A flag gives text, which must mean the same run as a recipe's number."""
    return int(tap) if isinstance(tap, str) and tap.isdecimal() else tap


class ColoringSettings(HeadSettings):
    width: int = setting(2048, "The heads' output width, and E's.", RUN, ge=2, le=MAX_WIDTH)
    weight: float = setting(
        0.0,
        "λ, the weight of the coloring loss. 0 turns it off. Unset, the method's own, scaled.",
        derived=True,
        ge=0,
    )
    scale_weight: bool = setting(
        True,
        "Scale `weight` to the heads' widths and to E, so that coloring keeps its share. Unset, "
        "only a `weight` that you did not give is scaled.",
        derived=True,
    )
    decay: bool = setting(False, "Ours, not the paper's: λ falls to 0 on a cosine.")
    tap: Annotated[int | str | None, AfterValidator(_as_number)] = setting(
        None,
        "A layer number or a module name. Unset, the first convolution of a ResNet's last block, "
        "or another encoder's last layer but one.",
        RUN,
    )
    correlation: Literal["cross", "auto"] = setting(
        "cross", "C and E correlate two views, or one view with itself.", RUN
    )
    target: OptionalLocation = setting(
        None, "A target file. Unset, the run builds one.", resumable=True
    )

    @property
    def view_count(self) -> int:
        return 2 if self.correlation == "cross" else 1

    def for_method(self, method: MethodSettings) -> Self:
        """These settings, with the method's λ unless one was given."""
        is_given = "weight" in self.model_fields_set and self.weight > 0
        return self.with_derived(weight=method.coloring_weight, scale_weight=not is_given)


def weight_in_use(
    settings: ColoringSettings, method: MethodSettings, target: ColoringTarget
) -> float:
    """λ before any decay. It follows from the settings and E alone, so it needs no storing."""
    if target.provenance.get("withheld"):  # E is noise. The loss is then logged, and not learnt.
        return 0.0
    if not settings.scale_weight:
        return settings.weight
    # C starts unrelated to E, so the first loss is ‖E‖² + ‖C‖².
    loss = float(target.operands[2]) / settings.width**2 + FIRST_SQUARE[settings.correlation]
    # The first gradient comes from ‖C‖² and does not shrink with E. A λ that rose to make up for a
    # weak E would do the harm that a large one did in the study, whatever the target.
    per_entry = max(loss / TUNED_LOSS, FIRST_GRADIENT[settings.correlation])
    growth = per_entry * (settings.width / TUNED_WIDTH) ** 2
    # Rounded, since the last bits of ‖E‖² depend on the processor.
    return float(f"{settings.weight * method.relative_loss / growth:.3g}")


class Coloring(nn.Module):
    weight: Tensor

    def __init__(
        self,
        channels: int,
        target: ColoringTarget,
        settings: ColoringSettings,
        method: MethodSettings,
        run: RunContext,
    ) -> None:
        super().__init__()
        # A head for each view. Half of E's energy is antisymmetric, because two VAEs order their
        # latents differently, and one shared head could only make a nearly symmetric C.
        self.heads = nn.ModuleList(
            projection_head(channels, settings) for _ in range(settings.view_count)
        )
        self.peak_weight = weight_in_use(settings, method, target)
        self.register_buffer("weight", torch.tensor(self.peak_weight), persistent=False)
        self._target, self._settings, self._run = target.to(run.world.device), settings, run

    def forward(self, tapped: Sequence[Tensor]) -> Tensors:
        colored = [head(tapped[view]) for view, head in enumerate(self.heads)]
        return {"colored": torch.stack(colored, dim=1)}

    def loss(self, outputs: Tensors) -> Tensor:
        views = outputs["colored"].unbind(1)
        return coloring_loss(*views, target=self._target, **self._run.loss_options)

    def begin_step(self, progress: float) -> None:
        if self._settings.decay:
            self.weight.fill_(self.peak_weight * cosine_fall(progress))
