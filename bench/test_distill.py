"""The time to an accuracy by distillation, beside a plain loop that shows the teacher every view.

Both train `small_distill` on a tenth of the CIFAR-10 subset, with the same views, loss and
optimiser, and DINOv2-small as the teacher. The plain loop sets the accuracy to reach. dcfast gets
more epochs until it has reached that, and is then timed with an empty cache, so its time includes
the teacher's one pass.
"""

import math
import os
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import dcfast
from dcfast.config import load_config
from dcfast.config.parts import Feeding
from dcfast.data import open_data
from dcfast.evaluation.features import extract_features
from dcfast.evaluation.knn import knn_predictions
from dcfast.evaluation.labelled import scoring_splits
from dcfast.loading import training_loader
from dcfast.runs.weights import open_weights
from dcfast.runtime.world import World
from support.runs import flags

pytestmark = pytest.mark.full
EPOCHS = (12, 16, 24, 32, 48)
SETTINGS = {"train.precision": "bf16", "train.warmup_epochs": 1, "data.workers": 0}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    if "DCFAST_TEST_DATA" not in os.environ:
        pytest.skip("DCFAST_TEST_DATA does not name a folder of real images")
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(Path(os.environ["DCFAST_TEST_DATA"], "cifar10-subset.tar.gz")) as archive:
        files = sorted((file for file in archive if file.isfile()), key=lambda file: file.name)
        wanted = {*[file for file in files if "/train/" in file.name][::10]}
        wanted |= {*[file for file in files if "/val/" in file.name][::2]}
        archive.extractall(folder, [file for file in archive if file in wanted], filter="data")
    settings = SETTINGS | {"data.root": folder, "train.epochs": EPOCHS[0]}
    return load_config("small_distill", flags(settings))


@pytest.fixture(scope="module")
def reached():
    return {}


def knn(encoder, config, world):
    data = scoring_splits(open_data(config.data), held_out=config.data.hold_out)
    splits = (data.train, data.test)
    features = [extract_features(encoder, config.encoder_spec, split, world) for split in splits]
    return knn_predictions(*features, data, world).top1


def plain_loop(student, config, world):
    side, device = config.method.teacher_size, world.device
    teacher = open_weights(config.method.teacher, side)
    network = teacher.network.to(device)
    # From the student's normalisation to the teacher's.
    mean, std, own_mean, own_std = (
        torch.tensor(values, device=device).view(3, 1, 1)
        for values in (teacher.spec.mean, teacher.spec.std, config.data.mean, config.data.std)
    )
    head = torch.nn.Linear(student.feature_width, network.feature_width).to(device)
    standardise = torch.nn.BatchNorm1d(network.feature_width, affine=False).to(device)
    peak = config.optimizer.lr * config.train.batch_size / 256
    weights = [*student.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(weights, peak, weight_decay=config.optimizer.weight_decay)
    with training_loader(
        Feeding.of(config), open_data(config.data).train, world, views=1
    ) as loader:
        warmup, steps = loader.steps_per_epoch, config.train.epochs * loader.steps_per_epoch
        batches = (batch for epoch in range(config.train.epochs) for batch in loader.epoch(epoch))
        for step, batch in enumerate(batches):
            fall = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
            optimizer.param_groups[0]["lr"] = peak * (
                (step + 1) / warmup if step < warmup else fall
            )
            (view,) = batch.views
            large = F.interpolate((view * own_std + own_mean - mean) / std, side, mode="bicubic")
            with torch.autocast(device.type, torch.bfloat16):
                with torch.no_grad():
                    targets = network(large)
                predictions = head(student(view))
            F.mse_loss(predictions.float(), standardise(targets.float())).backward()
            optimizer.step()
            optimizer.zero_grad()


def timed(measure, run, implementation, note=""):
    return measure(
        run,
        subject="distilling DINOv2-small to one accuracy",
        implementation=implementation,
        items=1,
        unit="runs",
        peer=implementation != "dcfast",
        seconds=0,
        min_rounds=1,
        warm_up=False,
        memory=False,
        note=note,
    )


def test_the_teacher_sees_every_view(measure, device, config, reached):
    torch.manual_seed(0)
    world, student = World(device=device), config.encoder_spec.build().to(device)
    timed(measure, lambda: plain_loop(student, config, world), "plain loop")
    reached["plain loop"] = knn(student, config, world)


def test_the_teacher_sees_each_image_once(measure, device, config, reached, tmp_path, monkeypatch):
    if not reached:
        pytest.skip("the plain loop sets the accuracy to reach, and has not run")

    def train(epochs, name):
        monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / name / "cache"))
        settings = SETTINGS | {"train.epochs": epochs, "eval.knn": False}
        folder = tmp_path / name / str(epochs)
        dcfast.pretrain(config.data.root, folder, recipe="small_distill", settings=settings)
        return folder

    scores = {}
    for epochs in EPOCHS:
        encoder = dcfast.load_encoder(train(epochs, "search"))
        scores[epochs] = knn(encoder, config, World(device=device))
        if scores[epochs] >= reached["plain loop"]:
            break
    tries = ", ".join(f"{score:.1f}% in {epochs}" for epochs, score in scores.items())
    note = f"kNN by epochs: {tries}; the plain loop {reached['plain loop']:.1f}% in {EPOCHS[0]}"
    timed(measure, lambda: train(epochs, "timed"), "dcfast", note)
