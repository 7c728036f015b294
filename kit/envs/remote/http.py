"""Calls that may fail: time-outs, retries with back-off, and waiting for a server to come up."""

import functools
import ssl
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import httpx
import tenacity

from kit.core.errors import EnvUnavailable, KitError, say
from kit.envs.remote.address import Address, is_loopback

T = TypeVar("T")

LONGEST_WAIT = 5.0
# A server that has been given up on is tried again after this many seconds.
REST = 1.0
BUSY = (408, 425, 429, 502, 503, 504)


class Outage(EnvUnavailable):
    """A failure that may pass. The server may or may not have acted on the call."""


class Silent(Outage):
    """The server took the call, and gave no answer in time."""


class Backoff:
    """The retries of all calls to one server, so that a lasting outage is waited out once and not once an episode."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        # When the present silence began, when it last showed, and how.
        self._silence: tuple[float, float, str] | None = None

    def answered(self) -> None:
        self._silence = None

    def retry(self, call: Callable[[], T], holding: Callable[[], AbstractContextManager] = nullcontext) -> T:
        """Repeat `call` while it raises Outage. Each try is made inside `holding`, and the waits outside it."""
        seconds: list[float] = []

        def attempt() -> T:
            with holding():
                began = time.monotonic()
                since, latest, reason = self._silence or (began, began, "")
                if latest - since >= self.patience and began - latest < REST:
                    raise EnvUnavailable(reason)
                try:
                    result = call()
                except Outage as outage:
                    now = time.monotonic()
                    self._silence = (self._silence or (now,))[0], now, str(outage)
                    seconds.append(now - began)
                    raise
                self.answered()
                return result

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            wait=tenacity.wait_random_exponential(0.005, min(LONGEST_WAIT, self.patience / 4), exp_base=1.5),
            # The first try is free, so that one which timed out is still repeated. So is queueing for a place.
            stop=lambda tries: sum(seconds[1:]) + tries.idle_for >= self.patience,
            reraise=True,
        )(attempt)


class Http:
    """Requests to one server. It follows no redirect, so credentials go nowhere else."""

    def __init__(self, address: Address, timeout: float = 60.0, patience: float = 60.0) -> None:
        self.address, self.timeout, self.backoff = address, timeout, Backoff(patience)
        self._client = httpx.Client(
            headers=address.headers,
            timeout=timeout,
            verify=certificates(),
            trust_env=not is_loopback(address.host),
            # Servers drop an idle connection after about five seconds, at times under a request.
            limits=httpx.Limits(keepalive_expiry=2.0),
        )

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """One try. No answer, or a gateway's word that the server is away, raises Outage."""
        url = self.address.url
        try:
            response = self._client.request(method, self.address.route(path), **options)
        except httpx.RequestError as error:
            cause = self.address.quote(f"{type(error).__name__}: {error}")
            kind = Silent if isinstance(error, httpx.ReadTimeout) else Outage
            raise kind(f"{url}{path} did not answer ({cause})") from None
        if response.status_code in BUSY:
            raise Outage(f"{url}{path} answered HTTP {response.status_code}")
        if response.status_code in (401, 403):
            raise KitError(
                f"{url} refuses access (HTTP {response.status_code}). "
                + ("Set HF_TOKEN to a token that may read it." if self.address.is_space else "Check its credentials.")
            )
        return response

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """A call that is safe to repeat, tried until the server answers it. Raises EnvUnavailable if it never does."""
        return self.backoff.retry(lambda: self._send_expecting_no_crash(method, path, **options))

    def wait_until_up(self, path: str = "/health", seconds: float | None = None) -> None:
        """Any answer of the server's own will do, as not every server has this route."""
        seconds, ask = seconds or self.backoff.patience, lambda: self._send_expecting_no_crash("GET", path)
        with suppress(Outage):
            ask()
            return
        say(f"Waiting up to {seconds:g} s for {self.address.url}.")
        try:
            Backoff(seconds).retry(ask)
        except EnvUnavailable as outage:
            raise KitError(f"After {seconds:g} s, {outage}. Start the server, or check its address.") from None

    def _send_expecting_no_crash(self, method: str, path: str, **options: Any) -> httpx.Response:
        """A server error is an outage too, except 501, which only says that there is no such route."""
        response = self.send(method, path, **options)
        if response.is_server_error and response.status_code != 501:
            raise Outage(f"{self.address.url}{path} answered HTTP {response.status_code}")
        return response


@functools.cache
def certificates() -> ssl.SSLContext:
    """Loading them takes longer than a call on loopback, so it is done once."""
    return httpx.create_ssl_context()
