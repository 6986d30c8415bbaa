"""A run follows its starting weights' configuration, and outlives it."""

import json
import shutil

import numpy as np
import transformers
from safetensors.torch import load_file
from scipy import stats

import dcfast as api
from support.runs import TINY, dcfast, train_tiny
from support.weights import timm_folder, transformers_model

SHORT = {"coloring.weight": 0, "eval.knn": False}


def test_a_run_goes_on_as_it_first_read_its_weights(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card = {"interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]}
    timm_folder(source := tmp_path / "models/first", "test_resnet", card=card, output_stride=16)
    settings = SHORT | {"model.weights": "models/first", "model.backbone": "test_resnet"}
    train_tiny(images, "run", settings | {"run.stop_after_steps": 1})
    assert dcfast("report", source, "--data.root", images, "--out", "page.html").code == 0

    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {}}))
    train_tiny(images, "run", settings | {"run.stop_after_steps": 2})
    shutil.rmtree("models")  # Its name now looks like one on the hub.
    assert "resuming after step 2" in train_tiny(images, "run", settings).out
    spec = api.load_encoder("run").preprocess.spec
    assert (spec.interpolation, spec.mean) == ("bilinear", (0.1, 0.2, 0.3))


def test_a_module_of_transformers_teaches_with_its_own_statistics(images, tmp_path):
    source = tmp_path / "model"
    transformers_model("Dinov2Model").save_pretrained(source)
    transformers.ViTImageProcessor(size=32, image_mean=0.1, image_std=0.9).save_pretrained(source)
    settings = TINY | SHORT | {"method.name": "distill", "method.teacher_size": 32}
    settings |= {"train.epochs": 1}
    teacher = transformers.AutoModel.from_pretrained(source)
    api.pretrain(images, tmp_path / "run", recipe="small_cpu", teacher=teacher, settings=settings)
    rows = load_file(tmp_path / "run/teacher_features.safetensors")["values"].float().numpy()
    features = api.embed(source, images / "train")[0]
    varied = features.std(0) > 0.2 * features.std(0).mean()
    np.testing.assert_allclose(rows[:, varied], stats.zscore(features[:, varied]), atol=0.05)
