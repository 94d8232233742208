"""One client's connection, with bounds on what it may hold and for how long."""

import asyncio
import time

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
IDLE_SECONDS = 75
UNREAD_SECONDS = 60  # how long a client may take nothing of an answer that waits for it

_READ_BYTES = 2**24  # the limit for one read from every connection together
_LARGEST_READ = 2**18
_SKIPS_PER_SECOND = 1000  # reads of refused uploads, in all
_WRITE_BYTES = 2**14  # past this many unsent bytes, a response waits for its client


class Connection(H11Protocol):
    """uvicorn alone would wait for ever for a request's head, and for a client that does not read."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = self._read_at = time.monotonic()
        self._unsent = 0
        transport.set_write_buffer_limits(_WRITE_BYTES)
        self._size_reads()
        if len(self.connections) > MAX_CONNECTIONS:
            idle = (each for each in self.connections if isinstance(each, Connection) and each._is_idle())
            oldest = min(idle, key=lambda each: each._idle_since)  # this one, if all others are at work
            self.connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._size_reads()
        super().data_received(data)
        if self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            self._skip_slowly()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        self.cycle.body = self.cycle.body[:0]  # what had arrived of a refused upload
        super().on_response_complete()

    def expire(self, now: float) -> None:
        """Drop the connection if its client has stalled."""
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._read_at, self._unsent = now, unsent
        unread = now - self._read_at > UNREAD_SECONDS
        if unread or (self._is_idle() and not unsent and now - self._idle_since > IDLE_SECONDS):
            self.transport.abort()

    def _skip_slowly(self) -> None:
        """Most clients read a refusal only once their upload has ended, so the rest is read and dropped."""
        self.transport.max_size = _LARGEST_READ  # type: ignore[attr-defined]
        self.transport.pause_reading()
        self.loop.call_later(len(self.connections) / _SKIPS_PER_SECOND, self.transport.resume_reading)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _size_reads(self) -> None:
        """A burst of uploads is read before any of them can be refused, so each read shrinks with a crowd."""
        size = min(max(_READ_BYTES // len(self.connections), 2**12), _LARGEST_READ)
        self.transport.max_size = size  # type: ignore[attr-defined]
