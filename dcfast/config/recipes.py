"""The recipes and class lists that ship in the package."""

from pathlib import Path

from dcfast.errors import UserError, nearest

FOLDER = Path(__file__).parent.parent / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def find_recipe(name: str) -> Path:
    """The file called `name`, or else the bundled recipe of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    recipes = bundled_recipes()
    stem = name.removesuffix(".toml")
    if stem not in recipes:
        raise UserError(
            f"'{name}' is neither a file nor a bundled recipe. The nearest recipe is "
            f"'{nearest(path.stem, recipes)}', and `dcfast recipes` lists them all."
        )
    return recipes[stem]


def find_class_list(name: str) -> str:
    """The file called `name`, or else the bundled class list of that name."""
    bundled = {path.name: str(path) for path in FOLDER.glob("*.txt")}
    return name if Path(name).is_file() else bundled.get(name, name)
