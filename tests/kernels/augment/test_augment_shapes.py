"""Rectangular views, padded views and deep images, on both back ends, against float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import interpolate, pad

from dcfast_kernels.augment import ViewParams, resized_crop
from support.augmenting import errors, mixed_params, noise, torchvision_effects

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# In levels of 255. Sixteen bits have 257 steps to the level.
STEP_OF_16_BITS = 1 / 257


def deep_noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def exact_crops(images, boxes, size, interpolation="bicubic"):
    crops = []
    for image, (top, left, height, width) in zip(images, boxes.tolist(), strict=True):
        box = image[None, :, top : top + height, left : left + width].double()
        crops.append(interpolate(box, size, mode=interpolation, antialias=True).clamp(0, 1))
    return torch.cat(crops)


def half_turning(count):
    params = mixed_params(count)
    return replace(params, quarter_turns=2 * params.quarter_turns)


@pytest.mark.parametrize(("size", "width"), [((9, 37), 50), ((35, 12), 70)])
def test_a_rectangular_view_matches_torchvision(run, size, width):
    images, params = noise(3, 3, 24, width), half_turning(3)
    params.sigma[:] = torch.tensor([0.0, 1.2, 0.4])
    boxes = torch.tensor([[row, 2, 20, 40 + row] for row in range(3)])
    crops = [
        interpolate(
            image[None, :, row : row + 20, 2 : 42 + row], size, mode="bicubic", antialias=True
        )
        for row, image in enumerate(images)
    ]
    expected = 255 * torchvision_effects(torch.cat(crops) / 255, params, reach=4)
    assert errors(run(images, params, size=size, boxes=boxes), expected).max() < 0.25
    assert (run(torch.cat(crops), params, size=size) - expected).abs().max() < 0.5


@pytest.mark.parametrize(
    ("channels", "size", "width", "interpolation"),
    [(3, (9, 37), 50, "bicubic"), (1, (35, 12), 70, "bilinear"), (5, (13, 13), 70, "bicubic")],
)
def test_a_deep_view_is_right_to_sixteen_bits(run, channels, size, width, interpolation):
    images = deep_noise(3, 24, width, channels).permute(0, 3, 1, 2)
    params = mixed_params(3) if size[0] == size[1] else half_turning(3)
    params.sigma[:] = torch.tensor([0.0, 1.2, 1.3])
    boxes = torch.tensor([[row, 2, 20, 40 + row] for row in range(3)])
    crops = exact_crops(images, boxes, size, interpolation)
    bands = [crops] if channels == 3 else crops.split(1, 1)
    expected = 255 * torch.cat([torchvision_effects(band, params, reach=4) for band in bands], 1)
    options = {"size": size, "interpolation": interpolation}
    for ours in (
        run(images, params, boxes=boxes, **options),
        run(crops.float(), params, **options),
    ):
        assert (ours - expected).abs().max() < STEP_OF_16_BITS


@pytest.mark.parametrize("as_list", [False, True])
def test_relief_within_one_level_survives_the_crop_and_the_blur(run, as_list):
    images = 0.9 + deep_noise(1, 1, 20, 30) / 400
    boxes, before = torch.tensor([[1, 2, 17, 23]]), images.clone()
    params = replace(ViewParams.neutral(1), sigma=torch.tensor([0.6]))
    expected = 255 * torchvision_effects(exact_crops(images, boxes, (14, 18)), params, reach=2)
    ours = run(list(images) if as_list else images, params, size=(14, 18), boxes=boxes)
    assert (ours - expected).abs().max() < 0.005 * expected.std()
    assert torch.equal(images, before)


@pytest.mark.parametrize("deep", [False, True])
def test_a_box_past_its_image_shows_the_fill(run, deep):
    images, fill, size = noise(3, 3, 10, 40), (0.2, 0.4, 1.0), (36, 40)
    images = images / 255 if deep else images
    # Each is half the view's size. The last is within its image but for one side.
    boxes = torch.tensor([[-3, 5, 18, 20], [-17, -19, 18, 20], [0, 10, 18, 20]])
    colour, expected = torch.tensor(fill).view(3, 1, 1), []
    for image, (top, left, height, width) in zip(images, boxes.tolist(), strict=True):
        part = image[None, :, max(top, 0) : top + height, max(left, 0) : left + width]
        part = interpolate(part, scale_factor=2, mode="bilinear", antialias=True)[0]
        above, before = 2 * max(-top, 0), 2 * max(-left, 0)
        margins = before, size[1] - before - part.shape[2], above, size[0] - above - part.shape[1]
        expected.append(pad((part if deep else part / 255) - colour, margins) + colour)
        alone = resized_crop(image, (top, left, height, width), size, "bilinear", fill)
        assert alone.dtype == image.dtype
        assert torch.allclose(alone if deep else alone / 255, expected[-1], atol=1e-6)
    params = half_turning(3)
    params.sigma[:] = torch.tensor([0.0, 0.0, 0.6])
    expected = 255 * torchvision_effects(torch.stack(expected), params, reach=2)
    ours = run(images, params, size=size, boxes=boxes, fill=fill, interpolation="bilinear")
    assert errors(ours, expected).max() < (STEP_OF_16_BITS if deep else 0.25)


def test_a_sliver_keeps_one_line_of_a_padded_view(run):
    image, box = torch.full((1, 1, 1, 90), 255, dtype=torch.uint8), torch.tensor([[-44, 0, 90, 90]])
    view = run(image, size=8, boxes=box, fill=(0,))
    assert view[0, 0].mean(1).round().tolist() == [0, 0, 0, 0, 255, 0, 0, 0]
