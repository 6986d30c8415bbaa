import json
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dcfast.artifacts.metrics import read_metrics
from dcfast.evaluation import features, knn, linear
from dcfast.evaluation.accuracy import Predictions, classification_scores
from dcfast.evaluation.evaluate import evaluate
from dcfast.evaluation.features import Features
from dcfast.evaluation.knn import knn_votes
from dcfast.evaluation.labelled import share_of_each_class
from dcfast.runtime.world import World
from dcfast_loaders import open_dataset
from support.evaluating import run_eval, scored, write_encoder
from support.ranks import run_ranks
from support.runs import dcfast, largest_gap, this_world, write_images

SHORT = {"eval.steps": 6, "train.batch_size": 16}


def clusters(count, seed):
    """Eight overlapping classes, in columns of very different scales."""
    fixed, random = np.random.RandomState(0), np.random.RandomState(seed)
    centres, mixing = fixed.normal(0, 0.45, (8, 24)), np.eye(24) + fixed.normal(0, 0.15, (24, 24))
    labels = np.arange(count) * 8 // count
    rows = (centres[labels] + random.normal(size=(count, 24))) @ mixing * np.geomspace(0.1, 10, 24)
    return torch.tensor(rows + 3, dtype=torch.float32), torch.tensor(labels)


@pytest.mark.parametrize("block", [7, 300, 1024])
def test_knn_equals_scikit_learn_in_blocks_of_any_size(block, monkeypatch):
    monkeypatch.setattr(knn, "BLOCK_ROWS", block)
    (bank, labels), (queries, _) = clusters(800, 1), clusters(200, 2)
    peer = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    expected = peer.fit(bank.double(), labels).predict_proba(queries.double())
    votes = knn_votes(queries, bank, labels, 8, World())
    assert np.array_equal(votes.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(votes / votes.sum(1, keepdim=True), expected, atol=1e-4)


def accuracy(scores, labels):
    predictions = Predictions.from_scores([(scores, labels)], World())
    return classification_scores(predictions, [f"c{n}" for n in range(scores.shape[1])])


def test_class_scores_of_a_case_worked_by_hand():
    # Of 100 images, 90 are c0. Nothing is predicted to be c1, and no image is c2.
    labels = torch.tensor([0] * 90 + [1] * 6 + [3] * 4)
    predicted = torch.tensor([0] * 78 + [2] * 12 + [0] * 6 + [3, 3, 3, 0])
    scores = accuracy(torch.eye(5)[predicted], labels)
    assert scores["top1"] == 81
    # Wilson's formula, for 81 of 100.
    assert scores["top1_interval"] == pytest.approx([72.2212, 87.4852], abs=1e-3)
    assert scores["recall"] == pytest.approx({"c0": 7800 / 90, "c1": 0, "c3": 75})
    assert scores["balanced_accuracy"] == pytest.approx((7800 / 90 + 75) / 3)
    assert scores["confusion"] == {
        "c0": {"c0": 78, "c2": 12},
        "c1": {"c0": 6},
        "c2": {},
        "c3": {"c0": 1, "c3": 3},
        "c4": {},
    }
    assert "top5" not in scores
    assert "top5_interval" in accuracy(torch.eye(6)[predicted], labels)


def test_top5_equals_scikit_learn_and_ties_count_against_the_label():
    scores = torch.randn(200, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(200) % 12
    for k in (1, 5):
        expected = 100 * top_k_accuracy_score(labels, scores, k=k)
        assert accuracy(scores, labels)[f"top{k}"] == pytest.approx(expected)
    assert accuracy(torch.eye(12)[[7]], torch.tensor([1]))["top5"] == 0


@pytest.fixture
def probe(monkeypatch, tmp_path):
    """Runs the linear evaluation on given rows, which stand for a CIFAR-like list of images."""
    encoder = write_encoder(tmp_path / "encoder.safetensors")
    picture = next(write_images(tmp_path / "one", classes=1, train=1, val=0).rglob("*.png"))
    picture = picture.read_bytes()

    def run(train, test):
        for name, (_, labels) in {"train": train, "val": test}.items():
            for number, label in enumerate(labels.tolist()):
                path = tmp_path / "data" / name / str(label) / f"{number:05}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(picture + f"{name}{number}".encode())

        def given_rows(network, spec, split, positions, *_, **__):
            rows = (train if "train" in Path(split.names[0]).parts else test)[0]
            yield Features(rows[positions], torch.from_numpy(positions))

        monkeypatch.setattr(features, "feature_batches", given_rows)
        monkeypatch.setattr(features, "feature_width", lambda *_: train[0].shape[1])
        return scored("linear", encoder, tmp_path / "eval", {"data.root": tmp_path / "data"})

    return run


def test_linear_probe_is_within_a_point_of_logistic_regression_and_ignores_the_test_split(probe):
    train, test = clusters(2000, 1), clusters(2000, 2)
    peer = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*train)
    result = probe(train, test)
    assert 40 < result["top1"] < 90
    assert result["top1"] == pytest.approx(100 * peer.score(*test), abs=1)

    scrambled = probe(train, (test[0].flip(0), test[1]))
    assert scrambled["top1"] < 20
    assert (scrambled["rate"], scrambled["held_out"]) == (result["rate"], result["held_out"])


def test_one_label_a_class_gets_a_learning_rate_that_converges(probe, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    result = probe(clusters(8, 1), clusters(80, 2))
    assert "too few labels" in result["protocol"]
    assert "held_out" not in result
    # From log(8). The smallest learning rate, which a tie would choose, ends above 1.
    assert read_metrics(next(tmp_path.glob("eval/work/*/metrics.jsonl")))[-1]["loss"] < 0.05


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_an_epoch_holds_each_readable_row_once_in_the_same_batches_on_any_ranks(ranks, images):
    split, unreadable = open_dataset(images).train, 5

    def batches(world, epoch):
        share = features.rank_share(len(split), world, period=10)
        indices = torch.from_numpy(share[share != unreadable])
        rows = Features(indices[:, None].float(), indices)
        source = linear.FeatureBatches(rows, split, torch.zeros(64, dtype=bool), 10, 0, world)
        return [values[weights[:, 0] > 0, 0].tolist() for values, _, weights in source.epoch(epoch)]

    shares = [batches(World(rank, ranks), 0) for rank in range(ranks)]
    steps = [sorted(chain(*step)) for step in zip(*shares, strict=True)]
    assert steps == [sorted(step) for step in batches(World(), 0)]
    assert steps != [sorted(step) for step in batches(World(), 1)]
    assert sorted(chain(*steps)) == [index for index in range(64) if index != unreadable]


def test_each_swept_classifier_is_adam_at_its_own_learning_rate():
    rows, labels = clusters(64, 1)
    # Uneven classes: in even ones a bias has a zero gradient, whose rounding Adam would follow.
    held_out, rates = torch.arange(64) % 4 == 0, (1e-3, 1e-1)
    standardised = linear.Standardise(rows, World())(rows)
    probes = linear.Probes(24, 8, rates, World())
    weights = torch.stack([torch.ones(64), (~held_out).float()], 1)
    adam = torch.optim.Adam(probes.parameters(), rates[0], eps=1e-12)
    for _ in range(10):
        adam.zero_grad()
        probes.losses(probes(standardised[3:], labels[3:], weights[3:]))["loss"].backward()
        adam.step()

    standard = torch.tensor(StandardScaler().fit_transform(rows), dtype=torch.float32)
    for twin, used in ((False, torch.arange(64) >= 3), (True, (torch.arange(64) >= 3) & ~held_out)):
        alone = torch.nn.Linear(24, 8)
        torch.nn.init.zeros_(alone.weight), torch.nn.init.zeros_(alone.bias)
        adam = torch.optim.Adam(alone.parameters(), rates[1], eps=1e-12)
        for _ in range(10):
            adam.zero_grad()
            torch.nn.functional.cross_entropy(alone(standard[used]), labels[used]).backward()
            adam.step()
        gap = probes.scores(standardised, 1, twin=twin).softmax(1) - alone(standard).softmax(1)
        assert gap.abs().max() < 1e-3


def test_the_papers_probe_runs_500_epochs_from_1e_3_to_1e_6(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: None)
    result = scored("linear", finished_run, tmp_path, {"eval.protocol": "paper"})
    rows = read_metrics(next(tmp_path.glob("work/*/metrics.jsonl")))
    assert rows[-1]["epoch"] == 500
    for row in rows:
        assert row["lr"] == pytest.approx(1e-3 * 1e-3 ** ((row["step"] - 1) / 499))
    assert "the paper's" in result["protocol"]
    assert result["top1"] > 50


def test_knn_defaults_to_the_runs_data_and_folder_and_agrees_with_its_summary(
    finished_run, tmp_path
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    assert dcfast("eval", "knn", run).code == 0
    result = json.loads((run / "eval" / "knn.json").read_text())
    assert result["top1"] == json.loads((run / "summary.json").read_text())["knn_top1"]
    assert (result["images"], result["train_images"], result["transfer"]) == (16, 64, False)
    assert not list((run / "eval" / "work").iterdir())


def test_finetuning_learns(finished_run, tmp_path):
    settings = {"eval.steps": 20, "train.batch_size": 16, "optimizer.lr": 0.03}
    result = scored("finetune", finished_run, tmp_path, settings)
    assert result["top1"] > 60
    assert ("top5" in result, result["images"]) == (False, 16)


def test_transfer_and_fewer_labels_keep_the_earlier_results(finished_run, tmp_path):
    other, out = write_images(tmp_path / "other", classes=3, train=6, val=2), tmp_path / "eval"
    own = scored("knn", finished_run, out)
    transfer = scored("knn", finished_run, out, {"data.root": other})
    few = scored("knn", finished_run, out, {"eval.label_fraction": 0.25})
    assert (transfer["transfer"], transfer["images"], transfer["classes"]) == (True, 6, 3)
    assert few["train_images"] == 16
    assert scored("knn", finished_run, out) == own
    stored = [json.loads(path.read_text()) for path in out.glob("*.json")]
    assert len(stored) == 3
    assert all(result in stored for result in (own, transfer, few))


def test_a_label_fraction_keeps_every_class_and_grows_by_inclusion():
    labels = np.random.RandomState(0).permutation(np.repeat([0, 1, 2], [200, 50, 3]))
    small, large = (share_of_each_class(labels, share, seed=1) for share in (0.1, 0.5))
    assert np.bincount(labels[small]).tolist() == [20, 5, 1]
    assert set(small) < set(large)
    assert set(small) != set(share_of_each_class(labels, 0.1, seed=2))


def test_a_runs_class_list_follows_its_own_images_only(finished_run, images, tmp_path):
    run, classes = shutil.copytree(finished_run, tmp_path / "run"), tmp_path / "classes.txt"
    classes.write_text("class0\nclass2\n")
    config = (run / "config.toml").read_text().replace("[data]", f'[data]\nclasses = "{classes}"')
    (run / "config.toml").write_text(config)
    record = json.loads((run / "run.json").read_text())
    record["data_fingerprint"] = open_dataset(images, classes=classes).train.fingerprint
    (run / "run.json").write_text(json.dumps(record))
    moved = shutil.copytree(images, tmp_path / "moved")
    other = write_images(tmp_path / "other", classes=3, train=6, val=2)
    assert scored("knn", run, tmp_path, {"data.root": moved})["classes"] == 2
    assert scored("knn", run, tmp_path, {"data.root": other})["classes"] == 3


def test_an_unreadable_image_is_named_and_not_counted(finished_run, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "class1" / "0.png").write_bytes(b"no image")
    outcome = run_eval("linear", finished_run, tmp_path, {"data.root": data, "eval.steps": 3})
    assert str(data / "val" / "class1" / "0.png") in outcome.out
    assert json.loads((tmp_path / "linear.json").read_text())["images"] == 15


def test_features_resume_from_their_whole_parts(finished_run, tmp_path, monkeypatch):
    expected = scored("linear", finished_run, tmp_path / "whole", SHORT)
    monkeypatch.setattr(features, "BLOCK_ROWS", 20)
    monkeypatch.setattr(features, "MAX_BATCH", 20)
    assert (
        run_eval("linear", finished_run, tmp_path, {**SHORT, "run.stop_after_steps": 3}).code == 0
    )
    assert not (tmp_path / "linear.json").exists()

    next(tmp_path.glob("work/*/training-20.safetensors")).write_bytes(b"cut")
    resumed = run_eval("linear", finished_run, tmp_path, SHORT)
    assert "Resuming with the features of 44 training images" in resumed.out
    assert "resuming after step 3" in resumed.out
    assert_same(json.loads((tmp_path / "linear.json").read_text()), expected)


def assert_same(result, expected):
    for key in ("top1", "confusion", "images", "id"):
        assert result[key] == expected[key]
    for trial, wanted in zip(result.get("held_out", []), expected.get("held_out", []), strict=True):
        assert trial == pytest.approx(wanted, rel=1e-2, abs=1e-3)


def tuned_weights(out):
    return load_file(next(out.glob("work/finetune-*/finetune-*.safetensors")))


def test_finetuning_resumes_to_the_same_bits(finished_run, tmp_path):
    expected = scored("finetune", finished_run, tmp_path / "whole", SHORT)
    run_eval("finetune", finished_run, tmp_path, {**SHORT, "run.stop_after_steps": 3})
    assert scored("finetune", finished_run, tmp_path, SHORT) == expected
    assert largest_gap(tuned_weights(tmp_path), tuned_weights(tmp_path / "whole")) == 0


def classify(run, data, out):
    features.BLOCK_ROWS, features.MAX_BATCH, linear.FEWEST_HELD_OUT = 20, 20, 1
    common = {"data.root": str(data), "data.workers": 0}
    sgd = {**SHORT, "optimizer.name": "sgd", "engine.zero_stage": 3 * (this_world().size > 1)}
    flags = {"knn": {}, "linear": SHORT, "finetune": sgd}
    return [evaluate(t, str(run), common | flags[t], this_world(), out=out) for t in flags]


def test_two_ranks_score_as_one_does(finished_run, tmp_path, monkeypatch):
    for module, name in (
        (features, "BLOCK_ROWS"),
        (features, "MAX_BATCH"),
        (linear, "FEWEST_HELD_OUT"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name))  # `classify` changes them.
    data = write_images(tmp_path / "data", classes=3, train=15, val=3)
    alone = classify(finished_run, data, tmp_path / "one")
    for results in run_ranks(classify, 2, finished_run, data, tmp_path / "two"):
        for result, expected in zip(results, alone, strict=True):
            assert (result["images"], result["world_size"]) == (9, 2)
            assert_same(result, expected)
    assert largest_gap(tuned_weights(tmp_path / "one"), tuned_weights(tmp_path / "two")) < 1e-4
