"""The user's Hugging Face token, asked of the notebook once and then kept."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from kit.core.hardware import platform

SECRET_SECONDS = 10
# Colab's secrets hang when two threads ask at once.
_asking = threading.Lock()


def find_token() -> str | None:
    """The token from the environment, the login cache, or the notebook's secrets. Never prompts or raises.

    Call it before a download too. A secret is kept as HF_TOKEN, where every library looks: Kaggle's reaches none of
    them otherwise, and Colab's is answered by the browser tab, which may be asleep when training ends.
    """
    if not _is_at_hand() and platform() != "local" and _asking.acquire(blocking=False):
        # Colab may wait for a click.
        thread = threading.Thread(target=_keep_notebook_secret, daemon=True)
        thread.start()
        thread.join(SECRET_SECONDS)
    from huggingface_hub import get_token

    # With nothing at hand, get_token() would go on to Colab's secrets, even on Kaggle.
    return get_token() if _is_at_hand() else None


def _is_at_hand() -> bool:
    from huggingface_hub import constants

    return any(map(os.environ.get, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"))) or Path(constants.HF_TOKEN_PATH).exists()


def _keep_notebook_secret() -> None:
    with suppress(Exception):  # Each platform raises its own when the secret is unset.
        os.environ["HF_TOKEN"] = _notebook_secret().strip()
    _asking.release()


def _notebook_secret() -> str:
    if platform() == "kaggle":
        from kaggle_secrets import UserSecretsClient

        return UserSecretsClient().get_secret("HF_TOKEN")
    from google.colab import userdata

    return userdata.get("HF_TOKEN")
