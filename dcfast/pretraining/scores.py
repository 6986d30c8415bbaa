"""The kNN scores before and after a run, as entries of its summary."""

import logging
from dataclasses import dataclass
from typing import Any

from dcfast.artifacts.atomic import write_json
from dcfast.artifacts.run_folder import RunFolder
from dcfast.config import Config
from dcfast.evaluation.knn import knn_top1
from dcfast.models.backbone import Backbone
from dcfast.models.spec import EncoderSpec
from dcfast.runtime.world import World
from dcfast_loaders import Dataset

log = logging.getLogger(__name__)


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
        if record.get("knn_top1_untrained") is None:
            record["knn_top1_untrained"] = self._knn(encoder, "before training")
            if self.world.is_main:
                write_json(self.folder.record, record)
        return {"knn_top1_untrained": record["knn_top1_untrained"]}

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
