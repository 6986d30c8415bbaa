"""The logic of `make gpu-check`, on parts that need no GPU."""

import json
import sys
import tarfile

import pytest

import gpu_check
from closing_table import Row
from gpu_check import ARCHIVE, TABLE, Part, check, standard_parts
from gpu_report import GOALS, score

TESTS = """
import time, pytest
def test_passes(): print("measured")
def test_fails(): raise ValueError("a wrong number")
def test_skips(): pytest.skip("needs two GPUs")
def test_hangs(): time.sleep(600)
"""


@pytest.fixture
def part(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # They take seconds to import.
    (file := tmp_path / "test_toys.py").write_text(TESTS)

    def part(name, chosen=None, **options):
        return Part(name, [str(file), "-s", "-k", chosen or name], **options)

    return part


def archived(out, name):
    with tarfile.open(out / ARCHIVE) as archive:
        return archive.extractfile(name).read().decode()


def statuses(out):
    return {
        name: part["status"] for name, part in json.loads(archived(out, "results.json")).items()
    }


def test_pieces_add_up_to_one_archive_and_one_table(part, tmp_path, capsys):
    out = tmp_path / "out"
    assert check([part("fails"), part("passes"), part("skips")], out, "first card") == ["fails"]
    assert "a wrong number" in capsys.readouterr().out
    absent = part("absent", needs=("no_such_module",))
    assert check([part("fails", "passes"), absent], out, "second card") == []
    assert {path.name for path in out.iterdir()} == {ARCHIVE, TABLE}
    expected = {"fails": "passed", "passes": "passed", "skips": "skipped", "absent": "skipped"}
    assert statuses(out) == expected
    assert "measured" in archived(out, "passes.log")
    for phrase in ("passes, skips: first card", "needs two GPUs", "no_such_module is not"):
        assert phrase in (out / TABLE).read_text()


def test_a_skipped_main_command_is_a_failure(part, tmp_path):
    parts = [
        part("skipped", "passes or skips", must_pass="skips"),
        part("absent", "passes", must_pass="passes", needs=("no_such_module",)),
        part("ran", "passes or skips", must_pass="passes"),
    ]
    assert check(parts, tmp_path / "out", "") == ["skipped", "absent"]


def test_a_part_that_hangs_leaves_time_for_the_next(part, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SHARE_OF_TIME_LEFT", 0.02)
    assert check([part("hangs"), part("passes")], tmp_path / "out", "", seconds=100) == ["hangs"]
    assert statuses(tmp_path / "out") == {"hangs": "out of time", "passes": "passed"}


def test_the_main_command_comes_first_and_every_file_exists():
    parts = standard_parts()
    assert (parts[0].name, parts[0].must_pass) == ("main-command", "one rank")
    paths = [word for part in parts for word in part.words if word.startswith(("tests/", "bench/"))]
    assert len(paths) > 10
    assert all((gpu_check.REPOSITORY / path).exists() for path in paths)


def test_a_goal_is_measured_against_the_fastest_peer():
    times = {"dcfast": 1, "lightly, 8 workers": 9, "lightly, 16 workers": 6, "floor": 0.8}
    rows = [
        Row("step of r18_cifar10 × 16", name, name != "dcfast", seconds, 0, 256, "images", None, "")
        for name, seconds in times.items()
    ]
    found = [score(goal, rows)[2] for goal in GOALS]
    assert found == ["not measured"] * 4 + ["6.00×", "0.80×", "not measured"]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "no GPU"), (["--only", "vit,lossses"], "no part 'lossses'"), (["--seconds=0"], "least")],
)
def test_what_cannot_run_is_one_error(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--out", str(tmp_path / "out"), *words])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        gpu_check.main()
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
    assert not (tmp_path / "out").exists()
