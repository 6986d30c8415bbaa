"""The recipes, studies and class lists that ship in the package."""

from pathlib import Path

from dcfast.errors import UserError, nearest

FOLDER = Path(__file__).parent.parent / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def bundled_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("studies/*.toml"))}


def find_recipe(name: str) -> Path:
    return _find(name, "recipe", bundled_recipes())


def find_study(name: str) -> Path:
    return _find(name, "study", bundled_studies())


def _find(name: str, kind: str, bundled: dict[str, Path]) -> Path:
    """The file called `name`, or else the bundled one of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    stem = name.removesuffix(".toml")
    if stem not in bundled:
        raise UserError(
            f"'{name}' is neither a file nor a bundled {kind}. The nearest {kind} is "
            f"'{nearest(path.stem, bundled)}', and `dcfast recipes` lists them all."
        )
    return bundled[stem]


def find_class_list(name: str) -> str:
    """The file called `name`, or else the bundled class list of that name."""
    bundled = {path.name: str(path) for path in FOLDER.glob("*.txt")}
    return name if Path(name).is_file() else bundled.get(name, name)
