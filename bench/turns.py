"""Two ways timed alternately, where a machine's speed drifts by more than they differ."""

import statistics
import time

import torch


def in_turns(ours, other, turns, calls=1):
    """A note for the row of `other`. Each turn is so many calls of one, and then of the other."""

    def seconds_of(run):
        started = time.perf_counter()
        for _ in range(calls):
            run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    ratio = statistics.median(seconds_of(ours) / seconds_of(other) for _ in range(turns))
    return f"in turns, dcfast takes {ratio:.2f}× its time"
