"""Splits an answer's text into reasoning, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from tvm_stack.engine.chat.markup import THINK_END, THINK_START, CallMarkup, Thinking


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
    def push(self, text: str, final: bool = False) -> list[Piece]: ...


_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_FIRST_KEYS = ('"name"', '"type"', '"arguments"', '"parameters"')


class AnswerParser:
    """Holds back only what may yet become markup, and the whitespace before it.

    Each state is a method that takes what it can from `_text`, and returns whether to go on.
    """

    def __init__(
        self,
        thinking: Thinking = Thinking.UNKNOWN,
        markup: CallMarkup | None = None,
        names: Collection[str] = (),
    ) -> None:
        """Without `markup` there are no calls. `names` are the functions on offer."""
        self._markup, self._names = markup, names
        self._state: Callable[[], bool] = self._answer_start
        if thinking is not Thinking.UNKNOWN:
            self._state = self._reasoning_start if thinking is Thinking.BEGUN else self._start
        self._text = ""
        self._final = False
        self._pieces: list[Piece] = []
        self._calls = 0
        self._opening = ""  # the markup before the object that is being read
        self._object = ""  # that object, until it proves to be a call
        self._scanner = _Scanner()

    def push(self, text: str, final: bool = False) -> list[Piece]:
        self._text += text
        self._final = final
        while self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def _start(self) -> bool:
        text = self._text.lstrip()
        if text.startswith(THINK_START):
            self._text = text.removeprefix(THINK_START)
            return self._go(self._reasoning_start)
        return not self._may_become(text, THINK_START) and self._go(self._answer_start)

    def _reasoning_start(self) -> bool:
        return self._skip_space() and self._go(self._reasoning)

    def _reasoning(self) -> bool:
        if not self._give_until(THINK_END, Reasoning):
            return False
        self._text = self._text.lstrip().removeprefix(THINK_END)
        return self._go(self._after_reasoning)

    def _after_reasoning(self) -> bool:
        return self._skip_space() and self._go(self._answer_start)

    def _answer_start(self) -> bool:
        if self._markup and self._markup.bare:
            text = self._text.lstrip()
            if text.startswith(("{", self._markup.marker)):
                return self._go(self._marker)
            if self._may_become(text, self._markup.marker):
                return False
        return self._go(self._content)

    def _content(self) -> bool:
        if self._markup and not self._markup.bare:
            return self._give_until(self._markup.marker, Content) and self._go(self._marker)
        self._give(Content, self._take(len(self._text)))
        return False

    def _marker(self) -> bool:
        assert self._markup
        marker, lead = re.escape(self._markup.marker), re.escape(self._markup.lead.strip())
        return self._open(rf"\s*(?:{marker})?\s*(?:{lead})?\s*")

    def _separator(self) -> bool:
        return self._open(r"[,;]\s*")

    def _open(self, pattern: str) -> bool:
        match = re.match(pattern, self._text)
        assert match
        if match.end() == len(self._text) and not self._final:
            return False
        self._opening, self._object, self._scanner = self._take(match.end()), "", _Scanner()
        return self._go(self._head) if self._text.startswith("{") else self._not_a_call()

    def _head(self) -> bool:
        """Read an object up to its arguments, or to its end if they do not come straight after the name."""
        while self._text:
            if self._scanner.meets_tag(self._text[0]):
                return self._not_a_call()
            character = self._take(1)
            self._object += character
            self._scanner.push(character)
            if self._scanner.depth == 0:
                return self._whole_call()
            if character == "{" and self._scanner.depth == 2 and (match := _HEAD.fullmatch(self._object)):
                if not self._start_call(match[1], "{"):
                    return self._not_a_call()
                return self._go(self._arguments)
            # Other JSON is content, and should stream as such.
            key = self._object[1:64].lstrip()
            if not any(key.startswith(known) or known.startswith(key) for known in _FIRST_KEYS):
                return self._not_a_call()
        return self._final and self._not_a_call()

    def _whole_call(self) -> bool:
        try:
            call = json.loads(self._object)
            arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return self._not_a_call()
        if isinstance(arguments, dict) and self._start_call(call.get("name"), json.dumps(arguments)):
            return self._go(self._after_call)
        return self._not_a_call()

    def _start_call(self, name: object, arguments: str) -> bool:
        assert self._markup
        # With no marker, only the name tells a call from an answer in JSON.
        if not isinstance(name, str) or not name or (self._markup.bare and name not in self._names):
            return False
        self._pieces += [CallStart(self._calls, name), CallArguments(self._calls, arguments)]
        self._calls += 1
        return True

    def _not_a_call(self) -> bool:
        self._give(Content, self._opening + self._object)
        return self._go(self._content)

    def _arguments(self) -> bool:
        if text := self._scan(down_to=1):
            self._pieces.append(CallArguments(self._calls - 1, text))
        return bool(self._text) and self._go(self._tail)

    def _tail(self) -> bool:
        # Only further members, such as Mistral's id, belong to the call; a model may forget its last brace.
        if self._scanner.depth == 1 and self._skip_space() and self._text[0] not in ",}":
            return self._go(self._after_call)
        return bool(self._text) and self._go(self._members)

    def _members(self) -> bool:
        self._scan(down_to=0)
        return bool(self._text) and self._go(self._after_call)

    def _after_call(self) -> bool:
        assert self._markup
        if not self._skip_space():
            return False
        trail = self._markup.trail.strip()
        if self._text[0] in ",;":
            return self._go(self._separator)
        if trail and self._text.startswith(trail):
            self._take(len(trail))
        elif trail.startswith(self._text):  # if it was cut off here, the call is whole all the same
            return False
        return self._go(self._after_trail)

    def _after_trail(self) -> bool:
        return self._skip_space() and self._go(self._answer_start)

    def _scan(self, down_to: int) -> str:
        count = 0
        for character in self._text:
            if self._scanner.depth <= down_to or self._scanner.meets_tag(character):
                break
            self._scanner.push(character)
            count += 1
        return self._take(count)

    def _give_until(self, marker: str, kind: type[Content | Reasoning]) -> bool:
        """Give out the text before `marker` and the whitespace before it. True once the marker is there."""
        text = self._text
        end = text.find(marker)
        found = end >= 0
        if not found:
            starts = range(max(0, len(text) - len(marker)), len(text))
            end = next((start for start in starts if self._may_become(text[start:], marker)), len(text))
        if found or not self._final:
            end = len(text[:end].rstrip())
        self._give(kind, self._take(end))
        return found

    def _may_become(self, text: str, marker: str) -> bool:
        return not self._final and marker.startswith(text)

    def _skip_space(self) -> bool:
        self._text = self._text.lstrip()
        return bool(self._text)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _give(self, kind: type[Content | Reasoning], text: str) -> None:
        if text:
            self._pieces.append(kind(text))

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True


class _Scanner:
    """Follows the nesting of JSON text, valid or not."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self.depth += (character in "{[") - (character in "}]")

    def meets_tag(self, character: str) -> bool:
        """Whether markup starts here, so that the model left its JSON unfinished."""
        return character == "<" and not self._in_string
