"""Reading and writing .ipynb files, laid out as Jupyter saves them."""

import json
from pathlib import Path
from typing import Any

from kit.core.errors import KitError

Notebook = dict[str, Any]
PACKAGE = Path(__file__).parents[2]
SETUP_CELL = Path("app/notebook/setup_cell.py")
# The id of the cell that says where a notebook's outputs were made.
RAN_ON = "ran-on"


def checkout() -> Path | None:
    """The repository that the kit runs from, unless it was installed."""
    return PACKAGE.parent if all((PACKAGE.parent / name).exists() for name in ("pyproject.toml", "notebooks")) else None


def shipped() -> list[Path]:
    # In a checkout `shipped` is a link to notebooks/, which Git on Windows leaves as a text file.
    root = checkout()
    return sorted((root / "notebooks" if root else PACKAGE / "app/notebook/shipped").glob("[0-9]*.ipynb"))


def cell(kind: str, name: str, source: str, **metadata: Any) -> dict[str, Any]:
    own = {"cell_type": kind, "id": name, "metadata": metadata, "source": source.strip("\n").splitlines(keepends=True)}
    return own | ({"execution_count": None, "outputs": []} if kind == "code" else {})


def setup_cell(package: Path = PACKAGE) -> dict[str, Any]:
    # Colab folds it behind its title.
    return cell("code", "set-up", (package / SETUP_CELL).read_text(encoding="utf-8"), cellView="form")


def first_code(notebook: Notebook) -> int:
    return next(number for number, own in enumerate(notebook["cells"]) if own["cell_type"] == "code")


def read(path: Path) -> Notebook:
    try:
        notebook = json.loads(path.read_text(encoding="utf-8"))
        first_code(notebook)
    except (ValueError, KeyError, TypeError, StopIteration):
        raise KitError(f"{path} is damaged, or has no code. Restore it from the repository.") from None
    return notebook


def without_outputs(notebook: Notebook) -> Notebook:
    cleared: dict[str, Any] = {"execution_count": None, "outputs": []}
    cells = [
        own | cleared if own["cell_type"] == "code" else own for own in notebook["cells"] if own.get("id") != RAN_ON
    ]
    return notebook | {"cells": cells}


def text_of(notebook: Notebook) -> str:
    return json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n"


def write(path: Path, notebook: Notebook) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text_of(notebook), encoding="utf-8", newline="\n")
    except OSError as error:
        raise KitError(f"Cannot write {path} ({error.strerror}). Name another file.") from None
