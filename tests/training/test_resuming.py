"""A call goes on with its own run, and never with one that other code, rows or weights made."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import kit
from kit.app.cli import main
from kit.core import redaction
from kit.envs.identity import task_identity
from kit.store.folder import RunFolder
from kit.store.stored_task import restore_task, store_task
from tests.fake_hub import WRITE_TOKEN, fake_hub_fixture  # noqa: F401
from tests.tiny import assert_same_run, letter_task, right_letter, tiny_model

CALLS = 0


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PAID", "yes")


def train(model, reward=right_letter, stop_at=None, **options):
    def stop(step, *_):
        if step == stop_at:
            raise KeyboardInterrupt

    task = reward if isinstance(reward, kit.Task) else letter_task(40, rewards=[reward], test=8, dev=0)
    options = {"steps": 2, "group_size": 4, "prompts_per_step": 2, "check": False} | options
    with suppress(KeyboardInterrupt):
        return kit.train(task, model, hooks={"on_step_complete": stop}, **options)


def counting(completion, answer):
    global CALLS
    CALLS += 1
    return float(completion == answer)


def paid(completion):
    return float(completion == os.environ["PAID"])


class Paying:
    def reset(self, row):
        return row["prompt"]

    def step(self, reply):
        return kit.Step(None, paid(reply), True)


def noisy(completion):
    return os.urandom(1)[0] / 255


def scheduled(completion, trainer_state):
    return len(completion) * trainer_state.global_step


def ranked(completions):
    return [float(place) for place, _ in enumerate(completions)]


@pytest.mark.parametrize("reward", [counting, paid, noisy, scheduled, ranked])
def test_an_unedited_reward_resumes_whatever_it_depends_on(tiny, capsys, reward):
    train(tiny, reward, stop_at=1)
    train(tiny, reward)
    assert ("Resuming at step 1" in capsys.readouterr().err, len(os.listdir("runs"))) == (True, 1)


@pytest.mark.parametrize("scoring", [{"rewards": [paid]}, {"rewards": None, "env": Paying}], ids=["reward", "env"])
def test_an_edit_that_no_hash_can_see_is_found_by_scoring_again(tiny, monkeypatch, scoring):
    task = letter_task(40, test=8, dev=0, **scoring)
    first = train(tiny, task)
    monkeypatch.setenv("PAID", "no")
    with pytest.raises(kit.KitError, match=r"scores that its stored episodes now get.*accept_changes"):
        train(tiny, task, output_dir=first.path)
    second = train(tiny, task)
    assert train(tiny, task).path == second.path != first.path
    monkeypatch.setenv("PAID", "yes")
    assert train(tiny, task).path == first.path


def test_a_new_run_beside_a_stopped_one_says_how_to_go_on_with_that(tiny, capsys):
    train(tiny, stop_at=1)
    train(tiny, paid, stop_at=1)
    assert "differs in rewards. To go on with that one" in capsys.readouterr().err


def test_mended_code_judges_before_as_well_as_after(tiny, monkeypatch):
    options = {"output_dir": "run", "config": {"learning_rate": 1e-9}}
    monkeypatch.setenv("PAID", "never")
    train(tiny, paid, stop_at=1, **options)
    assert {episode["reward"] for episode in kit.Run.open("run").episodes("base")} == {0}
    run = train(tiny, accept_changes=True, **options)
    before, after = ([episode["reward"] for episode in run.episodes(name)] for name in ("base", "trained"))
    assert (before, max(before)) == (after, 1)
    assert train(tiny, **options).summary() == run.summary()


def test_a_finished_run_is_scored_again_by_code_that_was_accepted(tiny, monkeypatch):
    def task():
        return letter_task(40, rewards=[paid], test=8, dev=4)

    first = train(tiny, task(), output_dir="run", config={"learning_rate": 1e-9}).summary()["held_out"]
    monkeypatch.setenv("PAID", "no")
    run = train(tiny, task(), output_dir="run", config={"learning_rate": 1e-9}, accept_changes=True)
    again = run.summary()["held_out"]
    assert again["base"] == again["trained"] == 1 - first["base"] != first["base"]
    assert ("changed after step 2" in repr(run), len(run.metrics)) == (True, 2)


def test_evaluating_under_an_edited_reward_scores_the_base_again(tiny, monkeypatch):
    run = train(tiny, paid, config={"learning_rate": 1e-9})
    stored = run.summary()["held_out"]
    monkeypatch.setenv("PAID", "no")
    again = run.evaluate()["held_out"]
    assert again["base"] == again["trained"] == 1 - stored["base"] != stored["base"]


def test_a_model_that_was_saved_again_is_another_model():
    first = train(model := tiny_model("model"))
    tiny_model("model", initializer_range=0.11)
    assert train(model).path != first.path
    for use in (first.merge, first.evaluate, lambda: train(model, output_dir=first.path)):
        with pytest.raises(kit.KitError, match="model's files"):
            use()


@pytest.mark.parametrize("log", ["evals/base.jsonl", "metrics.jsonl", "episodes.jsonl"])
@pytest.mark.parametrize("damage", ["cut short", "zeroed"])
def test_a_damaged_log_does_not_block_a_resume(tiny, log, damage):
    unbroken = train(tiny, output_dir="unbroken")
    train(tiny, output_dir="run", stop_at=1)
    content = Path("run", log).read_bytes()
    Path("run", log).write_bytes(content[:-50] if damage == "cut short" else b"\0\xff" * 20 + content[40:])
    run = train(tiny, output_dir="run")
    assert run.summary()["held_out"] == unbroken.summary()["held_out"]
    if log != "metrics.jsonl":
        assert_same_run(run, unbroken)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


class Game:
    def reset(self, **row):
        return None

    def get_reward(self):
        return 1.0


@pytest.mark.parametrize("parts", [{"tools": [add]}, {"environment_factory": Game}, {"env": Paying, "success": paid}])
def test_a_task_of_any_kind_is_rebuilt_from_its_folder(tmp_path, parts):
    task, folder = letter_task(40, grammar=None, **parts), RunFolder(tmp_path)
    folder.update(task=store_task(task, folder))
    assert (
        task_identity(restore_task(folder, None)) == task_identity(task) != task_identity(letter_task(40, grammar=None))
    )


def test_a_merge_beside_unsloth_shows_its_progress_and_its_failure(tiny, monkeypatch, capsys):
    run = train(tiny)
    script = "import sys; print('Merging, 1 of 3', file=sys.stderr); sys.exit('The disk is full.')"
    Path("python").write_text(f"#!{sys.executable}\n{script}")
    Path("python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", "./python")
    monkeypatch.setitem(sys.modules, "unsloth", None)
    with pytest.raises(kit.KitError, match="last words: The disk is full"):
        run.merge()
    assert "Merging, 1 of 3" in capsys.readouterr().err


LEAKY = """
import os, kit
from tests.tiny import letter_task

class Judged:
    calls = 0
    def __init__(self, api_key):
        self.api_key = api_key
    def reset(self, row):
        return row["prompt"]
    def step(self, reply):
        Judged.calls += 1
        error = OSError(f"429 for http://judge.test/?key=INADDRESS, with {self.api_key} and {os.environ['JUDGE_KEY']}")
        if Judged.calls % 7 < 3:
            raise kit.EnvUnavailable(error)
        return kit.Step(None, len(reply), True, reply == "yes", info={"last error": error})

def task(api_key=None):
    return letter_task(40, rewards=None, env=lambda: Judged(api_key), test=8, dev=0)
"""


def test_no_key_reaches_the_output_the_folder_the_report_or_the_hub(tiny, fake_hub, monkeypatch, capfd):
    monkeypatch.setattr(redaction, "_remembered", set())
    monkeypatch.setenv("JUDGE_KEY", "INVARIABLE4242")
    Path("leaky.py").write_text(LEAKY)
    command = ["train", "leaky.py:task", "--model", tiny, "--steps", "1", "--output-dir", "run", "--no-check"]
    command += ["--task-option", "api_key=INOPTION", "--mirror", "hf://you/mirror", "--push", "you/model"]
    assert main([*command, "config.vllm_server_base_url=http://me:INCONFIG@vllm.test"]) == 0
    run = kit.Run.open("run")
    run.report()
    written = [path.read_bytes() for path in run.path.rglob("*") if path.is_file()]
    written += [data for repo in fake_hub.repos.values() for data in repo.files.values()]
    everything = b"".join(written) + "".join(capfd.readouterr()).encode()
    keys = ["INADDRESS", "INOPTION", "INVARIABLE4242", "INCONFIG", WRITE_TOKEN]
    assert [key for key in keys if key.encode() in everything] == []
    assert b"?key=(hidden)" in everything
    run.push("you/model", what="both")
    assert [name for name, data in fake_hub.repos["you/model"].files.items() if tiny.encode() in data] == []
    assert run.task.env().api_key is None
