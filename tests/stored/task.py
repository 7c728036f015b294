"""The task that the stored runs were trained on. They know its code and rows by hash, so it must not change."""

import kit


def right_letter(completion, answer):
    return float(completion == answer)


def letters():
    rows = [{"prompt": f"{n} {'AB'[n % 2] * 4}", "answer": ["yes", "no"][n % 2]} for n in range(24)]
    return kit.Task(rows, rewards=[right_letter], grammar=["yes", "no"], max_new_tokens=4, test=4, dev=2)


OPTIONS = {"steps": 4, "lora_rank": 1, "group_size": 4, "prompts_per_step": 2, "log_episodes": "all"}
