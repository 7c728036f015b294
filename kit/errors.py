"""The two exceptions that the kit raises or understands, and its one way to speak to the user."""

import sys

from tqdm import tqdm

from kit.notebook import in_notebook


class KitError(ValueError):
    """A refusal. The message names the cause and the remedy; the command line prints it without a traceback."""


class EnvUnavailable(Exception):
    """Raised by an environment or a reward that cannot answer just now. The episode is left unscored."""


def say(message: str) -> None:
    """Tell the user something on standard error, above any progress bar. A notebook would show that in red."""
    tqdm.write(message, file=sys.stdout if in_notebook() else sys.stderr)
