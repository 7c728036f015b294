"""A right reply joins the groups that wholly failed."""

import json
import random

import pytest

import kit
from kit.core.episodes import Episode, Turn
from kit.training.guidance import Expert
from kit.training.sft import LEARNING_RATES
from tests.tiny import letter_task, tiny_policy

LEARN = {"steps": 40, "patience": 0, "config": {"learning_rate": 1e-2}}


@pytest.fixture(scope="module")
def policy(tiny):
    return tiny_policy(tiny)


def group(policy, row, *replies, **outcome):
    outcome = {"success": False} | outcome
    return [Episode(row, [Turn("", text, tokens=[*policy.chat.encode(text), 0])], **outcome) for text in replies]


def test_guidance_teaches_what_is_never_sampled_and_counts_as_no_success(tiny, tmp_path):
    task = letter_task(200, grammar=None, test=40)
    run = kit.train(task, tiny, output_dir=tmp_path / "on", **LEARN)
    assert run.summary()["held_out"]["trained"] >= 0.9
    assert (run.metrics[0]["success"], run.metrics[0]["guided"]) == (0, 4)
    assert [e["success"] for e in run.episodes() if e["step"] == 1 and e.get("guided")] == [True]
    assert "guid" in repr(run).lower()
    with pytest.raises(kit.KitError, match="spread"):
        kit.train(task, tiny, output_dir=tmp_path / "stopped", guidance=False, **LEARN)
    unguided = kit.train(task, tiny, output_dir=tmp_path / "off", guidance=False, check=False, **LEARN | {"steps": 10})
    assert unguided.summary()["held_out"]["trained"] == 0


def test_an_exported_log_has_no_logprobs_for_what_was_not_sampled(tiny, tmp_path):
    task = letter_task(grammar=None, test=0, dev=0)
    run = kit.train(task, tiny, output_dir=tmp_path / "run", steps=1, log_episodes="all", check=False)
    log = run.export_episodes(tmp_path / "log.jsonl")
    given = ["logprobs" not in json.loads(line)["turns"][0] for line in log.read_text().splitlines()]
    assert any(given)
    assert given == [bool(episode.get("guided")) for episode in run.episodes()]


def test_only_a_fully_scored_group_without_a_success_is_guided(policy):
    task = letter_task(grammar=None)
    row = task.train[0]
    batch = group(policy, row, "x", "y") + group(policy, row, "x", "y") + group(policy, row, "x", "y")
    batch[2].lost, batch[4].success = "an outage", True
    guided = Expert(policy, task).guide(batch, 2)
    assert [episode.guided for episode in guided] == [False, True, False, False, False, False]
    assert (guided[1].turns[0].text, guided[1].reward) == (row["answer"], 1)


def test_a_right_reply_that_does_not_outscore_the_group_stays_out(policy):
    task = letter_task(grammar=None)
    batch = group(policy, task.train[0], "x", "y")
    batch[0].turns[0].reward = 1.0
    assert Expert(policy, task).guide(batch, 2) == batch


@pytest.mark.parametrize(
    ("reply", "guided"),
    [
        ("no", True),
        ("no\n\nThis is so because the letters are all alike.", True),
        ("The letters are all alike, and so I say: no", False),
        ("<think>Let me see.</think>no", False),
    ],
)
def test_a_bare_answer_joins_only_replies_that_do_not_reason_first(policy, reply, guided):
    task = letter_task(grammar=None)
    assert Expert(policy, task).guide(group(policy, task.train[0], reply, reply), 2)[1].guided == guided


def test_reasoning_survives(tiny, tmp_path):
    """The reward would take a bare answer, and most groups wholly fail."""

    def last_word(completion, answer):
        return float(completion.split(" ")[-1] == answer)

    rows = [{"prompt": f"Name number {n}.", "answer": str(n % 97)} for n in range(200)]
    thought = "I count the letters one by one, so "
    shown = [{"prompt": f"Name number {n}!", "answer": f"{thought}{n % 7}"} for n in range(900, 916)]
    task = kit.Task(rows, last_word, demonstrations=shown, max_new_tokens=40, test=20, dev=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LEARNING_RATES, "small", 2e-2)
        options = {"warm_start": 80, "steps": 6, "check": False, "config": {"learning_rate": 1e-3}}
        run = kit.train(task, tiny, output_dir=tmp_path, **options)
    assert min(row["frac_reward_zero_std"] for row in run.metrics) > 0
    assert not any(row["guided"] for row in run.metrics)
    assert all(episode["turns"][0]["reply"].startswith(thought) for episode in run.episodes("trained"))


def test_with_a_tenth_of_the_labels_wrong_guidance_does_no_worse(tiny, tmp_path):
    clean, rng = letter_task(400, test=100, dev=0), random.Random(0)
    flip = {"yes": "no", "no": "yes"}
    rows = [row | {"answer": flip[row["answer"]]} if rng.random() < 0.1 else row for row in clean.train]
    task, results = letter_task(rows=rows, test=clean.test, dev=0), {}
    for guidance in (True, False):
        options = {"guidance": guidance, "prompts_per_step": 8, "config": {"learning_rate": 5e-3}}
        run = kit.train(task, tiny, output_dir=tmp_path / str(guidance), **LEARN | options)
        results[guidance] = run.summary()["held_out"]["trained"]
        assert any(row["guided"] for row in run.metrics) == guidance
    assert results[True] >= max(0.95, results[False] - 0.01)


class Sayer:
    asked = 0

    def reset(self, row):
        return "Say it."

    def step(self, reply):
        return kit.Step(None, float(reply == "yes"), True, reply == "yes")

    def expert(self):
        Sayer.asked += 1
        return "yes"


@pytest.mark.parametrize(("guidance", "played"), [(None, False), (True, True)])
def test_a_remote_expert_is_played_only_when_asked(tiny, tmp_path, monkeypatch, guidance, played):
    monkeypatch.setattr(Sayer, "asked", 0)
    task = kit.Task([{"n": n} for n in range(9)], env=Sayer, max_new_tokens=3, test=0)
    task.is_remote = True
    kit.train(task, tiny, output_dir=tmp_path, steps=1, check=False, guidance=guidance)
    assert bool(Sayer.asked) == played
