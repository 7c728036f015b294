import sys
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from kit.core import secrets


@pytest.fixture
def logged_out(monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "KAGGLE_KERNEL_RUN_TYPE", "COLAB_RELEASE_TAG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))


def on_colab(monkeypatch, get):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    monkeypatch.setitem(sys.modules, "google", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(userdata=SimpleNamespace(get=get)))


def test_each_source_of_a_token_outranks_the_one_before(logged_out, monkeypatch, tmp_path):
    assert secrets.find_token() is None
    on_colab(monkeypatch, {"HF_TOKEN": "colab"}.get)
    assert secrets.find_token() == "colab"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    client = SimpleNamespace(get_secret={"HF_TOKEN": "kaggle"}.get)
    monkeypatch.setitem(sys.modules, "kaggle_secrets", SimpleNamespace(UserSecretsClient=lambda: client))
    assert secrets.find_token() == "kaggle"
    (tmp_path / "token").write_text("login\n")
    assert secrets.find_token() == "login"
    monkeypatch.setenv("HF_TOKEN", " environment\n")
    assert secrets.find_token() == "environment"


@pytest.mark.filterwarnings("error")
def test_a_secret_that_is_unset_or_waits_for_a_click_is_no_token(logged_out, monkeypatch):
    on_colab(monkeypatch, {}.__getitem__)
    assert secrets.find_token() is None
    click = threading.Event()
    on_colab(monkeypatch, lambda name: click.wait(5) or "too late")
    monkeypatch.setattr(secrets, "SECRET_SECONDS", 0.05)
    assert secrets.find_token() is None
    click.set()
