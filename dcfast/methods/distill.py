"""Distillation, which is ours and not the paper's: predict a frozen teacher's features.

The teacher sees each whole image once, before training, and every view is pulled towards that.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, TeacherSettings
from dcfast.models.backbone import Backbone
from dcfast.models.heads import MAX_WIDTH, projection_head
from dcfast.settings import setting

# The ridge weighs as much as this many images.
PRIOR_IMAGES = 300


class DistillSettings(TeacherSettings):
    name: Literal["distill"] = "distill"
    # Coloring would double the views and add a target stage, so it has to be asked for.
    coloring_weight = 0.0

    width: int = setting(
        1024, "The head's hidden width. Its output has the teacher's.", ge=2, le=MAX_WIDTH
    )
    layers: int = setting(1, "Its linear layers, with BatchNorm and ReLU between.", ge=1, le=8)

    @property
    def full_views(self) -> int:
        return 1


class Distill(Method):
    settings: DistillSettings
    fast_paths = True

    def build_head(self, encoder: Backbone) -> nn.Module:
        self.rows["teacher"] = self.run.teacher_features()
        hidden = self.settings.hidden_width or self.settings.width
        widths = {"hidden_width": hidden, "width": self.rows["teacher"].shape[1]}
        inputs = hidden if self.settings.layers > 1 else encoder.feature_width
        head = projection_head(encoder.feature_width, self.settings.model_copy(update=widths))
        # Nothing standardises this output, so it needs the bias that other heads leave out.
        head[-1] = nn.Linear(inputs, widths["width"])
        return head

    @torch.no_grad()
    def start_from(self, features: Tensor, indices: Tensor) -> None:
        """A linear head begins at its least-squares solution."""
        if self.settings.layers > 1:
            return
        centre, targets = features.mean(0), self.rows["teacher"][indices].double()
        centred = (features - centre).double()
        gram = centred.T @ centred
        gram.diagonal().add_(PRIOR_IMAGES * centred.square().mean() + 1e-12)
        weight = torch.linalg.solve(gram, centred.T @ targets).T
        layer = [*self.head.children()][-1]
        bias = targets.mean(0) - weight @ centre.double()
        layer.load_state_dict({"weight": weight, "bias": bias})

    def losses(self, outputs: Tensors) -> Tensors:
        errors = outputs["embeddings"].float() - outputs["teacher"].detach()[:, None]
        return {"distillation": self.mean_of_rows(errors.square().mean((1, 2)))}
