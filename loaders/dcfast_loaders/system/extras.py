"""The optional packages, and how to get them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from dcfast_loaders.system.errors import DataError, MissingExtraError

_MODULES = {"dali": "nvidia.dali", "ffcv": "ffcv", "dicom": "pydicom", "heic": "pillow_heif"}
_READERS = {"dicom": "pydicom>=3", "heic": "pillow-heif>=0.18"}


def is_installed(extra: str) -> bool:
    try:
        return find_spec(_MODULES[extra]) is not None
    except ModuleNotFoundError:
        return False


def install_command(extra: str) -> str:
    if extra in _READERS:
        return f'pip install "{_READERS[extra]}"'
    if extra == "dali":
        cuda = "120" if (torch.version.cuda or "").startswith("12") else "130"
        return f"pip install nvidia-dali-cuda{cuda}"
    return (
        "sudo apt-get install --no-install-recommends g++ libopencv-dev libturbojpeg0-dev "
        "pkg-config && pip install ffcv==1.0.2 setuptools"
    )


def reader(extra: str) -> ModuleType:
    """Import the library that reads a kind of file."""
    try:
        return import_module(_MODULES[extra])
    except ImportError as error:
        raise MissingExtraError(
            f"{extra.upper()} files need the `{extra}` extra. "
            f"Install it with: {install_command(extra)}"
        ) from error


def require(extra: str) -> None:
    """Import an extra, or raise a DataError with the command that installs it."""
    threads = torch.get_num_threads()
    try:
        import_module(_MODULES[extra])
    except (ImportError, OSError) as error:
        raise DataError(
            f"The {extra} loader needs an extra that cannot be imported ({error}). "
            f"Install it with: {install_command(extra)}"
        ) from error
    finally:
        torch.set_num_threads(threads)  # Importing FFCV leaves torch with one thread.
