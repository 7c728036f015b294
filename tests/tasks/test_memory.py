"""The memory controller: its texts, gates, rewards, advantages and plots, and the proof that it learns."""

import json
import os
from collections import Counter

import pytest

import kit
from kit.engine.shapes import CPU_MODEL
from kit.envs.identity import task_identity
from kit.envs.rollouts import play_fixed
from kit.tasks.reading.env import Gates, parse_reply, write_reply
from kit.tasks.reading.plots import plot_reading, reading_figures
from kit.training import evaluation
from kit.training.advantages import advantages

MODEL = os.environ.get("KIT_TEST_MODEL", CPU_MODEL)
LEVELS = ("easy", "medium", "hard")
CHUNKS = ["Ann sang.", "Tom has the key.", "Mia slept.", "Tom is in the barn.", "Ben sat."]
ROW = {
    "question": "Where is the key?",
    "chunks": CHUNKS,
    "evidence": [{"chunk": 1, "text": CHUNKS[1]}, {"chunk": 3, "text": CHUNKS[3]}],
    "answers": ["the barn"],
    "choices": [],
}
SKIP, STOP, RIGHT, WRONG = write_reply(None, False), write_reply(None, True), r"\boxed{the barn}", r"\boxed{the shop}"
NOTE, LAST_NOTE = write_reply("Tom has it.", False), write_reply("In the barn.", True)
DOCUMENT = {
    "question": "Who?",
    "document": "One two. Ann  did\nit. Three four five.",
    "evidence": "Ann did it",
    "answer": "Ann",
}


@pytest.fixture(scope="module")
def tasks():
    return {level: kit.tasks.memory(level) for level in LEVELS}


def play(task, replies, row=ROW):
    left = iter(replies)
    episode = play_fixed(task, row, lambda env, row: next(left))
    assert not list(left)
    return episode


def expert(env, row):
    return env.expert()


def seen(turn):
    return turn.observation[-1]["content"]


def test_the_advantages_match_a_worked_example_with_episodes_of_unequal_length(tasks):
    exact = play(tasks["medium"], [SKIP, NOTE, SKIP, LAST_NOTE, RIGHT])
    early = play(tasks["medium"], [NOTE, STOP, WRONG])
    late = play(tasks["medium"], [SKIP, NOTE, "junk", NOTE, STOP, RIGHT])
    group = [exact, early, late]
    # Outcome + exit + format.
    assert [episode.reward for episode in group] == [1 + 0 + 1, 0 - 0.75 + 1, 1 - 0.5 + 0]
    assert [[turn.turn_reward for turn in episode.turns] for episode in group] == [
        [1, 1, 1, 1, None],
        [-1, -1, None],
        [1, 1, -1, 1, 1, None],
    ]
    # The mean reward is 11/12, so 0.9 of each episode's advantage is 0.975, -0.6 and -0.375. The mean r_update of
    # those still reading is 1/3, 1/3, 0, 1 and 1; an answer has none, and is no part of any mean.
    expected = [
        [0.975 + 0.2 / 3, 0.975 + 0.2 / 3, 0.975 + 0.1, 0.975, 0.975],
        [-0.6 - 0.4 / 3, -0.6 - 0.4 / 3, -0.6],
        [-0.375 + 0.2 / 3, -0.375 + 0.2 / 3, -0.375 - 0.1, -0.375, -0.375, -0.375],
    ]
    for task in tasks.values():
        found = advantages(group, 3, task.settings["config"]["scale_rewards"], task.settings["alpha"])
        assert found == [pytest.approx(turns) for turns in expected]
    assert advantages(group, 3, "none", 1.0)[1] == pytest.approx([-2 / 3] * 3)


@pytest.mark.parametrize(
    ("reply", "gates"),
    [
        ("<think>a\nb</think>\n<check> yes </check>\n<update> x </update>\n<next>end</next>\n", Gates("x", True)),
        ("<think></think><check>no</check><update>ignored</update><next>continue</next>", Gates(None, False)),
        (write_reply("a </update> b", False), Gates("a </update> b", False)),
        ("<check>no</check><update></update><next>end</next>", None),
        ("<think></think><check>yes|no</check><update></update><next>end</next>", None),
        (STOP + " or rather continue", None),
        (STOP + SKIP, None),
        (STOP[:-3], None),
        ("", None),
    ],
)
def test_a_reply_parses_or_does_not(reply, gates):
    assert parse_reply(reply) == gates


def test_each_turn_shows_one_chunk_and_the_answer_none(tasks):
    *reading, answering = play(tasks["medium"], [SKIP, NOTE, SKIP, LAST_NOTE, RIGHT]).turns
    assert [[chunk for chunk in CHUNKS if chunk in seen(turn)] for turn in reading] == [[c] for c in CHUNKS[:4]]
    assert ["Tom has it." in seen(turn) for turn in reading] == [False, False, True, True]
    assert seen(answering) == "Memory: In the barn.\nQuestion: Where is the key?"


def test_the_memory_is_bounded():
    episode = play(kit.tasks.memory("medium", memory_size=10), [write_reply("x" * 500, True), WRONG])
    assert seen(episode.turns[-1]).count("x") == 10


def test_without_the_exit_gate_the_whole_text_is_read_and_the_exit_is_not_judged():
    episode = play(kit.tasks.memory("medium", exit_gate=False), [STOP] * 5 + [RIGHT])
    assert episode.parts == {"outcome": 1, "exit": 0, "format": 1}


def test_the_rewards_are_settings_and_a_change_is_another_run(tasks):
    task = kit.tasks.memory("medium", rewards={"exit_early": -3, "update_wrong": -2, "format": 0.25})
    episode = play(task, [NOTE, STOP, WRONG])
    assert (episode.reward, episode.turns[0].turn_reward) == (-2.75, -2)
    assert task_identity(task)["environment"] != task_identity(tasks["medium"])["environment"]


@pytest.mark.parametrize("level", LEVELS)
def test_the_expert_earns_everything_and_no_fixed_policy_does_well(tasks, level):
    task = tasks[level]
    for row in task.test[:40]:
        episode = play_fixed(task, row, expert)
        assert (episode.success, episode.reward) == (True, 2)
        assert {turn.turn_reward for turn in episode.turns[:-1]} == {1}
        assert all(piece["text"] in seen(episode.turns[-1]) for piece in row["evidence"])
    for policy in task.baselines.values():
        assert sum(play_fixed(task, row, policy).success for row in task.test) < 0.3 * len(task.test)


@pytest.mark.parametrize(("level", "pieces"), [("easy", 1), ("medium", 2), ("hard", 3)])
def test_the_texts_repeat_hold_their_evidence_once_and_share_no_question(tasks, level, pieces):
    task = tasks[level]
    assert task.test == kit.tasks.memory(level).test != kit.tasks.memory(level, seed=1).test
    for row in task.test:
        assert len({piece["chunk"] for piece in row["evidence"]}) == pieces
        for piece in row["evidence"]:
            assert [n for n, chunk in enumerate(row["chunks"]) if piece["text"] in chunk] == [piece["chunk"]]
    # Neither an answer nor a place to stop can be guessed.
    stops = Counter(row["evidence"][-1]["chunk"] for row in task.test)
    assert sorted(stops) == list(range(pieces - 1, len(task.test[0]["chunks"])))
    assert max(stops.values()) - min(stops.values()) <= 1
    train, dev, test = ({row["question"] for row in rows} for rows in (task.train, task.dev, task.test))
    assert not (train & test or train & dev or dev & test)


def test_the_easy_grammar_offers_each_setting_of_the_gates_and_then_the_choices(tasks):
    task, row = tasks["easy"], tasks["easy"].test[0]
    env = task.env()
    env.reset(row)
    gates = {parse_reply(reply) for reply in task.grammar(env)}
    assert gates == {(memory, end) for memory in (None, row["chunks"][0]) for end in (False, True)}
    env.step(STOP)
    assert task.grammar(env) == row["choices"]


def test_a_text_ten_times_as_long_needs_no_longer_context_and_no_larger_plan(tasks, tiny):
    short, long = tasks["hard"], kit.tasks.memory("hard", test_chunks=120, test_texts=8)

    def longest(task):
        episodes = [play_fixed(task, row, task.baselines["write every chunk"]) for row in task.test[:8]]
        assert all(len(episode.turns) == len(episode.row["chunks"]) + 1 for episode in episodes)
        return max(len(seen(turn)) for episode in episodes for turn in episode.turns)

    assert longest(long) < 1.1 * longest(short)
    assert kit.plan(tiny, task=long).max_tokens < 1.05 * kit.plan(tiny, task=short).max_tokens


def own_row(document=DOCUMENT, **options):
    (row,) = kit.tasks.memory("medium", documents=[document], **options).train
    return row


def test_own_documents_are_cut_at_sentences_and_their_evidence_is_found(tmp_path):
    row = own_row(chunk_size=18)
    assert row["chunks"] == ["One two.", "Ann did it.", "Three four five."]
    assert row["evidence"] == [{"chunk": 1, "text": "Ann did it"}]
    file = tmp_path / "documents.jsonl"
    file.write_text("".join(json.dumps(DOCUMENT | {"question": f"Who, {n}?"}) + "\n" for n in range(20)))
    task = kit.tasks.memory("easy", documents=file, chunk_size=18, test_texts=5)
    assert (len(task.train), len(task.dev), len(task.test)) == (13, 2, 5)
    assert play_fixed(task, task.test[0], expert).reward == 2


def test_evidence_may_span_chunks_and_a_document_may_come_cut():
    assert own_row(chunk_size=7)["evidence"] == [{"chunk": 2, "text": "Ann did"}, {"chunk": 3, "text": "it"}]
    row = own_row(DOCUMENT | {"document": ["a b", "", "c d", "e"], "evidence": ["e", "a"]})
    assert (row["chunks"], [piece["chunk"] for piece in row["evidence"]]) == (["a b", "c d", "e"], [0, 2])


@pytest.mark.parametrize("size", [1, 2, 5, 11, 100])
def test_cutting_loses_nothing_and_keeps_the_size(size):
    text = "Ann did it. 第一句。第二句很长很长。 " + "x" * 23 + ' "So?" End'
    chunks = own_row(DOCUMENT | {"document": text}, chunk_size=size)["chunks"]
    assert all(0 < len(chunk) <= size for chunk in chunks)
    assert "".join(chunks).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "simple"}, "no level 'simple'"),
        ({"rewards": {"exit": 1}}, "no reward 'exit'"),
        ({"rewards": {"format": float("nan")}}, "must be a number"),
        ({"level": "hard", "chunks": 2}, "3 or more"),
        ({"memory_size": 0}, "1 or more"),
        ({"exit_gate": "no"}, "True or False"),
        ({"chunk_size": 100}, "Pass documents="),
        ({"documents": [DOCUMENT], "chunks": 9}, "cut by chunk_size"),
        ({"documents": DOCUMENT}, "a list of dicts"),
        ({"documents": [DOCUMENT, DOCUMENT | {"evidence": " "}]}, 'Row 2 .* no "evidence"'),
        ({"documents": [DOCUMENT | {"evidence": "Bob did it"}]}, "Row 1 .* not in its document"),
        ({"documents": [DOCUMENT | {"choices": ["Bob", "Eve"]}]}, "with its answer in it"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.tasks.memory(**options)


class Played:
    """Stands for a run, with episodes whose figures can be counted by hand."""

    path = "here"

    def __init__(self, episodes):
        self.records = [episode.record() for episode in episodes]

    def episodes(self, name):
        return self.records


def test_the_figures_count_gates_exits_and_chunks(tasks):
    scripts = [
        [SKIP, NOTE, SKIP, LAST_NOTE, RIGHT],
        [NOTE, STOP, WRONG],
        [SKIP, NOTE, NOTE, NOTE, SKIP, RIGHT],
        [STOP, WRONG],
    ]
    run = Played(play(tasks["medium"], script) for script in scripts)
    assert reading_figures(run) == pytest.approx(
        {"accuracy": 2 / 4, "share_read": 12 / 20, "update_precision": 4 / 6, "update_recall": 4 / 5}
        | {"exit_precision": 1 / 3, "exit_recall": 1 / 2, "early": 2 / 4, "exact": 1 / 4, "late": 1 / 4}
    )
    shown = [text.get_text() for text in plot_reading(run, episode=0).axes[-1].texts]
    assert {"Tom has it.", "In the barn.", "Stopped after 4 of 5 chunks."} <= set(shown)
    with pytest.raises(kit.KitError, match="from 0 to 3"):
        plot_reading(run, episode=4)
    with pytest.raises(kit.KitError, match="finished run of that task"):
        plot_reading(Played([]))


def test_a_run_trains_plots_and_exports_in_the_scripts_fields(tiny, tmp_path):
    task = kit.tasks.memory(chunks=2, test_texts=2)
    # The tiny tokenizer spells a reply out letter by letter.
    small = {"group_size": 4, "prompts_per_step": 2, "config": {"max_completion_length": 128}}
    run = kit.train(task, tiny, output_dir=tmp_path / "run", steps=1, log_episodes="all", **small)
    assert kit.Run.open(run.path).task.name == "memory (easy)"
    assert run.metrics[0]["rewards/format"] == 1
    assert plot_reading(run)._repr_png_().startswith(b"\x89PNG")
    lines = [json.loads(line) for line in run.export_episodes(tmp_path / "log.jsonl").read_text().splitlines()]
    assert Counter(Counter(line["group"] for line in lines).values()) == {4: 2}
    for line, episode in zip(lines, run.episodes("train"), strict=True):
        assert line["r_exit"] + line["r_format"] + line["r_outcome"] == episode["reward"]
        assert [turn.get("r_update") for turn in line["turns"]] == [t.get("turn_reward") for t in episode["turns"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_model_learns_to_read_and_to_stop(tmp_path, seed):
    run = kit.train(kit.tasks.memory(), MODEL, output_dir=tmp_path, seed=seed)
    result = run.summary()["held_out"]
    assert result["n"] == 200
    assert result["gain_ci"][0] > 0
    assert result["trained"] >= max(result["base"], result["constant"]) + 0.1
    assert reading_figures(run)["share_read"] <= 0.6
    to_the_end = run.evaluate(task=kit.tasks.memory(exit_gate=False))["held_out"]
    assert result["trained"] >= to_the_end["trained"] - 0.03
    longer = run.evaluate(task=kit.tasks.memory(test_chunks=80, test_texts=80))["held_out"]
    assert longer["trained"] >= result["trained"] - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_model_learns_from_the_log_of_its_untrained_self(tmp_path, seed):
    one_step = {"steps": 1, "prompts_per_step": 120, "log_episodes": "all"}
    run = kit.train(kit.tasks.memory(), MODEL, output_dir=tmp_path / "run", seed=seed, **one_step)
    recipe = {"batch_size": 128, "lora_rank": 16, "learning_rate": 4e-4, "clip": 0.8, "format_weight": 0.1}
    log = run.export_episodes(tmp_path / "log.jsonl")
    result = kit.train_from_logs(log, MODEL, output_dir=tmp_path / "out", seed=seed, **recipe)
    assert result["logprob_change"]["worse"] < min(0, result["logprob_change"]["better"]) - 0.2
    policy = run._policy()
    policy.load_adapter(result["checkpoint_path"])
    accuracy = evaluation.mean_of(evaluation.score(policy, run.task, run.task.test, "Test"))
    assert accuracy >= run.summary()["held_out"]["base"] + 0.1
