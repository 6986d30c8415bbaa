import os
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run side by side, and OpenMP threads that share a core spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache of folder listings."""
    os.environ["DCFAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DCFAST_TEST_DATA")
    if not folder:
        pytest.skip("DCFAST_TEST_DATA does not name a folder of real images")
    return Path(folder).resolve()


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    return root


@pytest.fixture(scope="session")
def cifar10_subset(real_data, tmp_path_factory):
    return unpack(real_data / "cifar10-subset.tar.gz", tmp_path_factory.mktemp("cifar"))


@pytest.fixture(scope="session")
def tiny_imagenet(real_data, tmp_path_factory):
    return unpack(real_data / "tiny-imagenet-slice.tar.gz", tmp_path_factory.mktemp("tiny"))
