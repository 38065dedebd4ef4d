"""Who may ask for what."""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from torchless_service._errors import ForbiddenError, UnauthorizedError
from torchless_service._host.settings import Settings, is_loopback

Headers = Mapping[bytes, bytes]

PROBES = ("/v2/health/live", "/v2/health/ready", "/ping")
_PAGES = ("/", "/docs", "/openapi.json")


class Access:
    def __init__(self, settings: Settings) -> None:
        self._api_key = _digest(settings.api_key.encode()) if settings.api_key else None
        self._admin_key = _digest(settings.admin_key.encode()) if settings.admin_key else None
        self._on_loopback = is_loopback(settings.host)
        self._hosts = {_hostname(host) for host in settings.allowed_hosts}
        self._is_local = self._on_loopback and all(map(is_loopback, self._hosts))
        """Allowing a host name that is not loopback's means that a proxy brings requests from elsewhere."""
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._last_allowed_host: bytes | None = None

    def admit(self, path: str, headers: Headers) -> None:
        """Checks the request's host, origin and key. Routes that load or unload also call `require_admin`."""
        if path in PROBES:
            return
        host = headers.get(b"host", b"")
        if host != self._last_allowed_host:
            self._require_host(host.decode("latin-1"))
            self._last_allowed_host = host
        if b"origin" in headers:
            self._require_origin(headers[b"origin"].decode("latin-1").lower(), host.decode("latin-1").lower())
        if self._api_key is not None and path not in _PAGES and not path.startswith("/console/"):
            self.require_key(headers)

    def require_key(self, headers: Headers) -> None:
        if not (self._api_key is None or _has_key(headers, self._api_key) or _has_key(headers, self._admin_key)):
            raise UnauthorizedError("this needs a valid key; send the header Authorization: Bearer KEY")

    def is_admin(self, headers: Headers) -> bool:
        return self._is_local if self._admin_key is None else _has_key(headers, self._admin_key)

    def require_admin(self, headers: Headers) -> None:
        if self.is_admin(headers):
            return
        if self._admin_key is None:
            reach = "answers to other names (--allow-host)" if self._on_loopback else "is off loopback"
            raise ForbiddenError(f"loading and unloading are off, as the server {reach} with no --admin-key")
        kind = ForbiddenError if _has_key(headers, self._api_key) else UnauthorizedError
        raise kind("loading and unloading need the admin key; send the header Authorization: Bearer KEY")

    def _require_host(self, host: str) -> None:
        """Stops DNS rebinding: a page can make its domain resolve to loopback, but its requests still name it."""
        if (self._on_loopback or self._hosts) and host:
            name = _hostname(host)
            if not (is_loopback(name) or name in self._hosts):
                raise ForbiddenError(f"this server does not answer for the host {host[:80]!r}; see --allow-host")

    def _require_origin(self, origin: str, host: str) -> None:
        if origin not in (f"http://{host}", f"https://{host}") and origin not in self._origins:
            raise ForbiddenError(f"pages from {origin[:80]!r} may not use this server; see --allow-origin")


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _has_key(headers: Headers, key: bytes | None) -> bool:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return key is not None and hmac.compare_digest(_digest(token.strip()), key) and scheme.lower() == b"bearer"


def _digest(key: bytes) -> bytes:
    """Keys are compared by their digests, so that the time taken does not reveal a key's length."""
    return hashlib.sha256(key).digest()
