"""Methods from another package: registered, installed, broken, absent, and wrongly written."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dcfast as api
from dcfast.config import changed, load_config, to_toml
from dcfast.engine.trainer import Trainer
from dcfast.methods import METHODS
from dcfast.methods.barlow import Barlow
from dcfast.runtime.world import World
from dcfast.study.design import load_study
from support.example import EXAMPLE
from support.ranks import run_ranks
from support.runs import (
    REPOSITORY,
    SCRIPTS,
    assert_refused,
    dcfast,
    endless_plan,
    flags,
    largest_gap,
    snapshot,
    task_and_batch,
    this_world,
    tiny_flags,
    train_tiny,
)

SMALL = {"method.width": 4, "method.hidden_width": 8, "train.batch_size": 8, "coloring.weight": 0}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for name, value in vars(METHODS).items():
        monkeypatch.setattr(METHODS, name, value.copy() if hasattr(value, "copy") else value)


def register(fields=None, **members):
    """A method named `mine`, with settings given as {name: (type, default)}."""
    fields = {"name": (str, "mine"), **(fields or {})}
    namespace = {name: default for name, (_, default) in fields.items()}
    namespace["__annotations__"] = {name: kind for name, (kind, _) in fields.items()}
    settings = type("MineSettings", (api.MethodSettings,), namespace | {"__module__": __name__})
    members.setdefault("losses", lambda self, out: {"size": self.mean_of_rows(out["embeddings"])})
    members["__annotations__"] = {"settings": settings}
    return api.register_method(type("Mine", (api.Method,), members))


def stepped(name, steps=1, settings=None, poisoned=False):
    """Every rank draws the same whole batch, and takes its share."""
    world = this_world()
    config = load_config("small_cpu", flags(SMALL | {"method.name": name} | (settings or {})))
    torch.manual_seed(0)
    task, batch = task_and_batch(config, None, World(), side=16)
    if world.size > 1:
        task, _ = task_and_batch(config, None, world)
        batch.views[:] = [view[world.rank :: world.size] for view in batch.views]
    if poisoned:
        batch.views[1][0] = torch.nan
    with Trainer(task, endless_plan(config), world, None) as trainer:
        before = trainer.weights()
        terms = [trainer.train_step(batch).terms for _ in range(steps)]
        return terms, before, trainer.weights()


def test_moco_is_short_and_imports_nothing_from_inside_dcfast():
    lines = (EXAMPLE / "dcfast_moco.py").read_text().splitlines()
    imported = {line.split()[1] for line in lines if line.startswith(("import ", "from "))}
    assert len(lines) < 80
    assert imported == {"collections.abc", "torch", "torch.nn.functional", "dcfast"}


def test_moco_s_loss_is_the_formula_s():
    config = load_config("small_cpu", flags(SMALL | {"method.name": "moco", "method.queue": 5}))
    method = task_and_batch(config, None, World())[0].method
    queries, keys = F.normalize(torch.randn(2, 8, 2, 4, dtype=torch.float64), dim=3)
    expected = 0
    for sample in range(8):
        for view in (0, 1):
            others = [*keys[:, 1 - view], *method.queue.double()]
            scores = [(queries[sample, view] @ key / 0.2).exp() for key in others]
            expected -= (scores[sample] / sum(scores)).log().item() / 16
    found = method.losses({"embeddings": 3 * queries, "keys": keys.float()})["contrast"]
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_moco_s_queue_and_key_encoder_move_unless_the_step_is_skipped():
    _, before, after = stepped("moco", settings={"method.queue": 12})
    assert torch.equal(after["method.queue"][8:], before["method.queue"][:4])
    key, student = "method.key_encoder.network.1.0.weight", "method.head.0.weight"
    assert not torch.equal(after[key], before[key])
    torch.testing.assert_close(after[key], before[key].lerp(after[student], 0.01))
    assert largest_gap(*stepped("moco", poisoned=True)[1:]) == 0


def test_the_installed_example_runs_by_the_command_and_its_encoder_outlives_it(images, tmp_path):
    source, site, run = (
        shutil.copytree(EXAMPLE, tmp_path / "moco"),
        tmp_path / "site",
        tmp_path / "r",
    )
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True
    )
    settings = {"method.name": "moco", "method.queue": 20, "method.hidden_width": 8}
    words = tiny_flags(images, run, settings | {"coloring.weight": 0, "eval.knn": False})
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    subprocess.run(
        [SCRIPTS / "dcfast", "train", "--cfg", "small_cpu", *words],
        env=os.environ | {"PYTHONPATH": path},
        check=True,
    )
    assert json.loads((run / "run.json").read_text())["settings"]["method.queue"] == 20
    report = tmp_path / "report.html"
    assert dcfast("report", run, "--out", report).code == 0

    del METHODS._methods["moco"]
    files = snapshot(run)
    for command in [
        ["train", "--cfg", "small_cpu", *words],
        ["train", "--cfg", run / "config.toml"],
        ["train", "--data.root", images, "--run.dir", run],
        ["report", run, "--out", report, "--force"],
    ]:
        assert_refused(dcfast(*command), "'moco'", "install the package")
    assert snapshot(run) == files
    assert api.evaluate("knn", run)["train_images"] == 64
    assert len(api.embed(run, images / "val")[0]) == 16
    assert dcfast("export", run, "--format", "onnx", "--out", tmp_path / "e.onnx").code == 0


def install(folder, monkeypatch, name, source):
    """What pip leaves behind for a package of one module with an entry point."""
    (folder / f"plugin_{name}.py").write_text(source)
    info = folder / f"plugin_{name}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: plugin_{name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[dcfast.methods]\n{name} = plugin_{name}:Moco\n")
    monkeypatch.syspath_prepend(folder)


def test_a_broken_entry_point_stops_only_its_own_method(tmp_path, monkeypatch):
    good = (EXAMPLE / "dcfast_moco.py").read_text().replace('"moco"', '"good"')
    sources = {"raises": "import absent", "exits": "raise SystemExit(3)", "odd": "Moco = 3"}
    for name, source in (sources | {"good": good, "unused": "Moco = 3"}).items():
        install(tmp_path, monkeypatch, name, source)
    assert load_config("small_cpu").method.name == "barlow"
    assert load_config("small_cpu", ["--method.name=good", "--method.queue=7"]).method.queue == 7
    assert "plugin_unused" not in sys.modules
    for name, reason in {"raises": "absent", "exits": "SystemExit", "odd": "subclass"}.items():
        with pytest.raises(api.UserError, match=f"'{name}' is installed, but .*{reason}"):
            load_config("small_cpu", ["--method.name", name])
    listed = dcfast("recipes")
    assert listed.code == 0
    assert {"good", "raises"} <= set(listed.out.split())


@pytest.mark.parametrize("name", ["bait", "bait:Method", "bait.Method"])
def test_a_recipe_causes_no_import(tmp_path, monkeypatch, name):
    (tmp_path / "bait.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.toml").write_text(f'[method]\nname = "{name}"\nown = 1')
    assert_refused(dcfast("train", "--cfg", tmp_path / "mine.toml"), f"cannot be '{name}'")
    assert "bait" not in sys.modules


def test_a_setting_has_the_type_that_the_chosen_method_gives_it(tmp_path):
    earlier = load_config("small_cpu", ["--method.alpha=0.5"])
    register({"alpha": (str, "a"), "shared": (int, 0), "momentum": (bool, False)})
    words = ["--method.alpha=0.5", "--method.shared=3", "--method.momentum", "--method.name=mine"]
    own = load_config("small_cpu", words).method
    assert (own.alpha, own.shared, own.momentum) == ("0.5", 3, True)
    assert load_config("small_cpu", words[:1]) == earlier
    with pytest.raises(api.UserError, match=r"method\.momentum needs a value"):
        load_config("small_cpu", ["--method.momentum", "--method.name=byol"])

    register({"alpha": (tuple[int, ...] | None, None)})  # As a notebook's cell does.
    config = load_config("small_cpu", ["--method.name=mine", "--method.alpha=1,2"])
    assert changed(config, {"run.seed": 1}).method.alpha == (1, 2)
    recipe = tmp_path / "small_cpu.toml"
    recipe.write_text(to_toml(config))
    recipe.write_text(dcfast("recipes", recipe).out)
    assert "[method.mine]" in recipe.read_text()
    assert load_config(str(recipe)).method == config.method


def test_a_study_takes_an_outside_method_s_settings(tmp_path):
    text = 'recipe = "small_cpu"\n[settings]\nmethod.name = "moco"\n[grid]\nmethod.queue = [8, 9]'
    (tmp_path / "study.toml").write_text(text)
    cells = load_study(str(tmp_path / "study.toml"), {}).cells
    assert [cell.runs[0].method.queue for cell in cells] == [8, 9]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: api.register_method(nn.Linear), "subclass of dcfast.Method"),
        (lambda: api.register_method(type("Bare", (api.Method,), {})), "needs a line `settings"),
        (lambda: api.register_method(type("Child", (Barlow,), {})), "as a built-in method is"),
        (lambda: register({"name": (str, "a.b")}), "with a name of letters"),
        (lambda: register({"table": (dict[str, int], {})}), "no flag could give"),
        (lambda: register({"cap": (float, float("inf"))}), "cannot store"),
        (lambda: register({"cap": (int | None, 3)}), "None must be its default"),
        (lambda: register(losses=api.Method.losses), "must define `losses`"),
    ],
)
def test_a_class_that_cannot_be_a_method_is_refused_at_once(attempt, message):
    with pytest.raises(api.UserError, match=message):
        attempt()


def careless_forward(self, features, views):
    """It calls its networks on single views, and detaches nothing."""
    embeddings = torch.stack([self.head(each) for each in features], 1)
    fixed = views[0].mean((2, 3))
    return {"embeddings": embeddings, "fixed": fixed, "best": fixed.argmax(1)}


def careless_losses(self, outputs):
    errors = (outputs["embeddings"][:, :, :3] - outputs["fixed"][:, None]).square()
    return {"distance": errors.mean() + F.cross_entropy(errors[:, 0], outputs["best"])}


def careless_steps():
    register(forward=careless_forward, losses=careless_losses)
    stage = 2 if this_world().size > 1 else 0
    settings = {"optimizer.name": "sgd", "optimizer.lr": 3, "engine.zero_stage": stage}
    *_, weights = stepped("mine", 2, settings)
    register(
        build=lambda self, _: setattr(self, "scale", nn.Parameter(torch.ones(()))),
        losses=lambda self, outputs: {"size": self.scale * outputs["embeddings"].mean()},
    )
    try:
        stepped("mine")
    except api.UserError as error:
        return weights, str(error)
    return weights, None


def test_a_method_written_with_no_thought_of_ranks_is_right_on_them_or_refused():
    (alone, no_fault), (together, fault) = careless_steps(), run_ranks(careless_steps, 2)[0]
    assert largest_gap(alone, together) < 1e-4
    assert no_fault is None
    assert "`losses` uses the parameter method.scale" in fault


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"losses": lambda _, out: out["embeddings"].sum()}, "must return a dict of tensors"),
        ({"losses": lambda _, out: {"each": out["embeddings"]}}, "each term is one number"),
        ({"losses": lambda _, out: {"step": out["embeddings"].sum()}}, "a name that dcfast uses"),
        ({"forward": lambda _, features, views: {"z": features[0]}}, "must return 'embeddings'"),
        ({"forward": lambda _, features, views: {"z": features[0][0]}}, "a row for each of the"),
    ],
)
def test_a_slip_in_what_a_method_returns_is_named(members, message):
    register(**members)
    with pytest.raises(api.UserError, match=message):
        stepped("mine")


def test_a_method_may_read_values_and_call_its_term_loss_beside_coloring(
    images, finished_run, tmp_path
):
    def forward(self, features, views):
        return {"embeddings": self.by_view(self.head, features) / features[0].abs().max().item()}

    register(forward=forward, losses=lambda _, out: {"loss": out["embeddings"].square().mean()})
    settings = {"method.name": "mine", "coloring.weight": 0.5, "run.stop_after_steps": 1}
    settings |= {"coloring.target": finished_run / "target.safetensors", "eval.knn": False}
    train_tiny(images, tmp_path, settings)
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row["loss"] == pytest.approx(row["mine_loss"] + 0.5 * row["coloring"])


def test_the_public_names_resolve_and_none_is_loaded_for_help():
    assert all(callable(getattr(api, name)) for name in api.__all__)
    program = "import sys, dcfast.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY, check=True)
