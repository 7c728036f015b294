"""The kit's loop beside stock TRL's. These fail when the private methods that it relies on change."""

import inspect
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from kit.core.episodes import Episode, Turn
from kit.envs.openings import HeldOutOpenings
from kit.envs.rollouts import roll_out
from kit.training import trl_options
from kit.training.advantages import advantages
from kit.training.config import Config
from kit.training.hooks import Hooks
from kit.training.loop import Loop
from kit.training.progress import Progress
from kit.training.stock import GRPOTrainer
from tests.tiny import echo_task, letter_task, tiny_policy

BATCH = {"num_generations": 4, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
STEPS = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.05, "warmup_steps": 0, "logging_steps": 1}
MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
VLLM = {"use_vllm": True, "vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.3}


class Record(TrainerCallback):
    def __init__(self, policy):
        self.policy, self.losses, self.gradients = policy, [], []

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in self.policy.trainable.values()]))

    def on_log(self, *_, logs, **__):
        self.losses += [logs["loss"]] if "loss" in logs else []


def args_for(policy, options, longest=12, processes=1):
    return trl_options.build(BATCH | STEPS | options, policy.plan, longest, processes)


def loop_on(policy, episodes, args, **options):
    """The kit's own loop, with these episodes in every batch."""
    task, record = echo_task(dev=0), Record(policy)
    config = Config(task=task, plan=policy.plan, trl=args, **{"format_weight": 0.0, "guidance": False} | options)
    log = mock.Mock(step=lambda row, *_: record.losses.append(row["loss"]), history=[])
    progress = Progress(args.max_steps, policy.weights() if args.beta else None)
    loop = Loop(config, policy, progress, log, Hooks(), HeldOutOpenings(task, []))
    loop.collect, loop.save = lambda number: episodes, lambda: None
    loop.prompts.adapts = False
    loop.optimiser.optimizer.register_step_pre_hook(lambda *_: record.on_pre_optimizer_step())
    loop.run()
    return record


def conversations(policy):
    """Two groups of two-turn episodes, of unequal lengths."""
    task = echo_task()
    rows = [row for row in task.train if row["turns"] == 2][:2]
    episodes = roll_out(policy, task, [row for row in rows for _ in range(4)], policy.decoding(6), "seed")
    for index, episode in enumerate(episodes):
        last = episode.turns[-1]
        last.tokens, last.logprobs, last.masks = (
            own[: 2 + index % 4] for own in (last.tokens, last.logprobs, last.masks)
        )
    return episodes


def stock_trl(policy, episodes, args, folder):
    def rollout(prompts, trainer):
        starts = [episode.turns[0].context for episode in episodes]
        replies, masks, sampled = [], [], []
        for episode in episodes:
            first, last = episode.turns
            replies.append((last.context + last.tokens)[len(first.context) :])
            between = len(replies[-1]) - len(first.tokens) - len(last.tokens)
            masks.append([1] * len(first.tokens) + [0] * between + [1] * len(last.tokens))
            sampled.append(first.logprobs + [0.0] * between + last.logprobs)
        return {"prompt_ids": starts, "completion_ids": replies, "logprobs": sampled, "env_mask": masks}

    record = Record(policy)
    use_vllm, args.use_vllm, args.gradient_checkpointing = args.use_vllm, False, False
    args.output_dir, args.save_strategy, args.disable_dropout = str(folder), "no", True
    trainer = GRPOTrainer(
        model=policy.model,
        processing_class=policy.tokenizer,
        args=args,
        reward_funcs=lambda **_: [episode.reward for episode in episodes],
        train_dataset=Dataset.from_dict({"prompt": ["a", "b"]}),
        rollout_func=rollout,
        callbacks=[record],
    )
    trainer.use_vllm, trainer._last_loaded_step = use_vllm, -1
    trainer.vllm_generation = SimpleNamespace(sync_weights=lambda: None)
    trainer.train()
    return record


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} for name in ("dapo", "grpo", "dr_grpo", "bnpo", "sapo", "vespo")),
        {"loss_type": "cispo", "temperature": 0.7, "scale_rewards": "batch"},
        {"scale_rewards": "none", "entropy_coef": 0.1, "top_entropy_quantile": 0.5},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2, "max_steps": 3},
        {"loss_type": "luspo", "off_policy_mask_threshold": 0.01, "weight_decay": 0.1, "max_steps": 2},
        {"num_iterations": 3, "max_steps": 3, "beta": 0.3, "epsilon": 0.02},
        {"num_iterations": 2, "max_steps": 2, "loss_type": "grpo", "importance_sampling_level": "sequence"},
        *(VLLM | {"vllm_importance_sampling_mode": mode} for mode in MODES),
        VLLM | {"vllm_importance_sampling_mode": "token_truncate", "num_iterations": 2, "max_steps": 2},
    ],
    ids=str,
)
def test_loss_and_gradient_equal_stock_trls_on_the_same_batch(tiny, tmp_path, options):
    policy = tiny_policy(tiny, pack_tokens=100)
    episodes = conversations(policy)
    # A sampler so far off that some ratios pass each bound.
    noise = random.Random(0)
    for turn in (turn for episode in episodes for turn in episode.turns):
        turn.logprobs = [logprob + noise.gauss(0, 0.2) for logprob in turn.logprobs]
    ours = loop_on(policy, episodes, args_for(policy, options))
    theirs = stock_trl(tiny_policy(tiny), episodes, args_for(policy, options), tmp_path)
    assert len(ours.losses) == options.get("max_steps", 1)
    assert ours.losses == pytest.approx(theirs.losses, abs=2e-4)
    for mine, stock in zip(ours.gradients, theirs.gradients, strict=True):
        assert stock.norm() > 0
        assert (mine - stock).norm() / stock.norm() < 1e-3


def test_trls_private_methods_are_as_the_loss_expects():
    loss = inspect.getsource(GRPOTrainer._compute_loss)
    assert "per_token_logps, entropies, aux_loss = self._get_per_token_logps_and_entropies(" in loss
    assert all(name in loss for name in ("_entropy_bonus_enabled", "_last_world_entropy", "_metrics"))


def test_a_lost_episode_is_no_part_of_its_group():
    episodes = [Episode({}, [Turn("", "", reward=reward)]) for reward in (1.0, 3.0, -50.0, 2.0, 2.0, 2.0)]
    episodes[2].lost = "outage"
    assert advantages(episodes, 3, "none") == [[-1], [1], [0], [0], [0], [0]]


def tied_episodes(policy):
    task = letter_task(rewards=lambda completion: 0.0)
    return roll_out(policy, task, task.train[:1] * 8, policy.decoding(30, ["Say: yes", "Say: no"]), "seed")


@pytest.mark.parametrize(("term", "column"), [("choice_entropy", "entropies"), ("format_weight", "format_nll")])
def test_the_kits_own_terms_pull_the_right_way(tiny, term, column):
    policy = tiny_policy(tiny)
    episodes = tied_episodes(policy)

    def total():
        return getattr(policy.learner.score(episodes, [[True] * 30] * 8), column).sum().item()

    before = total()
    loop_on(policy, episodes, args_for(policy, {"learning_rate": 0.01}), **{term: 1.0})
    assert total() > before if term == "choice_entropy" else total() < before


def test_the_choice_bonus_revives_an_option_that_is_never_sampled(tiny):
    policy = tiny_policy(tiny)
    task, decoding = letter_task(rewards=lambda completion: 0.0), policy.decoding(4, ["yes", "no"], temperature=0.003)
    episodes = roll_out(policy, task, task.train[:1] * 8, decoding, "seed")
    assert episodes[0].turns[0].logprobs[0] == 0
    record = loop_on(policy, episodes, args_for(policy, {"temperature": 0.003}), choice_entropy=0.5)
    assert record.gradients[0].norm() > 0.5


def test_groups_with_no_spread_cost_no_forward_pass(tiny, monkeypatch):
    policy = tiny_policy(tiny)
    episodes = tied_episodes(policy)
    monkeypatch.setattr(policy.learner, "forward", None)
    record = loop_on(policy, episodes, args_for(policy, {}))
    assert not record.gradients[0].any()
