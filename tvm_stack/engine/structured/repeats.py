"""Enforces what no grammar can: that a set's items differ, and that an object has enough different keys.

The grammar writes a set as a list. An item that repeats an earlier one is then left out of the text.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tvm_stack.engine.chat.output_parser import CallArguments, CallStart, Content, Parser, Piece
from tvm_stack.engine.structured.references import References
from tvm_stack.engine.structured.schemas import Schema, identity, kinds_of
from tvm_stack.engine.text.detokenizer import Detokenizer
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.errors import FormatError

_KEYWORDS = re.compile(r'"uniqueItems": true|"minProperties": (?![01]\b)')
_FIXED = {"prefixItems", "const", "enum"}
_RUNS = re.compile(r'[\[\]{},:"\\]|[^\[\]{},:"\\]+')


class Outline:
    """Tells which parts of a schema may apply at each place in a value."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._references = References(root)

    def parts(self, schemas: Iterable[object], members: Mapping[str, object]) -> Iterator[Schema]:
        """The schemas and all their branches, but for those that an object's `members` rule out."""
        waiting, seen = list(schemas), set()
        while waiting:
            node = waiting.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            named = _get(node, "properties", dict)
            if all(self.allows(each, members[name]) for name, each in named.items() if name in members):
                yield node
                waiting += [
                    self._target(node),
                    *(x for key in ("allOf", "anyOf", "oneOf") for x in _get(node, key, list)),
                ]

    def allows(self, node: object, value: object) -> bool:
        """False only where the schema's own type or constants forbid the value."""
        for each in (node, self._target(node)):
            if isinstance(each, dict) and not each.get("nullable"):
                constants = [each["const"]] if "const" in each else each.get("enum")
                if isinstance(constants, list) and value not in constants:
                    return False
                if kinds_of(each).isdisjoint(kinds_of({"const": value})):
                    return False
        return True

    def _target(self, node: object) -> object:
        with suppress(ValueError):
            return self._references.target(node) if isinstance(node, dict) and "$ref" in node else None
        return None


# By the name of a function for its arguments, and by None for the answer.
Outlines = Mapping[str | None, Outline]


def outlines_of(schemas: Mapping[str | None, Schema]) -> Outlines:
    """Only of the schemas that need them."""
    return {name: Outline(each) for name, each in schemas.items() if _KEYWORDS.search(json.dumps(each))}


@dataclass
class _Level:
    """An array or an object that is open."""

    schemas: list[object]
    is_array: bool
    sets: list[Schema]  # the schemas by which its items must differ
    out: list[str]  # where its text goes
    held: list[str] = field(default_factory=list)  # a set's item, until it is whole
    count: int = 0  # the items or members that the model has written
    key: str = ""
    seen: set[object] = field(default_factory=set)  # a set's items, or an object's keys
    kept: int = 0
    members: dict[str, object] = field(default_factory=dict)  # those that are not arrays or objects

    @property
    def inside(self) -> list[str]:
        return self.held if self.sets else self.out


class RepeatFilter:
    """Reads the text of one JSON value as it arrives."""

    def __init__(self, outline: Outline) -> None:
        self.problem: str | None = None  # set once repeats have left too few items or keys
        self._outline = outline
        self._levels: list[_Level] = []
        self._out: list[str] = []
        self._scalar: list[str] = []  # the text since the last punctuation
        self._in_string = self._escaped = False

    def push(self, text: str, final: bool = False) -> str:
        for run in _RUNS.findall(text):
            if self._in_string or run not in "[]{},:":
                self._in_string ^= run == '"' and not self._escaped
                self._escaped = run == "\\" and not self._escaped
                self._scalar.append(run)
                self._inside().append(run)
            else:
                self._punctuate(run)
                self._scalar.clear()
        while final and self._levels:  # it was cut off
            level = self._levels.pop()
            level.out += [",", *level.held] if level.sets and level.kept else level.held
        text = "".join(self._out)
        self._out.clear()
        return text

    def _inside(self) -> list[str]:
        return self._levels[-1].inside if self._levels else self._out

    def _punctuate(self, mark: str) -> None:
        if mark in "[{":
            self._open(mark)
        elif not self._levels:
            self._out.append(mark)
        elif mark == ":":
            self._levels[-1].key = str(_parsed(self._scalar))
            self._inside().append(mark)
        else:
            self._end_entry(level := self._levels[-1], mark)
            if mark != ",":
                self._close(level)

    def _open(self, mark: str) -> None:
        schemas: list[object] = [self._outline.root]
        if self._levels:
            level = self._levels[-1]
            schemas = [
                x for node in self._outline.parts(level.schemas, level.members) for x in _inner(node, level)
            ]
        parts = self._outline.parts(schemas, {}) if mark == "[" else ()
        sets = [node for node in parts if node.get("uniqueItems") is True]
        self._inside().append(mark)
        self._levels.append(_Level(schemas, mark == "[", sets, self._inside()))

    def _end_entry(self, level: _Level, mark: str) -> None:
        if not level.sets:
            if not level.is_array:
                level.seen.add(level.key)
                level.kept = len(level.seen)
                if "".join(self._scalar).strip():
                    level.members[level.key] = _parsed(self._scalar)
            level.count += 1
            level.out.append(mark)
            return
        text = "".join(level.held)
        level.held.clear()
        if item := text.rstrip():
            value = _parsed([item])
            # Another branch of a union may make this array a list.
            in_set = any(self._outline.allows(x, value) for node in level.sets for x in _inner(node, level))
            if not in_set or identity(value) not in level.seen:
                level.out += [",", item] if level.kept else [item]
                level.seen.add(identity(value))
                level.kept += 1
            level.count += 1
        if mark != ",":
            level.out += [text[len(item) :], mark]

    def _close(self, level: _Level) -> None:
        self._levels.pop()
        if 0 < level.kept < level.count:
            keyword = "minItems" if level.is_array else "minProperties"
            for node in self._outline.parts(level.schemas, level.members):
                if isinstance(least := node.get(keyword), int | float) and level.kept < least:
                    self.problem = f"which leaves {level.kept} where {keyword} is {least}"
                if level.is_array and (node.keys() & _FIXED or isinstance(node.get("items"), list)):
                    self.problem = "in a set whose items have fixed places"


class DistinctParser:
    """A parser whose JSON has no repeats."""

    def __init__(self, new_parser: Callable[[], Parser], outlines: Outlines) -> None:
        self._parser, self._outlines = new_parser(), outlines
        self._filters: dict[int | None, RepeatFilter] = {}  # by the index of a call, or None for the content
        self._last: Content | CallArguments | None = None
        if None in outlines:
            self._filters[None] = RepeatFilter(outlines[None])

    @property
    def problem(self) -> str | None:
        return next((each.problem for each in self._filters.values() if each.problem), None)

    @property
    def reasoning_end(self) -> str | None:
        return self._parser.reasoning_end

    def push(self, text: str, final: bool = False) -> list[Piece]:
        pieces: list[Piece] = []
        for piece in self._parser.push(text, final):
            if isinstance(piece, CallStart) and piece.name in self._outlines:
                self._filters[piece.index] = RepeatFilter(self._outlines[piece.name])
            if isinstance(piece, Content | CallArguments):
                self._last = piece
                pieces += self._filtered(piece, False)
            else:
                pieces.append(piece)
        return pieces + self._filtered(replace(self._last, text=""), True) if final and self._last else pieces

    def _filtered(self, piece: Content | CallArguments, final: bool) -> list[Piece]:
        own = self._filters.get(piece.index if isinstance(piece, CallArguments) else None)
        text = own.push(piece.text, final) if own else piece.text
        return [replace(piece, text=text)] if text else []


class DistinctDetokenizer(Detokenizer):
    """Ends an answer that repeats have spoilt. It filters a completion, and leaves a chat to its parser."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden: frozenset[int],
        starts_text: bool,
        outlines: Outlines,
        parser: Parser | None,
    ) -> None:
        super().__init__(tokenizer, hidden, starts_text)
        self._reader = parser if isinstance(parser, DistinctParser) else RepeatFilter(outlines[None])

    def push(self, token: int) -> str:
        return self._read(super().push(token), False)

    def flush(self) -> str:
        return self._read(super().flush(), True)

    def _read(self, text: str, final: bool) -> str:
        read = self._reader.push(text, final)
        if self._reader.problem:
            raise FormatError(
                f"The model repeated itself, {self._reader.problem}. Ask again, or relax the schema."
            )
        return read if isinstance(read, str) else text


def _inner(node: Schema, level: _Level) -> list[object]:
    """The schemas that `node` may give to the item or member that is being written."""
    if not level.is_array:
        named, patterned = _get(node, "properties", dict), _get(node, "patternProperties", dict)
        return [named.get(level.key, node.get("additionalProperties")), *patterned.values()]
    first, rest = _get(node, "prefixItems", list), node.get("items")
    if isinstance(rest, list):
        first, rest = rest, node.get("additionalItems")
    return [first[level.count] if level.count < len(first) else rest]


def _get(node: Schema, key: str, kind: type) -> Any:
    return value if isinstance(value := node.get(key), kind) else kind()


def _parsed(parts: list[str]) -> object:
    """Text that Python cannot hold as a value stands for itself."""
    text = "".join(parts)
    with suppress(ValueError, RecursionError):
        identity(value := json.loads(text))
        return value
    return text
