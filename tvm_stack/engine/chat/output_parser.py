"""Splits an answer's text into reasoning, content and tool calls, as it arrives."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Protocol

from tvm_stack.engine.chat.arguments import MalformedError, Values, read_tags, tag_openings, typed
from tvm_stack.engine.chat.markup import JSON, NAME, TAG, CallMarkup, Markup, Span, Start, Tags, words
from tvm_stack.engine.chat.reader import Atoms, Patterns, Reader, Reading, exact, loose, patterns
from tvm_stack.engine.structured.schemas import Schema
from tvm_stack.engine.structured.shapes import Shapes


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str  # a fragment of the arguments' JSON


Piece = Content | Reasoning | CallStart | CallArguments


class Parser(Protocol):
    @property
    def reasoning_end(self) -> str | None: ...

    def push(self, text: str, final: bool = False) -> list[Piece]: ...


_NO_MARKUP = Markup()
_PUNCTUATION = patterns(("[,;]",))
_OTHER_KEYS = ("type", "id", "arguments", "parameters")  # models write these too in a call's object
_LONGEST_HEADER = 256  # characters


class _Cues:
    """What the parser looks for in one markup."""

    def __init__(self, markup: Markup) -> None:
        reasoning, calls = markup.reasoning or Span(), markup.calls
        self.restart = patterns(loose(markup.restart))
        self.reasoning, self.reasoning_end = patterns(loose(reasoning.open)), patterns(loose(reasoning.close))
        self.content, self.content_end = (
            patterns(loose(markup.content.open)),
            patterns(loose(markup.content.close)),
        )
        openings = [_opening(call, call.first) for call in calls]
        marked = [None if call.bare else opening for call, opening in zip(calls, openings, strict=True)]
        self.first_call, self.call = patterns(*openings), patterns(*marked)
        self.next_call = patterns(*(None if c.between is None else _opening(c, c.between) for c in calls))
        self.in_content = patterns(*marked, loose(markup.content.close))
        self.header = patterns()
        if body := markup.body:
            # A header may give its parts in any order, so it is known by any one's start.
            self.recipient = patterns(*(exact(call.first.strip() + NAME) for call in calls))
            starts = [words(span.open.strip())[0] for span in (reasoning, markup.content)]
            starts += [call.first.strip() for call in calls]
            inside = f"(?:(?!{''.join(exact(body))}).){{0,{_LONGEST_HEADER}}}"
            self.header = patterns(
                *((*exact(start), inside, *exact(body)) for start in dict.fromkeys(starts))
            )
            self.reasoning_words = set(words(reasoning.open)) - set(words(markup.content.open))
            self.in_content = self.content_end = patterns(loose(reasoning.close), loose(markup.content.close))


_cues = lru_cache(maxsize=32)(_Cues)


class AnswerParser:
    """Holds back only what may yet become markup, and the white space before it."""

    def __init__(
        self,
        markup: Markup = _NO_MARKUP,
        start: Start = Start.OPEN,
        functions: Mapping[str, Schema] | None = None,
    ) -> None:
        """`functions` has the parameters of each function on offer."""
        self._markup, self._cues, self._functions = markup, _cues(markup), functions or {}
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._calls = 0
        self._space: list[str] = []  # white space that is dropped if markup follows it
        self._reasons = start in (Start.REASONING, Start.IN_REASONING)
        self._steps = self._turn(start)

    @property
    def reasoning_end(self) -> str | None:
        """The text that would end the reasoning and let the answer begin. None outside reasoning."""
        markup = self._markup
        if self._reader.holds_text:  # the model may be ending it already
            return None
        return markup.reasoning.close + markup.restart if self._reasons and markup.reasoning else None

    def push(self, text: str, final: bool = False) -> list[Piece]:
        self._reader.feed(text, final)
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces if len(pieces) < 2 else _joined(pieces)

    def _turn(self, start: Start) -> Reading[None]:
        reader, cues = self._reader, self._cues
        if self._reasons:
            yield from self._reasoning(skips_space=start is Start.REASONING)
        elif start is Start.IN_CONTENT:
            yield from self._content(enclosed=True)
        else:
            self._space.append((yield from reader.space()))
        may_reason = start in (Start.OPEN, Start.ANSWER)
        while not (yield from reader.ended()):
            if (yield from reader.match(cues.restart)):
                yield from reader.space()
                self._space.clear()
            if header := (yield from reader.match(cues.header)):
                yield from self._channel(header.text)
            elif may_reason and (yield from reader.match(cues.reasoning)):
                yield from self._reasoning()
            elif not self._markup.body and (yield from reader.match(cues.content)):
                self._space.clear()
                yield from reader.space()
                yield from self._content(enclosed=True)
            elif self._markup.body or not (yield from self._try_calls(cues.first_call)):
                yield from self._content(enclosed=False)
            may_reason = False
        self._flush(Content)

    def _reasoning(self, skips_space: bool = True) -> Reading[None]:
        self._space.clear()
        self._reasons = True
        if skips_space:
            yield from self._reader.space()
        if not (yield from self._reader.until(self._cues.reasoning_end, self._giver(Reasoning))):
            self._flush(Reasoning)
        self._reasons = False
        yield from self._close(self._cues.reasoning_end)

    def _content(self, enclosed: bool) -> Reading[None]:
        """Reads up to the end of the content's markup, or through the next calls."""
        cues, give = self._cues, self._giver(Content)
        ends = cues.in_content if enclosed or self._markup.body else cues.call
        if ends.empty:  # nothing is markup from here on, so no space needs holding back
            self._flush(Content)
            give = lambda text: self._pieces.append(Content(text))  # noqa: E731
        while (yield from self._reader.until(ends, give)):
            if self._markup.body or not (yield from self._reader.peek(cues.call)):
                yield from self._close(cues.content_end)
                return
            if (yield from self._try_calls(cues.call)):
                return

    def _close(self, end: Patterns) -> Reading[None]:
        yield from self._reader.match(end)
        yield from self._reader.space()
        self._space.clear()

    def _channel(self, header: str) -> Reading[None]:
        self._space.clear()
        if found := self._cues.recipient.whole.search(header):
            call, name = self._markup.calls[0], next(filter(None, reversed(found.groups())))
            # A hidden token between the name and the header's next word leaves the two joined.
            names = (name, *(name.removesuffix(word) for word in words(call.head)))
            self._start_call(name := next((each for each in names if each in self._functions), name))
            yield from self._arguments(call, name, self._cues.reasoning_end)
            yield from self._close(self._cues.reasoning_end)
        elif self._cues.reasoning_words <= set(words(header)):
            yield from self._reasoning()
        else:
            yield from self._content(enclosed=True)

    def _try_calls(self, openings: Patterns) -> Reading[bool]:
        """Reads a run of calls. What only begins like one is content."""
        reader, made = self._reader, self._calls
        while True:
            reader.record = []
            if (found := (yield from reader.match(openings))) is None:
                reader.record = None
                return self._calls > made
            call, before = self._markup.calls[found.which], self._calls
            if call.keys:
                yield from self._object(call)
            elif self._accepts(call, found.slot) and (yield from self._arguments_follow(call)):
                self._start_call(found.slot)
                yield from self._arguments(call, found.slot, _ends(call))
            if self._calls == before:
                taken, reader.record = "".join(reader.record or ()), None
                self._giver(Content)(taken)
                return False
            yield from reader.space()
            if (yield from reader.peek(openings := self._cues.next_call)):
                continue
            reader.drop_unfinished(openings)
            for word in _last_words(call):  # a model may forget any of them
                yield from reader.match(word)
                reader.drop_unfinished(word)
                yield from reader.space()
            if (yield from reader.match(_PUNCTUATION)):
                yield from reader.space()
            openings = self._cues.first_call

    def _accepts(self, call: CallMarkup, name: object) -> bool:
        """Where no tag announces a call, only the name tells it from an answer."""
        tagged = "<" in call.first or TAG.search(call.first)
        return isinstance(name, str) and (name in self._functions or bool(name and tagged))

    def _arguments_follow(self, call: CallMarkup) -> Reading[bool]:
        yield from self._reader.space()
        style = call.arguments
        starts = (
            (tag_openings(style), _ends(call)) if isinstance(style, Tags) else (patterns(exact(style.open)),)
        )
        for start in starts:
            if (yield from self._reader.peek(start)):
                return True
        return False

    def _arguments(self, call: CallMarkup, name: str, ends: Patterns) -> Reading[bool]:
        """Arguments that go wrong are given out as they were written, so the client sees what is amiss."""
        style, parameters, index = call.arguments, Shapes(self._functions.get(name, {})), self._calls - 1

        def give(text: str) -> None:
            if text:
                self._pieces.append(CallArguments(index, text))

        try:
            if isinstance(style, Tags):
                yield from read_tags(self._reader, give, style, parameters, ends, not call.last.strip())
            elif (yield from (values := Values(self._reader, style.quote)).skip(style.open)):
                yield from values.members(give, style, parameters)
            else:
                raise MalformedError
        except MalformedError:
            yield from self._reader.until(ends, give)
            return False
        return True

    def _object(self, call: CallMarkup) -> Reading[None]:
        """Reads a call that is one JSON object, with its members in any order. Its brace is open."""
        assert call.keys
        values, (name_key, arguments_key), before = Values(self._reader), call.keys, self._calls
        members: dict[str, object] = {}
        try:
            while not (yield from values.skip("}")):
                key = yield from values.key(lambda text: None)
                key = arguments_key if key in ("arguments", "parameters") else key
                if (
                    self._calls == before
                    and key not in _OTHER_KEYS
                    and f'"{key}"' not in call.head + call.tail
                ):
                    return  # other JSON is content, and should stream as such
                yield from self._reader.space()
                name = members.get(name_key)
                if (
                    key == arguments_key
                    and self._calls == before
                    and isinstance(name, str)
                    and (yield from self._arguments_follow(call))
                ):
                    if not self._accepts(call, name):
                        return
                    self._start_call(name)
                    if not (yield from self._arguments(call, name, _ends(call))):
                        return
                else:
                    members[key] = yield from values.whole()
                yield from values.separator(",", "}")
        except MalformedError:  # after the arguments, a model may forget its last brace
            return
        name, arguments = members.get(name_key), members.get(arguments_key, {})
        if self._calls == before and isinstance(name, str) and self._accepts(call, name):
            text = typed(arguments, {"object"}) if isinstance(arguments, str) else json.dumps(arguments)
            if text.startswith("{"):
                self._start_call(name)
                whole = Reader()
                whole.feed(text[1:], final=True)
                parts: list[str] = []
                next(Values(whole).members(parts.append, JSON, Shapes(self._functions.get(name, {}))), None)
                self._pieces.append(CallArguments(before, "".join(parts)))

    def _start_call(self, name: str) -> None:
        self._space.clear()
        self._reader.record = None
        self._pieces.append(CallStart(self._calls, name))
        self._calls += 1

    def _giver(self, kind: type[Content | Reasoning]) -> Callable[[str], None]:
        def give(text: str) -> None:
            if solid := text.rstrip():
                self._pieces.append(kind("".join(self._space) + solid))
                self._space.clear()
            self._space.append(text[len(solid) :])

        return give

    def _flush(self, kind: type[Content | Reasoning]) -> None:
        if space := "".join(self._space):
            self._pieces.append(kind(space))
        self._space.clear()


def _joined(pieces: list[Piece]) -> list[Piece]:
    """The pieces, with each run of one kind of text as one."""
    result: list[Piece] = []
    for _, group in groupby(pieces, type):
        first, *rest = run = list(group)
        if isinstance(first, CallStart) or not rest:
            result += run
        else:
            result.append(replace(first, text="".join(getattr(piece, "text", "") for piece in run)))
    return result


def assembled(pieces: Iterable[Piece]) -> tuple[str, str, list[tuple[str, str]]]:
    """The reasoning, the content, and each call's name and arguments."""
    texts: dict[type, list[str]] = {Reasoning: [], Content: []}
    calls: list[tuple[str, list[str]]] = []
    for piece in pieces:
        if isinstance(piece, CallStart):
            calls.append((piece.name, []))
        else:
            (calls[piece.index][1] if isinstance(piece, CallArguments) else texts[type(piece)]).append(
                piece.text
            )
    return "".join(texts[Reasoning]), "".join(texts[Content]), [(name, "".join(text)) for name, text in calls]


def _opening(call: CallMarkup, before: str) -> Atoms:
    return loose(before + ("{" if call.keys else call.head))


@lru_cache(maxsize=64)
def _last_words(call: CallMarkup) -> list[Patterns]:
    closing = call.last if call.keys else call.tail + call.last
    return [patterns(exact(word)) for word in words(closing) if not word.isspace()]


@lru_cache(maxsize=64)
def _ends(call: CallMarkup) -> Patterns:
    """The markup that may follow a call's arguments."""
    closing = call.tail + call.last
    if not isinstance(call.arguments, Tags):
        return patterns(*map(exact, TAG.findall(closing + (call.between or ""))))
    following = None if call.between is None else _opening(call, call.tail + call.between)
    return patterns(*map(exact, TAG.findall(closing)), loose(closing), following)
