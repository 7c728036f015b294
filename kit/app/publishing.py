"""Pushing a run's model with its card, and never over a model that is measurably better."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, metadata_load
from huggingface_hub.errors import EntryNotFoundError
from yaml import YAMLError

from kit.app.comparing import Tested
from kit.core.errors import KitError
from kit.core.redaction import redact
from kit.report.card import model_card, usage
from kit.report.plots import plot_run
from kit.report.result import whole_gain, written
from kit.store import hub
from kit.store.folder import METRICS, RunFolder
from kit.training.figures import mean
from kit.training.intervals import paired_interval, unpaired_interval

# One score for each test row, beside the model on the Hub, for the next push to be compared with.
SCORES = "held_out.json"
LICENCE_FIELDS = ("license", "license_name", "license_link")


def push(folder: RunFolder, merge: Callable[[], Path], repo: str, what: str, private: bool, force: bool) -> str:
    if what not in ("merged", "adapter", "both"):
        raise KitError(f'what must be "merged", "adapter" or "both", not {what!r}.')
    info, tested = folder.info(), Tested.of(folder)
    repo, api = hub.check_access(repo, private=private), hub.connect()
    if not force and (reason := _would_do_harm(api, repo, tested)):
        raise KitError(
            f"Nothing was pushed: {reason}. The run is safe in {folder.path}. Push it to another repo, or replace "
            "that model with run.push(repo, force=True) or export --force."
        )
    folders = {"": folder.adapter if what == "adapter" else merge()}
    if what == "both":
        folders["adapter"] = folder.adapter
    files = {name: folder.path / name for name in ("rewards.png", SCORES)}
    files["rewards.png"].write_bytes(plot_run(folder.read(METRICS), info).png())
    files[SCORES].write_text(json.dumps(_scores_of(tested)))
    merge_record = None if what == "adapter" else json.loads((folders[""] / "merge.json").read_text())
    ends = json.loads((folder.adapter / "generation_config.json").read_text())["eos_token_id"]
    openings = [record["turns"][0]["observation"] for record in folder.read("evals/base.jsonl") if record["turns"]]
    code = usage(info, repo, openings, ends)
    card = model_card(info, repo, what, merge_record, _licence(api, info), code)
    return hub.push(repo, folders, card=redact(card), files=files | _without_local_base(folders), private=private)


def _without_local_base(folders: dict[str, Path]) -> dict[str, bytes]:
    """An adapter names its base, and a folder's whole path is of no use to others."""
    configs = {}
    for place, folder in folders.items():
        if (file := folder / "adapter_config.json").exists():
            config = json.loads(file.read_bytes())
            if (base := Path(config["base_model_name_or_path"])).is_absolute():
                config["base_model_name_or_path"] = base.name
                configs[Path(place, file.name).as_posix()] = json.dumps(config, indent=2).encode()
    return configs


def _scores_of(tested: Tested | None) -> dict[str, Any]:
    if tested is None or tested.judged_by == "judge":
        return {"format": 1}
    scores = tested.scores(sorted(tested.episodes), tested.judged_by)
    # Only the same rewards give scores that compare.
    measure = "success" if tested.judged_by == "success" else f"reward {tested.info['identity']['rewards']}"
    return {"format": 1, "rows": tested.digest(), "measure": measure, "scores": scores}


def _would_do_harm(api: HfApi, repo: str, tested: Tested | None) -> str | None:
    names = hub.retrying(api, repo, lambda: api.list_repo_files(repo))
    if not any(name.endswith((".safetensors", ".bin", ".gguf")) for name in names):
        return None
    if tested and (gain := whole_gain(tested.info["held_out"])) and gain[1] < 0:
        return f"{repo} holds a model, and this one is measurably worse than the one that it started from"
    if SCORES not in names:
        return None
    try:
        theirs = json.loads(Path(hub.retrying(api, repo, lambda: api.hf_hub_download(repo, SCORES))).read_bytes())
        rows, measure, pushed = theirs["rows"], theirs["measure"], theirs["scores"]
    except (json.JSONDecodeError, KeyError, TypeError):
        return None
    if tested is None:
        return f"{repo} holds a model with a held-out result, and this run has none to set against it"
    ours = _scores_of(tested)
    if ours.get("measure") != measure:
        return f"the model in {repo} was scored by another measure, so this one may be worse"
    if paired := ours["rows"] == rows:
        interval = paired_interval(pushed, ours["scores"], tested.problems(sorted(tested.episodes)))
    else:
        interval = unpaired_interval(pushed, ours["scores"])
    if interval is None or interval[1] >= 0:
        return None
    column = "success" if measure == "success" else "mean reward"
    old, new = (written(column, mean(own) or 0) for own in (pushed, ours["scores"]))
    problems = "the same" if paired else "its own"
    return f"on {problems} test problems the model in {repo} has a {column} of {old}, and this one of {new}"


def _licence(api: HfApi, info: dict[str, Any]) -> dict[str, str]:
    """From the header of the base model's card, where it has one."""
    base, local = info["model"], Path(info["model"]).is_absolute()
    try:
        card = Path(base, "README.md") if local else api.hf_hub_download(base, "README.md", revision=info["revision"])
        header = metadata_load(card) or {}
    except (OSError, ValueError, httpx.HTTPError, EntryNotFoundError, YAMLError):
        return {}
    found = {name: header[name] for name in LICENCE_FIELDS if isinstance(header.get(name), str)}
    link = found.pop("license_link", "")
    # A bare name is a file of the base model's repo.
    if "://" in link or (link and not local):
        found["license_link"] = link if "://" in link else f"{api.endpoint}/{base}/blob/main/{link}"
    return found
