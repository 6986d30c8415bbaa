"""How long a run will take, from one small batch through each network."""

import logging
import time
from datetime import timedelta

import torch

from dcfast.config.parts import Feeding
from dcfast.engine.speed import Autocast, resolve_precision
from dcfast.models.sizes import area
from dcfast.pretraining.scores import RunScores
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runtime.world import World
from dcfast_kernels.augment import sides

log = logging.getLogger(__name__)

TIMED_IMAGES = 16
# A backward pass costs two forward ones, and the views and the update about one more.
STEP_IN_FORWARD_PASSES = 4


def log_expected_time(
    feeding: Feeding, teacher: StoredEncoder | None, scores: RunScores, world: World
) -> None:
    """It leaves out the time to read the images."""
    images, spec = len(scores.data.train), feeding.spec
    precision = resolve_precision(feeding.train.precision, world.device)
    # The scores see every image before and after, and again if the start knows a larger size.
    scorings = 2 + area(scores.own_size or 0) / area(spec.image_size)
    passes = scorings * (images + len(scores.data.val or ())) * scores.is_wanted
    passes += STEP_IN_FORWARD_PASSES * feeding.train.epochs * feeding.view_count * images

    def duration(encoder: StoredEncoder, count: float) -> timedelta:
        seconds = count * _seconds_per_image(encoder, precision, world.device) / world.size
        return timedelta(seconds=round(seconds))

    own = duration(StoredEncoder(spec.build(), spec, step=0, total_steps=0), passes)
    teaching = duration(teacher, images) if teacher else timedelta()
    log.info("Expect this run to take about %s.", own + teaching)
    if teaching:
        log.info("Of that, %s is the teacher's pass, which skips images that it knows.", teaching)


@torch.no_grad()
def _seconds_per_image(encoder: StoredEncoder, precision: str, device: torch.device) -> float:
    network = Autocast(encoder.network, device, precision).to(device).eval()
    count = TIMED_IMAGES * (1 if device.type == "cpu" else 8)
    batch = torch.zeros(
        count, *sides(encoder.spec.image_size), encoder.spec.channels, device=device
    )
    times = []
    for _ in range(4):  # The first call prepares its kernels, and others may be interrupted.
        started = time.monotonic()
        network(batch.permute(0, 3, 1, 2)).cpu()
        times.append(time.monotonic() - started)
    network.cpu()
    return min(times) / count
