"""VICReg (Bardes et al., 2022): views that agree, in columns that vary and are uncorrelated."""

from functools import partial
from typing import Literal

from dcfast.engine.task import Tensors
from dcfast.methods.method import ManyViewSettings, Method, mean_over_pairs
from dcfast.settings import setting
from dcfast_kernels import vicreg_loss


class VicregSettings(ManyViewSettings):
    name: Literal["vicreg"] = "vicreg"
    coloring_weight = 4e-5

    invariance: float = setting(25.0, "The weight of the views' squared distance.", ge=0)
    variance: float = setting(25.0, "The weight of the hinge on each column's spread.", ge=0)
    covariance: float = setting(1.0, "The weight of the off-diagonal covariances.", ge=0)

    @property
    def loss_scale(self) -> float:
        return 0.1


class Vicreg(Method):
    settings: VicregSettings
    fast_paths = True

    def losses(self, outputs: Tensors) -> Tensors:
        loss = partial(
            vicreg_loss,
            invariance_weight=self.settings.invariance,
            variance_weight=self.settings.variance,
            covariance_weight=self.settings.covariance,
            **self.run.loss_options,
        )
        return {"vicreg": mean_over_pairs(loss, outputs["embeddings"], self.settings.pairs)}
