"""Counting what a step asks of the other ranks and of the host."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# On a GPU, each of these makes the host wait for a value.
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


class _Counting(TorchDispatchMode):
    def __init__(self, counts, order):
        super().__init__()
        self.counts, self.order = counts, order

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.__name__.partition(".")[0]
        if func.namespace == "dcfast":  # The losses' collectives are inside their operators.
            with self:
                key = torch._C.DispatchKey.CompositeExplicitAutograd
                return func._op_dk(key, *args, **(kwargs or {}))
        if func.namespace == "c10d":
            size = max(sum(t.nbytes for t in tree_leaves(a) if torch.is_tensor(t)) for a in args)
            self.counts["collectives"] += 1
            group = next(a for a in args if isinstance(a, torch.ScriptObject))
            self.order.append((dist.ProcessGroup.unbox(group).group_name, name, size))
            # What a rank sends round a long ring, where an all-reduce goes round twice.
            self.counts["bytes"] += size * (2 if name.startswith("allreduce") else 1)
        masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        self.counts["waits"] += name in READS or masked
        return func(*args, **(kwargs or {}))


@contextmanager
def count_traffic(order=None):
    """Yields a Counter of `collectives`, `bytes` and `waits`.

    The list `order` gets each collective's group, name and size.
    """
    counts, tolist = Counter(), torch.Tensor.tolist

    def read(tensor):
        counts["waits"] += 1
        return tolist(tensor)

    with (
        _Counting(counts, [] if order is None else order),
        patch.object(torch.Tensor, "tolist", read),
    ):
        yield counts
