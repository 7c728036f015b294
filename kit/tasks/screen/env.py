"""An episode on a desktop, embedded or remote. Each turn is a fresh context: screen, goal and actions so far."""

import io
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from PIL import Image

from kit.core import Step
from kit.tasks.screen.actions import FINISH, Action, read_reply, write_reply
from kit.tasks.screen.calls import action_calls
from kit.tasks.screen.checks import holds
from kit.tasks.screen.client import Arena, Pool
from kit.tasks.screen.embedded import Embedded
from kit.tasks.screen.judge import Judge
from kit.tasks.screen.layouts import layout_of
from kit.tasks.screen.scene import as_png

# An episode earns the greater of the first two, each times its share, and the others as they occur.
REWARDS = {"milestones": 1.0, "outcome": 1.0, "invalid": -0.1, "step": 0.0}
STUCK_AFTER = 3
UNREADABLE = "(no action could be read)"


class Desktop:
    """`machines` are the remote ones, if any. `machine` is the one that this episode holds, from `reset` on."""

    def __init__(
        self,
        prompt: str,
        rewards: Mapping[str, float],
        *,
        blank: bool = False,
        pool: Pool | None = None,
        judge: Judge | None = None,
    ) -> None:
        self.prompt, self.rewards, self.blank = prompt, rewards, blank
        self._pool, self._judge = pool, judge
        self.machines = pool.machines if pool else []
        self._held: Arena | None = None
        if pool:
            pool.connect()

    def reset(self, row: dict) -> list[dict]:
        self.close()
        self._held = self._pool.take() if self._pool else None
        self.machine = self._held or Embedded()
        self.row = row
        self.history: list[str] = []
        self.reached: list[int] = []
        self._verdicts: dict[str, bool] = {}
        self.machine.set_up(row)
        self.screen, self._sightings = self.machine.screenshot(), 1
        return self._observe()

    def step(self, reply: str) -> Step:
        action = read_reply(reply)
        self.history.append(str(action) if action else UNREADABLE)
        if action and action.type != "done":
            self.machine.run(action_calls(action, self._size()))
        self._look()
        # A milestone may be a passing state, such as an open menu, so it is looked for at every step and then kept.
        milestones = self.row["milestones"]
        self.reached += [n for n, check in enumerate(milestones) if n not in self.reached and self._holds(check)]
        parts = {"invalid": 0.0 if action else self.rewards["invalid"], "step": self.rewards["step"]}
        info: dict[str, Any] = {"action": action and {"type": action.type, **action.fields()}}
        ending = self._ending(action)
        if not ending:
            return Step(self._observe(), sum(parts.values()), parts=parts, info=info)
        share, score = len(self.reached) / max(1, len(milestones)), self._score()
        outcome = self.rewards["outcome"] * score
        parts |= {"outcome": outcome, "milestones": max(0.0, self.rewards["milestones"] * share - outcome)}
        info |= {"ended": ending, "score": score, "milestones": [milestones[n]["name"] for n in self.reached]}
        return Step(None, sum(parts.values()), True, score >= 1, parts, info=info)

    def close(self) -> None:
        held, self._held = self._held, None
        if held and self._pool:
            self._pool.give_back(held)

    def _size(self) -> tuple[int, int]:
        return Image.open(io.BytesIO(self.screen)).size

    def _look(self) -> None:
        screen = self.machine.screenshot()
        if screen != self.screen:
            self.screen, self._sightings, self._verdicts = screen, 0, {}
        self._sightings += 1

    def _ending(self, action: Action | None) -> str | None:
        if action and action.type == "done":
            return "done"
        if self._sightings >= STUCK_AFTER:
            return "stuck"
        return "out of steps" if len(self.history) >= self.row["max_steps"] else None

    def _score(self) -> float:
        if self._held and "evaluator" in self.row:
            return self._held.evaluate(self.row["evaluator"])
        if not self.row["evaluate"]:
            return float(len(self.reached) == len(self.row["milestones"]))
        return float({"and": all, "or": any}[self.row["combine"]](map(self._holds, self.row["evaluate"])))

    def _holds(self, check: Mapping[str, Any]) -> bool:
        return holds(check, self.machine.output, self._shows)

    def _shows(self, description: str) -> bool:
        assert self._judge is not None
        # A judge is slow and paid for, so it is not asked twice about one picture.
        if description not in self._verdicts:
            self._verdicts[description] = self._judge(self.screen, description)
        return self._verdicts[description]

    def _observe(self) -> list[dict]:
        words = {"goal": self.row["name"], "history": "\n".join(self.history) or "none"}
        text = re.sub(r"\{(goal|history)\}", lambda place: words[place[1]], self.prompt)
        image = _grey(self._size()) if self.blank else self.screen
        return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]


class GeneratedDesktop(Desktop):
    """A problem of the kit's own, to which it knows the way."""

    def __init__(self, form: str, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.form = form

    def expert(self) -> str:
        for move in layout_of(self.row).moves:
            if not any(self.machine.output(f"read {name}").strip() == value for name, value in move.until):
                return write_reply(move.action, move.thought, self.form)
        return write_reply(*FINISH, self.form)


@cache
def _grey(size: tuple[int, int]) -> bytes:
    return as_png(Image.new("RGB", size, "grey"))
