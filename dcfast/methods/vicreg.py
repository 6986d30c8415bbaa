"""VICReg (Bardes et al., 2022): views that agree, in columns that vary and are uncorrelated."""

from typing import Literal

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method, MethodSettings
from dcfast.settings import setting
from dcfast_kernels import vicreg_loss


class VicregSettings(MethodSettings):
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
        first, second = outputs["embeddings"].unbind(1)
        loss = vicreg_loss(
            first,
            second,
            invariance_weight=self.settings.invariance,
            variance_weight=self.settings.variance,
            covariance_weight=self.settings.covariance,
            **self.run.loss_options,
        )
        return {"vicreg": loss}
