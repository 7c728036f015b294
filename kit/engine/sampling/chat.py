"""Between messages and token ids. A conversation grows by appending ids, never by being rendered again."""

import functools
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kit.core.actions import content_text
from kit.core.episodes import Episode, Message, Observation, Turn, appends, bare, is_taught, tools_of, with_tools
from kit.core.errors import KitError
from kit.core.images import images_in, map_images
from kit.engine.sampling.dialects import Dialect
from kit.engine.sampling.templates import MARK, QUESTION, Template, calling
from kit.envs.calls import as_message, calls_of

if TYPE_CHECKING:
    from kit.engine.vision import Vision

_THINK, _THOUGHT = "<think>", "</think>"
_REPLY: Message = {"role": "assistant", "content": MARK}
_ROLES = ("system", "user", "assistant", "tool")
# How the prompts of some chat template begin.
_RENDERED = re.compile(
    r"\s*(<\|(im_start|begin_of_text|start_header_id|start|system|user|turn)\|?>|<start_of_turn>|<bos>)"
)


class Chat:
    """`thinking` sets a hybrid model's mode, `chat_template` replaces its template, and `date` is the day that shows.

    Other options are the template's own, as in TRL's `chat_template_kwargs`.
    """

    def __init__(
        self,
        tokenizer: Any,
        model_end_ids: int | list[int] | None = None,
        *,
        thinking: bool | None = None,
        chat_template: str | None = None,
        date: str | None = None,
        **options: Any,
    ) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer, chat_template, options, date)
        self.vision: Vision | None = None
        self.hybrid = self.template.switch is not None
        self.think(None if self.template.switch in options else thinking)
        special = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        listed = model_end_ids if isinstance(model_end_ids, list) else [model_end_ids]
        declared = {token for token in (tokenizer.eos_token_id, *listed) if token is not None}
        before, _, after = self.template.render([QUESTION, _REPLY, QUESTION]).partition(MARK)
        closing = self._closing = next(iter(self.encode(after)), -1)
        # Where a reply must name a channel before its text, it is several messages, and closing one does not end it.
        lead_in = _beyond(self.template.render([QUESTION]), before)
        has_channels = special.intersection(self.encode(lead_in.replace(_THINK, "").replace(_THOUGHT, "")))
        self._lead_in = lead_in if has_channels else ""
        ends = closing in special and (closing in declared or not has_channels)
        # The template's end of turn, the tokenizer's and the model's may all differ, and any one ends a reply.
        self.end_of_turn: int = closing if ends else tokenizer.eos_token_id
        self.end_ids = frozenset({self.end_of_turn, *declared})

    def think(self, on: bool | None) -> None:
        """Switch a hybrid model's thinking. None leaves it as it is."""
        if on is not None:
            self.template.think(on)
        # What the template writes between a question and its reply.
        self._header = self.template.render([{"role": "user", "content": MARK}]).rpartition(MARK)[2]
        self._opened = self._header[self._header.rindex(_THINK) :] if self._header.rstrip().endswith(_THINK) else ""
        # A template may begin the reply with a tag of its own, which a past reply or a demonstration holds itself.
        past = self.template.render([QUESTION, _REPLY, QUESTION]).partition(MARK)[0]
        self._begun = "" if _THINK in self._header else _beyond(past, self.template.render([QUESTION]))

    def encode(self, text: str) -> list[int]:
        # The template writes the start token itself.
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def context(self, observation: Observation, previous: Turn | None = None) -> list[int]:
        """The ids that the model sees next."""
        if previous is None and isinstance(observation, str) and _RENDERED.match(observation):
            return self.encode(self._already_rendered(observation))
        if previous is None or not (isinstance(observation, str) or appends(observation)):
            return self._fresh(bare(observation), tools_of(observation))
        if previous.paused and isinstance(observation, str):
            return previous.context + previous.tokens + self.encode(observation)
        return self._continued(previous, bare(observation))

    def text(self, tokens: list[int], continued: bool = False) -> str:
        """A reply as rewards should see it: special tokens kept, and a thought that the template opened restored."""
        body = tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens
        return ("" if continued else self._opened) + self.decode(body)

    def neutral(self, turn: Turn, tools: Any) -> str:
        """A reply with its tool calls in the format that environments read."""
        return self._dialect.neutral(turn.text, self.decode(turn.tokens), self._header, tools)

    def turns(self, messages: list[Message], tools: Any = None) -> list[Turn]:
        """A turn for each reply that a chat teaches, with the ids that a rollout would have had."""
        turns: list[Turn] = []
        taught: list[Turn] = []
        since: list[Message] = []
        for message in messages:
            if message["role"] != "assistant" or not (turns or since):
                since.append(message)
                continue
            observation = since if turns else with_tools(since, tools)
            context = self._continued(turns[-1], since) if turns else self.context(observation)
            tokens = self._written(message)
            turns.append(Turn(observation, self.text(tokens), context, tokens, masks=[None] * len(tokens)))
            taught += turns[-1:] if is_taught(message) else []
            since = []
        return taught

    def tokenized(self, episode: Episode) -> Episode:
        """A copy of an episode that an expert played, with the ids that it would have had from the model."""
        turns: list[Turn] = []
        has_tools = False
        for turn in episode.turns:
            previous = turns[-1] if turns else None
            has_tools |= bool(tools_of(turn.observation))
            if has_tools and "tool_calls" in (message := as_message(turn.text)):
                tokens = self._written(message)
            elif previous and previous.paused and isinstance(turn.observation, str):
                tokens = self.encode(turn.text) + [self.end_of_turn] * (not turn.paused)
            else:
                tokens = self._written({"content": turn.text})[: -1 if turn.paused else None]
            context = self.context(turn.observation, previous)
            turns.append(replace(turn, context=context, tokens=tokens, masks=[None] * len(tokens)))
        return replace(episode, turns=turns)

    def _fresh(self, messages: list[Message], tools: Any) -> list[int]:
        """A closing message of the assistant's is the start of the reply."""
        begun = ""
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            *messages, last = messages
            begun = content_text(last["content"]).removeprefix(self._opened or self._begun)
        shown, images = self._readable(messages)
        return self._with_pictures(self.template.render(shown, tools) + begun, images)

    def _continued(self, previous: Turn, messages: list[Message]) -> list[int]:
        """What the template writes after a reply is cut from a made-up chat, as TRL does."""
        shown, images = self._readable(messages)
        results = bool(shown) and shown[0]["role"] == "tool"
        reply = calling(shown[0].get("name") or "tool") if results else _REPLY
        bridge = self._with_pictures(self.template.render([QUESTION, reply, *shown]).partition(MARK)[2], images)
        if results:
            bridge = bridge[self._end_in(bridge) :]
        if previous.tokens[-1] in self.end_ids and bridge[0] in (*self.end_ids, self._closing):
            bridge = bridge[1:]
        return previous.context + previous.tokens + bridge

    def _written(self, message: Message) -> list[int]:
        """The tokens with which the model would write this message, up to its end."""
        text = content_text(message.get("content")).removeprefix(self._begun)
        if (thought := message.get("reasoning_content")) and _THOUGHT not in self._header:
            text = f"{_THINK}\n{thought}\n{_THOUGHT}\n\n{text}"
        if self._opened:
            text = text.removeprefix(_THINK).lstrip("\n") if _THOUGHT in text else f"{_THOUGHT}\n\n{text}"
        if not calls_of(message):
            lead_in = "" if text.startswith(self._lead_in[:2]) else self._lead_in
            return [*self.encode(lead_in + text), self.end_of_turn]
        calls, end = self._calls(_plain(message | {"content": ""}))
        return [*self.encode(text + "\n" * bool(text and not text.endswith("\n")) + calls), end]

    def _calls(self, message: Message) -> tuple[str, int]:
        """How the template writes a message's calls, and the token that ends them."""
        message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        # GLM ends them with the token that opens their result.
        result = {"role": "tool", "name": message["tool_calls"][0]["function"]["name"], "content": "?"}
        written = _beyond(self.template.render([QUESTION]), self.template.render([QUESTION, message, result]))
        tokens = self.encode(re.sub(rf"^\s*(?:{_THINK})?\s*{_THOUGHT}\s*", "", written))
        end = self._end_in(tokens)
        return self.decode(tokens[:end]), tokens[end]

    def _end_in(self, tokens: list[int]) -> int:
        for at, token in enumerate(tokens):
            if token in self.end_ids:
                return at
        raise KitError("The chat template ends a tool call with none of the model's end tokens. Pass chat_template=.")

    @functools.cached_property
    def _dialect(self) -> Dialect:
        # An adapter's template is its base's, with lines before it.
        own, stock = self.template.own, self.template.stock
        template = stock if stock and str(own).endswith(str(stock)) else own
        return Dialect(self._calls(calling(MARK, "?"))[0], self.tokenizer, template)

    def _already_rendered(self, prompt: str) -> str:
        # With its thinking switched either way.
        if self._header.partition(_THINK)[0].strip() not in prompt:
            raise KitError(
                "The prompt has been through a chat template, but not through this model's with "
                "add_generation_prompt=True. Give its messages instead."
            )
        return prompt

    def _readable(self, messages: list[Message]) -> tuple[list[Message], list[Any]]:
        """The messages as the template can take them, and their pictures."""
        for message in messages:
            _check(message)
        if not (images := images_in([{"content": message.get("content")} for message in messages])):
            return list(map(_plain, messages)), []
        if self.vision is None:
            raise KitError(
                "The task shows pictures, and this model reads only text. Choose a vision-language model, or give "
                "the task images=1 and leave the model to the kit."
            )
        # A template writes one placeholder for a picture, and text may hold the same characters.
        return map_images(_escaped(messages, self.vision.placeholder), lambda image: ""), images

    def _with_pictures(self, rendered: str, images: list[Any]) -> list[int]:
        if not (images and self.vision):
            return self.encode(rendered)
        placeholder = self.vision.placeholder
        first, *rest = (text.replace(MARK, placeholder) for text in rendered.split(placeholder))
        if len(rest) != len(images):
            raise KitError(
                f"The model's chat template shows {len(rest)} of {len(images)} pictures. Put each in a user's "
                'message, as {"type": "image", "image": picture}.'
            )
        ids, waiting = [], first
        for picture, text in zip(map(self.vision.picture, images), rest, strict=True):
            before, after = picture.margins
            ids += self.encode(waiting + before) + picture.ids
            waiting = after + text
        return ids + self.encode(waiting)


def _beyond(start: str, text: str) -> str:
    """What is left of `text` from where it parts from `start`, with no tag cut in two."""
    shared = text[: next((at for at, own in enumerate(start) if text[at : at + 1] != own), len(start))]
    return text[len(shared if shared == start else re.sub(r"<[^<>]*$", "", shared)) :]


def _check(message: Message) -> None:
    """Templates pass over what they do not know in silence."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    known = all(isinstance(part, dict) and (isinstance(part.get("text"), str) or "image" in part) for part in parts)
    has_text = isinstance(content, str | list) or (content is None and message.get("tool_calls"))
    if not (message.get("role") in _ROLES and known and has_text):
        raise KitError(
            f'The model would not see the message {message!r:.120}. It needs a "role" of {", ".join(_ROLES)}, and a '
            '"content" of text, or of parts such as {"type": "text", "text": "..."}.'
        )


def _plain(message: Message) -> Message:
    """A text model's template takes no list of parts."""
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    plain["content"] = content_text(message.get("content"))
    return plain | ({"tool_calls": calls} if (calls := calls_of(message)) else {})


def _escaped(value: Any, placeholder: str) -> Any:
    if isinstance(value, list):
        return [_escaped(item, placeholder) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item, placeholder) for key, item in value.items()}
    return value.replace(placeholder, MARK) if isinstance(value, str) else value
