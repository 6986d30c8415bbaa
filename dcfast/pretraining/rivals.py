"""The encoders that a user already has besides a run's start, and what each costs to run."""

import logging
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dcfast.engine.speed import Autocast, resolve_precision
from dcfast.errors import UserError
from dcfast.models.adapter import with_adapter
from dcfast.models.sizes import USUAL_SIZE, area, is_built_for_a_size, shaped_like
from dcfast.models.spec import SMALL_NETS
from dcfast.pretraining import given_module
from dcfast.pretraining.initial_weights import InitialWeights
from dcfast.pretraining.resolve import ResolvedRun
from dcfast.pretraining.teacher import beside_student, open_teacher, teacher_sources
from dcfast.runs.comparison import TEACHERS
from dcfast.runs.encoder_file import StoredEncoder, load_encoder_file
from dcfast.runs.folder import RunFolder
from dcfast.runs.foreign.cards import timm_card
from dcfast.runs.weights import configured_card, is_on_disk, is_plain_state_dict, open_weights
from dcfast.runtime.world import World
from dcfast.settings import weights_source
from dcfast_kernels.augment import Size, sides

log = logging.getLogger(__name__)

TIMED_IMAGES = {"cpu": 4, "cuda": 128}
# A teacher that the run shows this share of its usual pixels is not run again on larger images.
ENOUGH_PIXELS = 0.75
# Nor is any on a CPU for more training images than this, where that would take many minutes.
MOST_IMAGES_ON_A_CPU = 3000


@dataclass(frozen=True)
class Rival:
    encoder: StoredEncoder
    cost: dict[str, Any]


def open_rivals(
    run: ResolvedRun, teachers: Sequence[StoredEncoder], world: World
) -> dict[str, Rival]:
    """By their roles. A run from nothing has none, since it sets out to beat no download."""
    if run.start is None:
        return {}
    found = {}
    if larger := _start_at_own_size(run, run.start):
        found["own_size"] = run.start.source, larger
    try:
        if first := _first_start(run):
            found["first_start"] = first
    except UserError as error:  # This run needs nothing else of the earlier ones.
        log.warning("The first run's start is left out of the comparison. %s", error)
    sources = teacher_sources(run.networks, run.program.teacher)
    for number, teacher in enumerate(teachers):
        best = _at_its_best(teacher, sources[number], run, world)
        found[list(TEACHERS)[number]] = str(run.networks.teachers[number]), best
    precision = resolve_precision(run.stepping.train.precision, world.device)
    return {
        role: Rival(encoder, cost_of(encoder, precision, world.device) | {"source": name})
        for role, (name, encoder) in found.items()
    }


def _first_start(run: ResolvedRun) -> tuple[str, StoredEncoder] | None:
    """What the earliest of the runs that this one continues began from."""
    source, found, seen = run.config.model.weights, None, {run.folder.path.resolve()}
    while isinstance(source, Path):
        folder = RunFolder.of_encoder(source)
        record = folder.read_record() if folder.initial_encoder.is_file() else None
        if record is None or record.weights_digest is None or folder.path.resolve() in seen:
            break
        seen.add(folder.path.resolve())
        source = weights_source(record.sources["model.weights"] or "")
        found = source, folder.initial_encoder
    if found is None:
        return None
    source, copy = found
    encoder = load_encoder_file(copy)
    size = encoder.spec.image_size
    if not (is_built_for_a_size(encoder.network) or encoder.adapter):
        size = _if_larger(_own_size(source, encoder), run.spec.image_size) or run.spec.image_size
    fed = beside_student(encoder, size, run.spec, run.data.train, "The first start")
    return source if isinstance(source, str) else str(copy), fed


def _at_its_best(
    teacher: StoredEncoder, source: str | Path | nn.Module, run: ResolvedRun, world: World
) -> StoredEncoder:
    """At its usual size, where the run showed it much less to save time."""
    is_slow = world.device.type == "cpu" and len(run.data.train) > MOST_IMAGES_ON_A_CPU
    if is_slow or area(teacher.spec.image_size) >= ENOUGH_PIXELS * area(USUAL_SIZE):
        return teacher
    try:
        usual = open_teacher(source, None, run.spec, run.data.train)
    except UserError:  # It takes only the size that it was given.
        return teacher
    return usual if area(usual.spec.image_size) > area(teacher.spec.image_size) else teacher


def _start_at_own_size(run: ResolvedRun, start: InitialWeights) -> StoredEncoder | None:
    """At the size that its weights were trained for, if the run shows them less."""
    source, module, spec = run.config.model.weights, run.program.module, run.spec
    assert source is not None
    # Its position embeddings were resized for the run, so it has to be opened again.
    is_resized = module is None and is_built_for_a_size(start.encoder.network)
    own = _own_size(source, start.encoder) if module is None else given_module.own_size(module)
    # As for a teacher. DINOv2's own size would take eight times as long.
    size = _if_larger(min(own, USUAL_SIZE, key=area) if is_resized else own, spec.image_size)
    if start.encoder.adapter and own != spec.image_size:  # It was solved for that size alone.
        size = own
    if size is None:
        return None
    larger = spec.model_copy(update={"image_size": size})
    try:
        if is_resized:
            start = InitialWeights.of(open_weights(source, size, spec.backbone), source)
        network = larger.restore(start.tensors_for(spec.channels))
    except UserError:  # It takes only the one size.
        return None
    return StoredEncoder(with_adapter(network, deepcopy(start.encoder.adapter)), larger)


def _own_size(source: str | Path, encoder: StoredEncoder) -> Size:
    spec, card = encoder.spec, configured_card(source)
    is_foreign = isinstance(source, Path) and is_on_disk(source) and is_plain_state_dict(source)
    is_timm_s = not (spec.backbone in SMALL_NETS or spec.small_stem or spec.is_transformers)
    if card is None and is_foreign and is_timm_s:  # All that is known is its architecture.
        card = timm_card(spec.architecture.removeprefix("timm/"))
    return card.size if card and card.size else spec.image_size


def _if_larger(own: Size, run_size: Size) -> Size | None:
    size = shaped_like(own, run_size)
    return size if area(size) > area(run_size) else None


def cost_of(encoder: StoredEncoder, precision: str, device: torch.device) -> dict[str, Any]:
    weights = encoder.adapted.state_dict().values()
    return {
        "image_size": encoder.spec.image_size,
        "megabytes": sum(tensor.nbytes for tensor in weights) / 1e6,
        "milliseconds": 1000 * seconds_per_image(encoder, precision, device),
    }


@torch.no_grad()
def seconds_per_image(encoder: StoredEncoder, precision: str, device: torch.device) -> float:
    network = Autocast(encoder.adapted, device, precision).to(device).eval()
    count = TIMED_IMAGES[device.type]
    batch = torch.zeros(
        count, *sides(encoder.spec.image_size), encoder.spec.channels, device=device
    )
    times = []
    for _ in range(3):  # The first call prepares its kernels, and another may be interrupted.
        started = time.monotonic()
        network(batch.permute(0, 3, 1, 2)).cpu()
        times.append(time.monotonic() - started)
    network.cpu()
    return min(times) / count
