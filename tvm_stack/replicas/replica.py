"""One `tvmstack serve` on a loopback port of its own, which is started again whenever it ends."""

import socket
import time
from collections.abc import Mapping, Sequence

from tvm_stack.replicas.service import Service, ask, say
from tvm_stack.server.listen import url_of
from tvm_stack.server.settings import API_KEY_VARIABLE
from tvm_stack.support.children import python_command

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a restart; it doubles
_SETTLED = 60.0  # seconds of service, after which earlier ends are forgotten
_CHECK_EVERY = 1.0


class Replica:
    """`place` is bound and does not listen. That keeps the port from others while the replica is down."""

    def __init__(
        self, label: str, place: socket.socket, arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self.label, self.url = label, url_of(place)
        self.ready = False
        self.context: int | None = None  # a language model's, in tokens
        self.failed_starts = 0  # counts only those in a row
        self._place: tuple[str, int] = place.getsockname()
        host, port = self._place
        self.address, self._environment = f"{host}:{port}", environment
        self._command = python_command("tvm_stack.cli.main", "serve", f"--host={host}", f"--port={port}")
        self._command += arguments
        self._pause = _FIRST_PAUSE
        self._ready_since: float | None = None
        self._restart_at: float | None = None
        self._check_at = 0.0
        self.child = Service(label, self._command, environment)

    def look(self) -> None:
        """Whether a starting replica answers yet."""
        if self._ready_since is not None or not self.child.announcement:
            return
        status, models = ask(self._place, "/v1/models", self._environment.get(API_KEY_VARIABLE))
        if status in (200, 404):  # not every tensor model has that route
            self.ready, self.failed_starts = True, 0
            self.context = models["data"][0].get("max_model_len") if status == 200 else None
            self._ready_since = time.monotonic()
            say(f"{self.label} is ready on {self.address}, as process {self.child.pid}.")

    def tend(self) -> None:
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.child, self._restart_at = Service(self.label, self._command, self._environment), None
        elif not self.child.alive:
            self._plan_restart(now)
        elif self._ready_since is None:
            self.look()
        elif self.ready and now >= self._check_at:
            self._check_at = now + _CHECK_EVERY
            self._check_health()

    def _check_health(self) -> None:
        """A replica that is merely slow or paused is left to the router, which passes over it."""
        status, body = ask(self._place, "/health", None)
        if status == 503:
            self.ready = False
            if body["error"]["code"] != "shutting_down":  # its engine has stopped for good
                say(f"{self.label}: {body['error']['message']}")
                self.child.end()

    def _plan_restart(self, now: float) -> None:
        if self._ready_since is None:
            self.failed_starts += 1
        elif now - self._ready_since > _SETTLED:
            self._pause = _FIRST_PAUSE
        say(f"{self.label} has stopped, and restarts in {self._pause:g} s. {self.child.last_words()}")
        self.ready, self._ready_since, self._restart_at = False, None, now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
