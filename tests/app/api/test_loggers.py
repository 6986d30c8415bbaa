"""Each logger against the JSON lines, read back through its own library, with no network."""

import json
import os
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dcfast.artifacts.metrics import read_metrics
from dcfast.engine import loggers
from support.runs import dcfast, train_tiny

STAGES = {"target": "target_metrics.jsonl", "pretrain": "metrics.jsonl"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in {"WANDB_MODE": "offline", **loggers.QUIET}.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def expected(run, stage):
    return [(row["step"], pytest.approx(row["loss"])) for row in read_metrics(run / STAGES[stage])]


def test_by_default_every_stage_goes_to_tensorboard_and_nowhere_else(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert dcfast("eval", "linear", run, "--eval.steps", 3, "--run.log_every", 1).code == 0

    def curve(folder):
        scalars = EventAccumulator(str(run / folder)).Reload().Scalars("loss")
        return [(event.step, event.value) for event in scalars]

    assert curve("tensorboard") == expected(run, "pretrain")
    assert curve("tensorboard/target") == expected(run, "target")
    assert [step for step, _ in curve("eval/tensorboard/linear")] == [1, 2, 3]
    assert not [*run.rglob("wandb"), *run.rglob("mlflow*")]


def test_mlflow_gets_every_stage_of_a_resumed_run_in_a_local_store(images, tmp_path):
    run = tmp_path / "run"
    for steps in (3, 0):
        settings = {"run.loggers": "mlflow", "run.stop_after_steps": steps, "eval.knn": False}
        outcome = train_tiny(images, run, settings)
        assert outcome.code == 0, outcome.err
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run}/mlflow.db")
    (stored,) = client.search_runs([client.get_experiment_by_name("dcfast").experiment_id])
    assert (stored.info.status, stored.data.params["method.width"]) == ("FINISHED", "24")
    for stage in STAGES:
        history = client.get_metric_history(stored.info.run_id, f"{stage}/loss")
        assert sorted((point.step, point.value) for point in history) == expected(run, stage)
    assert not (run / "tensorboard").exists()


def test_wandb_gets_every_stage_offline(images, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    run = tmp_path / "run"
    outcome = train_tiny(images, run, {"run.loggers": "tensorboard,wandb", "eval.knn": False})
    wandb.teardown()
    assert outcome.code == 0, outcome.err
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in map(Record.FromString, leveldb_records(path.read_bytes()))
    ]
    for stage in STAGES:
        found = [(r[f"{stage}/step"], r[f"{stage}/loss"]) for r in rows if f"{stage}/loss" in r]
        assert found == expected(run, stage)


def leveldb_records(data, header=7, block=32768):
    """A W&B file is a short header and then LevelDB's log, whose records span blocks in parts."""
    place, record = header, b""
    while place + header <= len(data):
        if (left := -place % block) and left < header:
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        record += data[place + header :][:length]
        place += header + length
        if kind in (1, 4):  # Whole, or the last part.
            yield record
            record = b""


def test_a_logger_that_is_not_installed_is_refused_before_any_work(images, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "find_spec", lambda name: None)
    outcome = train_tiny(images, tmp_path / "run", {"run.loggers": "wandb"}, fails=True)
    assert "pip install wandb" in outcome.err
    assert not (tmp_path / "run").exists()
