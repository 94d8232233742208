"""The way of a request to a tensor model: admission, decoding, the engine, and encoding."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tvm_stack.engine.encoder import Tokens
from tvm_stack.engine.tensor_inputs import Array
from tvm_stack.engine.tensor_loop import Job
from tvm_stack.engine.tensor_model import TensorModel
from tvm_stack.errors import GenerationError
from tvm_stack.server import embeddings, tensor_protocol
from tvm_stack.server.admission import Admission, Ticket
from tvm_stack.server.exchange import until_hangup
from tvm_stack.server.metrics import TensorMetrics
from tvm_stack.server.parsing import MAX_BODY_BYTES, parse, read_body
from tvm_stack.server.responses import StatusError
from tvm_stack.server.settings import ServerSettings

HELD_BODIES = 16  # the requests that a server holds may be as large as this many of the largest

_INLINE_BYTES = 2**14  # converting this much costs less than a trip to another thread
_log = logging.getLogger(__name__)
_T = TypeVar("_T")
_Work = Callable[[bytes, Ticket], Awaitable[Response]]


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
        self._memory = Admission(HELD_BODIES * settings.max_body, "bytes of requests")
        self.metrics = TensorMetrics(self._engine, self._admission)
        self._open: set[asyncio.Task[Any]] = set()
        self._aborted: str | None = None
        # Off the event loop. One thread each keeps the order of arrival, and leaves cores to the kernels.
        self._decoder = ThreadPoolExecutor(1, "tvmstack-prepare")
        self._encoder = ThreadPoolExecutor(1, "tvmstack-reply")

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        self._aborted = message
        for task in self._open:
            task.cancel()

    async def infer(self, http: Request) -> Response:
        return await self._admit(http, self._max_body, partial(self._infer, http))

    async def embed(self, http: Request) -> Response:
        return await self._admit(http, min(MAX_BODY_BYTES, self._max_body), self._embed)

    async def _admit(self, http: Request, limit: int, work: _Work) -> Response:
        arrival = time.perf_counter()
        # No place is taken yet, or clients that upload slowly could fill the queue.
        self._admission.check()
        remedy = "Send less, or raise --max-body" if limit == self._max_body else "Send less"
        data = await read_body(http, limit, remedy)
        response: Response = _NoResponse()

        async def run() -> None:
            nonlocal response
            task = asyncio.current_task()
            assert task is not None
            self._open.add(task)
            try:
                with self._admission.enter(), self._memory.enter() as size:
                    size.resize(len(data))
                    response = await work(data, size)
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

        await until_hangup(http.receive, run())
        return response

    async def _infer(self, http: Request, data: bytes, size: Ticket) -> Response:
        if encoding := http.headers.get("content-encoding"):
            expand = partial(tensor_protocol.decompress, data, encoding, self._max_body)
            data = await _convert(self._decoder, expand)
            size.resize(len(data))

        def prepare() -> tuple[Job, tensor_protocol.Wanted]:
            json_length = http.headers.get(tensor_protocol.JSON_LENGTH)
            arrays, wanted = tensor_protocol.read_request(data, json_length, self._model.info)
            return self._model._job(arrays), wanted

        job, wanted = await _convert(self._decoder, prepare, len(data))
        (arrays,) = await self._run([job])
        outputs = {spec.name: array for spec, array in zip(self._model.outputs, arrays, strict=True)}
        write = partial(tensor_protocol.write_response, self._name, wanted, outputs)
        return await _convert(self._encoder, write, sum(outputs[name].nbytes for name in wanted.outputs))

    async def _embed(self, data: bytes, size: Ticket) -> Response:
        encoder = self._model._encoder
        assert encoder is not None

        def prepare() -> tuple[embeddings.EmbeddingBody, list[Tokens]]:
            body = parse(data, embeddings.EmbeddingBody)
            self._check_name(body.model)
            return body, embeddings.tokenize(body, encoder)

        body, texts = await _convert(self._decoder, prepare)
        vectors = np.empty((len(texts), body.dimensions or encoder.width), np.float32)
        for places, jobs in encoder.rounds(texts):
            vectors[places] = encoder.finish(await self._run(jobs), body.dimensions)
        tokens = sum(len(text.ids) for text in texts)
        self.metrics.embedded(tokens)
        write = partial(embeddings.write_response, self._name, body.encoding_format, vectors, tokens)
        return await _convert(self._encoder, write, vectors.nbytes)

    async def _run(self, jobs: Sequence[Job]) -> list[list[Array]]:
        try:
            self._engine.submit(jobs)
            return await asyncio.gather(*(asyncio.wrap_future(job.result) for job in jobs))
        finally:  # after a hang-up or one job's failure, nobody wants the others
            for job in jobs:
                job.result.cancel()


class _NoResponse(Response):
    """For a client that has hung up."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        return


async def _convert(worker: ThreadPoolExecutor, convert: Callable[[], _T], size: int | None = None) -> _T:
    if size is not None and size <= _INLINE_BYTES:
        return convert()
    return await asyncio.get_running_loop().run_in_executor(worker, convert)
