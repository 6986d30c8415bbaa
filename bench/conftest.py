"""What every benchmark shares. Run them with `pytest bench --benchmark-only`.

    @pytest.mark.parametrize("implementation", ["dcfast", "kornia"])
    def test_augment(measure, device, implementation):
        run = ...                        # no arguments; does one batch of work on `device`
        measure(run, subject="augment 256×32×32", implementation=implementation,
                items=256, unit="images", peer=implementation != "dcfast")

Rows with the same `subject` are compared in the closing table: each of ours gets a ratio to each
peer. Mark a costly benchmark `@pytest.mark.full`, and it runs only with `--full`.
"""

import time

import pytest
import torch

from closing_table import ROWS, Row, environment, render
from peak_memory import peak_bytes

TIMED_SECONDS = 1.5
MOST_ROUNDS = 2000


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long sweeps")
    parser.addoption("--rehearse", action="store_true", help="one cold round of each, to try them")
    parser.addoption("--threads", type=int, default=1, help="torch's CPU threads (default: 1)")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a long benchmark that runs only with --full")
    config.stash[ROWS] = []
    torch.set_num_threads(config.getoption("--threads", 1))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full", False):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def measure(benchmark, device, request):
    def measure(
        function,
        *,
        subject,
        implementation,
        items,
        unit,
        peer=False,
        seconds=TIMED_SECONDS,
        min_rounds=3,
        warm_up=True,
        memory=True,
        peak=None,
        note="",
        setup=None,
    ):
        """Time `function()`, which handles `items` of `unit` a call, and return its Row.

        One untimed call comes first, unless `warm_up` is off. Rounds then fill about `seconds`.
        With `memory`, one more call finds the peak that torch's allocator adds on `device`; turn it
        off for work done in other processes or by other allocators, and give their `peak`.
        `setup()` comes before each timed round, and is not timed.
        """

        def run():
            function()
            if device.type == "cuda":
                torch.cuda.synchronize()

        rounds = min_rounds
        if request.config.getoption("--rehearse", False):
            rounds, seconds, warm_up, note = 1, 0, False, "a rehearsal, and no measurement"
        if warm_up:
            run()
        peak = peak_bytes(run, device) if memory else peak
        if seconds:
            start = time.perf_counter()
            run()
            rounds = max(rounds, min(MOST_ROUNDS, int(seconds / (time.perf_counter() - start))))
        benchmark.group = subject
        benchmark.pedantic(run, setup=setup, rounds=rounds)
        if benchmark.disabled:
            return None

        stats = benchmark.stats.stats
        row = Row(subject, implementation, peer, stats.median, stats.iqr, items, unit, peak, note)
        benchmark.extra_info.update(row._asdict(), throughput=row.throughput)
        request.config.stash[ROWS].append(row)
        return row

    return measure


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info["dcfast"] = environment()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        terminalreporter.section("dcfast benchmarks")
        terminalreporter.write(render(rows))
