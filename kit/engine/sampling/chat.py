"""Between messages and token ids. A conversation grows by appending ids, never by being rendered again."""

from typing import TYPE_CHECKING, Any

from kit.core.actions import content_text
from kit.core.episodes import Message, Observation, Turn
from kit.core.errors import KitError
from kit.core.images import images_in, map_images

if TYPE_CHECKING:
    from kit.engine.vision import Vision

_MARK = "KIT-REPLY-MARK"
_THINK = "<think>"


class Chat:
    def __init__(self, tokenizer: Any, model_end_ids: int | list[int] | None = None, **template_options: Any) -> None:
        self.tokenizer, self.template_options = tokenizer, template_options
        self.vision: Vision | None = None
        closing = self.encode(self._after_reply("?"))[0]
        added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
        # The template's end of turn, the tokenizer's and the model's may all differ, and any one ends a reply.
        self.end_of_turn: int = closing if closing in added else tokenizer.eos_token_id
        listed = model_end_ids if isinstance(model_end_ids, list) else [model_end_ids]
        self.end_ids = frozenset(t for t in (self.end_of_turn, tokenizer.eos_token_id, *listed) if t is not None)
        opening = self._render([{"role": "user", "content": "?"}])
        self._opened = opening[opening.rindex(_THINK) :] if opening.rstrip().endswith(_THINK) else ""

    def encode(self, text: str) -> list[int]:
        # The template writes the start token itself.
        return self.tokenizer.encode(text, add_special_tokens=False)

    def context(self, observation: Observation, previous: Turn | None = None) -> list[int]:
        """The ids that the model sees next."""
        if not isinstance(observation, str):
            return self._fresh(observation)
        if previous is None:
            return self.encode(self._render([{"role": "user", "content": observation}]))
        if previous.paused:
            return previous.context + previous.tokens + self.encode(observation)
        bridge = self.encode(self._after_reply(observation))
        if previous.tokens[-1] in self.end_ids and bridge[0] in self.end_ids:
            bridge = bridge[1:]
        return previous.context + previous.tokens + bridge

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def text(self, tokens: list[int], continued: bool = False) -> str:
        """A reply as rewards should see it: special tokens kept, and a thought that the template opened restored."""
        body = tokens[:-1] if tokens and tokens[-1] in self.end_ids else tokens
        return ("" if continued else self._opened) + self.decode(body)

    def _fresh(self, messages: list[Message]) -> list[int]:
        if not (images := images_in(messages)):
            return self.encode(self._render([_plain(message) for message in messages]))
        if self.vision is None:
            raise KitError(
                "The task shows pictures, and this model reads only text. Choose a vision-language model, or give "
                "the task images=1 and leave the model to the kit."
            )
        # A template writes one placeholder for a picture, and text may hold the same characters.
        rendered = self._render(map_images(_escaped(messages, self.vision.placeholder), lambda image: ""))
        first, *rest = (
            text.replace(_MARK, self.vision.placeholder) for text in rendered.split(self.vision.placeholder)
        )
        if len(rest) != len(images):
            raise KitError(
                f"The model's chat template shows {len(rest)} of {len(images)} pictures. Put each in a user's "
                'message, as {"type": "image", "image": picture}.'
            )
        ids = self.encode(first)
        for image, text in zip(images, rest, strict=True):
            ids += self.vision.picture(image).ids + self.encode(text)
        return ids

    def _after_reply(self, user_text: str) -> str:
        roles_and_texts = [("user", "?"), ("assistant", _MARK), ("user", user_text)]
        return self._render([{"role": role, "content": text} for role, text in roles_and_texts]).split(_MARK, 1)[1]

    def _render(self, messages: list[Message]) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self.template_options
        )


def _plain(message: Message) -> Message:
    """A text model's template takes no list of parts."""
    return (
        message | {"content": content_text(message["content"])} if isinstance(message.get("content"), list) else message
    )


def _escaped(value: Any, placeholder: str) -> Any:
    if isinstance(value, list):
        return [_escaped(item, placeholder) for item in value]
    if isinstance(value, dict):
        return {key: _escaped(item, placeholder) for key, item in value.items()}
    return value.replace(placeholder, _MARK) if isinstance(value, str) else value
