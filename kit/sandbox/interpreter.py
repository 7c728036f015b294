"""Inside a box: run each piece of code as a notebook runs a cell, and answer with its traceback, if any."""

import ast
import contextlib
import json
import linecache
import os
import random
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

HERE = os.path.dirname(__file__)
MOST_FRAMES = 4
# Bound now, as the code may patch the module.
_dumps, _loads, _write = json.dumps, json.loads, os.write


def tell(descriptor: int, message: Any) -> None:
    data = _dumps(message).encode() + b"\n"
    with contextlib.suppress(OSError):  # Nobody is listening any more.
        while data:
            data = data[_write(descriptor, data) :]


def furnish(files: dict[str, str]) -> None:
    """Make the working folder the box's home, and write its files."""
    for name, text in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, errors="backslashreplace")
        sys.modules.pop(path.parts[0].removesuffix(".py"), None)  # A warm module of that name would hide it.
    os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = os.getcwd()
    sys.path.insert(0, os.getcwd())
    random.seed(0)


def serve(requests: BinaryIO, chars: int, memory: int) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(exit=sys.exit, quit=sys.exit)
    pid, channel = os.getpid(), requests.fileno()
    with open(1, "w", buffering=1, errors="backslashreplace", closefd=False) as output:
        for number, line in enumerate(requests, 1):
            sys.stdout = sys.stderr = output
            error = ""
            try:
                _execute(_loads(line), f"<call {number}>", vars(main))
            except MemoryError:
                error = f"MemoryError: the code passed the memory limit of {memory / 2**20:g} MB."
            except BaseException as raised:
                error = _describe(raised, chars)
            with contextlib.suppress(OSError, ValueError):
                output.flush()
            if os.getpid() != pid:  # Where no guard stops a fork, the copy must not answer too.
                return
            tell(channel, error)


def _execute(code: str, name: str, variables: dict[str, Any]) -> None:
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), variables)
    if isinstance(last, ast.Expr):
        sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval"), variables))


def _describe(error: BaseException, chars: int) -> str:
    """The traceback, short: the error itself, and as many of the nearest frames as fit."""
    text = "".join(traceback.format_exception_only(error))[:chars]
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(HERE)]
    heading = "Traceback (most recent call last):\n"
    shown = ""
    for frame in reversed(frames[-MOST_FRAMES:]):
        place = f'  File "{frame.filename.removeprefix(sys.path[0] + "/")}", line {frame.lineno}, in {frame.name}\n'
        place += f"    {frame.line}\n" if frame.line else ""
        if len(heading + place + shown + text) > chars:
            break
        shown = place + shown
    return heading + shown + text if shown else text
