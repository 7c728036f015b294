"""Whether a check of a task file holds on a machine."""

import re
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from typing import Any

from kit.core import EnvUnavailable
from kit.tasks.common import data_file

FUZZY_LIKENESS = 0.8
MATCHES: dict[str, Callable[[str, str], Any]] = {
    "exact": lambda output, expected: output == expected.strip(),
    "contains": lambda output, expected: expected.strip() in output,
    "regex": lambda output, expected: re.search(expected, output),
    "fuzzy": lambda output, expected: SequenceMatcher(None, output, expected.strip()).ratio() >= FUZZY_LIKENESS,
}
_FILE_CHECK = data_file("screen/protocol.yaml")["file_check"]


def holds(check: Mapping[str, Any], output: Callable[[str | list[str]], str], shows: Callable[[str], bool]) -> bool:
    """`output` runs a command on the machine. `shows` says whether its screen fits a description."""
    match check["check"]:
        case "command":
            return bool(MATCHES[check["match"]](output(check["run"]).strip(), check["expect"]))
        case "python":
            return output(["python", "-c", check["code"]]).strip() == "True"
        case "file":
            answer = output(["python", "-c", _FILE_CHECK.format(path=check["path"], contains=check.get("contains"))])
            if answer.strip() not in ("True", "False"):
                raise EnvUnavailable(f"the machine could not look at {check['path']}")
            return (answer.strip() == "True") == check["exists"]
    return shows(check["description"])
