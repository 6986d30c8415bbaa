"""Check dcfast on a GPU: the main command first, then the goals for speed, then the rest.

It leaves gpu-check.md, a table for the docs, and gpu-check.tar.gz, with each part's log and
figures. Both are written again as each part ends, and a later check adds its parts to them.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

from closing_table import environment
from gpu_report import report

REPOSITORY = Path(__file__).resolve().parents[1]
ARCHIVE, TABLE = "gpu-check.tar.gz", "gpu-check.md"
TOTAL_SECONDS = 570
GRACE_SECONDS = 5
# A part that hangs leaves the rest of the time to the parts after it.
SHARE_OF_TIME_LEFT = 0.7


class Part(NamedTuple):
    name: str
    words: list[str]
    """The arguments to pytest. `{work}` is the folder that the archive is made of."""
    needs: tuple[str, ...] = ()
    must_pass: str = ""
    """A test whose skipping fails the part."""


def standard_parts(rehearses=False):
    def benchmarks(name, files, chosen, needs):
        words = [f"bench/test_{file}.py" for file in files]
        words += ["-k", chosen, "--benchmark-only", f"--benchmark-json={{work}}/{name}.json"]
        return Part(name, words + ["--rehearse"] * rehearses, needs)

    side_by_side = ["-n", str(min(8, os.cpu_count()))] if find_spec("xdist") else []
    kernels = ["loss_parity", "loss_precision", "loss_inputs", "loss_operators", "accumulator"]
    kernels = [*(f"tests/kernels/test_{name}.py" for name in kernels), "tests/kernels/augment"]
    engine = ["eager_fallback", "global_norm", "speed_settings"]
    engine = [f"tests/app/engine/test_{name}.py" for name in engine]
    on_a_card = "card or cuda_graph or edgenext"
    pixels = "folder_loader or ranks_share or captured"
    headline = "(batch_256 or in_a_graph) and 4096 and not vicreg"
    of_the_host = "host_ or large_photos or training_thread"
    return [
        Part(
            "main-command",
            ["tests/gpu/test_main_command.py", "-m", "long", "-v"],
            ("deepspeed", "pydantic"),
            must_pass="one rank",
        ),
        benchmarks("losses", ["losses"], headline, ("lightly", "pydantic")),
        benchmarks("step", ["step"], "r18_cifar10", ("lightly", "pydantic")),
        benchmarks("vit", ["step"], "vit_s16", ("lightly", "pydantic")),
        Part("parity", [*kernels, *side_by_side], ("hypothesis",)),
        Part("engine", [*engine, "-k", on_a_card, *side_by_side], ("pydantic",)),
        Part("evaluations", ["tests/gpu/test_evaluations.py", "-m", "long"], ("pydantic",)),
        Part("loaders", ["tests/loaders/test_every_loader.py", "-k", pixels, *side_by_side]),
        benchmarks(
            "other-benchmarks",
            ["augment", "target_correlation", "loaders", "losses"],
            f"not ({headline}) and not ({of_the_host})",
            ("kornia", "lightly", "pydantic"),
        ),
    ]


def run_part(part, work, seconds):
    for stale in work.glob(f"{part.name}.*"):
        stale.unlink()
    started, junit = time.monotonic(), work / f"{part.name}.xml"
    if missing := [module for module in part.needs if not find_spec(module)]:
        status, passed, skipped = "skipped", [], [f"{name} is not installed" for name in missing]
    else:
        words = [word.replace("{work}", str(work)) for word in part.words]
        words = [sys.executable, "-m", "pytest", "-q", f"--junitxml={junit}", *words]
        with (work / f"{part.name}.log").open("wb") as log:
            status = run_command(words, log, seconds)
        passed, skipped = read_junit(junit)
    if status == "passed" and not passed:
        status = "skipped"
    is_missing = part.must_pass and not any(part.must_pass in name for name in passed)
    if is_missing and status in ("passed", "skipped"):
        status = "failed"
    seconds = round(time.monotonic() - started)
    return {"status": status, "seconds": seconds, "passed": len(passed), "skipped": skipped}


def run_command(words, log, seconds):
    # The checkout comes first, so dcfast need not be installed.
    paths = [REPOSITORY, REPOSITORY / "kernels", REPOSITORY / "loaders", os.getenv("PYTHONPATH")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
    # In a session of its own, so that its workers can be stopped with it.
    with subprocess.Popen(
        words, cwd=REPOSITORY, env=variables, stdout=log, stderr=log, start_new_session=True
    ) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            stop(process)


def stop(process):
    """Interrupted first, since pytest then still writes what it has measured."""
    for number in (signal.SIGINT, signal.SIGKILL):
        deadline = time.monotonic() + GRACE_SECONDS
        if process.poll() is None:
            os.killpg(process.pid, number)
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)


def read_junit(path):
    """The names of the tests that passed, and the reasons why others were skipped."""
    cases = list(ElementTree.parse(path).iter("testcase")) if path.exists() else []
    passed = [case.get("name") for case in cases if case.get("name") and not len(case)]
    return passed, sorted({skip.get("message") for case in cases for skip in case.iter("skipped")})


def save(work, out, results):
    (work / "results.json").write_text(json.dumps(results, indent=2))
    draft = out / f".{ARCHIVE}.partial"
    with tarfile.open(draft, "w:gz") as archive:
        for path in sorted(work.iterdir()):
            archive.add(path, path.name)
    draft.replace(out / ARCHIVE)
    (out / TABLE).write_text(report(results, work), encoding="utf-8")


def check(parts, out, machine, seconds=TOTAL_SECONDS):
    """Run the parts in order, and return the names of those that failed or ran out of time."""
    out.mkdir(parents=True, exist_ok=True)
    deadline, unfinished, results = time.monotonic() + seconds, [], {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        if (out / ARCHIVE).exists():
            with tarfile.open(out / ARCHIVE) as archive:
                archive.extractall(work, filter="data")
            results = json.loads((work / "results.json").read_text())
        for part in parts:
            left = deadline - time.monotonic() - GRACE_SECONDS
            if left < GRACE_SECONDS:  # What an earlier check found for this part is kept.
                print(f"{part.name}: no time is left")
                unfinished.append(part.name)
                continue
            allowed = left if part is parts[-1] else SHARE_OF_TIME_LEFT * left
            result = results[part.name] = run_part(part, work, allowed) | {"machine": machine}
            save(work, out, results)
            print(f"{part.name}: {result['status']} in {result['seconds']} s", flush=True)
            for reason in result["skipped"]:
                print(f"  skipped: {reason}", flush=True)
            if result["status"] not in ("passed", "skipped"):
                unfinished.append(part.name)
                print_end_of_log(work / f"{part.name}.log")
    return unfinished


def print_end_of_log(log):
    if log.exists():
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
        print("".join(f"  | {line[:200]}\n" for line in lines[-15:]), end="", flush=True)


def main():
    names = [part.name for part in standard_parts()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        action="extend",
        nargs="+",
        metavar="PART",
        help=f"run just these, of: {', '.join(names)}",
    )
    parser.add_argument(
        "--seconds", type=float, default=TOTAL_SECONDS, help="stop by then (default: %(default)s)"
    )
    parser.add_argument(
        "--out", type=Path, default="runs/gpu-check", help="the folder (default: %(default)s)"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run on a CPU at small sizes, to try the set-up"
    )
    asked = parser.parse_args()
    wanted = [name for word in asked.only or names for name in word.split(",")]
    if unknown := [name for name in wanted if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}. The parts are {', '.join(names)}")
    if not asked.seconds >= 3 * GRACE_SECONDS:
        parser.error(f"--seconds must be at least {3 * GRACE_SECONDS}")
    if asked.out.is_file():
        parser.error(f"{asked.out} is a file. Name a folder with --out")
    if asked.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit(
            "error: torch finds no GPU here. `dcfast doctor` says what is missing, and "
            "--rehearse runs the check on the CPU."
        )
    parts = [part for part in standard_parts(asked.rehearse) if part.name in wanted]
    machine = "; ".join(environment().values())
    unfinished = check(parts, asked.out, machine, asked.seconds)
    print(f"The table is {asked.out / TABLE}, and the logs are in {asked.out / ARCHIVE}.")
    if unfinished:
        sys.exit(f"error: not every part passed. To run those again: --only {' '.join(unfinished)}")


if __name__ == "__main__":
    main()
