"""The scripts behind the Stamp and Colab workflows."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_first_push_is_answered_with_one_commit_that_holds_the_address(tmp_path):
    def run(*command):
        environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "PYTHONPATH": ""}
        return subprocess.check_output(command, cwd=fork, env=environment, text=True)

    fork, remote = tmp_path / "fork", str(tmp_path / "remote.git")
    for name in (".ci", "kit", "notebooks"):
        shutil.copytree(ROOT / name, fork / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "runs"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, fork)
    (python := fork / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    run("git", "init", "--bare", remote)
    run("git", "init")
    run("git", "remote", "add", "origin", remote)
    run("git", "add", "--all")
    run("git", "-c", "user.name=Me", "-c", "user.email=me@example.org", "commit", "--message", "Fork")

    for _ in range(2):
        run(".ci/stamp", "https://github.com/me/fork", "trunk")
    assert (run("git", "-C", remote, "rev-list", "--count", "trunk"), run("git", "status", "--short")) == ("2\n", "")
    for notebook in fork.glob("notebooks/**/[0-9]*.ipynb"):
        assert "git+https://github.com/me/fork@trunk" in notebook.read_text("utf-8")
    assert "(https://colab.research.google.com/github/me/fork/blob/trunk/" in (fork / "README.md").read_text("utf-8")


def test_the_weekly_check_resolves_what_the_cell_asks_for_on_colabs_packages(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("glob.glob", lambda pattern: [])
    script = runpy.run_path(str(ROOT / ".ci/colab.py"))
    present = script["pins"]("# A note\ntorch==2.11.0+cu128\nPillow==11.3.0\npeft==0.20.0\nown @ file:///own.whl\n")
    assert script["asked_of_pip"](present) == [f"grpo-kit[gpu] @ {ROOT.as_uri()}", "torch==2.11.0", "pillow==11.3.0"]
