"""A request's choices and usage in OpenAI's response shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm_stack.engine.request import Delta
from tvm_stack.server.generation.reply import Prepared, Reply, event
from tvm_stack.server.openai.choices import ChatChoice, Choice, TextChoice
from tvm_stack.server.pieces import Later
from tvm_stack.server.responses import Json, StatusError, error_body


class ReplyFormat(NamedTuple):
    n: int
    include_usage: bool
    continuous_usage: bool


class ChoicesReply(Reply):
    def __init__(self, form: ReplyFormat, prepared: Prepared) -> None:
        super().__init__(prepared)
        choices: list[Choice] = [
            ChatChoice(request, prepared.tokenizer, task.new_parser())
            if task.new_parser
            else TextChoice(request, prepared.tokenizer, echo)
            for (task, echo), request in prepared.choices
        ]
        self._choices = choices
        self._continuous_usage = form.continuous_usage
        self._include_usage = form.include_usage
        if isinstance(choices[0], ChatChoice):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if self.streaming else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": prepared.model,
        }
        self._firsts = self.requests[:: form.n]  # a prompt counts once, as its first choice found it
        self._prompt_tokens = sum(len(request.given) for request in self._firsts)
        self._generated = [0] * len(choices)
        self._unfinished = len(choices)

    def whole(self, last_deltas: Sequence[Delta]) -> Json:
        self._generated = [delta.generated for delta in last_deltas]
        choices = (
            {"index": index, **self._choices[index].whole(delta)} for index, delta in enumerate(last_deltas)
        )
        return {**self._head, "choices": Later(choices, 1), "usage": self._usage()}

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        for chunk in self._chunks(index, delta):
            yield from event(chunk)

    def ending(self, failure: StatusError | None) -> Iterator[bytes]:
        if failure is not None:
            yield from event(error_body(failure.status, str(failure), code=failure.code))
        yield b"data: [DONE]\n\n"

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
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
