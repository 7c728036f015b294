"""Renewing what a checkout derives: the set-up cells, the self-contained notebooks and the README's badges."""

import re
from pathlib import Path
from urllib.parse import quote

from kit.app.notebook import files
from kit.app.notebook.packing import with_kit
from kit.core.errors import KitError

_ADDRESS = re.compile(r"(?:https://|git@)(?P<host>[\w.-]+(?::\d+)?)[/:](?P<path>[\w.~-]+(?:/[\w.~-]+)+)")
_SOURCE = re.compile(r'^KIT_SOURCE = ".*?"', re.MULTILINE)
# A link to a notebook in a table or a list, and the badges that it has already.
_LINK = re.compile(
    r"^([|-].*?\]\((notebooks/[\w/-]+\.ipynb)\))(?: \[!\[Open in \w+\]\(\S+?\)\]\(\S+?\))*", re.MULTILINE
)
# The notebooks that are also kept with the kit inside them.
STANDALONE = "0[12]_*.ipynb"


def stamp(root: Path, url: str | None = None, branch: str = "main") -> list[Path]:
    """Returns the files that changed. Without `url`, the address stays as it is."""
    source, readme, paths = root / "kit" / files.SETUP_CELL, root / "README.md", sorted(root.glob("notebooks/*.ipynb"))
    copies = {path: path.parent / "standalone" / path.name for path in paths if path.match(STANDALONE)}
    before = {path: path.exists() and path.read_bytes() for path in (source, readme, *paths, *copies.values())}
    notebooks = {path: files.read(path) for path in paths}
    if url is not None:
        address = _address(url, branch)
        _replace(source, _SOURCE, f'KIT_SOURCE = "git+{address}@{branch}"')
        on_github = address.startswith("https://github.com/")
        _replace(readme, _LINK, r"\1" + _badges(rf"{address}/blob/{quote(branch)}/\2") * on_github)
    for path, notebook in notebooks.items():
        notebook["cells"][files.first_code(notebook)] = files.setup_cell(root / "kit")
        files.write(path, notebook)
    # Last, as the wheel holds the other notebooks.
    for path, copy in copies.items():
        files.write(copy, with_kit(notebooks[path]))
    return [path for path, content in before.items() if path.read_bytes() != content]


def _address(url: str, branch: str) -> str:
    match = _ADDRESS.fullmatch(url.removeprefix("git+").rstrip("/").removesuffix(".git"))
    if not match or (match["host"] == "github.com" and match["path"].count("/") != 1):
        # The address is not repeated: it may hold a password.
        raise KitError("Give the repository's own public address, as https://github.com/OWNER/NAME, with no password.")
    if not re.fullmatch(r"\w[\w./-]*", branch):
        raise KitError(f'"{branch}" cannot name a branch. Give a branch or a tag, such as main or v1.0.')
    return f"https://{match['host']}/{match['path']}"


def _badges(page: str) -> str:
    colab = page.replace("https://github.com/", "https://colab.research.google.com/github/")
    kaggle = f"https://www.kaggle.com/kernels/welcome?src={page}"
    return (
        f" [![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]({colab})"
        f" [![Open in Kaggle](https://www.kaggle.com/static/images/open-in-kaggle.svg)]({kaggle})"
    )


def _replace(path: Path, pattern: re.Pattern[str], replacement: str) -> None:
    path.write_text(pattern.sub(replacement, path.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
