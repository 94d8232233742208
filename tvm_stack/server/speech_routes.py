"""The routes of a speech model."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from tvm_stack.engine.model import LanguageModel
from tvm_stack.engine.request import Event, Request
from tvm_stack.engine.speech.options import MAX_SECONDS
from tvm_stack.engine.speech.transcript import Segment
from tvm_stack.engine.speech.transcription import Transcription
from tvm_stack.errors import GenerationError
from tvm_stack.server.admission import Admission
from tvm_stack.server.generation.exchange import STREAM_HEADERS, Deferred
from tvm_stack.server.generation.relay import Relay
from tvm_stack.server.generation.reply import event
from tvm_stack.server.lanes import Lane, Lanes
from tvm_stack.server.metrics import Metrics
from tvm_stack.server.openai.audio import AudioBody, parse_audio
from tvm_stack.server.parsing import read_body
from tvm_stack.server.responses import Json, StatusError, error_body
from tvm_stack.server.settings import ServerSettings

_log = logging.getLogger(__name__)
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_DONE = object()


class SpeechMetrics(Metrics):
    """Each window of a sound is a sequence."""

    def __init__(self, model: LanguageModel, admission: Admission, name: str) -> None:
        super().__init__(model._engine, admission, name)
        self._sound = self._counter("audio_seconds", "The length of the sounds that were transcribed.")
        self._duration = self._histogram("request_duration", "Of answered requests, the queue included.")

    def transcribed(self, sound_seconds: float, seconds: float) -> None:
        self._sound.inc(sound_seconds)
        self._duration.observe(seconds)


class SpeechRoutes:
    def __init__(
        self, model: LanguageModel, name: str, check_name: Callable[[str], None], settings: ServerSettings
    ) -> None:
        assert model._speech
        self._speech, self._engine = model._speech, model._engine
        self._check_name, self._max_body = check_name, settings.max_body
        self._admission = Admission(self._engine.max_batch + settings.max_queue, "transcriptions")
        self._seats = asyncio.Semaphore(self._engine.max_batch)  # one that waits holds only its file
        self._lanes, self._relay = Lanes(), Relay(gathers=False)
        self._running: dict[Request, asyncio.Future[Event]] = {}
        self._aborted: str | None = None
        self.metrics = SpeechMetrics(model, self._admission, name)
        self.card: Json = {
            "languages": list(self._speech.info.languages) or ["en"],
            "max_seconds": MAX_SECONDS,
        }
        self.routes = [
            Route("/v1/audio/transcriptions", partial(self._accept, False), methods=["POST"]),
            Route("/v1/audio/translations", partial(self._accept, True), methods=["POST"]),
        ]

    def abort(self, message: str) -> None:
        """End every running and queued request with a 503."""
        self._aborted = message
        for request, outcome in self._running.items():
            self._engine.cancel(request)
            _settle(outcome, GenerationError(message))

    async def _accept(self, translates: bool, http: Http) -> Response:
        arrival = time.perf_counter()
        self._admission.check()  # no place is taken yet, or clients that upload slowly could fill the queue
        upload = [await read_body(http, self._max_body, "Compress it, cut it, or raise --max-body")]
        lane = self._lanes.for_bytes(len(upload[0]))

        def prepare() -> tuple[AudioBody, Transcription]:
            body, file = parse_audio(upload.pop(), http.headers.get("content-type", ""))
            self._check_name(body.model)
            return body, Transcription(self._speech, file, body.keywords(translates), "file")

        async def answer(send: Send) -> None:
            with self._admission.enter():
                body, transcription = await lane.run(prepare)
                async with self._seats, aclosing(self._segments(transcription, lane, arrival)) as segments:
                    if body.stream:
                        await _stream(segments, send)
                        return
                    async for _ in segments:
                        pass
            content = await lane.run(transcription.transcript.formatted, body.response_format)
            kind = _MEDIA_TYPES.get(body.response_format, "application/json")
            await Response(content, media_type=kind)(http.scope, http.receive, send)

        return Deferred(answer)

    async def _segments(
        self, transcription: Transcription, lane: Lane, arrival: float
    ) -> AsyncGenerator[Segment, None]:
        """Each step of host work is a job of its own, so that a long sound holds up no other."""
        steps, ready = transcription.steps(), arrival
        while self._aborted is None:
            step = await lane.run(next, steps, _DONE)
            if step is _DONE:
                self.metrics.transcribed(transcription.transcript.duration, time.perf_counter() - arrival)
                return
            if isinstance(step, Segment):
                yield step
            elif isinstance(step, Request) and self._aborted is None:
                await self._run(step, ready)
                ready = time.perf_counter()
        raise StatusError(503, self._aborted, code="shutting_down")

    async def _run(self, request: Request, ready: float) -> None:
        loop = asyncio.get_running_loop()
        outcome = self._running[request] = loop.create_future()
        ending: str | None = "cancelled"
        try:
            self._engine.submit(request, partial(self._relay.post, loop, partial(_settle, outcome)))
            if isinstance(last := await outcome, GenerationError):
                raise last
            assert last.completion
            self.metrics.finished(last.completion, request.submitted_at - ready)
            ending = None
        except GenerationError as error:
            ending = "error"
            if self._aborted or self._engine.stopped:
                raise StatusError(503, str(error), code="shutting_down" if self._aborted else None) from None
            _log.error("A request failed. %s", error)
            raise StatusError(500, str(error)) from None
        finally:
            del self._running[request]
            self._engine.cancel(request)
            if ending:
                self.metrics.ended(ending, len(request.text_offsets))


def _settle(outcome: asyncio.Future[Event], event: Event) -> None:
    if not outcome.done():
        outcome.set_result(event)


async def _stream(segments: AsyncIterator[Segment], send: Send) -> None:
    """It starts with the first segment, so that a bad file still gets its status."""
    texts: list[str] = []

    async def write(data: Json, last: bool = False) -> None:
        if not texts:
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        body = b"".join(event(data)) + (b"data: [DONE]\n\n" if last else b"")
        await send({"type": "http.response.body", "body": body, "more_body": not last})

    try:
        async for segment in segments:
            text = segment.text if texts else segment.text.lstrip()
            await write({"type": "transcript.text.delta", "delta": text})
            texts.append(text)
    except StatusError as error:
        if not texts:
            raise
        await write(error_body(error.status, str(error), code=error.code), last=True)
    else:
        await write({"type": "transcript.text.done", "text": "".join(texts).strip()}, last=True)
