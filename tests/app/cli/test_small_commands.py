import pkgutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest

from dcfast import doctor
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
