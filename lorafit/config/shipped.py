"""The recipes that ship in the package. The first line of each is a comment that says what it is for."""

from pathlib import Path

FOLDER = Path(__file__).parents[1] / "recipes"  # in a checkout, a link to the top-level folder


def shipped() -> dict[str, Path]:
    return {file.stem: file for file in sorted(FOLDER.glob("*.yaml"))}


def summary(recipe: Path) -> str:
    return recipe.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def companions(recipe: Path) -> list[Path]:
    """The data and reward files that the recipe names, relative to its folder."""
    text = recipe.read_text(encoding="utf-8")
    files = (file.relative_to(FOLDER) for file in sorted(FOLDER.rglob("*.*")) if file.suffix != ".yaml")
    return [file for file in files if file.as_posix() in text]
