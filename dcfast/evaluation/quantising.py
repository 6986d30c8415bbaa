"""`dcfast export --int8`: calibrating on a user's images, and scoring before and after."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dcfast.errors import UserError
from dcfast.evaluation.accuracy import Predictions
from dcfast.evaluation.encoders import EvalEncoder
from dcfast.evaluation.features import extract_features, image_batches
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import Labelled, open_labelled
from dcfast.evaluation.settings import evaluation_config
from dcfast.export.classifier_file import Classifier
from dcfast.export.int8 import quantised
from dcfast.export.onnx_file import OnnxEncoder
from dcfast.export.stock_models import Source
from dcfast.pixels import fixed_spec
from dcfast.runs.folder import RunFolder
from dcfast.runtime.world import World

log = logging.getLogger(__name__)

CALIBRATION_IMAGES = 256
MOST_SCORED_IMAGES = 5000
MOST_POINTS_LOST = 1.0


class CheckedInt8:
    """Turns a graph into int8, or refuses to. The images are opened first, as they may not do."""

    def __init__(self, source: Source, path: Path, root: Path | None) -> None:
        self._classes = source.classes if isinstance(source, Classifier) else None
        # A classifier lies in its run's folder `eval`.
        folder = RunFolder(path.absolute().parent.parent if self._classes else path)
        run = folder if folder.record.is_file() else None
        encoder = EvalEncoder(str(path), source.adapted, source.spec, "", path, run)
        flags = {"data.root": str(root)} if root else {}
        settings = evaluation_config("knn", encoder, flags).data
        data = open_labelled(settings, run, other_root=bool(root))
        if self._classes and (unknown := sorted({*data.classes} - {*self._classes})):
            raise UserError(f"{path} has no class '{unknown[0]}', so these images cannot score it.")
        self._spec = fixed_spec(source.spec, data.train, settings, str(path))
        train, test = (split.sample(MOST_SCORED_IMAGES) for split in (data.train, data.test))
        self._data = Labelled(train, test, data.classes)

    def __call__(self, model: Any) -> Any:
        train = self._data.train
        chosen = np.random.RandomState(0).permutation(len(train))[:CALIBRATION_IMAGES]
        batches = image_batches(
            self._spec, train, chosen, torch.device("cpu"), workers=None, bar="calibrating"
        )
        log.info("Scoring the graph in fp32.")
        before = self._score(model)
        log.info("Calibrating it on %d images.", len(chosen))
        small = quantised(model, (images for _, images in batches))
        log.info("Scoring it in int8.")
        after = self._score(small)
        scores = (
            f"{'top-1' if self._classes else 'kNN'} accuracy on {len(before):,} images is "
            f"{before.top1:.2f} in fp32 and {after.top1:.2f} in int8"
        )
        if round(before.top1 - after.top1, 6) > MOST_POINTS_LOST:
            raise UserError(
                f"The {scores}. That loses more than a point, so nothing is written. "
                "Export it without --int8."
            )
        sizes = model.ByteSize() / 1e6, small.ByteSize() / 1e6
        log.info("The %s. The graph goes from %.1f MB to %.1f.", scores, *sizes)
        return small

    def _score(self, model: Any) -> Predictions:
        graph, data, world = OnnxEncoder(model.SerializeToString()), self._data, World()
        queries = extract_features(graph, self._spec, data.test, world)
        if not len(queries):
            raise UserError(f"None of the images in {data.test.path} can be read.")
        if self._classes is None:
            bank = extract_features(graph, self._spec, data.train, world)
            return knn_predictions(bank, queries, data, world)
        places = {name: place for place, name in enumerate(self._classes)}
        labels = torch.tensor([places[name] for name in data.classes])[queries.labels(data.test)]
        return Predictions.from_scores([(queries.values, labels)], world)
