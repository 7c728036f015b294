"""The YAML config, as `docs/config.md` describes it: reading one, laying settings over it, and writing a run's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from kit.core.errors import KitError
from kit.core.options import Text, check_options, without_none
from kit.core.yaml_files import Yaml12Dumper, Yaml12Loader, load_yaml
from kit.engine.planning import OVERRIDES
from kit.envs.task import Task
from kit.store.migration import PLAIN_GRPO
from kit.training import porting
from kit.training.config import OPTIONS
from kit.training.resolve import kept_of
from kit.training.trl_options import plan_overrides

FORMAT = 2
# A file that names an earlier format keeps the defaults of its day.
FORMER_DEFAULTS: dict[int, dict[str, Any]] = {1: PLAIN_GRPO | {"warm_start": 0}}
TASK_KEYS = {"task": str, "task_options": dict, "env_url": str}
# Keywords of `kit.train` that `kit.check` has no use for.
RUN_KEYS = {"output_dir": str, "mirror": str, "push": str, "check": bool, "accept_changes": bool}
_KINDS: dict[str, Any] = {**TASK_KEYS, "model": str, **RUN_KEYS, **OPTIONS, **OVERRIDES}


def read(path: str | Path) -> dict[str, Any]:
    """Its settings, with `format` among them only where that is an earlier one."""
    try:
        config = load_yaml(Path(path).expanduser().read_bytes(), Yaml12Loader)
    except OSError as error:
        raise KitError(f"Cannot read the config {path} ({error.strerror}). Give a YAML file.") from None
    except yaml.YAMLError as error:
        raise KitError(f"The config {path} is not valid YAML: {' '.join(str(error).split())}. Mend that.") from None
    if not isinstance(config, dict | None):
        raise KitError(f"The config {path} must be NAME: VALUE lines, such as `steps: 200`.")
    config = dict(config or {})
    if (version := config.pop("format", FORMAT)) not in (FORMAT, *FORMER_DEFAULTS):
        raise KitError(f"The config {path} is in format {version}, and this kit reads {FORMAT}. Upgrade grpo-kit.")
    return checked(config, f"The config {path}") | ({} if version == FORMAT else {"format": version})


def keywords_of(settings: Mapping[str, Any], task: Task) -> dict[str, Any]:
    """For `kit.train`. An earlier format's defaults give way to the task's own settings, as they did then."""
    keywords = without_none(settings)
    former = FORMER_DEFAULTS.get(keywords.pop("format", FORMAT), {})
    return {name: value for name, value in former.items() if name not in task.settings} | keywords


def overrides(words: list[str]) -> dict[str, Any]:
    """NAME=VALUE and SECTION.NAME=VALUE, from the command line."""
    result: dict[str, Any] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise KitError(f'A setting is NAME=VALUE, such as lora_rank=8 or config.beta=0.01, not "{word}".')
        value: Any = text if _KINDS.get(name) in (str, Text) and text != "null" else _value(text)
        for key in reversed(name.split(".")):
            value = {key: value}
        result = merged(result, value)
    return checked(result, "The command line")


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are merged name by name. Any other value is replaced whole."""
    result = dict(under)
    for name, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both else value
    return result


def checked(config: dict[str, Any], owner: str) -> dict[str, Any]:
    check_options(
        {name: value for name, value in config.items() if name in _KINDS or name not in porting.NAMES}, _KINDS, owner
    )
    return config


def of_run(info: Mapping[str, Any]) -> dict[str, Any]:
    """What repeats the run of this run.json: its settings as they were settled, without its folder or its Hub repo."""
    settings, plan, source = dict(info["settings"]), info["plan"], info["task"].get("source") or {}
    trl = dict(settings.pop("config"))
    if settings.get("temperature_schedule"):
        trl.pop("temperature", None)
    # The seed stands where it was given.
    if "config.seed" in info["identity"]:
        settings["seed"] = info["identity"]["seed"] or None
    else:
        trl.pop("seed", None)
    decided = plan_overrides(trl)
    kept = {name: value for name, value in kept_of(plan).items() if name not in decided}
    config = _task_entries(source) | {"model": info["model"]}
    config |= settings | {"steps": settings["steps"] or info.get("total_steps")}
    config |= kept | dict(plan["overrides"]) | {"config": trl}
    return without_none(config)


def text_of(config: Mapping[str, Any]) -> str:
    task = "" if "task" in config else " file.py:name"
    header = f"# To repeat this run: python -m kit train{task} --config config.yaml\n"
    return header + yaml.dump({"format": FORMAT, **config}, Dumper=Yaml12Dumper, sort_keys=False, allow_unicode=True)


def _task_entries(source: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(source.get("arguments") or {})
    if source.get("task") != "remote":
        return {"task": source.get("task"), "task_options": options or None}
    url, played = options.pop("url"), options.pop("task", None)
    options.pop("small", None)
    return (_task_entries(played) if played else {"task": "remote", "task_options": options or None}) | {"env_url": url}


def _value(text: str) -> Any:
    try:
        value = load_yaml(text, Yaml12Loader)
    except yaml.YAMLError:
        return text
    # Bare text may hold what YAML takes for a comment or a key.
    bare = isinstance(value, str | list | dict) and not text.startswith(("[", "{", '"', "'"))
    return text if bare else value
