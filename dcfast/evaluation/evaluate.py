"""One evaluation, from the user's words to its stored result."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from dcfast.artifacts.files import stamp
from dcfast.config.loading import changed
from dcfast.config.parts import Feeding
from dcfast.engine.loggers import Logger, check_loggers, open_loggers
from dcfast.engine.settings import TrainSettings
from dcfast.engine.speed import check_speed
from dcfast.errors import UserError
from dcfast.evaluation.context import Evaluation, Paused
from dcfast.evaluation.detection.annotations import Benchmark
from dcfast.evaluation.encoders import EvalEncoder, open_eval_encoder
from dcfast.evaluation.finetune import evaluate_finetune
from dcfast.evaluation.knn import evaluate_knn
from dcfast.evaluation.labelled import Labelled, open_labelled
from dcfast.evaluation.linear import evaluate_linear
from dcfast.evaluation.results import result_id, save_result, scores_in_words
from dcfast.evaluation.settings import asked_size, check_flags, deciding_settings, evaluation_config
from dcfast.export.onnx_file import OnnxEncoder
from dcfast.loading import log_precision_for_depth
from dcfast.models.adapter import Adapted
from dcfast.pixels import encoder_format
from dcfast.runs.folder import lock_folder
from dcfast.runtime.imports import importing
from dcfast.runtime.launch import require_kernels
from dcfast.runtime.world import World
from dcfast.settings import DETECTORS, TRAINED_EVALUATIONS

log = logging.getLogger(__name__)


def _evaluate_detector(evaluation: Evaluation, data: Benchmark) -> dict[str, Any]:
    from dcfast.evaluation.detection.protocol import evaluate_detector

    return evaluate_detector(evaluation, data)


PROTOCOLS: dict[str, Callable[[Evaluation, Any], dict[str, Any]]] = {
    "knn": evaluate_knn,
    "linear": evaluate_linear,
    "finetune": evaluate_finetune,
    "detect": _evaluate_detector,
    "segment": _evaluate_detector,
}
FROZEN = ("knn", "linear")


def evaluate(
    task: str,
    source: str | os.PathLike[str] | nn.Module,
    flags: Mapping[str, Any],
    world: World,
    *,
    out: Path | None = None,
    held: Any = None,
    loggers: Sequence[Logger] = (),
) -> dict[str, Any] | None:
    """The result, or None where `run.stop_after_steps` paused the work."""
    check_flags(task, flags)
    size = asked_size(flags)
    if task in DETECTORS and isinstance(size, tuple):
        raise UserError(
            "A detector keeps each image's shape, so data.image_size is one number: the short side."
        )
    encoder = open_eval_encoder(source, image_size=size)
    if task not in FROZEN and isinstance(encoder.network, OnnxEncoder):
        raise UserError(f"{encoder.name} is an ONNX graph, which cannot be trained. Name its run.")
    if task not in FROZEN and isinstance(encoder.network, Adapted):
        log.info("This trains the backbone, and so leaves the adapter out.")
        encoder = encoder.without_adapter()
    data: Benchmark | Labelled
    if task in DETECTORS:
        with importing():  # torchvision takes a second, which the other tasks need not wait for.
            from dcfast.evaluation.detection import detector, protocol

        flags = {"data.image_size": detector.default_short_side(encoder), **flags}
        config = evaluation_config(task, encoder, flags)
        if config.data.root is None:
            raise UserError(f"{task} reads annotation files, so its data must be a path.")
        data = protocol.open_benchmark(task, config.data.root)
    else:
        config = evaluation_config(task, encoder, flags)
        other_root = "data.root" in flags and "data.classes" not in flags
        data = open_labelled(config.data, encoder.run, held, other_root=other_root, flagged=flags)
        data = data.with_share(config.eval.label_fraction, config.run.seed)
    learnt = data.train.split if isinstance(data, Benchmark) else data.train
    scored = data.test.split if isinstance(data, Benchmark) else data.test
    format = encoder_format(encoder.spec, learnt, config.data, learns=True, scored=scored)
    encoder = encoder.reading(format)
    config = config.with_format(encoder.spec.pixel_format)
    for pictures in (data.train, data.test) if isinstance(data, Benchmark) else ():
        pictures.split = pictures.split.with_format(encoder.spec.format)
    if task != "knn":
        batch_size = _fitting_batch_size(config.train, len(data.train), world)
        config = changed(config, {"train.batch_size": batch_size})
        check_speed(config.train, config.engine, world)
        check_loggers(config.run.loggers)
    if task not in FROZEN:
        log_precision_for_depth(Feeding.of(config))
    if task == "finetune" and config.engine.kernels == "triton":
        require_kernels("triton", world.device)
    if isinstance(data, Benchmark):
        detector.check_detector_memory(task, encoder, data, Feeding.of(config), world)

    folder, settings = out or encoder.results, deciding_settings(task, config)
    identity = result_id(task, encoder.digest, data.digest, settings)
    work = folder / "work" / f"{task}-{identity}"
    if task not in DETECTORS:
        log.info("Each image is %s.", config.encoder_spec.fit_in_words)
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(lock_folder(work))
        if world.is_main and task in TRAINED_EVALUATIONS:
            named = open_loggers(config.run.loggers, folder, settings | {"task": task}, loggers)
            loggers = stack.enter_context(named)
        world.barrier()
        evaluation = Evaluation(task, encoder, config, world, work, loggers)
        try:
            outcome = PROTOCOLS[task](evaluation, data)
        except Paused as pause:
            log.info("%s The same command resumes, without run.stop_after_steps.", pause)
            return None
        classifier = outcome.pop("classifier", None)
        if _was_chosen_by_labels(encoder):
            outcome["protocol"] += "; the run's training labels took part in choosing the adapter"
        result = {
            "task": task,
            "train_images": len(data.train),
            "data": str(config.data.root or "a Dataset"),
            **data.record,
            "encoder": encoder.name,
            "settings": settings,
            "world_size": world.size,
            "id": identity,
            **outcome,
        }
        if world.is_main:
            path = save_result(folder, result, classifier)
            log.info("%s, on %d images.", scores_in_words(result), result["images"])
            log.info("Protocol: %s. Scored on %s.", result["protocol"], result["scored_on"])
            log.info("The result is %s.", path)
            if classifier:
                log.info("The classifier is %s.", path.with_suffix(".safetensors"))
        world.barrier()
        if task in FROZEN:  # On every rank, since each node may have a disk of its own.
            shutil.rmtree(evaluation.work, ignore_errors=True)
    return json.loads(json.dumps(stamp("evaluation") | result))


def _was_chosen_by_labels(encoder: EvalEncoder) -> bool:
    has_adapter = isinstance(encoder.network, Adapted)
    record = encoder.run.read_record() if encoder.run and has_adapter else None
    return bool(record and record.adapter and record.adapter["used_labels"])


def _fitting_batch_size(train: TrainSettings, images: int, world: World) -> int:
    size = min(train.batch_size, images)
    if images < 2 or min(size, train.micro_batch_size or size) < world.size:
        raise UserError(
            f"A batch needs 2 images, and one for each of {world.size} ranks. There are {images} "
            f"to learn from, train.batch_size is {train.batch_size}, and "
            f"train.micro_batch_size is {train.micro_batch_size}."
        )
    if size < train.batch_size:
        log.info("There are only %d images to learn from, so a batch holds them all.", size)
    return size
