"""`data.fit` and rectangular sizes, from the settings through a run to `predict` and exports."""

import csv
import json
import tomllib

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from scipy import stats

import dcfast as api
from dcfast.config import load_config
from dcfast.config.parts import Feeding
from dcfast.config.recipes import bundled_recipes
from dcfast.errors import UserError
from dcfast.runs.encoder_file import open_encoder
from dcfast_loaders import ORDINARY
from support.evaluating import refusal, run_eval, scored, write_encoder
from support.export_docs import make_transform
from support.pictures import write_picture
from support.runs import assert_refused, dcfast, flags, train_tiny
from support.strips import write_strips

QUICK = {"coloring.weight": 0, "train.epochs": 1, "eval.knn": False}


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    return write_strips(tmp_path_factory.mktemp("strips"), train=8, val=2)


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_on_strips_the_default_scores_as_on_copies_made_square_by_hand(tmp_path):
    """The default for training from nothing, which needs no download. Chance is 25."""

    def score(name, by_hand=None, **more):
        images = write_strips(tmp_path / name, train=64, val=64, shape=(24, 96), by_hand=by_hand)
        settings = {"train.epochs": 2, "coloring.weight": 0, "data.workers": 0, **more}
        return api.pretrain(images, tmp_path / f"{name}-run", model="small", settings=settings)

    default = score("strips")
    square = score("squares", lambda image: image.resize((48, 48), Image.Resampling.BICUBIC))
    cropped = score("cropped", **{"data.fit": "crop", "train.epochs": 1})
    assert square["knn_top1"] > 90
    assert default["knn_top1"] >= square["knn_top1"] - 2
    assert default["knn_top1_untrained"] >= square["knn_top1_untrained"] - 2
    assert cropped["knn_top1"] < 50


@pytest.mark.parametrize("recipe", bundled_recipes())
def test_only_the_papers_recipes_crop(recipe):
    is_papers = recipe.startswith(("r18", "r50")) and not recipe.endswith("_fast")
    assert load_config(recipe).encoder_spec.fit == ("crop" if is_papers else "squash")


@pytest.mark.parametrize(
    ("recipe", "words", "expected"),
    [
        ("r50_in1k", "", (224, "crop", 0.875)),
        ("r50_in1k", "--data.fit pad --data.image_size 64,400", ((64, 400), "pad", 1)),
        ("own_images", "--data.eval_crop 0.9 --data.image_size [48,48]", (48, "crop", 0.9)),
        ("own_images", "--data.eval_crop 0.9 --data.fit squash", (224, "squash", 1)),
    ],
)
def test_the_settings_say_what_an_encoder_sees(recipe, words, expected):
    spec = load_config(recipe, words.split()).encoder_spec
    assert (spec.image_size, spec.fit, spec.eval_crop) == expected


@pytest.mark.parametrize("size", ["64x400", "8,400", "64,4000", "32,32,32", "64.5,80", "64,", ""])
def test_a_size_that_is_none_is_refused_with_an_example(size):
    with pytest.raises(UserError, match=r"data\.image_size cannot be .* such as 64,400"):
        load_config("small_cpu", ["--data.image_size", size])


def test_growing_and_local_views_keep_a_rectangles_shape():
    settings = {"method.name": "dino", "method.local_views": 1, "train.epochs": 4}
    settings |= {"data.image_size": "56,280", "train.start_size": 32}
    config = load_config("small_cpu", flags(settings))
    sizes = [Feeding.of(config).size_in_epoch(epoch) for epoch in range(4)]
    assert sizes == [(32, 160), (40, 200), (48, 240), (56, 280)]
    assert Feeding.of(config).view_specs(3)[2].size == (24, 120)
    assert Feeding.of(config).view_specs(3, sizes[0])[2].size == (16, 80)


@pytest.mark.parametrize(
    ("fit", "settings"),
    [
        ("squash", {"train.start_size": 16}),
        ("pad", QUICK | {"method.name": "swav", "method.local_views": 1}),
        ("crop", {"model.backbone": "test_vit", "train.epochs": 1, "data.eval_crop": 0.9}),
    ],
)
def test_a_rectangular_run_trains_resumes_and_is_reported(strips, tmp_path, fit, settings):
    run = tmp_path / "run"
    settings = settings | {"data.fit": fit, "data.image_size": "24,72"}
    train_tiny(strips, run, settings | {"run.stop_after_steps": 1})
    other = train_tiny(strips, run, settings | {"data.image_size": "72,24"}, fails=True)
    assert_refused(other, "data.image_size is [24, 72] there and [72, 24] here")
    assert dcfast("train", "--cfg", run / "config.toml").code == 0
    assert summary_of(run)["finished"]
    encoder = api.load_encoder(run)
    assert encoder.preprocess(strips / "val/disc/0.png").shape == (3, 24, 72)
    if fit == "squash":
        other, page = write_encoder(tmp_path / "other.safetensors"), tmp_path / "report.html"
        outcome = dcfast("report", run, other, "--data.image_size", "24,72", "--out", page)
        assert outcome.code == 0, outcome.err
        assert page.read_text().count("24 pixels high and 72 wide</td><td>squash") == 2


@pytest.mark.parametrize(("size", "teachers"), [("32", 32), ("16,64", (16, 64))])
def test_the_teacher_sees_all_that_its_student_sees(strips, tmp_path, size, teachers):
    """Although it was itself trained on crops."""
    teacher = write_encoder(tmp_path / "teacher.safetensors")
    distill = {"method.name": "distill", "method.teacher": teacher, "data.image_size": size}
    train_tiny(strips, tmp_path / "run", QUICK | distill)
    stored = open_encoder(teacher)
    spec = stored.spec.model_dump() | {"image_size": teachers, "fit": "squash"}
    paths = sorted((strips / "train").rglob("*.png"))
    images = torch.stack([make_transform(spec)(Image.open(path).convert("RGB")) for path in paths])
    features = stored.network(images).detach().numpy()
    varied = features.std(0) > 0.5 * features.std(0).mean()
    found = load_file(tmp_path / "run/teacher_features.safetensors")["values"].float().numpy()
    # The teacher's features are kept in float16 before they are standardised.
    np.testing.assert_allclose(found[:, varied], stats.zscore(features[:, varied]), atol=0.1)


@pytest.mark.parametrize(
    ("first", "given", "second"),
    [("pad", None, "pad"), ("crop", None, "squash"), ("pad", "crop", "crop")],
)
def test_a_run_from_an_encoder_keeps_its_fit_unless_that_crops(
    strips, tmp_path, first, given, second
):
    weights = write_encoder(tmp_path / "start.safetensors", fit=first)
    fit = {"data.fit": given} if given else {}
    train_tiny(strips, tmp_path / "run", QUICK | fit | {"model.weights": weights})
    assert open_encoder(tmp_path / "run").spec.fit == second
    assert tomllib.loads((tmp_path / "run/config.toml").read_text())["data"]["fit"] == second


def test_a_downloaded_model_sees_whole_images_unless_asked_for_timms_crop(strips, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **k: create(name, **k))
    image = Image.open(strips / "val/disc/0.png").convert("RGB")
    for settings, mode in [
        ({}, {"crop_mode": "squash", "crop_pct": 1}),
        ({"data.fit": "crop"}, {}),
    ]:
        encoder = api.load_encoder("test_resnet.r160_in1k", settings=settings)
        card = timm.data.resolve_model_data_config(encoder) | mode
        theirs = timm.data.create_transform(**card)
        # Pillow's rounding moves up to two levels, and this model's deviation is 0.5.
        assert (encoder.preprocess(image) - theirs(image)).abs().max() < 2.01 / 255 / 0.5


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
def test_preprocess_and_embed_give_a_large_photograph_the_same_input(tmp_path, fit):
    photo = tmp_path / "photo.jpg"
    Image.open(write_picture(tmp_path / "small.png", size=(400, 300))).resize((4000, 3000)).save(
        photo
    )
    encoder = api.load_encoder(write_encoder(tmp_path / "e.safetensors", fit=fit, format=ORDINARY))
    inputs = []
    encoder.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].clone()))
    for images in (photo, [photo]):
        api.embed(encoder, images)
        assert torch.equal(inputs[-1], encoder.preprocess(photo))


@pytest.mark.parametrize(("fit", "size"), [("squash", "32"), ("pad", "32,96"), ("crop", "32,96")])
def test_every_export_states_what_predict_does(strips, tmp_path, fit, size):
    encoder = write_encoder(tmp_path / "encoder.safetensors", "test_resnet")
    settings = {"data.root": strips, "data.fit": fit, "data.image_size": size, "eval.steps": 20}
    scored("linear", encoder, tmp_path, settings | {"data.eval_crop": 0.9})
    classifier, labels = tmp_path / "linear.safetensors", tmp_path / "labels.csv"
    assert dcfast("predict", classifier, strips / "val", "--out", labels).code == 0
    rows = list(csv.DictReader(labels.read_text().splitlines()))
    pictures = [Image.open(row["path"]).convert("RGB") for row in rows]

    def check(logits, classes):
        assert [classes[n] for n in logits.argmax(1)] == [row["label"] for row in rows]
        confidence = [float(row["confidence"]) for row in rows]
        assert logits.softmax(1).amax(1).tolist() == pytest.approx(confidence, abs=1e-3)

    exported = tmp_path / "timm.safetensors"
    assert dcfast("export", classifier, "--format", "timm", "--out", exported).code == 0
    with safe_open(exported, "pt") as file:
        record = json.loads(file.metadata()["dcfast"])
    images = torch.stack([*map(make_transform(record["spec"]), pictures)])
    model = timm.create_model(**record["timm"]).eval()
    model.load_state_dict(load_file(exported))
    check(model(images), record["classes"])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    levels = 255 * torch.tensor(record["spec"]["std"]).view(3, 1, 1)
    assert ((torch.stack([*map(transform, pictures)]) - images) * levels).abs().max() < 2.01

    if fit == "pad":  # Tracing takes seconds, and a graph differs only by its size and its record.
        graph = tmp_path / "classifier.onnx"
        assert dcfast("export", classifier, "--format", "onnx", "--out", graph).code == 0
        session = onnxruntime.InferenceSession(graph)
        stated = json.loads(session.get_modelmeta().custom_metadata_map["dcfast"])
        assert stated["spec"] == record["spec"]
        check(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), stated["classes"])


def test_a_detector_takes_no_rectangle(tmp_path):
    encoder = write_encoder(tmp_path / "encoder.safetensors")
    outcome = run_eval("detect", encoder, tmp_path, {"data.image_size": "64,128"})
    assert "one number: the short side" in refusal(outcome)
