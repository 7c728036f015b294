"""An Ollama Modelfile that prompts a model as its own chat template does."""

import json
import re
from typing import Any

from jinja2 import TemplateError

HEADER = "# Written by GRPO Kit."
SLOT = "@@@"


def modelfile(gguf_name: str, tokenizer: Any, end_tokens: list[int]) -> str:
    """The Modelfile's text. Without a chat template that can be followed, it leaves the template to Ollama."""
    lines = [HEADER, f"FROM ./{gguf_name}"]
    if template := go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    lines += [f'PARAMETER stop "{token}"' for token in tokenizer.convert_ids_to_tokens(end_tokens) if token]
    lines.append("PARAMETER repeat_penalty 1")  # Training used none, and Ollama's default punishes JSON's punctuation.
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Any) -> str | None:
    """Ollama takes a Go template and not Jinja, so this renders sample chats and keeps the text between messages."""
    plain = _frame(tokenizer, "user", "assistant", "user")
    if plain is None:
        return None
    start, to_assistant, to_user, prompt = plain
    # A template with no system role has that text put before the user's.
    with_system = _frame(tokenizer, "system", "user") or [start, "\n\n", prompt]
    return (
        f"{{{{ if .System }}}}{with_system[0]}{{{{ .System }}}}{with_system[1]}{{{{ else }}}}{start}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{to_assistant}{{{{ .Content }}}}{to_user}{{{{ end }}}}{{{{ end }}}}{prompt}"
    )


def _frame(tokenizer: Any, *roles: str) -> list[str] | None:
    """The text before, between and after the messages of such a chat, or None if the template will not have it."""
    if not tokenizer.chat_template:
        return None
    try:
        chat = [{"role": role, "content": SLOT} for role in roles]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except TemplateError:
        return None
    if tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id:
        text = text.removeprefix(tokenizer.bos_token)  # Ollama adds it too.
    # Braces would open an action in Go, and quotes would close the Modelfile's string.
    text = re.sub(r'\{+|"', lambda match: "{{ " + json.dumps(match[0]).replace('\\"', "\\x22") + " }}", text)
    parts = text.split(SLOT)
    return parts if len(parts) == len(roles) + 1 else None
