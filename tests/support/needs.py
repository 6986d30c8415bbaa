"""What a test may need that a developer's machine may lack. CI must have it all."""

import os
from pathlib import Path

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def give_up(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def outside_data(name):
    """The file or folder `name` among the real images."""
    folder = os.environ.get("DCFAST_TEST_DATA")
    if not (folder and Path(folder, name).exists()):
        give_up(f"DCFAST_TEST_DATA does not name a folder that holds {name}")
    return Path(folder, name).resolve()
