"""The whole design in plain types: an environment shows something, the model replies, a reward comes back."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

Row = dict[str, Any]
Message = dict[str, Any]
# A string is the next user message. A list of chat messages starts a fresh context, unless `appends` says otherwise.
# Its first message may carry two keys of the kit's own: "append", and "tools" with the schemas to show.
Observation = str | list[Message]
# An episode as `Episode.record` gives it.
Record = dict[str, Any]
# A token is "the choice" where the grammar leaves a handful of options, as opposed to none or free text.
MOST_OPTIONS = 64
# In the `info` of a turn after which there was no room for another reply.
OUT_OF_ROOM = "out_of_room"


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply.

    `reward` is what training maximises, and `parts` breaks it down by name for the plots.
    `success` is the true outcome, given with the last step: evaluation reports it, and nothing else.
    `turn_reward` judges this turn alone, and is no part of the episode's reward. `info` is kept in the turn's record.
    `failure` says that the reply broke the environment, and how: the episode gets its group's lowest reward.
    """

    observation: Observation | Message | None = None
    reward: float = 0.0
    done: bool = False
    success: bool | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    turn_reward: float | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    failure: str | None = None


class Env(Protocol):
    """One episode. May also have `close()`, `chat_tools`, and `expert()`, which gives a right reply."""

    def reset(self, row: Row) -> Observation: ...

    def step(self, reply: str) -> Step: ...


def as_messages(observation: Observation) -> list[Message]:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else observation


def appends(messages: list[Message]) -> bool:
    """Whether these messages go on with the conversation. No conversation begins with a tool's result."""
    return messages[0].get("role") == "tool" or bool(messages[0].get("append"))


def bare(observation: Observation) -> list[Message]:
    """Its messages, without the kit's own keys."""
    return [{k: v for k, v in message.items() if k not in ("append", "tools")} for message in as_messages(observation)]


def is_taught(message: Message) -> bool:
    """Whether SFT trains on it. OpenAI's "weight": 0, or "loss": false, keeps a reply as context alone."""
    return message["role"] == "assistant" and 0 not in (message.get("weight"), message.get("loss"))


def with_tools(observation: Observation, tools: list[dict[str, Any]] | None) -> Observation:
    if not tools:
        return observation
    first, *rest = as_messages(observation)
    return [first | {"tools": tools}, *rest]


def tools_of(observation: Observation) -> list[dict[str, Any]] | None:
    return as_messages(observation)[0].get("tools")


def expert_reply(env: Any) -> str | None:
    return env.expert() if hasattr(env, "expert") else None


@dataclass(frozen=True, eq=False)
class Mask:
    """The tokens that a grammar allows at one position, a bit each. Equal masks are one object."""

    bits: bytes
    count: int

    @cached_property
    def ids(self) -> list[int]:
        return [8 * at + bit for at, byte in enumerate(self.bits) if byte for bit in range(8) if byte >> bit & 1]


@dataclass
class Turn:
    """One reply, with the exact ids that the model saw and wrote."""

    observation: Observation
    text: str
    context: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    masks: list[Mask | None] = field(default_factory=list)
    cut_off: bool = False
    reward: float = 0.0
    parts: Mapping[str, float] = field(default_factory=dict)
    turn_reward: float | None = None
    info: Mapping[str, Any] = field(default_factory=dict)
    # It ended at one of the task's stop strings, so the next turn goes on with the same reply.
    paused: bool = False

    def record(self, ids: bool) -> dict[str, Any]:
        record: dict[str, Any] = {"observation": self.observation, "reply": self.text, "reward": self.reward}
        if self.turn_reward is not None:
            record["turn_reward"] = self.turn_reward
        if self.info:
            record["info"] = dict(self.info)
        if self.paused:
            record["paused"] = True
        if ids:
            record |= {"context_ids": self.context, "reply_ids": self.tokens, "logprobs": self.logprobs}
            # Log-probabilities mean nothing without the options that they were renormalised over.
            record["allowed"] = [mask.ids if mask and mask.count <= MOST_OPTIONS else None for mask in self.masks]
        return record


@dataclass
class Episode:
    """One attempt at a row. `lost` says why it could not be scored; such an episode counts nowhere."""

    row: Row
    turns: list[Turn] = field(default_factory=list)
    # None where it is not known.
    success: bool | None = None
    lost: str | None = None
    # How the model's own output broke a reward, an environment or a tool. Such an episode is scored.
    failure: str | None = None
    # An expert or a gold answer played it, and not the model.
    guided: bool = False

    @property
    def reward(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def parts(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for turn in self.turns:
            totals.update(turn.parts)
        return dict(totals)

    @property
    def length(self) -> int:
        """How many tokens the model wrote."""
        return sum(len(turn.tokens) for turn in self.turns)

    @property
    def cut_off(self) -> bool:
        return any(turn.cut_off for turn in self.turns)

    @property
    def out_of_room(self) -> bool:
        return any(OUT_OF_ROOM in turn.info for turn in self.turns)

    @property
    def metrics(self) -> dict[str, float]:
        """What its rewards passed to `log_metric`."""
        return dict(self.turns[-1].info.get("log_metric", {})) if self.turns else {}

    def record(self, ids: bool = False) -> Record:
        """The episode as the run folder stores it: text and scores, and if asked the ids too."""
        return {
            "row": self.row,
            "reward": self.reward,
            "parts": self.parts,
            "success": self.success,
            "lost": self.lost,
            "cut_off": self.cut_off,
            **({"failure": self.failure} if self.failure else {}),
            **({"guided": True} if self.guided else {}),
            "tokens": self.length,
            "turns": [turn.record(ids) for turn in self.turns],
        }
