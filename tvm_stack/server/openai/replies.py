"""A request's choices and usage in OpenAI's response shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import NamedTuple, Self

from tvm_stack.engine.request import Delta
from tvm_stack.engine.sampling.scores import SCORE_BYTES
from tvm_stack.server.openai.choices import Choice
from tvm_stack.server.openai.protocol import Body, ChatBody
from tvm_stack.server.pieces import Later
from tvm_stack.server.responses import Json

GENERATED_BYTES = 64  # what Python holds for a generated token: its id, its offset and its text


class ReplyFormat(NamedTuple):
    chat: bool
    n: int
    stream: bool
    include_usage: bool
    continuous_usage: bool

    @classmethod
    def of(cls, body: Body) -> Self:
        usage = bool(body.stream_options.include_usage), bool(body.stream_options.continuous_usage_stats)
        return cls(isinstance(body, ChatBody), body.n, body.stream, *usage)


class Reply:
    """Use either `whole`, or `chunks` for each delta in turn. `choices` holds `n` for each prompt."""

    def __init__(self, form: ReplyFormat, choices: Sequence[Choice], model: str, first_bytes: int) -> None:
        """`first_bytes` is the memory that the choices hold before they generate anything."""
        self.requests = [choice.request for choice in choices]
        self.streaming = form.stream
        self._first_bytes = first_bytes
        self._choices = choices
        self._continuous_usage = form.continuous_usage
        self._include_usage = form.include_usage
        if form.chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if form.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._firsts = self.requests[:: form.n]  # a prompt counts once, as its first choice found it
        self._prompt_tokens = sum(len(request.prompt) for request in self._firsts)
        self._generated = [0] * len(choices)
        self._unfinished = len(choices)

    def held_bytes(self) -> int:
        alternatives = self.requests[0].params.logprobs
        each = GENERATED_BYTES + (0 if alternatives is None else SCORE_BYTES * (1 + alternatives))
        return self._first_bytes + each * sum(len(request.text_offsets) for request in self.requests)

    def whole(self, last_deltas: Sequence[Delta]) -> Json:
        self._generated = [delta.generated for delta in last_deltas]
        choices = (
            {"index": index, **self._choices[index].whole(delta)} for index, delta in enumerate(last_deltas)
        )
        return {**self._head, "choices": Later(choices, 1), "usage": self._usage()}

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        self._generated[index] = delta.generated
        if (piece := self._choices[index].piece(delta)) is None:
            return []
        chunk: Json = {**self._head, "choices": [{"index": index, **piece}]}
        if self._continuous_usage:
            chunk["usage"] = self._usage()
        elif self._include_usage:
            chunk["usage"] = None
        self._unfinished -= delta.completion is not None
        if self._unfinished or not self._include_usage:
            return [chunk]
        return [chunk, {**self._head, "choices": [], "usage": self._usage()}]

    def _usage(self) -> Json:
        generated = sum(self._generated)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens or 0 for r in self._firsts)},
        }
