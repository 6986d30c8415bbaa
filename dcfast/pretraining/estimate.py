"""How long a run will take, from one small batch through each network."""

import logging
from datetime import timedelta

from dcfast.config.parts import Feeding
from dcfast.engine.speed import resolve_precision
from dcfast.models.sizes import area
from dcfast.pretraining.rivals import seconds_per_image
from dcfast.pretraining.scores import RunScores
from dcfast.runs.encoder_file import StoredEncoder
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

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
    scored = (images + len(scores.data.val or ())) * scores.is_wanted
    passes = scorings * scored
    passes += STEP_IN_FORWARD_PASSES * feeding.train.epochs * feeding.view_count * images

    def duration(encoder: StoredEncoder, count: float) -> timedelta:
        seconds = count * seconds_per_image(encoder, precision, world.device) / world.size
        return timedelta(seconds=round(seconds))

    own = duration(StoredEncoder(spec.build(), spec), passes)
    teaching = duration(teacher, images) if teacher else timedelta()
    for rival in scores.rivals.values():
        own += duration(rival.encoder, scored - images if rival.encoder is teacher else scored)
    log.info("Expect this run to take about %s.", own + teaching)
    if teaching:
        log.info("Of that, %s is the teacher's pass, which skips images that it knows.", teaching)
