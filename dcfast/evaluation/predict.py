"""`dcfast predict`: a classifier's label for each image, as a CSV file."""

import csv
import io
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dcfast.artifacts.files import write_bytes
from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.evaluation.features import feature_batches, rank_share
from dcfast.export.classifier_file import Classifier, load_classifier
from dcfast.pixels import fixed_spec
from dcfast.runs.folder import prepare_output
from dcfast.runtime.world import World
from dcfast_loaders import Split, open_images

log = logging.getLogger(__name__)

# What a spreadsheet would run. A signed number, such as the class -1, is only a number.
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@]")


def predict_images(
    source: Path, images: Path, out: Path, settings: DataSettings, world: World, *, force: bool
) -> None:
    classifier, split = load_classifier(source), open_images(images)
    prepare_output(out, force=force, inputs=[source, images])
    spec = fixed_spec(classifier.spec, split, settings, str(source))
    found = _classify(replace(classifier, spec=spec), split, world)
    if not len(found):
        raise UserError(f"None of the images in {split.path} can be read.")
    if not found.isfinite().all():
        raise UserError(f"{source} gives scores that are not finite.")
    if world.is_main:
        rows = (
            (split.names[int(index)], classifier.classes[int(label)], confidence)
            for index, label, confidence in found.tolist()
        )
        write_bytes(out, _as_csv(rows))
    log.info("Wrote the labels of %d images to %s.", len(found), out)


def _classify(classifier: Classifier, split: Split, world: World) -> Tensor:
    """Each readable image's position, class and confidence, from every rank and in order."""
    rows = [torch.empty(0, 3, dtype=torch.float64)]
    share = rank_share(len(split), world)
    for batch in feature_batches(classifier.network, classifier.spec, split, share, world.device):
        scores = batch.values.double()
        rows.append(torch.stack([batch.indices, scores.argmax(1), scores.softmax(1).amax(1)], 1))
    found = world.all_gather_rows(torch.cat(rows))
    return found[found[:, 0].argsort()]


def _as_csv(rows: Iterable[tuple[str, str, float]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "label", "confidence"])
    for path, label, confidence in rows:
        # Unlike an apostrophe, "./" leaves a path that still opens.
        path = f"./{path}" if FORMULA.match(path) else path
        writer.writerow([path, f"'{label}" if FORMULA.match(label) else label, f"{confidence:.6f}"])
    # A file name that is not UTF-8 keeps its own bytes, for the same reason.
    return text.getvalue().encode(errors="surrogateescape")
