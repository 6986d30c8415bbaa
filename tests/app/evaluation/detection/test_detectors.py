"""The detectors, from the command to the result."""

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from safetensors.torch import load_file

from dcfast.evaluation.detection import protocol
from dcfast.evaluation.detection.detector import build_detector, default_short_side, find_levels
from dcfast.evaluation.encoders import open_eval_encoder
from dcfast.evaluation.evaluate import evaluate
from support.evaluating import run_eval, scored, write_encoder
from support.objects import box_of, write_coco, write_voc
from support.ranks import run_ranks
from support.runs import largest_gap, this_world

SHORT = {"eval.steps": 2, "train.batch_size": 2, "data.image_size": 32, "data.workers": 0}


def frugal_detector(*arguments):
    """With few proposals, since each costs as much here as in a full-sized image."""
    detector = build_detector(*arguments)
    detector.roi_heads.fg_bg_sampler.batch_size_per_image = 8
    detector.roi_heads.detections_per_img = 2
    detector.roi_heads.score_thresh = 0.0
    detector.rpn._post_nms_top_n = {"training": 16, "testing": 8}
    return detector


@pytest.fixture
def frugal(monkeypatch):
    monkeypatch.setattr(protocol, "build_detector", frugal_detector)


def test_a_resnet_gets_the_usual_pyramid(tmp_path):
    encoder = open_eval_encoder(str(write_encoder(tmp_path / "r18.safetensors", "resnet18")))
    assert find_levels(encoder) == [(n, 2 << n, 32 << n) for n in (1, 2, 3, 4)]
    assert default_short_side(encoder) == 800
    detector = build_detector("detect", encoder, 20, 800)
    assert detector.rpn.anchor_generator.sizes == ((32,), (64,), (128,), (256,), (512,))
    assert detector.transform.min_size == tuple(range(480, 801, 32))
    assert (detector.transform.max_size, detector.backbone.out_channels) == (1333, 256)
    assert detector.transform.image_mean == encoder.spec.mean


def trained(out):
    return load_file(next(out.glob("work/detect-*/detect-*.safetensors")))


@pytest.mark.usefixtures("frugal")
def test_detection_trains_the_encoder_and_resumes_to_the_same_bits(finished_run, tmp_path):
    settings = {**SHORT, "data.root": write_voc(tmp_path / "voc")}
    result = scored("detect", finished_run, tmp_path / "whole", settings)
    assert (result["images"], result["train_images"]) == (5, 4)
    assert {"ap", "ap50", "ap75"} < set(result)
    weights = trained(tmp_path / "whole")
    for name, start in open_eval_encoder(str(finished_run)).network.named_parameters():
        assert not torch.equal(weights[f"model/detector.backbone.encoder.{name}"], start)

    run_eval("detect", finished_run, tmp_path, {**settings, "run.stop_after_steps": 1})
    assert not (tmp_path / "detect.json").exists()
    assert scored("detect", finished_run, tmp_path, settings) == result
    assert largest_gap(trained(tmp_path), weights) == 0


@pytest.mark.usefixtures("frugal")
def test_a_detector_takes_the_bands_of_deep_images(finished_run, tmp_path):
    root = write_voc(tmp_path / "voc")
    for path in root.rglob("*.jpg"):  # A file's contents decide its format.
        values = 16 * np.asarray(Image.open(path), np.uint16)[..., [0, 1, 2, 0, 1]]
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")
    result = scored("detect", finished_run, tmp_path, {**SHORT, "data.root": root})
    assert (result["images"], result["settings"]["pixel_format"]["channels"]) == (5, 5)
    assert trained(tmp_path)["model/detector.backbone.encoder.blocks.0.conv.weight"].shape[1] == 5


class Oracle(torch.nn.Module):
    """Stands in for a trained detector: it finds the bright rectangle, in torchvision's terms."""

    def __init__(self, dog):
        super().__init__()
        self.dog, self.weight, self.seen = dog, torch.nn.Parameter(torch.ones(())), []

    def forward(self, images, targets=None):
        if self.training:
            assert all(target["labels"].tolist() == [self.dog] for target in targets)
            return {"loss_box": self.weight.square()}
        mask = images[0].mean(0) > 2 / 3
        rows, columns = mask.nonzero().T
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        self.seen.append(tuple(box.tolist()))
        found = {"boxes": box[None].float(), "labels": torch.tensor([self.dog])}
        return [{**found, "scores": 1 / box[:1], "masks": mask[None, None].float()}]


def detect_on_ranks(run, folder):
    world, outcomes = this_world(), []
    for task, data, dog in (("detect", "voc", 12), ("segment", "coco", 2)):
        oracle = Oracle(dog)
        protocol.build_detector = lambda *_, oracle=oracle: oracle
        flags = {**SHORT, "data.root": str(folder / data), "train.batch_size": 3}
        outcomes.append(
            (evaluate(task, str(run), flags, world, out=folder / "oracle"), oracle.seen)
        )
    protocol.build_detector = frugal_detector
    return outcomes, evaluate("segment", str(run), flags, world, out=folder / "real")


def test_each_image_is_scored_once_on_two_ranks(finished_run, tmp_path):
    write_voc(tmp_path / "voc"), write_coco(tmp_path / "coco")
    (first, real), (second, _) = run_ranks(detect_on_ranks, 2, finished_run, tmp_path)
    for (result, seen), (_, rest) in zip(first, second, strict=True):
        assert sorted(seen + rest) == [box_of(number) for number in range(5)]
        assert result["images"] == 5
    assert (first[0][0]["ap"], first[1][0]["box_ap"], first[1][0]["mask_ap"]) == pytest.approx(
        [100] * 3
    )
    assert (real["images"], real["world_size"]) == (5, 2)
    assert np.isfinite([real["box_ap"], real["mask_ap"]]).all()


@pytest.mark.usefixtures("frugal")
def test_segmentation_in_micro_batches_with_an_unreadable_image(finished_run, tmp_path):
    (write_coco(tmp_path / "coco", 6) / "val2017" / "1.jpg").write_bytes(b"")
    settings = {**SHORT, "data.root": tmp_path / "coco", "data.workers": 1, "eval.steps": 1}
    settings |= {"train.batch_size": 4, "train.micro_batch_size": 2}
    outcome = run_eval("segment", finished_run, tmp_path, settings)
    assert "1.jpg" in outcome.out
    assert "on 5 images" in outcome.out
