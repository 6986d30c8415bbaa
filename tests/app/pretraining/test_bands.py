"""Deep images and any number of bands, from a run to everything that uses its encoder."""

import json
import re
import shutil
from dataclasses import asdict

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import tifffile
import timm
import torch
from PIL import Image
from torch import nn

import dcfast as api
from dcfast.artifacts.files import load_tensors
from dcfast.config.schema import DataSettings
from dcfast.models.channels import adapt_channels
from dcfast.pixels import format_for_learning
from dcfast.runs.encoder_file import load_encoder_file
from dcfast.runs.folder import RunFolder
from dcfast.runs.weights import open_weights
from dcfast_loaders import PixelFormat, open_images, wrap_dataset
from support.evaluating import refusal, run_eval, scored, write_encoder
from support.export_docs import documented, make_transform
from support.needs import outside_data
from support.pixels import picture
from support.runs import (
    TINY,
    dcfast,
    flags,
    largest_gap,
    last_checkpoint,
    snapshot,
    study_jobs_in_this_process,
    tiny_flags,
    train_tiny,
)

QUICK = {"coloring.weight": 0, "train.epochs": 1, "train.batch_size": 4, "eval.knn": False}


def write_scenes(root, bands, *, white=4095):
    """Two classes of 32×32 TIFF files, in which each band has a range of its own."""
    random, scales = np.random.RandomState(0), np.linspace(1, 0.3, bands)
    for split, count in {"train": 6, "val": 2}.items():
        for label in range(2):
            (folder := root / split / f"class{label}").mkdir(parents=True)
            for number in range(count):
                values = random.uniform(0.3 * label, 0.7 + 0.3 * label, (32, 32, bands))
                write_tiff(folder / f"{number}.tif", (white * scales * values).astype(np.uint16))
    return root


def write_tiff(path, values):
    layout = {"planarconfig": "contig"} if values.squeeze().ndim == 3 else {}
    tifffile.imwrite(path, values.squeeze(), photometric="minisblack", **layout)


def by_hand(path, spec):
    """What docs/deploying.md tells a program without dcfast to do."""
    pixels = documented("to_pixels")(tifffile.imread(path), spec["pixel_format"])
    return make_transform(spec)(pixels).as_subclass(torch.Tensor)


def succeed(*words):
    outcome = dcfast(*words)
    assert outcome.code == 0, outcome.err
    return outcome.out


def features(encoder, images, **options):
    return torch.from_numpy(api.embed(encoder, images, **options)[0])


def format_of(run):
    return load_encoder_file(run / "encoder.safetensors").spec.pixel_format


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 13)


@pytest.fixture(scope="module")
def gray(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("gray"), 1)


@pytest.fixture(scope="module")
def scenes_run(scenes, tmp_path_factory):
    train_tiny(scenes, run := tmp_path_factory.mktemp("run"), QUICK)
    return run


@pytest.fixture(scope="module")
def gray_run(gray, tmp_path_factory):
    train_tiny(gray, run := tmp_path_factory.mktemp("run"), QUICK)
    return run


@pytest.fixture(params=["made up", "sentinel2"])
def thirteen_bands(request, scenes):
    return scenes if request.param == "made up" else outside_data("scientific") / "sentinel2"


def assert_last_band_counts(run, images, folder):
    original = min(images.rglob("*.tif"))
    values = tifffile.imread(original)
    assert values.shape[2] == 13
    write_tiff(folder / "same.tif", values)
    write_tiff(folder / "other.tif", np.dstack([values[..., :12], values[::-1, :, 12] // 2]))
    first, same, other = features(run, [original, folder / "same.tif", folder / "other.tif"])
    torch.testing.assert_close(same, first)
    assert (other - first).norm() > 1e-3 * first.norm()


def test_thirteen_bands_go_through_every_command(thirteen_bands, tmp_path):
    run, graph, settings = tmp_path / "run", tmp_path / "run.onnx", {"train.batch_size": 4}
    assert "Pixels: 13 bands" in train_tiny(thirteen_bands, run, settings).out
    assert_last_band_counts(run, thirteen_bands, tmp_path)
    words = tiny_flags(thirteen_bands, run, settings)
    succeed("preview", "--cfg", "small_cpu", "--out", tmp_path / "sheet.png", *words)
    assert np.asarray(Image.open(tmp_path / "sheet.png"))[6:166, 72:232].std() > 10
    succeed("report", run, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(part in page for part in ("Nearest neighbours", "the matrices", "13 bands"))
    said = succeed("export", run, "--format", "onnx", "--out", graph)
    assert re.search(r"less [\d.]+ and divided by [\d.]+\n", said)
    for encoder in (run, graph):
        succeed("embed", encoder, thirteen_bands, "--out", tmp_path / f"{encoder.name}.npz")
    ours, its = (np.load(tmp_path / f"{name}.npz")["features"] for name in ("run", "run.onnx"))
    np.testing.assert_allclose(its, ours, rtol=1e-4, atol=1e-5)
    assert onnxruntime.InferenceSession(graph).get_inputs()[0].shape[1] == 13


@pytest.mark.parametrize(
    "weights", ["made up", pytest.param("downloaded", marks=pytest.mark.pretrained)]
)
def test_the_default_adapts_its_start_and_its_teacher(
    thirteen_bands, finished_run, weights, tmp_path
):
    settings = {"data.root": thirteen_bands, "run.dir": tmp_path / "run", "train.epochs": 1}
    if weights == "made up":
        settings |= {"model.weights": finished_run, "method.teacher": finished_run}
    succeed("train", *flags(settings | {"data.workers": 0, "eval.knn": False}))
    assert_last_band_counts(tmp_path / "run", thirteen_bands, tmp_path)


@pytest.mark.parametrize("channels", [1, 4, 13])
@pytest.mark.parametrize("backbone", ["resnet18", "test_vit", "test_efficientnet"])
def test_rgb_weights_adapt_as_in_timm(backbone, channels, tmp_path):
    stored = load_encoder_file(write_encoder(tmp_path / "rgb.safetensors", backbone, size=160))
    overlay = {"state_dict": stored.network.state_dict()}
    peer = timm.create_model(
        backbone, True, pretrained_cfg_overlay=overlay, num_classes=0, in_chans=channels
    )
    adapted = adapt_channels(stored.network, stored.spec, channels, "it").state_dict()
    rebuilt = stored.spec.with_format(PixelFormat(channels)).restore(adapted)
    batch = torch.randn(2, channels, 160, 160)
    torch.testing.assert_close(rebuilt(batch), peer.eval()(batch))


@pytest.mark.parametrize("backbone", ["resnet18", "test_vit"])
def test_a_state_dict_for_thirteen_bands_is_taken_as_it_is(backbone, tmp_path):
    peer = timm.create_model(backbone, num_classes=0, in_chans=13).eval()
    safetensors.torch.save_file(peer.state_dict(), tmp_path / "weights.safetensors")
    batch = torch.randn(1, 13, 160, 160)
    opened = open_weights(tmp_path / "weights.safetensors", 160, backbone)
    torch.testing.assert_close(opened.network(batch), peer(batch))


def test_new_images_are_read_with_the_runs_range(gray, gray_run, tmp_path):
    """The second is darker, and must stay so even when it is embedded alone."""
    values = tifffile.imread(gray / "val/class1/0.tif")
    spec = load_tensors(gray_run / "encoder.safetensors", "encoder")[1]["spec"]
    assert 3900 < spec["pixel_format"]["range"][0][1] <= 4095
    encoder = api.load_encoder(gray_run)
    for name, image in {"bright.tif": values, "dark.tif": values // 20}.items():
        write_tiff(path := tmp_path / name, image)
        torch.testing.assert_close(encoder.preprocess(path), by_hand(path, spec))
        torch.testing.assert_close(features(gray_run, path), encoder(by_hand(path, spec)[None]))


def test_the_encoders_bands_keep_their_range_in_files_of_another_layout(scenes, scenes_run):
    values = tifffile.imread(path := scenes / "val/class0/0.tif")
    longer = [np.dstack([values[..., :1], values])]
    found = features(scenes_run, longer, settings={"data.bands": list(range(1, 14))})
    torch.testing.assert_close(found, features(scenes_run, path))


def test_a_fourth_band_stays_one_in_a_new_scene_where_it_is_flat(tmp_path):
    train_tiny(images := write_scenes(tmp_path / "images", 4), run := tmp_path / "run", QUICK)
    values = tifffile.imread(images / "val/class0/0.tif")
    values[..., 3] = 700
    tifffile.imwrite(path := tmp_path / "water.tif", values, photometric="rgb")
    spec = load_tensors(run / "encoder.safetensors", "encoder")[1]["spec"]
    expected = api.load_encoder(run)(by_hand(path, spec)[None])
    torch.testing.assert_close(features(run, path), expected)


def test_the_manuals_preprocessing_takes_8_bit_bands(tmp_path):
    write_tiff(path := tmp_path / "a.tif", values := picture(0, 4)[:, :32])
    spec = {"image_size": 32, "eval_crop": 1, "mean": [0], "std": [1]}
    found = by_hand(path, spec | {"pixel_format": asdict(open_images(path).format)})
    torch.testing.assert_close(found, torch.from_numpy(values).permute(2, 0, 1) / 255)


def test_chosen_bands_are_not_taken_from_files_with_other_bands(scenes, tmp_path):
    train_tiny(scenes, run := tmp_path / "run", QUICK | {"data.bands": "3,2,1"})
    words = "embed", run, write_scenes(tmp_path / "other", 5), "--out", tmp_path / "a.npz"
    assert "reads [3, 2, 1] of 13 bands, but" in refusal(dcfast(*words))
    succeed(*words, "--data.bands", "2,1,0")


def test_a_range_is_never_measured_on_one_image(gray, finished_run, tmp_path):
    words = "embed", finished_run, gray / "val/class0/0.tif", "--out", tmp_path / "a.npz"
    assert "would take its brightness away" in refusal(dcfast(*words))
    succeed(*words, "--data.range=0,4095")


def test_embed_says_when_it_adapts_an_encoder(gray, gray_run, scenes, tmp_path):
    for root in (gray, scenes):
        log = succeed("embed", gray_run, root / "val", "--out", tmp_path / "a.npz", "--force")
        assert ("adapted to the 13" in log) == (root == scenes)


def test_floats_from_0_to_1_need_no_range(finished_run):
    encoder, image = api.load_encoder(finished_run), 0.5 * torch.rand(3, 32, 32)
    spec = encoder.preprocess.spec
    mean, std = torch.tensor([spec.mean, spec.std]).view(2, 3, 1, 1)
    expected = (image - mean) / std
    torch.testing.assert_close(encoder.preprocess(image), expected)
    torch.testing.assert_close(features(finished_run, [image]), encoder(expected[None]))


def test_a_run_resumes_with_its_format_and_is_bound_to_it(scenes, tmp_path, monkeypatch):
    settings = QUICK | {"data.bands": "3,2,1,7"}
    train_tiny(scenes, tmp_path / "whole", settings)
    train_tiny(scenes, run := tmp_path / "run", settings | {"run.stop_after_steps": 1})
    before = snapshot(run)
    for key, value in {"data.bands": "3,2,1", "data.range": "0,4095"}.items():
        assert f"{key} is" in train_tiny(scenes, run, settings | {key: value}, fails=True).err
    assert snapshot(run) == before
    monkeypatch.setattr("dcfast.pixels.measure_format", None)
    succeed("train", "--cfg", run / "config.toml")
    ours, whole = (
        load_tensors(f / "encoder.safetensors", "encoder") for f in (run, tmp_path / "whole")
    )
    torch.testing.assert_close(ours[0], whole[0], rtol=0, atol=0)
    assert ours[1] == whole[1]
    assert format_of(run).bands == (3, 2, 1, 7)


def test_a_runs_settings_serve_other_images_without_its_range(gray_run, images, tmp_path):
    succeed(
        "train", "--cfg", gray_run / "config.toml", "--data.root", images, "--run.dir", tmp_path
    )
    assert format_of(tmp_path) == PixelFormat()


@pytest.mark.parametrize("given", ["-5,100,0,2000", [[-5, 100], [0, 2000]], "[[-5,100],[0,2000]]"])
def test_a_range_can_be_given_for_each_band(scenes, given, tmp_path):
    settings = TINY | QUICK | {"data.bands": [12, 0], "data.range": given, "data.mean": [0.1, 0.2]}
    api.pretrain(scenes, tmp_path, recipe="small_cpu", settings=settings)
    assert format_of(tmp_path).range == ((-5, 100), (0, 2000))
    assert load_encoder_file(tmp_path / "encoder.safetensors").spec.mean == (0.1, 0.2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.range": "9,1"}, "smaller value first"),
        ({"data.range": "0,1,2"}, "pairs of black and white"),
        ({"data.range": "0,1,0,1"}, "range"),
        ({"data.bands": "13"}, "band"),
        ({"data.mean": "0.5,0.5"}, "data.mean has 2 values, but the images give 13"),
    ],
)
def test_settings_that_do_not_fit_the_images_are_refused(scenes, settings, cause, tmp_path):
    assert cause in refusal(train_tiny(scenes, tmp_path / "run", QUICK | settings, fails=True))
    assert not (tmp_path / "run").exists()


def test_a_run_keeps_its_starts_range_unless_the_units_differ(gray_run, scenes_run, gray, tmp_path):
    for white, keeps in {3000: True, 60_000: False}.items():
        images = write_scenes(tmp_path / f"images{white}", 1, white=white)
        train_tiny(images, run := tmp_path / f"run{white}", QUICK | {"model.weights": gray_run})
        assert (format_of(run) == format_of(gray_run)) == keeps
    assert format_of(run).range[0][1] > 55_000
    outcome = train_tiny(gray, tmp_path / "no", QUICK | {"model.weights": scenes_run}, fails=True)
    assert "takes 13 channels, but these images give 3" in refusal(outcome)


def test_floats_from_0_to_1_are_not_blackened_by_a_range_of_counts(gray_run):
    split = wrap_dataset(list(images := torch.rand(4, 3, 8, 8))).train
    split = split.with_format(format_for_learning(format_of(gray_run), split, DataSettings()))
    assert split.read(0).equal(images[0])


def test_a_chosen_window_is_kept_however_narrow(gray, tmp_path):
    train_tiny(gray, first := tmp_path / "first", QUICK | {"data.range": "2000,2100"})
    train_tiny(gray, second := tmp_path / "second", QUICK | {"model.weights": first})
    assert scored("knn", second, tmp_path)["settings"]["pixel_format"]["range"][0] == [2000, 2100]


def test_a_run_from_before_formats_keeps_its_scaling_to_its_end(gray, tmp_path, monkeypatch):
    with monkeypatch.context() as before_formats:
        before_formats.setattr(
            "dcfast.pretraining.resolve._with_measured_format", lambda config, *_: config
        )
        train_tiny(gray, whole := tmp_path / "whole", QUICK)
        train_tiny(gray, run := tmp_path / "run", QUICK | {"run.stop_after_steps": 1})
    record = json.loads((run / "run.json").read_text())
    del record["pixel_format"], record["settings"]["data.bands"], record["settings"]["data.range"]
    (run / "run.json").write_text(json.dumps(record))
    assert "resuming after step 1" in train_tiny(gray, run, QUICK).out
    assert format_of(run) is None
    assert largest_gap(last_checkpoint(run), last_checkpoint(whole)) == 0


def test_the_teachers_cache_knows_the_format(gray, finished_run, tmp_path):
    settings = QUICK | {"method.name": "distill", "method.teacher": finished_run}
    logs = [
        train_tiny(gray, tmp_path / str(number), settings | {"data.range": span}).out
        for number, span in enumerate(["0,1000", "0,2000", "0,1000"])
    ]
    assert ["12 images are in its cache" in log for log in logs] == [False, False, True]
    succeed("report", tmp_path / "0", tmp_path / "1", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert [key in page for key in ("coloring.weight", "coloring.width", "target.lr")] == [1, 0, 0]


def test_a_teacher_of_thirteen_bands_teaches_a_student_of_three(scenes, scenes_run, tmp_path):
    settings = {"method.name": "distill", "method.teacher": scenes_run, "data.bands": "3,2,1"}
    train_tiny(scenes, tmp_path, QUICK | settings)
    taught = load_tensors(RunFolder(tmp_path).teacher_features, "features")[0]["values"].float()
    own = features(scenes_run, scenes / "train")
    varied = own.std(0) > own.std(0).mean()
    expected = ((own - own.mean(0)) / own.std(0, correction=0))[:, varied]
    torch.testing.assert_close(taught[:, varied], expected, atol=0.05, rtol=0)


def test_an_rgb_encoder_gets_a_measured_range_which_its_classifier_keeps(
    gray, finished_run, tmp_path
):
    result = scored("linear", finished_run, tmp_path, {"data.root": gray, "eval.steps": 50})
    assert 3900 < result["settings"]["pixel_format"]["range"][0][1] <= 4095
    classifier, image = tmp_path / "linear.safetensors", gray / "val/class0/0.tif"
    succeed("predict", classifier, gray / "val", "--out", tmp_path / "all.csv")
    succeed("predict", classifier, image, "--out", tmp_path / "one.csv")
    together, alone = (
        (tmp_path / f).read_text().split()[1].split(",") for f in ("all.csv", "one.csv")
    )
    assert float(alone[2]) == pytest.approx(float(together[2]), abs=1e-5)

    with pytest.raises(api.UserError, match="images="):
        api.load_encoder(finished_run).preprocess(image)
    fitted = api.load_encoder(finished_run, images=gray / "val")
    torch.testing.assert_close(features(fitted, image)[0], features(finished_run, gray / "val")[0])
    out = succeed("embed", finished_run, gray / "val", "--out", tmp_path / "all.npz")
    flag = next(word for word in out.split() if word.startswith("--data.range="))
    succeed("embed", finished_run, image, "--out", tmp_path / "one.npz", flag)
    np.testing.assert_allclose(np.load(tmp_path / "one.npz")["features"], features(fitted, image))


def test_a_fine_tuned_classifier_of_thirteen_bands_is_exported(scenes, finished_run, tmp_path):
    rgb = write_encoder(tmp_path / "rgb.safetensors", "resnet18", format=PixelFormat())
    scored("finetune", rgb, tmp_path, {"data.root": scenes, "eval.steps": 1})
    classifier, out = tmp_path / "finetune.safetensors", tmp_path / "timm.safetensors"
    image = scenes / "val/class0/0.tif"
    succeed("predict", classifier, image, "--out", tmp_path / "labels.csv")
    succeed("export", classifier, "--format", "timm", "--out", out)
    tensors, record = load_tensors(out, "classifier")
    model = timm.create_model(**record["timm"]).eval()
    model.load_state_dict(tensors)
    confidence = model(by_hand(image, record["spec"])[None]).softmax(1).max().item()
    written = (tmp_path / "labels.csv").read_text().split(",")[-1]
    assert float(written) == pytest.approx(confidence, abs=1e-5)
    words = "--format", "torchvision", "--out", tmp_path / "no.safetensors"
    assert "--format timm" in refusal(dcfast("export", classifier, *words))


def test_exports_carry_the_range_or_refuse(gray, gray_run, tmp_path):
    source = write_encoder(tmp_path / "deep.safetensors", "resnet18", format=format_of(gray_run))
    succeed(
        "export", source, "--format", "torchvision", "--out", out := tmp_path / "tv.safetensors"
    )
    image = gray / "val/class0/0.tif"
    torch.testing.assert_close(features(out, image), features(source, image))
    outcome = dcfast("export", source, "--format", "detectron2", "--out", tmp_path / "no.pkl")
    assert "8-bit RGB" in refusal(outcome)


def test_an_encoder_refuses_other_bands_than_its_own(scenes_run, images, tmp_path):
    outcome = run_eval("knn", scenes_run, tmp_path, {"data.root": images})
    assert "takes 13 channels, but these images give 3" in refusal(outcome)


def test_ones_own_module_takes_its_own_channels(scenes, tmp_path):
    model = nn.Sequential(nn.Conv2d(13, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    arrays = [tifffile.imread(path) for path in sorted(scenes.glob("train/*/*.tif"))]
    api.pretrain(arrays, tmp_path / "run", model=model, settings=TINY | {"train.batch_size": 4})
    torch.testing.assert_close(
        features(model, arrays), features(tmp_path / "run", scenes / "train")
    )
    with pytest.raises(api.UserError, match=r"shape \(2, 96, 96\)"):
        api.pretrain(scenes, tmp_path / "no", model=model, settings={"data.bands": [0, 1]})


def test_a_study_compares_bands(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("dcfast.study.runner.run_jobs", study_jobs_in_this_process)
    study = tmp_path / "study.toml"
    study.write_text('recipe = "small_cpu"\nseeds = [0]\n[arms.all]\n[arms.one]\ndata.bands = [5]')
    words = (
        "study",
        study,
        *tiny_flags(scenes, tmp_path, {"train.batch_size": 4, "train.epochs": 1}),
    )
    succeed(*words)
    assert [format_of(tmp_path / arm / "seed-0").channels for arm in ("all", "one")] == [13, 1]
    assert "0 are left to do" in succeed(*words)


def test_a_report_shows_an_rgb_encoder_the_runs_bands(scenes, finished_run, tmp_path):
    train_tiny(scenes, tmp_path / "run", QUICK | {"data.bands": "3,2,1", "data.range": "0,3000"})
    rgb = shutil.copy(finished_run / "encoder.safetensors", tmp_path)
    words = "report", tmp_path / "run", rgb, "--out", tmp_path / "report.html", "--force"
    assert "scored now" in succeed(*words)
    assert "scored now" not in succeed(*words)
    result = json.loads((tmp_path / "encoder.safetensors.eval/knn.json").read_text())
    assert PixelFormat(**result["settings"]["pixel_format"]) == format_of(tmp_path / "run")


def test_the_demo_takes_thirteen_bands(scenes, tmp_path):
    succeed("demo", "--data", scenes, "--out", tmp_path, "--steps", 1)
    assert np.asarray(Image.open(next(tmp_path.glob("*-images/train/*/*.png")))).std() > 10


def test_a_report_describes_its_images_once(gray_run, finished_run, tmp_path):
    run = shutil.copytree(gray_run, tmp_path / "run")
    rgb = shutil.copy(finished_run / "encoder.safetensors", tmp_path)
    assert succeed("report", run, rgb, "--out", tmp_path / "report.html").count("Data:") == 1
