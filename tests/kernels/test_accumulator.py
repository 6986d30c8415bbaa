import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import BACKENDS, relative_error, views

from dcfast_kernels import CorrelationAccumulator, reference


def accumulate(z1, z2, sizes, **options):
    accumulator = CorrelationAccumulator(z1.shape[1], **options)
    for index, batch in enumerate(z1.split(sizes)):
        accumulator.update(batch, None if z2 is None else z2.split(sizes)[index])
    return accumulator.compute()


def exact(z1, z2, eps=1e-5):
    return reference.correlation(z1.double(), None if z2 is None else z2.double(), eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("auto", [False, True], ids=["cross", "auto"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_uneven_batches_equal_the_whole(device, backend, auto, dtype):
    z1, z2 = (z.to(dtype)[:, ::2] for z in views(75, 74, device))
    z1[:, 5] = 3
    z2 = None if auto else z2
    actual = accumulate(z1, z2, [1, 0, 67, 7], backend=backend, eps=1e-3)
    assert actual.dtype == torch.float32
    assert relative_error(actual, exact(z1, z2, 1e-3)) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_mean_and_covariance_are_the_whole_s(device, backend):
    z = views(75, 37, device)[0] + 100
    accumulator = CorrelationAccumulator(37, backend=backend)
    for batch in z.split([1, 67, 7]):
        accumulator.update(batch)
    mean, covariance = accumulator.mean_and_covariance()
    assert relative_error(mean, z.double().mean(0)) < 1e-6
    assert relative_error(covariance, z.double().T.cov(correction=0)) < 1e-5


@pytest.mark.parametrize(("backend", "examples"), [("torch", 100), ("triton", 6)])
def test_any_batches_mean_and_drift(device, backend, examples):
    @settings(max_examples=examples)
    @given(
        st.lists(st.integers(2, 40), min_size=2, max_size=5),
        st.sampled_from([1e5, -1e3, 0]),
        st.sampled_from([0, 10]),
    )
    def check(sizes, mean, drift):
        z1, z2 = views(sum(sizes), 11, device)
        z1 += mean + drift * torch.arange(len(z1), device=device)[:, None]
        z2 = (z2 + mean) * torch.logspace(-3, 3, 11, device=device)
        assert relative_error(accumulate(z1, z2, sizes, backend=backend), exact(z1, z2)) < 1e-5

    check()


def test_a_batch_whose_rows_several_programs_share(device):
    z1, z2 = (z + 1e4 for z in views(1100, 11, device))
    assert relative_error(accumulate(z1, z2, [570, 530], backend="triton"), exact(z1, z2)) < 1e-5


def test_thousands_of_batches_with_a_large_mean(device):
    z1, z2 = (z + 1e4 for z in views(48_000, 8, device))
    accumulator = CorrelationAccumulator(8)
    for a, b in zip(z1.split(16), z2.split(16), strict=True):
        accumulator.update(a, b)
    assert accumulator.count == 48_000
    assert relative_error(accumulator.compute(), exact(z1, z2)) < 1e-5


def test_compute_leaves_the_state_alone_and_holds_no_graph(device):
    z1, z2 = (z.double().requires_grad_() for z in views(20, 6, device))
    accumulator = CorrelationAccumulator(6)
    accumulator.update(z1[:9], z2[:9])
    accumulator.compute().zero_()
    accumulator.update(z1[9:], z2[9:])
    result = accumulator.compute()
    assert not result.requires_grad
    assert relative_error(result, exact(z1.detach(), z2.detach())) < 1e-6


def test_mistakes_are_named_and_lose_nothing():
    z1, z2 = views(5, 6)
    accumulator = CorrelationAccumulator(6)
    with pytest.raises(ValueError, match="at least 2 rows, but the accumulator has 0"):
        accumulator.compute()
    accumulator.update(z1, z2)
    with pytest.raises(ValueError, match="z1 has width 5 but the accumulator's dim is 6"):
        accumulator.update(z1[:, :5], z2[:, :5])
    with pytest.raises(ValueError, match="z2 must be given in every update or in none"):
        accumulator.update(z1)
    with pytest.raises(ValueError, match="z1 is on meta but the first batch is on cpu"):
        accumulator.update(z1.to("meta"), z2.to("meta"))
    with pytest.raises(ValueError, match="dim must be at least 1"):
        CorrelationAccumulator(0)
    assert relative_error(accumulator.compute(), exact(z1, z2)) < 1e-5
