"""A logged trajectory in this model's tokens."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kit.core.episodes import Episode, Turn
from kit.core.errors import KitError
from kit.core.images import images_in
from kit.store.logs import Trajectory

if TYPE_CHECKING:
    from kit.engine.policy import Policy


@dataclass(eq=False)
class Sample:
    """Each list has a value for every token that was written."""

    episode: Episode
    group: str
    advantages: list[float]
    # What the update is clipped against. NaN where the log does not say, until the starting model has.
    anchors: list[float]
    # How many tokens a grammar allowed, or -1 where there was none.
    options: list[int]


def has_pictures(trajectory: Trajectory) -> bool:
    return any(images_in(turn["prompt"]) for turn in trajectory.turns)


def sample_of(policy: "Policy", trajectory: Trajectory, advantages: list[float]) -> Sample:
    turns: list[Turn] = []
    # Ids do not hold a picture's pixels, so such contexts are made again.
    afresh = {"prompt_ids": None} if has_pictures(trajectory) else {}
    for number, logged in enumerate(trajectory.turns, 1):
        turn = _turn(policy, logged | afresh, turns[-1] if turns and logged.get("continues") else None)
        if (length := len(turn.context) + len(turn.tokens)) > policy.longest_context:
            raise KitError(
                f"{trajectory.place}, turn {number} has {length} tokens, and the model takes {policy.longest_context}. "
                "Nothing is cut to fit: remove the line, or choose a model with a longer context."
            )
        turns.append(turn)
    return Sample(
        Episode({}, turns),
        trajectory.group,
        [advantage for turn, advantage in zip(turns, advantages, strict=True) for _ in turn.tokens],
        [logprob for turn in turns for logprob in turn.logprobs],
        [mask.count if mask else -1 for turn in turns for mask in turn.masks],
    )


def _turn(policy: "Policy", logged: dict[str, Any], previous: Turn | None) -> Turn:
    chat, prompt, response = policy.chat, logged["prompt"], logged["response"]
    turn = Turn(prompt, response, paused=bool(logged.get("paused")))
    continued = previous is not None and previous.paused
    logprobs, allowed = logged.get("logprobs") or [], None
    if _ids_fit(policy, logged, continued):
        turn.context, turn.tokens = logged.get("prompt_ids") or [], logged["response_ids"]
        allowed = logged.get("allowed")
    else:
        # A thought that the template opens is in the context already.
        written = chat.encode(response.removeprefix(chat.text([], continued)))
        turn.tokens = written if turn.paused and written else [*written, chat.end_of_turn]
        # Servers differ in whether they report the token that ends a reply.
        if logged.get("response_ids") or len(logprobs) not in (len(written), len(turn.tokens)):
            logprobs = []
    turn.context = turn.context or chat.context(prompt, previous)
    turn.logprobs = [*logprobs, *[math.nan] * (len(turn.tokens) - len(logprobs))]
    turn.masks = [policy.grammars.only(*ids) if ids else None for ids in allowed or [None] * len(turn.tokens)]
    return turn


def _ids_fit(policy: "Policy", logged: dict[str, Any], continued: bool) -> bool:
    """Whether the logged ids are this tokenizer's, and the response has not been edited since."""
    if not (ids := logged.get("response_ids")):
        return False
    every_list = [ids, logged.get("prompt_ids"), *(logged.get("allowed") or [])]
    known = max(max(own) for own in every_list if own) < policy.model.get_input_embeddings().weight.shape[0]
    return known and policy.chat.text(ids, continued) == logged["response"]
