"""Direct Coloring: pull the correlation matrix C of a tapped layer towards the target E."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator
from torch import Tensor, nn

from dcfast.engine.plan import cosine_fall
from dcfast.engine.task import Tensors
from dcfast.methods.method import RunContext
from dcfast.models.heads import MAX_WIDTH, HeadSettings, projection_head
from dcfast.settings import RUN, OptionalLocation, setting
from dcfast_kernels import ColoringTarget, coloring_loss


def _as_number(tap: int | str | None) -> int | str | None:
    """A flag gives text, which must mean the same run as a recipe's number."""
    return int(tap) if isinstance(tap, str) and tap.isdecimal() else tap


class ColoringSettings(HeadSettings):
    width: int = setting(2048, "The heads' output width, and E's.", RUN, ge=2, le=MAX_WIDTH)
    weight: float = setting(
        0.0,
        "λ, the weight of the coloring loss. 0 turns it off. Unset, the method's own.",
        derived=True,
        ge=0,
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


class Coloring(nn.Module):
    weight: Tensor

    def __init__(
        self, channels: int, target: ColoringTarget, settings: ColoringSettings, run: RunContext
    ) -> None:
        super().__init__()
        # A head for each view. Half of E's energy is antisymmetric, because two VAEs order their
        # latents differently, and one shared head could only make a nearly symmetric C.
        self.heads = nn.ModuleList(
            projection_head(channels, settings) for _ in range(settings.view_count)
        )
        # The target stage withholds an E that is noise. The loss is then logged, and not learnt.
        self._peak_weight = 0.0 if target.provenance.get("withheld") else settings.weight
        self.register_buffer("weight", torch.tensor(self._peak_weight), persistent=False)
        self._target, self._settings, self._run = target.to(run.world.device), settings, run

    def forward(self, tapped: Sequence[Tensor]) -> Tensors:
        colored = [head(tapped[view]) for view, head in enumerate(self.heads)]
        return {"colored": torch.stack(colored, dim=1)}

    def loss(self, outputs: Tensors) -> Tensor:
        views = outputs["colored"].unbind(1)
        return coloring_loss(*views, target=self._target, **self._run.loss_options)

    def begin_step(self, progress: float) -> None:
        if self._settings.decay:
            self.weight.fill_(self._peak_weight * cosine_fall(progress))
