"""The listening socket, and uvicorn on it."""

import asyncio
import ipaddress
import math
import resource
import socket
import time
from types import FrameType

import uvicorn

from tvm_stack.errors import TvmStackError
from tvm_stack.server.app import App
from tvm_stack.server.connection import IDLE_SECONDS, Connection
from tvm_stack.server.process import return_free_pages

_BACKLOG = 4096
_OPEN_FILES = 10240  # the most that macOS grants
_UNHEALTHY_SECONDS = 10  # after a rank is lost, for health checks to see it; then a supervisor can restart
_LAST_WORDS_SECONDS = 0.5  # for the error that ends an answer to reach its client


def bind(host: str, port: int) -> socket.socket:
    """Claim an address, so that a busy port is known before a model is loaded. Port 0 takes a free one."""
    listener = None
    try:
        # With the protocol named, asyncio sets TCP_NODELAY, without which chunks wait for each other.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def allow_many_connections() -> None:
    """At the usual limit of 1,024 open files, a burst of clients would wait unanswered, not get a 429."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    """Queues connections from the start; `run([listener])` answers them until a drain has ended.

    Unlike plain uvicorn it keeps listening while it drains, so that a load balancer sees the 503.
    """

    def __init__(self, app: App, listener: socket.socket) -> None:
        try:
            listener.listen(_BACKLOG)
        except OSError as error:  # another process has started listening there since `bind`
            host, port = listener.getsockname()[:2]
            raise _cannot_listen(host, port, error) from error
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            use_colors=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            backlog=_BACKLOG,
            http=Connection,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        app.gate.access.loopback = is_loopback(listener)
        self._app = app
        self._deadline = math.inf
        self.failure: str | None = None  # why it stopped by itself

    def drain(self) -> None:
        """Refuse new requests and stop once the open ones end. A second call ends those at once."""
        gate = self._app.gate
        self._deadline = time.monotonic() + (0 if gate.draining else self._app.settings.drain_timeout)
        gate.draining = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.drain()

    async def on_tick(self, counter: int) -> bool:
        gate = self._app.gate
        if self.failure is None and (reason := self._app.lost_rank):
            self.failure = reason
            asyncio.get_running_loop().call_later(_UNHEALTHY_SECONDS, self.drain)
        if gate.draining and (not gate.open_requests or time.monotonic() >= self._deadline):
            self.should_exit = True
        if counter % 10 == 0:  # once a second
            self._app.recount()
            if gate.memory.taken > gate.memory.capacity // 8:
                return_free_pages()
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.expire(now)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        enforcer = asyncio.create_task(self._enforce_deadline())
        try:
            await super().shutdown(sockets)  # waits until every client has taken its last bytes
        finally:
            enforcer.cancel()

    async def _enforce_deadline(self) -> None:
        while time.monotonic() < self._deadline:  # polled, since a second signal moves it
            await asyncio.sleep(0.1)
        self._app.abort("The server shut down before this answer was finished. Try again.")
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _cannot_listen(host: str, port: int, error: Exception) -> TvmStackError:
    reason = getattr(error, "strerror", None) or error
    return TvmStackError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.")
