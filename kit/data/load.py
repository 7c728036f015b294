"""From a source to rows that a task can use: read, filter, order, and build each prompt."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.core.actions import content_text
from kit.core.episodes import Row, as_messages
from kit.core.errors import KitError, say
from kit.data import prompts
from kit.data.chats import as_prompt
from kit.data.columns import Wanted, find, fold, named, with_nested
from kit.data.parts import show_parts, unseen_columns
from kit.data.pictures import with_pictures
from kit.data.records import BadData, Record, check_shape, plain, quoted
from kit.data.sources import read_source, source_name

if TYPE_CHECKING:
    from datasets import Dataset

STAGE = "curriculum_stage"
VERL_GOLD = "reward_model.ground_truth"

Where = Mapping[str, Any] | Callable[[Row], Any]
Curriculum = str | tuple[str, Sequence[Any]]


def load_rows(
    source: Any,
    *,
    prompt: str | None = None,
    answer: str | None = None,
    image: str | None = None,
    template: str | None = None,
    system: str | None = None,
    examples: Any = None,
    where: Where | None = None,
    curriculum: Curriculum | None = None,
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
) -> "Dataset":
    """Rows with a `prompt` column, an `answer` column if there is one, and every other column as written.

    Args:
        source: A CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, by its path or its web address; a Hub id;
            a DataFrame, a Dataset or a list.
        prompt: The column of prompts, text or chats. Left out, it is found by name.
        answer: The column of gold answers, found likewise. Dots reach inside one, as in "answers.text".
        image: The column of pictures, or of their paths from the file's folder. Left out, it is found by name.
        template: Builds the prompt from columns, as in "Translate into {language}: {text}". Without it, a passage
            and options in columns of their own are added to the prompt.
        system: A system message for every prompt.
        examples: Solved rows, from any source, shown as earlier turns of every prompt.
        where: Keeps some rows: {"level": [1, 2]}, or a function of the row as the source has it.
        curriculum: Orders the rows by a column of numbers, or by ("level", ["easy", "hard"]).
        split: The Hub split, the workbook's sheet, or the key in a JSON object.
        subset: The Hub dataset's configuration, such as "main".
        encoding: A text file's encoding, where it cannot be told.
    """
    from kit.data.arrow import to_dataset

    fields = prompts.template_fields(template) if template else []
    names = [prompt] if prompt else [] if "prompt" in fields else fields
    try:
        records = _table(read_source(source, Wanted.of(names, answer), split, subset, encoding))
        records = with_nested(records, [prompt, answer, image, *fields, *(where if isinstance(where, Mapping) else [])])
        if where is not None:
            records = _filtered(records, where)
        if curriculum is not None:
            records = _staged(records, curriculum)
        folder = Path(source).expanduser().parent if isinstance(source, str | Path) else Path()
        records = with_pictures(records, image, folder, ask=not (prompt or template))
        rows = _built(records, prompt, answer, template)
    except BadData as error:
        raise KitError(f"{source_name(source)} {error}") from error.__cause__

    if blank := [place for (place, _), row in zip(records, rows, strict=True) if _lacks_answer(row)]:
        say(f"{source_name(source)} has no answer in {len(blank)} of its {len(rows)} rows, first at {blank[0]}.")
    shots = _shots(load_rows(examples, prompt=prompt, answer=answer, template=template)) if examples is not None else []
    if system or shots:
        for row in rows:
            row["prompt"] = prompts.with_preamble(row["prompt"], system, shots)
    return to_dataset(rows)


def read_table(source: Any) -> list[Row]:
    """A source's own rows, under their own column names, in the order in which `load_rows` gives them."""
    try:
        return [row for _, row in _table(read_source(source, Wanted.of([], None), None, None, None))]
    except BadData as error:
        raise KitError(f"{source_name(source)} {error}") from error.__cause__


def _lacks_answer(row: Row) -> bool:
    return row.get("answer", 0) in (None, "") and not row.get("tool_calls")


def _table(source: Iterable[Record]) -> list[Record]:
    """Records that are all dicts of plain values, with the same columns."""
    records = []
    columns: Row = {}
    for place, item in source:
        if isinstance(item, str) or (isinstance(item, list) and item and isinstance(item[0], dict)):
            item = {"prompt" if isinstance(item, str) else "messages": item}
        if not isinstance(item, Mapping):
            raise BadData(f'{place} is {repr(item)[:60]}. Each row must be an object, as in {{"prompt": "..."}}.')
        try:
            row = {str(name): plain(value) for name, value in item.items()}
        except ValueError as error:
            raise BadData(f"{place} cannot be used: {error}. Mend or remove it.") from error
        if any(value not in (None, "") for value in row.values()):
            records.append((place, row))
            columns |= dict.fromkeys(row)
            check_shape(len(records), len(columns))
    if not records:
        raise BadData("has no rows. A table needs a header, and at least one row under it.")
    return [(place, columns | row) for place, row in records]


def _filtered(records: list[Record], where: Where) -> list[Record]:
    columns = records[0][1]
    if callable(where):
        kept = []
        for place, row in records:
            try:
                kept += [(place, row)] if where(row) else []
            except Exception as error:
                raise BadData(
                    f"{place} made where= raise {error!r}. It sees the columns {quoted(columns)}; a table's are text."
                ) from error
        if not kept:
            raise BadData("has no row that where= keeps. Loosen it; a table's cells are text, even its numbers.")
        return kept
    if not isinstance(where, Mapping):
        raise KitError(f'where={where!r} is no filter. Give a dict, as in {{"level": [1, 2]}}, or a function of a row.')
    for name, values in where.items():
        column = named(columns, name, "Name one of them in where=.")
        allowed = {_label(value) for value in (values if isinstance(values, list | tuple | set | range) else [values])}
        kept = [(place, row) for place, row in records if _label(row[column]) in allowed]
        if not kept:
            seen = dict.fromkeys(str(row[column]) for _, row in records)
            raise BadData(f'has no row whose "{column}" is {values!r}. Choose from {quoted(seen)}.')
        records = kept
    return records


def _staged(records: list[Record], curriculum: Curriculum) -> list[Record]:
    """The records in the curriculum's order, each with its stage, counted from 0."""
    name, order = (curriculum, None) if isinstance(curriculum, str) else curriculum
    column = named(records[0][1], name, "Pass one of them as curriculum=.")
    ranks = {_label(value): rank for rank, value in enumerate(order or [])}
    ranked = []
    for place, row in records:
        rank = ranks.get(_label(row[column])) if order else _label(row[column])
        if not isinstance(rank, int | float):
            seen = list(dict.fromkeys(str(row[column]) for _, row in records))[:12]
            raise BadData(
                f'{place} has {row[column]!r} in "{column}", which has no place in the curriculum. '
                f"List every value, easiest first: curriculum=({column!r}, {seen})."
            )
        ranked.append((rank, place, row))
    stages = {rank: stage for stage, rank in enumerate(sorted({rank for rank, _, _ in ranked}))}
    return [(place, row | {STAGE: stages[rank]}) for rank, place, row in sorted(ranked, key=lambda entry: entry[0])]


def _label(value: Any) -> float | str:
    """A value as filters compare it, so that 2 finds the cell "2.0", and True the cell "TRUE"."""
    text = str(value).strip().casefold()
    try:
        return int(text) if text.isdigit() else number if math.isfinite(number := float(text)) else text
    except ValueError:
        return text


def _built(records: list[Record], prompt: str | None, answer: str | None, template: str | None) -> list[Row]:
    """The rows with `prompt` and `answer` in front."""
    columns = list(records[0][1])
    fields = prompts.template_fields(template) if template else []
    asked = find(columns, prompt, "prompt") if not template or "prompt" in fields else None
    if asked is None and not template:
        wordiest = max(columns, key=lambda column: len(str(records[0][1][column])))
        raise BadData(
            f'has no column of prompts. Its columns are {quoted(columns)}. Pass prompt="{wordiest}", '
            "or add a header if these are data."
        )
    filled = {f: asked if f == "prompt" and asked else named(columns, f, prompts.BRACES) for f in fields}
    gold = find([c for c in columns if answer or c not in (asked, *filled.values())], answer, "answer")
    if gold is None and VERL_GOLD in (nested := with_nested(records, [VERL_GOLD]))[0][1]:
        return _built(nested, prompt, VERL_GOLD, template)
    # In Alpaca's layout the instruction means nothing without its input.
    alpaca = not prompt and fold(asked or "") == "instruction"
    extra = next((column for column in columns if alpaca and fold(column) == "input"), None)
    # A template's columns stay, as does an answer that was found by its name: a reward may ask for them by name.
    moved = {None if template else asked, gold if answer or fold(gold or "") == "answer" else None}
    taken = {"prompt", "answer"} if gold else {"prompt"}
    kept = {column: f"original_{column}" if column in taken else column for column in columns if column not in moved}

    rows = []
    for place, row in records:
        try:
            text = as_prompt(prompts.fill(template, row, filled) if template else row[asked])
        except (ValueError, TypeError) as error:
            raise BadData(f"{place} has no usable prompt: {error}. Mend or remove the row.") from error
        built: Row = {"prompt": f"{text}\n\n{row[extra]}" if extra and row[extra] and not template else text}
        if isinstance(text, list) and asked != "prompt" and len(text) > 1 and text[-1]["role"] == "assistant":
            built = {"prompt": text[:-1], "answer": content_text(text[-1].get("content"))}
            built |= {"tool_calls": calls} if (calls := text[-1].get("tool_calls")) else {}
        if gold:
            built["answer"] = row[gold]
        rows.append(built | {name: row[column] for column, name in kept.items()})
    if not gold and any("answer" in row for row in rows):
        rows = [{"prompt": None, "answer": None} | row for row in rows]
    if any("tool_calls" in row for row in rows):
        rows = [row | {"tool_calls": row.get("tool_calls")} for row in rows]
    _complete(rows, [c for c in columns if c in kept.values() and c not in (gold, extra)], asked, prompt, template)
    return rows


def _complete(rows: list[Row], others: list[str], asked: str | None, prompt: str | None, template: str | None) -> None:
    """Show the other columns that are part of the question. A template says by itself what is."""
    roles = unseen_columns(rows, others)
    if asked == "prompt":  # Its author has built it, so a passage beside it may be for the rewards alone.
        roles = {column: "doubtful" if role == "passage" else role for column, role in roles.items()}
    doubtful = [column for column, role in roles.items() if role == "doubtful"]
    if doubtful and not (prompt or template):
        both = "\\n\\n".join(f"{{{column}}}" for column in [*doubtful, asked])
        raise BadData(
            f'has {quoted(doubtful)} beside "{asked}", which may be part of the question. To show that to the model, '
            f'pass template="{both}". To keep it for the rewards, pass prompt="{asked}".'
        )
    shown = {c: role for c, role in roles.items() if role != "doubtful" and (role == "system" or not template)}
    if shown:
        show_parts(rows, shown)
        say(f"The prompts include {quoted(shown)}. To choose what the model is shown, pass template=.")


def _shots(examples: Iterable[Row]) -> list[dict[str, Any]]:
    turns = []
    for number, example in enumerate(examples, 1):
        if example.get("answer") in (None, ""):
            raise KitError(f"Example {number} has no answer to show. Give each example a prompt and an answer.")
        turns += [message for message in as_messages(example["prompt"]) if message["role"] != "system"]
        turns.append({"role": "assistant", "content": str(example["answer"])})
    return turns
