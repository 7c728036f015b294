"""The two exceptions that the kit raises or understands, and its one way to speak to the user."""

import sys

from tqdm import tqdm

from kit.core.redaction import redact


class _Redacted(Exception):
    """It may quote another error, or a setting, and those may hold a key."""

    def __str__(self) -> str:
        return redact(super().__str__())


class KitError(_Redacted, ValueError):
    """A refusal. The message names the cause and the remedy; the command line prints it without a traceback."""


class EnvUnavailable(_Redacted):
    """Raised by an environment or a reward that cannot answer just now. The episode is left unscored."""


def in_notebook() -> bool:
    """Whether this is a Jupyter kernel, as on Colab and Kaggle, and not a script or a terminal's IPython."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def say(message: str) -> None:
    """Tell the user something on standard error, above any progress bar. A notebook would show that in red."""
    tqdm.write(redact(message), file=sys.stdout if in_notebook() else sys.stderr)
