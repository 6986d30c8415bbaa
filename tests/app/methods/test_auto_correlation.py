"""The auto-correlation variant: its formula, its ranks, and the runs that were stored before it."""

import tarfile
from types import SimpleNamespace

import pytest
import torch

from dcfast.artifacts.metrics import read_metrics
from dcfast.config import load_config
from dcfast.config.parts import Networks
from dcfast.engine.trainer import Trainer
from dcfast.pretraining.task import PretrainTask
from dcfast.runs.folder import RunFolder
from dcfast_kernels import ColoringTarget
from support.ranks import run_ranks
from support.runs import REPOSITORY, assert_refused, dcfast, endless_plan, flags, this_world
from support.traffic import count_traffic

ROWS, ALPHA = 11, 0.3
# The fused loss builds the matrix for the first width, and never does for the second.
WIDTHS = (6, 40)


def variant(width):
    settings = {"method.width": width, "method.alpha": ALPHA, "train.batch_size": ROWS}
    settings |= {"method.correlation": "auto", "coloring.correlation": "auto", "coloring.width": 4}
    config = load_config("small_cpu", flags(settings))
    return config, PretrainTask(Networks.of(config), ColoringTarget(torch.eye(4)), this_world())


def embeddings(width):
    draws = torch.randn(ROWS, 3, width, generator=torch.Generator().manual_seed(0))
    return draws[:, :1] + draws[:, 1:] * torch.tensor([[0.5], [2.0]]) + 3


def as_written(views):
    def standardized(z):
        return (z - z.mean(0)) / (z.var(0, correction=0) + 1e-5).sqrt()

    first, second = map(standardized, views.unbind(1))
    mean = standardized((first + second) / 2)
    matrix = mean.T @ mean / ROWS
    off_diagonal = matrix.square().sum() - matrix.diagonal().square().sum()
    return (1 - (first * second).mean(0)).square().sum() + ALPHA * off_diagonal


def loss_and_gradient(width):
    world = this_world()
    own = embeddings(width)[world.rank :: world.size].requires_grad_()
    loss = variant(width)[1].method.losses({"embeddings": own})["whitening"]
    # Averaging over ranks divides by their number.
    return loss.item(), torch.autograd.grad(loss, own)[0] / world.size


def assert_as_written(width, loss, gradient, rows=slice(None)):
    views = embeddings(width).double().requires_grad_()
    expected = as_written(views)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    wanted = torch.autograd.grad(expected, views)[0][rows]
    assert (gradient - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("width", WIDTHS)
def test_the_loss_is_its_formula(width):
    assert_as_written(width, *loss_and_gradient(width))


def losses_and_waits():
    config, task = variant(WIDTHS[1])
    world = this_world()
    batch = SimpleNamespace(views=list(torch.randn(2, world.row_counts(ROWS)[world.rank], 3, 8, 8)))
    with Trainer(task, endless_plan(config), world, None) as trainer:
        trainer.train_step(batch)
        with count_traffic() as counts:
            trainer.train_step(batch)
    return [loss_and_gradient(width) for width in WIDTHS], counts["waits"]


def test_two_ranks_with_unequal_shares_give_the_formula_and_never_wait():
    for rank, (results, waits) in enumerate(run_ranks(losses_and_waits, 2)):
        assert waits == 0
        for width, result in zip(WIDTHS, results, strict=True):
            assert_as_written(width, *result, rows=slice(rank, None, 2))


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """A run that d812d6f stopped, to be edited into others that it could have."""
    with tarfile.open(REPOSITORY / "tests/fixtures/format_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return RunFolder(tmp_path / "stopped")


def test_a_stored_run_of_the_variant_goes_on_with_one_view(stopped):
    stopped.config.write_text(stopped.config.read_text().replace('"cross"', '"auto"', 1))
    command = (stopped.path.parent / "command.txt").read_text().split()
    command += ["--run.dir", "stopped", "--method.correlation", "auto"]
    assert_refused(dcfast(*command, "--method.auto_views", 2), "auto_views is 1 there and 2 here")
    assert dcfast(*command, "--run.stop_after_steps", 5).code == 0
    # With one view the diagonal costs nothing, and no other entry can cost more than α.
    before, after = (row["whitening"] for row in read_metrics(stopped.metrics)[-2:])
    assert after < 0.0051 * 16 * 15 < before
    assert stopped.read_config().method.auto_views == 1


def test_another_stored_run_is_not_given_that_reading(stopped):
    assert load_config(str(stopped.config), ["--method.correlation=auto"]).view_count == 2
    barlow = 'name = "barlow"\nalpha = 0.0051\ncorrelation = "cross"\nshared = true'
    stopped.config.write_text(stopped.config.read_text().replace(barlow, 'name = "vicreg"'))
    assert stopped.read_config().method.name == "vicreg"
