"""BatchNorm over all ranks, against torch's plain one in float64."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dcfast.engine import global_norm
from dcfast.engine.batchnorm import each_view, synchronise_batchnorm
from dcfast.runtime.world import World
from support.needs import needs_gpu
from support.ranks import run_ranks
from support.runs import this_world

NORMS = {
    "maps": (partial(nn.BatchNorm2d, 3), (3, 4, 4)),
    "rows, no weights": (partial(nn.BatchNorm1d, 3, affine=False), (3,)),
    "cumulative": (partial(nn.BatchNorm1d, 3, momentum=None), (3, 6)),
    "untracked": (partial(nn.BatchNorm2d, 3, track_running_stats=False), (3, 2, 2)),
}
MOST_OPERATORS = 16


def normalise(dtype):
    """Each norm's outputs, gradients and statistics, for two views of five samples."""
    world, found = this_world(), {}
    for name, (build, shape) in NORMS.items():
        torch.manual_seed(0)
        values, slopes = torch.randn(2, 2, 5, *shape).to(dtype)
        # Large means, which differ between the samples and between the views.
        values += 100 + torch.arange(10.0).view(2, 5, *[1] * len(shape))
        norm = build().to(dtype)
        for parameter in norm.parameters():
            parameter.data.copy_(torch.rand(3) + 0.5)
        synchronise_batchnorm(norm, world, {norm: 2})
        own = values[:, world.rank :: world.size].clone().requires_grad_()
        output = torch.stack(each_view(norm, list(own)))
        (output * slopes[:, world.rank :: world.size]).sum().backward()
        shared = [*(world.all_reduce_sum(p.grad) for p in norm.parameters()), *norm.buffers()]
        found[name] = [output.detach(), own.grad], shared
    return found


def test_batchnorm_covers_uneven_ranks_and_large_means_and_keeps_views_apart():
    whole = normalise(torch.float64)
    for rank, found in enumerate(run_ranks(normalise, 3, torch.float32)):
        for name, (own, shared) in found.items():
            expected = [tensor[:, rank::3] for tensor in whole[name][0]] + whole[name][1]
            torch.testing.assert_close(own + shared, expected, atol=1e-4, rtol=0, check_dtype=False)


class AsOnAGpu(TorchDispatchMode):
    """Counts launches. Each of a GPU's fused operators is one, and its CPU twin does the work."""

    def __init__(self, twins):
        super().__init__()
        self.twins, self.counts = twins, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name:
            self.counts["collectives" if func.namespace == "c10d" else "operators"] += 1
        twin = getattr(self.twins, name.removeprefix("batch_norm_"), func)
        return twin(*args, **(kwargs or {}))


def count_launches():
    twins = global_norm.OPERATORS["cpu"]
    global_norm.OPERATORS["cpu"] = global_norm.OPERATORS["cuda"]
    norm = nn.BatchNorm2d(3)
    synchronise_batchnorm(norm, this_world(), {norm: 2})
    maps = torch.randn(4, 3, 5, 5, requires_grad=True)
    for _ in range(2):
        with AsOnAGpu(twins) as launches:
            torch.autograd.grad(norm(maps), [maps, *norm.parameters()], maps.detach())
    return dict(launches.counts)


def test_a_norm_of_two_views_keeps_to_its_budget_of_launches():
    for counts in run_ranks(count_launches, 2):
        assert counts["collectives"] == 2
        assert 10 <= counts["operators"] <= MOST_OPERATORS


@pytest.fixture
def nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@needs_gpu
@pytest.mark.usefixtures("nccl_group")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", [*NORMS, "channels last"])
def test_a_card_s_operators_match_the_plain_norm(name, dtype, tolerance):
    """A group of one rank runs the same operators and collectives, so one card is enough."""
    build, shape = NORMS.get(name, NORMS["maps"])
    torch.manual_seed(0)
    values, slopes = torch.randn(2, 16, *shape).to(dtype)
    if name == "channels last":
        values = values.contiguous(memory_format=torch.channels_last)
    plain, ours = build().double(), build().cuda()
    synchronise_batchnorm(ours, World(size=2), {ours: 2})
    found = []
    for norm, given in [(plain, values.double()), (ours, values.cuda())]:
        output = torch.cat(each_view(norm, given.requires_grad_().chunk(2)))
        output.backward(slopes.to(output))
        tensors = output, given.grad, *(p.grad for p in norm.parameters()), *norm.buffers()
        found.append([tensor.detach().cpu().double() for tensor in tensors])
    torch.testing.assert_close(found[1], found[0], atol=tolerance, rtol=tolerance)
