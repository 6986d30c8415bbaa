"""Each logger against the JSON lines, and against a server of the test's own that fails."""

import json
import os
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dcfast import evaluate, pretrain
from dcfast.artifacts.metrics import read_metrics
from dcfast.engine import loggers, trackers
from support.runs import TINY, dcfast, train_tiny

STAGES = {"target": "target_metrics.jsonl", "pretrain": "metrics.jsonl"}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name, value in {"WANDB_MODE": "offline", **trackers.ENVIRONMENT}.items():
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
    run = tmp_path / "a%20b?c#d"  # As a URI, this would name another place.
    for steps in (3, 0):
        settings = {"run.loggers": "mlflow", "run.stop_after_steps": steps, "eval.knn": False}
        outcome = train_tiny(images, run, settings)
        assert outcome.code == 0, outcome.err
    from mlflow import MlflowClient

    assert {path.name for path in tmp_path.iterdir()} == {run.name}
    database = shutil.copy(run / "mlflow.db", tmp_path)
    assert str(tmp_path).encode() not in (run / "mlflow.db").read_bytes()
    client = MlflowClient(f"sqlite:///{database}")
    (stored,) = client.search_runs([client.get_experiment_by_name("dcfast").experiment_id])
    assert (stored.info.status, stored.data.params["method.width"]) == ("FINISHED", "24")
    for stage in STAGES:
        history = client.get_metric_history(stored.info.run_id, f"{stage}/loss")
        assert sorted((point.step, point.value) for point in history) == expected(run, stage)
    assert not (run / "tensorboard").exists()


def test_wandb_gets_every_stage_offline_and_no_path(images, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setattr(sys, "argv", ["dcfast", "--data.root", str(images)])
    run = tmp_path / "run"
    outcome = train_tiny(images, run, {"run.loggers": "tensorboard,wandb", "eval.knn": False})
    assert outcome.code == 0, outcome.err
    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    files = [file for file in path.parent.glob("files/**/*") if file.is_file()]
    synced = b"".join(file.read_bytes() for file in [path, *files])
    for secret in (images, tmp_path, sys.prefix, trackers.__file__):
        assert str(secret).encode() not in synced
    records = [Record.FromString(data) for data in leveldb_records(path.read_bytes())]
    assert {record.run.host for record in records if record.HasField("run")} == {"dcfast"}
    assert not any(record.run.git.commit or record.environment.host for record in records)
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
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


class Server(ThreadingHTTPServer):
    """As much of MLflow's server as a run uses. `mood` is well, down or hung."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.mood, self.bodies, self.refusals, self.released = "well", [], 0, threading.Event()

    def steps(self):
        return [metric["step"] for body in self.bodies for metric in body.get("metrics", ())]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        if server.mood == "hung":
            server.released.wait()
            return
        if is_down := server.mood == "down":
            server.refusals += 1
        else:
            server.bodies.append(json.loads(body or "{}"))
        reply = {"experiment": {"experiment_id": "1"}, "run": {"info": {"run_id": "a" * 32}}}
        self.send_response(503 if is_down else 200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.released.set()
        server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_run_finishes_while_mlflow_is_down(images, tmp_path, server):
    server.mood = "down"
    outcome = train_tiny(images, tmp_path / "run", {"run.loggers": "mlflow", "eval.knn": False})
    assert (outcome.out + outcome.err).count("The logger mlflow failed") == 1
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["finished"]


def test_a_function_that_raises_stops_no_run_or_evaluation(images, tmp_path, caplog):
    def raises(*_):
        raise ConnectionError

    settings = TINY | {"eval.knn": False}
    run = tmp_path / "run"
    assert pretrain(images, run, recipe="small_cpu", settings=settings, loggers=[raises])[
        "finished"
    ]
    assert evaluate("linear", run, settings={"eval.steps": 3}, loggers=[raises])
    assert sum("The logger raises failed" in warning for warning in warnings_in(caplog)) == 2


def test_a_server_gets_every_row_after_an_outage_and_no_path(tmp_path, server, caplog, monkeypatch):
    monkeypatch.setattr(loggers, "RETRY_PAUSES", [0.05] * 1000)
    monkeypatch.setattr(loggers, "SERVER_PATIENCE", 0.5)
    (tmp_path / "secret.csv").touch()
    settings = {"a": "/secret/x", "b": ["secret/y"], "c": "secret.csv", "kept": "resnet50.tv_in1k"}
    with loggers.open_loggers(["mlflow"], tmp_path / "secret" / "run", settings) as (logger,):
        for step in (1, 2):  # It is down at the start, and again in the middle.
            server.mood, refusals = "down", server.refusals
            logger("pretrain", step, {"loss": 1.0})
            wait_until(lambda before=refusals: server.refusals > before)
            server.mood = "well"
            wait_until(lambda step=step: len(server.steps()) == step)
        server.mood, started = "hung", time.monotonic()
        logger("pretrain", 3, {"loss": 1.0})
    assert time.monotonic() - started < 5
    assert [int(step) for step in server.steps()] == [1, 2]
    assert "resnet50.tv_in1k" in str(server.bodies)
    assert "secret" not in str(server.bodies)
    assert len(warnings_in(caplog)) == 1


def test_wandb_is_left_behind_when_its_server_hangs(tmp_path, server, caplog, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(loggers, "SERVER_PATIENCE", 2.0)
    server.mood, earlier = "hung", set(psutil.Process().children())
    with loggers.open_loggers(["wandb"], tmp_path, {}) as (logger,):
        started = time.monotonic()
        for step in range(1000):
            logger("pretrain", step, {"loss": 1.0})
        assert time.monotonic() - started < 2
    (warning,) = warnings_in(caplog)
    assert "wandb did not finish in time" in warning
    assert set(psutil.Process().children()) <= earlier


def test_functions_that_raise_or_hang_cost_a_warning_each(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(loggers, "FUNCTION_PATIENCE", 0.5)
    tried, seen, released = [], [], threading.Event()

    def raises(stage, step, metrics):
        tried.append(step)
        sys.exit("no") if step % 2 else metrics["absent"]

    def hangs(*_):
        released.wait()

    (tmp_path / "tensorboard").touch()  # So that logger cannot write either.
    functions, started = [raises, hangs, lambda *row: seen.append(row[1])], time.monotonic()
    with loggers.open_loggers(["tensorboard"], tmp_path, {}, functions) as opened:
        for step in range(50):
            for logger in opened:
                logger("pretrain", step, {"loss": 1.0})
    released.set()
    assert time.monotonic() - started < 4
    assert tried == seen == list(range(50))
    named = sorted(warning.split()[2] for warning in warnings_in(caplog))
    assert named == ["hangs", "raises", "tensorboard"]
