"""Holding replies to a JSON schema, a regular expression or a list."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from kit.core.episodes import Mask
from kit.core.errors import KitError
from kit.engine.sampling.chat import Chat
from kit.envs.task import GrammarSpec

# One way to space JSON, so that the model's choices are about content.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
GRAMMARS_KEPT, MASKS_KEPT = 256, 2048


class Grammars:
    """One tokenizer's grammars. They share their masks, and the latest are kept compiled."""

    def __init__(self, chat: Chat, vocabulary: int) -> None:
        self.chat, self._vocabulary = chat, vocabulary
        self._bytes = (vocabulary + 31) // 32 * 4
        self._by_bits: WeakValueDictionary[bytes, Mask] = WeakValueDictionary()
        self.only = lru_cache(MASKS_KEPT)(self._only)
        self._compiled = lru_cache(GRAMMARS_KEPT)(self._compile)
        self._tokens_with = lru_cache(4)(self._spelling_out)

    def __call__(self, spec: GrammarSpec | None) -> "Grammar | None":
        return None if spec is None else self._compiled(json.dumps(spec, default=dict))

    def mask(self, bits: bytes) -> Mask:
        bits = bits[: self._bytes].ljust(self._bytes, b"\0")
        mask = self._by_bits.get(bits)
        if mask is None:
            mask = self._by_bits[bits] = Mask(bits, int.from_bytes(bits).bit_count())
        return mask

    def _only(self, *tokens: int) -> Mask:
        allowed = np.zeros(self._bytes * 8, dtype=bool)
        allowed[list(tokens)] = True
        return self.mask(np.packbits(allowed, bitorder="little").tobytes())

    def _compile(self, written: str) -> "Grammar":
        spec = json.loads(written)
        if isinstance(spec, list):
            return Grammar(partial(_InList, self, self._tree(spec)), self.only, spec)
        matcher = self._matcher(spec)
        return Grammar(lambda: _InMatcher(self, matcher.deep_copy()), self.only, spec)

    def _tree(self, replies: Iterable[str]) -> dict:
        # Each reply has one spelling in tokens, so a choice between tokens is a choice between replies.
        root: dict = {}
        for reply in replies:
            node = root
            for token in [*self.chat.encode(reply), self.chat.end_of_turn]:
                node = node.setdefault(token, {})
        if not root:
            raise KitError("The grammar is an empty list. List the replies that the model may write.")
        return root

    def _matcher(self, spec: dict[str, Any] | str) -> Any:
        from llguidance import LLMatcher

        if isinstance(spec, str):
            grammar = LLMatcher.grammar_from_regex(spec)
        else:
            grammar = LLMatcher.grammar_from_json_schema(spec, defaults=JSON_STYLE)  # type: ignore[arg-type]
        matcher = LLMatcher(self._tokens_with(self._tags_in(spec)), grammar, log_level=0)
        if matcher.is_error():
            raise KitError(f"The task's grammar cannot be compiled: {matcher.get_error()}")
        return matcher

    def _tags_in(self, spec: dict[str, Any] | str) -> frozenset[str]:
        """The added tokens, such as <think>, that a grammar spells out."""
        written = (spec if isinstance(spec, str) else json.dumps(spec, ensure_ascii=False)).replace("\\", "")
        added = self.chat.tokenizer.get_added_vocab()
        reserved = (tag for tag, token in added.items() if self._tokens.is_special_token(token))
        return frozenset(tag for tag in reserved if tag in written and added[tag] not in self.chat.end_ids)

    def _spelling_out(self, tags: frozenset[str]) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        added = self.chat.tokenizer.get_added_vocab()
        return (
            LLTokenizer(TokenizerWrapper(_WithTags(self._tokens, {t: added[t] for t in tags})))
            if tags
            else self._tokens
        )

    @cached_property
    def _tokens(self) -> Any:
        from llguidance.hf import from_tokenizer

        tokenizer = self.chat.tokenizer
        return from_tokenizer(tokenizer, max(self._vocabulary, len(tokenizer)), self.chat.end_of_turn)


class _WithTags:
    """A vocabulary in which some tags are text. llguidance lets no pattern match an added token."""

    def __init__(self, plain: Any, tags: dict[str, int]) -> None:
        self._plain, self._tags = plain, {tag.encode(): token for tag, token in tags.items()}
        self._splitter = re.compile(b"(" + b"|".join(map(re.escape, self._tags)) + b")")
        every, spelt = range(plain.vocab_size), {token: tag for tag, token in self._tags.items()}
        self.tokens = [spelt.get(token) or plain.decode_bytes([token]) for token in every]
        self.special_token_ids = [token for token in every if plain.is_special_token(token) and token not in spelt]
        self.eos_token_id, self.bos_token_id = plain.eos_token, None

    def __call__(self, text: bytes) -> list[int]:
        tokens: list[int] = []
        for piece in self._splitter.split(text):
            tokens += [self._tags[piece]] if piece in self._tags else self._plain.tokenize_bytes(piece)
        return tokens


class _InList:
    def __init__(self, grammars: Grammars, node: dict) -> None:
        self.grammars, self.node = grammars, node

    def forced(self) -> list[int]:
        """The tokens that must come next, if there is no choice."""
        return list(self.node) if len(self.node) == 1 else []

    def allowed(self) -> Mask:
        return self.grammars.only(*self.node)

    def advance(self, token: int) -> None:
        self.node = self.node[token]


class _InMatcher:
    def __init__(self, grammars: Grammars, matcher: Any) -> None:
        self.grammars, self.matcher = grammars, matcher

    def forced(self) -> list[int]:
        return [self.grammars.chat.end_of_turn] if self.matcher.is_stopped() else self.matcher.compute_ff_tokens()

    def allowed(self) -> Mask:
        return self.grammars.mask(self.matcher.compute_bitmask())

    def advance(self, token: int) -> None:
        if not self.matcher.consume_token(token):
            raise KitError(f"The task's grammar failed mid-reply; simplify it. {self.matcher.get_error()}")


# Where one reply stands in its grammar.
Cursor = _InList | _InMatcher


class Grammar(NamedTuple):
    start: Callable[[], Cursor]
    only: Callable[..., Mask]
    spec: GrammarSpec
