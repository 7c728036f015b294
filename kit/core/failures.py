"""A notebook keeps its last exception, and with it every variable of every frame: the model, on the GPU."""

import functools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kit.core.errors import KitError, in_notebook
from kit.core.hardware import release_memory
from kit.core.redaction import redact

P = ParamSpec("P")
T = TypeVar("T")


def frees_the_gpu(function: Callable[P, T]) -> Callable[P, T]:
    """The call frees its memory for the next, in a notebook even if it fails. There a stop or a refusal is brief."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            _hide_keys(error)
            _let_go(error)
            raise
        finally:
            # A model is held by reference cycles, and a T4 has no room for a second.
            release_memory()

    return call


def _hide_keys(error: BaseException | None) -> None:
    """A traceback prints each error in the chain, and a client's quotes the address that it called."""
    while error is not None:
        error.args = tuple(redact(str(own)) if redact(str(own)) != str(own) else own for own in error.args)
        error = error.__context__


def _let_go(error: BaseException) -> None:
    if not in_notebook():
        return
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if isinstance(error, KitError | KeyboardInterrupt):
        # Its cause, such as a reward that crashed, is still shown.
        error.__traceback__ = None
