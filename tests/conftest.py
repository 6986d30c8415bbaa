import gc
import os
import signal
import tarfile

import pytest
import torch
from hypothesis import settings

from support.needs import outside_data

if not torch.cuda.is_available():
    # Triton reads this when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run side by side, and OpenMP threads that share a core spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A shell starts its background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection goes through all that the tests have imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log paths that are not UTF-8, and xdist dies on sending such text."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache of folder listings."""
    os.environ["DCFAST_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def real_data():
    return outside_data("photos").parent


@pytest.fixture(scope="session")
def generated_photos(tmp_path_factory):
    from support.pictures import write_photos  # Here, since the kernels' tests need only torch.

    return write_photos(tmp_path_factory.mktemp("photos"), 48)


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    return root


@pytest.fixture(scope="session")
def cifar10_subset(tmp_path_factory):
    return unpack(outside_data("cifar10-subset.tar.gz"), tmp_path_factory.mktemp("cifar"))


@pytest.fixture(scope="session")
def tiny_imagenet(tmp_path_factory):
    return unpack(outside_data("tiny-imagenet-slice.tar.gz"), tmp_path_factory.mktemp("tiny"))
