"""Where a server is, kept apart from the credentials that open it."""

import base64
import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from kit.core.errors import KitError
from kit.core.secrets import find_token

_SPACE = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/spaces/([\w.-]+)/([\w.-]+)(?:[/?#].*)?"
    r"|(?!localhost/)([\w-]+)/([\w.-]+))"
)
_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
# Shorter values, such as the 2 of ?v=2, are no secrets, and hiding them would garble every message.
SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Address:
    """`url` may be printed and stored. The rest is only ever sent to it."""

    url: str
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    query: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, text: str) -> "Address":
        """From a URL, a host and port, or a Hub Space's name or page."""
        text = text.strip() if isinstance(text, str) else ""
        if space := _SPACE.fullmatch(text):
            text = "https://" + re.sub(r"[._]", "-", "-".join(filter(None, space.groups()))).lower() + ".hf.space"
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            host, port = parts.hostname or "", parts.port
            scheme = _SCHEMES[parts.scheme or ("http" if port or is_loopback(host) else "https")]
            if not re.fullmatch(r"[\w.:-]+", host) or re.search(r"\s", text):
                raise ValueError
        except (KeyError, ValueError):
            # It is not repeated, as it may hold a password.
            raise KitError(
                'That is no server\'s address. Give a URL such as "http://127.0.0.1:8000", or a Space as "owner/name".'
            ) from None
        headers, secrets = {}, [value for _, value in parse_qsl(parts.query)]
        if parts.username or parts.password:
            user, password = unquote(parts.username or ""), unquote(parts.password or "")
            pair = base64.b64encode(f"{user}:{password}".encode()).decode()
            headers["Authorization"] = f"Basic {pair}"
            secrets += [password or user, pair]
        if scheme == "https" and host.endswith(".hf.space") and (token := find_token()):
            # As the Hub's own client for Spaces does: this header is for its gateway, not for the Space's code.
            headers["X-HF-Authorization"] = f"Bearer {token}"
            secrets.append(token)
        url = f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/').removesuffix('/ws')}"
        return cls(url, headers, parts.query, tuple(secret for secret in secrets if len(secret) >= SHORTEST_SECRET))

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def is_space(self) -> bool:
        return self.host.endswith(".hf.space")

    def route(self, path: str) -> str:
        return self.url + path + (f"?{self.query}" if self.query else "")

    def quote(self, text: object) -> str:
        """What the server or a library said, on one line and without the credentials."""
        text = str(text)
        for secret in self.secrets:
            text = text.replace(secret, "<hidden>")
        return " ".join(text.split())[:300]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
