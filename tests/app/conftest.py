import pytest

from support.runs import train_tiny, write_images


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Four classes, with 64 training and 16 validation images of 32×32 in all."""
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def finished_run(images, tmp_path_factory):
    """A finished tiny run with coloring. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train_tiny(images, folder)
    return folder
