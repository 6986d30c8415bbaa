"""Several real gloo ranks against one process."""

from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from loss_cases import CROSS, LOSSES, SHAPES, exact, formula, fused, relative_error, views

from dcfast_kernels import CorrelationAccumulator, compat, reference, whitening_loss
from support.ranks import run_ranks
from support.traffic import count_traffic

TRITON_LOSSES = ["whitening", "coloring-factored", "vicreg", "multiview"]
CASES = [
    (name, side, backend)
    for side in SHAPES
    for backend, names in [("torch", LOSSES), ("reference", CROSS), ("triton", TRITON_LOSSES)]
    for name in names
]
ACCUMULATORS = [(backend, auto) for backend in ("torch", "reference") for auto in (False, True)]
COMPAT = {
    "lightly-barlow": (compat.BarlowTwinsLoss(gather_distributed=True), "whitening", 1),
    "lightly-vicreg": (compat.VICRegLoss(gather_distributed=True), "vicreg", 1),
    "solo-barlow": (compat.barlow_loss_func, "whitening", 0.025),
}
# Uneven shares. Of four ranks, one holds a single row and one holds none.
BOUNDS = {2: [0, 7, None], 4: [0, 7, 8, 8, None]}


def inputs(side):
    """The first rank's rows lie apart from the rest, so statistics taken per rank would be off."""
    z1, z2 = views(*SHAPES[side])
    z1[:7] += 2
    return z1, z2


def head_weight(width):
    return torch.eye(width) + 0.05 * views(width, width, seed=1)[0]


def through_head(loss, z1, z2):
    weight = head_weight(z1.shape[1]).to(z1).requires_grad_()
    value = loss(z1 @ weight, z2 @ weight)
    return value.detach(), torch.autograd.grad(value, weight)[0]


def error_of(call):
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        call()
    return str(caught.value)


def on_each_rank(device):
    group, rank = dist.group.WORLD, dist.get_rank()
    own = slice(*BOUNDS[group.size()][rank : rank + 2])
    shares = {side: [z[own].to(device) for z in inputs(side)] for side in SHAPES}
    results = {}
    for name, side, backend in CASES:
        loss = fused(name, SHAPES[side][1], device, group=group, backend=backend)
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        ):
            results[name, side, backend] = through_head(loss, *shares[side])
        sent = [call.args[0] for call in reduces.call_args_list]
        sent += [call.args[1] for call in gathers.call_args_list]
        results["sent", name, side, backend] = sum(tensor.numel() for tensor in sent)

    z1, z2 = shares["batch-side"]
    for name, (loss, _, _) in COMPAT.items():
        results[name] = through_head(loss, z1, z2)
    for backend, auto in ACCUMULATORS:
        accumulator = CorrelationAccumulator(z1.shape[1], backend=backend)
        if len(z1):
            accumulator.update(z1 + 1000, None if auto else z2)
        results[backend, auto] = [accumulator.compute(group), accumulator.compute(group)]

    compiled = torch.compile(whitening_loss, fullgraph=True, backend="aot_eager")
    results["compiled"] = through_head(lambda a, b: compiled(a, b, group=group), z1, z2)
    counts = [len(range(SHAPES["batch-side"][0])[a:b]) for a, b in pairwise(BOUNDS[group.size()])]
    for backend in ("torch", "reference"):
        told = partial(whitening_loss, group=group, row_counts=counts, backend=backend)
        with count_traffic() as traffic:
            results["told", backend] = through_head(told, z1, z2)
        results["waits", backend] = traffic["waits"]
    results["miscounted"] = error_of(lambda: told(z1, z2, row_counts=[99] * group.size()))
    results["no gradient"] = whitening_loss(z1, z2, group=group)
    results["nan"] = whitening_loss(z1 * (torch.nan if rank == 0 else 1), z2, group=group)
    results["width"] = error_of(lambda: whitening_loss(z1[:, rank:], group=group))
    results["one row"] = error_of(lambda: whitening_loss(z1[: int(rank == 0)], group=group))
    if rank == 0:
        results["alone"] = whitening_loss(z1, z2)
    return results


@pytest.fixture(scope="module", params=[2, 4], ids="{}-ranks".format)
def ranks(request, device):
    return run_ranks(on_each_rank, request.param, device)


def assert_equals_one_process(ranks, key, name, side, scale=1):
    z1, z2 = (z.double() for z in inputs(side))
    value, gradient = through_head(formula(name, z1.shape[1]), z1, z2)
    values, gradients = zip(*(results[key] for results in ranks), strict=True)
    assert all(torch.equal(each, values[0]) for each in values), key
    assert relative_error(values[0].cpu(), scale * value) < 1e-4, key
    assert relative_error(torch.stack(gradients).mean(0).cpu(), scale * gradient) < 1e-4, key


@pytest.mark.parametrize(("name", "side", "backend"), CASES)
def test_loss_and_averaged_gradient_equal_one_process(ranks, name, side, backend):
    assert_equals_one_process(ranks, (name, side, backend), name, side)


def test_compat_losses_are_exact_across_ranks(ranks):
    for key, (_, name, scale) in COMPAT.items():
        assert_equals_one_process(ranks, key, name, "batch-side", scale)


def test_a_group_does_not_break_the_compiled_graph(ranks):
    assert_equals_one_process(ranks, "compiled", "whitening", "batch-side")


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_given_the_row_counts_a_loss_never_waits(ranks, backend):
    assert_equals_one_process(ranks, ("told", backend), "whitening", "batch-side")
    for results in ranks:
        assert results["waits", backend] == 0
        assert "row_counts is [99, 99" in results["miscounted"]


def test_loss_without_a_gradient(ranks):
    expected, _ = exact("whitening", *inputs("batch-side"))
    assert all(relative_error(results["no gradient"].cpu(), expected) < 1e-4 for results in ranks)


def test_no_square_matrix_is_sent(ranks):
    width = SHAPES["batch-side"][1]
    for name, side, backend in CASES:
        if side == "batch-side":
            assert 0 < ranks[0]["sent", name, side, backend] < width**2 / 4


def test_without_a_group_a_rank_works_alone(ranks):
    expected, _ = exact("whitening", *(z[:7] for z in inputs("batch-side")))
    assert relative_error(ranks[0]["alone"].cpu(), expected) < 1e-4


def test_a_nan_on_one_rank_reaches_all(ranks):
    assert all(results["nan"].isnan() for results in ranks)


def test_every_rank_gets_the_same_error(ranks):
    for results in ranks:
        assert "disagree on the width of z1" in results["width"]
        assert "at least 2 rows" in results["one row"]


@pytest.mark.parametrize(("backend", "auto"), ACCUMULATORS)
def test_accumulator_joins_all_ranks(ranks, backend, auto):
    z1, z2 = inputs("batch-side")
    expected = reference.correlation((z1 + 1000).double(), None if auto else z2.double())
    for results in ranks:
        first, second = results[backend, auto]
        assert relative_error(first.cpu(), expected) < 1e-5
        assert torch.equal(first, second)
