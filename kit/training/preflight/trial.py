"""Checks that need the model: one batch is played and differentiated, and the weights are left alone."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from kit.core.episodes import Episode
from kit.core.errors import say
from kit.core.hardware import GIB
from kit.engine.plans import Plan
from kit.engine.policy import Policy
from kit.engine.vision import Patch
from kit.envs.rollouts import open_game
from kit.report.advice import CUT_OFF_REMEDY, OFTEN_OUT_OF_ROOM, OUT_OF_ROOM_REMEDY
from kit.training.advantages import groups_of, reward_std
from kit.training.config import Config
from kit.training.guidance import Expert
from kit.training.loop import sample_groups
from kit.training.loss import per_token
from kit.training.metrics import describe, free_in
from kit.training.optimiser import backward
from kit.training.preflight.episodes import failing_tools, outages
from kit.training.preflight.findings import Finding, excerpt
from kit.training.sft import lessons_for

# How many groups must all score alike before the run is stopped.
GROUPS_TO_CONDEMN = 16
PROMPTS_MEASURED = 2000
FEW_STEPS = 10


class Trial(NamedTuple):
    episodes: list[Episode]
    # What an optimiser step takes, and what sampling the batch took.
    seconds: float
    sampling_seconds: float


def check_by_trial(config: Config, policy: Policy) -> Iterator[Finding]:
    yield from _first_prompt(config, policy)
    yield from _prompt_lengths(config, policy)
    longest = config.task.max_new_tokens
    say(f"Trying a step: {config.prompts * config.group_size} episodes, with replies of up to {longest} tokens.")
    episodes, seconds, _ = try_a_step(config, policy, 0)
    is_supervised = cache(lambda: bool(lessons_for(config, policy)))
    for attempt in range(1, -(-GROUPS_TO_CONDEMN // config.prompts)):
        differ = any(map(reward_std, groups_of(episodes, config.group_size)))
        if differ or _is_guided(config, policy, episodes) or is_supervised():
            break
        if attempt == 1:
            say(f"No group differs in reward yet. Trying up to {GROUPS_TO_CONDEMN}.")
        episodes += _sample(config, policy, attempt)
    yield from outages(episodes)
    if all(episode.lost for episode in episodes):
        return
    if failures := Counter(episode.failure for episode in episodes if episode.failure):
        yield Finding(
            "warning",
            "failures",
            f"{failures.total()} of {len(episodes)} episodes broke off, and get their group's lowest reward, "
            f"whatever the model did right: {failures.most_common(1)[0][0]}.",
        )
    figures = describe(config.task, episodes, config.group_size)
    if figures["success"] is None:
        remedy = "Pass success= to the task" if config.task.scorer else "Return kit.Step(..., success=True or False)"
        yield Finding("ok", "success", f"not known, so the result is judged by the reward. {remedy} for a rate.")
    yield from failing_tools(episodes)
    if figures.get("out_of_room", 0) > OFTEN_OUT_OF_ROOM:
        yield Finding("warning", "context", f"{figures['out_of_room']:.0%} of episodes {OUT_OF_ROOM_REMEDY}")
    yield _signal(episodes, figures, config, policy, is_supervised)
    if config.warm_start == 0 and config.task.one_turn and Expert(policy, config.task).suits(episodes):
        yield Finding("ok", "SFT", "none in this run. warm_start=True would teach the gold answers before GRPO")
    if figures["cut_off"] > 0.25:
        yield Finding(
            "warning",
            "cut off",
            f"{figures['cut_off']:.0%} of replies reach max_new_tokens={config.task.max_new_tokens} before "
            f"they end. {CUT_OFF_REMEDY}",
        )
    else:
        yield Finding("ok", "cut off", f"{figures['cut_off']:.0%} of replies")
    yield _cost(seconds, config.most_steps, config.minutes, policy.plan)


def _cost(seconds: float, steps: int | None, minutes: float | None, plan: Plan) -> Finding:
    pace = f"at {seconds:.1f} s for a trial step"
    if minutes and 60 * minutes < min(steps or FEW_STEPS, FEW_STEPS) * seconds:
        return Finding(
            "warning",
            "cost",
            f"{pace}, minutes={minutes:g} holds at most {int(60 * minutes / seconds)} steps. "
            "Raise it, or lower max_new_tokens.",
        )
    duration = f"at most {minutes:g} min" if minutes else f"{math.ceil((steps or 0) * seconds / 60)} min of GRPO"
    memory = torch.cuda.max_memory_allocated() / GIB if plan.device == "cuda" else plan.estimated_gib
    return Finding("ok", "cost", f"about {memory:.1f} GiB and {duration}, {pace}")


def _sample(config: Config, policy: Policy, attempt: int) -> list[Episode]:
    rows = config.task.train
    # A curriculum is judged by its start, where the model will be.
    pool = rows if config.shuffle else rows[: max(config.prompts, len(rows) // 4)]
    return sample_groups(config, policy, random.Random(attempt).choices(pool, k=config.prompts), f"check {attempt}")


def try_a_step(config: Config, policy: Policy, attempt: int) -> Trial:
    started = time.perf_counter()
    episodes = _sample(config, policy, attempt)
    sampled = time.perf_counter()
    backward(policy, partial(_losses, policy, groups_of(episodes, config.trl.per_device_train_batch_size)))
    policy.model.zero_grad()
    uses = config.trl.num_iterations + 0.4 * bool(config.trl.beta)
    seconds = sampled - started + uses * (time.perf_counter() - sampled)
    return Trial(episodes, seconds / config.steps_a_batch, sampled - started)


def _losses(policy: Policy, batches: list[list[Episode]]) -> Iterator[torch.Tensor]:
    for batch in batches:
        yield policy.learner.score(batch, per_token(batch, free_in, torch.bool).tolist(), entropy=False).logprobs.mean()


def _is_guided(config: Config, policy: Policy, episodes: list[Episode]) -> bool:
    return config.guidance and any(e.guided for e in Expert(policy, config.task).guide(episodes, config.group_size))


def _first_prompt(config: Config, policy: Policy) -> Iterator[Finding]:
    with open_game(config.task, config.task.train[0]) as game:
        ids = policy.chat.context(game.observation) if game.observation else []
    runs = groupby(ids, key=lambda token: isinstance(token, Patch))
    text = "".join("(picture)" if picture else policy.chat.decode(list(own)) for picture, own in runs)
    if text:
        yield Finding("ok", "prompt", f"the model is shown, in {len(ids)} tokens:\n{text}")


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


def _signal(
    episodes: list[Episode], figures: dict[str, Any], config: Config, policy: Policy, is_supervised: Callable[[], bool]
) -> Finding:
    task, groups = config.task, groups_of(episodes, config.group_size)
    differing = sum(bool(reward_std(group)) for group in groups)
    if (
        (figures["success"] or 0) >= 0.95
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
        message = f"{differing} of {len(groups)} groups differ in reward"
        message += "" if figures["success"] is None else f"; {figures['success']:.0%} of episodes succeed"
        few = differing < len(groups) / 5 and not (_is_guided(config, policy, episodes) or is_supervised())
        return Finding("warning" if few else "ok", "spread", message + ". Raise group_size, or add easier rows." * few)
    if _is_guided(config, policy, episodes):
        return Finding("ok", "spread", f"no group of {len(groups)} differs in reward yet; guidance adds right replies")
    scored = next(episode for episode in episodes if not episode.lost)
    scorer = ", ".join(task.scorer.names) if task.scorer else "the environment"
    seen = f"{scorer} gives {scored.reward:g} to replies such as {excerpt(scored.turns[-1].text)}"
    if is_supervised():
        hope = f"The supervised stage comes first, and should change that. So far {seen}."
        return Finding("warning", "spread", f"no group of {len(groups)} differs in reward yet. {hope}")
    if sum(any(episode.failure for episode in group) for group in groups) > len(groups) / 2:
        cause = f"episodes break off ({next(episode.failure for episode in episodes if episode.failure)})"
    elif all(len({tuple(turn.text for turn in episode.turns) for episode in group}) == 1 for group in groups):
        cause = f"a group's replies are all the same. Raise temperature={config.temperature(0):g}, top_p or top_k"
    elif figures["cut_off"] > 0.9:
        limit = "the config's max_completion_length" if "max_completion_length" in config.config else "max_new_tokens"
        cause = f"replies are cut off by {limit}={task.max_new_tokens}. {CUT_OFF_REMEDY}".removesuffix(".")
    elif task.one_turn and task.gold_reply(task.train[0]):
        cause = f"{seen}. If that is wrong, mend the reward. If it is right, teach the answers first, with "
        cause += (
            "kit.train(task, warm_start=True); or for labels, kit.Task(..., grammar=[labels]) allows no other reply"
        )
    else:
        cause = f"{seen}. If that is wrong, mend the reward; "
        cause += "if it is right, give partial credit, a grammar, demonstrations, easier rows or a larger model"
    return Finding("stop", "spread", f"no group of {len(groups)} differs in reward, so nothing is learned: {cause}.")
