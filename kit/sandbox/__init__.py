"""The sandbox for model-written Python. `box` and `link` run in the trainer; the rest runs in the clean worker."""

from kit.sandbox.box import Sandbox

__all__ = ["Sandbox"]
