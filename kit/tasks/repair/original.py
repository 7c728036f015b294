"""How to play on debug-env's own server, as options of `kit.connect`."""

from typing import Any

from kit.tasks.repair.env import TOOLS
from kit.tasks.repair.rows import LEVELS

INSTRUCTIONS = f"""Mend the Python project until its tests pass.
Each turn, reply with one JSON object: {{"tool": "...", "args": {{...}}}}. The tools are {", ".join(TOOLS)}.
read_file takes "path". edit_file takes "path" and the whole new "content"."""
_ARGS = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {"tool": {"enum": list(TOOLS)}, "args": _ARGS},
    "required": ["tool", "args"],
    "additionalProperties": False,
}


def original_server(level: str) -> dict[str, Any]:
    return {
        "reset": [{"task": f"task{number}"} for number, own in enumerate(LEVELS, 1) if level in (own, "all")],
        "instructions": INSTRUCTIONS,
        "grammar": SCHEMA,
        "curriculum": True,
        "reward": "last",
        # It ends an episode only for a full fix, whose reward falls with each step taken.
        "success": "done",
        # Its logs hold timings, so no replay would match.
        "replay": False,
        "max_turns": 15,
        "max_new_tokens": 768,
    }
