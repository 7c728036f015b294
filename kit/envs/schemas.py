"""Tools as the model is shown them: JSON schemas, from functions or from a row's column "tools"."""

from collections.abc import Callable, Iterable, Mapping
from enum import EnumType
from inspect import ismethod
from typing import Any, get_args, get_type_hints

from kit.core.episodes import Row
from kit.core.errors import KitError
from kit.data.chats import parsed, without_nulls

Tool = Callable[..., Any]
Schema = dict[str, Any]


def holds_functions(row: Any) -> bool:
    return isinstance(row, Mapping) and any(map(callable, listed_tools(row) or ()))


def schemas_in(row: Row) -> list[Schema]:
    """Those in a row's column "tools". A column of that name may also be something else, for the rewards alone."""
    entries = [entry for entry in listed_tools(row) or () if isinstance(entry, Mapping)]
    return [schema_of(entry) for entry in entries if "name" in (entry.get("function") or entry)]


def schema_of(tool: Tool | Mapping[str, Any]) -> Schema:
    """As chat templates take it. A function's comes from its type hints and its docstring, by TRL's own routine."""
    if isinstance(tool, Mapping):
        return without_nulls(dict(tool) if tool.get("function") else {"type": "function", "function": dict(tool)})
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        schema = get_json_schema(tool)
    except NameError as error:
        raise KitError(f"A type hint of the tool {name_of(tool)} cannot be read ({error}). Import it.") from None
    except (DocstringParsingException, TypeHintParsingException, AttributeError, TypeError) as error:
        raise KitError(
            f"The tool {name_of(tool)} cannot be described to the model ({error}). It must be a function with type "
            'hints, and a docstring that explains each argument under "Args:".'
            + " A method that is no tool needs a name that begins with an underscore."
            * ismethod(tool)
        ) from None
    for name, hint in get_type_hints(tool).items():
        if name != "return" and _holds_enum(hint):
            raise KitError(
                f'The tool {name_of(tool)} takes "{name}" as an Enum, whose values the model would not be shown. '
                'List them instead, as in Literal["a", "b"].'
            )
    return schema


def _holds_enum(hint: Any) -> bool:
    return isinstance(hint, EnumType) or any(map(_holds_enum, get_args(hint)))


def name_of(tool: Tool) -> str:
    return getattr(tool, "__name__", type(tool).__name__)


def listed_tools(row: Mapping[str, Any]) -> list[Any] | None:
    """None where the cell is blank. Other text than a list holds names, with commas between."""
    listed = parsed(row.get("tools"))
    if isinstance(listed, str):
        return [name.strip() for name in listed.split(",") if name.strip()] or None
    return list(listed) if isinstance(listed, Iterable) else [listed] if callable(listed) else None
