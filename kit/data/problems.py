"""Which rows are one problem: copies, and prompts that differ only in punctuation or a word or two."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from kit.core.episodes import Message, Row, as_messages
from kit.core.errors import KitError
from kit.core.images import images_of
from kit.data.columns import spellings
from kit.data.records import quoted

# The share of their words that near-duplicates have in common.
SIMILARITY = 0.8
# More prompts than this that are all alike come from a template, and are different problems.
MOST_VARIANTS = 20
RARE_WORDS = 3
# An answer that more prompts than this share, or than MOST_VARIANTS, is a label: "B" moves when options are shuffled.
LABEL_SHARE = 0.05

_ID = re.compile(r"id|idx|index|uu?id|.*[ _]id|unnamed: \d+", re.I)
# Only where it ends or opens a word: in a maze, a formula or code, punctuation is the problem.
_PUNCTUATION = re.compile(r"""(?<=[\w)\]}>$%])(?: (?!\*))?[.,;:!?"'*`]++(?=[\s}]|$)|(?<![\w)])["'*`¿¡]++(?=\w)""")
_PLAIN = str.maketrans("‘’“”«»–—。、", '\'\'""""--  ')
_WORD = re.compile(r"[\u3040-\u9fff]|\w+|\S")
_NUMBER = re.compile(r"\d+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")


def row_key(row: Row) -> str:
    """The same for rows that ask the same, whatever their system prompt, case, spacing and punctuation."""
    return _bare(_asked(row, _turns(row))) if "prompt" in row else _written(row)


def problem_ids(rows: Sequence[Row], by: str | None = None) -> list[str]:
    """An id for each row, equal where rows are one problem, or share their value in the column `by`.

    The ids do not depend on the order of the rows.
    """
    return _problems(rows) if by is None else groups_of(rows, _problems(rows), by)


def groups_of(rows: Sequence[Row], problems: list[str], by: str) -> list[str]:
    """An id for each value of a column. Values that share a problem are joined, unless that joins most of them."""
    for number, row in enumerate(rows, 1):
        if row.get(by) in (None, ""):
            raise KitError(f'Row {number} has no "{by}" to split by. Its columns are {quoted(row)}. Give each row one.')
    values = [" ".join(str(row[by]).casefold().split()) for row in rows]
    first = dict(zip(problems, values, strict=True))
    links = {(first[problem], value) for problem, value in zip(problems, values, strict=True)}
    joined = _joined(links, most=max(2, len(set(values)) // 4))
    return [joined.get(value, value) for value in values]


def _problems(rows: Sequence[Row]) -> list[str]:
    if not all("prompt" in row for row in rows):
        return _environment_problems(rows)
    chats = _without_shared_turns([_turns(row) for row in rows])
    texts = [_asked(row, chat) for row, chat in zip(rows, chats, strict=True)]
    whole = [_asked(row, as_messages(row["prompt"])) for row in rows] if _asks_in_system(rows, texts) else texts
    ids = _merged(whole, [row.get("answer") for row in rows])
    return ids if len(set(ids)) > 1 else _draws(rows)


def _environment_problems(rows: Sequence[Row]) -> list[str]:
    """An environment may build its problem from any column, so an id counts unless a question is written out."""
    if spellings("prompt") & {str(name).casefold() for name in rows[0]} - {"task"}:
        ids = _merged([_written({k: v for k, v in row.items() if not _ID.fullmatch(str(k))}) for row in rows])
    else:
        ids = list(map(_written, rows))
    return ids if len(set(ids)) > 1 else _draws(rows)


def _draws(rows: Sequence[Row]) -> list[str]:
    """Where all rows ask the same, each is one draw from the model, perhaps with a seed of its own."""
    ids = [_written({name: value for name, value in row.items() if name != "prompt"}) for row in rows]
    return ids if len(set(ids)) == len(ids) else [str(number) for number in range(len(rows))]


def _turns(row: Row) -> list[Message]:
    return [message for message in as_messages(row["prompt"]) if message.get("role") != "system"]


def _without_shared_turns(chats: list[list[Message]]) -> list[list[Message]]:
    """Few-shot examples open every chat alike."""
    shared = 0
    while chats and all(len(chat) > shared + 1 and chat[shared] == chats[0][shared] for chat in chats):
        shared += 1
    return [chat[shared:] for chat in chats]


def _asks_in_system(rows: Sequence[Row], texts: list[str]) -> bool:
    """Whether the system message varies more than the rest, as when it holds the passage to summarise."""
    openings = (as_messages(row["prompt"])[0] for row in rows)
    return len({str(m.get("content")) for m in openings if m.get("role") == "system"}) > len(set(texts))


def _asked(row: Row, chat: list[Message]) -> str:
    contents = [message.get("content") for message in chat] + images_of(row)
    text = " ".join(content if isinstance(content, str) else _written(content) for content in contents)
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _bare(text: str) -> str:
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_PLAIN).replace("\u200b", "")
    return " ".join(_WORD.findall(_PUNCTUATION.sub(" ", plain.casefold())))


def _merged(texts: list[str], answers: Sequence[Any] = ()) -> list[str]:
    """Each text as the first, in sorted order, of those that are copies or near-duplicates of it."""
    bare = {text: _bare(text) for text in set(texts)}
    distinct = set(bare.values())
    links = list(_near_duplicates(distinct))
    words = _answer_words([bare[text] for text in texts], answers) if links else {}
    # Where a word or two changes the whole answer, they are a template's slots.
    links = [(a, b) for a, b in links if not (words.get(a) and words.get(b) and words[a].isdisjoint(words[b]))]
    joined = _joined(links, most=min(MOST_VARIANTS, max(2, len(distinct) // 4)))
    first: dict[str, str] = {}
    ids = {text: first.setdefault(joined.get(bare[text], bare[text]), text) for text in sorted(bare)}
    return [ids[text] for text in texts]


def _answer_words(texts: list[str], answers: Sequence[Any]) -> dict[str, set[str]]:
    """The words of each text's answers, unless they are labels."""
    pairs = {(text, str(answer).casefold()) for text, answer in zip(texts, answers, strict=False) if answer is not None}
    counts, most = Counter(answer for _, answer in pairs), min(MOST_VARIANTS, LABEL_SHARE * len(pairs))
    words: dict[str, set[str]] = defaultdict(set)
    for text, answer in pairs:
        if counts[answer] <= most:
            words[text].update(filter(str.isalnum, _WORD.findall(_THOUSANDS.sub("", answer).replace("_", " "))))
    return words


def _near_duplicates(texts: Collection[str]) -> Iterator[tuple[str, str]]:
    """Pairs with the same numbers and nearly the same words. Only texts that share a rare word are compared."""
    counts = Counter(itertools.chain.from_iterable(set(text.split()) for text in texts))
    template = {word for word, count in counts.items() if count > len(texts) / 2}
    by_numbers = defaultdict(list)
    for text in texts:
        by_numbers[tuple(_NUMBER.findall(text))].append(text)
    for alike in (group for group in by_numbers.values() if len(group) > 1):
        words = {text: frozenset(text.split()) - template for text in alike}
        by_word = defaultdict(list)
        for text in alike:
            for word in sorted(sorted(words[text]), key=counts.__getitem__)[:RARE_WORDS]:
                by_word[word].append(text)
        for sharing in (group for group in by_word.values() if len(group) <= MOST_VARIANTS):
            for one, other in itertools.combinations(sharing, 2):
                common = len(words[one] & words[other])
                if common >= SIMILARITY * (len(words[one]) + len(words[other]) - common):
                    yield one, other


def _joined(links: Iterable[tuple[str, str]], most: int) -> dict[str, str]:
    """Each linked name's connected component, by its first name. A component of more than `most` is left out."""
    components: dict[str, set[str]] = {}
    for pair in links:
        small, large = sorted((components.setdefault(name, {name}) for name in pair), key=len)
        if small is not large:
            large |= small
            components.update(dict.fromkeys(small, large))
    distinct = {id(component): component for component in components.values() if len(component) <= most}
    return {name: first for component in distinct.values() for first in [min(component)] for name in component}


def _written(value: Any) -> str:
    def other(item: Any) -> str:  # An image's repr holds its address, and an array's leaves out the middle.
        return hashlib.sha256(item.tobytes()).hexdigest() if hasattr(item, "tobytes") else repr(item)

    try:
        return json.dumps(value, sort_keys=True, default=other)
    except TypeError:  # Keys that JSON cannot hold or sort.
        return repr(value)
