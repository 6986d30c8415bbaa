"""How long a run will take, from one small batch through each network."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from dcfast.adapting.fit import SAMPLE
from dcfast.config.schema import AdapterSettings
from dcfast.engine.speed import resolve_precision
from dcfast.pretraining.rivals import seconds_per_image
from dcfast.pretraining.scores import RunScores
from dcfast.runs.encoder_file import StoredEncoder

log = logging.getLogger(__name__)

# A backward pass costs two forward ones, and the views and the update about one more.
STEP_IN_FORWARD_PASSES = 4


def log_expected_time(
    scores: RunScores, teachers: Sequence[StoredEncoder], adapter: AdapterSettings
) -> None:
    """It leaves out the time to read the images."""
    feeding, world = scores.feeding, scores.world
    images, spec, train = len(scores.data.train), feeding.spec, feeding.train
    precision = resolve_precision(train.precision, world.device)
    scorings = 1 + bool(train.epochs)
    scored = (images + len(scores.data.val or ())) * scores.is_wanted
    step = 1 + (STEP_IN_FORWARD_PASSES - 1) * (1 - train.frozen_stages)
    passes = scorings * scored + step * train.epochs * feeding.view_count * images
    if adapter.rank:
        solved = min(images, adapter.images)
        # Solving, the targets and the scores share one pass over the plain images.
        first = images if train.epochs else solved
        unscored = 0 if scores.is_wanted else first + (scorings - 1) * solved
        passes += unscored + scorings * 2 * min(solved, SAMPLE)

    own = passes * seconds_per_image(StoredEncoder(spec.build(), spec), precision, world.device)
    teaching = images * sum(seconds_per_image(each, precision, world.device) for each in teachers)
    for rival in scores.rivals.values():
        is_cached = any(rival.encoder is teacher for teacher in teachers)
        own += (scored - images * is_cached) * rival.cost["milliseconds"] / 1000
    total, part = (
        timedelta(seconds=round(each / world.size)) for each in (own + teaching, teaching)
    )
    log.info("Expect this run to take about %s.", total)
    if part:
        log.info("Of that, %s is the teacher's pass, which skips images that it knows.", part)
