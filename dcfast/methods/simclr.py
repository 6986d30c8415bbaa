"""SimCLR (Chen et al., 2020): pick out an image's other view among all views in the batch."""

import torch
import torch.nn.functional as F

from dcfast.engine.task import Tensors
from dcfast.methods.method import Method


class Simclr(Method):
    def losses(self, outputs: Tensors) -> Tensors:
        world, batch_size = self.world, self.config.train.batch_size
        own = F.normalize(outputs["embeddings"].float(), dim=2)
        candidates = world.whole_batch(own, batch_size).flatten(0, 1)
        logits = own.flatten(0, 1) @ candidates.T / self.settings.temperature
        places = torch.arange(2 * batch_size, device=own.device).view(-1, 2)
        places = places[world.rank :: world.size]
        logits = logits.scatter(1, places.reshape(-1, 1), -torch.inf)
        errors = F.cross_entropy(logits, places.flip(1).flatten(), reduction="none")
        return {"contrast": world.mean_of_rows(errors)}
