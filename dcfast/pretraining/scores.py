"""The kNN scores before and after a run, as entries of its summary."""

import logging
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from dcfast.artifacts.atomic import write_json
from dcfast.artifacts.run_folder import RunFolder
from dcfast.config import Config
from dcfast.data import view_specs
from dcfast.engine.batchnorm import batch_norms
from dcfast.evaluation.knn import knn_top1
from dcfast.models.backbone import Backbone
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_loaders import Dataset, Split, make_loader

log = logging.getLogger(__name__)

CALIBRATION_IMAGES, CALIBRATION_BATCH = 1024, 128


@dataclass(frozen=True)
class RunScores:
    config: Config
    spec: EncoderSpec
    data: Dataset
    folder: RunFolder
    world: World

    def before_training(self, encoder: Backbone) -> dict[str, Any]:
        """Kept in the run's record, since on ImageNet it takes minutes that a resume can spare."""
        record = self.folder.read_record()
        self.world.barrier()
        if record.get("baseline") is None:
            if self.config.eval.knn and len(self.data.classes) >= 2:
                encoder = calibrated(encoder, self.config, self.data.train, self.world.device)
            record["baseline"] = self._knn(encoder, "before training")
            if self.world.is_main:
                write_json(self.folder.record, record)
        return {"knn_top1_untrained": record["baseline"]}

    def after_training(self, encoder: Backbone) -> dict[str, Any]:
        return {"knn_top1": self._knn(encoder, "after training")}

    def _knn(self, encoder: Backbone, when: str) -> float | None:
        if not self.config.eval.knn:
            return None
        workers = self.config.data.workers
        score = knn_top1(encoder, self.spec, self.data, self.world, workers=workers)
        if score is None:
            log.info("kNN %s is skipped: the images are not in two classes or more.", when)
        else:
            log.info("kNN %s: %.2f%%", when, score)
        return score


def calibrated(encoder: Backbone, config: Config, split: Split, device: torch.device) -> Backbone:
    """A copy of a new encoder whose BatchNorm has the statistics of the run's own views.

    Training gathers these even at a learning rate of zero, and they alone can add 25 points of
    kNN. Every rank reads the same sample, so the baseline does not depend on their number.
    """
    if config.model.weights or not batch_norms(encoder):
        return encoder
    sample = np.random.RandomState(0).permutation(len(split))[:CALIBRATION_IMAGES]
    batch_size = min(config.train.micro_batch_size or config.train.batch_size, CALIBRATION_BATCH)
    loader = make_loader(
        "folder",
        split.subset(np.sort(sample)),
        view_specs(config, config.view_count),
        batch_size=batch_size,
        seed=config.run.seed,
        mean=config.data.mean,
        std=config.data.std,
        device=device,
        workers=config.data.workers,
    )
    with loader, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(config.run.seed)
        copy = deepcopy(encoder).to(device)
        update_bn((view for batch in loader.epoch(0) for view in batch.views), copy)
    return copy
