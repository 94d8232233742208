"""One answer as a list of blocks of reasoning, text and calls, as the Responses and Messages APIs give it."""

import base64
import uuid
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO
from typing import Literal

from tvm_stack.engine.chat.output_parser import CallArguments, CallStart, Reasoning
from tvm_stack.engine.request import Delta
from tvm_stack.engine.results import Completion
from tvm_stack.server.generation.reply import Prepared, Reply, event
from tvm_stack.server.responses import Json

Kind = Literal["reasoning", "text", "call"]

_PACKED = "tvmstack:"


class Block:
    def __init__(self, kind: Kind, index: int, name: str = "") -> None:
        self.kind, self.index, self.name = kind, index, name  # only a call has a name
        self.id = uuid.uuid4().hex[:24]
        self.cut_off = False
        self.buffer = StringIO(newline="")

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return self.buffer.getvalue()


class BlockReply(Reply):
    """A subclass gives the events of each moment. A whole answer is the same walk, with its events unsent."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        ((prompt, self._request),) = prepared.choices
        assert prompt.task.new_parser
        self._parser = prompt.task.new_parser()
        self._model = prepared.model
        self._id = uuid.uuid4().hex
        self._blocks: list[Block] = []
        self._begun = False

    def whole(self, last_deltas: Sequence[Delta]) -> Json:
        (last,) = last_deltas
        assert last.completion is not None
        deque(self._walk(last._replace(text=last.completion.text)), maxlen=0)
        return self._answer(last.completion)

    def events(self, index: int, delta: Delta) -> Iterator[bytes]:
        for data in self._walk(delta):
            yield from event(data, named=True)

    def _walk(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._begin()
        blocks, completion = self._blocks, delta.completion
        for piece in self._parser.push(delta.text, completion is not None):
            if isinstance(piece, CallStart):
                yield from self._add("call", piece.name)
                continue
            kind: Kind = "reasoning" if isinstance(piece, Reasoning) else "text"
            if not isinstance(piece, CallArguments) and (not blocks or blocks[-1].kind != kind):
                yield from self._add(kind)
            blocks[-1].buffer.write(piece.text)
            yield from self._grow(blocks[-1], piece.text)
        if completion is not None:
            if not blocks:  # clients index the first block
                yield from self._add("text")
            blocks[-1].cut_off = completion.finish_reason == "length"
            yield from self._close(blocks[-1])
            yield from self._finish(completion)

    def _add(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), name))
        yield from self._open(self._blocks[-1])

    def _reasoning_tokens(self, completion: Completion) -> int:
        """The tokens that spell the reasoning, without the markup around it."""
        offsets, count, end = self._request.text_offsets, 0, 0
        for text in (block.text for block in self._blocks if block.kind == "reasoning"):
            start = max(completion.text.find(text, end), end)
            end = start + len(text)
            first = min(bisect_left(offsets, start), bisect_right(offsets, start) - 1)
            count += bisect_left(offsets, end) - first
        return count

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _finish(self, completion: Completion) -> Iterator[Json]: ...

    @abstractmethod
    def _answer(self, completion: Completion) -> Json: ...


def packed(reasoning: str) -> str:
    """Reasoning as the opaque string that a client sends back in a later turn. It is encoded, not secret."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(text: str) -> str | None:
    """None if `packed` did not make it."""
    if text.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(text.removeprefix(_PACKED), validate=True).decode()
    return None
