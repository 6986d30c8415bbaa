"""`dcfast demo`, which is also the proof that pre-training learns."""

import json

import numpy as np
from PIL import Image

from dcfast.reports.matrices import run_correlations
from dcfast.runs.folder import RunFolder
from support.runs import dcfast


def demo(folder, *words):
    outcome = dcfast("demo", "--out", folder, *words)
    assert outcome.code == 0, outcome.err
    with Image.open(folder / "matrices.png") as drawing:
        assert drawing.width > 2.5 * drawing.height
    return outcome.out, json.loads((folder / "summary.json").read_text())


def both_scores(summary):
    return "{knn_top1_untrained:.1f}% before training, {knn_top1:.1f}% after".format(**summary)


def test_pretraining_on_digits_beats_the_untrained_encoder_and_pulls_c_towards_e(tmp_path):
    log, summary = demo(tmp_path, "--steps", 84)
    assert f"kNN accuracy: {both_scores(summary)}" in log
    assert summary["knn_top1_untrained"] < 55 < 70 < summary["knn_top1"]
    assert "warning" not in log
    matrices = run_correlations(RunFolder(tmp_path))
    likeness = np.corrcoef(matrices["C"].flatten(), matrices["E"].flatten())[0, 1]
    assert likeness >= 0.8
    assert f"0.00 before training, {likeness:.2f} after" in log


def test_the_demo_names_scores_of_pretraining_images_and_shows_no_unfair_baseline(images, tmp_path):
    words = ["--steps", 2, "--data", images / "train"]
    log, summary = demo(tmp_path, *words)
    assert f"kNN accuracy on pre-training images: {both_scores(summary)}" in log
    del summary["knn_untrained"], summary["knn"], summary["comparison"]  # As release 0.1 wrote it.
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    log, _ = demo(tmp_path, *words)
    assert f"kNN accuracy on pre-training images: {summary['knn_top1']:.1f}% after" in log
