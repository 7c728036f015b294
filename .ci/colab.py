"""Resolve what the set-up cell would install on Colab today, without installing it. Needs uv.

python .ci/colab.py FOLDER, where FOLDER is a checkout of github.com/googlecolab/backend-info
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]


def pins(text: str) -> dict[str, str]:
    """Without a build's label, such as +cu128, which only Colab's own index has."""
    found = re.findall(r"^([\w.-]+)==([^+\s]+)", text, re.M)
    return {re.sub(r"[_.]", "-", name.lower()): version for name, version in found}


def asked_of_pip(present: dict[str, str]) -> list[str]:
    """The requirements that the cell passes to `pip install` on a GPU machine with these packages."""
    packages = [SimpleNamespace(name=name, version=version) for name, version in present.items()]
    os.chdir(ROOT / "notebooks")
    with (
        mock.patch("importlib.metadata.distributions", return_value=packages),
        mock.patch("builtins.print"),
        mock.patch("subprocess.getstatusoutput", return_value=(0, "")),
        mock.patch("subprocess.run", return_value=SimpleNamespace(returncode=0)) as pip,
    ):
        runpy.run_path(str(ROOT / "kit/app/notebook/setup_cell.py"))
    command = pip.call_args_list[0].args[0]
    return command[command.index("install") + 1 :]


def main(backend: Path) -> None:
    present = pins((backend / "pip-freeze.gpu.txt").read_text())
    (python,) = re.findall(r"^Python (\S+)", (backend / "os-info-gpu.txt").read_text(), re.M)
    with tempfile.TemporaryDirectory() as scratch:
        # uv prefers the versions that are in its output file, as pip prefers those that are installed.
        resolved = Path(scratch, "resolved.txt")
        resolved.write_text("".join(f"{name}=={version}\n" for name, version in present.items()))
        target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_35"]
        command = ["uv", "pip", "compile", "-", "--quiet", "--output-file", str(resolved), *target]
        if subprocess.run(command, input="\n".join(asked_of_pip(present)), text=True).returncode:
            sys.exit("The set-up cell would fail on Colab. Mend the bounds in pyproject.toml.")
        for name, version in pins(resolved.read_text()).items():
            # Those are for the index's build of torch, and Colab keeps its own.
            if version != present.get(name) and not name.startswith(("nvidia-", "cuda-")):
                print(f"{name}: {present.get(name, 'absent')} -> {version}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
