"""The calls that made the stored runs. They know the code and the rows by hash, so none of this may change."""

import kit

ROWS = [{"prompt": f"{n} {'AB'[n % 2] * 4}", "answer": ["yes", "no"][n % 2]} for n in range(24)]


def right_letter(completion, answer):
    return float(completion == answer)


def letters():
    return kit.Task(ROWS, rewards=[right_letter], grammar=["yes", "no"], max_new_tokens=4, test=4, dev=2)


def matched_letters():
    return kit.Task(ROWS, rewards=[kit.rewards.exact_match], grammar=["yes", "no"], max_new_tokens=4)


def easy_ads():
    return kit.tasks.ad_review("easy", test_cases=2)


def medium_ads():
    return kit.tasks.ad_review("medium", test_cases=1)


SHORT = {"steps": 4, "lora_rank": 1, "prompts_per_step": 2}
# By folder: the task, and the keywords of `kit.train`. A stopped run was interrupted from `on_step_complete`.
CALLS = {
    "own-reward": (letters, SHORT | {"group_size": 4, "log_episodes": "all"}),
    "built-in-reward": (matched_letters, SHORT | {"group_size": 4}),
    "supervised": (letters, SHORT | {"group_size": 4, "warm_start": 2}),
    "built-in-task": (easy_ads, SHORT),
    "ad-review-medium": (medium_ads, SHORT | {"group_size": 2, "prompts_per_step": 1}),
}
