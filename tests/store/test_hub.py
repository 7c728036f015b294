import subprocess
import sys
import traceback
from itertools import product

import httpx
import pytest
from huggingface_hub import constants, get_session

from kit.core.errors import KitError
from kit.store import hub
from tests.fake_hub import READ_TOKEN, WRITE_TOKEN, Repo, fake_hub_fixture  # noqa: F401

PUSH_ROUTES = ["create", "info", "tree", "validate", "preupload", "batch", "upload", "commit"]


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "merged"
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    (folder / "config.json").write_text("{}")
    return folder


def test_check_access_completes_the_name_and_makes_a_private_repo(fake_hub):
    assert hub.check_access("model") == "you/model"
    assert hub.check_access("you/model") == "you/model"
    assert fake_hub.repos["you/model"].private


@pytest.mark.parametrize(
    ("repo", "token", "message"),
    [
        ("a/b/c", WRITE_TOKEN, "name is not valid"),
        ("", WRITE_TOKEN, "name is not valid"),
        (WRITE_TOKEN, WRITE_TOKEN, "token was given as"),
        ("you/new", "", "No Hugging Face token"),
        ("you/new", "hf_two words", "stray character"),
        ("new", "hf_expired", "does not accept the token"),
        ("you/new", READ_TOKEN, "may not write to you/new"),
        ("you/old", READ_TOKEN, "may not write to you/old"),
        ("bob/new", WRITE_TOKEN, "may not write to bob/new"),
        ("you/public", WRITE_TOKEN, "is public"),
    ],
)
def test_check_access_refuses(fake_hub, monkeypatch, repo, token, message):
    fake_hub.repos = {"you/old": Repo(), "you/public": Repo(private=False)}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(KitError, match=message) as caught:
        hub.check_access(repo)
    assert "hf_" not in str(caught.value)
    assert len(fake_hub.repos) == 2 and not fake_hub.waits


def test_offline_mode_is_named(fake_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KitError, match="Unset HF_HUB_OFFLINE"):
        hub.check_access("you/model")


def test_push_is_one_commit_of_folders_files_and_card(fake_hub, model, tmp_path):
    (model / "README.md").write_text("PEFT's own card")
    (model / ".lock").touch()
    (tmp_path / "curve.png").write_bytes(b"picture")
    url = hub.push("model", {"": model, "copy": model}, card="# Café", files={"reward.png": tmp_path / "curve.png"})
    repo = fake_hub.repos["you/model"]
    assert url == f"{fake_hub.url}/you/model"
    assert repo.private and repo.commits == 2
    assert repo.files["README.md"].decode() == "# Café"
    assert repo.files["model.safetensors"] == repo.files["copy/model.safetensors"] == b"weights"
    assert repo.files["reward.png"] == b"picture"
    assert ".lock" not in repo.files


def test_push_replaces_an_earlier_model_and_keeps_other_files(fake_hub, model):
    old = ["adapter_config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    kept = ["notes.txt", "models/model.safetensors"]
    fake_hub.repos["you/model"] = Repo(private=False, files=dict.fromkeys(old + kept, b"old"))
    hub.push("you/model", {"": model}, card="", files={}, private=False)
    assert set(fake_hub.repos["you/model"].files) == {*kept, "README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("route", "fault"),
    [*product(PUSH_ROUTES, [429, 503, "drop"]), *product(["create", "upload", "commit"], ["drop after"])],
)
def test_push_outlasts_a_passing_fault(fake_hub, model, route, fault):
    fake_hub.fail(route, fault, times=2)
    hub.push("you/model", {"": model}, card="card", files={})
    assert fake_hub.waits
    assert fake_hub.repos["you/model"].files["model.safetensors"] == b"weights"
    assert fake_hub.repos["you/model"].commits == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [(401, "accept the token"), (403, "may not write"), (429, "limiting"), (500, "failing"), ("drop", "connection")],
)
@pytest.mark.parametrize("route", ["create", "upload", "commit"])
def test_a_lasting_fault_is_explained_without_the_token(fake_hub, model, capfd, caplog, route, fault, message):
    fake_hub.fail(route, fault)
    with pytest.raises(KitError, match=message) as caught:
        hub.push("you/model", {"": model}, card="card", files={})
    assert caught.value.__context__ is None
    assert WRITE_TOKEN not in "".join([*traceback.format_exception(caught.value), *capfd.readouterr(), caplog.text])
    assert bool(fake_hub.waits) == (fault not in (401, 403))
    assert (model / "model.safetensors").read_bytes() == b"weights"


def test_waits_grow_and_honour_retry_after(fake_hub):
    fake_hub.fail("create", 429, times=5)
    hub.check_access("you/model")
    assert fake_hub.waits == [7, 7, 7, 8, 16]


def test_a_rate_limit_is_waited_out_to_the_end_of_its_window(fake_hub, model):
    fake_hub.rate_limit = 8
    hub.push("you/model", {"": model}, card="card", files={})
    assert fake_hub.repos["you/model"].files["model.safetensors"] == b"weights"
    assert fake_hub.waits == [301]


def test_a_full_quota_is_named_and_not_blamed_on_the_token(fake_hub, model):
    fake_hub.quota = 3
    with pytest.raises(KitError, match="storage on the Hub is full") as refusal:
        hub.push("you/model", {"": model}, card="card", files={})
    assert ("token" in str(refusal.value), fake_hub.waits) == (False, [])


def test_a_silent_connection_is_given_up(fake_hub, monkeypatch, capsys):
    monkeypatch.setattr(hub, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(get_session(), "timeout", httpx.Timeout(None))
    fake_hub.fail("create", "stall", times=1)
    hub.check_access("you/model")
    assert "ReadTimeout" in capsys.readouterr().err


def test_another_process_reaches_the_stand_in_and_imports_no_torch(fake_hub):
    code = "import sys, kit.store.hub; kit.store.hub.check_access('model'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "you/model" in fake_hub.repos
