import json
import pkgutil
import subprocess
import sys
import tomllib
from importlib import metadata

import numpy as np
import pytest
from PIL import Image

from dcfast import doctor
from dcfast.reports.matrices import run_correlations
from dcfast.runs.folder import RunFolder
from support.runs import REPOSITORY, dcfast


def test_help_does_not_import_torch():
    check = "import sys, dcfast.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_no_module_hides_another_when_a_launcher_puts_the_package_first_on_the_path():
    ours = {module.name for module in pkgutil.iter_modules([REPOSITORY / "dcfast"])} - {"__main__"}
    assert not ours & {*sys.stdlib_module_names, *metadata.packages_distributions()}


def test_recipes_are_listed_and_printed():
    assert "r18_in1k" in dcfast("recipes").out
    assert tomllib.loads(dcfast("recipes", "r18_in1k").out)["method"]["barlow"]["width"] == 4096


def test_the_doctor_checks_the_kernels_against_the_formula():
    findings = {finding.subject: finding for finding in doctor.examine()}
    for subject in ("kernels: torch", "kernels: triton", "DeepSpeed"):
        assert findings[subject].state == "ok", findings[subject]


@pytest.mark.parametrize(
    "where", ["dcfast.runtime.launch.whitening_loss", "dcfast.doctor.parity_error"]
)
def test_the_doctor_outlives_a_compiler_that_fails(monkeypatch, where):
    def fail(*arguments, **options):
        raise subprocess.CalledProcessError(1, "gcc")

    monkeypatch.setattr(where, fail)
    outcome = dcfast("doctor")
    assert "'gcc'" in outcome.out
    assert "loader: ffcv" in outcome.out


def test_the_doctor_explains_dependencies_that_do_not_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "dcfast.doctor", None)
    assert "dependencies do not load" in dcfast("doctor").err


def test_the_doctor_fails_on_wrong_numbers_and_says_how_to_get_an_extra(monkeypatch):
    right = doctor.whitening_loss

    def wrong(*views, backend):
        return right(*views, backend="reference") * (1 if backend == "reference" else 1.001)

    monkeypatch.setattr(doctor, "whitening_loss", wrong)
    monkeypatch.setattr(doctor, "PARITY_SHAPES", [(4, 5)])
    monkeypatch.setattr(doctor.extras, "is_installed", lambda name: False)
    outcome = dcfast("doctor")
    assert outcome.code == 1
    assert "FAILED" in outcome.out
    assert "nvidia-dali-cuda" in outcome.out


@pytest.mark.parametrize("own", [False, True], ids=["digits", "own images"])
def test_the_demo_scores_and_draws(images, tmp_path, own):
    words = ["--steps", 2, "--data", images] if own else ["--steps", 84]
    outcome = dcfast("demo", "--out", tmp_path, *words)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert f"{summary['knn_top1_untrained']:.1f}% before training" in outcome.out
    assert f"{summary['knn_top1']:.1f}% after" in outcome.out
    with Image.open(tmp_path / "matrices.png") as drawing:
        assert drawing.width > 2.5 * drawing.height
    if not own:
        assert summary["knn_top1_untrained"] < 55 < 70 < summary["knn_top1"]
        assert "warning" not in outcome.out
        matrices = run_correlations(RunFolder(tmp_path))
        likeness = np.corrcoef(matrices["C"].flatten(), matrices["E"].flatten())[0, 1]
        assert likeness >= 0.8
        assert f"0.00 before training, {likeness:.2f} after" in outcome.out
