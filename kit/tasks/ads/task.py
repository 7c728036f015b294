"""Ad review as a task: its prompts, rows, grammar and fixed policies."""

import random
from collections.abc import Callable
from functools import partial

from kit.core import KitError
from kit.envs import Task, repeatable
from kit.tasks.ads.cases import LEVELS, generate
from kit.tasks.ads.env import ACTIONS, MAX_STEPS, VERDICTS, AdReview, write_action
from kit.tasks.ads.original import original_server
from kit.tasks.common import HARDER, check_level, data_file, rewards_with

DEFAULTS = data_file("ads/defaults.yaml")
SCHEMA = {
    "type": "object",
    # Reasoning comes first, so that the choice can draw on it.
    "properties": {"reasoning": {"type": "string", "maxLength": 280}, "action_type": {"enum": list(ACTIONS)}},
    "required": ["reasoning", "action_type"],
    "additionalProperties": False,
}
TRAIN_CASES, WORKED_CASES, TEST_CASES = 900, 64, 200
DEV_CASES = {"easy": 18, "medium": 72, "hard": 72}


@repeatable
def ad_review(
    level: str | None = None,
    *,
    instructions: str | None = None,
    rewards: dict[str, float] | None = None,
    mid_episode: float | None = None,
    worked_cases: int = WORKED_CASES,
    test_cases: int = TEST_CASES,
    seed: int = 0,
) -> Task:
    """Review adverts with tools, one JSON action a turn.

    level: "easy", "medium" or "hard". Left out, it is hard, or easy for a model under a billion parameters.
    instructions: the system prompt.
    rewards: new figures for some of the environment's rewards, by name.
    mid_episode: the share of training cases that become rows of one state each: one action after `setup_actions`.
        The rest are whole episodes. Left out, it is 1.
    worked_cases: above the easy level, for how many training cases the expert has replies that show their sums.
        They alone serve the supervised stage and guidance. The rest have only the reward.
    test_cases: how many held-out episodes to score; these are always whole.
    """
    check_level(level or None, LEVELS, "Ad review")
    for name, count in (("test_cases", test_cases), ("worked_cases", worked_cases)):
        if not isinstance(count, int) or count < 0:
            raise KitError(f"{name} must be a whole number, zero or more, not {count!r}.")
    if mid_episode is not None and not (isinstance(mid_episode, int | float) and 0 <= mid_episode <= 1):
        raise KitError(f"mid_episode is a share from 0 to 1, not {mid_episode}.")
    options = {"instructions": instructions, "rewards": rewards, "mid_episode": mid_episode, "test_cases": test_cases}
    small = None if level else partial(ad_review, "easy", seed=seed, **options)  # type: ignore[arg-type]
    level = level or "hard"
    easy = level == "easy"
    prompt = instructions or DEFAULTS["prompts"]["easy" if easy else "full"]
    env = partial(AdReview, prompt, rewards_with(rewards, DEFAULTS["rewards"], "Ad review"), not easy)
    share = 1.0 if mid_episode is None else mid_episode
    rng = random.Random(seed)
    # Nothing is learned from a held-out case, so the expert may know them all.
    worked, all_worked = (0, 0) if easy else (worked_cases, test_cases)
    train = generate(TRAIN_CASES, level, "train", seed, worked)
    return Task(
        [row for case in train for row in (_states(env(), case, rng) if rng.random() < share else [case])],
        env=env,
        dev=generate(min(DEV_CASES[level], test_cases), level, "dev", seed, all_worked),
        test=generate(test_cases, level, "test", seed, all_worked),
        name=f"ad-review ({level})",
        grammar=[write_action(action) for action in ACTIONS] if easy else SCHEMA,
        max_turns=MAX_STEPS,
        max_new_tokens=16 if easy else 128,
        prompt_tokens=len(prompt) // 3 + (96 if easy else 224),
        episode_tokens=16 if easy else 64 if share == 1 else 256,
        baselines={f"right procedure, always {verdict}": _always(verdict) for verdict in VERDICTS},
        # A case's states share most of their text, so they are cheapest in one batch.
        shuffle="case",
        settings=DEFAULTS["easy_settings" if easy else "settings"],
        small=small,
        harder=HARDER.get(level),
        remote=original_server(prompt, None if easy else SCHEMA),
    )


def _states(env: AdReview, case: dict, rng: random.Random) -> list[dict]:
    env.reset(case)
    path: list[str] = []
    while not path or path[-1] not in VERDICTS:
        path.append(env.right_actions()[0])
        env.act(path[-1])
    # The verdict is the hard part, so its state is always kept, and half of the others; of a worked case, all.
    kept = [taken for taken in range(len(path) - 1) if rng.random() < 0.5 or "sums" in case]
    return [{**case, "setup_actions": path[:taken]} for taken in [*kept, len(path) - 1]]


def _always(verdict: str) -> Callable[[AdReview, dict], str]:
    """The best that a policy can do without reading the evidence."""

    def policy(env: AdReview, row: dict) -> str:
        action = env.right_actions()[0]
        return write_action(verdict if action in VERDICTS else action, "" if env.reasoning else None)

    return policy
