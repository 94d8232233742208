"""The way of a request to a tensor model: admission, decoding, the engine, and encoding."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tvm_stack.engine.tensor.encoder import Encoder, in_order
from tvm_stack.engine.tensor.inputs import Array
from tvm_stack.engine.tensor.jobs import Job
from tvm_stack.engine.tensor.loop import Pace
from tvm_stack.engine.tensor.model import TensorModel
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.server import classify
from tvm_stack.server.admission import Admission, Ticket, memory_of
from tvm_stack.server.generation.exchange import until_hangup
from tvm_stack.server.kserve import protocol as tensor_protocol
from tvm_stack.server.kserve.json_values import Body
from tvm_stack.server.kserve.protocol import Answer, Wanted
from tvm_stack.server.lanes import Lane, Lanes
from tvm_stack.server.metrics import TensorMetrics
from tvm_stack.server.openai import embeddings, encoder_tokens, rerank
from tvm_stack.server.openai.tokens import MAX_TOKENIZE_BYTES, DetokenizeBody, TokenizeBody
from tvm_stack.server.parsing import MAX_BODY_BYTES, Fields, parse, read_body
from tvm_stack.server.pieces import Writer, pieces_of
from tvm_stack.server.responses import Json, StatusError
from tvm_stack.server.settings import ServerSettings

STEP_SECONDS = 0.15  # a small request waits for two or three steps

_INLINE_BYTES = 2**14  # converting this much costs less than a trip to another thread
_INLINE_TEXT_BYTES = 2**9  # tokenizing this much costs less than that trip too
_SMALL_BYTES = 2**10  # the last eighth of the queue is kept for bodies up to this size
_TEXT_BYTES = 128  # a text costs as much time and memory as so many more bytes
_HELD_PER_BYTE = 5  # for each byte of a text to tokenize: itself, and a packed id
_TURN_SECONDS = 0.005  # how long another thread works for each round of the event loop
_EXPANSION = 1032  # the most that deflate achieves
_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_B = TypeVar("_B", bound=Fields)
# The body comes in a list, so that taking it out frees it.
_Work = Callable[[list[Body], Ticket], Awaitable[Response]]


class Inference:
    def __init__(
        self, model: TensorModel, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        self._model = model
        self._engine = model._engine
        self._name = name
        self._check_name = check_name
        self._max_body = settings.max_body
        self._admission = Admission(self._engine.max_batch + settings.max_queue, "requests")
        self.metrics = TensorMetrics(self._engine, self._admission)
        self._open: set[asyncio.Task[Any]] = set()
        self._aborted: str | None = None
        self._lanes, self._writer = Lanes(), Writer()
        # A small file makes a large input, so only a batch of pictures is decoded ahead.
        self._prepared = asyncio.Semaphore(self._engine.max_batch)
        self._engine.pace = Pace(STEP_SECONDS)

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        self._aborted = message
        for task in self._open:
            task.cancel()

    async def infer(self, http: Request) -> Response:
        return await self._admit(http, self._max_body, partial(self._infer, http))

    async def embed(self, http: Request) -> Response:
        return await self._admit(http, min(MAX_BODY_BYTES, self._max_body), self._embed)

    async def rerank(self, http: Request) -> Response:
        return await self._admit(http, min(MAX_BODY_BYTES, self._max_body), self._rerank)

    async def tokenize(self, http: Request) -> Response:
        work = partial(self._convert, TokenizeBody, encoder_tokens.tokenize)
        return await self._admit(http, min(MAX_TOKENIZE_BYTES, self._max_body), work)

    async def detokenize(self, http: Request) -> Response:
        work = partial(self._convert, DetokenizeBody, encoder_tokens.detokenize)
        return await self._admit(http, min(MAX_TOKENIZE_BYTES, self._max_body), work)

    async def classify(self, http: Request) -> Response:
        return await self._admit(http, self._max_body, partial(self._classify, http))

    async def _admit(self, http: Request, limit: int, work: _Work) -> Response:
        arrival = time.perf_counter()
        # No place is taken yet, or clients that upload slowly could fill the queue.
        self._admission.check()
        remedy = "Send less, or raise --max-body" if limit == self._max_body else "Send less"
        body: list[Body] = [await read_body(http, limit, remedy)]
        response: Response = _NoResponse()

        async def run() -> None:
            nonlocal response
            task = asyncio.current_task()
            assert task is not None
            self._open.add(task)
            try:
                small = len(body[0]) <= _SMALL_BYTES
                self._admission.check(1 if small else 1 + self._admission.capacity // 64)
                with self._admission.enter():
                    response = await work(body, memory_of(http.scope))
                self.metrics.finished(time.perf_counter() - arrival)
            except asyncio.CancelledError:
                if self._aborted is None:
                    raise
                raise StatusError(503, self._aborted, code="shutting_down") from None
            except GenerationError as error:
                _log.error("A request failed. %s", error)
                raise StatusError(500 if self._engine.stopped is None else 503, str(error)) from None
            finally:
                self._open.remove(task)

        try:
            await until_hangup(http.receive, run())
        finally:
            body.clear()
        return response

    async def _infer(self, http: Request, body: list[Body], memory: Ticket) -> Response:
        if encoding := http.headers.get("content-encoding"):
            async with (lane := self._lanes.for_bytes(len(body[0]) * _EXPANSION)):
                expand = partial(tensor_protocol.decompress, encoding=encoding, limit=self._max_body)
                body[0] = await _on(lane, lambda proceed: expand(body[0], proceed=proceed))
                memory.resize(len(body[0]))
        job, wanted = await self._decode(body.pop(), http.headers.get(tensor_protocol.JSON_LENGTH), memory)
        (outputs,) = await self._run([job])
        memory.count(size := sum(array.nbytes for array in outputs))
        write = partial(tensor_protocol.write_response, self._name, wanted, outputs)
        is_quick = len(set(wanted.outputs.values())) == 1  # or its JSON must be measured first
        return self._response(await _on(None if is_quick else self._lane(size), write), size)

    async def _decode(self, data: Body, json_length: str | None, memory: Ticket) -> tuple[Job, Wanted]:
        """All that the request will hold is counted before any of its values is read."""
        info, sizes = self._model.info, self._engine.memory
        async with (lane := self._lane(len(data))) or nullcontext():
            outline = await _on(lane, lambda _: tensor_protocol.read_outline(data, json_length, info))
            places = [[spec.name for spec in info.outputs].index(name) for name in outline.wanted.outputs]
            outputs = sizes.output_bytes(outline.shapes)
            held = sizes.input_bytes(outline.shapes) + max(len(data), sum(outputs[place] for place in places))
            _hold(memory, held, "Send fewer rows, ask for fewer outputs")
            arrays = await _on(lane, partial(tensor_protocol.read_inputs, outline, info))
        job = self._model._job(arrays)
        job.finish = lambda results: [results[place] for place in places]
        return job, outline.wanted

    async def _embed(self, body: list[Body], memory: Ticket) -> Response:
        encoder = self._model._encoder
        assert encoder is not None

        def prepare(proceed: Callable[[], None]) -> tuple[list[Job], list[int], int, str]:
            fields = self._parse(body, embeddings.EmbeddingBody)
            jobs, places = encoder.jobs(embeddings.tokenize(fields, encoder, proceed), fields.dimensions)
            return jobs, places, encoder.width(fields.dimensions), fields.encoding_format

        async with (lane := self._text_lane(body[0], encoder)) or nullcontext():
            jobs, places, width, encoding_format = await _on(lane, prepare)
            tokens = sum(len(ids) for job in jobs for ids in job.inputs)
            _hold(memory, 4 * tokens + len(places) * (4 * width + _TEXT_BYTES), "Send fewer texts")
        vectors = in_order(await self._run(jobs), places, width)
        memory.count(vectors.nbytes)
        self.metrics.embedded(tokens)
        answer = embeddings.write_response(self._name, encoding_format, vectors, tokens)
        return self._response(answer, vectors.nbytes + _TEXT_BYTES * len(vectors))

    async def _rerank(self, body: list[Body], memory: Ticket) -> Response:
        reranker = self._model._reranker
        assert reranker is not None

        def prepare(
            proceed: Callable[[], None],
        ) -> tuple[rerank.RerankBody, list[bool], list[Job], list[int]]:
            fields = self._parse(body, rerank.RerankBody)
            rows, cut = zip(*rerank.tokenize(fields, reranker, proceed), strict=True)
            return fields, list(cut), *reranker.jobs(rows, None)

        async with (lane := self._text_lane(body[0], reranker)) or nullcontext():
            fields, cut, jobs, places = await _on(lane, prepare)
            tokens = sum(len(ids) for job in jobs for ids in job.inputs)
            size = sum(map(sys.getsizeof, [fields.query, *fields.strings()])) + _TEXT_BYTES * len(places)
            _hold(memory, 8 * tokens + size, "Send fewer documents")
        ranked = reranker.ranked(await self._run(jobs), places, cut, fields.top_n or None, fields.is_raw)
        memory.count(size)
        self.metrics.embedded(tokens)
        return self._response(rerank.write_response(self._name, fields, ranked, tokens), size)

    async def _convert(
        self, kind: type[_B], convert: Callable[[Encoder, _B], Json], body: list[Body], memory: Ticket
    ) -> Response:
        reader, size = self._model._reader, _HELD_PER_BYTE * len(body[0])
        assert reader is not None
        memory.resize(size)
        value = await self._lanes.for_bytes(len(body[0])).run(
            lambda: convert(reader, self._parse(body, kind))
        )
        return self._response(Answer(pieces_of(value), {"content-type": "application/json"}), size)

    def _parse(self, body: list[Body], kind: type[_B]) -> _B:
        fields = parse(bytes(body.pop()), kind)
        self._check_name(fields.model)
        return fields

    def _text_lane(self, body: Body, encoder: Encoder) -> Lane | None:
        work = len(body) + _TEXT_BYTES * body.count(b",", 0, 2**20)
        return None if work <= _INLINE_TEXT_BYTES and encoder.never_waits else self._lanes.for_bytes(work)

    async def _classify(self, http: Request, body: list[Body], memory: Ticket) -> Response:
        classifier = self._model._classifier
        assert classifier is not None
        lane = self._lanes.for_bytes(_EXPANSION * len(body[0]))
        details = http.headers.get("content-type", ""), http.query_params, classifier.limits
        question = await lane.run(lambda: classify.read_request(bytes(body.pop()), *details))
        self._check_name(question.model)

        async def probabilities(content: bytes, field: str) -> Array:
            async with self._prepared:
                inputs = await lane.run(classifier.inputs, content, field)
                (outputs,) = await self._run([self._model._job(inputs)])
            return classifier.probabilities(outputs)

        tasks = [asyncio.create_task(probabilities(*file)) for file in question.files]
        try:
            rows = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        memory.count(size := sum(row.nbytes for row in rows))
        return self._response(classify.write_response(self._name, classifier, rows, question.top_k), 3 * size)

    def _lane(self, size: int) -> Lane | None:
        return self._lanes.for_bytes(size) if size > _INLINE_BYTES else None

    def _response(self, answer: Answer, size: int) -> Response:
        if size > _INLINE_BYTES:
            return _InPieces(answer, self._writer)
        return Response(b"".join(answer.pieces), headers=answer.headers)

    async def _run(self, jobs: Sequence[Job]) -> list[list[Array]]:
        try:
            self._engine.submit(jobs)
            return await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs))
        finally:  # after a hang-up or one job's failure, nobody wants the others
            for job in jobs:
                job.result.cancel()


class _NoResponse(Response):
    """The response to a client that has hung up."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        return


class _InPieces(Response):
    """A response that is written as fast as the client reads, and no further once it has hung up."""

    def __init__(self, answer: Answer, writer: Writer) -> None:
        self._answer, self._writer = answer, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self._answer.headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await until_hangup(receive, self._writer.write(send, self._answer.pieces, last=True))


def _hold(memory: Ticket, size: int, remedy: str) -> None:
    if size > memory.admission.capacity:
        raise RequestError(
            f"The request and its answer take {size:,} bytes, but the server holds at "
            f"most {memory.admission.capacity:,}. {remedy}, or raise --max-body."
        )
    memory.resize(size)


async def _on(lane: Lane | None, work: Callable[[Callable[[], None]], _T]) -> _T:
    """Runs `work` on the lane, or here. It gets a function to call often, which raises if nobody waits."""
    if lane is None:
        return work(lambda: None)
    loop, gone, resumed = asyncio.get_running_loop(), False, time.monotonic()
    turn = threading.Event()

    def proceed() -> None:
        nonlocal resumed
        # Beside a busy thread, each system call of the event loop would wait 5 ms for the GIL.
        if time.monotonic() > resumed + _TURN_SECONDS:
            turn.clear()
            if not gone:
                loop.call_soon_threadsafe(turn.set)
                turn.wait()
            resumed = time.monotonic()
        if gone:
            raise CancelledError

    try:
        return await lane.run(work, proceed)
    finally:
        gone = True
        turn.set()
