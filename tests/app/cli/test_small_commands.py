import pkgutil
import subprocess
import sys
import tomllib
from importlib import metadata
from itertools import count

import pytest

from dcfast import doctor
from dcfast.runtime import console
from support.runs import REPOSITORY, dcfast

SLOW_IMPORTS = (
    "deepspeed",
    "matplotlib",
    "scipy",
    "sklearn",
    "timm",
    "torch._dynamo",
    "torchvision",
)


def test_help_does_not_import_torch():
    check = "import sys, dcfast.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_a_command_imports_only_what_it_uses(finished_run, images, tmp_path):
    commands = [
        ["data", images],
        ["embed", finished_run, images, "--out", tmp_path / "features.npz"],
        ["eval", "knn", finished_run, "--out", tmp_path],
    ]
    program = f"""
import sys
from dcfast.cli import app
for words in {[list(map(str, words)) for words in commands]}:
    app(words, standalone_mode=False)
print(sorted(sys.modules.keys() & {set(SLOW_IMPORTS)}))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("[]\n"), done


def test_long_work_shows_its_progress_in_a_log_file(monkeypatch, caplog):
    monkeypatch.setattr(console, "monotonic", count(step=2).__next__)
    with caplog.at_level("INFO", "dcfast"):
        assert list(console.track(range(8), "features", 8)) == list(range(8))
    assert caplog.messages == [
        "features: 37% done, 0:00:13 left.",
        "features: 75% done, 0:00:06 left.",
    ]


def test_no_module_hides_another_when_a_launcher_puts_the_package_first_on_the_path():
    ours = {module.name for module in pkgutil.iter_modules([REPOSITORY / "dcfast"])} - {"__main__"}
    assert not ours & {*sys.stdlib_module_names, *metadata.packages_distributions()}


def test_a_recipe_and_a_study_of_one_name_can_both_be_printed():
    assert "[adapter]" in dcfast("recipes", "own_images").out
    assert "[arms." in dcfast("recipes", "studies/own_images").out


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
