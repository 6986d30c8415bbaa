import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import yaml
from safetensors import safe_open

from dcfast.artifacts.files import stamp
from dcfast.export.classifier_file import load_classifier
from dcfast.export.onnx_file import save_onnx
from dcfast.runs.encoder_file import encoder_record, load_encoder_file
from support.evaluating import refusal, run_eval, scored, write_encoder
from support.runs import REPOSITORY, dcfast

IMAGES = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
FILES = {
    "resnet18.torchvision.safetensors": "torchvision",
    "resnet50.torchvision.safetensors": "torchvision",
    "resnet18.timm.safetensors": "timm",
    "resnet50.timm.safetensors": "timm",
    "resnet18.pkl": "detectron2",
    "resnet50.pkl": "detectron2",
    "resnet18.onnx": "onnx",
    "small.onnx": "onnx",
}


def export(source, form, out, *flags):
    return dcfast("export", source, "--format", form, "--out", out, *flags)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each encoder as a file named for its backbone, and its exports beside it."""
    folder = tmp_path_factory.mktemp("exported")
    for backbone in ("resnet18", "resnet50", "small"):
        write_encoder(folder / backbone, backbone)
    for name, form in FILES.items():
        outcome = export(folder / name.split(".")[0], form, folder / name)
        assert outcome.code == 0, outcome.err
    return folder


@torch.no_grad()
def our_features(folder, name):
    return load_encoder_file(folder / name.split(".")[0]).network(IMAGES).numpy()


def test_other_libraries_give_our_features_without_dcfast(exported):
    np.save(exported / "images.npy", IMAGES.numpy())
    script = Path(__file__).with_name("load_without_dcfast.py")
    subprocess.run([sys.executable, script, exported], check=True)
    theirs = np.load(exported / "features.npz")
    assert set(theirs) == {name for name, form in FILES.items() if form != "detectron2"}
    for name, features in theirs.items():
        assert features.std(0).mean() > 1e-2
        np.testing.assert_allclose(features, our_features(exported, name), atol=1e-4, rtol=0)


def test_every_format_records_the_input_size_and_normalisation(exported):
    with safe_open(exported / "resnet18.timm.safetensors", "pt") as file:
        records = [json.loads(file.metadata()["dcfast"])]
    records += [
        json.loads(entry.value) for entry in onnx.load(exported / "small.onnx").metadata_props
    ]
    records.append(pickle.loads((exported / "resnet18.pkl").read_bytes())["dcfast"])
    assert len(records) == 3
    for spec in (record["spec"] for record in records):
        assert (spec["image_size"], *spec["mean"], *spec["std"]) == (
            32,
            0.5,
            0.4,
            0.3,
            0.2,
            0.25,
            0.3,
        )
    assert records[2]["settings"]["MODEL.PIXEL_MEAN"] == [127.5, 102, 76.5]


def test_an_onnx_file_names_no_local_folder(exported):
    assert str(REPOSITORY).encode() not in (exported / "small.onnx").read_bytes()


def detectron2_features(weights, depth):
    """The network of detectron2/modeling/backbone/resnet.py, with STRIDE_IN_1X1 off.

    Each tensor is taken out of `weights` by detectron2's name, and checked against its shape there.
    """

    def conv(x, name, channels, kernel, stride=1):
        weight = torch.tensor(weights.pop(f"{name}.weight"))
        assert weight.shape == (channels, x.shape[1], kernel, kernel)
        parts = ("running_mean", "running_var", "weight", "bias")
        norm = [torch.tensor(weights.pop(f"{name}.norm.{part}")) for part in parts]
        return F.batch_norm(F.conv2d(x, weight, None, stride, kernel // 2), *norm)

    x = F.max_pool2d(conv(IMAGES, "stem.conv1", 64, 7, 2).relu(), 3, 2, 1)
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        width = 64 << stage
        for block in range(blocks):
            name, stride = f"res{stage + 2}.{block}", 2 if stage and not block else 1
            if depth == 18:
                y = conv(
                    conv(x, f"{name}.conv1", width, 3, stride).relu(), f"{name}.conv2", width, 3
                )
            else:
                y = conv(
                    conv(x, f"{name}.conv1", width, 1).relu(), f"{name}.conv2", width, 3, stride
                )
                y = conv(y.relu(), f"{name}.conv3", 4 * width, 1)
            if y.shape[1] != x.shape[1]:
                x = conv(x, f"{name}.shortcut", y.shape[1], 1, stride)
            x = (x + y).relu()
    return x.mean((2, 3)).numpy()


@pytest.mark.parametrize("depth", [18, 50])
def test_detectron2s_keys_and_shapes_give_our_features(exported, depth):
    contents = pickle.loads((exported / f"resnet{depth}.pkl").read_bytes())
    assert contents["matching_heuristics"] is True
    assert contents["__author__"] != "Caffe2"
    features = detectron2_features(contents["model"], depth)
    assert not contents["model"]
    np.testing.assert_allclose(
        features, our_features(exported, f"resnet{depth}"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("depth", "first_width"), [(18, 64), (50, 256)])
def test_detectron2s_configuration_lies_beside_its_weights(exported, depth, first_width):
    assert yaml.safe_load((exported / f"resnet{depth}.yaml").read_text()) == {
        "VERSION": 2,
        "INPUT": {"FORMAT": "RGB"},
        "MODEL": {
            "WEIGHTS": str(exported / f"resnet{depth}.pkl"),
            "PIXEL_MEAN": [127.5, 102, 76.5],
            "PIXEL_STD": [51, 63.75, 76.5],
            "RESNETS": {
                "DEPTH": depth,
                "RES2_OUT_CHANNELS": first_width,
                "NUM_GROUPS": 1,
                "WIDTH_PER_GROUP": 64,
                "STRIDE_IN_1X1": False,
            },
        },
    }


def test_detectron2s_configuration_replaces_nothing_unasked(exported, tmp_path):
    source, mine = exported / "resnet18", tmp_path / "out.yaml"
    mine.write_text("mine")
    assert "out.yaml exists" in refusal(export(source, "detectron2", tmp_path / "out.pkl"))
    assert ".pkl" in refusal(export(source, "detectron2", mine, "--force"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["resnet18.torchvision.safetensors", "small.onnx"])
def test_an_exported_file_scores_as_its_source_does(name, exported, images, tmp_path):
    settings = {"data.root": images, "eval.steps": 10}
    names = name.split(".")[0], name
    source, copy = (scored("linear", exported / n, tmp_path / n, settings) for n in names)
    assert copy["top1"] == source["top1"]
    ours, theirs = (load_classifier(tmp_path / n / "linear.safetensors").network for n in names)
    torch.testing.assert_close(theirs(IMAGES), ours(IMAGES), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["small", "resnet18"])
@pytest.mark.parametrize("shape", [(2, 3, 48, 64), (1, 3, 17, 16), (1, 3, 225, 97)])
@torch.no_grad()
def test_a_convolutional_graph_takes_any_size(exported, name, shape):
    images = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    session = onnxruntime.InferenceSession(exported / f"{name}.onnx")
    (features,) = session.run(None, {"images": images.numpy()})
    expected = load_encoder_file(exported / name).network(images).numpy()
    np.testing.assert_allclose(features, expected, atol=1e-4, rtol=0)


def test_a_model_with_tensorflow_s_padding_exports_for_its_own_size(tmp_path):
    network = timm.create_model("test_efficientnet", pad_type="same", num_classes=0).eval()
    save_onnx(tmp_path / "same.onnx", network, (3, 32, 32), {})
    session = onnxruntime.InferenceSession(tmp_path / "same.onnx")
    assert session.get_inputs()[0].shape[1:] == [3, 32, 32]
    (features,) = session.run(None, {"images": IMAGES.numpy()})
    np.testing.assert_allclose(features, network(IMAGES).detach(), atol=1e-5)


def test_detectron2_s_pickle_names_nothing_that_only_one_numpy_has(exported):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    with (exported / "resnet18.pkl").open("rb") as file:
        Noting(file).load()
    assert named == {"numpy.ndarray", "builtins.bytearray"}


class ScaledByWidth(torch.nn.Module):
    """The exporter traces one branch of this, and does not record the condition."""

    def forward(self, images):
        return images.mean((2, 3)) * (2 if images.shape[3] > 100 else 1)


def test_a_graph_that_is_wrong_at_other_sizes_takes_only_its_own(exported, images, tmp_path):
    stored = load_encoder_file(exported / "small")
    record = stamp("encoder") | encoder_record(stored.spec, 1, 1)
    save_onnx(tmp_path / "odd.onnx", ScaledByWidth().eval(), (3, 32, 32), record)
    session = onnxruntime.InferenceSession(tmp_path / "odd.onnx")
    assert session.get_inputs()[0].shape[1:] == [3, 32, 32]
    (features,) = session.run(None, {"images": IMAGES.numpy()})
    np.testing.assert_allclose(features, IMAGES.mean((2, 3)), atol=1e-6)
    settings = {"data.root": images, "data.image_size": 48}
    assert "32 pixels" in refusal(run_eval("knn", tmp_path / "odd.onnx", tmp_path, settings))


def test_a_graph_scores_as_its_source_at_another_size(exported, images, tmp_path):
    settings = {"data.root": images, "data.image_size": 48}
    source, copy = (
        scored("knn", exported / n, tmp_path, settings) for n in ("small", "small.onnx")
    )
    assert copy["top1"] == source["top1"]


def test_an_onnx_file_cannot_be_trained_or_cut_short(exported, images, tmp_path):
    graph, data = exported / "small.onnx", {"data.root": images}
    assert "cannot be trained" in refusal(run_eval("finetune", graph, tmp_path, data))
    (tmp_path / "cut.onnx").write_bytes(graph.read_bytes()[:5000])
    assert "damaged" in refusal(run_eval("knn", tmp_path / "cut.onnx", tmp_path, data))


@pytest.mark.parametrize("form", ["torchvision", "timm", "detectron2"])
def test_a_backbone_that_the_format_cannot_hold_is_refused(form, finished_run, tmp_path):
    assert "'small' backbone" in refusal(export(finished_run, form, tmp_path / "out"))
    cifar = write_encoder(tmp_path / "cifar", "resnet18", small_stem=True)
    assert "3×3 stem" in refusal(export(cifar, form, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_unasked_and_the_source_never(exported, tmp_path):
    source, out = exported / "resnet18", tmp_path / "out.safetensors"
    out.write_text("mine")
    assert "--force" in refusal(export(source, "timm", out))
    assert out.read_text() == "mine"
    assert export(source, "timm", out, "--force").code == 0
    assert "what this command reads" in refusal(export(out, "detectron2", out, "--force"))


def test_onnx_without_its_extra_says_how_to_get_it(finished_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx" in refusal(export(finished_run, "onnx", tmp_path / "out.onnx"))
