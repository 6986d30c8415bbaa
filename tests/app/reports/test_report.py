import base64
import io
import json
import shutil
from html.parser import HTMLParser

import pytest
import torch
from PIL import Image

from dcfast.config.loading import read_json
from dcfast.evaluation.accuracy import Predictions, classification_scores
from dcfast.reports.matrices import run_correlations
from dcfast.reports.samples import nearest_neighbours
from dcfast.runs.encoder_file import open_encoder
from dcfast.runs.folder import RunFolder, load_target
from dcfast.runtime.world import World
from dcfast_loaders import Dataset, open_dataset
from support.evaluating import refusal, scored
from support.runs import REPOSITORY, dcfast, train_tiny, write_images

CLASS = '<b onclick="x">&amp;$\\oops$'
RUN = "<i>run $\\oops$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())

    def between(self, first, last):
        return self.texts[self.texts.index(first) + 1 : self.texts.index(last)]


def report(out, *words):
    outcome = dcfast("report", *words, "--out", out)
    assert outcome.code == 0, outcome.err
    return Page(out)


@pytest.fixture(scope="module")
def compared(finished_run, images, tmp_path_factory):
    """A report on two runs. One has markup in its own name, a class's and its files'."""
    folder = tmp_path_factory.mktemp("compared")
    data = shutil.copytree(images, folder / "data")
    for path in list(data.rglob("*.png")):
        path.rename(path.with_name(f'"><u>{path.name}'))
    for path in list(data.glob("*/class0")):
        path.rename(path.with_name(CLASS))
    assert train_tiny(data, folder / RUN, {"coloring.weight": 0, "eval.probe_every": 4}).code == 0
    scored("linear", folder / RUN, folder / RUN / "eval", {"eval.steps": 5})
    other = write_images(folder / "other", classes=3, train=6, val=2, size=24)
    scored("linear", folder / RUN, folder / RUN / "eval", {"eval.steps": 5, "data.root": other})
    plain = shutil.copytree(finished_run, folder / "plain")
    return report(folder / "report.html", plain, folder / RUN), folder


def test_the_page_is_self_contained(compared):
    page, _ = compared
    assert not any(tag in ("script", "link") or "href" in values for tag, values in page.tags)
    sources = [values["src"] for _, values in page.tags if "src" in values]
    assert len(sources) > 100
    for source in sources:
        assert source.startswith("data:image/png;base64,")
        Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).verify()


def test_names_stay_text(compared):
    page, _ = compared
    assert {CLASS, RUN} <= set(page.texts)
    assert not {"b", "i", "u"} & {tag for tag, _ in page.tags}
    assert any(values.get("title", "").startswith('"><u>') for _, values in page.tags)


def test_online_and_offline_figures_each_name_their_protocol(compared):
    page, folder = compared
    cells = page.between("Scores", "Where the settings differ")
    protocols = [cells[n + 1] for n, cell in enumerate(cells) if cell.startswith("top-1")]
    starts = ["kNN on frozen"] * 4 + ["online kNN", "online linear"] + ["linear probe, fast"] * 2
    assert all(text.startswith(start) for text, start in zip(protocols, starts, strict=True))
    top1 = read_json(folder / RUN / "summary.json")["knn_top1"]
    assert any(cell.startswith(f"top-1 {top1:.2f} (95% interval ") for cell in cells)
    assert sum(cell.startswith("top-1 on pre-training images") for cell in cells) == 2
    assert sum("(transfer)" in cell for cell in cells) == 1


def test_only_the_settings_that_differ_are_compared(compared):
    cells = compared[0].between("Where the settings differ", "Curves")
    assert cells[3::3] == ["data.root", "coloring.weight", "eval.probe_every"]
    assert cells[-2:] == ["unset", "4"]


def test_each_run_has_its_curves_matrices_views_and_neighbours(compared):
    page, _ = compared
    assert {"loss", "coloring", "effective_rank", "online_knn_top1"} <= set(page.texts)
    for heading in ("Correlation matrices", "Sample views", "Nearest neighbours"):
        assert page.texts.count(heading) == 2


def test_an_image_is_its_own_nearest_neighbour(finished_run, images):
    data = open_dataset(images)
    encoder = open_encoder(finished_run)
    rows = nearest_neighbours(Dataset(data.train, data.train, data.classes), encoder, World())
    assert len(rows) == 8
    for query, nearest, *others in rows:
        assert nearest == query
        assert [tile.wrong for tile in others] == [tile.caption != query.caption for tile in others]


def test_the_matrices_are_correlations(finished_run):
    matrices = run_correlations(RunFolder(finished_run))
    assert {name: len(matrix) for name, matrix in matrices.items()} == {"C": 20, "E": 20, "W": 24}
    assert all(matrix.abs().max() <= 1 + 1e-5 for matrix in matrices.values())
    assert matrices["E"].equal(load_target(finished_run / "target.safetensors").dense())


def test_moved_images_are_noted_until_their_place_is_given(finished_run, images, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace(str(images), "/gone")
    )
    without = report(tmp_path / "a.html", run)
    assert any("cannot be opened at /gone" in text for text in without.texts)
    assert "Sample views" not in without.texts
    assert "Sample views" in report(tmp_path / "b.html", run, "--data.root", images).texts


def test_an_unfinished_run_without_labels_says_so(images, tmp_path):
    settings = {"coloring.weight": 0, "run.stop_after_steps": 1}
    assert train_tiny(images / "train" / "class0", tmp_path / "run", settings).code == 0
    page = report(tmp_path / "report.html", tmp_path / "run")
    assert any("has not finished" in text for text in page.texts)
    assert "Nearest neighbours" in page.texts


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json", "encoder.safetensors"])
def test_a_damaged_run_is_refused_by_file(name, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / name).write_text("{oops\n")
    assert name in refusal(dcfast("report", run, "--out", tmp_path / "report.html"))
    assert not (tmp_path / "report.html").exists()


def test_another_folder_and_an_existing_file_are_refused(finished_run, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "not a run" in refusal(dcfast("report", tmp_path, "--out", tmp_path / "new.html"))
    assert "--force" in refusal(dcfast("report", finished_run, "--out", tmp_path / "mine.html"))


def test_the_confusion_matrix_shows_the_stored_counts(compared):
    page, folder = compared
    scores = read_json(folder / RUN / "summary.json")["knn"]
    expected = []
    for label, row in scores["confusion"].items():
        expected += [label, *map(str, row.values()), f"{scores['recall'][label]:.1f}"]
    assert "\n".join([*scores["confusion"], "recall", *expected]) in "\n".join(page.texts)


def test_a_thousand_classes_make_a_small_page_that_names_the_worst(finished_run, tmp_path):
    labels = torch.arange(50_000) % 1000
    guesses = torch.randint(1000, labels.shape, generator=torch.Generator().manual_seed(0))
    predicted = labels.where(torch.arange(50_000) < 35_000, guesses).where(labels != 417, 902)
    classes = [f"<u>{number}" for number in range(1000)]
    scores = classification_scores(Predictions(labels, predicted, labels == predicted), classes)
    run = shutil.copytree(finished_run, tmp_path / "run")
    scored("knn", run, run / "eval")
    (run / "eval/knn.json").write_text(json.dumps(read_json(run / "eval/knn.json") | scores))
    page = report(tmp_path / "report.html", run)
    assert page.between("lowest recall", "most often taken for")[1:3] == ["<u>417", "0.0"]
    assert page.texts[page.texts.index("most often taken for") + 2 :][:3] == [
        "<u>417",
        "<u>902",
        "50",
    ]
    assert (tmp_path / "report.html").stat().st_size < 2_000_000


def test_scores_of_release_0_1_are_shown_for_what_they_are(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    old = {"finished": True, "step": 8, "knn_top1": 66.0, "knn_top1_untrained": 41.0}
    (run / "summary.json").write_text(json.dumps(old))
    shutil.copytree(REPOSITORY / "tests/fixtures/format_1_eval", run / "eval")
    cells = report(tmp_path / "report.html", run).between("Scores", "Curves")
    assert cells[cells.index("top-1 41.00") - 1] == "before training, not comparable"
    assert "top-1 66.00" in cells
    for task in ("knn", "linear"):
        top1 = read_json(run / "eval" / f"{task}.json")["top1"]
        shown = cells[cells.index(f"eval {task}") + 1]
        assert shown.startswith(f"top-1 on pre-training images {top1:.2f} (95% interval")
        assert "top-5" not in shown
