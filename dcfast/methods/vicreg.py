"""VICReg (Bardes et al., 2022): views that agree, in columns that vary and are uncorrelated."""

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method
from dcfast_kernels import vicreg_loss


class Vicreg(Method):
    def losses(self, outputs: Tensors) -> Tensors:
        first, second = outputs["embeddings"].unbind(1)
        loss = vicreg_loss(
            first,
            second,
            invariance_weight=self.settings.invariance,
            variance_weight=self.settings.variance,
            covariance_weight=self.settings.covariance,
            group=self.world.group,
            row_counts=self.row_counts,
            backend=self.config.engine.kernels,
        )
        return {"vicreg": loss}
