"""How a server admits its clients, and what it logs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm_stack.errors import TvmStackError

API_KEY_VARIABLE = "TVMSTACK_API_KEY"
MAX_QUEUE = 256
MAX_BODY = 64 * 2**20  # bytes of a request to a tensor model, or of one with pictures or sounds
DRAIN_TIMEOUT = 25.0  # seconds; Kubernetes kills a pod 30 seconds after SIGTERM
LOG_FORMATS = ("text", "json")
UNLOGGED_PATHS = ("/health", "/metrics", "/v2/health/live", "/v2/health/ready")


@dataclass(frozen=True)
class ServerSettings:
    served_model_name: (
        str | tuple[str, ...]
    ) = ()  # one for each model; without it a lone model takes any name
    max_queue: int = MAX_QUEUE  # sequences, or a tensor model's requests, beyond a full batch
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    drain_timeout: float = DRAIN_TIMEOUT
    max_body: int = MAX_BODY
    allowed_hosts: tuple[str, ...] = ()  # names of proxies, for a server without a key; * for any
    share_prefixes: bool = False  # lets named users share; a cache_salt still keeps them apart
    log_format: str | None = "text"  # None: no access log
    unlogged_paths: tuple[str, ...] = UNLOGGED_PATHS  # their failures are still logged

    def __post_init__(self) -> None:
        # An empty key is most often an unset shell variable, and must not leave the server open.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            found = "has a space or a character outside printable ASCII" if self.api_key else "is empty"
            raise TvmStackError(
                f"The API key {found}, so no client could send it. Give a key of letters, digits and "
                f"punctuation, or leave out --api-key and unset {API_KEY_VARIABLE} to need none."
            )
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise TvmStackError(
                    f"--cors-origin is {origin!r}, which no browser sends. Give a scheme and a host with "
                    "no path, such as http://localhost:3000, or * for any."
                )
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|[\w.-]+(:\d+)?", host):
                raise TvmStackError(
                    f"--allowed-host is {host!r}, which is no host. Give a name with no scheme or path, "
                    "such as llm.example.com, or * for any."
                )
        for path in self.unlogged_paths:
            if not path.startswith("/"):
                raise TvmStackError(
                    f"--disable-access-log-for-endpoints has {path!r}, which is no path. "
                    "Give paths with commas between them, such as /health,/metrics."
                )
        if not self.drain_timeout >= 0:
            raise TvmStackError(f"--drain-timeout is {self.drain_timeout}; give 0 or more seconds.")

    def names_for(self, own: Sequence[str]) -> list[str]:
        """The names that models are served by, given their artifacts' own."""
        given = self.served_model_name or own
        names = [given] if isinstance(given, str) else list(given)
        if len(names) != len(own):
            raise TvmStackError(
                f"--served-model-name names {len(names)} of the models, and their number is {len(own)}. "
                "Give it once for each, in their order, or leave it out."
            )
        names = [name or usual for name, usual in zip(names, own, strict=True)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise TvmStackError(
                f"{names.count(twice)} models are named {twice}, so a request could not choose between them. "
                "Give --served-model-name once for each model, in their order, with names that differ."
            )
        return names
