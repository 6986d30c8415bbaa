"""Short runs that reach every dependency, which `make test-versions` repeats on other releases."""

import json
import subprocess
import sys

import timm
from safetensors.torch import save_file

from dcfast.artifacts.metrics import read_metrics
from support.runs import REPOSITORY, SCRIPTS, dcfast, flags, tiny_flags


def test_the_launcher_trains_on_two_ranks_and_the_run_is_reported(images, tmp_path):
    words = tiny_flags(images, tmp_path, {"engine.zero_stage": 2})
    launcher = [SCRIPTS / "deepspeed", "--num_gpus=2", REPOSITORY / "dcfast/train.py"]
    subprocess.run([*launcher, "--cfg=small_cpu.toml", *words], check=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["finished"], summary["world_size"]) == (True, 2)
    first, *_, last = read_metrics(tmp_path / "metrics.jsonl")
    assert last["loss"] < 0.9 * first["loss"]
    assert dcfast("report", tmp_path).code == 2  # An old typer lets a required option be left out.
    assert dcfast("report", tmp_path, "--out", tmp_path / "report.html").code == 0


def test_the_default_run_takes_timm_s_models(images, tmp_path):
    for name in ("test_efficientnet", "test_vit"):
        (tmp_path / name).mkdir()
        save_file(timm.create_model(name).state_dict(), tmp_path / name / "model.safetensors")
        card = {"architecture": name, "pretrained_cfg": {"tag": "r160_in1k"}}
        (tmp_path / name / "config.json").write_text(json.dumps(card))
    settings = {
        "data.root": images,
        "run.dir": tmp_path / "run",
        "model.weights": tmp_path / "test_efficientnet/model.safetensors",
        "method.teacher": tmp_path / "test_vit/model.safetensors",
        "train.epochs": 1,
    }
    outcome = dcfast("train", *flags(settings))
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "run/summary.json").read_text())["finished"]


CHECKOUT = """
import importlib.metadata as metadata, sys

def without_dcfast(name, find=metadata.Distribution.from_name):
    if name == "dcfast":
        raise metadata.PackageNotFoundError(name)
    return find(name)

metadata.Distribution.from_name = without_dcfast
sys.modules["imagecodecs"] = sys.modules["tifffile"] = None
from dcfast.cli import main
main(sys.argv[1:])
"""


def test_ordinary_pictures_need_neither_the_package_s_metadata_nor_the_codecs(images, tmp_path):
    words = tiny_flags(images, tmp_path, {"target.kind": "identity", "run.stop_after_steps": 1})
    command = [sys.executable, "-c", CHECKOUT, "train", "--cfg=small_cpu", *words]
    subprocess.run(command, check=True)
    assert json.loads((tmp_path / "run.json").read_text())["made_by"].startswith("dcfast 0.")
