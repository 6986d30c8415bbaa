"""transformers' models start a run, teach, are scored and export."""

import copy
import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from scipy import stats

import dcfast as api
from dcfast.models.channels import adapt_channels
from dcfast.models.custom import build_custom, using_module
from dcfast.runs.weights import open_weights, statistics_of
from dcfast_loaders import PixelFormat
from support.evaluating import refusal, run_eval, scored
from support.runs import TINY, dcfast, largest_gap, last_checkpoint, train_tiny, write_images
from support.weights import TRANSFORMERS, VIT, scrambled, transformers_features, transformers_model

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
NOISE = Image.fromarray(np.random.RandomState(0).randint(64, 192, (90, 130, 3), np.uint8))
SAVED = ["Dinov2Model", "ResNetForImageClassification", "ViTForImageClassification"]


def saved(folder, name, **options):
    model = transformers_model(name)
    model.save_pretrained(folder, **options)
    half = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    transformers.ViTImageProcessor(size=32, **half).save_pretrained(folder)
    return model


def assert_prepares_as(preprocess, processor):
    """Within Pillow's rounding. On this noise, another filter or crop is much further."""
    theirs = processor(NOISE, return_tensors="pt").pixel_values[0]
    assert (preprocess(NOISE) - theirs).abs().mean() * 255 * max(processor.image_std) < 0.5


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_features_and_stages_are_transformers_own(name, tmp_path):
    model, images = saved(tmp_path, name), torch.randn(2, 3, 32, 48)
    options = {"interpolate_pos_encoding": True} if name.startswith("ViT") else {}
    if name == "ViTMAEModel":
        model.config.mask_ratio, options["noise"] = 0.0, torch.arange(24.0).expand(2, -1)
    output = model.base_model(images, output_hidden_states=True, **options)
    features, maps = api.load_encoder(tmp_path).forward_stages(images)
    if name == "ViTMAEModel":
        torch.testing.assert_close(features, output.last_hidden_state[:, 0])
    else:
        torch.testing.assert_close(features, transformers_features(model, images, **options))
    states = output.get("reshaped_hidden_states") or output.hidden_states
    for found, state in zip(maps, states[1:], strict=True):
        if state.ndim == 3:
            state = state[:, -24:].transpose(1, 2).reshape(2, 16, 4, 6)
        torch.testing.assert_close(found, state)


@pytest.mark.parametrize("name", SAVED)
def test_a_run_starts_from_one_outlives_it_and_exports_it(name, images, tmp_path):
    source, run, out = tmp_path / "model", tmp_path / "run", tmp_path / "out"
    model = saved(source, name, max_shard_size="10kB")
    settings = {"model.weights": source, "eval.knn": False, "train.epochs": 1}
    is_dino = name == "Dinov2Model"
    settings |= {"train.activation_checkpointing": True} if is_dino else {"coloring.weight": 0}
    train_tiny(images, tmp_path / "whole", settings)
    train_tiny(images, run, settings | {"run.stop_after_steps": 2})
    shutil.rmtree(source)
    train_tiny(images, run, settings)
    assert largest_gap(last_checkpoint(run), last_checkpoint(tmp_path / "whole")) == 0
    start, encoder = (api.load_encoder(p) for p in (run / "initial_encoder.safetensors", run))
    torch.testing.assert_close(start(IMAGES), transformers_features(model, IMAGES))
    assert not torch.allclose(encoder(IMAGES), start(IMAGES))

    assert dcfast("export", run, "--format", "transformers", "--out", out).code == 0
    model.base_model.save_pretrained(source)
    assert (
        load_file(out / "model.safetensors").keys()
        == load_file(source / "model.safetensors").keys()
    )
    output = transformers.AutoModel.from_pretrained(out)(IMAGES)
    theirs = output.last_hidden_state[:, 0] if "ViT" in name else output.pooler_output.flatten(1)
    torch.testing.assert_close(theirs, encoder(IMAGES))
    assert_prepares_as(encoder.preprocess, transformers.AutoImageProcessor.from_pretrained(out))
    assert api.load_encoder(out).preprocess == encoder.preprocess
    assert "--force" in refusal(dcfast("export", run, "--format", "transformers", "--out", out))
    assert "transformers or" in refusal(
        dcfast("export", run, "--format", "timm", "--out", out / "t")
    )


def test_one_teaches_is_scored_and_goes_to_onnx(images, tmp_path):
    source = tmp_path / "model"
    saved(source, "Dinov2Model")
    teaching = {"method.name": "distill", "method.teacher": source, "method.teacher_size": 32}
    train_tiny(images, tmp_path / "run", teaching | {"run.stop_after_steps": 1, "eval.knn": False})
    features = api.embed(source, images / "train")[0]
    varied = features.std(0) > 0.2 * features.std(0).mean()
    rows = load_file(tmp_path / "run/teacher_features.safetensors")["values"].float().numpy()
    np.testing.assert_allclose(rows[:, varied], stats.zscore(features[:, varied]), atol=0.05)

    scored("finetune", source, tmp_path, {"data.root": images, "eval.steps": 1})
    words = tmp_path / "finetune.safetensors", images / "val", "--out", tmp_path / "labels.csv"
    assert dcfast("predict", *words).code == 0
    assert dcfast("export", source, "--format", "onnx", "--out", tmp_path / "m.onnx").code == 0
    np.testing.assert_allclose(
        api.embed(tmp_path / "m.onnx", images / "train")[0], features, atol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 48}}),
        ("ViTImageProcessor", {"size": 32, "do_normalize": False, "do_rescale": False}),
        ("BitImageProcessor", {"size": {"shortest_edge": 40}, "crop_size": 32}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
    ],
)
def test_its_image_processor_is_followed(tmp_path, kind, settings):
    saved(tmp_path, "ResNetForImageClassification")
    processor = getattr(transformers, kind)(**settings)
    processor.save_pretrained(tmp_path)
    fit = {} if kind == "ViTImageProcessor" else {"data.fit": "crop"}
    if not processor.do_normalize:
        processor.image_std = [1 / 255]
    assert_prepares_as(api.load_encoder(tmp_path, settings=fit).preprocess, processor)


def test_of_clip_the_image_half_is_taken(tmp_path):
    half = VIT | {"intermediate_size": 32}
    config = transformers.CLIPConfig(vision_config=half, text_config=half | {"vocab_size": 8})
    model = scrambled(transformers.CLIPModel(config))
    model.save_pretrained(tmp_path)
    expected = model.vision_model(IMAGES).pooler_output
    torch.testing.assert_close(api.load_encoder(tmp_path)(IMAGES), expected)


@pytest.mark.parametrize("name", SAVED[:2])
def test_one_adapts_to_a_gray_band(name, tmp_path):
    saved(tmp_path, name)
    stored, gray = open_weights(tmp_path, 32), IMAGES[:, :1]
    adapted = adapt_channels(stored.network, stored.spec, 1, "it")
    rebuilt = stored.spec.with_format(PixelFormat(1)).restore(adapted.state_dict())
    for network in (adapted, rebuilt):
        torch.testing.assert_close(network(gray), stored.network(gray.expand(-1, 3, -1, -1)))


def test_an_encoder_that_was_stored_under_an_older_release_s_names_opens(tmp_path):
    model = saved(tmp_path, "Dinov2Model")
    older = load_file(tmp_path / "model.safetensors")
    assert older.keys() != model.state_dict().keys()
    network = open_weights(tmp_path, 32).spec.restore(older)
    torch.testing.assert_close(network(IMAGES), model(IMAGES).pooler_output)


def test_weights_that_do_not_fit_the_configuration_are_refused(tmp_path):
    saved(tmp_path, "Dinov2Model")
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        ({"num_hidden_layers": 3}, "is missing"),
        ({"num_hidden_layers": 1}, "the encoder has no"),
        ({"mlp_ratio": 2}, "another shape"),
        ({"model_type": "bert"}, "not a plain encoder of images"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(api.UserError, match=message):
            open_weights(tmp_path, 32)


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    model = saved(tmp_path, "Dinov2Model")
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoImageProcessor"), "theirs.Class")
    for name in ("preprocessor_config.json", "config.json"):
        config = json.loads((tmp_path / name).read_text()) | {"auto_map": classes}
        (tmp_path / name).write_text(json.dumps(config | {"attn_implementation": "./theirs"}))
    torch.testing.assert_close(api.load_encoder(tmp_path)(IMAGES), model(IMAGES).pooler_output)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "theirs"}))
    with pytest.raises(api.UserError, match="runs no code that comes with a model"):
        api.load_encoder(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_one_error_says_how_to_get_it(images, tmp_path, monkeypatch):
    saved(tmp_path, "Dinov2Model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = run_eval("knn", tmp_path, tmp_path / "eval", {"data.root": images})
    assert "pip install transformers" in refusal(outcome)


def test_a_name_on_the_hub_opens_from_its_cache_with_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(api.UserError, match=r"neither.*huggingface.co/some/model on another"):
        api.load_encoder("some/model")
    cache, commit = tmp_path / "models--some--model", "0" * 40
    model = saved(cache / "snapshots" / commit, "Dinov2Model")
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    encoder = api.load_encoder("some/model")
    torch.testing.assert_close(encoder(IMAGES), model(IMAGES).pooler_output)
    assert encoder.preprocess.spec.std == (0.25,) * 3
    (cache / "snapshots" / commit / "preprocessor_config.json").unlink()
    with pytest.raises(api.UserError, match="could not be fetched"):
        api.load_encoder("some/model")


@pytest.mark.parametrize("name", SAVED)
def test_a_module_from_python_is_trained_in_place(name, images, tmp_path):
    saved(tmp_path / "model", name)
    module = getattr(transformers, name).from_pretrained(tmp_path / "model")
    assert statistics_of(module) == {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    before = copy.deepcopy(module)
    settings = TINY | {"train.epochs": 1, "coloring.weight": 0, "eval.knn": False}
    api.pretrain(images, tmp_path / "run", recipe="small_cpu", model=module, settings=settings)
    paths = sorted((images / "val").rglob("*.png"))
    batch = torch.stack([module.preprocess(path) for path in paths])
    expected = transformers_features(module.eval(), batch).detach()
    assert not torch.allclose(expected, transformers_features(before, batch))
    np.testing.assert_allclose(api.embed(module, images / "val")[0], expected, atol=1e-4)
    if name == "Dinov2Model":  # A base model is described in full, so its run opens without it.
        torch.testing.assert_close(api.load_encoder(tmp_path / "run")(batch), expected)
    else:
        torch.testing.assert_close(module.classifier.state_dict(), before.classifier.state_dict())


def test_two_modules_of_one_class_are_in_use_at_once():
    first, second = (timm.create_model("test_resnet", num_classes=0).eval() for _ in range(2))
    with using_module(first) as one, using_module(second) as other:
        for name, module in ((one, first), (other, second)):
            built = build_custom(name, (3, 32, 32)).eval()
            torch.testing.assert_close(built(IMAGES), module(IMAGES))


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
@torch.no_grad()
def test_a_model_on_the_hub_gives_transformers_own_features(name):
    encoder = api.load_encoder(name, settings={"data.fit": "crop"})
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    assert_prepares_as(encoder.preprocess, processor)
    batch = encoder.preprocess(NOISE)[None]
    expected = transformers.AutoModel.from_pretrained(name)(batch).pooler_output.flatten(1)
    torch.testing.assert_close(encoder(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.pretrained
def test_the_default_run_takes_models_on_the_hub(tmp_path):
    images = write_images(tmp_path / "images", classes=2, train=2, val=1)
    names = {"model.weights": "microsoft/resnet-50", "method.teacher": "facebook/dinov2-small"}
    settings = names | {"train.epochs": 1, "data.image_size": 32, "data.workers": 0}
    assert api.pretrain(images, tmp_path / "run", settings=settings)["finished"]
    encoder = api.load_encoder(tmp_path / "run")
    assert encoder.backbone(IMAGES).shape == (2, 2048)
    assert encoder(IMAGES).shape == (2, encoder.feature_width)
