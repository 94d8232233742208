"""Who may use a server: those with its key, or without one, anybody but a foreign web page."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tvm_stack.server.responses import StatusError
from tvm_stack.server.settings import ServerSettings


class Access:
    def __init__(self, settings: ServerSettings) -> None:
        self.loopback = True  # the server listens on no other address
        self._key_digest = None if settings.api_key is None else _digest(settings.api_key)
        self._origins = {origin.lower() for origin in settings.cors_origins}
        self._hosts = {_name_of(host) for host in settings.allowed_hosts}

    def check(self, headers: Headers, needs_key: bool) -> None:
        if self._key_digest is None:
            self._check_host(headers.get("host"))
            self._check_origin(headers.get("origin"), headers.get("host", ""))
        elif needs_key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(_digest(key.strip()), self._key_digest) for key in keys):
                message = (
                    "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY', "
                    "or 'X-Api-Key: KEY'."
                )
                raise StatusError(401, message, code="invalid_api_key")

    def _check_host(self, host: str | None) -> None:
        """A web page can point its own name at 127.0.0.1, and the browser then takes us for that page."""
        if host is None or not self.loopback or "*" in self._hosts:
            return
        name = _name_of(host)
        if name not in self._hosts and name.rpartition(".")[2] != "localhost" and not _is_address(name):
            raise StatusError(
                403,
                f"The request is for the host {host!r:.80}, but this server listens on loopback and has no "
                "API key. If that is your proxy's name, start it with --allowed-host NAME, or with a key.",
                code="host_not_allowed",
            )

    def _check_origin(self, origin: str | None, host: str) -> None:
        """A browser sends any page's POST, even where it will not show that page the answer."""
        if origin is None or {"*", origin.lower()} & self._origins:
            return
        scheme, _, site = origin.lower().partition("://")
        if scheme in ("http", "https") and (site == host.lower() or _name_of(site) in self._hosts - {"*"}):
            return
        raise StatusError(
            403,
            f"The request comes from the web page {origin!r:.80}, and this server has no API key. To let "
            "that page in, start it with --cors-origin ORIGIN, or with a key.",
            code="origin_not_allowed",
        )


def _name_of(host: str) -> str:
    """A host without its port, in lower case. It is empty for what is no host."""
    try:
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    """Digests have one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()
