"""From the JSON schema that a server publishes to one that a grammar can hold a model to."""

import itertools
from typing import Any

from kit.envs.remote.wires import EPISODE_IDS

Schema = dict[str, Any]

# Beyond these, a keyword is either noise or more than the grammar compiler knows. The server still checks it.
_KEPT = (
    *("type", "enum", "const", "description", "pattern", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
MOST_CHOICES = 64


def action_schema(schema: Schema, root: Schema | None = None) -> Schema:
    """The action, without the fields that are the protocol's own."""
    plain = plain_schema(schema, root)
    if "properties" not in plain:
        return plain
    required = [name for name in plain["required"] if name not in EPISODE_IDS]
    own = {name: part for name, part in plain["properties"].items() if name not in EPISODE_IDS}
    if "metadata" not in required:
        own.pop("metadata", None)
    # A description here is the class's docstring, written for programmers.
    return {"type": "object", "properties": own, "required": required, "additionalProperties": False}


def tools_schema(tools: list[dict[str, Any]]) -> Schema:
    def call(tool: dict[str, Any]) -> Schema:
        fields = {"tool_name": {"const": tool["name"]}, "arguments": arguments_of(tool)}
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    return {"anyOf": [call(tool) for tool in tools]}


def arguments_of(tool: dict[str, Any]) -> Schema:
    return plain_schema({"type": "object", "properties": {}} | tool["input_schema"])


def plain_schema(schema: Any, root: Schema | None = None, inside: tuple[str, ...] = ()) -> Schema:
    """With references written out, and no object open to fields that it does not name."""
    if not isinstance(schema, dict):
        return {}
    root = root or schema
    if reference := schema.get("$ref"):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name, {})
        # What holds itself is left free below its first level.
        return {} if reference in inside else plain_schema(target, root, (*inside, reference))
    if len(schema.get("allOf", ())) == 1:
        return plain_schema(schema["allOf"][0], root, inside)
    plain = {name: schema[name] for name in _KEPT if name in schema}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        plain["anyOf"] = [plain_schema(option, root, inside) for option in options]
    if "prefixItems" in schema:
        plain["prefixItems"] = [plain_schema(item, root, inside) for item in schema["prefixItems"]]
    for name in ("items", "additionalProperties"):
        if isinstance(schema.get(name), dict):
            plain[name] = plain_schema(schema[name], root, inside)
    if "properties" in schema and (schema["properties"] or schema.get("additionalProperties") is not True):
        plain["properties"] = {name: plain_schema(part, root, inside) for name, part in schema["properties"].items()}
        plain["required"] = [name for name in schema.get("required", ()) if name in plain["properties"]]
        plain["additionalProperties"] = False
    return plain


def choices(schema: Schema) -> list[Any] | None:
    """Every value that fits, where they are few."""
    found: Any = None
    if "const" in schema or "enum" in schema:
        found = schema.get("enum") or [schema["const"]]
    elif schema.get("type") in ("boolean", "null"):
        found = [True, False] if schema["type"] == "boolean" else [None]
    elif schema.get("type") == "integer":
        least, most = _bounds(schema)
        found = None if least is None or most is None else range(int(least), int(most) + 1)
    elif "anyOf" in schema:
        options = [values for option in schema["anyOf"] if (values := choices(option))]
        found = itertools.chain(*options) if len(options) == len(schema["anyOf"]) else None
    elif "properties" in schema:
        fields = {name: values for name, part in schema["properties"].items() if (values := choices(part))}
        if len(fields) == len(schema["properties"]):
            found = (dict(zip(fields, values, strict=True)) for values in itertools.product(*fields.values()))
    few = list(itertools.islice(found or (), MOST_CHOICES + 1))
    return few if 0 < len(few) <= MOST_CHOICES else None


def example(schema: Schema) -> Any:
    """A plain value that fits, patterns aside."""
    if "anyOf" in schema:
        return example(schema["anyOf"][0])
    if "properties" in schema:
        return {name: example(schema["properties"][name]) for name in schema.get("required", ())}
    if few := choices(schema):
        return few[0]
    kind = schema["type"][0] if isinstance(schema.get("type"), list) else schema.get("type")
    if kind in ("integer", "number"):
        number = next((bound for bound in _bounds(schema) if bound is not None), 1)
        return int(number) if kind == "integer" else number
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get("minItems", 0)
        return [example(item) for item in items]
    return {} if kind == "object" else "a" * schema.get("minLength", 1)


def _bounds(schema: Schema) -> tuple[Any, Any]:
    least = schema["exclusiveMinimum"] + 1 if "exclusiveMinimum" in schema else schema.get("minimum")
    most = schema["exclusiveMaximum"] - 1 if "exclusiveMaximum" in schema else schema.get("maximum")
    return least, most
