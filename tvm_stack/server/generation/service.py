"""The way of a request for generated text: admission, preparation, then the exchange."""

import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tvm_stack.engine.model import LanguageModel
from tvm_stack.errors import RequestError
from tvm_stack.server.admission import HELD_BYTES, Admission, Ticket, memory_of
from tvm_stack.server.generation.body import DEFAULT_TEMPERATURE, Body, respelled
from tvm_stack.server.generation.exchange import Exchange, until_hangup
from tvm_stack.server.generation.order import Order
from tvm_stack.server.generation.relay import Relay
from tvm_stack.server.generation.reply import GENERATED_BYTES, Reply
from tvm_stack.server.lanes import Lane, Lanes
from tvm_stack.server.metrics import Metrics
from tvm_stack.server.parsing import MAX_BODY_BYTES, Fields, parse, read_body
from tvm_stack.server.pieces import Writer
from tvm_stack.server.responses import StatusError
from tvm_stack.server.settings import ServerSettings

# Parsing a body, and making requests, of these sizes costs less than a trip to another thread.
_SMALL_BYTES, _INLINE_HELD_BYTES = 2**10, 2**16


class Generation:
    def __init__(
        self, model: LanguageModel, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        self._engine = model._engine
        self._processor = model._processor
        self.default_temperature = self._processor.generation_defaults.get("temperature", DEFAULT_TEMPERATURE)
        self.lanes, self.writer = Lanes(), Writer()
        self._grammar_lane = Lane(yields=True)  # a short schema can be slow to compile
        self._media_lane = Lane(yields=False)  # and a small file slow to decode
        self._max_body = settings.max_body if model.modalities else None
        self._processor.grammars.prepare()  # now, since it would pause every stream
        self._name = name
        self._check_name = check_name
        self._share_prefixes = settings.share_prefixes
        self._admission = Admission(self._engine.max_batch + settings.max_queue, "sequences")
        # These places lie beyond a full queue, since brief requests overtake the others.
        self._spare = Admission(self._admission.capacity // 16, "brief requests beside a full queue")
        self.metrics = Metrics(self._engine, self._admission, name)
        self._relay = Relay(gathers=not model.runner.on_gpu)
        self._exchanges: dict[Exchange, Ticket] = {}  # with the bytes that each holds
        # Sequences that fit in the KV cache are never ended for the sake of their own tokens.
        self._most_held = HELD_BYTES + GENERATED_BYTES * model.runner.num_pages * model.runner.page_size
        self._most_held += 2 * (self._max_body or 0)

    async def read(self, http: Request, kind: type[Fields], text_limit: int = MAX_BODY_BYTES) -> bytes:
        """A body that may have pictures or sounds has the limit of --max-body."""
        if self._max_body and kind.takes_files:
            return await read_body(http, self._max_body, "Send less, or raise --max-body")
        return await read_body(http, text_limit)

    def lane_for(self, body: bytes) -> Lane:
        has_files = self._max_body and (b"base64" in body or b"input_audio" in body)
        return self._media_lane if has_files else self.lanes.for_bytes(len(body))

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        for exchange in self._exchanges:
            exchange.fail(StatusError(503, message, code="shutting_down"))

    def recount(self) -> None:
        """Answers grow after they are admitted. If they outgrow their memory, end the largest."""
        for exchange, memory in self._exchanges.items():
            memory.count(exchange.reply.held_bytes())
        sizes = {exchange: memory.places for exchange, memory in self._exchanges.items()}
        while sum(sizes.values()) > self._most_held:
            largest = max(sizes, key=sizes.__getitem__)
            message = (
                f"The answers that the server holds have outgrown {self._most_held} bytes, and this is the "
                "largest. Ask for fewer choices, tokens or logprobs at once."
            )
            largest.drop(StatusError(400 if sizes.pop(largest) > HELD_BYTES else 429, message))

    async def answer(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        arrival, http = time.perf_counter(), Request(scope, receive)
        # No place is taken yet, or clients that upload slowly could fill the queue.
        if int(http.headers.get("content-length", 0)) > _SMALL_BYTES:
            self._admission.check()
        upload = [await self.read(http, kind)]  # a list, so that the bytes can be let go
        await until_hangup(receive, self._run(kind, upload, memory_of(scope), arrival, send))

    async def _run(
        self, kind: type[Body], upload: list[bytes], memory: Ticket, arrival: float, send: Send
    ) -> None:
        lane = self.lane_for(upload[0])
        body = self._parse(kind, upload.pop()) if len(upload[0]) <= _SMALL_BYTES else None
        full = self._admission.taken >= self._admission.capacity
        admission = (
            self._spare if full and self._spare.capacity and body and body.is_brief() else self._admission
        )
        order = Order(self._processor, self._name)

        def read() -> int:
            """This is one job, so that a lane holds one parsed body, and never waits for the loop."""
            fields = body or self._parse(kind, upload.pop())
            admission.check(count := fields.sequences(), places.places)  # before the work, and again after it
            order.read(fields, self.default_temperature, self._share_prefixes)
            return count

        with admission.enter(body.sequences() if body else 1) as places:
            try:
                with respelled(order.spellings):
                    places.resize(await lane.run(read))
                    reply = await self._reply(order, memory)
            finally:
                order.abandoned = True
            exchange = Exchange(self._engine, self.metrics, places, reply, arrival)
            self._exchanges[exchange] = memory
            try:
                await exchange.run(self._relay, self.writer, send)
            finally:
                del self._exchanges[exchange]

    async def _reply(self, order: Order, memory: Ticket) -> Reply:
        memory.resize(order.held_bytes)
        if order.has_grammar:
            await self._grammar_lane.run(order.make_plan)
            memory.resize(order.held_bytes)
        if order.held_bytes <= _INLINE_HELD_BYTES:
            return order.reply()
        return await self.lanes.for_bytes(order.held_bytes // 16).run(order.reply)

    def _parse(self, kind: type[Body], data: bytes) -> Body:
        body = parse(data, kind)
        self._check_name(body.model)
        count, capacity = body.sequences(), self._admission.capacity
        if count > capacity:  # not a 429: no wait would help
            raise RequestError(
                f"The request asks for {count} answers, but this server holds at most {capacity}. "
                "Split it into several requests, or raise --max-queue.",
                "n" if body.choices() > capacity else "prompt",
            )
        return body


class Endpoint:
    """An ASGI application and not a handler, so that one block spans a request from its place in the
    queue to its last byte."""

    def __init__(self, generation: Generation, kind: type[Body]) -> None:
        self._generation = generation
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._generation.answer(self._kind, scope, receive, send)
