"""Checks that need the model: one batch is played and differentiated, and the weights are left alone."""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import torch

from kit.core.episodes import Episode
from kit.core.errors import say
from kit.core.hardware import GIB
from kit.engine.planning import Plan
from kit.engine.policy import Policy
from kit.training.advantages import groups_of, spread
from kit.training.config import Config
from kit.training.loop import sample_groups
from kit.training.loss import per_token
from kit.training.metrics import describe, free_in
from kit.training.optimiser import backward
from kit.training.preflight.findings import Finding

# How many groups must all score alike before the run is stopped.
GROUPS_TO_CONDEMN = 16
PROMPTS_MEASURED = 2000
FEW_STEPS = 10


def check_by_trial(config: Config, policy: Policy) -> Iterator[Finding]:
    yield from _prompt_lengths(config, policy)
    longest = config.task.max_new_tokens
    say(f"Trying a step: {config.prompts * config.group_size} episodes, with replies of up to {longest} tokens.")
    episodes, seconds = _try_a_step(config, policy, 0)
    for attempt in range(1, -(-GROUPS_TO_CONDEMN // config.prompts)):
        if any(map(spread, groups_of(episodes, config.group_size))):
            break
        say(f"No group of {len(episodes) // config.group_size} differs in reward yet. Trying more.")
        episodes += _sample(config, policy, attempt)
    lost = Counter(episode.lost for episode in episodes if episode.lost)
    if lost:
        yield Finding(
            "stop" if lost.total() == len(episodes) else "warning",
            "outage",
            f"{lost.total()} of {len(episodes)} episodes could not be scored: {lost.most_common(1)[0][0]}.",
        )
    if lost.total() == len(episodes):
        return
    figures = describe(episodes, config.group_size)
    if all(episode.success is None for episode in episodes):
        yield Finding(
            "warning",
            "success",
            "no episode said whether it succeeded, and results are judged by that alone, not by the reward. "
            "Return kit.Step(..., done=True, success=True or False) with the last step.",
        )
    yield _signal(episodes, figures, config)
    if figures["cut_off"] > 0.25:
        yield Finding(
            "warning",
            "cut off",
            f"{figures['cut_off']:.0%} of replies reach max_new_tokens={config.task.max_new_tokens} before "
            "they end. Raise it, or ask for shorter replies.",
        )
    else:
        yield Finding("ok", "cut off", f"{figures['cut_off']:.0%} of replies")
    yield _cost(seconds, config.most_steps, config.minutes, policy.plan)


def time_a_step(config: Config, policy: Policy, deadline: float) -> float:
    """Seconds an optimiser step. The first trial pays for compiling, so the two after it are timed, if time allows."""
    trials: list[float] = []
    for attempt in range(3):
        trials.append(_try_a_step(config, policy, attempt)[1])
        # Another trial would leave no room for a real step.
        if time.perf_counter() + 2 * trials[-1] > deadline:
            break
    return fmean(trials[1:] or trials)


def _cost(seconds: float, steps: int | None, minutes: float | None, plan: Plan) -> Finding:
    pace = f"at {seconds:.1f} s for a trial step"
    if minutes and 60 * minutes < min(steps or FEW_STEPS, FEW_STEPS) * seconds:
        return Finding(
            "warning",
            "cost",
            f"{pace}, minutes={minutes:g} holds at most {int(60 * minutes / seconds)} steps. "
            "Raise it, or lower max_new_tokens.",
        )
    minutes = minutes or math.ceil((steps or 0) * seconds / 60)
    memory = torch.cuda.max_memory_allocated() / GIB if plan.device == "cuda" else plan.estimated_gib
    return Finding("ok", "cost", f"about {memory:.1f} GiB and {minutes:g} min, {pace}")


def _sample(config: Config, policy: Policy, attempt: int) -> list[Episode]:
    rows = config.task.train
    # A curriculum is judged by its start, where the model will be.
    pool = rows if config.shuffle else rows[: max(config.prompts, len(rows) // 4)]
    return sample_groups(config, policy, random.Random(attempt).choices(pool, k=config.prompts), f"check {attempt}")


def _try_a_step(config: Config, policy: Policy, attempt: int) -> tuple[list[Episode], float]:
    started = time.perf_counter()
    episodes = _sample(config, policy, attempt)
    sampled = time.perf_counter()
    backward(policy, partial(_losses, policy, groups_of(episodes, config.trl.per_device_train_batch_size)))
    policy.model.zero_grad()
    uses = config.trl.num_iterations + 0.4 * bool(config.trl.beta)
    return episodes, (sampled - started + uses * (time.perf_counter() - sampled)) / config.steps_a_batch


def _losses(policy: Policy, batches: list[list[Episode]]) -> Iterator[torch.Tensor]:
    for batch in batches:
        yield policy.learner.score(batch, per_token(batch, free_in, torch.bool).tolist(), entropy=False).logprobs.mean()


def _prompt_lengths(config: Config, policy: Policy) -> Iterator[Finding]:
    task = config.task
    # Measuring a prompt would encode its picture.
    if not task.one_turn or task.images:
        return
    every_row = task.train + task.dev + task.test
    rows = sorted(every_row, key=lambda row: -len(str(row["prompt"])))[:PROMPTS_MEASURED]
    lengths = [len(policy.chat.context(row["prompt"])) for row in rows]
    room = task.longest_context(policy.longest_context) - config.task.max_new_tokens
    over = sum(length > room for length in lengths)
    if not over:
        yield Finding("ok", "long prompts", f"the longest has {max(lengths)} tokens, and none is cut")
        return
    yield Finding(
        "stop" if over > len(rows) / 2 else "warning",
        "long prompts",
        f'{over} of {len(every_row)} in the column "prompt" pass the {room} tokens that leave room for a reply. '
        "They are left out, never cut. Shorten them, lower max_new_tokens, or choose a model with a longer context.",
    )


def _signal(episodes: list[Episode], figures: dict[str, float], config: Config) -> Finding:
    task, groups = config.task, groups_of(episodes, config.group_size)
    differing = sum(bool(spread(group)) for group in groups)
    if (
        figures["success"] >= 0.95
        and not figures["lost"]
        and (task.harder or not differing)
        and figures["cut_off"] < 0.5
    ):
        return Finding(
            "warning",
            "mastered",
            f"the model already succeeds in {figures['success']:.0%} of episodes, so there is little to gain. "
            + (f"Try {task.harder}." if task.harder else "Give it harder rows."),
        )
    if differing:
        message = f"{differing} of {len(groups)} groups differ in reward; {figures['success']:.0%} of episodes succeed"
        few = differing < len(groups) / 5
        return Finding("warning" if few else "ok", "spread", message + ". Raise group_size, or add easier rows." * few)
    scored = next(episode for episode in episodes if not episode.lost)
    scorer = ", ".join(task.scorer.names) if task.scorer else "the environment"
    if all(len({tuple(turn.text for turn in episode.turns) for episode in group}) == 1 for group in groups):
        cause = f"a group's replies are all the same. Raise temperature={config.temperature(0):g}, top_p or top_k"
    elif figures["cut_off"] > 0.9:
        cause = f"replies are cut off before they answer. Raise max_new_tokens={config.task.max_new_tokens}"
        cause += ", or the config's max_completion_length, which overrides it"
    else:
        cause = (
            f"{scorer} gives {scored.reward:g} to replies such as {scored.turns[-1].text!r:.80}. If that is wrong, "
            "mend the reward; if it is right, give partial credit, a grammar, a warm_start or easier rows"
        )
    # A warm start comes after this check, and exists to cure just this.
    level: Any = "warning" if config.warm_start else "stop"
    return Finding(level, "spread", f"no group of {len(groups)} differs in reward, so nothing is learned: {cause}.")
