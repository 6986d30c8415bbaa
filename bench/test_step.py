"""A whole training step, from the images to new weights, beside two yardsticks.

The peer is the loop that lightly's docs teach. The floor is the networks' forward and backward
passes alone, on a ready batch, compiled and captured wherever dcfast's are.
"""

import math
import os
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest
import torch
from lightly.data import LightlyDataset
from lightly.loss import BarlowTwinsLoss
from lightly.transforms import BYOLTransform, BYOLView1Transform, BYOLView2Transform
from lightly.utils.lars import LARS
from PIL import Image
from torch.utils.data import DataLoader

from dcfast.config import load_config
from dcfast.config.parts import Feeding, Networks
from dcfast.data import open_data
from dcfast.engine.capture import GraphedStep
from dcfast.engine.speed import Autocast, choose_speed, compile_networks
from dcfast.engine.trainer import Trainer
from dcfast.loading import training_loader
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.process import keep_freed_memory
from dcfast.runtime.world import World
from dcfast_kernels import ColoringTarget, reference
from dcfast_loaders.system.workers import default_workers
from peak_memory import peak_bytes
from support.runs import endless_plan, flags
from turns import in_turns

RECIPES = ["small_cpu", "r18_cifar10", "r18_in100"]
CORES = default_workers()
# A DataLoader's batches come in bursts of one from each worker, so a round holds whole bursts.
STEPS_A_ROUND, ROUNDS = CORES * math.ceil(8 / CORES), 5
STEPS_A_TURN, TURNS = 3, 25
TARGET_RANK = 40
# The row that stable-pretraining publishes. The head is as wide as that library's default.
VIT_S16 = {
    "run.dir": "vit_s16",
    "model.backbone": "vit_small_patch16_224",
    "method.width": 8192,
    "coloring.weight": 0,
    "optimizer.name": "adamw",
}


@pytest.fixture(scope="module")
def make_config(request, device, tmp_path_factory):
    def make_config(recipe, settings=None):
        root = tmp_path_factory.mktemp("images")
        settings = {"data.root": root, "data.classes": "", "engine.zero_stage": 0} | (
            settings or {}
        )
        if request.config.getoption("--rehearse"):
            settings |= {"train.batch_size": 4, "data.image_size": 32, "method.width": 256}
        elif device.type == "cpu" and recipe != "small_cpu":
            pytest.skip("this network's step is measured only on a GPU")
        config = load_config(recipe, flags(settings))
        write_jpegs(root, config)
        return config

    return make_config


@pytest.fixture(scope="module", params=RECIPES)
def config(request, make_config):
    return make_config(request.param)


def write_jpegs(root, config):
    size = (32, 32) if config.data.image_size == 32 else (500, 375)
    random, folder = np.random.default_rng(0), root / "class"
    folder.mkdir()
    for number in range(256):
        coarse = random.integers(0, 256, (size[1] // 4, size[0] // 4, 3), np.uint8)
        Image.fromarray(coarse).resize(size).save(folder / f"{number}.jpg", quality=85)
    # One long epoch, so that no loader is timed while it starts the next.
    for number in range(256, (ROUNDS + 3) * STEPS_A_ROUND * config.train.batch_size):
        os.link(folder / f"{number % 256}.jpg", folder / f"{number}.jpg")


@pytest.fixture
def all_cores():
    threads = torch.get_num_threads()
    torch.set_num_threads(CORES)
    keep_freed_memory()  # As `dcfast train` does. The yardsticks gain by it too.
    yield
    torch.set_num_threads(threads)


def networks(config, world):
    torch.manual_seed(0)
    if not config.coloring.weight:
        return PretrainTask(Networks.of(config), None, world).to(world.device), None
    width = config.coloring.width
    # Of a low rank, as the targets that recipes build are, and stored as they store them.
    matrix = torch.randn(width, TARGET_RANK) @ torch.randn(TARGET_RANK, width) / 20
    target = ColoringTarget(matrix).compressed(config.train.batch_size)
    return PretrainTask(Networks.of(config), target, world).to(world.device), target.dense().to(
        world.device
    )


def dcfast(config, world, stack):
    loader = stack.enter_context(
        training_loader(Feeding.of(config), open_data(config.data).train, world, views=2)
    )
    trainer = Trainer(networks(config, world)[0], endless_plan(config), world, None)
    stack.enter_context(trainer)
    batches = (batch for epoch in count() for batch in loader.epoch(epoch))
    return lambda: trainer.train_step(next(batches))


def floor(config, world, stack):
    task, speed = networks(config, world)[0], choose_speed(endless_plan(config), world)
    if speed.compiled:
        compile_networks(task)
    network, side = Autocast(task, world.device, speed.precision), config.data.image_size
    views = torch.randn(2, config.train.batch_size, side, side, 3, device=world.device)
    slopes = {}

    def passes(inputs):
        outputs = network(*inputs)
        ends = [outputs["embeddings"], outputs["colored"]]
        slopes.update({} if slopes else dict(enumerate(map(torch.randn_like, ends))))
        torch.autograd.backward(ends, list(slopes.values()))
        task.zero_grad()

    optimizer = torch.optim.SGD(task.parameters())
    step = GraphedStep(passes, optimizer, required=True) if speed.graphed else passes
    return lambda: step(list(views.movedim(-1, -3)))


def lightly_loop(config, world, workers):
    views, data = config.views, config.data
    shared = {
        "input_size": data.image_size,
        "min_scale": views.crop_scale[0],
        "normalize": {"mean": list(data.mean), "std": list(data.std)},
    }
    transform = BYOLTransform(
        *(
            view(gaussian_blur=views.blur[n], solarization_prob=views.solarize[n], **shared)
            for n, view in enumerate([BYOLView1Transform, BYOLView2Transform])
        )
    )
    loader = DataLoader(
        LightlyDataset(str(data.root), transform=transform),
        config.train.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        pin_memory=world.device.type == "cuda",
    )
    task, target = networks(config, world)
    on_lars = config.optimizer.name == "lars"
    optimizer = (LARS if on_lars else torch.optim.AdamW)(task.parameters(), lr=1e-3)
    whitening = BarlowTwinsLoss(config.method.alpha)
    bf16 = choose_speed(endless_plan(config), world).precision == "bf16"
    while True:
        for pair, _, _ in loader:
            with torch.autocast(world.device.type, torch.bfloat16, enabled=bf16):
                outputs = task(*(view.to(world.device, non_blocking=True) for view in pair))
                coloring = reference.coloring_loss(*outputs["colored"].unbind(1), target=target)
                loss = whitening(*outputs["embeddings"].unbind(1))
            (loss + config.coloring.weight * coloring).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


def measure_steps(measure, config, step, implementation, **options):
    def steps():
        for _ in range(STEPS_A_ROUND):
            step()

    if torch.cuda.is_available():
        # A graph's replays allocate nothing, so the peak is that of the steps that capture it.
        options = {**options, "memory": False, "peak": peak_bytes(steps, torch.device("cuda"))}
    measure(
        steps,
        subject=f"step of {config.run.dir.name} × {STEPS_A_ROUND}, {CORES} cores",
        implementation=implementation,
        items=STEPS_A_ROUND * config.train.batch_size,
        unit="images",
        peer=implementation != "dcfast",
        seconds=0,
        min_rounds=ROUNDS,
        **options,
    )


@pytest.mark.usefixtures("all_cores")
def test_step_dcfast(measure, device, config):
    with ExitStack() as stack:
        measure_steps(measure, config, dcfast(config, World(device=device), stack), "dcfast")


@pytest.mark.usefixtures("all_cores")
def test_step_vit_s16(measure, device, make_config):
    config = make_config("r18_in1k", VIT_S16)
    with ExitStack() as stack:
        step = dcfast(config, World(device=device), stack)
        note = "stable-pretraining publishes 871 images/s on an H200"
        measure_steps(measure, config, step, "dcfast", note=note)


@pytest.mark.usefixtures("all_cores")
def test_step_floor(measure, device, config, request):
    with ExitStack() as stack:
        ours, bare = (make(config, World(device=device), stack) for make in (dcfast, floor))
        turns = 1 if request.config.getoption("--rehearse") else TURNS
        note = in_turns(ours, bare, turns, STEPS_A_TURN)
        measure_steps(measure, config, bare, "floor", note=note)


@pytest.mark.usefixtures("all_cores")
@pytest.mark.parametrize(
    "workers", sorted({0, CORES // 2, CORES} if CORES <= 4 else {CORES // 2, CORES})
)
def test_step_lightly(measure, device, config, workers):
    """The peer to beat is the fastest of these."""
    loop = lightly_loop(config, World(device=device), workers)
    measure_steps(measure, config, lambda: next(loop), f"lightly, {workers} workers", memory=False)
    loop.close()
