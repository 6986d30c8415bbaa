"""The encoder is found inside whatever another trainer saved."""

import argparse
import copy
import logging
import re
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

import dcfast as api
from dcfast.runs.weights import open_weights
from support.evaluating import refusal, run_eval, scored
from support.runs import assert_refused, dcfast, train_tiny
from support.weights import scrambled

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
STILL = {"coloring.weight": 0, "eval.knn": False, "optimizer.lr": 1e-12, "run.stop_after_steps": 1}


@pytest.fixture(scope="module")
def resnets():
    first = torchvision.models.resnet18()
    first.fc = nn.Identity()
    return scrambled(first), scrambled(copy.deepcopy(first), seed=1)


@pytest.fixture(scope="module")
def vits():
    first = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=32)
    return scrambled(first), scrambled(copy.deepcopy(first), seed=1)


@pytest.fixture
def opened(tmp_path, caplog):
    def save_and_open(contents, choice="", **options):
        torch.save(contents, tmp_path / "last.ckpt", **options)
        with caplog.at_level(logging.INFO, "dcfast"):
            return open_weights(tmp_path / f"last.ckpt{choice}", 32)

    return save_and_open


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


@torch.no_grad()
def assert_is(stored, model):
    torch.testing.assert_close(stored.network(IMAGES), model(IMAGES).flatten(1))


@pytest.mark.parametrize(
    ("used", "other"),
    [
        ("module.encoder_q.", "module.encoder_k."),
        ("backbone.", "momentum_backbone."),
        ("online_network._orig_mod.module.net.", "target_network.net."),
        ("teacher.backbone.", "student.module.backbone."),
        ("ema.module.", ""),
        ("quokka.7.", None),
    ],
)
def test_the_copy_in_use_is_taken_whatever_it_is_called(resnets, opened, caplog, used, other):
    weights = {} if other is None else under(other, resnets[1])
    weights |= under(used, resnets[0]) | {"queue": torch.zeros(8, 16)}
    weights |= {f"{used}fc.0.weight": torch.ones(8, 512), f"{used}fc.2.weight": torch.ones(8, 8)}
    assert_is(opened({"epoch": 9, "state_dict": weights}), resnets[0])
    assert f"resnet18 under 'state_dict.{used.replace('_orig_mod.', '')[:-1]}'" in caplog.text
    assert ("also has a resnet18" in caplog.text) == (other is not None)


def test_the_choice_that_the_log_offers_works_and_a_wrong_one_lists_them(resnets, opened, caplog):
    contents = under("encoder_k.", resnets[1]) | under("encoder_q.", resnets[0])
    # MoCo's own downloads are in the format from before torch wrote archives.
    assert_is(opened(contents, _use_new_zipfile_serialization=False), resnets[0])
    assert "write 'last.ckpt#encoder_k'" in caplog.text
    assert_is(opened(contents, "#encoder_k"), resnets[1])
    with pytest.raises(api.UserError, match=r"no encoder under 'key'.*'encoder_q'.*'encoder_k'"):
        opened(contents, "#key")


def test_dino_s_checkpoint_with_its_arguments(vits, opened):
    head = {"head.mlp.0.weight": torch.ones(8, 192), "head.last_layer.weight_g": torch.ones(8, 1)}
    contents = {
        "student": under("module.backbone.", vits[1]) | head,
        "teacher": under("backbone.", vits[0]) | head,
        "args": argparse.Namespace(arch="vit_tiny", patch_size=16, output_dir=Path("out")),
        "optimizer": {"state": {}, "param_groups": [{"lr": np.float64(0.1)}]},
        "dino_loss": {"center": torch.zeros(1, 8)},
    }
    stored = opened(contents)
    assert_is(stored, vits[0])
    assert stored.spec.mean == (0.485, 0.456, 0.406)
    assert_is(opened(contents, "#student"), vits[1])


def test_a_teacher_of_another_architecture_is_not_what_was_trained(resnets, vits, opened):
    assert_is(opened(under("teacher.", vits[0]) | under("student.", resnets[0])), resnets[0])


@pytest.mark.parametrize("form", ["download", "registers", "training"])
def test_dinov2_s_own_files(opened, form):
    name = f"vit_small_patch14{'_reg4' * (form == 'registers')}_dinov2"
    model = scrambled(timm.create_model(name, img_size=28))
    weights = model.state_dict() | {"mask_token": torch.zeros(1, 384)}
    if form == "registers":  # Meta's class token has a position, which timm adds to it for good.
        weights["register_tokens"] = weights.pop("reg_token")
        weights["pos_embed"] = torch.cat([torch.ones(1, 1, 384), weights["pos_embed"]], 1)
        weights["cls_token"] = weights["cls_token"] - 1
    if form == "training":  # Its blocks are in four chunks.
        chunked = partial(re.sub, r"^blocks\.(\d+)", lambda n: f"blocks.{int(n[1]) // 3}.{n[1]}")
        weights = {"teacher": {f"backbone.{chunked(key)}": t for key, t in weights.items()}}
    stored, images = opened(weights), IMAGES[..., :28, :28]
    assert stored.spec.backbone == name
    torch.testing.assert_close(stored.network(images), model(images), atol=1e-4, rtol=0)


def test_what_lightly_writes_with_lightning(resnets, tmp_path):
    import pytorch_lightning as lightning
    from lightly.models.modules import BYOLProjectionHead
    from omegaconf import OmegaConf

    class Byol(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters()
            self.backbone, self.backbone_momentum = (
                nn.Sequential(*list(resnet.children())[:-1]) for resnet in resnets
            )
            self.projection_head = BYOLProjectionHead(512, 16, 8)

        def training_step(self, batch):
            return self.projection_head(self.backbone(batch).flatten(1).detach()).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.projection_head.parameters(), 0.1, momentum=0.9)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    # solo-learn's settings are of this class.
    trainer.fit(Byol(OmegaConf.create({"backbone": {"name": "resnet18"}})), iter([IMAGES]))
    (path,) = tmp_path.glob("checkpoints/*.ckpt")
    assert_is(open_weights(path, 32), resnets[0].eval())
    assert_is(open_weights(Path(f"{path}#backbone_momentum"), 32), resnets[1].eval())


def test_what_timm_s_training_script_writes(tmp_path):
    from timm.utils import CheckpointSaver, ModelEmaV3

    model = scrambled(timm.create_model("test_efficientnet", num_classes=5, global_pool="max"))
    average = ModelEmaV3(model)
    scrambled(average.module, seed=1)
    settings = {"model": "test_efficientnet", "mean": [0.1, 0.2, 0.3], "std": None, "gp": "max"}
    args = argparse.Namespace(**settings, interpolation="bilinear", img_size=48, model_kwargs={})
    optimizer = torch.optim.AdamW(model.parameters())
    CheckpointSaver(model, optimizer, args, average, checkpoint_dir=tmp_path).save_checkpoint(0, 1)
    model.classifier = average.module.classifier = nn.Identity()
    stored = open_weights(tmp_path / "model_best.pth.tar", None)
    assert_is(stored, average.module)
    spec = stored.spec
    assert stored.network.global_pool.pool_type == "max"
    assert (spec.mean, spec.interpolation, spec.image_size) == ((0.1, 0.2, 0.3), "bilinear", 48)
    assert_is(open_weights(tmp_path / "model_best.pth.tar#state_dict", 32), model)


def test_a_resnet_for_small_images_that_skips_its_pool(resnets, opened):
    parts = [part for part in resnets[0].children() if not isinstance(part, nn.MaxPool2d)]
    with pytest.raises(api.UserError, match="does not fit"):  # dcfast's would pool after this stem.
        opened(under("f.", nn.Sequential(*parts)))
    model = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False), *parts[1:])
    assert_is(opened(under("f.", model)), model)


def test_blocks_that_were_compiled_one_by_one(resnets, opened):
    weights = under("", resnets[0])
    assert_is(
        opened({k.replace("layer2.", "layer2._orig_mod."): t for k, t in weights.items()}),
        resnets[0],
    )


def test_a_head_is_left_out_but_nothing_that_could_change_the_features(vits, opened, caplog):
    weights = vits[0].state_dict()
    head = {"expander.0.weight": torch.ones(8, 192), "expander.1.bias": torch.ones(8)}
    assert_is(opened(weights | head | {"decoder_pos_embed": torch.ones(1, 5, 8)}), vits[0])
    assert "leaves out decoder_pos_embed, expander" in caplog.text
    for key, shape in {"norm_pre.weight": [192], "attn_pool.q.weight": [192, 192]}.items():
        with pytest.raises(api.UserError, match=f"the encoder has no {key}"):
            opened(weights | {key: torch.ones(shape)})
    # timm would resample these filters.
    with pytest.raises(api.UserError, match="does not fit"):
        opened(weights | {"patch_embed.proj.weight": torch.ones(192, 3, 4, 4)})


def test_an_architecture_that_shapes_do_not_show_can_be_named(opened):
    model = scrambled(timm.create_model("test_vit", num_classes=0, num_heads=4, img_size=32))
    with pytest.raises(api.UserError, match=r"knows by its shapes.*#resnet34"):
        opened(under("net.", model))
    assert_is(opened(under("net.", model), '#test_vit{"num_heads": 4}'), model)


class Settings(dict):
    pass


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w')",)


def test_nothing_that_a_checkpoint_names_is_run_or_imported(resnets, opened, tmp_path, monkeypatch):
    (tmp_path / "their_trainer.py").write_text("class Schedule: ...")
    monkeypatch.syspath_prepend(tmp_path)
    extras = [Trap(tmp_path / "made"), Settings(a=1), defaultdict(list, b=[2]), np.arange(3)]
    contents = {"model": resnets[0].state_dict(), "extras": extras}
    contents |= {"schedule": __import__("their_trainer").Schedule(), "itself": contents}
    torch.save(contents, tmp_path / "file")
    del sys.modules["their_trainer"]
    with torch.serialization.safe_globals([exec]):
        assert_is(open_weights(tmp_path / "file", 32), resnets[0])
        assert exec in torch.serialization.get_safe_globals()
    assert not (tmp_path / "made").exists()
    assert "their_trainer" not in sys.modules


@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.999])
def test_a_file_that_is_cut_short_is_called_damaged(tmp_path, save, kept):
    save(timm.create_model("test_resnet").state_dict(), path := tmp_path / "weights.pth")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(api.UserError, match="is damaged"):
        open_weights(path, 32)


def test_every_command_takes_the_same_file(finished_run, images, tmp_path):
    weights = load_file(finished_run / "encoder.safetensors")
    other = {name: tensor.flip(0) if tensor.ndim else tensor for name, tensor in weights.items()}
    torch.save({"a": other, "b": weights}, tmp_path / "two.pth")
    source, peer = f"{tmp_path}/two.pth#b", api.load_encoder(finished_run)
    teaching = {"method.name": "distill", "method.teacher": source, "method.teacher_size": 32}
    train_tiny(images, tmp_path / "run", STILL | teaching | {"model.weights": source})
    trained = load_file(tmp_path / "run/encoder.safetensors")
    torch.testing.assert_close(trained["blocks.3.conv.weight"], weights["blocks.3.conv.weight"])

    encoder = api.load_encoder(source)
    torch.testing.assert_close(encoder(IMAGES), peer(IMAGES))
    assert dcfast("embed", source, images / "val", "--out", tmp_path / "f.npz").code == 0
    embedded = np.load(tmp_path / "f.npz")
    first = encoder.preprocess(images / "val/class0/0.png")[None]
    np.testing.assert_allclose(embedded["features"][0], peer(first).detach()[0], atol=1e-5)
    assert scored("knn", source, tmp_path / "eval", {"data.root": images})["images"] == 16
    assert dcfast("report", source, "--data.root", images, "--out", tmp_path / "r.html").code == 0


def test_a_checkpoint_is_exported(resnets, tmp_path):
    torch.save(under("backbone.", resnets[0]), tmp_path / "last.ckpt")
    out = tmp_path / "out.safetensors"
    assert dcfast("export", tmp_path / "last.ckpt", "--format", "timm", "--out", out).code == 0
    torch.testing.assert_close(load_file(out), dict(resnets[0].state_dict()))
    words = "--format", "timm", "--out", tmp_path / "last.ckpt", "--force"
    assert "this command reads" in refusal(
        dcfast("export", f"{tmp_path}/last.ckpt#backbone", *words)
    )


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("key", ["blocks.2.conv.weight", "blocks.0.norm.running_var"])
def test_weights_that_are_not_finite_are_an_error(finished_run, images, tmp_path, key, value):
    weights = load_file(finished_run / "encoder.safetensors")
    weights[key].view(-1)[3] = value
    save_file(weights, path := tmp_path / "weights.safetensors")
    for settings in ({"model.weights": path}, {"method.name": "distill", "method.teacher": path}):
        outcome = train_tiny(images, tmp_path / "run", settings, fails=True)
        assert_refused(outcome, "not finite", key)
    assert not (tmp_path / "run/encoder.safetensors").exists()
    assert key in refusal(run_eval("knn", path, tmp_path / "eval", {"data.root": images}))
