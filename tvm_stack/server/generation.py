"""The way of a completion or chat request: admission, preparation, then the exchange."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.options import Options
from tvm_stack.errors import RequestError
from tvm_stack.server.admission import Admission
from tvm_stack.server.choices import ChatChoice, Choice, TextChoice, echo_of
from tvm_stack.server.exchange import Exchange, Relay, until_hangup
from tvm_stack.server.metrics import Metrics
from tvm_stack.server.parsing import parse, read_body
from tvm_stack.server.protocol import Body, ChatBody, CompletionBody
from tvm_stack.server.replies import Reply
from tvm_stack.server.responses import StatusError
from tvm_stack.server.settings import ServerSettings

_Kind = type[ChatBody] | type[CompletionBody]

_INLINE_PARSE_BYTES = 2**14  # parsing this much costs less than a trip to another thread


class Generation:
    def __init__(
        self,
        model: LanguageModel,
        name: str,
        check_name: Callable[[str], None],
        settings: ServerSettings,
    ) -> None:
        self._engine = model._engine
        self._intake = model._intake
        # OpenAI's clients expect a temperature of 1 where Python callers expect greedy decoding.
        self.default_temperature = self._intake.generation_defaults.get("temperature", 1.0)
        self._name = name
        self._check_name = check_name
        self._share_prefixes = settings.share_prefixes
        self._admission = Admission(self._engine.max_batch + settings.max_queue, "sequences")
        self.metrics = Metrics(self._engine, self._admission, name, model.runner.page_size)
        self._relay = Relay()
        self._exchanges: set[Exchange] = set()
        # Off the event loop, so that tokenizing a long prompt holds up no stream. One thread keeps the
        # order of arrival, and leaves the other cores to the kernels.
        self._worker = ThreadPoolExecutor(1, "tvmstack-prepare")

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        for exchange in self._exchanges:
            exchange.fail(StatusError(503, message, code="shutting_down"))

    async def answer(self, kind: _Kind, scope: Scope, receive: Receive, send: Send) -> None:
        arrival = time.perf_counter()
        # No place is taken yet, or clients that upload slowly could fill the queue.
        self._admission.check()
        data = await read_body(Request(scope, receive))
        await until_hangup(receive, self._run(kind, data, arrival, send))

    async def _run(self, kind: _Kind, data: bytes, arrival: float, send: Send) -> None:
        loop = asyncio.get_running_loop()
        with self._admission.enter() as ticket:
            if len(data) <= _INLINE_PARSE_BYTES:
                body = self._parse(kind, data)
            else:
                body = await loop.run_in_executor(self._worker, self._parse, kind, data)
            ticket.resize(body.sequences())
            reply = await loop.run_in_executor(self._worker, self._prepare, body)
            exchange = Exchange(self._engine, self.metrics, ticket, reply, arrival)
            self._exchanges.add(exchange)
            try:
                await exchange.run(self._relay, send)
            finally:
                self._exchanges.remove(exchange)

    def _parse(self, kind: _Kind, data: bytes) -> Body:
        body: Body = parse(data, kind)
        self._check_name(body.model)
        count, capacity = body.sequences(), self._admission.capacity
        if count > capacity:  # not a 429: no wait would help
            raise RequestError(
                f"The request asks for {count} answers, but this server holds at most {capacity}. "
                "Split it into several requests, or raise --max-queue.",
                "n" if body.n > capacity else "prompt",
            )
        return body

    def _prepare(self, body: Body) -> Reply:
        options = body.options(self.default_temperature)
        if isinstance(body, CompletionBody):
            return Reply(body, self._text_choices(body, options), self._name)
        assert isinstance(body, ChatBody)
        pairs = self._intake.chats(body.messages, options, body.settings())
        choices = [ChatChoice(request, self._intake.tokenizer, parser) for request, parser in pairs]
        return Reply(body, choices, self._name)

    def _text_choices(self, body: CompletionBody, options: list[Options]) -> list[Choice]:
        tokenizer, prompts = self._intake.tokenizer, body.prompts()
        choices: list[Choice] = []
        for index, prompt in enumerate(prompts):
            try:
                requests = self._intake.completions(prompt, options, body.response_format)
            except RequestError as error:
                if error.field == "prompt" and len(prompts) > 1:
                    raise RequestError(f"prompt[{index}]: {error}", f"prompt[{index}]") from None
                raise
            echo = echo_of(prompt, requests[0].prompt, tokenizer) if body.echo else None
            choices += [TextChoice(request, tokenizer, echo) for request in requests]
        return choices


class Endpoint:
    """An ASGI application and not a handler, so that one block spans a request from its place in the
    queue to its last byte."""

    def __init__(self, generation: Generation, kind: _Kind) -> None:
        self._generation = generation
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._generation.answer(self._kind, scope, receive, send)
