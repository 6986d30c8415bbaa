"""Features are held once, and a detector that cannot fit is refused before it starts."""

from types import SimpleNamespace

import psutil
import pytest

from dcfast_loaders.system import memory
from support.evaluating import refusal, run_eval, write_encoder
from support.feature_memory import peak_over_features
from support.objects import write_voc


@pytest.mark.parametrize("task", ["knn", "linear", "embed"])
def test_features_are_held_once(task):
    """A second copy would pass 2. The blocks weigh more here than in the full-size benchmark."""
    ratio, _ = peak_over_features(task, rows=24_000, queries=64, classes=4)
    assert 0.9 < ratio < 1.5


@pytest.mark.parametrize(("free", "cgroup"), [(8e9, []), (1e12, [8e9])], ids=["node", "container"])
def test_a_detector_too_large_for_memory_is_refused_before_any_work(
    tmp_path, monkeypatch, free, cgroup
):
    node = SimpleNamespace(available=free, total=1e12)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: node)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    monkeypatch.setattr(memory, "_cgroups", lambda: [memory.Allowance(n, 0) for n in cgroup])
    encoder = write_encoder(tmp_path / "r18.safetensors", "resnet18")
    voc = write_voc(tmp_path / "voc", sets={"train": 20, "val": 2})
    message = refusal(run_eval("detect", encoder, tmp_path / "eval", {"data.root": voc}))
    assert "16 images at once, with a short side of 800" in message
    assert "--train.micro_batch_size 4" in message
    assert not (tmp_path / "eval").exists()
