"""One problem: run each call as the reply pauses, and grade the reply once it ends."""

import contextlib
import functools
import json
import re
import textwrap
from typing import Any

from kit.core import Step
from kit.rewards import math_answer
from kit.sandbox import Sandbox

OPEN, CLOSE = "<tool_call>", "</tool_call>"
REWARDS = {"accuracy": 1.0, "code_format": 0.1}

_CALL = re.compile(rf"{OPEN}(?:(?!{OPEN}).)*?{CLOSE}", re.S)
_FENCED = re.compile(r"\s*```(?:py|python3?)?[ \t]*\n(.*?)```\s*", re.S)


class MathWithPython:
    """`step` takes a piece of the reply: one that ends in a call, or the last. `max_calls=0` switches the tool off."""

    def __init__(self, system: str, template: str, rewards: dict[str, float], max_calls: int, **limits: Any) -> None:
        self.system, self.template, self.rewards, self.max_calls = system, template, rewards, max_calls
        self.limits = limits
        self.box = Sandbox(**limits)

    def reset(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        self.close()
        self.row = row
        self.outputs: list[str] = []
        self.written = ""
        self.computed = False
        chat = [{"role": "user", "content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
        *earlier, last = chat
        parts = last["content"] if isinstance(last["content"], list) else [{"text": last["content"]}]
        self.question = "".join(str(part.get("text", "")) for part in parts)
        # Chat templates allow one system message, and only first.
        system = "\n\n".join(filter(None, [self.system, *(m["content"] for m in earlier if m["role"] == "system")]))
        return [
            *[{"role": "system", "content": system}] * bool(system),
            *(message for message in earlier if message["role"] != "system"),
            last | {"content": self.template.replace("{question}", self.question)},
        ]

    def step(self, reply: str) -> Step:
        # A box within a call is code, and no answer.
        self.written += _CALL.sub("\n", reply)
        if not self.max_calls or CLOSE not in reply or len(self.outputs) > self.max_calls:
            return self._graded()
        ok = False
        if len(self.outputs) == self.max_calls:
            output = "No calls are left. Give your answer."
        elif call := _CALL.search(reply):
            output, ok = self._run(code_of(call[0]))
        else:
            output = f"Nothing was run: put the code between {OPEN} and {CLOSE}."
        self.computed |= ok and bool(output)
        self.outputs.append(output)
        return Step(f"\n```output\n{output or '(Nothing was printed.)'}\n```\n", info={"ran": ok})

    def expert(self) -> str | None:
        """None where the way to the answer is unknown: a bare box would teach a model to guess."""
        if not (self.max_calls and (code := self.row.get("expert_code"))):
            return None
        # A grammar holds an episode of one call to the bare call and the bare box.
        if self.max_calls == 1:
            return right_answer(self.row) if self.outputs else write_call(code)
        if self.outputs:
            return f"The answer is {right_answer(self.row)}."
        return "\n".join(filter(None, [self.row.get("expert_plan"), OPEN, code, CLOSE]))

    def close(self) -> None:
        self.box.close()

    def _run(self, code: str) -> tuple[str, bool]:
        result = _run_alone(code, **self.limits) if self.max_calls == 1 else self.box.run(code)
        return result.output.strip(), result.ok

    def _graded(self) -> Step:
        right = math_answer([self.written], [self.row["answer"]])[0] == 1
        # Code pays only beside a right answer, so under any weights a right reply beats every wrong one.
        earned = {"accuracy": right, "code_format": right and self.computed}
        parts = {name: weight * earned[name] for name, weight in self.rewards.items()}
        return Step(None, sum(parts.values()), True, right, parts)


def code_of(call: str) -> str:
    """The code in a call. Models that were taught other tools wrap it in a fence, or in JSON."""
    code = call.removeprefix(OPEN).removesuffix(CLOSE)
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        code = str(json.loads(code)["arguments"]["code"])
    return textwrap.dedent(fenced[1] if (fenced := _FENCED.fullmatch(code)) else code).strip()


def write_call(code: str) -> str:
    return f"{OPEN}{code}{CLOSE}"


def right_answer(row: dict[str, Any]) -> str:
    return math_answer.gold_reply(row)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _run_alone(code: str, **limits: Any) -> Any:
    """An episode's only call leaves nothing to keep, so a group's equal calls are run once."""
    with Sandbox(**limits) as box:
        return box.run(code)
