"""Gathers the items or blocks of a conversation into the messages that chat templates read."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn

from tvm_stack.engine.chat.attachments import Attachment
from tvm_stack.errors import RequestError
from tvm_stack.server.responses import Json

Piece = str | Attachment
Attachers = Mapping[str, Callable[[Json, str], Attachment]]  # by a part's type; they take it and its name


@dataclass
class _Turn:
    fields: Json  # the role, and for a result its call
    pieces: list[Piece] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)


class History:
    """Neighbours of one role become one message, since many templates refuse or drop a second."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._functions: dict[str, str] = {}  # names, by the call's id

    def say(self, role: str, *pieces: Piece) -> None:
        if role in ("system", "developer"):
            # Past the opening, many templates refuse or drop a system message.
            role = "system" if not self._turns or self._turns[-1].fields["role"] == "system" else "user"
        self._turn(role).pieces += pieces

    def think(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._functions[call_id] = name
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def result(self, call_id: str, pieces: list[Piece], id_field: str) -> None:
        if call_id not in self._functions:
            raise RequestError(
                f"{id_field} is {call_id!r:.60}, but no earlier call in this request has that id. "
                "The server stores nothing, so send the call with its result.",
                id_field,
            )
        fields = {"role": "tool", "tool_call_id": call_id, "name": self._functions[call_id]}
        self._turns.append(_Turn(fields, pieces))

    def messages(self) -> list[Json]:
        messages = []
        for turn in self._turns:
            message = turn.fields | {"content": _content(turn.pieces)}
            if reasoning := _paragraphs(turn.thoughts):
                message["reasoning_content"] = reasoning
            if turn.calls:
                message["tool_calls"] = turn.calls
            messages.append(message)
        return messages

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].fields["role"] != role:
            self._turns.append(_Turn({"role": role}))
        return self._turns[-1]


def entries(items: list[Json], name: str) -> Iterator[tuple[Json, str]]:
    """Each with the name of its field."""
    return ((item, f"{name}[{index}]") for index, item in enumerate(items))


def texts_of(content: str | list[Json], name: str, kinds: Collection[str]) -> list[str]:
    """The texts of a string, or of parts whose types are among `kinds`."""
    if isinstance(content, str):
        return [content]
    texts = []
    for part, part_name in entries(content, name):
        if (kind := part.get("type")) not in kinds:
            refuse_type(part_name, kind, "only text can stand here", kinds)
        texts.append(_text_of(part, part_name))
    return texts


def pieces_of(
    content: str | list[Json], name: str, kinds: Collection[str], attachers: Attachers
) -> list[Piece]:
    """Like `texts_of`, with pictures and sounds. Texts that follow one another become lines of one."""
    if isinstance(content, str):
        return [content]
    pieces: list[Piece] = []
    for part, part_name in entries(content, name):
        if (kind := part.get("type")) not in (*kinds, *attachers):
            refuse_type(part_name, kind, "this server reads no such part", (*kinds, *attachers))
        pieces.append(attachers[kind](part, part_name) if kind in attachers else _text_of(part, part_name))
    return _merged(pieces, "\n".join)


def refuse_type(name: str, kind: Any, reason: str, kinds: Collection[str]) -> NoReturn:
    raise RequestError(
        f"{name} has the type {kind!r:.60}, but {reason}. Remove it, or use {' or '.join(kinds)}.",
        f"{name}.type",
    )


def _text_of(part: Json, name: str) -> str:
    if not isinstance(text := part.get("refusal" if part["type"] == "refusal" else "text"), str):
        raise RequestError(f"{name} must have a text, but is {part!r:.60}.", name)
    return text


def _merged(pieces: Sequence[Any], join: Callable[[list[str]], str]) -> list[Piece]:
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    return [piece for are_texts, run in runs for piece in ([join(list(run))] if are_texts else run)]


def _content(pieces: list[Piece]) -> str | list[Json | Attachment]:
    match merged := _merged(pieces, _paragraphs) or [""]:
        case [str(text)]:
            return text
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in merged]


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
