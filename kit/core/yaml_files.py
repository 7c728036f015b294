"""Reading users' YAML, refusing what PyYAML would lose or choke on: a repeated key, and nesting without end."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

# Far beyond any file that a person writes. An alias counts each time that it is used.
MOST_DEPTH, MOST_VALUES = 50, 200_000
_TOO_DEEP = f"its values are nested more than {MOST_DEPTH} deep"
# YAML 1.2's. By PyYAML's older rules 1e-5 is text, `no` is false and 010 is eight.
_SCALARS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9]\d*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)",
    "merge": "<<",
}


class Yaml12Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$")) for tag, pattern in _SCALARS.items()]
    }


class Yaml12Dumper(yaml.SafeDumper):
    """It quotes any text that either version would take for something else."""

    yaml_implicit_resolvers = yaml.SafeDumper.yaml_implicit_resolvers | Yaml12Loader.yaml_implicit_resolvers


def load_yaml(source: bytes | str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Whatever is wrong with the text is a `yaml.YAMLError`."""
    try:
        if root := yaml.compose(source, loader):
            _check(root, 0, count())
        return yaml.load(source, loader)
    except RecursionError:
        raise yaml.YAMLError(_TOO_DEEP) from None
    except (ValueError, LookupError, AttributeError) as error:
        # PyYAML lets these through for a value that does not suit its type, such as the date 2024-13-01.
        raise yaml.YAMLError(f"a value does not suit its type ({error})") from None


def _check(node: yaml.Node, depth: int, seen: Iterator[int]) -> None:
    if depth > MOST_DEPTH:
        raise yaml.YAMLError(_TOO_DEEP)
    if next(seen) > MOST_VALUES:
        raise yaml.YAMLError(f"it holds more than {MOST_VALUES:,} values")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check(item, depth + 1, seen)
    elif isinstance(node, yaml.MappingNode):
        names = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.YAMLError(f"a key on line {key.start_mark.line + 1} is not a plain name")
            if key.value in names:
                raise yaml.YAMLError(f'"{key.value}" is given twice, the second time on line {key.start_mark.line + 1}')
            names.add(key.value)
            _check(value, depth + 1, seen)
