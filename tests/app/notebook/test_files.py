"""The set-up cell, stamping, and the notebook that carries the kit."""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from packaging.requirements import Requirement

import kit
from kit.app.cli import main
from kit.app.notebook import files
from kit.app.notebook.stamping import stamp
from kit.app.notebook.wheel import WHEEL_NAME, build_wheel

ROOT = Path(__file__).parents[3]
SET_UP = "".join(files.setup_cell()["source"])
COLAB = {"torch": "2.11.0+cu128", "numpy": "2.1.3", "Pillow": "11.3.0", "ipywidgets": "7.7.1", "torchao": "0.10.0"}


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Runs the cell on a made-up machine, and returns what it asked of pip."""
    (tmp_path / "a folder").mkdir()
    monkeypatch.chdir(tmp_path / "a folder")

    def run(packages, gpu=False, environment=(), pip_status=0, cell=SET_UP):
        calls, result = [], SimpleNamespace(returncode=pip_status, stderr=b"pip's own words")
        found = [SimpleNamespace(name=name, version=version) for name, version in packages.items()]
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict.fromkeys(environment, "1"))
            patch.setattr(metadata, "distributions", lambda: found)
            patch.setattr(subprocess, "getstatusoutput", lambda command: (0 if gpu else 127, ""))
            patch.setattr(subprocess, "run", lambda command, **_: calls.append(command[5:]) or result)
            exec(cell, {})
        return calls

    return run


def test_set_up_installs_the_wheel_beside_it_and_keeps_the_platforms_packages(set_up, capsys):
    Path(WHEEL_NAME).touch()
    stamped = re.sub('KIT_SOURCE = ".*?"', 'KIT_SOURCE = "git+https://example.org/a/b"', SET_UP)
    install, uninstall = set_up(COLAB, gpu=True, environment=["COLAB_RELEASE_TAG"], cell=stamped)
    kept = ["torch==2.11.0+cu128", "numpy==2.1.3", "pillow==11.3.0", "ipywidgets==7.7.1"]
    assert install == ["install", f"grpo-kit[gpu] @ {Path(WHEEL_NAME).resolve().as_uri()}", *kept]
    assert uninstall == ["uninstall", "--yes", "torchao", "xformers"]
    assert "GPU is off" not in capsys.readouterr().out


def test_set_up_does_nothing_where_the_kit_is_installed(set_up):
    assert set_up({"grpo_kit": "0.1.0", "torchao": "0.16.0"}) == []


def test_set_up_installs_the_checkout_that_it_is_in(set_up, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    monkeypatch.setattr("glob.glob", lambda pattern: [])
    assert set_up({}) == [["install", f"grpo-kit @ {ROOT.as_uri()}"]]


def test_set_up_never_asks_an_index_for_the_kit_by_name(set_up):
    with pytest.raises(SystemExit, match="notebooks/standalone"):
        set_up(COLAB, cell=SET_UP.replace("if found else KIT_SOURCE", 'if found else ""'))


@pytest.mark.parametrize(
    ("environment", "menu", "remedy"),
    [
        (["COLAB_RELEASE_TAG"], "Runtime > Change runtime type", "Check the connection"),
        (["COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"], "Settings > Accelerator", "Settings > Internet"),
    ],
)
def test_set_up_says_what_to_click(set_up, capsys, environment, menu, remedy):
    Path(WHEEL_NAME).touch()
    with pytest.raises(SystemExit, match=remedy):
        set_up(COLAB, environment=environment, pip_status=1)
    out = capsys.readouterr().out
    assert (menu in out, "pip's own words" in out) == (True, True)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    for name in ("kit/app/notebook/setup_cell.py", "notebooks/01_ad_review.ipynb"):
        (root / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, root / name)
    link = "[One](notebooks/01_ad_review.ipynb)"
    (root / "README.md").write_text(f"See {link}.\n\n| {link} | Adverts |\n")
    return root


def stamped_cell(root):
    notebook = files.read(root / "notebooks/01_ad_review.ipynb")
    return "".join(notebook["cells"][files.first_code(notebook)]["source"])


def test_a_stamp_replaces_the_one_before_and_outlives_a_change_of_the_cell(checkout, set_up):
    assert len(stamp(checkout, "git@github.com:old/name.git")) == 4
    stamp(checkout, "https://github.com/me/my.kit/", "v1.0")
    assert stamp(checkout, "https://github.com/me/my.kit.git", "v1.0") == []
    prose, _, row = (checkout / "README.md").read_text().splitlines()
    page = "me/my.kit/blob/v1.0/notebooks/01_ad_review.ipynb)"
    assert (row.count("[!["), "old" in row, "[![" in prose) == (2, False, False)
    assert f"(https://colab.research.google.com/github/{page}" in row
    assert row.endswith(f"welcome?src=https://github.com/{page} | Adverts |")
    with (checkout / "kit/app/notebook/setup_cell.py").open("a") as source:
        source.write("# A new last line.\n")
    assert stamp(checkout) == [checkout / f"notebooks/{place}01_ad_review.ipynb" for place in ("", "standalone/")]
    assert stamped_cell(checkout).endswith("# A new last line.")
    assert set_up({}, cell=stamped_cell(checkout)) == [["install", "grpo-kit @ git+https://github.com/me/my.kit@v1.0"]]


def test_renewing_keeps_the_outputs(checkout):
    notebook = files.read(plain := checkout / "notebooks/01_ad_review.ipynb")
    shown = [{"name": "stdout", "output_type": "stream", "text": ["From a real run."]}]
    next(cell for cell in notebook["cells"] if cell["id"] == "train")["outputs"] = shown
    files.write(plain, notebook)
    stamp(checkout)
    assert [path.read_text("utf-8").count("From a real run.") for path in checkout.rglob("*.ipynb")] == [1, 1]


def test_another_host_gets_no_badges_as_they_open_only_github(checkout):
    stamp(checkout, "https://github.com/me/kit")
    stamp(checkout, "https://git.example.org/team/group/kit")
    assert "[![" not in (checkout / "README.md").read_text()
    assert '"git+https://git.example.org/team/group/kit@main"' in stamped_cell(checkout)


@pytest.mark.parametrize(
    "url",
    ["grpo-kit", "", "https://me:hunter2@github.com/me/kit", "https://github.com/me/kit/tree/main", 'https://a/b/c"'],
)
def test_what_is_no_public_address_is_refused_and_not_repeated(checkout, url):
    before = stamped_cell(checkout)
    with pytest.raises(kit.KitError, match="OWNER/NAME") as refusal:
        stamp(checkout, url)
    assert ("hunter2" in str(refusal.value), stamped_cell(checkout)) == (False, before)


def code_of(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def test_an_installed_kit_writes_the_same_notebook_as_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["notebook", "ad-review", "--out", "first.ipynb"]) == 0
    # Kaggle takes no larger notebook.
    assert Path("first.ipynb").stat().st_size < 1_000_000
    unpack, *rest = code_of("first.ipynb")
    assert rest == code_of(ROOT / "notebooks/01_ad_review.ipynb")
    exec(unpack, {})
    with zipfile.ZipFile(WHEEL_NAME) as wheel:
        wheel.extractall("site")
    command = [sys.executable, "-m", "kit", "notebook", "ad-review", "--out", "second.ipynb"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    exec(code_of("second.ipynb")[0], {})
    with zipfile.ZipFile(WHEEL_NAME) as again, zipfile.ZipFile(io.BytesIO(build_wheel())) as first:
        assert again.namelist() == first.namelist()
        # The fields of the metadata may come in another order.
        for name in (name for name in first.namelist() if not name.endswith("RECORD")):
            assert sorted(again.read(name).splitlines()) == sorted(first.read(name).splitlines())


def test_the_wheel_is_whole(tmp_path):
    with zipfile.ZipFile(io.BytesIO(build_wheel())) as wheel:
        wheel.extractall(tmp_path)
    (info,) = tmp_path.glob("*.dist-info")
    listed = {name: digest for name, digest, _ in csv.reader((info / "RECORD").read_text().splitlines()) if digest}
    for name, digest in listed.items():
        assert base64.urlsafe_b64decode(f"{digest[7:]}=") == hashlib.sha256((tmp_path / name).read_bytes()).digest()
    assert {"kit/report/style.css", "kit/app/notebook/shipped/02_your_own_task.ipynb", "kit/py.typed"} <= set(listed)
    assert not [name for name in listed if name.endswith(".pyc")]
    required = list(map(Requirement, metadata.Distribution.at(info).requires))
    for extra, wanted in (("", False), ("gpu", True)):
        names = {own.name for own in required if not own.marker or own.marker.evaluate({"extra": extra})}
        assert ("trl" in names, "unsloth" in names) == (True, wanted)


def test_a_task_in_a_file_gets_a_notebook_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = 'import kit\n\ntask = kit.Task([{"prompt": "é", "answer": 1}], kit.rewards.exact_match)'
    Path("mine.py").write_text(source, encoding="utf-8")
    assert main(["notebook", f"{tmp_path}/mine.py:task", "--out", "mine.ipynb"]) == 0
    _, set_up, settings, writing, training, *_ = code_of("mine.ipynb")
    assert (set_up, writing) == (SET_UP, f"%%writefile mine.py\n{source}")
    trained = []
    monkeypatch.setattr(kit, "train", lambda task, model, **options: trained.append((task.train, options["minutes"])))
    exec(f"{settings}\n{training}", {})
    assert trained == [([{"prompt": "é", "answer": 1}], 60)]


@pytest.mark.parametrize(
    ("task", "out", "cause"),
    [
        ("ad-revue", "a.ipynb", "Choose ad-review, your-own-task"),
        ("absent.py:task", "a.ipynb", "no Python file"),
        ("ad-review", "a.py", "ends in .ipynb"),
        ("ad-review", ROOT / "notebooks/01_ad_review.ipynb", "own notebooks"),
    ],
)
def test_a_notebook_that_cannot_be_written_is_refused(task, out, cause, tmp_path, capsys):
    assert main(["notebook", task, "--out", str(tmp_path / out)]) == 1
    assert (cause in capsys.readouterr().err, list(tmp_path.iterdir())) == (True, [])
