"""The correlation E over a data set, streamed, beside the formula on all the rows at once."""

import pytest
import torch

from dcfast_kernels import CorrelationAccumulator, reference

BATCH, BATCHES, WIDTH = 256, 32, 2048


def streamed(z1, z2):
    accumulator = CorrelationAccumulator(WIDTH)
    for batch in zip(z1.split(BATCH), z2.split(BATCH), strict=True):
        accumulator.update(*batch)
    return accumulator.compute()


@pytest.mark.parametrize("implementation", ["dcfast", "formula"])
def test_target(measure, device, implementation):
    z1, z2 = torch.randn(2, BATCH * BATCHES, WIDTH, device=device)
    correlation = streamed if implementation == "dcfast" else reference.correlation
    measure(
        lambda: correlation(z1, z2),
        subject=f"target {len(z1)}×{WIDTH}",
        implementation=implementation,
        items=len(z1),
        unit="rows",
        peer=implementation != "dcfast",
    )
