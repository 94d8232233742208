"""JSON that is written as the client takes it, so that a large answer is never in memory whole."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from starlette.types import Send

_PIECE_BYTES = 2**15
_GAP = b"\0"  # JSON has this byte only as an escape
_JSON_HEADER = (b"content-type", b"application/json")


class Later:
    """An array, or with `text` a string, whose items are made only as they are written."""

    def __init__(self, items: Iterable[Any], batch: int, text: bool = False) -> None:
        """`batch` items are made at once."""
        self._items, self._batch, self._text = iter(items), batch, text

    def pieces(self) -> Iterator[bytes]:
        opening = b'"' if self._text else b"["
        while batch := list(islice(self._items, self._batch)):
            if self._text:
                yield opening + msgspec.json.encode("".join(batch))[1:-1]
                opening = b""
            else:
                yield opening
                yield from _filled(batch, slice(1, -1))
                opening = b","
        yield (opening + b'"') if self._text else b"[]" if opening == b"[" else b"]"


def pieces_of(value: object) -> Iterator[bytes]:
    """The JSON of a value that may hold `Later`s."""
    return _filled(value, slice(None))


def _filled(value: object, part: slice) -> Iterator[bytes]:
    gaps: list[Later] = []

    def leave_gap(later: Later) -> msgspec.Raw:
        gaps.append(later)
        return msgspec.Raw(_GAP)

    data = msgspec.json.encode(value, enc_hook=leave_gap)[part]
    first, *rest = data.split(_GAP) if gaps else [data]
    yield first
    for later, following in zip(gaps, rest, strict=True):
        yield from later.pieces()
        yield following


class Writer:
    """A server's large answers take turns, one piece for each round of the event loop."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def write_json(self, send: Send, value: object) -> None:
        pieces = pieces_of(value)
        data, more = _take(pieces)
        headers = [_JSON_HEADER] if more else [_JSON_HEADER, (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, data, pieces if more else None, last=True)

    async def write(self, send: Send, pieces: Iterator[bytes], last: bool) -> None:
        """Writes part of a body that has been started."""
        data, more = _take(pieces)
        await self._write(send, data, pieces if more else None, last)

    async def _write(self, send: Send, data: bytes, rest: Iterator[bytes] | None, last: bool) -> None:
        while rest:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            async with self._turn:
                await asyncio.sleep(0)
                data, more = _take(rest)
            rest = rest if more else None
        if data or last:
            await send({"type": "http.response.body", "body": data, "more_body": not last})


def _take(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Enough for one write, and whether more may follow."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= _PIECE_BYTES:
            return b"".join(taken), True
    return b"".join(taken), False
