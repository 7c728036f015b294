"""Training from logs moves the model the right way, and an exported run reads back as it was played."""

import json
import math
from pathlib import Path

import pytest
import torch
from PIL import Image

import kit
from kit.app.cli import main
from kit.core.images import with_image
from kit.engine.policy import Policy
from kit.store.logs import export_episodes, read_log
from kit.training import evaluation
from kit.training.offline.learning import MOST_RATIO, Student, clipped_loss
from kit.training.offline.samples import sample_of
from tests.tiny import echo_task, letter_task

IDS = ("prompt_ids", "response_ids", "logprobs", "allowed")


def fresh(model, **options):
    return Policy(kit.plan(model, kit.Hardware("CPU"), **options))


@pytest.fixture(scope="module")
def untrained(tiny):
    return fresh(tiny)


@pytest.fixture(scope="module")
def letters(tiny, tmp_path_factory):
    """A run of one step, whose episodes the untrained model played."""
    sizes = {"group_size": 8, "prompts_per_step": 24, "check": False}
    return kit.train(
        letter_task(), tiny, output_dir=tmp_path_factory.mktemp("run"), steps=1, log_episodes="all", **sizes
    )


def samples_of(policy, file):
    return [sample_of(policy, trajectory, [1.0] * len(trajectory.turns)) for trajectory in read_log(file)]


def logprobs(policy, samples):
    return Student(policy, 1, 1.0, 0.2, 0.0, 0.0).logprobs(samples)


def write(file, lines):
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return file


def yes_or_no(file, **fields):
    """As the GRU-Mem script's logs are, with text: "yes" pays and "no" does not."""
    lines = [
        {"trajectory_id": f"{n}{reply}", "r_exit": 0, "r_format": 1, "r_outcome": int(reply == "yes")}
        | {"turns": [{"prompt": f"Say {n}", "response": reply, "r_update": 1} | fields]}
        for n in range(3)
        for reply in ("yes", "no")
    ]
    return write(file, lines)


@pytest.mark.parametrize(
    ("ratio", "advantage", "pull"),
    [(1, 2, 2), (1, -2, -2), (0.5, 1, 0.5), (1.3, 1, 0), (0.7, -1, 0), (2, -1, -2), (1e30, -1, -MOST_RATIO)],
)
def test_a_token_is_pulled_by_its_advantage_until_the_clip(ratio, advantage, pull):
    logprob = torch.tensor(-1.0, requires_grad=True)
    clipped_loss(logprob, torch.tensor(-1 - math.log(ratio)), torch.tensor(float(advantage)), 0.2, 0).backward()
    assert -logprob.grad.item() == pytest.approx(pull, abs=1e-5)


@pytest.mark.parametrize(("ratio", "pull"), [(1, 0), (1e-9, 0.3), (2, -0.3)])
def test_the_kl_term_recovers_a_token_however_unlikely_it_has_become(ratio, pull):
    logprob = torch.tensor(-1 + math.log(ratio), requires_grad=True)
    clipped_loss(logprob, torch.tensor(-1.0), torch.tensor(0.0), 0.2, 0.3).backward()
    assert -logprob.grad.item() == pytest.approx(pull, abs=1e-5)


def test_the_command_takes_the_scripts_flags_and_moves_each_reply_the_right_way(tiny, tmp_path, capsys):
    log, out = yes_or_no(tmp_path / "log.jsonl"), tmp_path / "out"
    (out / "memory-v1").mkdir(parents=True)
    flags = f"--corpus-path {log} --output-dir {out} --model {tiny} --num-epochs 2 --batch-size 4 --lora-rank 4"
    assert main(["train-logs", *flags.split(), "--learning-rate", "1e-3"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["steps_trained"], result["epochs"], result["checkpoint_path"]) == (4, 2, str(out / "memory-v3"))
    assert result["final_loss"] < 0
    assert not list((out / "memory-v1").iterdir())
    for version in ("memory-v2", "memory-v3"):
        assert json.loads((out / version / "adapter/adapter_config.json").read_text())["r"] == 4
        assert (out / version / "tokenizer/tokenizer.json").exists()
    policy = fresh(tiny, lora_rank=4)
    samples = samples_of(policy, log)
    before = logprobs(policy, samples)
    policy.load_adapter(result["checkpoint_path"])
    moves = [sum(new) - sum(old) for old, new in zip(before, logprobs(policy, samples), strict=True)]
    assert min(moves[::2]) > 0 > max(moves[1::2])
    assert result["logprob_change"] == pytest.approx(
        {"better": sum(moves[::2]) / 3, "worse": sum(moves[1::2]) / 3}, abs=1e-3
    )


def test_logged_logprobs_are_what_the_clip_holds_to(tiny, untrained, tmp_path):
    """Each reply is already far beyond its writer's probability, in the direction that its reward asks for."""
    lines = [json.loads(line) for line in yes_or_no(tmp_path / "log.jsonl").read_text().splitlines()]
    for line, own in zip(lines, logprobs(untrained, samples_of(untrained, tmp_path / "log.jsonl")), strict=True):
        line["turns"][0]["logprobs"] = [value + (-1 if line["r_outcome"] else 1) for value in own]
    result = kit.train_from_logs(write(tmp_path / "log.jsonl", lines), tiny, output_dir=tmp_path, num_epochs=1, beta=0)
    assert result["logprob_change"] == {"better": 0, "worse": 0}


def test_an_exported_log_scores_as_it_was_sampled_and_teaches_the_task(letters, tiny, untrained, tmp_path):
    log = letters.export_episodes(tmp_path / "log.jsonl")
    samples = samples_of(untrained, log)
    assert len(samples) == 8 * 24
    for sample, own in zip(samples, logprobs(untrained, samples), strict=True):
        assert own == pytest.approx(sample.anchors, abs=1e-3)
    options = {"num_epochs": 4, "batch_size": 32, "lora_rank": 16, "learning_rate": 2e-3, "format_weight": 0}
    result = kit.train_from_logs(log, tiny, output_dir=tmp_path / "out", **options)
    assert result["logprob_change"]["better"] > 0 > result["logprob_change"]["worse"]
    policy = fresh(tiny)
    policy.load_adapter(result["checkpoint_path"])
    accuracy = evaluation.mean_of(evaluation.score(policy, letters.task, letters.task.test, "Test"))
    assert accuracy >= 0.9 > 0.7 >= letters.summary()["held_out"]["base"]


def test_any_run_exports_and_its_conversations_are_rebuilt_from_their_text(tiny, untrained, tmp_path):
    task = echo_task(grammar=["yes", "no", "12"])
    run = kit.train(
        task,
        tiny,
        output_dir=tmp_path / "run",
        steps=1,
        log_episodes="all",
        check=False,
        prompts_per_step=6,
        group_size=2,
    )
    lines = [json.loads(line) for line in run.export_episodes(tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["reward"] for line in lines] == [episode["reward"] for episode in run.episodes()]
    assert {bool(turn.get("continues")) for line in lines for turn in line["turns"][1:]} == {True, False}
    bare = [line | {"turns": [{k: v for k, v in t.items() if k not in IDS} for t in line["turns"]]} for line in lines]
    for line, sample in zip(lines, samples_of(untrained, write(tmp_path / "bare.jsonl", bare)), strict=True):
        rebuilt = [(turn.context, turn.tokens) for turn in sample.episode.turns]
        assert rebuilt == [(turn["prompt_ids"], turn["response_ids"]) for turn in line["turns"]]


def test_pictures_and_replies_that_pause_score_as_they_were_sampled(tiny_vision, tmp_path):
    class Look:
        def reset(self, row):
            self.left = 3
            return with_image("Say", Image.new("RGB", (64, 64), row["colour"]))

        def step(self, reply):
            self.left -= 1
            return kit.Step("More.", len(reply), not self.left, False)

    rows = [{"colour": "red"}, {"colour": "blue"}]
    task = kit.Task(rows, env=Look, images=1, max_new_tokens=12, stop=list("aeiost"), test=0, dev=0)
    sizes = {"group_size": 2, "prompts_per_step": 2, "check": False}
    run = kit.train(task, tiny_vision, output_dir=tmp_path / "run", steps=1, log_episodes="all", **sizes)
    policy = fresh(tiny_vision, task=task)
    samples = samples_of(policy, run.export_episodes(tmp_path / "log.jsonl"))
    assert any(turn.paused for sample in samples for turn in sample.episode.turns[:-1])
    for sample, own in zip(samples, logprobs(policy, samples), strict=True):
        assert own == pytest.approx(sample.anchors, abs=1e-3)
    result = kit.train_from_logs(tmp_path / "log.jsonl", tiny_vision, output_dir=tmp_path / "out", num_epochs=1)
    assert result["steps_trained"] == 1


@pytest.mark.parametrize("ids", [[40, 41], [40, 99999]])
def test_another_tokenizers_ids_and_logprobs_are_set_aside(untrained, tmp_path, ids):
    log = yes_or_no(tmp_path / "log.jsonl", prompt_ids=[5], response_ids=ids, logprobs=[-1, -1])
    sample = samples_of(untrained, log)[0]
    assert untrained.chat.text(sample.episode.turns[0].tokens) == "yes"
    assert sample.episode.turns[0].context == untrained.chat.context("Say 0")
    assert all(map(math.isnan, sample.anchors))


def test_a_turn_beyond_the_context_is_refused_and_never_cut(untrained, tmp_path):
    with pytest.raises(kit.KitError, match=r"line 1, turn 1 has \d+ tokens"):
        samples_of(untrained, yes_or_no(tmp_path / "log.jsonl", prompt="q " * 3000))


def test_an_export_replaces_an_earlier_one_and_none_of_the_runs_own_files(letters):
    first = export_episodes(letters.path, letters.path / "log.jsonl").read_text()
    assert export_episodes(letters.path, letters.path / "log.jsonl").read_text() == first
    for own in ("episodes.jsonl", "adapter"):
        with pytest.raises(kit.KitError, match="Name a new file"):
            export_episodes(letters.path, Path(letters.path, own))
