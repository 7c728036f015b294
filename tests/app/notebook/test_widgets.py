"""The widgets' logic, without a browser. `test_in_a_browser.py` has the rest."""

import io
import json
import sys
import time
from types import SimpleNamespace

import IPython.display
import pytest

import kit
from kit.app import progress
from kit.app.notebook import dashboard, widgets
from kit.app.notebook.browser import Browser
from kit.app.notebook.chat import ChatBox
from kit.app.notebook.player import Player
from kit.store.folder import EPISODES, RunFolder
from tests.made_up import AWKWARD, Doors, Page, doors_task, made_up_run, metrics_row, played
from tests.tiny import letter_task

VIEW = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def outputs(monkeypatch):
    """As in a notebook. The list holds each output and each update of one."""
    sent = []
    for module in (widgets, progress, sys.modules["kit.app.play"]):
        monkeypatch.setattr(module, "in_notebook", lambda: True)
    for method in ("display", "update"):
        monkeypatch.setattr(IPython.display.DisplayHandle, method, lambda self, forms, raw: sent.append(forms))
    monkeypatch.setattr(widgets, "display", lambda forms, raw: sent.append(forms))
    return sent


@pytest.fixture
def folder(tmp_path):
    return RunFolder(made_up_run(tmp_path).path)


def text_of(view):
    return Page(view.screen.html.value).text


def tries():
    task = doors_task()
    return [played(task, task.train[0], wins) for wins in (True, False)]


def test_the_dashboard_follows_a_resumed_run_with_no_widget_that_a_reload_would_break(outputs, folder):
    board = progress.watch(folder.info(), 100, 4, [metrics_row(step, 100) for step in range(1, 5)])
    board.step(metrics_row(5, 100) | {"memory_gib": 3.0, "peak_gib": 9.5, "cut_off": 0.25}, *tries())
    board.warn(AWKWARD + "!")
    live = Page(outputs[-1]["text/html"])
    for expected in (
        "Step 5 of 100, about 47:30 left",
        "9.5 at its peak",
        "50% at step 3",
        "25% of completions cut off",
    ):
        assert expected in live.text
    assert "Resuming at step 4 of 100" in live.text
    assert f"{AWKWARD}!" in live.text
    assert f"no {AWKWARD}" in live.text
    assert (live.all("img")[0]["alt"], live.all("script")) == ("The training curves", [])
    board.close()
    board.dev(5, 0.75)
    assert not any(VIEW in output for output in outputs)
    still = Page(outputs[-1]["text/html"])
    assert "Stopped after 5 of 100 steps" in still.text
    assert "75% at step 5" in still.text
    assert still.all("img")[0] != live.all("img")[0]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "user", "content": [{"type": "text", "text": "From a Dataset", "image": None}]}, "From a Dataset"),
        ({"role": "assistant", "tool_calls": []}, "Worst rollout"),
        ({"role": "user", "content": [7]}, "cannot be shown"),
    ],
)
def test_an_odd_message_does_not_stop_training(outputs, folder, message, shown):
    best, worst = tries()
    best["turns"][0]["observation"] = [message]
    board = progress.watch(folder.info(), 100, 0, [])
    board.step(metrics_row(1, 100), best, worst)
    assert shown in Page(outputs[-1]["text/html"]).text


@pytest.mark.parametrize("step_seconds", [0.05, 2.0])
def test_the_dashboard_costs_under_a_fiftieth_of_a_run_however_short_its_steps(
    outputs, folder, monkeypatch, step_seconds
):
    clock = SimpleNamespace(now=0.0, drawing=0.0)

    def plot_in_half_a_second(*_):
        clock.drawing += 0.5
        return SimpleNamespace(png=bytes)

    fake_time = SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.drawing)
    monkeypatch.setattr(dashboard, "time", fake_time)
    monkeypatch.setattr(dashboard, "plot_run", plot_in_half_a_second)
    board = progress.watch(folder.info(), 9000, 200, [metrics_row(n, 9000) for n in range(1, 201)])
    rows, pair = [metrics_row(201 + n, 9000) for n in range(int(300 / step_seconds))], tries()
    began = time.thread_time()
    for row in rows:
        clock.now += step_seconds
        board.step(row, *pair)
    assert 2 < clock.drawing + time.thread_time() - began < 0.02 * 300
    assert len(outputs) >= 150


def test_outside_a_notebook_there_is_a_bar_and_a_pointer_to_the_report(folder, capsys):
    bar = progress.watch(folder.info(), 100, 4, [])
    bar.step(metrics_row(5, 100), *tries())
    bar.close()
    kit.Run.open(folder.path).browse()
    out, err = capsys.readouterr()
    assert (out, "5/100" in err, "run.report()" in err) == ("", True, True)


def test_the_browser_filters_orders_and_turns_pages(folder):
    browser = Browser(*kit.Run.open(folder.path)._comparisons())
    assert "Test row 1: broken by training1 of 12" in text_of(browser)
    assert browser.previous.disabled
    browser.next.click()
    assert "Test row 3: fixed by training2 of 12" in text_of(browser)
    assert text_of(browser).count(f"{AWKWARD} 2") == 2
    browser.turn.value = "2"
    assert ("Again?" in text_of(browser), f"{AWKWARD} 2" in text_of(browser)) == (True, False)
    browser.kind.value = "kind: <i>b"
    assert "1 of 4" in text_of(browser)
    browser.order.value = "highest reward first"
    assert "Test row 4: fixed" in text_of(browser)
    browser.outcome.value = "Solved all along"
    assert "No episode fits" in text_of(browser)
    browser.source.value = "training"
    assert "Step 2: one succeeds1 of 6" in text_of(browser)
    browser.step.value = "1"
    assert "Step 1: both fail1 of 1" in text_of(browser)
    assert browser.next.disabled


def test_where_every_episode_was_logged_each_stands_beside_the_best_of_its_own_group(folder):
    task = doors_task()
    logged = [(group, wins) for group in (0, 1) for wins in (False, True, False)]
    folder.write(EPISODES, [{"step": 1, "group": g} | played(task, task.train[g], wins) for g, wins in logged])
    browser = Browser(*kit.Run.open(folder.path)._comparisons())
    browser.source.value = "training"
    browser.place.value = 4
    assert "4 of 4Best rollout succeeds" in text_of(browser)
    assert text_of(browser).count(f"{AWKWARD} {task.train[1]['n']}") == 2


class Counted(Doors):
    open = 0

    def reset(self, row):
        Counted.open += 1
        return super().reset(row)

    def step(self, reply):
        assert reply != "crash"
        return super().step(reply)

    def close(self):
        Counted.open -= 1


def test_a_person_plays_and_no_environment_is_left_open(outputs, monkeypatch):
    monkeypatch.setattr("kit.app.notebook.player.DOUBLE_CLICK_SECONDS", 0)
    task = doors_task(env=Counted, grammar=lambda env: ["red", "blue"] if env.left == 1 else "red|blue")
    kit.play(task)
    assert (VIEW in outputs[0], Counted.open) == (True, 0)
    player = Player(task, lambda: task.dev[0])
    player.start.click()
    player.start.click()
    assert ("Replies follow: red|blue" in text_of(player), Counted.open) == (True, 1)
    player.expert.click()
    door = player.reply.value
    player.send.click()
    assert len(Page(player.screen.html.value).all("img")) == 1
    (button,) = [button for button in player.choices.children if button.description == door]
    button.click()
    button.click()
    assert ("Your episode succeeds reward +2.00" in text_of(player), Counted.open) == (True, 0)
    player.start.click()
    player.reply.value = "crash"
    player.send.click()
    assert ("Counted.step raised AssertionError" in text_of(player), Counted.open) == (True, 0)


def test_a_double_click_plays_once_and_a_second_click_later_plays_again(monkeypatch):
    task = doors_task(grammar=["red", "blue"])
    player = Player(task, lambda: task.test[0])
    player.start.click()
    for _ in range(2):
        player.choices.children[0].click()
    player.send.click()
    assert ("Turn 2" in text_of(player), "Your episode" in text_of(player)) == (True, False)
    monkeypatch.setattr("kit.app.notebook.player.DOUBLE_CLICK_SECONDS", 0)
    player.choices.children[0].click()
    assert "Your episode succeeds" in text_of(player)


def test_at_a_terminal_a_picture_is_a_file_to_open(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("?\n?\n"))
    kit.play(doors_task(), seed=0)
    out = capsys.readouterr().out
    assert "Again?\n[a picture: open " in out
    assert "Success, with a total reward of +2.00" in out


def test_half_a_surrogate_pair_still_reaches_the_browser():
    screen = widgets.Screen()
    screen.draw(json.loads(r'"a\ud83d b"'))
    assert b"a? b" in screen.html.value.encode()


def test_the_box_answers_as_the_evaluation_did(outputs, tiny, tmp_path):
    # With no dev split the examples are training rows. Here they are the test rows too, whose replies are stored.
    rows = [{"prompt": [{"role": "system", "content": "Say"}, {"role": "user", "content": "A"}], "answer": "a"}] * 4
    task = letter_task(rows=rows, rewards=lambda completion: len(completion), grammar=None, test=rows[:1], dev=0)
    run = kit.train(task, tiny, output_dir=tmp_path, steps=2, check=False, config={"learning_rate": 0.1})
    assert "Trained for 2 of 2 steps" in outputs[-1]["text/plain"]
    before, after = (run.episodes(name)[0]["turns"][0]["reply"] for name in ("base", "trained"))
    assert before != after
    box = ChatBox(run.task, run._policy)
    box.ask.click()
    assert "Write a prompt first" in text_of(box)
    box.example.click()
    box.ask.click()
    left, right = text_of(box).split("After training")
    assert (before in left, after in right, "reward" in right) == (True, True, True)
    box.unload.click()
    box.prompt.value = AWKWARD
    box.ask.click()
    assert text_of(box).count(f"Say\n{AWKWARD}") == 2
    assert "reward" not in text_of(box)
