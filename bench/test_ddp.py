"""A step of `r18_in1k` under ZeRO-2 on two gloo ranks, beside a plain DDP loop.

Both train the same networks with global BatchNorm. torch's SyncBatchNorm refuses CPU tensors, so
the DDP loop borrows ours, and calls it once for each view as such loops do.
"""

import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from lightly.loss import BarlowTwinsLoss
from lightly.utils.dist import gather
from lightly.utils.lars import LARS
from torch.nn.parallel import DistributedDataParallel

from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.engine.batchnorm import synchronise_batchnorm
from dcfast.engine.trainer import Trainer
from dcfast.pretraining.task import PretrainTask
from dcfast.runtime.process import keep_freed_memory
from dcfast_kernels import ColoringTarget, reference
from support.ranks import run_ranks
from support.runs import endless_plan, flags, this_world
from support.traffic import count_traffic

RANKS, BATCH_SIZE, SIDE = 2, 32, 72
ROUNDS = 5
PATIENCE_SECONDS = 600


def zero_step(config, task, target, views):
    trainer = Trainer(task, endless_plan(config), this_world(), None)

    def step():
        trainer.train_step(SimpleNamespace(views=views))
        this_world().all_reduce_max(0, 0)  # As the loop does, to agree on stopping and saving.

    return step


def ddp_step(config, task, target, views):
    synchronise_batchnorm(task, this_world())
    network = DistributedDataParallel(task, gradient_as_bucket_view=True)
    optimizer = LARS(task.parameters(), lr=1e-3, momentum=0.9, weight_decay=1.5e-6)
    whitening = BarlowTwinsLoss(config.method.alpha)

    def step():
        outputs = network(*views)
        embeddings, colored = (torch.cat(gather(outputs[n])) for n in ("embeddings", "colored"))
        coloring = reference.coloring_loss(*colored.unbind(1), target=target)
        (whitening(*embeddings.unbind(1)) + config.coloring.weight * coloring).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


STEPS = {"dcfast, ZeRO-2": zero_step, "DDP": ddp_step}


def serve_steps(width, orders, reports):
    keep_freed_memory()
    world = this_world()
    settings = {"method.width": width, "coloring.width": width, "train.batch_size": BATCH_SIZE}
    config = load_config("r18_in1k", flags(settings))
    target = torch.eye(width) / 2
    views = list(torch.randn(2, BATCH_SIZE // RANKS, SIDE, SIDE, 3).movedim(-1, -3))
    steps, traffic = {}, {}
    for name, make in STEPS.items():
        steps[name] = make(
            config, PretrainTask(Networks.of(config), ColoringTarget(target), world), target, views
        )
        for _ in range(2):  # DDP arranges its buckets anew in the second step.
            steps[name]()
        with count_traffic() as traffic[name]:
            steps[name]()
    reports.put(traffic)
    while name := orders[world.rank].get():
        steps[name]()
        reports.put(None)


@pytest.fixture(scope="module", params=[512, pytest.param(4096, marks=pytest.mark.full)])
def job(request):
    context = multiprocessing.get_context("forkserver")
    orders, reports = [context.Queue() for _ in range(RANKS)], context.Queue()

    def tell(name):
        for order in orders:
            order.put(name)

    def answers():
        return [reports.get(timeout=PATIENCE_SECONDS) for _ in range(RANKS)]

    def step(name):
        started = time.perf_counter()
        tell(name)
        answers()
        return time.perf_counter() - started

    with ThreadPoolExecutor(1) as pool:
        ranks = pool.submit(run_ranks, serve_steps, RANKS, request.param, orders, reports)
        try:
            yield SimpleNamespace(width=request.param, traffic=answers()[0], step=step)
        finally:
            tell(None)
        ranks.result()


@pytest.mark.parametrize("name", STEPS)
def test_two_rank_step(measure, job, name):
    counts = job.traffic[name]
    note = f"{counts['collectives']} collectives, {counts['bytes'] / 1e6:.2f} MB sent"
    if name != "DDP":  # A machine's speed drifts, so the two are also timed in turns.
        ratio = statistics.median(job.step(name) / job.step("DDP") for _ in range(ROUNDS))
        note += f"; in turns, {ratio:.2f}× DDP's time"
    measure(
        lambda: job.step(name),
        subject=f"step of r18_in1k, heads {job.width} wide, {SIDE} pixels, {RANKS} CPU ranks",
        implementation=name,
        items=BATCH_SIZE,
        unit="images",
        peer=name == "DDP",
        seconds=0,
        min_rounds=ROUNDS,
        warm_up=False,
        memory=False,
        note=note,
    )
