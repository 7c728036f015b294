"""What the kit shows in a notebook, and the notebooks' own files."""

import sys


def in_notebook() -> bool:
    """Whether this is a Jupyter kernel, as on Colab and Kaggle, and not a script or a terminal's IPython."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
