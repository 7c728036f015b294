"""What every layer shares: errors, plain types, pictures, the hardware and the action parser."""

from kit.core.actions import parse_action
from kit.core.episodes import Step
from kit.core.errors import EnvUnavailable, KitError, say

__all__ = ["EnvUnavailable", "KitError", "Step", "parse_action", "say"]
