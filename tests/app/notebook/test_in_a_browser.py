"""The second notebook in JupyterLab, as a newcomer would use it. KIT_SCREENSHOTS may name a folder for pictures."""

import json
import os
import re
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from kit.app.notebook import files
from tests.app.notebook.lab import (
    ROOT,
    chromium_page,
    command,
    jupyter,
    open_notebook,
    output_of,
    wait_until_idle,
)
from tests.made_up import AWKWARD, made_up_run

pytestmark = pytest.mark.slow
STEPS = 80


def photograph(page, element, name):
    if folder := os.environ.get("KIT_SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.wait_for_timeout(3000)
            element.screenshot(path=Path(folder, f"{name}-{scheme}.png"))


def assert_text_stayed_text(page, element):
    assert AWKWARD in element.text_content()
    assert element.locator("mjx-container, script, img[src=x]").count() == 0
    assert page.title() != "ran"


TASK = f"""import kit
AWKWARD, QUEUES = {AWKWARD!r}, ["red", "blue", "green", "gold"]
rows = [dict(prompt=f"{{n}} {{'ABCD'[n % 4] * 4}} {{AWKWARD}}", answer=QUEUES[n % 4]) for n in range(400)]
reward = kit.rewards.exact_match
task = kit.Task(rows, reward, name="task " + AWKWARD, grammar=QUEUES, max_new_tokens=8, test=200, dev=8)"""


def write_notebook(path, model):
    """With a tiny model, no supervised stage, and tickets that hold markup and formulas."""
    notebook = files.read(ROOT / "notebooks/02_your_own_task.ipynb")
    cells = {cell["id"]: cell for cell in notebook["cells"]}
    cells["settings"]["source"].append(f"\nMODEL, STEPS = {model!r}, {STEPS}")
    cells["data"]["source"], cells["task"]["source"] = "", TASK
    cells["train"]["source"] = "run = kit.train(task, MODEL, steps=STEPS, warm_start=0, prompts_per_step=2)"
    files.write(path, files.without_outputs(notebook))


def test_run_all_interrupt_resume_and_look(tmp_path, tiny):
    write_notebook(tmp_path / "own.ipynb", tiny)
    with jupyter(tmp_path) as address, chromium_page() as page:
        open_notebook(page, address("own.ipynb"))
        training, browser, box, game = (
            output_of(page, code) for code in ("run = kit.train(", "run.browse()", "run.chat()", "class GuessTheNumber")
        )
        command(page, "notebook:run-all-cells")

        # The dashboard moves.
        status = training.locator(".kit-big")
        expect(status).to_have_text(re.compile(rf"Step ([2-9]|\d\d) of {STEPS}, about .* left"))
        expect(status).not_to_have_text(status.text_content())
        expect(training.get_by_alt_text("The training curves")).to_be_visible()
        assert_text_stayed_text(page, training)

        # The stop button saves.
        page.locator("[data-command='notebook:interrupt-kernel']").first.click()
        wait_until_idle(page)
        (folder,) = tmp_path.glob("runs/task-*")
        info = json.loads((folder / "run.json").read_text())
        assert (info["status"], 2 < info["steps"] < STEPS) == ("stopped", True)
        assert (folder / "adapter/adapter_model.safetensors").exists()
        expect(training.locator(".kit-big")).to_have_text(f"Stopped after {info['steps']} of {STEPS} steps")
        photograph(page, training, "stopped")
        before_the_stop = (folder / "metrics.jsonl").read_text()

        # Run all resumes.
        command(page, "notebook:run-all-cells")
        expect(training).to_contain_text(f"Resuming at step {info['steps']} of {STEPS}")
        wait_until_idle(page)
        assert page.locator("[data-mime-type='application/vnd.jupyter.error']").count() == 0
        logged = (folder / "metrics.jsonl").read_text()
        assert logged.startswith(before_the_stop)
        assert [json.loads(line)["step"] for line in logged.splitlines()] == list(range(1, STEPS + 1))
        expect(training.locator(".kit-big")).to_have_text(f"Trained for {STEPS} of {STEPS} steps")
        assert_text_stayed_text(page, training)
        photograph(page, training, "finished")

        # The browser's controls work.
        browser.get_by_role("button", name="Next").click()
        expect(browser).to_contain_text("2 of 200")
        assert_text_stayed_text(page, browser)
        browser.get_by_label("Kind").select_option(label="answer: gold")
        gold = sum('"answer": "gold"' in line for line in (folder / "evals/base.jsonl").read_text().splitlines())
        expect(browser).to_contain_text(f"1 of {gold}")
        photograph(page, browser, "browser")
        browser.get_by_label("Episodes").select_option(label="training")
        browser.get_by_label("Step").select_option(label="7")
        expect(browser.locator(".kit-big")).to_contain_text("Step 7:")

        box.locator("textarea").fill(f"My lamp {AWKWARD}")
        box.get_by_role("button", name="Ask").click()
        expect(box.locator(".kit-reply")).to_have_text([re.compile("red|blue|green|gold")] * 2)
        assert_text_stayed_text(page, box)
        photograph(page, box, "chat")

        game.get_by_role("button", name="New episode").click()
        game.locator("textarea").fill(AWKWARD)
        game.get_by_role("button", name="Send").click()
        expect(game).to_contain_text("One digit, please.")
        assert_text_stayed_text(page, game)
        photograph(page, game, "play")

        # Saved and passed on, unsigned and with no kernel, it keeps its curves.
        page.evaluate("() => window.jupyterapp.commands.execute('docmanager:save')")
        saved = files.read(tmp_path / "own.ipynb")
        files.write(tmp_path / "copy.ipynb", saved | {"metadata": saved["metadata"] | {"title": "A copy"}})
        open_notebook(page, address("copy.ipynb"))
        charts = training.get_by_alt_text("The training curves")
        expect(charts).to_have_count(1)
        assert charts.first.evaluate("image => image.naturalWidth") > 0
        assert_text_stayed_text(page, training)
        photograph(page, training, "saved")


PLAYING = """import kit
from tests.made_up import doors_task
kit.play(doors_task(grammar=["red", "blue"], dev=[{"n": 99, "door": "red"}]))"""
TRAINING = """import time
from kit.app.progress import watch
from tests.made_up import metrics_row, played
task = doors_task()
board, rollout = watch({"task": {"name": "doors"}, "model": "tiny"}, 999, 3, []), played(task, task.train[0], True)
for step in range(4, 999):
    board.step(metrics_row(step, 999), rollout, rollout)
    time.sleep(1)"""


def test_a_double_click_plays_once_and_a_reload_while_training_keeps_the_dashboard(tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in (PLAYING, TRAINING)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "short.ipynb")
    with jupyter(tmp_path) as address, chromium_page() as page:
        open_notebook(page, address("short.ipynb"))
        game, training = output_of(page, "kit.play"), output_of(page, "board.step")
        command(page, "notebook:run-cell-and-select-next")
        game.get_by_role("button", name="New episode").click()
        game.get_by_role("button", name="red").dblclick()
        expect(game).to_contain_text("Turn 2")
        page.wait_for_timeout(1000)
        assert "Your episode" not in game.text_content()

        page.locator(".cm-content", has_text="board.step").click()
        command(page, "notebook:run-cell")
        expect(training).to_contain_text("Step 6 of 999")
        page.evaluate("() => window.jupyterapp.commands.execute('docmanager:save')")
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()
        expect(training.get_by_alt_text("The training curves")).to_be_visible()
        expect(training).to_contain_text("Resuming at step 3 of 999")
        photograph(page, training, "reloaded")


def test_the_report_opens_alone(tmp_path):
    report = made_up_run(tmp_path / "run", steps=40).report(tmp_path / "report.html")
    with chromium_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        page.get_by_text("Test row 3: fixed by training").click()
        assert page.locator("details[open] img").first.evaluate("image => image.naturalWidth") == 640
        assert_text_stayed_text(page, page.locator("body"))
        assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
        photograph(page, page.locator("body"), "report")
