"""Training a detector, and scoring each test picture once. Workers read the pictures."""

import logging
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

from dcfast.config.parts import Feeding
from dcfast.engine.task import Task, Tensors
from dcfast.errors import UserError
from dcfast.evaluation.context import Evaluation
from dcfast.evaluation.detection.annotations import Benchmark, Detections, Pictures
from dcfast.evaluation.detection.coco import (
    decode_masks,
    encode_masks,
    open_coco,
    require_pycocotools,
)
from dcfast.evaluation.detection.detector import build_detector
from dcfast.evaluation.detection.voc import open_voc
from dcfast.runtime.console import track
from dcfast.runtime.world import World, derive_seed
from dcfast_kernels.augment import sides
from dcfast_loaders import (
    BadImageError,
    default_workers,
    epoch_order,
    parallel_map,
    read_or_replace,
)

Sample = dict[str, NDArray[Any]]
"""`image`, and the targets by torchvision's names."""

log = logging.getLogger(__name__)

WARMUP_STEPS = 1000
DETECTORS = {"detect": "Faster R-CNN", "segment": "Mask R-CNN"}


class TrainingBatches:
    def __init__(self, pictures: Pictures, feeding: Feeding, world: World) -> None:
        self._pictures, self._feeding, self._world = pictures, feeding, world
        self.steps_per_epoch = len(pictures) // feeding.train.batch_size

    def epoch(self, epoch: int, start_step: int = 0) -> Iterator[list[Sample]]:
        world, size = self._world, self._feeding.train.batch_size
        order = epoch_order(len(self._pictures), self._feeding.seed, epoch)
        steps = order[: self.steps_per_epoch * size].reshape(-1, size)
        steps = steps[start_step:, world.rank :: world.size]
        # A worker is forked for each epoch, which one of a single step would not repay.
        workers = min(_workers(self._feeding), steps.shape[1]) if len(steps) > 1 else 0
        per_task = -(-steps.shape[1] // max(1, workers))
        read = partial(self._read, epoch)
        with closing(parallel_map(read, steps.ravel().tolist(), workers, per_task)) as samples:
            while batch := list(islice(samples, steps.shape[1])):
                for _, faults in batch:
                    self._pictures.split.report(faults)
                yield [sample for sample, _ in batch]

    def _read(self, epoch: int, asked: int) -> tuple[Sample, dict[int, str]]:
        pictures, seed = self._pictures, self._feeding.seed
        faults: dict[int, str] = {}
        index, image = read_or_replace(pictures.pixels, asked, len(pictures), seed, epoch, faults)
        picture = pictures.items[index]
        # torchvision keeps class 0 for the background.
        sample: Sample = {"image": image, "boxes": picture.boxes, "labels": picture.labels + 1}
        if picture.masks:
            sample["masks"] = decode_masks(picture)
        if derive_seed(seed, "flip", epoch, asked) % 2:
            sample = mirrored(sample)
        return {**sample, "boxes": sample["boxes"].astype(np.float32)}, faults


def mirrored(sample: Sample) -> Sample:
    left, top, right, bottom = sample["boxes"].T
    width = sample["image"].shape[2]
    maps: Sample = {
        name: sample[name][..., ::-1].copy() for name in ("image", "masks") if name in sample
    }
    return {**sample, **maps, "boxes": np.stack([width - right, top, width - left, bottom], 1)}


def readable_images(
    pictures: Pictures, share: range, feeding: Feeding
) -> Iterator[tuple[int, NDArray[Any]]]:
    """The pictures at these positions, less those that cannot be read, which are named."""

    def read(index: int) -> NDArray[Any] | str:
        try:
            return pictures.pixels(index)
        except BadImageError as error:
            return str(error)

    # Detecting takes far longer than decoding, so one worker keeps ahead.
    with closing(parallel_map(read, list(share), min(1, _workers(feeding)), 1)) as images:
        for index, image in zip(share, images, strict=True):
            if isinstance(image, str):
                pictures.split.report({index: image})
            else:
                yield index, image


def _workers(feeding: Feeding) -> int:
    return default_workers() if feeding.workers is None else feeding.workers


class DetectorTraining(Task):
    def __init__(self, detector: nn.Module, world: World) -> None:
        super().__init__()
        self.detector, self._world = detector, world

    def inputs(self, batch: list[Sample], step: int) -> list[Any]:
        device = self._world.device
        images = [_as_input(sample["image"], device) for sample in batch]
        targets = [
            {k: torch.from_numpy(v).to(device) for k, v in sample.items() if k != "image"}
            for sample in batch
        ]
        return [images, targets]

    def forward(self, images: list[Tensor], targets: list[Tensors]) -> Tensors:
        # torchvision gives means. A row for each image weighs unequal shares rightly.
        terms = self.detector(images, targets)
        return {k.removeprefix("loss_"): v.float().repeat(len(images)) for k, v in terms.items()}

    def losses(self, outputs: Tensors) -> Tensors:
        terms = {name: self._world.mean_of_rows(rows) for name, rows in outputs.items()}
        return {"loss": torch.stack(list(terms.values())).sum(), **terms}


def open_benchmark(task: str, root: Path) -> Benchmark:
    if task == "detect":
        return open_voc(root)
    require_pycocotools()
    return open_coco(root)


def evaluate_detector(evaluation: Evaluation, data: Benchmark) -> dict[str, Any]:
    config, world = evaluation.config, evaluation.world
    short_side = min(sides(config.data.image_size))
    torch.manual_seed(config.run.seed)
    detector = build_detector(evaluation.task, evaluation.encoder, len(data.classes), short_side)
    batches = TrainingBatches(data.train, evaluation.feeding, world)
    # The loop may shard or wrap what it trains, so the original is the one that is scored.
    task = DetectorTraining(deepcopy(detector), world)
    weights = evaluation.train(task, batches, warmup_steps=WARMUP_STEPS)
    DetectorTraining(detector, world).load_state_dict(weights)

    log.info("Detecting objects in %d images.", len(data.test))
    found = _from_all_ranks(list(_detect(detector, data.test, evaluation)), world)
    if not found:
        raise UserError(f"None of the images in {data.test.split.path} can be read.")
    pictures = [data.test.items[index] for index, _ in found]
    return {
        "protocol": (
            f"torchvision's {DETECTORS[evaluation.task]} with a feature pyramid: "
            f"{evaluation.total_steps(batches)} steps of {config.train.batch_size} images, "
            f"short side {short_side}"
        ),
        **data.score(pictures, [seen for _, seen in found]),
        "images": len(found),
    }


@torch.no_grad()
def _detect(
    detector: nn.Module, test: Pictures, evaluation: Evaluation
) -> Iterator[tuple[int, Detections]]:
    """One image at a time: padding to its neighbours' size would change what is found in it."""
    world = evaluation.world
    detector.to(world.device).eval()
    share = range(world.rank, len(test), world.size)
    for index, image in track(
        readable_images(test, share, evaluation.feeding), "detect", len(share)
    ):
        (seen,) = detector([_as_input(image, world.device)])
        masks = encode_masks((seen["masks"][:, 0] > 0.5).cpu().numpy()) if "masks" in seen else None
        boxes, labels, scores = (seen[name].cpu().numpy() for name in ("boxes", "labels", "scores"))
        yield index, Detections(boxes, labels - 1, scores, masks)


def _from_all_ranks(
    found: list[tuple[int, Detections]], world: World
) -> list[tuple[int, Detections]]:
    shares: list[Any] = [found] * world.size
    if world.size > 1:
        dist.all_gather_object(shares, found)
    return sorted((pair for share in shares for pair in share), key=lambda pair: pair[0])


def _as_input(image: NDArray[Any], device: torch.device) -> Tensor:
    """From 0 to 1, which deep pixels already are."""
    pixels = torch.from_numpy(image).to(device)
    return pixels if pixels.is_floating_point() else pixels / 255
