"""A client for any OpenAI-compatible chat server: it retries, obeys rate limits, and keeps its key to itself."""

import os
import re
import time
from contextlib import suppress
from typing import Any

import httpx
import tenacity

from kit.core.actions import visible_text
from kit.core.episodes import Message
from kit.core.errors import EnvUnavailable, KitError
from kit.core.redaction import redact

PATIENCE_SECONDS = 120.0
TIMEOUT_SECONDS = 120.0
LONGEST_WAIT = 20.0
_BUSY = (408, 409, 425, 429)


class Rejected(KitError):
    """The server would not take this request, perhaps for its length or its content. Another may pass."""


class ChatClient:
    """One model at one address. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        try:
            address = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise KitError('A judge\'s url begins with http:// or https://, as in "http://127.0.0.1:8080/v1".')
        # A variable of its own, so that a key meant for another service is never sent here.
        key = (api_key or os.environ.get("JUDGE_API_KEY", "")).strip()
        redact({"api_key": key})  # From now on it is hidden in all that the kit prints or stores.
        base = address.copy_with(path=address.path.rstrip("/").removesuffix("/chat/completions"))
        self.model, self.url = model, str(base.copy_with(userinfo=b"", query=None, fragment=None))
        self._endpoint = base.copy_with(path=base.path.rstrip("/") + "/chat/completions")
        self._secrets = [secret for secret in (key, address.password, *address.params.values()) if len(secret) > 3]
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT_SECONDS,
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),
        )
        # Shared by all threads: when the server allows the next request, and when it last answered one.
        self._clock = {"allowed": 0.0, "silent since": float("inf")}

    def ask(self, messages: list[Message], **options: Any) -> str:
        """The model's reply, less its thinking. `options` go in the request's body."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(EnvUnavailable),
            wait=tenacity.wait_random_exponential(multiplier=0.2, max=min(LONGEST_WAIT, PATIENCE_SECONDS)),
            # A lasting outage is waited out once, and not once a request.
            stop=lambda state: (
                max(state.seconds_since_start or 0, time.monotonic() - self._clock["silent since"]) >= PATIENCE_SECONDS
            ),
            reraise=True,
        )
        response = retrying(self._post, {"model": self.model, "messages": messages} | options)
        try:
            return visible_text(response.json()["choices"][0]["message"])
        except (ValueError, LookupError, TypeError):
            raise EnvUnavailable(f"{self.url} gave no chat completion: {self.quote(response.text)}") from None

    def quote(self, text: str) -> str:
        """What the server said, on one line and without the credentials."""
        for secret in self._secrets:
            text = text.replace(secret, "<hidden>")
        return re.sub(r"\s+", " ", text)[:300]

    def _post(self, body: dict[str, Any]) -> httpx.Response:
        wait = self._clock["allowed"] - time.monotonic()
        if wait > PATIENCE_SECONDS:
            raise KitError(f"{self.url} allows no request for {wait / 60:.0f} minutes. Raise its rate limit, or wait.")
        time.sleep(max(0.0, wait))
        try:
            response = self._http.post(self._endpoint, json=body)
        except httpx.RequestError as error:
            raise self._outage(f"did not answer ({type(error).__name__})") from None
        if response.status_code in _BUSY or response.is_server_error:
            with suppress(ValueError):  # It may be a date, and then the back-off serves.
                self._clock["allowed"] = time.monotonic() + float(response.headers.get("Retry-After", ""))
            raise self._outage(f"answered HTTP {response.status_code}")
        self._clock["silent since"] = float("inf")
        if response.is_success:
            return response
        said = f"The judge at {self.url} answered HTTP {response.status_code}: {self.quote(response.text)}."
        if response.status_code in (401, 403):
            raise KitError(f"{said} Set JUDGE_API_KEY to a key that it accepts.")
        kind = Rejected if response.status_code in (400, 413, 422) else KitError
        raise kind(f"{said} Check the model's name, and the address, which often ends in /v1.")

    def _outage(self, what: str) -> EnvUnavailable:
        self._clock["silent since"] = min(self._clock["silent since"], time.monotonic())
        return EnvUnavailable(f"{self.url} {what}")
