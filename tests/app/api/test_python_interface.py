"""`import dcfast`, as a program and a notebook use it."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import dcfast
from dcfast.artifacts.files import load_tensors
from dcfast.artifacts.metrics import read_metrics
from dcfast.models.custom import build_custom, using_module
from support import runs
from support.runs import TINY, largest_gap, last_checkpoint

QUICK = TINY | {"eval.knn": False, "coloring.weight": 0}


def sequential():
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in [(3, 8), (8, 16), (16, 32)]:
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Handmade(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 16, 3, 2)

    def forward(self, images):
        return self.second(self.first(images).relu()).mean((2, 3))


def pretrain(data, out, settings=QUICK, **options):
    return dcfast.pretrain(data, out, recipe="small_cpu", settings=settings, **options)


def test_importing_it_loads_neither_torch_nor_pydantic():
    check = "import sys, dcfast; sys.exit(bool({'torch', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_run_from_python_is_the_command_s_bit_for_bit(images, finished_run, tmp_path):
    seen = []
    summary = pretrain(images, tmp_path, TINY, loggers=[lambda *row: seen.append(row)])
    assert summary == json.loads((tmp_path / "summary.json").read_text())
    # safetensors writes its metadata in any order, so the files' own bytes may differ.
    ours, theirs = (
        load_tensors(run / "encoder.safetensors", "encoder") for run in (tmp_path, finished_run)
    )
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == theirs[1]
    for stage, file in [("target", "target_metrics.jsonl"), ("pretrain", "metrics.jsonl")]:
        logged = [(step, row["loss"]) for name, step, row in seen if name == stage]
        assert logged == [(row["step"], row["loss"]) for row in read_metrics(tmp_path / file)]


def test_a_dataset_gives_the_run_of_its_folder(images, tmp_path):
    folder = ImageFolder(images / "train", transforms.ToTensor())
    folder.samples.sort()
    pretrain(folder, tmp_path / "dataset")
    listed = tmp_path / "list.txt"
    listed.write_text("\n".join(path for path, _ in folder.samples))
    pretrain(listed, tmp_path / "files")
    assert largest_gap(*(last_checkpoint(tmp_path / name) for name in ("dataset", "files"))) == 0


def test_a_sequential_trains_in_place_with_coloring_and_its_run_stands_alone(images, tmp_path):
    model, data = sequential(), {name: ImageFolder(images / name) for name in ("train", "val")}
    start = deepcopy(model.state_dict())
    summary = dcfast.pretrain(data, tmp_path, model=model, settings=TINY)
    assert all(row["coloring"] > 0 for row in read_metrics(tmp_path / "metrics.jsonl"))
    assert last_checkpoint(tmp_path)["model/coloring.heads.0.0.weight"].shape[1] == 16
    assert largest_gap(model.state_dict(), load_file(tmp_path / "encoder.safetensors")) == 0
    assert largest_gap(model.state_dict(), start) > 0
    assert (type(model), model.training) == (nn.Sequential, True)
    assert not any(layer._forward_hooks for layer in model.modules())

    result = dcfast.evaluate("knn", tmp_path, data=data)
    assert result == json.loads((tmp_path / "eval/knn.json").read_text())
    assert (result["top1"], result["images"]) == (summary["knn_top1"], 16)
    stored, paths = dcfast.embed(tmp_path, data["val"])
    assert paths == [path for path, _ in data["val"].samples]
    np.testing.assert_array_equal(dcfast.embed(model, data["val"])[0], stored)


def test_any_module_takes_a_named_tap_and_resumes(images, tmp_path):
    settings = TINY | {"coloring.tap": "second", "eval.knn": False}
    torch.manual_seed(0)
    whole = Handmade()
    parts = deepcopy(whole)
    pretrain(images, tmp_path / "whole", settings, model=whole)
    for steps in (3, 0):
        pretrain(
            images, tmp_path / "parts", settings | {"run.stop_after_steps": steps}, model=parts
        )
    assert largest_gap(parts.state_dict(), whole.state_dict()) == 0
    assert last_checkpoint(tmp_path / "whole")["model/coloring.heads.0.0.weight"].shape[1] == 16
    with pytest.raises(dcfast.UserError, match="Handmade, whose code dcfast cannot store"):
        dcfast.load_encoder(tmp_path / "whole")
    assert dcfast.evaluate("knn", whole, data=images, out=tmp_path / "eval")["top1"] > 50


@pytest.mark.parametrize(
    "layer",
    [nn.AvgPool2d(2, ceil_mode=True), nn.Upsample(scale_factor=2), Handmade()],
    ids=["an argument that its repr omits", "an unlisted layer", "unknown code"],
)
def test_only_an_exact_description_is_stored(layer):
    with using_module(nn.Sequential(layer, nn.Flatten())) as name:
        assert name == "module:Sequential"


@pytest.mark.parametrize("text", ["print('x')", "Sequential({'0': Linear(len('ab'), 2)})", "a.b()"])
def test_a_stored_description_builds_only_torch_s_layers(text, capsys):
    with pytest.raises(dcfast.UserError, match="no description"):
        build_custom(f"module:{text}", 32)
    assert not capsys.readouterr().out


def test_a_loaded_encoder_and_its_preprocessing_give_embed_s_features(
    images, finished_run, tmp_path
):
    wide = tmp_path / "wide.png"
    Image.open(images / "val/class0/0.png").resize((70, 45)).save(wide)
    encoder = dcfast.load_encoder(finished_run)
    assert not encoder.training
    features, paths = dcfast.embed(finished_run, wide)
    assert paths == [str(wide)]
    for image in (wide, Image.open(wide)):
        found = encoder(encoder.preprocess(image)[None]).detach().numpy()
        np.testing.assert_allclose(found, features, atol=1e-5)
    assert runs.dcfast("embed", finished_run, wide, "--out", tmp_path / "f.npz").code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "f.npz")["features"], features)


def process_state():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    logs = [logging.getLogger(name) for name in ("", "dcfast", "dcfast_loaders")]
    return (
        [signal.getsignal(number) for number in numbers],
        [(log.level, list(log.handlers)) for log in logs],
        (torch.get_num_threads(), set(threading.enumerate())),
        (dict(os.environ), torch.get_rng_state().tolist()),
    )


def test_the_process_is_left_as_it_was_even_after_ctrl_c(images, tmp_path, monkeypatch, capsys):
    def interrupt(stage, step, metrics):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    pretrain(images, tmp_path / "first")  # Libraries set variables of their own as they load.
    before = process_state()
    with pytest.raises(KeyboardInterrupt):
        pretrain(images, tmp_path / "run", loggers=[interrupt])
    assert process_state() == before
    assert pretrain(images, tmp_path / "run")["finished"]
    assert process_state() == before
    assert "resuming after step" in capsys.readouterr().out


def test_it_runs_in_a_thread_and_under_no_grad(images, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.no_grad()(pretrain), images, tmp_path).result()["finished"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {"train.epoch": 1}}, "Did you mean 'train.epochs'"),
        ({"settings": {"run.dir": "other"}}, "both in settings and as `out`"),
        ({"data": "no-such-folder"}, "There are no images"),
        ({"data": iter([])}, "can be indexed"),
        ({"data": [torch.randn(3, 32, 32)] * 32}, "Give it no transform"),
        ({"model": nn.Conv2d(3, 4, 1)}, "one row of features for each image"),
        ({"model": nn.Conv2d(1, 4, 1)}, "does not take images of the shape .3, 32, 32."),
        ({"loggers": ["wandb"]}, "Names go in run.loggers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_raise_and_write_nothing(images, tmp_path, change, message):
    with pytest.raises(dcfast.UserError, match=message):
        pretrain(**{"data": images, "out": tmp_path / "run", "settings": QUICK} | change)
    assert not (tmp_path / "run").exists()


def test_a_dataset_that_draws_its_own_views_is_refused(images, tmp_path):
    with pytest.raises(dcfast.UserError, match="another image at each reading"):
        pretrain(ImageFolder(images / "train", transforms.RandomRotation(90)), tmp_path)


def test_a_notebook_trains_a_sequential_on_an_image_folder(images, tmp_path):
    settings = TINY | {"data.workers": 1}
    cells = [
        "import dcfast\nfrom torch import nn\nfrom torchvision.datasets import ImageFolder",
        "model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(),"
        " nn.AdaptiveAvgPool2d(1), nn.Flatten())",
        f"data = ImageFolder({str(images / 'train')!r})",
        f"summary = dcfast.pretrain(data, 'run', model=model, settings={settings})",
        "print(summary['finished'], dcfast.embed(model, data)[0].shape)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}})
    client.execute()
    assert "True (64, 16)" in str(notebook.cells[-1].outputs)
    assert "coloring" in str(notebook.cells[-2].outputs)


def test_one_process_can_train_under_zero_twice(images, tmp_path):
    for name in ("first", "second"):
        settings = QUICK | {"engine.zero_stage": 2, "train.epochs": 1}
        dcfast.pretrain(images, tmp_path / name, recipe="small_cpu", settings=settings)
    assert largest_gap(*(last_checkpoint(tmp_path / name) for name in ("first", "second"))) == 0
