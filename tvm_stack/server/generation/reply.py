"""What an API must supply to send a request's answers, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvm_stack.engine.input_processor import Task
from tvm_stack.engine.request import Delta, Request
from tvm_stack.engine.sampling.scores import SCORE_BYTES
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.server.pieces import pieces_of
from tvm_stack.server.responses import Json, StatusError

GENERATED_BYTES = 64  # what Python holds for a generated token: its id, its offset and its text


class Echo(NamedTuple):
    text: str
    offsets: Sequence[int]  # where each token starts


class Prompt(NamedTuple):
    task: Task
    echo: Echo | None = None


class Prepared(NamedTuple):
    """A body as the engine's requests."""

    choices: list[tuple[Prompt, Request]]  # `n` for each prompt
    tokenizer: Tokenizer
    model: str
    streaming: bool
    held_bytes: int  # before anything is generated


class Reply(ABC):
    """Use either `whole`, or `events` for each delta in turn and then `ending`."""

    def __init__(self, prepared: Prepared) -> None:
        self.requests = [request for _, request in prepared.choices]
        self.streaming = prepared.streaming
        self._first_bytes = prepared.held_bytes

    def held_bytes(self) -> int:
        alternatives = self.requests[0].params.logprobs
        each = GENERATED_BYTES + (0 if alternatives is None else SCORE_BYTES * (1 + alternatives))
        return self._first_bytes + each * sum(len(request.text_offsets) for request in self.requests)

    @abstractmethod
    def whole(self, last_deltas: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        """What a delta of the choice of that index adds to the stream."""

    @abstractmethod
    def ending(self, failure: StatusError | None) -> Iterator[bytes]: ...


def event(data: Json, named: bool = False) -> Iterator[bytes]:
    """A server-sent event. If `named`, its name is the data's `type`."""
    yield b"event: %b\ndata: " % data["type"].encode() if named else b"data: "
    yield from pieces_of(data)
    yield b"\n\n"
