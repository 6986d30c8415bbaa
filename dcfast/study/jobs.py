"""Running `dcfast` commands side by side, each in a process that can fail without the others."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dcfast.errors import UserError
from dcfast.runtime.signals import Interrupted, StopRequest
from dcfast_loaders import default_workers

POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    name: str
    commands: Sequence[Sequence[str]]
    """The words after `dcfast`. Each runs once the one before it has succeeded."""
    log: Path


def run_jobs(jobs: Sequence[Job], at_once: int, ranks: int) -> Iterator[tuple[Job, str | None]]:
    """Yield each job as it ends, with the reason if it failed."""
    if 0 < (gpus := len(visible_gpus())) < ranks:
        raise UserError(f"--ranks is {ranks}, but only {gpus} GPUs are visible.")
    waiting = deque((job, 0) for job in jobs)
    running: dict[int, tuple[Job, int, subprocess.Popen[bytes]]] = {}
    with StopRequest() as stop:
        try:
            while (waiting or running) and not stop.signal_number:
                for slot, (job, command, process) in list(running.items()):
                    if (code := process.poll()) is None or stop.signal_number:
                        continue
                    del running[slot]
                    if code == 0 and command + 1 < len(job.commands):
                        waiting.appendleft((job, command + 1))
                    else:
                        yield job, _why_it_failed(job.log, code) if code else None
                for slot in range(at_once):
                    if waiting and slot not in running:
                        job, command = waiting.popleft()
                        running[slot] = job, command, _start(job, command, slot, at_once, ranks)
                time.sleep(POLL_SECONDS)
        finally:
            # A run saves a checkpoint on this signal.
            for _, _, process in running.values():
                process.send_signal(signal.SIGTERM)
            for _, _, process in running.values():
                process.wait()
    if stop.signal_number:
        raise Interrupted(stop.signal_number)


def visible_gpus() -> list[str]:
    """The cards that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.replace(" ", "").split(",")[:count] if visible else list(map(str, range(count)))


def launch_command(ranks: int, gpus: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The words that start DeepSpeed's launcher on exactly `gpus`, and the variables to set."""
    if not gpus:
        return ["deepspeed.launcher.runner", f"--num_gpus={ranks}", "--module"], {}
    # Given --num_gpus, the launcher would drop this variable and take the node's first cards.
    return ["deepspeed.launcher.runner", "--module"], {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _start(job: Job, command: int, slot: int, at_once: int, ranks: int) -> subprocess.Popen[bytes]:
    gpus = visible_gpus()
    first = slot * ranks % max(1, len(gpus))  # More runs than cards take turns on them.
    runner, cards = launch_command(ranks, gpus[first : first + ranks])
    launcher, environment = runner if ranks > 1 else [], os.environ | cards
    if at_once > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, default_workers() // at_once)))
    words = [sys.executable, "-m", *launcher, "dcfast", *job.commands[command]]
    with job.log.open("ab" if command else "wb") as log:
        return subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )


def _why_it_failed(log: Path, code: int) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    messages = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return f"{messages[-1] if messages else f'It ended with status {code}.'} Its log is {log}."
