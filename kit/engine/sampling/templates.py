"""A chat template, with its options and its gaps filled in by Jinja that goes before it.

The result is the tokenizer's own template, so the saved model prompts as it did in training.
"""

import datetime
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from kit.core.episodes import Message
from kit.core.errors import KitError

MARK = "KIT-REPLY-MARK"
NO_TEMPLATE = (
    "has no chat template. Choose its instruction-tuned version, or pass chat_template= with that version's name, "
    "a .jinja file or a template's text."
)
QUESTION: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": "!"}
# What hybrid models call their switch.
_SWITCHES = ("enable_thinking", "thinking")
_FIXES = Path(__file__).with_name("template_fixes")


def calling(name: str, value: str = MARK) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": {"key": value}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


# For each thing that a template may lack, a chat and tools in which it must show MARK. Fixes run in this order.
_PROBES: dict[str, tuple[list[Message], Any]] = {
    "tools": ([QUESTION], [{"type": "function", "function": {"name": MARK, "description": "", "parameters": {}}}]),
    "calls": ([QUESTION, calling("f"), QUESTION], None),
    "results": ([QUESTION, calling("f", "?"), {"role": "tool", "name": "f", "content": MARK}], None),
    "late_system": ([QUESTION, ANSWER, {"role": "system", "content": MARK}], None),
    "system": ([{"role": "system", "content": MARK}, QUESTION], None),
    "text": ([{"role": "user", "content": MARK}], None),
}


class Template:
    def __init__(self, tokenizer: Any, source: str | None, options: dict[str, Any], date: str | None) -> None:
        self.tokenizer, self.options = tokenizer, options
        self.stock = tokenizer.chat_template
        self.own = read_template(source) if source else self.stock
        if not self.own:
            raise KitError(f"{tokenizer.name_or_path} {NO_TEMPLATE}")
        # Some templates write today's date, and a resumed run must see the prompts that it began with.
        self._clock = {"strftime_now": datetime.datetime.fromisoformat(date).strftime} if date else {}
        self._lacks: dict[str, bool] = {}
        self._install()
        if self.lacks("text") and MARK not in self.render(*_PROBES["text"]):
            raise KitError("The chat template does not show the user's message. Pass another chat_template=.")
        self.switch = next((name for name in _SWITCHES if self._is_switch(name)), None)

    def think(self, on: bool) -> None:
        if self.switch:
            self.options = self.options | {self.switch: on}
            self._install()

    def render(self, messages: list[Message], tools: Any = None) -> str:
        """The prompt for the assistant's next reply."""
        roles = [message["role"] for message in messages]
        used = {"tools": tools, "calls": tools or any("tool_calls" in message for message in messages)}
        used |= {"results": tools or "tool" in roles, "late_system": "system" in roles[1:]}
        for feature in filter(used.get, used):
            self.lacks(feature)
        if roles[0] == "system" or self._lacks.get("tools"):
            self.lacks("system")
        if any(len(message.get("tool_calls") or ()) > 1 for message in messages) and not self._shows_a_second_call:
            raise KitError(
                "The model's chat template takes one tool call a reply, and a reply has several. Give each call an "
                "assistant's message of its own, followed by its result, or choose another model."
            )
        try:
            return self._apply(messages, tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise KitError(
                f"The model's chat template refuses a conversation of {', '.join(roles)}: {str(error).rstrip('.')}. "
                "Mend the conversation, or pass another chat_template=."
            ) from None

    def lacks(self, feature: str) -> bool:
        """Whether the model's own template cannot show this. If so, the fix is put in."""
        if feature not in self._lacks:
            # The fix for tools asks for calls in its own format.
            self._lacks[feature] = not self._shows(*_PROBES[feature]) or (feature == "calls" and self.lacks("tools"))
            self._install()
        return self._lacks[feature]

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> str:
        options |= self._clock | {"tools": tools or None, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _shows(self, messages: list[Message], tools: Any) -> bool:
        with suppress(TemplateError, TypeError, ValueError):
            return MARK in self._apply(messages, tools)
        return False

    @cached_property
    def _shows_a_second_call(self) -> bool:
        both = calling("f") | {"tool_calls": calling("f", "?")["tool_calls"] + calling("f")["tool_calls"]}
        return self._shows([QUESTION, both, QUESTION], None)

    def _is_switch(self, name: str) -> bool:
        with suppress(TemplateError, TypeError, ValueError):
            return len({self._apply([QUESTION], None, **{name: on}) for on in (True, False)}) > 1
        return False

    def _install(self) -> None:
        lines = [
            f"{{%- set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
            for name, value in self.options.items()
        ]
        lines += [(_FIXES / f"{feature}.jinja").read_text() for feature in _PROBES if self._lacks.get(feature)]

        def whole(own: str) -> str:
            # An adapter's template has its earlier run's lines already.
            return "".join(line for line in lines if not own.startswith(line)) + own

        named = isinstance(self.own, dict)
        self.tokenizer.chat_template = {k: whole(own) for k, own in self.own.items()} if named else whole(self.own)


def read_template(source: str) -> Any:
    """From its text, a file, or the folder or Hub id of a model or an adapter."""
    source = str(source)
    if "{{" in source or "{%" in source:
        return source
    if (path := Path(source).expanduser()).is_file():
        return path.read_text(encoding="utf-8-sig")
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError):
        if found := AutoTokenizer.from_pretrained(str(path) if path.is_dir() else source).chat_template:
            return found
    raise KitError(f'chat_template="{source}" is no template, file or model that has one. Give one of those.')
