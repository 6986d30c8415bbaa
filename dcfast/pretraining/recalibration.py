"""BatchNorm's statistics taken again, from images as the encoder will see them in use.

Training leaves those of its views, which are cropped, jittered and perhaps smaller.
"""

from copy import deepcopy

import numpy as np
import torch

from dcfast.config.parts import Feeding
from dcfast.engine.batchnorm import batch_norms
from dcfast.evaluation.features import PIXELS_PER_BATCH
from dcfast.models.backbone import Backbone
from dcfast.models.sizes import area
from dcfast_loaders import Split, plain_batches

IMAGES = 2048


def recalibrated(
    encoder: Backbone, feeding: Feeding, split: Split, device: torch.device
) -> Backbone:
    """A copy on the CPU. Every rank reads the same sample, and so gets the same statistics."""
    spec, train = feeding.spec, feeding.train
    sample = np.random.RandomState(feeding.seed).permutation(len(split))[:IMAGES]
    fitting = max(2, PIXELS_PER_BATCH // area(spec.image_size))
    batch_size = min(train.micro_batch_size or train.batch_size, fitting, len(sample))
    batches = plain_batches(
        # Each batch counts alike, so a short one is left out.
        split.subset(sample[: len(sample) // batch_size * batch_size]).with_format(spec.format),
        **vars(spec.preprocessing),
        batch_size=batch_size,
        device=device,
        workers=feeding.workers,
    )
    # Unreadable images may leave a batch a single row, which BatchNorm refuses.
    images = (batch.views[0] for batch in batches if len(batch.indices) > 1)
    copy = deepcopy(encoder).to(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(feeding.seed)  # For dropout.
        torch.optim.swa_utils.update_bn(images, copy)
    for new, old in zip(batch_norms(copy), batch_norms(encoder), strict=True):
        if not new.num_batches_tracked:  # A user's module may keep its norms in eval mode.
            new.load_state_dict(old.state_dict())
    return copy.cpu().eval()
