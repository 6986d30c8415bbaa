"""`make gpu-check`: parity, benchmarks and a resumed training run on a GPU, in under 10 minutes.

Each part's log and result are saved as it ends, so a machine that is taken away loses one part.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

REPOSITORY = Path(__file__).parents[1]
TOTAL_SECONDS = 570
GRACE_SECONDS = 5


class Part(NamedTuple):
    name: str
    commands: list[list[str]]
    """The arguments to Python. `{out}` is the folder for results."""
    share: float
    """Its weight in the time that is left. What one part does not use passes to the rest."""
    needs: tuple[str, ...] = ()


def pytest_part(name, words, share, needs=()):
    report = f"--junitxml={{out}}/{name}.xml"
    return Part(name, [["-m", "pytest", "-q", report, *words]], share, needs)


def bench_part(name, share, needs=(), chosen=""):
    words = [f"bench/test_{name}.py", "--benchmark-only", f"--benchmark-json={{out}}/{name}.json"]
    return pytest_part(f"bench-{name}", [*words, "-k", chosen], share, needs)


def standard_parts():
    side_by_side = ["-n", str(min(8, os.cpu_count()))] if find_spec("xdist") else []
    parity = ["loss_parity", "loss_precision", "loss_inputs", "loss_operators", "accumulator"]
    parity = [*(f"tests/kernels/test_{name}.py" for name in parity), "tests/kernels/augment"]
    command = ["tests/gpu/test_main_command.py", "-m", "long", "-v"]
    pixels = [
        "tests/loaders/test_every_loader.py",
        "-k",
        "folder_loader or ranks_share or captured",
    ]
    graphs = ["tests/app/engine/test_speed_settings.py", "-k", "cuda_graph"]
    return [
        pytest_part("parity", [*parity, *side_by_side], 3, ("hypothesis",)),
        pytest_part("main-command", command, 6, ("deepspeed", "pydantic")),
        pytest_part("loaders", [*pixels, *side_by_side], 1),
        pytest_part("methods-in-a-graph", [*graphs, *side_by_side], 1.5, ("pydantic",)),
        bench_part("losses", 2.5, ("lightly",)),
        bench_part("target_correlation", 0.3),
        bench_part("augment", 0.7, ("kornia",)),
        bench_part("loaders", 1, chosen="not (host_part or large_photos or training_thread)"),
        bench_part("step", 3, ("lightly", "pydantic"), "r18_cifar10"),
    ]


def run_part(part, out, seconds):
    if missing := [module for module in part.needs if not find_spec(module)]:
        return {"status": "skipped", "skipped": [f"{name} is not installed" for name in missing]}
    started, status = time.monotonic(), "passed"
    with (out / f"{part.name}.log").open("wb") as log:
        for command in part.commands:
            words = [sys.executable, *(word.replace("{out}", str(out)) for word in command)]
            status = run_command(words, log, started + seconds - time.monotonic())
            if status != "passed":
                break
    return {
        "status": status,
        "seconds": round(time.monotonic() - started, 1),
        "skipped": skipped_tests(out / f"{part.name}.xml"),
    }


def run_command(words, log, seconds):
    # In a session of its own, so that its workers can be stopped with it.
    with subprocess.Popen(
        words, cwd=REPOSITORY, stdout=log, stderr=log, start_new_session=True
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


def skipped_tests(report):
    if not report.exists():
        return []
    return sorted({skip.get("message") for skip in ElementTree.parse(report).iter("skipped")})


def check(parts, out, machine, seconds=TOTAL_SECONDS):
    """Run every part, and return whether none failed or ran out of time."""
    out.mkdir(parents=True)
    deadline, results = time.monotonic() + seconds, {}
    for number, part in enumerate(parts):
        share = part.share / sum(later.share for later in parts[number:])
        # Most parts end early, so each may take up to twice its share.
        allowed = (deadline - time.monotonic()) * min(2 * share, (1 + share) / 2)
        result = results[part.name] = run_part(part, out, allowed)
        (out / "results.json").write_text(json.dumps({**machine, "parts": results}, indent=2))
        print(f"{part.name}: {result['status']}", flush=True)
        for reason in result["skipped"]:
            print(f"  skipped: {reason}", flush=True)
    print(f"The logs and figures are in {out}.")
    return all(result["status"] in ("passed", "skipped") for result in results.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=time.strftime("runs/gpu-check-%Y%m%d-%H%M%S"))
    out = parser.parse_args().out.absolute()
    if not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU here. `dcfast doctor` says what is missing.")
    if out.exists():
        sys.exit(f"error: {out} exists. Name another folder with --out.")
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    sys.exit(not check(standard_parts(), out, machine))


if __name__ == "__main__":
    main()
