"""Carrying one request's events from the engine thread to its HTTP client."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tvm_stack.engine.loop import Engine
from tvm_stack.engine.request import Delta, Event
from tvm_stack.errors import FormatError, GenerationError
from tvm_stack.server.admission import Ticket
from tvm_stack.server.generation.relay import Relay
from tvm_stack.server.generation.reply import Reply
from tvm_stack.server.metrics import Metrics
from tvm_stack.server.pieces import Writer
from tvm_stack.server.responses import StatusError

MAX_BACKLOG = 64  # deltas of one choice that wait for a slow reader; later text joins the last of them

_log = logging.getLogger(__name__)
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
]


async def until_hangup(receive: Receive, work: Coroutine[None, None, None]) -> None:
    """Run `work`, and cancel it if the client hangs up. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task, watcher = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await task
    except asyncio.CancelledError:
        if not watcher.done():
            raise
    finally:
        watcher.cancel()


class Deferred(Response):
    """A response that does its work as it is sent, and stops if the client hangs up."""

    def __init__(self, answer: Callable[[Send], Coroutine[None, None, None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_hangup(receive, self._answer(send))


class Exchange:
    """Runs a reply's requests, and cancels them however the exchange ends.

    Nothing waits for the client but `run` itself: a sequence gives up its place in the queue when the
    engine is done with it, whether or not its text has been read.
    """

    def __init__(
        self, engine: Engine, metrics: Metrics, ticket: Ticket, reply: Reply, arrival: float
    ) -> None:
        self._engine = engine
        self._metrics = metrics
        self._ticket = ticket
        self.reply = reply
        self._arrival = arrival
        self._unfinished: set[int] = set()
        self._backlog: dict[int, list[Delta]] = {}
        self._failure: StatusError | None = None
        self._news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._dropped = False

    async def run(self, relay: Relay, writer: Writer, send: Send) -> None:
        self._task = asyncio.current_task()
        try:
            self._submit(relay)
            await (self._stream(writer, send) if self.reply.streaming else self._whole(writer, send))
        except asyncio.CancelledError:
            if not self._dropped:
                raise
        finally:
            self._cancel("cancelled")

    def fail(self, failure: StatusError) -> None:
        """End every choice with an error, unless all have finished."""
        if self._unfinished:
            self._failure = failure
            self._cancel("error")
            self._news.set()

    def drop(self, failure: StatusError) -> None:
        """Fail it. If it only waits for a client that does not read, cut its answer off."""
        if self._unfinished:
            self.fail(failure)
        elif self._task:
            self._dropped = True
            self._task.cancel()

    def _submit(self, relay: Relay) -> None:
        loop = asyncio.get_running_loop()
        for index, request in enumerate(self.reply.requests):
            listener = partial(relay.post, loop, partial(self._receive, index))
            try:
                self._engine.submit(request, listener, self.reply.streaming)
            except GenerationError as error:
                raise StatusError(503, str(error)) from None
            self._unfinished.add(index)

    def _receive(self, index: int, event: Event) -> None:
        if index not in self._unfinished:
            return
        if isinstance(event, FormatError):
            self.fail(StatusError(400, str(event)))
            return
        if isinstance(event, GenerationError):
            _log.error("A request failed. %s", event)
            self.fail(StatusError(500, str(event)))
            return
        backlog = self._backlog.setdefault(index, [])
        if len(backlog) == MAX_BACKLOG:
            event = event._replace(text=backlog.pop().text + event.text)
        backlog.append(event)
        if event.completion is not None:
            self._unfinished.remove(index)
            self._ticket.resize(len(self._unfinished))
            self._metrics.finished(event.completion, self.reply.requests[index].submitted_at - self._arrival)
            self._forget_listener(index)
        self._news.set()

    def _cancel(self, outcome: str) -> None:
        while self._unfinished:
            index = self._unfinished.pop()
            request = self.reply.requests[index]
            self._engine.cancel(request)
            self._metrics.ended(outcome, len(request.text_offsets))
            self._forget_listener(index)
        self._ticket.resize(0)

    def _forget_listener(self, index: int) -> None:
        # It closes a cycle through this exchange, which would keep the prompt until a full collection.
        self.reply.requests[index].listener = _ignore

    async def _whole(self, writer: Writer, send: Send) -> None:
        while self._unfinished:
            await self._news.wait()
            self._news.clear()
        if self._failure is not None:
            raise self._failure
        deltas = [self._backlog[index][-1] for index in range(len(self.reply.requests))]
        await writer.write_json(send, self.reply.whole(deltas))

    async def _stream(self, writer: Writer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        while True:
            await self._news.wait()
            self._news.clear()
            backlog, self._backlog = self._backlog, {}
            last = not self._unfinished
            await writer.write(send, self._events(backlog, self._failure, last), last)
            if last:
                return

    def _events(
        self, backlog: dict[int, list[Delta]], failure: StatusError | None, last: bool
    ) -> Iterator[bytes]:
        for index, deltas in backlog.items():
            for delta in deltas:
                yield from self.reply.events(index, delta)
        if last:
            yield from self.reply.ending(failure)


def _ignore(event: Event) -> None:
    """The listener of a request that has ended; a step in progress may still report on it."""
