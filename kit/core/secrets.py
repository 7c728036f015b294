"""The user's Hugging Face token."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from kit.core.hardware import platform

SECRET_SECONDS = 10


def find_token() -> str | None:
    """The token from the environment, the login cache, or the notebook's secrets. Never prompts or raises."""
    from huggingface_hub import constants, get_token

    # With neither of these, get_token() would go on to Colab's secrets, even on Kaggle.
    if os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or Path(constants.HF_TOKEN_PATH).exists():
        return get_token()
    answers: list[str] = []

    def ask() -> None:
        with suppress(Exception):  # Each platform raises its own when the secret is unset.
            answers.append(_notebook_secret().strip())

    # Colab may wait for a click.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(SECRET_SECONDS)
    return next(filter(None, answers), None)


def _notebook_secret() -> str:
    if platform() == "kaggle":
        from kaggle_secrets import UserSecretsClient

        return UserSecretsClient().get_secret("HF_TOKEN")
    from google.colab import userdata

    return userdata.get("HF_TOKEN")
