"""The model card. It quotes no row: the data may be private when the model is not."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from kit.report.text import gain_sentence, result_rows, settings_rows

_USAGE = """```python
from transformers import {loader}, AutoProcessor

processor = AutoProcessor.from_pretrained("{repo}")
model = {loader}.from_pretrained("{repo}")
messages = [{{"role": "user", "content": {content}}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"{options}
)
output = model.generate(**inputs, max_new_tokens={tokens}, do_sample=False, repetition_penalty=1.0)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
_PROMPT = '"A prompt like those that it was trained on."'
_PROMPT_WITH_PICTURE = f'[{{"type": "image", "path": "picture.png"}}, {{"type": "text", "text": {_PROMPT}}}]'


def model_card(info: dict[str, Any], repo: str, what: str, merge_record: dict[str, Any] | None) -> str:
    adapter, local = what == "adapter", Path(info["model"]).is_absolute()
    base = Path(info["model"]).name if local else info["model"]
    sees = bool(info["plan"].get("image_side"))
    header = ModelCardData(
        base_model=None if local else base,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="image-text-to-text" if sees else "text-generation",
        tags=["grpo", "grpo-kit", "trl", "lora"],
    )
    template_options = info["settings"]["config"].get("chat_template_kwargs") or {}
    usage = _USAGE.format(
        loader="AutoModelForImageTextToText" if sees else "AutoModelForCausalLM",
        content=_PROMPT_WITH_PICTURE if sees else _PROMPT,
        repo=repo,
        options="".join(f", {name}={value!r}" for name, value in template_options.items()),
        tokens=info["task"]["max_new_tokens"],
    )
    form = {"merged": "merged into its 16-bit weights", "adapter": "as a LoRA adapter"}.get(
        what, "merged into its 16-bit weights, with the LoRA adapter in `adapter/`"
    )
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# {repo.split('/')[-1]}",
        f"`{base}` trained on **{info['task']['name']}** with GRPO Kit, {form}. The base model's licence applies.",
        "## Results",
        _results(info) + _after_4_bits(info, merge_record),
        "![Reward, its parts and its spread over training](rewards.png)",
        "## Use",
        usage,
        "## Settings",
        _table(("setting", "value"), settings_rows(info)),
    ]
    return "\n\n".join(sections) + "\n"


def _results(info: dict[str, Any]) -> str:
    held_out = info.get("held_out")
    if not held_out or not held_out["n"]:
        return "This model was not evaluated on held-out data."
    rates = _table(("policy", "success"), [(label, f"{rate:.1%}") for label, rate in result_rows(held_out)])
    method = f"Greedy decoding on {held_out['n']} held-out episodes, judged by the task's true outcome."
    # An outage may have taken all of those first episodes.
    if (unaided := held_out.get("without_grammar")) and unaided["with_grammar"] is not None:
        method += (
            f" Replies were held to a grammar. On the first {unaided['n']} episodes the trained model scores "
            f"{unaided['with_grammar']:.1%} with it and {unaided['trained']:.1%} without."
        )
    return f"{rates}\n\n{gain_sentence(held_out)} {method}"


def _after_4_bits(info: dict[str, Any], merge_record: dict[str, Any] | None) -> str:
    if not info["plan"]["load_in_4bit"]:
        return ""
    note = "\n\nIt was trained and scored on the base in 4-bit (NF4)."
    if merge_record is None:
        return f"{note} Load the base that way to get the same model."
    if merge_record["kept_rounding"]:
        note += " The merged weights keep that rounding, because the adapter did not carry over to the original ones."
    return f"{note} The merged model is {merge_record['logprob_drift']:.3f} nats a token from the one that was scored."


def _table(head: tuple[str, str], rows: list[tuple[str, Any]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [head, ("---", "---"), *rows])
