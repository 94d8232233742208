"""A line on standard output for each request. It holds no body, no query and no key."""

import ipaddress
import os
import queue
import re
import secrets
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from urllib.parse import quote

import msgspec
from starlette.datastructures import Headers
from starlette.types import Scope

from tvm_stack.server.settings import ServerSettings

REQUEST_ID_HEADER = "x-request-id"
MODEL_KEY = "tvmstack.model"  # in a request's scope

_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
# A client that takes us for a proxy sends a whole URL, which may hold a password.
_NOT_PATH = re.compile(r"\A\w+://[^/]*|[?;#].*", re.DOTALL)
_LONGEST_FIELD = 200  # characters
_MOST_WAITING = 10_000  # lines
_GATHER_SECONDS = 0.05  # waking the thread for each line would cost more than making it
_CLOSE_SECONDS = 1


@contextmanager
def opened_log(settings: ServerSettings) -> Iterator["AccessLog | None"]:
    """Gives None if there is to be no log, or no standard output for it."""
    if settings.log_format is None or sys.stdout is None:
        yield None
        return
    with closing(AccessLog(settings)) as log:
        yield log


class Entry(msgspec.Struct):
    client: str
    method: str
    path: str
    status: int
    duration_ms: float  # until the last byte
    request_id: str
    server: str  # the address that took it, which tells replicas apart
    model: str = ""  # the one that it went to, if there are several


def request_id(given: str | None) -> str:
    """The client's own if it is a plain word, and otherwise a new one."""
    return given if given and _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def client_of(scope: Scope) -> str:
    """Only a proxy on this machine, such as the replicas' router, is believed about who called it."""
    peer: str = scope["client"][0] if scope.get("client") else ""
    if peer in ("127.0.0.1", "::1") and (named := Headers(scope=scope).getlist("x-forwarded-for")):
        with suppress(ValueError):
            return str(ipaddress.ip_address(named[-1].rpartition(",")[2].strip()))
    return peer


class AccessLog:
    """A thread does the writing, so that a stalled reader or a full disk stops no request."""

    def __init__(self, settings: ServerSettings, descriptor: int = 1) -> None:
        self._settings, self._descriptor = settings, descriptor
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._losing = False
        self._thread = threading.Thread(target=self._write_lines, name="tvmstack-log", daemon=True)
        self._thread.start()

    def record(self, entry: Entry) -> None:
        if entry.status < 400 and (
            entry.path in self._settings.unlogged_paths or entry.path.startswith("/page/")
        ):
            return
        if self._lines.qsize() < _MOST_WAITING:
            self._lines.put(self._line(entry))
        else:
            self._warn("nothing reads standard output")

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _line(self, entry: Entry) -> bytes:
        entry.path = _NOT_PATH.sub("", self._without_key(entry.path))
        entry.request_id = self._without_key(entry.request_id)
        fields = {"time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")}
        for name, value in msgspec.structs.asdict(entry).items():
            fields[name] = _word(value) if isinstance(value, str) else value
        if not entry.model:
            del fields["model"]
        if self._settings.log_format == "json":
            return msgspec.json.encode(fields) + b"\n"
        text = "{time} {client} {method} {path} {status} {duration_ms}ms id={request_id} server={server}"
        return (text + (" model={model}\n" if entry.model else "\n")).format_map(fields).encode()

    def _without_key(self, text: str) -> str:
        """Within a longer word the key is left, since a mark in a known path would give a short key away."""
        key = self._settings.api_key
        return re.sub(rf"(?<![a-zA-Z]){re.escape(key)}(?![a-zA-Z])", "[key]", text) if key else text

    def _write_lines(self) -> None:
        while data := self._lines.get():
            time.sleep(_GATHER_SECONDS)
            while not self._lines.empty():
                if (line := self._lines.get()) is None:
                    self._write(data)
                    return
                if len(data) + len(line) > select.PIPE_BUF:  # a longer write could mix with a replica's
                    self._write(data)
                    data = b""
                data += line
            self._write(data)

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._warn(error.strerror)

    def _warn(self, reason: str | None) -> None:
        """Warns once, from a thread of its own, since standard error may be the same stalled pipe."""
        if not self._losing:
            self._losing = True
            text = f"Warning: the access log is losing lines ({reason}). Requests are still served.\n"
            threading.Thread(target=_write_error, args=(text,), daemon=True).start()


def _word(text: str) -> str:
    """Gives printable ASCII with no space."""
    return quote(text[:_LONGEST_FIELD], "/:+=@[]", errors="replace")[:_LONGEST_FIELD] or "-"


def _write_error(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode())  # a thread that hangs in `sys.stderr` would hold its lock at exit
