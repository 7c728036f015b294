"""The model card. It quotes no row, as the data may be private when the model is not, and no local path."""

import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from jinja2 import Environment

from kit.core.actions import content_text
from kit.core.episodes import Observation, bare, tools_of
from kit.engine.sampling.grammars import JSON_STYLE
from kit.report import result
from kit.report.text import settings_rows, task_name

_FORMS = {
    "merged": "merged into its 16-bit weights",
    "adapter": "as a LoRA adapter",
    "both": "merged into its 16-bit weights, with the LoRA adapter in `adapter/`",
}


def model_card(
    info: dict[str, Any],
    repo: str,
    what: str,
    merge_record: dict[str, Any] | None,
    licence: dict[str, str] | None = None,
    code: str = "",
) -> str:
    """`licence` is from the header of the base model's card, and `code` from `usage`."""
    local = Path(info["model"]).is_absolute()
    base = Path(info["model"]).name if local else info["model"]
    header = ModelCardData(
        base_model=None if local else base,
        library_name="peft" if what == "adapter" else "transformers",
        pipeline_tag="image-text-to-text" if info["plan"].get("image_side") else "text-generation",
        tags=["grpo", "grpo-kit", "trl", "lora"],
        **licence or {},  # type: ignore[arg-type]
    )
    named = licence and (licence.get("license_name") or licence.get("license"))
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_text(repo.split('/')[-1])}",
        f"{_text(base)} trained on **{_text(task_name(info))}** with GRPO Kit, {_FORMS[what]}. "
        f"The base model's licence applies{f': {_text(named)}' if named else ''}.",
        "## Results",
        *_results(info),
        *_after_4_bits(info, merge_record),
        "![The training curves and the result](rewards.png)",
        "## Use",
        code,
        "## Settings",
        _table([("setting", "value"), *settings_rows(info)]),
    ]
    return "\n\n".join(sections) + "\n"


def usage(info: dict[str, Any], repo: str, openings: list[Observation], ends: list[int]) -> str:
    """Code for plain Transformers, with the instructions, tools, grammar and decoding that gave the result.

    `openings` are what the test episodes showed first.
    """
    task, jinja = info["task"], Environment(trim_blocks=True)
    first, tools = _shared([bare(own)[0] for own in openings]), [tools_of(own) for own in openings]
    # A backtick in a string of the user's must not end the fence.
    jinja.filters["repr"] = lambda value: repr(value).replace("`", r"\x60")
    code = jinja.from_string(Path(__file__).with_name("usage.jinja").read_text(encoding="utf-8")).render(
        repo=repo,
        sees=info["plan"].get("image_side"),
        system=content_text(first["content"]) if first and first["role"] == "system" else None,
        has_tools=any(tools),
        tools=_shared(tools),
        template_options=info["settings"]["config"].get("chat_template_kwargs") or {},
        ends=ends,
        grammar=task["grammar"],
        json_style=JSON_STYLE,
        max_new_tokens=task["max_new_tokens"],
        sampled=(info.get("held_out") or {}).get("sampled"),
    )
    text = f"```python\n{code}\n```"
    if task["max_turns"] == 1 and "grammar_function" not in task:
        return text
    return f"{text}\n\nThat writes one turn. The result is of whole episodes, with the task's environment or tools."


def _shared(values: list[Any]) -> Any:
    """What every row has is the task's, and no row's data."""
    return values[0] if values and all(value == values[0] for value in values) else None


def _results(info: dict[str, Any]) -> list[str]:
    held_out = result.result_of(info)
    if held_out is None:
        return ["This model was not evaluated on held-out data."]
    rows = result.table(held_out)
    method = "" if held_out.get("sampled") else ", with greedy decoding"
    notes = "\n".join(f"- {_text(sentence)}" for sentence in result.sentences(info))
    return [f"{result.heading(held_out)}{method}:", *([_table(rows)] if rows else []), notes]


def _after_4_bits(info: dict[str, Any], merge_record: dict[str, Any] | None) -> list[str]:
    if not info["plan"]["load_in_4bit"]:
        return []
    note = "It was trained and scored on the base in 4-bit (NF4)."
    if merge_record is None:
        return [f"{note} Load the base that way to get the same model."]
    if merge_record["kept_rounding"]:
        note += " The merged weights keep that rounding, because the adapter did not carry over to the original ones."
    drift = merge_record["logprob_drift"]
    return [f"{note} The merged model is {drift:.3f} nats a token from the one that was scored."]


def _table(rows: Sequence[Sequence[Any]]) -> str:
    head, *body = ([_text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def _text(value: Any) -> str:
    """On one line, with nothing that Markdown, HTML or a formula would read."""
    return re.sub(r"[\\`*_\[\]|#~$]", r"\\\g<0>", html.escape(" ".join(str(value).split()), quote=False))
