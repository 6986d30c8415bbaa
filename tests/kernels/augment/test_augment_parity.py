"""Both back ends against torchvision, at fixed parameters."""

from dataclasses import fields, replace
from itertools import permutations, product

import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from dcfast_kernels.augment import MAX_SIGMA, ViewParams, resized_crop
from support.augmenting import errors, mixed_params, noise, torchvision_effects

# Sides that are no multiple of a tile, and span two.
SIDE = 37

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def rows_of(params, rows):
    return ViewParams(*(getattr(params, field.name)[rows] for field in fields(params)))


def torchvision_crops(images, boxes, size, interpolation="bicubic"):
    mode = InterpolationMode(interpolation)
    pairs = zip(images, boxes.tolist(), strict=True)
    return torch.stack([tv.resized_crop(image, *box, [size, size], mode) for image, box in pairs])


def one_jitter(op, *amounts):
    jitter = ViewParams.neutral(len(amounts)).jitter
    jitter[:, op] = torch.tensor(amounts)
    return {"jitter": jitter}


OPERATORS = {
    "flip": {"flip": torch.tensor([True, False])},
    "brightness": one_jitter(0, 0.0, 0.6, 1.4),
    "contrast": one_jitter(1, 0.2, 0.6, 1.4),
    "saturation": one_jitter(2, 0.0, 0.8, 1.9),
    "hue": one_jitter(3, -0.5, -0.3, -0.1, 0.05, 0.2, 0.4, 0.5),
    "gray": {"gray": torch.tensor([False, True])},
    "blur": {"sigma": torch.tensor([0.1, 0.0, 0.66, 2.0])},
    "widest_blur": {"sigma": torch.tensor([MAX_SIGMA])},
    "solarize": {"solarize": torch.tensor([True, False])},
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_operator_matches_torchvision(run, operator):
    (values,) = OPERATORS[operator].values()
    params = replace(ViewParams.neutral(len(values)), **OPERATORS[operator])
    images = noise(len(values), 3, SIDE, SIDE)
    images[:, :, :3] = images[:, :1, :3]  # Gray pixels have no hue.
    ours = run(images, params, size=SIDE)
    assert errors(ours, torchvision_effects(images, params)).max() < 1
    # On uint8 torchvision rounds down at every step. On floats it shows the definition itself.
    worst = (ours - 255 * torchvision_effects(images / 255, params)).abs().max()
    assert worst < (0.5 if "blur" in operator else 1e-3)


def test_blur_is_seamless_across_tiles(run):
    images, params = noise(1, 3, 70, 70), replace(mixed_params(1), sigma=torch.tensor([1.5]))
    expected = 255 * torchvision_effects(images / 255, params)
    assert (run(images, params, size=70) - expected).abs().max() < 0.5


def test_jitter_follows_each_samples_order(run):
    images = noise(1, 3, 9, 9).expand(24, -1, -1, -1)
    params = replace(
        ViewParams.neutral(24),
        jitter=torch.tensor([1.4, 1.3, 0.5, 0.1]).expand(24, -1),
        order=torch.tensor(list(permutations(range(4)))),
    )
    expected = 255 * torchvision_effects(images / 255, params)
    assert errors(expected[1:], expected[0]).max() > 2
    assert (run(images, params, size=9) - expected).abs().max() < 1e-3


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("height", "width", "size"), [(32, 32, 32), (21, 40, 35), (20, 66, 24)])
def test_resized_crop_matches_torchvision(run, interpolation, height, width, size):
    boxes = torch.tensor([[0, 0, height, width], [3, 5, 17, 23], [height - 1, width - 2, 1, 2]])
    images = noise(len(boxes), 3, height, width)
    ours = run(images, size=size, boxes=boxes, interpolation=interpolation)
    assert errors(ours, torchvision_crops(images, boxes, size, interpolation)).max() < 0.25


def test_one_resized_crop_matches_torchvision(device):
    images, boxes = noise(1, 3, 50, 70), torch.tensor([[3, 5, 40, 60]])
    ours = resized_crop(images[0].to(device), boxes[0].tolist(), 33, "bicubic")
    assert errors(ours[None].cpu(), torchvision_crops(images, boxes, 33)).max() < 1


def test_a_whole_view_of_mixed_sizes_matches_torchvision(run):
    size = 33
    images = [noise(3, 30 + 7 * row, 64 - 5 * row) for row in range(4)]
    boxes = torch.tensor([[row, 2, 28, 30 + row] for row in range(4)])
    params, mean, std = mixed_params(4), (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
    expected = torchvision_effects(torchvision_crops(images, boxes, size) / 255, params)
    ours = run(images, params, size=size, boxes=boxes, mean=mean, std=std)
    difference = ours - 255 * tv.normalize(expected, mean, std)
    assert errors(difference * torch.tensor(std).view(3, 1, 1), torch.zeros(1)).max() < 0.25


@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize("width", [30, 66])
def test_each_band_of_other_data_is_treated_as_a_gray_image(run, channels, width):
    images, params, size = noise(4, channels, 20, width), mixed_params(4), 17
    params.gray[0] = True
    boxes = torch.tensor([[row, 2, 15, 20 + row] for row in range(4)])
    mean, std = torch.linspace(0.3, 0.6, channels), torch.linspace(0.5, 0.2, channels)
    bands = [torchvision_crops(band, boxes, size) / 255 for band in images.split(1, 1)]
    expected = torch.cat([torchvision_effects(band, params) for band in bands], 1)
    options = {"mean": mean.tolist(), "std": std.tolist(), "rgb": False if channels == 3 else None}
    ours = run(images, params, size=size, boxes=boxes, **options)
    ours = ours * std.view(-1, 1, 1) + 255 * mean.view(-1, 1, 1)
    assert (ours - 255 * expected).abs().mean((2, 3)).max() < 0.25


def test_flips_and_turns_match_torch(run):
    flip, vertical_flip, turns = torch.tensor(list(product((0, 1), (0, 1), range(4)))).T
    params = replace(
        ViewParams.neutral(16),
        flip=flip.bool(),
        vertical_flip=vertical_flip.bool(),
        quarter_turns=turns,
    )
    images = noise(16, 3, 9, 9)
    assert (run(images, params, size=9) - torchvision_effects(images, params)).abs().max() < 1e-3
    boxes = torch.tensor([[1, 2, 7, 5]] * 16)
    expected = torchvision_effects(torchvision_crops(images, boxes, 9), params)
    assert errors(run(images, params, size=9, boxes=boxes), expected).max() < 0.25


@pytest.mark.parametrize("interleaved", [True, False])
def test_a_turned_view_is_whole_across_tiles(run, interleaved):
    images = noise(2, 3, 70, 70)
    if interleaved:
        images = images.contiguous(memory_format=torch.channels_last)
    turned = {"quarter_turns": torch.tensor([1, -1]), "sigma": torch.tensor([0.0, 1.0])}
    params = replace(mixed_params(2), **turned)
    expected = 255 * torchvision_effects(images / 255, params)
    assert (run(images, params, size=70) - expected).abs().max() < 0.5


def test_params_without_the_vertical_flip_and_turns_leave_a_view_upright(run):
    images, params = noise(2, 3, 9, 9), ViewParams.neutral(2)
    rest = (params.jitter, params.order, params.gray, params.sigma, params.solarize)
    views = run(images, ViewParams(torch.tensor([False, True]), *rest), size=9)
    assert torch.equal(views.round(), torch.stack([images[0], images[1].flip(2)]))


def test_a_sample_does_not_depend_on_its_batch(run):
    side = 19
    images, params = noise(9, 3, 24, 24), mixed_params(9)
    boxes = torch.tensor([[row, 1, 15, 14 + row] for row in range(9)])
    whole = run(images, params, size=side, boxes=boxes)
    for rows in (slice(1, None, 3), slice(2, 3)):
        part = run(images[rows], rows_of(params, rows), size=side, boxes=boxes[rows])
        assert torch.allclose(part, whole[rows], rtol=0, atol=0.1)


def test_strides_do_not_matter_and_the_input_is_kept(run):
    images, params = noise(4, 12, 24, 3).permute(0, 3, 1, 2)[::2, :, :, ::2], mixed_params(2)
    before = images.clone(memory_format=torch.contiguous_format)
    for size in (12, 13):
        assert torch.equal(run(images, params, size=size), run(before, params, size=size))
    assert torch.equal(images, before)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_blur_wider_than_the_view_keeps_a_flat_image(run, size):
    params = replace(ViewParams.neutral(1), sigma=torch.tensor([2.0]))
    view = run(torch.full((1, 3, 1, 1), 200, dtype=torch.uint8), params, size=size)
    assert (view - 200).abs().max() < 0.2


def test_autocast_changes_nothing(run, device):
    images, params = noise(2, 3, 10, 10), mixed_params(2)
    with torch.autocast(device.type, torch.bfloat16):
        inside = run(images, params, size=12)
    assert torch.equal(inside, run(images, params, size=12))
