import os
import re
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcfast.config import load_config, to_toml
from dcfast.config.keys import FIELDS
from dcfast.config.recipes import bundled_recipes
from dcfast.config.reference import settings_page
from dcfast.errors import UserError
from dcfast.methods import METHODS
from support.runs import REPOSITORY, dcfast

RECIPES = [name for name in bundled_recipes() if name not in ("own_images", "small_distill")]
"""Those of the paper's method."""


def test_every_recipe_that_the_manual_names_is_bundled():
    pages = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    named = set(re.findall(r"\b(?:r\d+_(?:in\d|cifar|tiny)|small_cpu)[a-z0-9]*", text))
    assert {"small_cpu", "r18_in1k"} < named <= set(RECIPES)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_coloring_on_and_survives_being_written_out(name, tmp_path):
    config = load_config(f"{name}.toml")
    assert config.coloring.weight > 0
    assert (config.engine.zero_stage > 0) == ("_in" in name)
    (tmp_path / "copy.toml").write_text(to_toml(config))
    assert load_config(str(tmp_path / "copy.toml")) == config


def test_the_imagenet_recipe_s_paths_and_widths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("r18_in1k.toml")
    assert config.data.root == tmp_path / "data/imagenet"
    assert config.run.dir == tmp_path / "runs/r18_in1k"
    assert config.method.width == config.coloring.width == 4096


def test_a_file_wins_over_the_bundled_recipe_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '[data]\r\nroot = "é"\r\n[train]\r\nepochs = 7\r\n'
    (tmp_path / "small_cpu.toml").write_text(text, encoding="utf-8-sig")
    config = load_config("small_cpu.toml")
    assert (config.train.epochs, config.data.root.name) == (7, "é")


def test_flags_take_their_types_from_the_schema():
    words = "--run.dir 2024 --optimizer.lr=.5 --views.crop_scale [0.2,1] --optimizer.clip False"
    config = load_config("r18_in100", [*words.split(), "--data.classes", "", "--views.blur", "0,0"])
    assert config.run.dir.name == "2024"
    assert (config.optimizer.lr, config.optimizer.clip) == (0.5, False)
    assert (config.views.crop_scale, config.views.blur) == ((0.2, 1.0), (0.0, 0.0))
    assert config.data.classes is None
    assert load_config("r18_in100").data.classes.is_file()


def test_switching_the_optimiser_brings_its_own_rate():
    assert load_config("r18_in1k", ["--optimizer.name", "adamw"]).optimizer.lr == 1e-3
    assert load_config("r18_in1k", ["--optimizer.name", "lars"]).optimizer.lr == 0.8
    switched = load_config("small_cpu", ["--optimizer.lr", "2", "--optimizer.name", "lars"])
    assert (switched.optimizer.lr, switched.optimizer.weight_decay) == (2, 1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--train.epoch 3", "Did you mean 'train.epochs'"),
        ("--batch_size 3", "Did you mean 'train.batch_size'"),
        ("--train.lr 3", "Did you mean 'target.lr' or 'optimizer.lr'"),
        ("--train.epochs=-1", "train.epochs cannot be -1.*greater than or equal to 0"),
        ("--train.epochs 1.5", "train.epochs cannot be '1.5'"),
        ("--optimizer.lr nan", "optimizer.lr cannot be"),
        ("--engine.zero_stage 4", "engine.zero_stage cannot be 4"),
        ("--optimizer.name lamb", "'lars', 'adamw', 'muon' or 'sgd'"),
        ("--method.name mae", "Choose among barlow, byol"),
        ("--method.width 1", "method.width cannot be 1"),
        ("--views.crop_scale 1,0.5", "views.crop_scale.*smaller bound comes first"),
        ("--train.micro_batch_size 100", "must be at least 2 and divide batch_size"),
        ("--target.rank 9999", "more than coloring.width"),
        ("--train.epochs", "needs a value"),
        ("--train.epochs --run.seed 1", "needs a value"),
        ("--run.dir=", "run.dir"),
        ("photos", "'photos' is not a flag"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(UserError, match=message):
        load_config("small_cpu", words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[trian]\nepochs = 1", "Did you mean .*'train.epochs'"),
        (b"[trian]", "Did you mean 'train'"),
        (b"epochs = 1", "Did you mean .*'train.epochs'"),
        (b"train = 1", r"must be a \[train\] section"),
        (b"[method.byol]\nwidht = 1", "Did you mean 'method.width'"),
        (b'[data]\nroot = "x"\n[train]\nepochs = "10"', "train.epochs cannot be '10'"),
        (b'[data]\nroot = "x"\n[train]\nepochs = true', "train.epochs cannot be True"),
        (b"[train\n", "not valid TOML.*line 1"),
        ("[train]".encode("utf-16"), "not UTF-8"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "mine.toml").write_bytes(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "mine.toml"))


def test_a_recipe_without_images_says_so(tmp_path):
    (tmp_path / "mine.toml").write_text("[train]\nepochs = 1")
    assert "data.root is not set" in dcfast("train", "--cfg", tmp_path / "mine.toml").err


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("printed", [True, False], ids=["printed", "bundled"])
def test_switching_the_method_in_the_file_is_switching_it_by_a_flag(tmp_path, recipe, printed):
    text = dcfast("recipes", recipe).out if printed else bundled_recipes()[recipe].read_text()
    path = tmp_path / f"{recipe}.toml"
    for name in METHODS:
        path.write_text(text.replace('name = "barlow"', f'name = "{name}"'), encoding="utf-8")
        assert load_config(str(path)) == load_config(recipe, ["--method.name", name])


def test_a_run_s_record_does_not_fix_what_was_derived(tmp_path):
    text = to_toml(load_config("small_cpu", ["--method.name=byol", "--optimizer.name=sgd"]))
    assert tomllib.loads(text)["coloring"]["weight"] == 2e-6
    path = tmp_path / "mine.toml"
    path.write_text(text.replace('"byol"', '"vicreg"'), encoding="utf-8")
    config = load_config(str(path))
    assert (config.coloring.weight, config.optimizer.loss_scale) == (4e-5, 0.1)
    path.write_text(text.replace("\nweight = 2e-06", "\nweight = 0.5"), encoding="utf-8")
    assert load_config(str(path)).coloring.weight == 0.5


def test_an_unknown_recipe_names_the_nearest():
    with pytest.raises(UserError, match="nearest recipe is 'r18_in1k'"):
        load_config("r18_in1K.toml")


@given(st.sampled_from(sorted(FIELDS)), st.text(max_size=8) | st.floats().map(str))
def test_any_value_is_taken_or_refused_by_name(key, text):
    refusal = key
    try:
        load_config("small_cpu", [f"--{key}={text}"])
    except UserError as error:
        refusal = str(error)
    assert key.split(".")[1] in refusal


def test_the_settings_page_is_current():
    page = (REPOSITORY / "docs/settings.md").read_text(encoding="utf-8")
    assert page == settings_page(), "run `make docs`"


@pytest.mark.parametrize(
    ("recipe", "words", "scale"),
    [
        ("r18_cifar10", "", 0.1),
        ("r18_cifar10", "--method.name simclr", 1),
        ("small_cpu", "--optimizer.name lars", 0.0028),
        ("small_cpu", "--optimizer.name sgd --method.width 4096", 1.1e-4),
        ("small_cpu", "--optimizer.name sgd --optimizer.loss_scale 3", 3),
    ],
)
def test_the_loss_scale_follows_the_loss_unless_it_is_given(recipe, words, scale):
    assert load_config(recipe, words.split()).optimizer.loss_scale == scale


def test_a_flag_finds_a_bundled_class_list_and_a_tap_by_number():
    config = load_config("r18_in1k", ["--data.classes=imagenet100.txt", "--coloring.tap=10"])
    assert (config.data.classes, config.coloring.tap) == (load_config("r18_in100").data.classes, 10)


@pytest.mark.parametrize(("stored", "kept"), [("0.002", False), ("0", True)])
def test_another_method_brings_its_own_coloring_weight_unless_it_is_off(tmp_path, stored, kept):
    path = tmp_path / "mine.toml"
    path.write_text(to_toml(load_config("small_cpu", ["--coloring.weight", stored])))
    own = load_config("small_cpu", ["--method.name=byol"]).coloring.weight
    assert load_config(str(path), ["--method.name=byol"]).coloring.weight == (0 if kept else own)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --cfg small_cpu --data.root a --data.root b", "--data.unlabelled"),
        ("train --cfg small_cpu --data.root a b", "--data.unlabelled"),
        ("train --cfg small_cpu --run.seed=1 --run.seed 2", "--run.seed is given twice"),
        ("train --cfg small_cpu --run.profile --run.profile false", "--run.profile is given twice"),
        ("train --cfg small_cpu --cfg r18_tiny", "--cfg is given twice"),
        ("eval knn run --data.root=a --data.root=b", "--data.unlabelled"),
        ("report run --out a.html --out b.html", "--out is given twice"),
    ],
)
def test_a_repeated_flag_is_refused(words, message):
    outcome = dcfast(*words.split())
    assert (outcome.code, message in outcome.err) == (1, True), outcome.err


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["a", "b"], ["a", "b"]),
        (["a", "--data.unlabelled=b"], ["a", "b"]),
        (["a,b"], ["a", "b"]),
        (["b,a", "[c]"], ["b,a", "[c]"]),
        (["not, there"], ["not, there"]),
        ([""], []),
    ],
    ids=str,
)
def test_one_flag_names_several_unlabelled_roots(tmp_path, monkeypatch, words, names):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "b,a"):
        (tmp_path / name).mkdir()
    config = load_config("small_cpu", ["--data.unlabelled", *words, "--run.seed", "3"])
    assert config.data.unlabelled == tuple(tmp_path / name for name in names)


def test_the_data_command_s_flag_for_unlabelled_roots_may_be_repeated(images):
    roots = [f"--unlabelled={images}/train/class{number}" for number in (0, 1)]
    assert "train: 36 images" in dcfast("data", images / "val/class3", *roots).out


def test_a_path_that_is_not_utf_8_survives_being_written_out(tmp_path, monkeypatch):
    folder = tmp_path / os.fsdecode(b"caf\xe9 100%41")
    folder.mkdir()
    monkeypatch.chdir(folder)
    config = load_config("small_cpu", ["--data.unlabelled", str(folder), "--data.root", "a"])
    (tmp_path / "copy.toml").write_text(to_toml(config), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    copy = load_config("copy.toml")
    assert (copy.data.root, copy.data.unlabelled) == (folder / "a", (folder,))
    assert copy.run.dir == folder / "runs/small_cpu"


def test_a_recipe_that_nests_without_end_is_refused(tmp_path):
    recipe = tmp_path / "nested.toml"
    recipe.write_text("[views]\nblur = " + "[" * 5000 + "]" * 5000)
    with pytest.raises(UserError, match="nests its values too deeply"):
        load_config(str(recipe))
