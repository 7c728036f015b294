"""Hooks, the temperature schedule, turn rewards and going on from an adapter, each through `kit.train`."""

import pytest
import torch

import kit
from kit.core.episodes import Episode, Turn
from tests.tiny import adapter_of, echo_task, letter_task, tiny_policy

QUICK = {"check": False, "group_size": 3, "prompts_per_step": 2}


def test_the_hooks_see_real_data_and_a_step_has_the_group_size_of_rollouts_a_prompt(tiny, tmp_path):
    seen = {"loaded": [], "before": [], "rollouts": [], "steps": []}

    class Hooks:
        def on_model_loaded(self, model, processor):
            seen["loaded"].append((isinstance(model, torch.nn.Module), callable(processor)))

        def on_before_collect(self, task_id, env):
            seen["before"].append((task_id, type(env).__name__))

        def on_rollout_complete(self, rollout, index):
            seen["rollouts"].append((rollout.row["id"], index))

    task = echo_task()
    for number, row in enumerate(task.train):
        row["id"] = number
    hooks = [Hooks(), {"on_step_complete": lambda *arguments: seen["steps"].append(arguments)}]
    run = kit.train(task, tiny, output_dir=tmp_path, steps=2, hooks=hooks, **QUICK)
    assert seen["loaded"] == [(True, True)]
    assert [index for _, index in seen["rollouts"]] == [0, 1, 2] * 4
    assert len({number for number, _ in seen["rollouts"]}) == 4
    assert seen["before"] == [(number, "Echo") for number, _ in seen["rollouts"]]
    for (step, rollouts, metrics), logged in zip(seen["steps"], run.metrics, strict=True):
        assert (step, len(rollouts), metrics) == (logged["step"], 6, logged)
        assert sum(rollout.reward for rollout in rollouts) / 6 == pytest.approx(logged["reward"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": {"on_step_completed": print}}, 'Did you mean "on_step_complete"'),
        ({"hooks": print}, "functions by name"),
        ({"temperature_schedule": [(5, 1.0), (2, 0.5)]}, "rising steps"),
        ({"alpha": 1.5}, "from 0 to 1"),
        ({"adapter": "/no/such/adapter"}, "has no adapter_config.json"),
    ],
)
def test_bad_options_are_refused(tiny, tmp_path, options, message):
    with pytest.raises(kit.KitError, match=message):
        kit.train(echo_task(), tiny, output_dir=tmp_path, **options)


def test_the_temperature_schedule_reaches_sampler_and_learner(tiny, tmp_path):
    run = kit.train(echo_task(), tiny, output_dir=tmp_path, steps=5, temperature_schedule=[(1, 2.0), (3, 0.1)], **QUICK)
    assert [row["temperature"] for row in run.metrics] == pytest.approx([2, 2, 1.05, 0.1, 0.1])
    assert run.metrics[0]["entropy"] > 2 * run.metrics[-1]["entropy"]
    assert max(row.get("sampler_gap") or 0 for row in run.metrics) < 1e-3


class PaidByTheTurn:
    """Every episode earns the same, so only the turns' own rewards can teach."""

    def reset(self, row):
        self.wanted = ["yes", "no"]
        return [{"role": "user", "content": "AAAA"}]

    def step(self, reply):
        right = reply == self.wanted.pop(0)
        self.all_right = getattr(self, "all_right", True) and right
        return kit.Step([{"role": "user", "content": "BBBB"}], 0.0, not self.wanted, self.all_right, turn_reward=right)


def test_turn_rewards_teach_each_turn_its_own_reply_unless_alpha_is_one(tiny, tmp_path):
    task = kit.Task([{"n": n} for n in range(9)], env=PaidByTheTurn, grammar=["yes", "no"], max_new_tokens=4, test=1)
    options = {"check": False, "format_weight": 0, "config": {"learning_rate": 1e-2, "warmup_steps": 0}}
    blended = kit.train(task, tiny, output_dir=tmp_path / "blended", steps=10, **options)
    assert blended.metrics[0]["success"] < 0.5 < 0.9 < blended.metrics[-1]["success"]
    assert kit.train(task, tiny, output_dir=tmp_path / "one", steps=1, alpha=1, **options).metrics[0]["grad_norm"] == 0


def test_another_trainers_adapter_is_the_starting_policy_and_the_kl_reference(tiny, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(
        r=4, lora_alpha=5, use_rslora=True, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny, dtype="float32"), config)
    theirs.save_pretrained(tmp_path / "theirs")
    policy, ids = tiny_policy(tiny, lora_rank=4), list(range(10, 20))
    policy.load_adapter(tmp_path / "theirs")
    episode = Episode({}, [Turn("", "", ids[:1], ids[1:], masks=[None] * 9)])
    expected = theirs(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(9), ids[1:]]
    torch.testing.assert_close(policy.learner.score([episode], [[True] * 9]).logprobs[0], expected, atol=1e-4, rtol=0)

    options = {"adapter": tmp_path / "theirs", "steps": 2, "config": {"beta": 0.1, "warmup_steps": 0}, "check": False}
    run = kit.train(letter_task(), output_dir=tmp_path / "run", **options)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    moved = adapter_of(run)[name] - theirs.state_dict()[name.replace("A.", "A.default.")]
    assert 0 < moved.abs().max() < 1e-2
    with pytest.raises(kit.KitError, match="it is of rank 4"):
        kit.train(letter_task(), output_dir=tmp_path / "other", lora_rank=8, **options)
