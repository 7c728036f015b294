"""A run folder that no model wrote, for the tests of what shows one."""

import random
from html.parser import HTMLParser

from PIL import Image

import kit
from kit.envs.rollouts import play_fixed
from kit.store.folder import EPISODES, METRICS, RunFolder
from kit.training import evaluation

# Markup, formulas in every spelling, and an entity. All must reach the reader as they stand.
AWKWARD = r"""<script>document.title = "ran"</script><b>$5 or $6</b> $$x^2$$ \(y\) &amp; <img src=x>"""
PLAN = {"preset": "standard", "load_in_4bit": False, "dtype": "float32", "lora_rank": 8, "group_size": 4}


class Doors:
    """Two turns, each won by naming the row's door. The second shows a picture."""

    def reset(self, row):
        self.door, self.left = row["door"], 2
        return [{"role": "system", "content": "Name the door."}, {"role": "user", "content": f"{AWKWARD} {row['n']}"}]

    def step(self, reply):
        self.left -= 1
        right = reply.startswith(self.door)
        parts = [{"type": "image", "image": Image.new("RGB", (900, 90), self.door)}, {"type": "text", "text": "Again?"}]
        done = not (right and self.left)
        return kit.Step([{"role": "user", "content": parts}], float(right), done, right, {AWKWARD: float(right)})

    def expert(self):
        return self.door


def doors_task(**options):
    rows = [{"n": n, "door": ["red", "blue"][n % 2], "kind": ["$a$", "<i>b"][n % 3 == 0]} for n in range(30)]
    return kit.Task(rows[12:], **{"env": Doors, "test": rows[:12], "dev": 2, "name": AWKWARD} | options)


def played(task, row, wins):
    return play_fixed(task, row, lambda env, row: f"{row['door'] if wins else 'no'} {AWKWARD}").record()


def metrics_row(step, steps):
    level = min(1.0, step / steps + random.Random(step).random() / 5)
    shares = {"success": level, "reward_std": 1 - level, "frac_reward_zero_std": level, "entropy": 1 - level / 2}
    counts = {"length": 20.0, "cut_off": 0.0, "distinct_replies": 5, "lost": 0, "seconds": 30.0}
    return {"step": step, "reward": 2 * level, f"rewards/{AWKWARD}": 2 * level} | shares | counts


def made_up_run(path, steps=6, seed=0, finished=True, won=range(1, 9), **options):
    """Of the 12 test rows, training fixes 2 to 8, breaks 0, leaves 1 solved and fails the rest."""
    task, folder = doors_task(**options), RunFolder(path)
    folder.update(
        status="stopped",
        model="someone/model",
        revision=None,
        task={"name": task.name},
        identity={"seed": seed, "rows": f"{seed:016x}"},
        settings={"seed": seed, "config": {"beta": 0.25, "run_name": "kept private"}},
        plan=PLAN | {"prompts_per_step": 2},
        versions={},
        dev={steps // 2: 0.5},
    )
    folder.write(METRICS, [metrics_row(step, steps) for step in range(1, steps + 1)])
    tries = [(step, wins) for step in range(1, steps + 1) for wins in (step > 1, False)]
    folder.write(EPISODES, [{"step": step} | played(task, task.train[step % 9], wins) for step, wins in tries])
    base, trained = ([played(task, row, row["n"] in own) for row in task.test] for own in (range(2), won))
    folder.write("evals/base.jsonl", base)
    if finished:
        folder.write("evals/trained.jsonl", trained)
        folder.update(status="finished", steps=steps, held_out=evaluation.held_out(None, task, base, [], trained))
    return kit.Run.open(path, task)


class Page(HTMLParser):
    """What a browser would make of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]
