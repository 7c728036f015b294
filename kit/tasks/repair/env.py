"""The repair itself: four tools over files that are held here, and reach a disk only inside the sandbox."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

from kit.core import KitError, Step, parse_action
from kit.envs import as_message, read_calls, tool_call
from kit.tasks.repair.expert import Edit, explain, function_at, next_fix, towards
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
        # The files that passed the most tests, and every other version that an edit has left.
        self.best, self.best_passed, self.tried = dict(self.files), self.start.passed, list[dict[str, str]]()
        self.shown_log, self.retrying = self.start.log, False
        shown = [MAIN] if row["level"] == "hard" else list(self.files)
        # What the model has not been shown, for the expert to ask for.
        self.unread, self.untested = [path for path in self.files if path not in shown], False
        others = [f"Also in the project: {path}" for path in self.unread]
        opening = "\n".join([*map(self.read_file, shown), *others, self.grade.log])
        chat = [{"role": "system", "content": self.instructions}, {"role": "user", "content": opening}]
        for fault in row.get("tried", ()):
            chat += self._wrong_edit(fault)
        return chat

    def step(self, reply: str) -> Step:
        self.steps += 1
        files, passed, self.refused = dict(self.files), sum(self.grade.passed), False
        observation = self._answer(reply)
        before, self.paid = self.paid, self._score()
        parts = {name: value - before[name] for name, value in self.paid.items()}
        fixed = all(self.grade.passed)
        done, turn_reward = fixed or self.steps >= self.max_turns, self._turn_reward(files, passed)
        if turn_reward is not None and not all(self.best_passed):
            self._note_the_edit()
        return Step(observation, sum(parts.values()), done, fixed, parts, turn_reward)

    def expert(self) -> str:
        """It says nothing that it has not seen: it reads each file first, and undoes an edit that mended nothing."""
        if self.unread:
            return f"The faults may be in {self.unread[0]} too.\n{tool_call('read_file', path=self.unread[0])}"
        if self.files != self.best:
            path, old, new = towards(self.files, self.best)
            return f"That mended nothing, so I undo it.\n{tool_call('edit_file', path=path, old=old, new=new)}"
        # Only where the turns allow for it.
        if self.untested and self.max_turns >= 2 * len(self.faults):
            return f"Some tests still fail.\n{tool_call('run_tests')}"
        return self._edit(*self._next_fix())

    @property
    def chat_tools(self) -> list[Callable[..., str]]:
        return [getattr(self, name) for name in TOOLS]

    def list_files(self) -> str:
        """List the project's files."""
        return "\n".join(self.files)

    def read_file(self, path: str) -> str:
        """Show a file.

        Args:
            path: Its name.
        """
        source = self._source(path)
        self.unread = [other for other in self.unread if other != path]
        return f"# {path}\n{source}"

    def edit_file(self, path: str, old: str | None = None, new: str | None = None, content: str | None = None) -> str:
        """Replace old with new in a file, and count the tests that pass.

        Args:
            path: Its name.
            old: Text that occurs once in it, such as the faulty line.
            new: The replacement.
            content: The whole new file, in place of old and new.
        """
        source = self._source(path)
        if content is None and old is not None and new is not None:
            if (found := source.count(old)) != 1:
                raise Refusal(f'"old" must occur exactly once in the file, and occurs {found} times.')
            content = source.replace(old, new)
        elif content is None or old or new:
            raise Refusal('edit_file takes "path" with either "old" and "new", or "content".')
        if content == source:
            raise Refusal("that edit changes nothing.")
        if len(content) > FILE_CHARS:
            raise Refusal(f"a file may hold {FILE_CHARS} characters at most.")
        self.files[path] = content
        self.grade = grade(self.program, self.files)
        return f"Edited {path}. {self._tally()}"

    def run_tests(self) -> str:
        """Show one failing call of each function."""
        self.shown_log, self.untested = self.grade.log, False
        return f"{self._tally()}\n{self.grade.log}"

    def _next_fix(self) -> Edit:
        return next_fix(self.program, self.best, self.best_passed)

    def _note_the_edit(self) -> None:
        gained = sum(self.grade.passed) - sum(self.best_passed)
        path, old, new = self._next_fix()
        # A right edit gains nothing where another fault had hidden its own.
        self.retrying = gained <= 0 and self.files != self.best | {path: self.best[path].replace(old, new)}
        if not self.retrying:
            self.best, self.best_passed = dict(self.files), self.grade.passed
            # One more test is the edited function's own. Otherwise the count does not say which still fail.
            self.untested |= gained != 1
        elif self.files != self.best:
            self.tried.append(dict(self.files))

    def _edit(self, path: str, old: str, new: str) -> str:
        reason = explain(*function_at(self.files[path], old), self.shown_log, again=self.retrying)
        return f"{reason}\n{tool_call('edit_file', path=path, old=old, new=new)}"

    def _wrong_edit(self, fault: int) -> list[dict]:
        """The turns of a try that puts in this fault. They open the episode, and so are not trained on."""
        chat: list[dict] = []
        while self.unread or self.files != self.best:
            chat += self._played(self.expert())
        beside, instead = (self.program.files([*kept, fault]) for kept in (self.faults, self.faults[1:]))
        # Two faults may share a place.
        worse = instead if beside == self.files else beside
        # With the row's own fault, or one that cancels it, the try is an edit that changes nothing.
        if worse == self.files or sum(grade(self.program, worse).passed) > sum(self.best_passed):
            path, old, _ = self._next_fix()
            return chat + self._played(self._edit(path, old, old))
        return chat + self._played(self._edit(*towards(self.files, worse)))

    def _played(self, reply: str) -> list[dict]:
        return [as_message(reply), *cast(list[dict], self.step(reply).observation)]

    def _answer(self, reply: str) -> str | list[dict]:
        if calls := read_calls(reply):
            results = [self._refuse(c.error) if c.error else self._call(c.name, c.arguments) for c in calls]
            return [{"role": "tool", "name": c.name, "content": text} for c, text in zip(calls, results, strict=True)]
        # The original's form, which the easy level's grammar writes.
        if action := parse_action(reply, key="tool"):
            return self._call(action["tool"], action.get("args") or {})
        return self._refuse(f"nothing was done. Call one of the tools: {', '.join(TOOLS)}.")

    def _call(self, name: str, arguments: Any) -> str:
        try:
            if name not in TOOLS:
                raise Refusal(f"there is no tool {name!r:.40}. Call one of the tools: {', '.join(TOOLS)}.")
            tool = getattr(self, name)
            try:
                inspect.signature(tool).bind(**arguments)
            except TypeError as error:
                raise Refusal(f"wrong arguments for {name}: {error!s:.100}.") from None
            if not all(isinstance(value, str | None) for value in arguments.values()):
                raise Refusal("all arguments are strings.")
            return tool(**arguments)
        except Refusal as refusal:
            return self._refuse(str(refusal))

    def _refuse(self, why: str) -> str:
        self.refused = True
        return f"Error: {why}"

    def _source(self, path: str) -> str:
        if path not in self.files:
            raise Refusal(f'"path" must be one of {", ".join(self.files)}.')
        return self.files[path]

    def _score(self) -> dict[str, float]:
        # Tests that passed at the start earn nothing, and breaking one cancels mending another.
        gained, failing = sum(self.grade.passed) - sum(self.start.passed), self.start.passed.count(False)
        return {
            "improvement": self.rewards["improvement"] * max(0, gained) / failing,
            "full_fix": self.rewards["full_fix"] * all(self.grade.passed),
            "steps": max(self.rewards["step"] * max(0, self.steps - FREE_STEPS), self.rewards["all_steps"]),
        }

    def _turn_reward(self, files: dict[str, str], passed: int) -> float | None:
        """An episode often holds a right edit and a wrong one, and its reward does not say which was which."""
        if self.max_turns == 1 or (self.files == files and not self.refused):
            return None
        if sum(self.grade.passed) > sum(self.best_passed):
            return 1.0
        return -1.0 if sum(self.grade.passed) < passed or self.refused or self.files in self.tried else 0.0

    def _tally(self) -> str:
        return f"{sum(self.grade.passed)} of {len(self.grade.passed)} tests pass."


class ChooseAnEdit(CodeRepair):
    """The easy level by itself, where a grammar offers three edits of the faulty operation."""

    # A tiny model's template knows no tools, and the grammar leaves no need of them.
    chat_tools: Any = ()

    def candidates(self) -> list[str]:
        return list(self._edits().values())

    def expert(self) -> str:
        wrong, right = self.program.faults[self.faults[0]].wrong, self.program.files()[MAIN]
        return next(call for new, call in self._edits().items() if self.files[MAIN].replace(wrong, new) == right)

    def _edits(self) -> dict[str, str]:
        wrong = self.program.faults[self.faults[0]].wrong
        return {new: write_call("edit_file", path=MAIN, old=wrong, new=new) for new in replacements(wrong)}


def write_call(tool: str, **args: str) -> str:
    return json.dumps({"tool": tool, "args": args})
