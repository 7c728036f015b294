"""The commands `notebook` and `stamp`, which get the kit to Colab or Kaggle."""

import argparse
from pathlib import Path

from kit.app.commands import AddCommand, Result
from kit.app.notebook import files
from kit.app.notebook.packing import packed_notebook
from kit.app.notebook.stamping import stamp
from kit.core.errors import KitError


def add_commands(command: AddCommand) -> None:
    notebook = command(_notebook, "Write a notebook that carries the kit inside it, to upload to Colab or Kaggle.")
    notebook.add_argument("task", help="a built-in task such as ad-review; your-own-task; sql-agent; or file.py:name")
    notebook.add_argument("--out", type=Path, metavar="FILE", required=True, help="the .ipynb file to write")
    stamping = command(_stamp, "In a checkout, renew the set-up cells, the self-contained notebooks and the badges.")
    stamping.add_argument("url", nargs="?", help="the repository's public address; left out, it stays as it is")
    stamping.add_argument("--branch", default="main", help="the branch or tag that notebooks open and install")


def _notebook(args: argparse.Namespace) -> Result:
    out = args.out.expanduser()
    if out.suffix != ".ipynb":
        raise KitError(f"Colab and Kaggle take only a file that ends in .ipynb, which {out} does not. Name another.")
    if out.resolve() in [path.resolve() for path in files.shipped()]:
        raise KitError(f"{out} is one of the kit's own notebooks. Name another file for the copy.")
    if out.exists():
        raise KitError(f"{out} exists, and may hold your edits. Delete it, or name another file.")
    files.write(out, packed_notebook(args.task))
    return Result(None, str(out))


def _stamp(args: argparse.Namespace) -> Result:
    root = files.checkout()
    if root is None:
        raise KitError("stamp edits the repository, and this kit is an installed copy. Run it in a checkout.")
    changed = stamp(root, args.url, args.branch)
    return Result(None, "\n".join(f"Wrote {path.relative_to(root)}" for path in changed) or "Nothing to change.")
