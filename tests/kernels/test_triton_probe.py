"""One probe decides, for the losses, the augmentation and the compiler, whether Triton can run."""

import logging
import sysconfig

import pytest
import torch

from dcfast_kernels import backends, torch_steps

CARD = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def modern_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("CC", raising=False)
    cached = (backends.triton_obstacle, backends.uses_triton, backends.steps_for)
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


def old_card(patch, folder):
    patch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    return "8.0 or more, and this is 7.5"


def no_compiler(patch, folder):
    patch.setenv("PATH", str(folder))
    return "apt install gcc"


def no_headers(patch, folder):
    patch.setattr(sysconfig, "get_path", lambda *_: str(folder))
    return f"python{sysconfig.get_python_version()}-dev"


def unknown_triton(patch, folder):
    patch.setattr("triton.__version__", "4.0.1")
    return "and this is 4.0.1"


def test_with_a_card_a_compiler_and_the_headers_auto_takes_triton():
    assert backends.triton_obstacle(CARD) is None
    assert backends.uses_triton("auto", CARD, "Augmentation")
    assert not backends.uses_triton("torch", CARD, "Augmentation")


@pytest.mark.parametrize("fault", [old_card, no_compiler, no_headers, unknown_triton])
def test_auto_steps_aside_and_triton_refuses_with_the_remedy(monkeypatch, tmp_path, caplog, fault):
    remedy = fault(monkeypatch, tmp_path)
    with caplog.at_level(logging.INFO):
        assert backends.steps_for("auto", CARD, torch.bfloat16) is torch_steps
        assert not backends.uses_triton("auto", CARD, "Augmentation")
    assert caplog.text.count(remedy) == 2
    with pytest.raises(RuntimeError, match=remedy):
        backends.steps_for("triton", CARD, torch.bfloat16)
