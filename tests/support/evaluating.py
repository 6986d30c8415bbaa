"""Encoder files and evaluations for the tests of evaluation, export and the report."""

import json

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from dcfast.models.spec import EncoderSpec
from dcfast.runs.encoder_file import StoredEncoder
from support.runs import dcfast, flags


def write_encoder(
    path, backbone="small", *, small_stem=False, size=32, change=None, format=None, fit="crop"
):
    """An untrained encoder whose norms all differ, so that swapping two of them shows."""
    spec = EncoderSpec(
        backbone=backbone,
        small_stem=small_stem,
        image_size=size,
        fit=fit,
        eval_crop=1.0,
        mean=(0.5, 0.4, 0.3),
        std=(0.2, 0.25, 0.3),
        pixel_format=format,
    )
    torch.manual_seed(0)
    encoder = spec.build()
    with torch.no_grad():
        for norm in encoder.modules():
            if isinstance(norm, _BatchNorm) and norm.affine:
                norm.weight.uniform_(0.4, 0.9)
                norm.bias.normal_(0, 0.2)
                norm.momentum = 0.9
        encoder(torch.randn(8, 3, size, size))
        if change:
            for parameter in encoder.parameters():
                change(parameter)
    StoredEncoder(encoder, spec, 1, 1).save(path)
    return path


def run_eval(task, source, out, settings=None):
    return dcfast(
        "eval", task, source, "--out", out, *flags({"data.workers": 0, **(settings or {})})
    )


def scored(task, source, out, settings=None):
    """The result of an evaluation that must succeed."""
    outcome = run_eval(task, source, out, settings)
    assert outcome.code == 0, outcome.err
    return json.loads((out / f"{task}.json").read_text())


def refusal(outcome):
    """The one message of a command that must fail."""
    assert outcome.code == 1, outcome.out
    assert outcome.err.count("error:") == 1
    return outcome.err
