import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_token

import kit
from kit.core import secrets
from tests.fake_hub import READ_TOKEN, WRITE_TOKEN, Repo, fake_hub_fixture  # noqa: F401
from tests.tiny import letter_task


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


def on_colab(monkeypatch, get):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setitem(sys.modules, "google", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(userdata=SimpleNamespace(get=get)))


def on_kaggle(monkeypatch, get):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    client = SimpleNamespace(get_secret=get)
    monkeypatch.setitem(sys.modules, "kaggle_secrets", SimpleNamespace(UserSecretsClient=lambda: client))


def test_each_source_of_a_token_outranks_the_one_before(logged_out, monkeypatch, tmp_path):
    assert secrets.find_token() is None
    on_colab(monkeypatch, {"HF_TOKEN": "colab"}.get)
    assert secrets.find_token() == "colab"
    del os.environ["HF_TOKEN"]
    on_kaggle(monkeypatch, {"HF_TOKEN": "kaggle"}.get)
    assert secrets.find_token() == "kaggle"
    del os.environ["HF_TOKEN"]
    (tmp_path / "token").write_text("login\n")
    assert secrets.find_token() == "login"
    monkeypatch.setenv("HF_TOKEN", " environment\n")
    assert secrets.find_token() == "environment"


def test_a_secret_that_answers_once_is_kept_and_reaches_the_hubs_client(logged_out, monkeypatch):
    on_colab(monkeypatch, {"HF_TOKEN": "once"}.pop)
    assert [secrets.find_token(), secrets.find_token(), get_token()] == ["once"] * 3


def test_a_push_works_although_the_tab_fell_asleep_as_training_began(fake_hub, tiny, tmp_path, monkeypatch):
    awake = {"HF_TOKEN": WRITE_TOKEN}
    monkeypatch.delenv("HF_TOKEN")
    on_colab(monkeypatch, awake.pop)
    hooks = {"on_model_loaded": lambda *_: awake.clear()}
    run = kit.train(letter_task(), tiny, output_dir=tmp_path / "run", steps=1, warm_start=0, check=False, hooks=hooks)
    run.push("you/model", what="adapter")
    assert "adapter_model.safetensors" in fake_hub.repos["you/model"].files


@pytest.mark.filterwarnings("error")
def test_a_secret_that_is_unset_or_waits_for_a_click_is_no_token_until_it_is_given(logged_out, monkeypatch):
    on_colab(monkeypatch, {}.__getitem__)
    assert secrets.find_token() is None
    click, asked = threading.Event(), []
    on_colab(monkeypatch, lambda name: asked.append(name) or (click.wait(5) and "late"))
    monkeypatch.setattr(secrets, "SECRET_SECONDS", 0.05)
    assert [secrets.find_token(), secrets.find_token(), len(asked)] == [None, None, 1]
    click.set()
    with secrets._asking:
        assert secrets.find_token() == "late"


def test_kaggles_secret_opens_a_gated_model(fake_hub, tiny, tmp_path, monkeypatch):
    fake_hub.repos["you/gated"] = Repo(files={"config.json": Path(tiny, "config.json").read_bytes()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", fake_hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.delenv("HF_TOKEN")
    on_kaggle(monkeypatch, {"HF_TOKEN": READ_TOKEN}.pop)
    assert kit.plan("you/gated", kit.Hardware("CPU")).model == "you/gated"
