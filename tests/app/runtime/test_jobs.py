"""Real launchers and real processes, all meeting on loopback."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dcfast.artifacts.metrics import read_metrics
from dcfast.runs.folder import RunFolder
from dcfast.runtime.launch import file_store_rendezvous
from support.jobs import listening_addresses, logged_steps, start_ranks, wait_for
from support.runs import REPOSITORY, SCRIPTS, tiny_flags

ENDLESS = {"train.epochs": 10_000, "eval.knn": False, "coloring.weight": 0, "engine.zero_stage": 2}
LOOPBACK = {"127.0.0.1", "::1"}


def launch(launcher, images, folder, settings, environment=None):
    program, *options = launcher
    script = ["dcfast/train.py", "--cfg", "small_cpu.toml", *tiny_flags(images, folder, settings)]
    return subprocess.Popen(
        [SCRIPTS / program, *map(str, options), *script],
        cwd=REPOSITORY,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def assert_trained_like(expected, folder, jobs, stage):
    for job in jobs:
        output = job.communicate(timeout=600)[0]
        assert job.returncode == 0, output
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["finished"], summary["world_size"], summary["zero_stage"]) == (True, 2, stage)
    assert (
        summary["knn_top1_untrained"]
        == json.loads((expected / "summary.json").read_text())["knn_top1_untrained"]
    )
    found, alone = (read_metrics(run / "metrics.jsonl") for run in (folder, expected))
    assert len(found) == len(alone)
    assert found[0]["loss"] == pytest.approx(alone[0]["loss"], rel=1e-4)


def test_two_nodes_of_a_host_file_meet_through_a_folder(images, finished_run, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("first slots=1\nsecond slots=1\n")
    launcher = ["deepspeed", "--hostfile", hosts, "--no_ssh", "--master_addr", "127.0.0.1"]
    settings = {"engine.zero_stage": 3, "engine.rendezvous": tmp_path / "meeting"}
    nodes = [
        launch(
            [*launcher, "--node_rank", node],
            images,
            tmp_path / "run",
            settings,
            {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"},
        )
        for node in range(2)
    ]
    assert_trained_like(finished_run, tmp_path / "run", nodes, stage=3)


def test_torchrun_starts_a_run(images, finished_run, tmp_path):
    # torchrun's own store would listen on every interface, so it is given a file.
    launcher = ["torchrun", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-conf", "store_type=file"]
    launcher += ["--rdzv-endpoint", tmp_path / "agents"]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    job = launch(launcher, images, tmp_path / "run", {"engine.zero_stage": 1}, environment)
    assert_trained_like(finished_run, tmp_path / "run", [job], stage=1)


@pytest.fixture
def three_ranks(images, tmp_path):
    """A job that is under way, with each rank's log."""
    logs = [tmp_path / f"{rank}.log" for rank in range(3)]
    words = ["train", "--cfg", "small_cpu", *tiny_flags(images, tmp_path / "run", ENDLESS)]
    ranks = start_ranks(words, logs)
    try:
        wait_for(lambda: logged_steps(tmp_path / "run") >= 2)
        yield ranks, logs
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("victim", [0, 2])
def test_when_a_rank_dies_the_others_stop_and_say_why(three_ranks, victim):
    ranks, logs = three_ranks
    ranks.pop(victim).kill()
    del logs[victim]
    for rank, log in zip(ranks, logs, strict=True):
        rank.join(60)
        assert rank.exitcode == 1
        assert f"Rank {victim} died" in log.read_text()
        assert "Traceback" not in log.read_text()


def test_ranks_listen_on_loopback_alone_and_one_s_signal_stops_all(three_ranks, tmp_path):
    ranks, _ = three_ranks
    for rank in ranks:
        addresses = listening_addresses(rank.pid)
        assert addresses
        assert addresses <= LOOPBACK
    os.kill(ranks[1].pid, signal.SIGTERM)
    for rank in ranks:
        rank.join(60)
        assert rank.exitcode == 128 + signal.SIGTERM
    assert RunFolder(tmp_path / "run").checkpoints.steps() == [logged_steps(tmp_path / "run")]


def test_a_fault_that_every_rank_meets_is_told_once(tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    words = ["train", "--cfg", "small_cpu", *tiny_flags(tmp_path / "absent", tmp_path / "run")]
    for rank in start_ranks(words, logs):
        rank.join(120)
        assert rank.exitcode == 1
    output = "".join(log.read_text() for log in logs)
    assert output.count("Set data.root") == 1
    assert "Traceback" not in output


def test_a_killed_job_s_leftovers_do_not_mislead_the_next(tmp_path):
    def gather():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda rank: file_store_rendezvous(tmp_path, rank, 2), range(2)))

    dead = gather()
    dead[0].set("address", "dead")
    (tmp_path / "abandoned.question").touch()
    first, second = gather()
    assert not second.check(["address"])
    first.set("address", "alive")
    assert second.get("address") == b"alive"
