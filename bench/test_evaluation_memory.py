"""Evaluation's peak memory on a node, over the size of its features."""

import pytest

from support.feature_memory import WIDTH, peak_over_features

# ImageNet-100's size and classes. Few queries keep kNN short, and it reads them a block at a time.
ROWS, QUERIES, CLASSES = 128_000, 1280, 100
LIMIT = 1.2


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("task", ["knn", "linear", "embed"])
def test_evaluation_memory(benchmark, capsys, task, ranks):
    sizes = {"rows": ROWS, "queries": QUERIES, "classes": CLASSES, "ranks": ranks}
    ratio, seconds = benchmark.pedantic(peak_over_features, (task,), sizes)
    benchmark.extra_info.update(peak_over_features=ratio, cpu_seconds=seconds)
    with capsys.disabled():
        print(f"\n{task}, {ROWS} × {WIDTH}, {ranks} rank(s): {ratio:.2f}×, {seconds:.0f} CPU s")
    assert ratio <= LIMIT
