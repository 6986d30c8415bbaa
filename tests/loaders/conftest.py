import pytest

from support.pictures import write_pictures


@pytest.fixture(scope="session")
def hundred(tmp_path_factory):
    """A hundred JPEGs of mixed sizes in four classes."""
    names = [f"class{number // 25}/{number:03}.jpg" for number in range(100)]
    return write_pictures(tmp_path_factory.mktemp("hundred"), names)
