import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.config.schema import TargetSettings
from dcfast.targets.build import reshape
from dcfast_kernels import ColoringTarget
from support.runs import dcfast, tiny_flags

MATRIX = torch.randn(9, 9, generator=torch.Generator().manual_seed(0)) / 4


def make(images, folder, kind):
    outcome = dcfast(
        "target", "--cfg", "small_cpu", *tiny_flags(images, folder, {"target.kind": kind})
    )
    assert outcome.code == 0, outcome.err
    return ColoringTarget.load(folder / "target.safetensors").dense()


def test_the_identity_control_trains_nothing(images, tmp_path):
    assert torch.equal(make(images, tmp_path, "identity"), torch.eye(20))
    assert not (tmp_path / "target_metrics.jsonl").exists()


def test_autoencoders_have_no_kl_term_and_give_another_target(images, finished_run, tmp_path):
    vaes = ColoringTarget.load(finished_run / "target.safetensors").dense()
    assert (make(images, tmp_path, "autoencoder") - vaes).abs().max() > 1e-3
    assert "kl" not in read_metrics(tmp_path / "target_metrics.jsonl")[0]


@pytest.mark.parametrize("basis", ["aligned", "random"])
def test_another_basis_keeps_the_spectrum(basis):
    changed = reshape(MATRIX, TargetSettings(basis=basis), seed=0)
    torch.testing.assert_close(torch.linalg.svdvals(changed), torch.linalg.svdvals(MATRIX))
    assert (changed - MATRIX).norm() > 0.5 * MATRIX.norm()


def test_aligning_is_the_square_root_of_the_gram_matrix():
    aligned = reshape(MATRIX, TargetSettings(basis="aligned"), seed=0)
    torch.testing.assert_close(aligned @ aligned, MATRIX @ MATRIX.T)


def test_a_power_flattens_the_spectrum_and_keeps_its_sum():
    flat = reshape(torch.diag(torch.tensor([9.0, -1, 0])), TargetSettings(spectrum_power=0.5), 0)
    torch.testing.assert_close(flat, torch.diag(torch.tensor([7.5, -2.5, 0])))
