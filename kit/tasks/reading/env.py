"""The reading itself. Each turn is a fresh context, so a longer text takes more turns and no more memory."""

import re
from typing import NamedTuple

from kit.core import Step
from kit.rewards import exact_match

EMPTY = "(empty)"
# The thought has a tag of its own, since many models keep <think> for themselves. Theirs is accepted too.
_REPLY = re.compile(
    r"\s*(?:<think>.*?</think>\s*|<why>.*?</why>\s*){1,2}<check>\s*(yes|no)\s*</check>\s*"
    r"<update>(.*)</update>\s*<next>\s*(continue|end)\s*</next>\s*",
    re.S,
)


class Gates(NamedTuple):
    """What a reply decides: the new memory, or None to keep the old; and whether to stop."""

    memory: str | None
    end: bool


def parse_reply(reply: str) -> Gates | None:
    # Two replies in one would let the model hedge.
    match = reply.count("<check>") == 1 and _REPLY.fullmatch(reply)
    return Gates(match[2].strip() if match[1] == "yes" else None, match[3] == "end") if match else None


def write_reply(memory: str | None, end: bool, why: str = "") -> str:
    check, after = "no" if memory is None else "yes", "end" if end else "continue"
    return f"<why>{why}</why><check>{check}</check><update>{memory or ''}</update><next>{after}</next>"


class Rules(NamedTuple):
    instructions: str
    answer_instructions: str
    rewards: dict[str, float]
    memory_size: int
    exit_gate: bool
    # The memory can only be a copy of a chunk, and the answer one of the row's choices.
    copying: bool


class Reading:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def reset(self, row: dict) -> list[dict]:
        self.row, self.memory, self.read = row, "", 0
        self.evidence = {piece["chunk"] for piece in row["evidence"]}
        self.answering, self.well_formed = False, True
        return self._observe()

    @property
    def chunk(self) -> str:
        return self.row["chunks"][self.read]

    def step(self, reply: str) -> Step:
        if self.answering:
            return self._judge(reply)
        gates, held_evidence = parse_reply(reply), self.read in self.evidence
        # A reply that cannot be read changes nothing, and is never paid as a right "no".
        memory, end = gates or Gates(None, False)
        right = gates is not None and (memory is not None) == held_evidence
        self.well_formed &= gates is not None
        if memory is not None:
            self.memory = memory[: self.rules.memory_size]
        self.read += 1
        self.answering = (end and self.rules.exit_gate) or self.read == len(self.row["chunks"])
        return Step(
            self._observe(),
            turn_reward=self.rules.rewards["update_right" if right else "update_wrong"],
            info={"evidence": held_evidence, "updated": memory is not None, "memory": self.memory},
        )

    def replies(self) -> list[str] | None:
        """Everything that may be written now, where the memory is a copy."""
        if self.answering:
            return self.row["choices"] or None
        return [write_reply(memory, end) for memory in (None, self.chunk) for end in (False, True)]

    def expert(self) -> str:
        if self.answering:
            return self.write_answer(self.row["answers"][0])
        notes = " ".join(piece["text"] for piece in self.row["evidence"] if piece["chunk"] <= self.read)
        memory = self.chunk if self.rules.copying else notes
        sought = next((piece.get("about") for piece in self.row["evidence"] if piece["chunk"] >= self.read), None)
        why = f"Looking for {sought}." if sought else ""
        return write_reply(memory if self.read in self.evidence else None, self.read == max(self.evidence), why)

    def write_answer(self, answer: str) -> str:
        return answer if self.rules.copying else f"\\boxed{{{answer}}}"

    def _judge(self, reply: str) -> Step:
        rewards, beyond = self.rules.rewards, self.read - 1 - max(self.evidence)
        timing = "early" if beyond < 0 else "late" if beyond else "exact"
        right = bool(exact_match([reply], [self.row["answers"]])[0])
        parts = {
            "outcome": rewards["outcome"] * right,
            # Without the gate, where the reading stopped was not the model's doing.
            "exit": rewards[f"exit_{timing}"] * self.rules.exit_gate,
            "format": rewards["format"] * self.well_formed,
        }
        return Step(None, sum(parts.values()), True, right, parts, info={"exit": timing})

    def _observe(self) -> list[dict]:
        question, memory = f"Question: {self.row['question']}", f"Memory: {self.memory or EMPTY}"
        if self.answering:
            instructions, lines = self.rules.answer_instructions, [memory, question]
        elif self.rules.copying:
            # A small model judges best what it read last.
            instructions, lines = self.rules.instructions, [question, memory, f"Chunk: {self.chunk}"]
        else:
            # A group's memories differ and its chunk does not, so in this order the chunk is computed once.
            instructions, lines = self.rules.instructions, [question, f"Chunk: {self.chunk}", memory]
        return [{"role": "system", "content": instructions}, {"role": "user", "content": "\n".join(lines)}]
