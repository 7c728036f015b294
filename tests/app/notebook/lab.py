"""Jupyter in headless Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[3]
# Otherwise cells that are out of sight are not in the page.
SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
}
PATIENCE_MS = 300_000


@contextmanager
def chromium_page(**context):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(
            viewport={"width": 1280, "height": 1100}, **context
        )
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page


@contextmanager
def jupyter(folder, classic=None):
    """Serves `folder` on a free port of this machine, and yields a function that gives a file's address.

    classic: a Python with Notebook 6 and its own kit, to use in place of this one's JupyterLab.
    """
    home, token = folder / ".jupyter", secrets.token_hex()
    for name, values in SETTINGS.items():
        path = home / f"settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    environment = os.environ | dict.fromkeys(places, str(home)) | {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings")}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": "" if classic else str(ROOT)}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--log-level=ERROR"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        options.append(f"--port={free.getsockname()[1]}")
    lab = [sys.executable, "-m", "jupyterlab", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    program = [classic, "-m", "notebook"] if classic else lab
    server = subprocess.Popen([*program, *options], cwd=folder, env=environment)
    try:
        record = home / f"{'nb' if classic else 'jp'}server-{server.pid}.json"
        while not (record.exists() and record.stat().st_size):
            assert server.poll() is None, "Jupyter did not start"
            time.sleep(0.2)
        url = json.loads(record.read_text())["url"]
        yield lambda name: f"{url}{'notebooks' if classic else 'doc/tree'}/{name}?token={token}"
    finally:
        server.terminate()
        server.wait()


def open_notebook(page, address):
    page.goto(address)
    page.wait_for_function(
        "() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    command(page, "application:toggle-left-area")


def command(page, name):
    """As the menu would. It does not wait for the command to end."""
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def wait_until_idle(page):
    page.wait_for_function(
        "() => ![...document.querySelectorAll('.jp-InputPrompt')].some(p => p.textContent == '[*]:')"
    )


def output_of(page, code):
    """The output area of the one cell that holds this code."""
    return page.locator(".jp-CodeCell", has=page.locator(".cm-content", has_text=code)).locator(".jp-OutputArea").first
