"""Holding replies to a JSON schema, a regular expression or a list."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from kit.episodes import Mask
from kit.errors import KitError
from kit.sampling.chat import Chat
from kit.task import GrammarSpec

# One way to space JSON, so that the model's choices are about content.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Cursor(Protocol):
    """Where one reply stands in its grammar."""

    def forced(self) -> list[int]:
        """The tokens that must come next, if there is no choice."""

    def allowed(self) -> Mask: ...

    def advance(self, token: int) -> None: ...


class Grammar:
    def __init__(self, spec: GrammarSpec, chat: Chat, vocabulary: int) -> None:
        self.chat = chat
        self._bytes = (vocabulary + 31) // 32 * 4
        self._by_bits: WeakValueDictionary[bytes, Mask] = WeakValueDictionary()
        self._by_tokens: dict[tuple[int, ...], Mask] = {}
        self._start = self._matcher(spec, vocabulary) if isinstance(spec, str | Mapping) else self._tree(spec)

    def start(self) -> Cursor:
        return (
            _InList(self, self._start) if isinstance(self._start, dict) else _InMatcher(self, self._start.deep_copy())
        )

    def mask(self, bits: bytes) -> Mask:
        bits = bits[: self._bytes].ljust(self._bytes, b"\0")
        mask = self._by_bits.get(bits)
        if mask is None:
            mask = self._by_bits[bits] = Mask(bits, int.from_bytes(bits).bit_count())
        return mask

    def only(self, *tokens: int) -> Mask:
        if tokens not in self._by_tokens:
            allowed = np.zeros(self._bytes * 8, dtype=bool)
            allowed[list(tokens)] = True
            self._by_tokens[tokens] = self.mask(np.packbits(allowed, bitorder="little").tobytes())
        return self._by_tokens[tokens]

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

    def _matcher(self, spec: Mapping[str, Any] | str, vocabulary: int) -> Any:
        from llguidance import LLMatcher
        from llguidance.hf import from_tokenizer

        if isinstance(spec, str):
            grammar = LLMatcher.grammar_from_regex(spec)
        else:
            grammar = LLMatcher.grammar_from_json_schema(dict(spec), defaults=_JSON_STYLE)  # type: ignore[arg-type]
        size = max(vocabulary, len(self.chat.tokenizer))
        matcher = LLMatcher(from_tokenizer(self.chat.tokenizer, size, self.chat.end_of_turn), grammar, log_level=0)
        if matcher.is_error():
            raise KitError(f"The task's grammar cannot be compiled: {matcher.get_error()}")
        return matcher


class _InList:
    def __init__(self, grammar: Grammar, node: dict) -> None:
        self.grammar, self.node = grammar, node

    def forced(self) -> list[int]:
        return list(self.node) if len(self.node) == 1 else []

    def allowed(self) -> Mask:
        return self.grammar.only(*self.node)

    def advance(self, token: int) -> None:
        self.node = self.node[token]


class _InMatcher:
    def __init__(self, grammar: Grammar, matcher: Any) -> None:
        self.grammar, self.matcher = grammar, matcher

    def forced(self) -> list[int]:
        return [self.grammar.chat.end_of_turn] if self.matcher.is_stopped() else self.matcher.compute_ff_tokens()

    def allowed(self) -> Mask:
        return self.grammar.mask(self.matcher.compute_bitmask())

    def advance(self, token: int) -> None:
        if not self.matcher.consume_token(token):
            raise KitError(f"The task's grammar failed mid-reply; simplify it. {self.matcher.get_error()}")
