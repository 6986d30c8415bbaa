"""The logic of `make gpu-check`, on parts that need no GPU."""

import json
import os
import subprocess
import sys

import gpu_check
from gpu_check import Part, check, pytest_part, standard_parts


def python(name, code, needs=()):
    return Part(name, [["-c", code]], 1, needs)


def test_each_part_is_saved_as_it_ends_and_a_failure_stops_no_other(tmp_path, capsys):
    reads_results = "import json; assert json.load(open('{out}/results.json'))['parts']['first']"
    parts = [
        python("first", "print('measured')"),
        Part("broken", [["-c", "raise SystemExit(3)"], ["-c", "print('too late')"]], 1),
        python("absent", "", needs=("no_such_module",)),
        python("reader", reads_results),
    ]
    out = tmp_path / "out"
    assert not check(parts, out, {"gpu": "none"})
    results = json.loads((out / "results.json").read_text())
    statuses = [part["status"] for part in results["parts"].values()]
    assert statuses == ["passed", "failed", "skipped", "passed"]
    assert (out / "first.log").read_text() == "measured\n"
    assert (out / "broken.log").read_text() == ""
    assert "skipped: no_such_module is not installed" in capsys.readouterr().out


def test_a_part_that_hangs_leaves_time_for_the_next(tmp_path):
    parts = [python("hangs", "import time; time.sleep(600)"), Part("next", [["-c", ""]], 19)]
    assert not check(parts, tmp_path / "out", {}, seconds=20)
    results = json.loads((tmp_path / "out" / "results.json").read_text())["parts"]
    assert [part["status"] for part in results.values()] == ["out of time", "passed"]


def test_skipped_tests_are_named(tmp_path, capsys):
    file = tmp_path / "test_one.py"
    file.write_text("import pytest\ndef test_two_cards(): pytest.skip('needs two GPUs')\n")
    assert check([pytest_part("tests", [str(file)], 1)], tmp_path / "out", {})
    assert "skipped: needs two GPUs" in capsys.readouterr().out


def test_the_standard_parts_name_files_that_exist():
    words = [word for part in standard_parts() for command in part.commands for word in command]
    paths = [word for word in words if word.startswith(("tests/", "bench/"))]
    assert len(paths) > 10
    assert all((gpu_check.REPOSITORY / path).exists() for path in paths)


def test_with_no_gpu_it_is_an_error(tmp_path):
    command = [sys.executable, gpu_check.__file__, "--out", tmp_path / "out"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    assert (ended.returncode, "no GPU" in ended.stderr) == (1, True)
    assert not (tmp_path / "out").exists()
