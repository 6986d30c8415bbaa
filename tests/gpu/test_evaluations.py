"""Each evaluation of a ResNet that has taken a few steps, on a card or else on the CPU."""

import json

import pytest
import torch

from dcfast.demo import digit_pictures, write_pictures
from support.runs import dcfast, flags

pytestmark = pytest.mark.long
BATCH = {"train.batch_size": 128 if torch.cuda.is_available() else 16}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_pictures(digit_pictures(), folder / "images")
    settings = BATCH | {"data.root": folder / "images", "run.dir": folder / "run"}
    settings |= {"target.kind": "identity", "eval.knn": False, "run.stop_after_steps": 12}
    outcome = dcfast("train", "--cfg=r18_cifar10", *flags(settings))
    assert outcome.code == 0, outcome.err
    return folder


@pytest.mark.parametrize("task", ["knn", "linear", "finetune"])
def test_an_evaluation_beats_chance(digits, tmp_path, task):
    settings = {"data.root": digits / "images"}
    if task == "finetune":
        settings |= BATCH | {"eval.steps": 150}
    encoder = digits / "run/encoder.safetensors"
    outcome = dcfast("eval", task, encoder, "--out", tmp_path, *flags(settings))
    assert outcome.code == 0, outcome.err
    # Chance is 10%, and the standard error under 2 points.
    assert json.loads((tmp_path / f"{task}.json").read_text())["top1"] > 16
