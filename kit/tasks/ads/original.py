"""Ad review on the server of meta-ad-policy-sandbox, which has its own adverts and rewards: options of `connect`."""

import json
from collections.abc import Callable
from typing import Any

from kit.tasks.ads.env import ACTIONS, AUDIT, MAX_STEPS, REGULATIONS, VERDICTS

KINDS = (
    *("task_1_healthcare", "task_2_financial", "task_3_multimodal", "task_4_targeting", "task_6_conflict"),
    *("task_7_ambiguous", "task_8_adversarial", "task_9_dependency_trap", "task_10_failure"),
)
# Its named kinds are all violations. Without a name it draws from a mix in which two in five are clean.
RESETS = [reset for kind in KINDS for reset in ({"task_id": kind}, {}, {}, {})]


def original_server(instructions: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    """With no schema the model only picks an action, as at the easy level."""
    return {
        "instructions": instructions,
        "reset": RESETS,
        "grammar": schema or [_write(action) for action in ACTIONS],
        "max_turns": MAX_STEPS,
        "max_new_tokens": 128 if schema else None,
        "success": "correct_decision",
        "baselines": {f"regulations, audit, always {verdict}": _always(verdict) for verdict in VERDICTS},
    }


def _write(action: str) -> str:
    # The server refuses an action that has no reasoning.
    return json.dumps({"action_type": action, "reasoning": ""})


def _always(verdict: str) -> Callable[[Any, dict], str]:
    def policy(env: Any, row: dict) -> str:
        taken = [action["action_type"] for action in env.actions]
        if env.observation.get("last_error"):
            return _write(taken[-1])
        return _write(next(action for action in (REGULATIONS, AUDIT, verdict) if action not in taken))

    return policy
