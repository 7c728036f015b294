import json
import random
import re
import time

import pytest
import torch

import kit
from kit.data import STAGE
from kit.envs.task import always
from kit.training import budget
from kit.training.symptoms import symptoms
from tests.tiny import Echo, adapter_of, echo_task, letter_task, right_letter, tiny_model

LEARN = {"steps": 40, "choice_entropy": 0.3, "prompts_per_step": 8, "config": {"learning_rate": 5e-3}}


def test_it_learns_and_then_needs_no_grammar(tiny, tmp_path):
    run = kit.train(letter_task(300, test=100), tiny, output_dir=tmp_path, **LEARN)
    result = run.summary()["held_out"]
    assert result["trained"] >= 0.95
    assert result["base"] <= 0.7
    assert result["constant"] <= 0.6
    assert result["gain_ci"][0] > 0.15
    assert result["without_grammar"]["trained"] >= 0.9
    assert [row["step"] for row in run.metrics] == list(range(1, 41))
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-3
    again = kit.Run.open(tmp_path).evaluate(samples=4, by="answer")
    assert again["held_out"]["trained"] == result["trained"]
    assert again["pass_at"]["trained"]["1"] > again["pass_at"]["base"]["1"]
    assert sum(own["n"] for own in again["slices"].values()) == 100
    assert "after (succeeds)" in run.side_by_side()


def test_with_the_rewards_shuffled_it_learns_nothing(tiny, tmp_path):
    def shuffled(completions, answer):
        values = list(map(right_letter, completions, answer))
        return random.Random(str(completions)).sample(values, len(values))

    task = letter_task(300, test=100, rewards=[shuffled], success=right_letter, dev=0)
    assert kit.train(task, tiny, output_dir=tmp_path, check=False, **LEARN).summary()["held_out"]["trained"] < 0.8


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma2"])
def test_any_architecture_trains_on_conversations(model_of, tmp_path, family):
    run = kit.train(
        echo_task(), model_of(family), output_dir=tmp_path, steps=2, config={"beta": 0.1, "warmup_steps": 0}
    )
    assert all(weight.any() for name, weight in adapter_of(run).items() if "lora_B" in name)
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-3
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert run.metrics[1]["kl"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "fast_path"), [("qwen2", True), ("llama", False), ("phi3", False)])
def test_both_paths_train_through_unsloth_in_4_bit_float16(tmp_path, family, fast_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
    options = {"dtype": "float16", "load_in_4bit": True, "fast_path": fast_path, "gradient_checkpointing": True}
    config = {"beta": 0.1, "warmup_steps": 0}
    model = tiny_model(tmp_path / "model", family, **sizes)
    run = kit.train(echo_task(), model, output_dir=tmp_path / "run", steps=5, config=config, **options)
    assert all(weight.any() for name, weight in adapter_of(run).items() if "lora_B" in name)
    assert max(row["sampler_gap"] for row in run.metrics) < 0.05
    assert run.evaluate()["held_out"]["n"] == 4


def test_a_whole_grpo_config_is_taken_as_it_is(tiny, tmp_path):
    from trl import GRPOConfig

    sizes = {"num_generations": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=2, max_completion_length=3, **sizes)
    before, batches = config.to_dict(), []

    def length(completion_ids):
        batches.append(list(map(len, completion_ids)))
        return [float(sum(ids) % 7) for ids in completion_ids]

    task = letter_task(rewards=[length], grammar=None, test=0, dev=0, settings={"config": {"beta": 0.5}})
    run = kit.train(task, tiny, config=config, check=False)
    assert run.path == tmp_path
    assert [len(batch) for batch in batches] == [6, 6]
    assert max(map(max, batches)) == 3
    assert run.metrics[0]["learning_rate"] == config.learning_rate
    assert "kl" not in run.metrics[0]
    assert config.to_dict() == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"use_liger_kernel": True}}, 'cannot honour the config\'s "use_liger_kernel"'),
        ({"config": {"repetition_penalty": 1.2}}, '"repetition_penalty"'),
        ({"config": {"reward_weights": [2.0]}}, '"reward_weights"'),
        ({"config": {"learning_rat": 1}}, 'Did you mean "learning_rate"'),
        ({"config": {"loss_type": "ppo"}}, "loss_type"),
        ({"config": {"temperature": 0}}, "temperature"),
        ({"config": {"num_generations": 1}}, "2 or more"),
        ({"config": {"beta": "0.1"}}, "Give a number"),
        ({"config": {"num_generations": 16}, "group_size": 4}, "Give one"),
        ({"lora_rnk": 8}, 'Did you mean "lora_rank"'),
        ({"learning_rate": 1e-4}, 'config={"learning_rate"'),
        ({"steps": 0}, "steps must be a whole number, above zero"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, options, cause):
    with pytest.raises(kit.KitError, match=cause):
        kit.train(letter_task(), tiny, output_dir=tmp_path, **options)


def test_all_that_is_wrong_with_a_call_is_told_at_once(tiny):
    with pytest.raises(kit.KitError) as refusal:
        kit.train(letter_task(), tiny, steps=0, lora_rnk=8, alpha=2, config={"betta": 1, "loss_type": "ppo"})
    assert len(str(refusal.value).splitlines()) == 5
    assert all(name in str(refusal.value) for name in ("steps", "lora_rnk", "alpha", "betta", "loss_type"))


def test_a_curriculum_is_taken_in_order_to_its_end(tiny, tmp_path):
    rows = kit.load_rows([{"prompt": f"q{n}", "level": n % 3} for n in range(300)], curriculum="level")
    stages = []

    def reward(completions, **columns):
        stages.extend(columns[STAGE])
        return [len(text) for text in completions]

    task = kit.Task(rows, reward, test=0, dev=0, max_new_tokens=3)
    kit.train(task, tiny, output_dir=tmp_path, steps=3, check=False)
    assert stages == sorted(stages)
    assert len(set(stages)) == 3


@pytest.mark.parametrize("peak", [1, 3])
def test_the_adapter_is_the_one_that_did_best_on_dev_even_the_start(tiny, tmp_path, monkeypatch, peak):
    score, seen = kit.training.evaluation.score, []

    def dev_peaks_early(policy, task, rows, label, **options):
        records = score(policy, task, rows, label, **options)
        if label != "Dev":
            return records
        seen.append(policy.weights())
        return [record | {"success": len(seen) == peak} for record in records]

    monkeypatch.setattr(kit.training.evaluation, "score", dev_peaks_early)
    run = kit.train(letter_task(dev=30), tiny, output_dir=tmp_path, steps=6, config={"eval_steps": 2})
    assert (len(seen), run.summary()["adapter_step"], run.summary()["steps"]) == (4, 2 * (peak - 1), 6)
    assert ("seem to have done harm" in str(run)) == (peak < 4)
    best = seen[peak - 1]
    torch.testing.assert_close(adapter_of(run), {name.replace(".default", ""): w for name, w in best.items()})


@pytest.fixture
def timed_task(monkeypatch):
    """Only its reward moves the clock, so a busy machine changes nothing."""
    waits = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(waits))

    def slow(completions, answer):
        waits.append(0.5)
        return list(map(right_letter, completions, answer))

    return letter_task(rewards=[slow], baselines={})


def test_minutes_fits_the_whole_run_and_its_schedule(tiny, tmp_path, timed_task):
    run = kit.train(timed_task, tiny, output_dir=tmp_path / "run", minutes=0.5, check=False)
    assert 10 < time.perf_counter() <= 30
    assert 3 < run.summary()["steps"] <= json.loads((run.path / "run.json").read_text())["total_steps"]


def test_too_few_minutes_are_refused_after_one_trial_and_the_folder_can_be_used_again(
    tiny, tmp_path, timed_task, monkeypatch
):
    trials, try_a_step = [], budget.try_a_step
    monkeypatch.setattr(budget, "try_a_step", lambda *args: trials.append(args) or try_a_step(*args))
    with pytest.raises(kit.KitError, match="leave no time to train"):
        kit.train(timed_task, tiny, output_dir=tmp_path, minutes=0.01, check=False)
    assert len(trials) == 1
    assert kit.Run.open(tmp_path).summary()["status"] == "stopped"
    assert not (tmp_path / "evals").exists()
    assert kit.train(timed_task, tiny, output_dir=tmp_path, minutes=1, steps=1, check=False).summary()["steps"] == 1
    assert len(trials) == 3


@pytest.mark.parametrize(("minutes", "level"), [(0.02, "warning"), (5, "ok")])
def test_the_preflight_holds_the_minutes_against_its_trial_step(tiny, timed_task, capsys, minutes, level):
    findings = kit.check(timed_task, tiny, minutes=minutes).findings
    assert [finding.level for finding in findings if finding.topic == "cost"] == [level]
    assert "Trying a step" in capsys.readouterr().err


HEALTHY = {
    "reward": 0.3,
    "success": 0.3,
    "frac_reward_zero_std": 0.2,
    "distinct_replies": 9,
    "length": 50,
    "cut_off": 0,
}


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({"reward": 0.8, "success": 0.8}, set()),
        ({"frac_reward_zero_std": 1.0}, {"no spread"}),
        ({"frac_reward_zero_std": 0.97, "success": 0.97}, set()),
        ({"success": 0.0}, {"no success"}),
        ({"success": 0.0, "frac_reward_zero_std": 1.0, "guided": 3}, set()),
        ({"distinct_replies": 1}, {"collapse"}),
        ({"length": 200, "cut_off": 0.6}, {"runaway length"}),
        ({"reward": 0.9, "rewards/tags": 0.6}, {"reward without success"}),
    ],
)
def test_each_symptom_raises_its_own_warning(later, expected):
    assert set(symptoms([HEALTHY] * 20 + [HEALTHY | later] * 10)) == expected


def test_a_warning_is_given_once_during_training(tiny, tmp_path, capsys):
    kit.train(letter_task(rewards=lambda completion: 0.0), tiny, output_dir=tmp_path, steps=12, check=False)
    assert capsys.readouterr().err.count("Nearly every group scores alike") == 1


def test_a_run_that_teaches_nothing_ends_early_with_the_next_thing_to_try(tiny, tmp_path, capsys):
    task = letter_task(rewards=lambda completion: 0.0)
    run = kit.train(task, tiny, output_dir=tmp_path, steps=100, patience=5, check=False)
    assert (run.summary()["status"], run.summary()["steps"]) == ("finished", 5)
    assert re.search("the last 5 taught nothing.*demonstrations=", capsys.readouterr().err)


def test_minutes_that_the_preflight_uses_up_are_not_blamed_on_a_reward_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr("kit.training.preflight.trial.try_a_step", lambda *_: time.sleep(60))
    with pytest.raises(kit.KitError, match="during the preflight"):
        kit.train(letter_task(), tiny, output_dir=tmp_path, minutes=0.0001)


def test_a_reward_that_hangs_does_not_outlast_the_minutes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(budget, "OVERRUN", 0.005)

    def hangs(completion, trainer_state):
        time.sleep(600 * (trainer_state.global_step == 2))
        return len(completion)

    with pytest.raises(kit.KitError, match="may hang"):
        kit.train(letter_task(rewards=hangs), tiny, output_dir=tmp_path, steps=5, minutes=20, check=False)
    assert kit.Run.open(tmp_path).summary()["steps"] == 2


def test_a_fixed_policy_that_met_an_outage_has_no_rate():
    class Down(Echo):
        def step(self, reply):
            if reply == "unlucky":
                raise kit.EnvUnavailable
            return super().step(reply)

    def constant(*replies):
        task = echo_task(env=Down, baselines=always(replies))
        return kit.training.evaluation._best_fixed_policy(task, [], "success")[1]

    assert (constant("unlucky"), constant("unlucky", "123")) == (None, 0.0)
