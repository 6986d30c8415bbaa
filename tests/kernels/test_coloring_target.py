import json
import os
import re
import struct
import zlib

import pytest
import torch
from loss_cases import factors, relative_error, views
from safetensors import safe_open
from safetensors.torch import save_file

from dcfast_kernels import ColoringTarget, coloring_loss, reference, target_file

MATRIX = reference.correlation(*views(40, 12))
PROVENANCE = {"data": "фото/猫", "epochs": 2, "seeds": [0, 1]}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "new folder" / "target.safetensors"
    ColoringTarget(MATRIX, provenance=PROVENANCE).save(str(path))
    return path


def test_a_dense_target_comes_back_as_saved(path):
    target = ColoringTarget.load(path)
    assert torch.equal(target.dense(), MATRIX)
    assert (target.dim, target.rank, target.truncation_error) == (12, None, 0)
    assert target.provenance == PROVENANCE
    assert list(path.parent.iterdir()) == [path]


def test_one_tensor_can_be_both_factors(path):
    u, _ = factors(12)
    ColoringTarget.from_factors(u, u).save(path)
    assert torch.equal(ColoringTarget.load(path).dense(), u @ u.T)


def test_truncation_states_its_error_and_the_loss_is_exact_for_it(path):
    ColoringTarget.load(path).truncated(6).truncated(3).save(path)
    target = ColoringTarget.load(path)
    assert (target.rank, target.provenance) == (3, PROVENANCE)
    assert target.truncation_error == pytest.approx(relative_error(target.dense(), MATRIX), 1e-5)
    best = torch.linalg.svdvals(MATRIX)[3:].norm() / MATRIX.norm()
    assert target.truncation_error == pytest.approx(best.item(), 1e-5)
    z1, z2 = views(5, 12, seed=3)
    expected = reference.coloring_loss(z1.double(), z2.double(), target=target.dense())
    assert relative_error(coloring_loss(z1, z2, target=target), expected) < 1e-5


def test_truncating_nothing_loses_nothing():
    assert ColoringTarget(torch.zeros(4, 4)).truncated(1).truncation_error == 0
    assert ColoringTarget(MATRIX).truncated(12).truncation_error == 0


def with_spectrum(spectrum):
    width = len(spectrum)
    noise = torch.randn(2, width, width, generator=torch.Generator().manual_seed(0))
    left, right = torch.linalg.qr(noise).Q
    return left * spectrum @ right


@pytest.mark.parametrize("power", [1.7, 2.0, 4.0])
def test_compressing_finds_the_least_rank_that_loses_under_a_thousandth(power):
    spectrum = torch.arange(1.0, 601) ** -power
    matrix, state = with_spectrum(spectrum), torch.get_rng_state()
    target = ColoringTarget(matrix).compressed(rows=64)
    least = next(r for r in range(8, 600, 8) if spectrum[r:].norm() < 1e-3 * spectrum.norm())
    assert target.rank == least
    assert target.truncation_error == pytest.approx(relative_error(target.dense(), matrix), 1e-2)
    assert target.truncation_error < 1e-3
    assert torch.equal(state, torch.get_rng_state())
    again = torch.autocast("cpu")(ColoringTarget(matrix).compressed)(rows=64)
    assert torch.equal(again.dense(), target.dense())


@pytest.mark.parametrize(
    ("rank", "rows", "stored"), [(56, 8, 56), (64, 8, None), (24, 71, 24), (24, 72, None)]
)
def test_compressing_keeps_the_matrix_where_factors_are_no_faster(rank, rows, stored):
    matrix = with_spectrum((torch.arange(128) < rank).float())
    target = ColoringTarget(matrix).compressed(rows)
    assert target.rank == stored
    assert relative_error(target.dense(), matrix) < 1e-5


def test_a_target_is_cut_off_from_the_callers_tensors():
    matrix = MATRIX.clone().requires_grad_()
    target = ColoringTarget(matrix)
    matrix.data.zero_()
    target.dense().zero_()
    assert target.to("meta").device.type == "meta"
    assert torch.equal(target.dense(), MATRIX)
    assert not target.dense().requires_grad


def test_a_version_1_file_built_byte_by_byte_opens(tmp_path):
    """If this fails, the files that users hold no longer open."""
    values = struct.pack("<4f", 1, 0.5, -0.25, 1)
    metadata = {
        "format": "dcfast.coloring_target",
        "format_version": "1",
        "provenance": '{"epochs": 2}',
        "truncation_error": "0.0",
        "crc32": f"{zlib.crc32(values):08x}",
    }
    matrix = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"__metadata__": metadata, "matrix": matrix}).encode()
    (tmp_path / "old").write_bytes(struct.pack("<Q", len(header)) + header + values)
    target = ColoringTarget.load(tmp_path / "old")
    assert target.dense().tolist() == [[1, 0.5], [-0.25, 1]]
    assert target.provenance == {"epochs": 2}


def rewrite(path, tensors=None, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() | changes
    save_file(tensors or {"matrix": MATRIX}, path, metadata)


def write_unchecked(path, **tensors):
    target_file.write(path, target_file.Contents(tensors, {}, 0.0))


SPOILERS = {
    "missing": (lambda p: p.unlink(), "no such file"),
    "folder": (lambda p: (p.unlink(), p.mkdir()), "it is a folder"),
    "empty": (lambda p: p.write_bytes(b""), "damaged"),
    "cut short": (lambda p: p.write_bytes(p.read_bytes()[:-9]), "damaged"),
    "zeroed end": (lambda p: p.write_bytes(p.read_bytes()[:-4] + bytes(4)), "checksum"),
    "pickle": (lambda p: torch.save(MATRIX, p), "not a safetensors file"),
    "foreign": (lambda p: save_file({"matrix": MATRIX}, p), "not a dcfast coloring target"),
    "newer": (lambda p: rewrite(p, format_version="2"), "version 2 is newer"),
    "bad header": (lambda p: rewrite(p, provenance="{"), "header is damaged"),
    "one factor": (lambda p: rewrite(p, {"u": MATRIX}), "holds the tensors"),
    "not finite": (lambda p: write_unchecked(p, matrix=MATRIX / 0), "not finite"),
    "not square": (lambda p: write_unchecked(p, matrix=MATRIX[:3]), "must be square"),
    "integers": (lambda p: write_unchecked(p, matrix=MATRIX.int()), "must be float32"),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_file_is_refused_with_its_path_and_the_cause(path, fault):
    spoil, cause = SPOILERS[fault]
    spoil(path)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}: .*{cause}"):
        ColoringTarget.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        ColoringTarget(torch.eye(3)).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert torch.equal(ColoringTarget.load(path).dense(), MATRIX)


MISTAKES = {
    "matrix must be square": lambda: ColoringTarget(MATRIX[:3]),
    "matrix holds values that are not finite": lambda: ColoringTarget(MATRIX * torch.nan),
    "v has shape": lambda: ColoringTarget.from_factors(MATRIX, MATRIX[:, :2]),
    "provenance must be a dict": lambda: ColoringTarget(MATRIX, provenance={"x": object()}),
    "rank must be between 1 and 12": lambda: ColoringTarget(MATRIX).truncated(13),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
