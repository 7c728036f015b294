"""The repair itself: four tools over files that are held here, and reach a disk only inside the sandbox."""

import json
from collections.abc import Mapping
from typing import Any

from kit.core import KitError, Step, parse_action
from kit.tasks.repair.grading import grade, grade_seeded
from kit.tasks.repair.programs import MAIN, replacements
from kit.tasks.repair.rows import programs

TOOLS = ("list_files", "read_file", "edit_file", "run_tests")
REWARDS = {"improvement": 1.0, "full_fix": 0.3, "step": -0.01, "all_steps": -0.3}
FREE_STEPS = 3
FILE_CHARS = 8000


class Refusal(Exception):
    """A call that cannot be carried out. The model is told why."""


class CodeRepair:
    """Each step pays the change in the episode's score, so the total is right wherever the episode is cut short."""

    def __init__(self, instructions: str, rewards: Mapping[str, float], max_turns: int) -> None:
        self.instructions, self.rewards, self.max_turns = instructions, rewards, max_turns

    def reset(self, row: dict) -> list[dict]:
        if row.get("program") not in programs():
            raise KitError(f"Code repair has no program {row.get('program')!r}. Use a row of the task's own splits.")
        self.program, self.faults = programs()[row["program"]], row["faults"]
        self.files = self.program.files(self.faults)
        self.start = self.grade = grade_seeded(self.program, self.files)
        self.steps = 0
        self.paid = self._score()
        shown = [MAIN] if row["level"] == "hard" else list(self.files)
        unread = [f"Also in the project: {path}" for path in self.files if path not in shown]
        opening = "\n".join([*map(self._listing, shown), *unread, self.grade.log])
        return [{"role": "system", "content": self.instructions}, {"role": "user", "content": opening}]

    def step(self, reply: str) -> Step:
        self.steps += 1
        try:
            observation = self._call(parse_action(reply, actions=TOOLS, key="tool"))
        except Refusal as refusal:
            observation = f"Error: {refusal}"
        before, self.paid = self.paid, self._score()
        parts = {name: value - before[name] for name, value in self.paid.items()}
        fixed = all(self.grade.passed)
        return Step(observation, sum(parts.values()), fixed or self.steps >= self.max_turns, fixed, parts)

    def expert(self) -> str:
        path, right = next(item for item in self.program.files().items() if item[1] != self.files[item[0]])
        return write_call("edit_file", path=path, content=right)

    def _score(self) -> dict[str, float]:
        # Tests that passed at the start earn nothing, and breaking one cancels mending another.
        gained, failing = sum(self.grade.passed) - sum(self.start.passed), self.start.passed.count(False)
        return {
            "improvement": self.rewards["improvement"] * max(0, gained) / failing,
            "full_fix": self.rewards["full_fix"] * all(self.grade.passed),
            "steps": max(self.rewards["step"] * max(0, self.steps - FREE_STEPS), self.rewards["all_steps"]),
        }

    def _call(self, action: dict[str, Any] | None) -> str:
        if action is None or not isinstance(args := action.get("args") or {}, dict):
            raise Refusal(f'reply with one JSON call, {{"tool": ..., "args": {{...}}}}. Tools: {", ".join(TOOLS)}.')
        if action["tool"] == "list_files":
            return "\n".join(self.files)
        if action["tool"] == "run_tests":
            return f"{self._tally()}\n{self.grade.log}"
        if not isinstance(path := args.get("path"), str) or path not in self.files:
            raise Refusal(f'"path" must be one of {", ".join(self.files)}.')
        if action["tool"] == "read_file":
            return self._listing(path)
        self.files[path] = _edited(self.files[path], args)
        self.grade = grade(self.program, self.files)
        return f"Edited {path}. {self._tally()}"

    def _listing(self, path: str) -> str:
        return f"# {path}\n{self.files[path]}"

    def _tally(self) -> str:
        return f"{sum(self.grade.passed)} of {len(self.grade.passed)} tests pass."


class ChooseAnEdit(CodeRepair):
    """The easy level by itself, where a grammar offers three edits of the faulty operation."""

    def candidates(self) -> list[str]:
        wrong = self.program.faults[self.faults[0]].wrong
        return [write_call("edit_file", path=MAIN, old=wrong, new=new) for new in replacements(wrong)]

    def expert(self) -> str:
        right = self.program.files()[MAIN]
        return next(call for call in self.candidates() if _edited(self.files[MAIN], json.loads(call)["args"]) == right)


def write_call(tool: str, **args: str) -> str:
    return json.dumps({"tool": tool, "args": args})


def _edited(source: str, args: dict[str, Any]) -> str:
    if set(args) not in ({"path", "content"}, {"path", "old", "new"}) or {*map(type, args.values())} != {str}:
        raise Refusal('edit_file takes "path" with either "old" and "new", or "content". All are strings.')
    if "old" in args and (found := source.count(args["old"])) != 1:
        raise Refusal(f'"old" must occur exactly once in the file, and occurs {found} times.')
    edited = source.replace(args["old"], args["new"]) if "old" in args else args["content"]
    if len(edited) > FILE_CHARS:
        raise Refusal(f"a file may hold {FILE_CHARS} characters at most.")
    return edited
