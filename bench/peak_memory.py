"""The most memory that a call holds at once, over what was held before it."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(function, device):
    """Counts tensors only. The resident size would also count what malloc keeps for reuse."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))
