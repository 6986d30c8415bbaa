import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from dcfast_kernels.augment import ViewParams, augment

IMAGES = torch.zeros(2, 3, 8, 10, dtype=torch.uint8)
NEUTRAL = ViewParams.neutral(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": IMAGES.double()}, "all uint8 or all float32"),
        ({"images": [IMAGES[0], IMAGES[1].float()]}, "all uint8 or all float32"),
        ({"images": IMAGES[:, :0]}, "from 1 to 16.* not 0"),
        ({"images": IMAGES.repeat(1, 6, 1, 1)}, "from 1 to 16.* not 18"),
        ({"images": [IMAGES[0], IMAGES[0, :1]]}, "one channel count.* not 1 and 3"),
        ({"images": IMAGES[:, :2], "mean": (0, 0, 0)}, "each of their 2 channels"),
        ({"images": IMAGES[:, :2], "rgb": True}, "these have 2"),
        ({"params": replace(NEUTRAL, quarter_turns=torch.ones(2))}, "integers"),
        ({"images": IMAGES[0]}, "one tensor"),
        ({"images": [IMAGES[0], IMAGES[0, 0]]}, "one tensor"),
        ({"images": [IMAGES[0], IMAGES[0].to("meta")]}, "several devices"),
        ({"boxes": torch.tensor([[0, 0, 8, 10], [1, 0, 8, 10]])}, "leaves image 1"),
        ({"boxes": torch.tensor([[0, -1, 8, 10], [0, 0, 8, 10]])}, "leaves image 0"),
        ({"boxes": torch.tensor([[0, 0, 0, 10], [0, 0, 8, 10]])}, "empty"),
        ({"boxes": torch.ones(2, 4)}, "integer"),
        ({"params": ViewParams.neutral(3)}, r"shape \(2,\)"),
        ({"params": replace(NEUTRAL, order=NEUTRAL.order * 0)}, "permutation"),
        ({"params": replace(NEUTRAL, jitter=NEUTRAL.jitter + 1)}, "hue"),
        ({"params": replace(NEUTRAL, sigma=NEUTRAL.sigma + 9)}, "sigma"),
        ({"size": 0}, "size"),
        ({"size": (4, 0)}, "size"),
        ({"size": (4, 6), "params": replace(NEUTRAL, quarter_turns=torch.tensor([2, 3]))}, "even"),
        ({"fill": (0.5,)}, "each of 3 channels"),
        (
            {"fill": (0, 0, 0), "boxes": torch.tensor([[-1, 0, 2, 2], [-2, 0, 2, 2]])},
            "misses image 1",
        ),
        (
            {"fill": (0, 0, 0), "boxes": torch.tensor([[0, 10, 2, 2], [0, 9, 2, 2]])},
            "misses image 0",
        ),
        ({"std": (1, 0, 1)}, "std"),
        ({"interpolation": "nearest"}, "bicubic or bilinear"),
        ({"backend": "cuda"}, "auto, triton or torch"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        augment(**{"images": IMAGES, "params": NEUTRAL, "size": 4, **changes})


def test_views_are_channels_last_and_can_be_trained_on():
    views = augment(IMAGES, NEUTRAL, size=4)
    assert views.is_contiguous(memory_format=torch.channels_last)
    torch.nn.Conv2d(3, 1, 1)(views).sum().backward()


def test_an_empty_batch_gives_no_views():
    assert augment(IMAGES[:0], ViewParams.neutral(0), size=4).shape == (0, 3, 4, 4)


def test_importing_needs_only_torch_and_numpy():
    code = (
        "import sys, torch; before = set(sys.modules); import dcfast_kernels.augment;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(sorted(new & {'triton', 'torchvision', 'PIL', 'dcfast', 'dcfast_loaders'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
