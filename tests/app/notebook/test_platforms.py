"""The committed self-contained notebooks, each alone, in a new environment with Colab's or Kaggle's packages.

They need `uv`, and `python3.13` and `python3.12` on PATH, or their paths in KIT_TEST_COLAB and KIT_TEST_KAGGLE.
A Python that already has the platform's torch saves its download.
"""

import json
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from kit.engine.shapes import CPU_MODEL
from tests.app.notebook.lab import chromium_page, jupyter

pytestmark = pytest.mark.slow
MODEL = os.environ.get("KIT_TEST_MODEL", CPU_MODEL)

# From the package lists of Colab's image, on which Kaggle's is built: August's, and the last with torch 2.10.
BOTH = "antlr4-python3-runtime==4.9.3 datasets==4.0.0 httpx==0.28.1 ipykernel==6.17.1 ipython==7.34.0 pip==24.1.2 "
BOTH += "jupyter_client==7.4.9 matplotlib==3.10.0 pillow==11.3.0 psutil==5.9.5 pyarrow==18.1.0 traitlets==5.7.1 "
BOTH += "chardet==5.2.0 fsspec==2025.3.0 jsonschema==4.26.0 protobuf==5.29.6 tenacity==9.1.4 websockets==15.0.1 "
PLATFORMS = {
    "colab": (
        "3.13",
        "2.11.0",
        BOTH + "numpy==2.1.3 ipywidgets==7.7.1 notebook==6.5.7 pandas==2.2.3 transformers==5.15.0",
        "accelerate==1.14.0 huggingface_hub==1.27.0 peft==0.20.0 torchao==0.10.0",
    ),
    "kaggle": (
        "3.12",
        "2.10.0",
        BOTH + "numpy==2.0.2 ipywidgets==8.1.5 pandas==2.2.2 transformers==5.0.0",
        "accelerate==1.13.0 huggingface_hub==1.16.1 peft==0.19.1 torchao==0.10.0",
    ),
}
NOTEBOOKS = {"colab": "01_ad_review.ipynb", "kaggle": "02_your_own_task.ipynb"}
TORCHVISION = {"colab": "torchvision==0.26.0", "kaggle": "torchvision==0.25.0"}
KEPT = ("torch", "numpy", "pillow", "ipywidgets", "matplotlib", "ipython", "ipykernel", "psutil")
# As the platforms' kernels do before the first cell.
PRELOAD = "import numpy, PIL.Image, matplotlib.pyplot, psutil, ipywidgets"


def new_environment(platform, folder):
    version, torch, packages, on_torch = PLATFORMS[platform]
    base = os.environ.get(f"KIT_TEST_{platform.upper()}") or shutil.which(f"python{version}")
    # pyenv leaves a shim on PATH even for a version that is not selected.
    if not (base and shutil.which("uv")) or subprocess.run([base, "-V"], capture_output=True, check=False).returncode:
        pytest.skip(f"needs uv and Python {version}")
    subprocess.run([base, "-m", "venv", "--without-pip", "--system-site-packages", folder], check=True)
    python = str(folder / "bin/python")
    install = ["uv", "pip", "install", "--quiet", "--python", python]
    torches = [f"torch=={torch}", TORCHVISION[platform]]
    has_torch = not subprocess.run([python, "-c", "import torch"], capture_output=True, check=False).returncode
    subprocess.run([*install, *packages.split(), *torches * (not has_torch)], check=True)
    subprocess.run([*install, "--no-deps", *on_torch.split()], check=True)
    return python


def versions(python):
    listed = json.loads(subprocess.check_output([python, "-m", "pip", "list", "--format=json"]))
    return {package["name"].lower(): package["version"] for package in listed}


@pytest.fixture
def tickets(tmp_path):
    """An address that serves files in the form of the second notebook's."""
    (folder := tmp_path / "tickets").mkdir()
    for split, numbers in (("train", range(200)), ("test", range(200, 220))):
        lines = [f"Order {n} is {('late', 'broken')[n % 2]},{('delivery', 'repairs')[n % 2]}\n" for n in numbers]
        (folder / f"{split}.csv").write_text("".join(["text,category\n", *lines]))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("platform", PLATFORMS)
def test_upload_and_run_all(platform, tickets, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (empty := tmp_path / "content").mkdir()
    monkeypatch.chdir(empty)
    python = new_environment(platform, tmp_path / "environment")
    before = versions(python)
    assert (before["torch"][:6], "grpo-kit" in before) == (PLATFORMS[platform][1], False)
    (kernel := tmp_path / "kernels/platform").mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}", f"--IPKernelApp.exec_lines={PRELOAD}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": platform, "language": "python"}))
    marks = ["COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"][: 1 + (platform == "kaggle")]
    for name, value in {"JUPYTER_PATH": str(tmp_path), "KIT_SHORT": "1", **dict.fromkeys(marks, "1")}.items():
        monkeypatch.setenv(name, value)

    notebook = nbformat.read(Path(__file__).parents[3] / "notebooks/standalone" / NOTEBOOKS[platform], 4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += f"\nMODEL, DATA, TEST_DATA = {MODEL!r}, '{tickets}/train.csv', '{tickets}/test.csv'"
    notebook.cells.append(nbformat.v4.new_code_cell("print(kit.__file__, run.merge())"))
    try:
        NotebookClient(notebook, kernel_name="platform", timeout=3600).execute()
    finally:
        nbformat.write(notebook, tmp_path / "executed.ipynb")

    after = versions(python)
    print("CHANGED", {name: (old, after.get(name)) for name, old in before.items() if after.get(name) != old})
    assert [after[name] for name in KEPT] == [before[name] for name in KEPT]
    assert "torchao" not in after
    assert "The GPU is off" in cells["set-up"].outputs[0].text
    package, merged = map(Path, notebook.cells[-1].outputs[-1].text.split()[-2:])
    assert (package.is_relative_to(tmp_path / "environment"), (merged / "config.json").exists()) == (True, True)
    stills = [output.get("data", {}).get("text/html", "") for output in cells["train"].outputs]
    assert any("Trained for 2 of 2 steps" in still and "image/png" in still for still in stills)
    if platform == "colab":
        assert_widgets_work_on_ipywidgets_7(python, notebook, tmp_path / "classic")
    assert_the_gpu_stack_installs_beside_them(python, platform, cells["set-up"].source, tmp_path / "bin")


def assert_the_gpu_stack_installs_beside_them(python, platform, set_up, folder):
    """Unsloth cannot be imported without a GPU, but whether it fits the kept packages can be seen."""
    subprocess.run(["uv", "pip", "install", "-q", "--python", python, "--no-deps", TORCHVISION[platform]], check=True)
    folder.mkdir()
    (folder / "nvidia-smi").symlink_to(shutil.which("true"))
    before = versions(python)
    subprocess.run([python, "-c", set_up], env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}, check=True)
    after = versions(python)
    print("ADDED", {name: version for name, version in after.items() if before.get(name) != version})
    assert [after[name] for name in (*KEPT, "torchvision")] == [before[name] for name in (*KEPT, "torchvision")]
    assert {"unsloth", "bitsandbytes"} <= after.keys()
    assert (after["unsloth_zoo"], "xformers" in after, "torchao" in after) == ("2026.12.13", False, False)


def assert_widgets_work_on_ipywidgets_7(python, notebook, folder):
    """Colab's page cannot be had, so the classic notebook's stands in for it."""
    cells = [nbformat.v4.new_code_cell(cell.source) for cell in notebook.cells[:-1] if cell.cell_type == "code"]
    folder.mkdir()
    kernel = {"kernelspec": {"name": "platform", "display_name": "platform"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells[1:], metadata=kernel), folder / "again.ipynb")
    with jupyter(folder, classic=python) as address, chromium_page() as page:
        page.goto(address("again.ipynb"))
        page.wait_for_function("() => window.Jupyter?.WidgetManager && Jupyter.notebook.kernel?.info_reply.status")
        # The page drops any widget that is made while it still asks the kernel for earlier ones.
        page.wait_for_timeout(8000)
        page.evaluate("() => Jupyter.notebook.execute_all_cells()")
        expect(page.locator(".output_html .kit-big").first).to_have_text("Trained for 2 of 2 steps")
        page.get_by_role("button", name="Next").click()
        expect(page.get_by_text("2 of 4", exact=True)).to_be_visible()
        page.get_by_label("Episodes").select_option(label="training")
        page.get_by_label("Step").select_option(label="2")
        expect(page.locator(".kit-big", has_text="Step 2:")).to_be_visible()
        page.get_by_role("button", name="New episode").click()
        page.get_by_role("button", name="query_regulations").click()
        expect(page.locator(".output_area", has_text="New episode")).to_contain_text("Rules: ")
        page.get_by_role("button", name="Take an example").click()
        page.get_by_role("button", name="Ask").click()
        expect(page.locator(".output_area", has_text="Take an example")).to_contain_text("After training")
