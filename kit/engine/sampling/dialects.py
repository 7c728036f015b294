"""Reading a model family's own way of calling tools."""

import copy
import re
from contextlib import suppress
from typing import Any

from kit.core.errors import KitError
from kit.engine.sampling.templates import MARK
from kit.envs.calls import OPENING, call_at, split_thought, tool_call

_JSON_CALL = re.compile(r'\{\s*"name"\s*:(?=\s*"[^"]*"\s*,\s*"(?:parameters|arguments)")')


class Dialect:
    """`example` is how the template writes a call of a tool named MARK, and `template` is the model's own."""

    def __init__(self, example: str, tokenizer: Any, template: Any) -> None:
        found = _JSON_CALL.search(example)
        self.tokenizer, self.is_json = tokenizer, found is not None
        self.opening = example[: found.start() if found else example.find(MARK)].strip()
        if not self.is_json:
            _add_response_template(tokenizer, template)

    def neutral(self, text: str, whole: str, prefix: str, tools: Any) -> str:
        """A reply with its calls in the neutral format. `whole` has its end token too, and `prefix` came before."""
        if self.is_json and self.opening == OPENING:
            return text
        thought, rest = split_thought(text)
        if self.is_json:
            return thought + self._tagged(rest)
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            message = self.tokenizer.parse_response(whole, prefix=prefix, tools=tools)
            if calls := [call["function"] for call in message.get("tool_calls") or ()]:
                written = [tool_call(call["name"], **call.get("arguments") or {}) for call in calls]
                return thought + "\n".join([message.get("content") or "", *written]).lstrip()
        # A call that was begun and cannot be read is malformed, and no final answer.
        marker = next(iter(self.opening.split()), None)
        return text + OPENING * bool(marker and marker in rest and marker != OPENING)

    def _tagged(self, text: str) -> str:
        """Llama writes a bare JSON object."""
        done = ""
        while found := _JSON_CALL.search(text):
            call, end = call_at(text, found.start())
            if call.error:
                return done + text[: found.start()] + OPENING + text[found.start() :]
            done, text = done + text[: found.start()] + tool_call(call.name, **call.arguments), text[end:]
        return done + text


def _add_response_template(tokenizer: Any, template: Any) -> None:
    """Transformers parses a reply by a response template, which a model ships or TRL knows."""
    if getattr(tokenizer, "response_template", None):
        return
    from trl.chat_template_utils import add_response_schema

    parser = copy.copy(tokenizer)
    parser.chat_template = template
    try:
        parser = add_response_schema(parser)
    except ValueError:
        raise KitError(
            f"The tool calls of {tokenizer.name_or_path} cannot be read: they are no JSON, and its tokenizer has no "
            "response_template. Choose another model, or pass a chat_template= that writes calls as JSON."
        ) from None
    # It is saved with the tokenizer, as TRL would not know the template once options are set in it.
    tokenizer.response_template = parser.response_template
