"""Runs, exported files and timm models, scored side by side on one set of images."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from dcfast.config.schema import DataSettings
from dcfast.errors import UserError
from dcfast.evaluation import knn
from dcfast.evaluation.encoders import EvalEncoder, open_eval_encoder
from dcfast.evaluation.evaluate import evaluate
from dcfast.evaluation.labelled import Labelled, open_labelled
from dcfast.evaluation.results import read_results, result_id
from dcfast.evaluation.settings import data_settings
from dcfast.models.custom import UnknownModule
from dcfast.models.sizes import as_size
from dcfast.reports.run_report import RunReport, Score, score_of
from dcfast.runtime.world import World
from dcfast_kernels.augment import Size
from dcfast_loaders import DataError, PixelFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SameImages:
    flags: dict[str, Any]
    """The settings that make any evaluation open `data`."""
    data: Labelled
    feeding: Mapping[str, Any]
    """The size at which every encoder is scored, with the first run's fit. It may be empty."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The bands and range that the first run was given, for encoders that know none."""

    @property
    def name(self) -> str:
        return Path(self.flags["data.root"]).absolute().name

    @property
    def image_size(self) -> Size | None:
        return as_size(self.feeding["data.image_size"]) if self.feeding else None

    def _is_fed_alike(self, settings: Mapping[str, Any]) -> bool:
        return all(settings.get(key) == value for key, value in self.feeding.items())

    def scores(self, source: str, run: RunReport | None, world: World) -> list[Score]:
        """The results that are stored for these images, with a new kNN if none is among them."""
        if run and not run.folder.is_finished():
            return []
        results = [*self._summary(run)] if run else []
        try:
            own = open_eval_encoder(source, image_size=self.image_size)
            format = own.spec.pixel_format
            reading = self.reading if format and format.is_ordinary else {}
            results += (r for r in self._stored(source, own) if _is_read_so(r, reading))
            # A stored score of central crops must not stand in for one of whole images.
            fit = self.feeding.get("data.fit", own.spec.fit)
            if not any(r["task"] == "knn" and r["settings"]["data.fit"] == fit for r in results):
                log.info("%s has no kNN result on these images, so it is scored now.", source)
                result = evaluate("knn", source, {**self.flags, **self.feeding, **reading}, world)
                assert result is not None
                results.insert(0, result)
        except UnknownModule:
            if run is None:
                raise
        return [score_of(result, result["scored_on"]) for result in results]

    def _summary(self, run: RunReport) -> Iterator[dict[str, Any]]:
        """A run scores the same images before and after training, and records which they are."""
        scores, record = run.folder.read_summary().get("knn"), run.folder.read_record()
        settings = _feeding(run.data.image_size, run.data)
        start_scores = record and record.start_scores
        is_own = start_scores and start_scores["data"] == self.data.digest
        if scores and is_own and self._is_fed_alike(settings):
            about = {"task": "knn", "source": "after training", "protocol": knn.PROTOCOL}
            yield scores | about | {"settings": settings}

    def _stored(self, source: str, own: EvalEncoder) -> Iterator[dict[str, Any]]:
        """A result's ID shows whether it is of these weights and these images."""
        images = self.data.digest

        @cache
        def weights(size: Size) -> str | None:
            """timm fits a transformer's position embeddings to the size, so they differ with it."""
            if own.run or size == (self.image_size or own.spec.image_size):
                return own.digest
            with suppress(UserError):
                return open_eval_encoder(source, image_size=size).digest
            return None

        for result in read_results(own.results):
            task, settings = result["task"], result["settings"]
            if "top1" not in result or not self._is_fed_alike(settings):
                continue
            encoder = weights(as_size(settings["data.image_size"]))
            if encoder and result["id"] == result_id(task, encoder, images, settings):
                yield result


def _is_read_so(result: Mapping[str, Any], reading: Mapping[str, Any]) -> bool:
    format = PixelFormat.from_record(result["settings"].get("pixel_format", {}))
    return all(
        getattr(format, key.removeprefix("data.")) == value for key, value in reading.items()
    )


def choose_images(
    runs: Sequence[RunReport], root: Path | None, image_size: Size | None
) -> SameImages:
    """The first run's images, cut as it cut them, or else all those at `root`."""
    own = runs[0].data if runs else None
    if not (place := root or (own and own.root)):
        raise UserError("There are no images to compare these on. Give some with --data.root.")
    reading = {}
    if own and place.absolute() == own.root:
        format = runs[0].feeding.spec.format
        reading = {
            f"data.{name}": getattr(format, name)
            for name in ("bands", "range")
            if getattr(own, name)
        }
    feeding = _feeding(image_size, own) if image_size else {}
    flags = {
        "data.root": str(place),
        "data.classes": "",
        "data.label_column": "",
        "data.hold_out": False,
        "eval.label_fraction": 1.0,
    }
    if own and (own.classes or own.label_column or own.hold_out):
        cut = flags | {
            "data.classes": str(own.classes or ""),
            "data.label_column": own.label_column or "",
            "data.hold_out": own.hold_out,
        }
        # The run's images may have moved to `root`, or those may be others altogether.
        with suppress(*((DataError,) if root else ())):
            data = open_labelled(data_settings(cut), runs[0].folder, other_root=False)
            if not root or data.transfer is False:
                return SameImages(cut, data, feeding, reading)
    data = open_labelled(data_settings(flags), None, other_root=False)
    return SameImages(flags, data, feeding, reading)


def _feeding(size: Size, own: DataSettings | None) -> dict[str, Any]:
    """This size with a run's fit, as a result's settings hold them: a pair is a list."""
    framing = own.framing if own else {}
    framing["image_size"] = size if isinstance(size, int) else list(size)
    return {f"data.{name}": value for name, value in framing.items()}
