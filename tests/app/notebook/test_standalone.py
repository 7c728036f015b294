"""The committed self-contained notebooks are those of this very source."""

from pathlib import Path

import pytest

from kit.app.notebook import files
from kit.app.notebook.stamping import STANDALONE
from kit.app.notebook.wheel import WHEEL_NAME, build_wheel
from tests.made_up import made_up_run

STALE = "It is stale. Run `python -m kit stamp`, and commit what changes."
KAGGLE_TAKES = 1_000_000


@pytest.mark.parametrize(
    "plain", [path for path in files.shipped() if path.match(STANDALONE)], ids=lambda path: path.stem
)
def test_a_self_contained_notebook_is_current_and_small(plain, tmp_path, monkeypatch):
    committed = plain.parent / "standalone" / plain.name
    notebook = files.read(committed)
    monkeypatch.chdir(tmp_path)
    exec("".join(notebook["cells"].pop(files.first_code(notebook))["source"]), {})
    # Compared first, as pytest would take minutes to explain a difference.
    current = notebook == files.read(plain) and Path(WHEEL_NAME).read_bytes() == build_wheel()
    assert current, STALE
    assert committed.stat().st_size < 0.85 * KAGGLE_TAKES


def test_the_curves_of_a_long_run_take_little_of_that_room(tmp_path):
    assert len(made_up_run(tmp_path, steps=150).plot().png()) < 0.05 * KAGGLE_TAKES
