"""Episodes as HTML, turn by turn."""

import io
import json
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from markupsafe import Markup

from kit.core.episodes import Message, Observation, Record, as_messages
from kit.core.errors import KitError
from kit.core.images import open_image
from kit.report.comparisons import verdict
from kit.report.markup import div, folded, image, tag, verbatim

PICTURE_SIDE = 640
LONGEST_TEXT = 20_000


def side_by_side(sides: Mapping[str, Record], *, turn: int | None = None, scores: bool = True) -> Markup:
    """`turn`, counted from 1, shows that one alone."""
    cards = []
    for title, record in sides.items():
        shown = turns(record["turns"], only=turn, scores=scores)
        content = [heading(title, record), shown, _right_answer(record)] if scores else [tag("b", title), shown]
        cards.append(div("kit-card", content))
    return div("kit-grid", cards)


def heading(title: str, record: Record) -> Markup:
    own = not (record["lost"] or record.get("guided"))
    look = {True: "kit-good", False: "kit-bad", None: ""}[record["success"] if own else None]
    badge = tag("span", verdict(record), class_=f"kit-badge {look}")
    if record["lost"]:
        return div("kit-row", tag("b", title, " "), badge)
    # Where success is unknown, the badge has the reward.
    reward = None if own and record["success"] is None else tag("span", f" reward {record['reward']:+.2f} ")
    parts = ", ".join(f"{name} {value:+.2f}" for name, value in record["parts"].items())
    return div("kit-row", tag("b", title, " "), badge, reward) + div("kit-dim", record.get("failure") or parts)


def _right_answer(record: Record) -> list[Markup]:
    answer = record["row"].get("answer")
    if record["success"] or answer is None:
        return []
    text = answer if isinstance(answer, str) else json.dumps(answer, default=str, ensure_ascii=False)
    return [div("kit-dim", "The right answer"), _text(text)]


def turns(played: list[Record], *, only: int | None = None, scores: bool = True) -> Iterator[Markup]:
    """A turn with no `reply` is one that awaits it."""
    previous: Record = {}
    for number, turn in enumerate(played, 1):
        if only in (None, number):
            repeated = previous.get("observation") if only is None else None
            label = f"Turn {number}" + ", within the same reply" * bool(previous.get("paused"))
            yield div(
                "kit-turn",
                div("kit-dim", label) if len(played) > 1 else None,
                _observation(turn["observation"], repeated),
                _reply(turn, scores, len(played) > 1) if "reply" in turn else None,
            )
        previous = turn


def _reply(turn: Record, scores: bool, one_of_many: bool) -> Iterator[Markup]:
    yield _text(turn["reply"], "kit-reply")
    if scores:
        facts = [f"reward {turn['reward']:+.2f}"] * one_of_many
        if turn.get("turn_reward") is not None:
            facts.append(f"turn reward {turn['turn_reward']:+.2f}")
        facts += [f"{name} {json.dumps(value, default=str):.80}" for name, value in (turn.get("info") or {}).items()]
        yield div("kit-dim", ", ".join(facts))


def _observation(observation: Observation, previous: Observation | None) -> Iterator[Markup]:
    """The latest message. What leads up to it, and what it repeats of the turn before, is folded away."""
    *earlier, latest = as_messages(observation)
    *earlier_before, latest_before = as_messages(previous or "")
    if earlier and earlier != earlier_before:
        summary = "Instructions" if [m["role"] for m in earlier] == ["system"] else f"Earlier messages ({len(earlier)})"
        yield folded(summary, ([div("kit-dim", message["role"]), _content(message)] for message in earlier))
    text, text_before = latest.get("content"), latest_before.get("content")
    if isinstance(observation, list) and previous and isinstance(text, str) and isinstance(text_before, str):
        lines, lines_before = text.split("\n"), text_before.split("\n")
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(lines[:-1], lines_before, strict=False))))
        if same:
            yield folded(f"{same} {'line' if same == 1 else 'lines'} as before", _text("\n".join(lines[:same])))
            latest = {"content": "\n".join(lines[same:])}
    yield from _content(latest)


def _content(message: Message) -> Iterator[Markup]:
    content = message.get("content")
    for part in content if isinstance(content, list) else [{"text": content}]:
        # A Dataset gives every part both keys.
        yield _text(str(part.get("text") or "")) if part.get("image") is None else _picture(part["image"])


def _text(text: str, class_: str = "") -> Markup:
    if len(text) > LONGEST_TEXT:
        half = LONGEST_TEXT // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return verbatim(text, class_)


def _picture(source: Any) -> Markup:
    try:
        small = open_image(source).copy()
    except KitError:
        return div("kit-dim", "(a picture that cannot be read)")
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=80)
    return image(file.getvalue(), "jpeg", "A picture")
