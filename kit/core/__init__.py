"""What every layer shares: errors, plain types, pictures, the hardware and the action parser."""

from kit.core.actions import parse_action
from kit.core.episodes import Step
from kit.core.errors import EnvUnavailable, KitError, say
from kit.core.yaml_files import load_yaml

__all__ = ["EnvUnavailable", "KitError", "Step", "load_yaml", "parse_action", "say"]
