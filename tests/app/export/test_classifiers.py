"""The classifier that an evaluation leaves: `dcfast predict`, and its exports."""

import csv
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from dcfast import evaluate
from dcfast.artifacts.files import load_tensors
from dcfast.config.schema import DataSettings
from dcfast.evaluation import linear
from dcfast.evaluation.embedding import Preprocess
from dcfast.evaluation.predict import predict_images
from dcfast.export.classifier_file import Classifier, load_classifier, save_classifier
from dcfast.export.stock_models import as_timm
from dcfast.models.custom import using_module
from dcfast.runs.encoder_file import load_encoder_file
from dcfast.runtime.world import World
from support.evaluating import refusal, run_eval, scored, write_encoder
from support.ranks import run_ranks
from support.runs import dcfast, snapshot, this_world, train_tiny, write_images

# Short enough to leave mistakes, and confidences below 1, for a wrong classifier to differ in.
SHORT = {"eval.steps": 3, "train.batch_size": 16}
# By name: the task, the encoder, its image size, and the formats that must hold the classifier.
CASES = {
    "probe": ("linear", "resnet18", 32, ["onnx", "timm", "torchvision"]),
    "adapted": ("linear", "adapted_run", 40, ["onnx"]),
    "tuned": ("finetune", "small", 32, ["onnx"]),
    "graph": ("linear", "small.onnx", 24, ["onnx"]),
    "resized_transformer": ("linear", "transformer", 42, ["timm"]),
    "timm_name": ("finetune", "test_vit.r160_in1k", 48, ["onnx", "timm"]),
}


def predict(classifier, images, out):
    outcome = dcfast("predict", classifier, images, "--out", out)
    assert outcome.code == 0, outcome.err
    return read_rows(out)


def read_rows(path):
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        header, *rows = csv.reader(file)
    assert header == ["path", "label", "confidence"]
    return {path: (label, float(confidence)) for path, label, confidence in rows}


def export(source, form, out):
    return dcfast("export", source, "--format", form, "--out", out)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder of results for each case, with its predictions of the validation images."""
    folder = tmp_path_factory.mktemp("classifiers")
    data = write_images(folder / "data", classes=6, train=6, val=5, size=48)
    write_encoder(folder / "resnet18", "resnet18")
    write_encoder(folder / "transformer", "test_vit", small_stem=True)
    assert export(write_encoder(folder / "small"), "onnx", folder / "small.onnx").code == 0
    solved = {"model.weights": folder / "small", "adapter.rank": 8, "train.epochs": 0}
    train_tiny(data, folder / "adapted_run", solved | {"adapter.labels": False, "eval.knn": False})
    create = timm.create_model
    for name, (task, encoder, size, _) in CASES.items():
        source = folder / encoder if (folder / encoder).exists() else encoder
        settings = {**SHORT, "data.root": data, "data.image_size": size, "data.eval_crop": 0.875}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(timm, "create_model", lambda n, pretrained=0, **k: create(n, **k))
            scored(task, source, folder / name, settings)
        predict(folder / name / f"{task}.safetensors", data / "val", folder / f"{name}.csv")
    return folder


@pytest.mark.parametrize("name", CASES)
def test_predict_gives_the_evaluations_own_accuracy_and_mistakes(work, name):
    result = json.loads((work / name / f"{CASES[name][0]}.json").read_text())
    rows = read_rows(work / f"{name}.csv")
    pairs = Counter((Path(path).parent.name, label) for path, (label, _) in rows.items())
    assert pairs == {(a, b): n for a, row in result["confusion"].items() for b, n in row.items()}
    assert 100 * sum(n for (a, b), n in pairs.items() if a == b) / 30 == result["top1"]
    assert len({confidence for _, confidence in rows.values()}) > 20


def test_each_export_agrees_with_predict_in_a_process_without_dcfast(work, tmp_path):
    for name, (task, _, _, forms) in CASES.items():
        for form in forms:
            out = tmp_path / f"{name}.{form}{'' if form == 'onnx' else '.safetensors'}"
            outcome = export(work / name / f"{task}.safetensors", form, out)
            assert outcome.code == 0, outcome.err
            assert ("takes only images" in outcome.out) == (out.name == "timm_name.onnx")
    script = Path(__file__).with_name("classify_without_dcfast.py")
    command = [sys.executable, script, tmp_path, work / "data" / "val"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}  # For `support`.
    theirs = json.loads(subprocess.check_output(command, env=environment))
    assert len(theirs) == 9
    for file, rows in theirs.items():
        ours = read_rows(work / f"{file.partition('.')[0]}.csv")
        assert rows.keys() == ours.keys()
        for path, (label, confidence) in rows.items():
            assert ours[path] == (label, pytest.approx(confidence, abs=1e-4)), file


@pytest.mark.pretrained
def test_dinov2s_classifier_is_whole_at_a_size_that_its_patches_do_not_fill(images, tmp_path):
    name, settings = "vit_small_patch14_dinov2.lvd142m", {"data.image_size": 32}
    scored("linear", name, tmp_path, {**SHORT, **settings, "data.root": images})
    classifier = load_classifier(tmp_path / "linear.safetensors")
    padded = {"dynamic_img_size": True, "dynamic_img_pad": True}
    theirs = timm.create_model(name, pretrained=True, img_size=32, **padded).eval()
    batch = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(classifier.encoder(batch), theirs(batch))
    torch.testing.assert_close(as_timm(classifier)[0](batch), classifier.head(theirs(batch)))


def test_a_stored_classifier_on_timm_s_own_transformer_still_crops_its_patches(tmp_path):
    """Earlier releases evaluated a timm name without padding a part-filled patch."""
    name, batch = "deit_tiny_patch16_224.fb_in1k", torch.randn(2, 3, 40, 40)
    theirs, head = timm.create_model(name, num_classes=0, img_size=40).eval(), nn.Linear(192, 2)
    spec = load_encoder_file(write_encoder(tmp_path / "small", size=40)).spec
    stored = Classifier(theirs, head, ("a", "b"), spec.model_copy(update={"backbone": name}), 40)
    save_classifier(tmp_path / "linear.safetensors", stored, "id")
    classifier = load_classifier(tmp_path / "linear.safetensors")
    for network in (classifier.network, as_timm(classifier)[0]):
        torch.testing.assert_close(network(batch), head(theirs(batch)))


def test_folding_the_standardisation_changes_no_score():
    torch.manual_seed(0)
    rows = torch.randn(50, 12) * torch.logspace(-1, 1, 12) + 5
    standardise, probes = linear.Standardise(rows, World()), linear.Probes(12, 4, (1, 3), World())
    nn.init.normal_(probes.weight), nn.init.normal_(probes.bias)
    expected = probes.scores(standardise(rows), 1)
    torch.testing.assert_close(probes.folded(1, standardise)(rows), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "test_convnext", "lcnet_035"])
def test_timms_other_kinds_of_head_take_a_classifier(name, tmp_path):
    stored = load_encoder_file(write_encoder(tmp_path / "encoder", name))
    head = nn.Linear(stored.network.feature_width, 3)
    classifier = Classifier(stored.network, head, ("a", "b", "c"), stored.spec, 32)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(as_timm(classifier)[0](images), head(stored.network(images)))


def test_names_stay_text_and_paths_still_open(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", 'a,"b".png', "two\nlines.png", "猫.png", os.fsdecode(b"caf\xe9.png")]
    Path("@new").mkdir()
    for name in names:
        shutil.copy(work / "data/val/class0/0.png", Path("@new", name))
    Path("@new/broken.png").write_bytes(b"no image")
    stored = load_classifier(work / "tuned/finetune.safetensors")
    for number, (label, cell) in enumerate({"=cmd()": "'=cmd()", "-1": "-1", "é": "é"}.items()):
        renamed = Classifier(stored.encoder, stored.head, (label,) * 6, stored.spec, 32)
        save_classifier(Path("odd.safetensors"), renamed, "0")
        rows = predict("odd.safetensors", "@new", Path(f"{number}.csv"))
        assert {found for found, _ in rows.values()} == {cell}
    assert {Path(path).name for path in rows} == set(names)
    assert all(Path(path).is_file() and path[0] in "./" for path in rows)


def predict_on_each_rank(classifier, images, out):
    predict_images(classifier, images, out, DataSettings(), this_world(), force=False)


def test_two_ranks_write_what_one_does(work, tmp_path):
    source, out = work / "tuned/finetune.safetensors", tmp_path / "two.csv"
    run_ranks(predict_on_each_rank, 2, source, work / "data/val", out)
    one, two = read_rows(work / "tuned.csv"), read_rows(out)
    assert list(two) == list(one)
    assert all(two[path] == pytest.approx(one[path], abs=1e-5) for path in one)


def test_an_earlier_classifier_is_kept_under_its_results_id(work, tmp_path):
    source, current = work / "small", tmp_path / "linear.safetensors"
    settings = {**SHORT, "data.root": work / "data"}
    current.write_text("mine")
    first = scored("linear", source, tmp_path, settings)["id"]
    (mine,) = tmp_path.glob("linear-*.safetensors")
    assert mine.read_text() == "mine"
    mine.unlink()

    before = current.read_bytes()
    outcome = run_eval("linear", source, tmp_path, settings | {"eval.steps": 4})
    assert f"kept as {tmp_path}/linear-{first}.safetensors" in outcome.out
    assert (tmp_path / f"linear-{first}.safetensors").read_bytes() == before
    scored("linear", source, tmp_path, settings)
    stems = [{path.stem for path in tmp_path.glob(f"*.{end}")} for end in ("json", "safetensors")]
    assert stems[0] == stems[1]
    assert len(stems[0]) == 2

    # The same evaluation can end in other weights, on a GPU or on more ranks.
    other = load_classifier(current)
    other.head.bias.add_(1)
    save_classifier(current, other, first)
    before = current.read_bytes()
    scored("linear", source, tmp_path, settings)
    assert before in snapshot(tmp_path).values()
    assert current.read_bytes() != before


def test_predict_replaces_no_file_of_a_run_nor_its_own_input(work, finished_run, images, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    scored("linear", run, run / "eval", SHORT)
    own, outside = run / "eval/linear.safetensors", work / "tuned/finetune.safetensors"
    (tmp_path / "mine.csv").write_text("mine")
    before = snapshot(tmp_path)
    for out, words in ((own, "part of the run"), (run / "summary.json", "part of the run")):
        assert words in refusal(dcfast("predict", outside, images, "--out", out, "--force"))
    assert "reads" in refusal(dcfast("predict", outside, images, "--out", outside, "--force"))
    assert "--force" in refusal(dcfast("predict", own, images, "--out", tmp_path / "mine.csv"))
    assert snapshot(tmp_path) == before


def test_what_is_no_whole_classifier_is_refused(work, finished_run, images, tmp_path):
    source, out = work / "probe/linear.safetensors", tmp_path / "out"
    altered = bytearray(source.read_bytes())
    altered[-1000] ^= 1
    (tmp_path / "altered").write_bytes(altered)
    assert export(source, "torchvision", tmp_path / "exported").code == 0
    for given, words in {
        tmp_path / "altered": "checksum",
        tmp_path / "exported": "exported for torchvision",
        tmp_path / "absent": "No such file",
        finished_run: "eval/linear.safetensors",
        work / "small": "not a dcfast classifier",
        work / "small.onnx": "not a dcfast classifier",
    }.items():
        assert words in refusal(dcfast("predict", given, images, "--out", out))
    assert "takes an encoder" in refusal(export(source, "detectron2", out))
    assert "ONNX graph" in refusal(export(work / "graph/linear.safetensors", "timm", out))
    assert not out.exists()


class Handmade(nn.Sequential):
    """dcfast can describe an `nn.Sequential`, but no class of the user's."""


def layers():
    return nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 8)


def test_a_module_of_torchs_own_layers_exports_to_onnx_alone(images, tmp_path):
    with using_module(nn.Sequential(*layers())) as name:
        encoder = write_encoder(tmp_path / "encoder", name)
    scored("linear", encoder, tmp_path, {**SHORT, "data.root": images})
    classifier = tmp_path / "linear.safetensors"
    assert len(predict(classifier, images / "val", tmp_path / "labels.csv")) == 16
    assert "only images of 32×32" in export(classifier, "onnx", tmp_path / "own.onnx").out
    for form in ("timm", "torchvision", "detectron2"):
        assert "your own module" in refusal(export(encoder, form, tmp_path / "out"))


def test_a_module_whose_code_is_not_stored_keeps_its_weights_and_says_so(images, tmp_path):
    module = Handmade(*layers())
    with using_module(module) as name:
        encoder = write_encoder(tmp_path / "encoder", name)
        module.preprocess = Preprocess(load_encoder_file(encoder).spec)
    assert "torch.onnx.export" in refusal(export(encoder, "onnx", tmp_path / "out"))
    evaluate("linear", module, data=images, settings=SHORT, out=tmp_path)
    classifier = tmp_path / "linear.safetensors"
    assert "`head.*`" in refusal(dcfast("predict", classifier, images, "--out", tmp_path / "out"))
    assert load_tensors(classifier, "classifier")[0]["encoder.3.bias"].equal(module[3].bias)
