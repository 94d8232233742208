"""Turns a JSON Schema pattern with look-ahead into patterns without, which llguidance can enforce."""

import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, groupby, pairwise
from typing import Any

# JSON spells these only as \u00XX, which grammars leave out.
UNWRITABLE = frozenset(map(chr, [*range(32), 127])) - set("\b\t\n\f\r")

_MAX_SIZE = 20_000  # nodes of an automaton, or characters of a pattern made from it
_END = 0x110000  # past the last code point
ATOM = re.compile(r"\\x\w\w|\\u\w{4}|\\.|\[(?:\\.|[^\]\\])*\]|\(\?[=!]|.", re.DOTALL)
_AHEAD = ("(?=", "(?!")

_Ranges = list[tuple[int, int]]  # ranges of code points, with both ends included

# These are as in JavaScript, whose patterns JSON Schema uses.
_LINE_ENDS = [(10, 10), (13, 13), (0x2028, 0x2029)]
_CATEGORIES = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (0x2000, 0x200A), (0x2028, 0x2029)]
    + [(point, point) for point in (32, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF)],
}


def without_lookahead(pattern: str) -> list[str]:
    """Patterns that an answer's string matches all of exactly when it matches this one. Raises ValueError."""
    tokens = ATOM.findall(pattern)
    if not any(token in _AHEAD for token in tokens):
        return [pattern]
    # A look-ahead at the start is a condition of its own, and apart the automata stay small.
    depths = list(accumulate((token[0] == "(") - (token == ")") for token in tokens))
    if tokens[0] == "^" and tokens[1] in _AHEAD and ("|", 0) not in zip(tokens, depths, strict=True):
        end = depths.index(0, 1) + 1 if 0 in depths[1:] else len(tokens)
        inner, rest = "".join(tokens[2 : end - 1]), "".join(tokens[end:])
        if rest and rest[0] not in "*+?{":
            first = f"^(?:{inner})" if tokens[1] == "(?=" else f"^(?!{inner})"
            return without_lookahead(first) + without_lookahead(f"^{rest}")
    return [_Automaton(pattern).pattern()]


def as_one(patterns: list[str]) -> str:
    """A pattern without look-ahead that matches where all of these do. Raises ValueError."""
    if len(patterns) == 1 and len(parts := without_lookahead(patterns[0])) == 1:
        return parts[0]
    return _Automaton("^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns)).pattern()


def in_rust_syntax(pattern: str) -> str:
    """Respells the classes that JavaScript and llguidance's library read differently."""
    return "".join(map(_respelled, ATOM.findall(pattern)))


def _respelled(atom: str) -> str:
    if atom == "[^]":
        return r"[\s\S]"
    if not atom.startswith("[") or "[:" in atom:  # such as [[:alpha:]], which only Rust has
        return atom
    return "[" + re.sub(r"(\\.)|[\[&~]", lambda found: found[1] or f"\\{found[0]}", atom[1:])


class _Automaton:
    """A nondeterministic automaton that reads a string from its end.

    Read that way, whether a look-ahead holds is known on arrival, as it depends only on what has been read.
    A node is live if the pattern matches, from that node on, the text that has been read.
    """

    def __init__(self, pattern: str) -> None:
        self._levels: list[int] = []  # for each node, how many look-aheads it is inside
        self._ends: list[int] = []
        self._reads: list[tuple[int, _Ranges, int]] = []  # a node, the characters it takes, the next node
        # For a node, those that lead to it without a character, each with the condition for that.
        self._skips: dict[int, list[tuple[int, str, int]]] = defaultdict(list)
        try:
            tree = importlib.import_module("re._parser").parse(pattern)
        except (re.error, OverflowError) as error:
            raise ValueError(str(error)) from None
        if tree.state.flags != re.UNICODE:
            raise ValueError("it has flags")
        self._start = self._node(0, self._sequence(tree, self._end(0), 0))
        self._reads.append((self._start, [(0, _END - 1)], self._start))  # a match may start anywhere

    def pattern(self) -> str:
        """The same language, by way of the sets of live nodes."""
        kinds: dict[frozenset[int], _Ranges] = defaultdict(list)  # characters that no node tells apart
        edges = {edge for _, ranges, _ in self._reads for low, high in ranges for edge in (low, high + 1)}
        for low, high in pairwise(sorted(edges | {*range(33), 127, 128, 0xD800, 0xE000})):
            if chr(low) not in UNWRITABLE and not 0xD800 <= low < 0xE000:  # surrogates are not text
                taken = (i for i, read in enumerate(self._reads) if any(a <= low <= b for a, b in read[1]))
                kinds[frozenset(taken)].append((low, high - 1))
        states = {(self._live([], {"END"}), self._start in self._live([], {"END", "START"})): 0}
        queue, moves = list(states), []
        for live, _ in queue:
            row = []
            for taken_by in kinds:
                nodes = [self._reads[i][0] for i in taken_by if self._reads[i][2] in live]
                state = self._live(nodes, set()), self._start in self._live(nodes, {"START"})
                if state not in states:
                    states[state] = len(queue)
                    queue.append(state)
                row.append(states[state])
            moves.append(row)
            _check_size(len(moves) * len(kinds))
        return _expression(moves, [matches for _, matches in queue], list(kinds.values()))

    def _live(self, nodes: list[int], place: set[str]) -> frozenset[int]:
        """Adds the nodes that lead to `nodes`. Inner look-aheads are settled before those around them."""
        live = {*nodes, *self._ends}
        for _, level in groupby(sorted(live, key=self._levels.__getitem__)[::-1], self._levels.__getitem__):
            for node in (queue := list(level)):
                for before, condition, ahead in self._skips[node]:
                    holds = not condition or condition in place or condition == "!="[ahead in live]
                    if holds and before not in live:
                        live.add(before)
                        queue.append(before)
        return frozenset(live)

    def _node(self, level: int, *following: int, condition: str = "", ahead: int = -1) -> int:
        node = len(self._levels)
        _check_size(node)
        self._levels.append(level)
        for each in following:
            self._skips[each].append((node, condition, ahead))
        return node

    def _end(self, level: int) -> int:
        self._ends.append(self._node(level))
        return self._ends[-1]

    def _sequence(self, items: Any, following: int, level: int) -> int:
        for operation, value in reversed(list(items)):
            following = self._item(str(operation), value, following, level)
        return following

    def _item(self, kind: str, value: Any, following: int, level: int) -> int:
        if kind == "BRANCH":
            return self._node(level, *(self._sequence(each, following, level) for each in value[1]))
        if kind == "SUBPATTERN" and not value[1] and not value[2]:
            return self._sequence(value[3], following, level)
        if kind in ("ASSERT", "ASSERT_NOT") and value[0] == 1:
            ahead = self._sequence(value[1], self._end(level + 1), level + 1)
            return self._node(level, following, condition="=" if kind == "ASSERT" else "!", ahead=ahead)
        if kind == "AT" and str(value) in ("AT_BEGINNING", "AT_END"):
            return self._node(level, following, condition="END" if str(value) == "AT_END" else "START")
        if kind in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, items = value
            node = self._node(level, following)
            if str(most) == "MAXREPEAT":
                self._skips[self._sequence(items, node, level)].append((node, "", -1))
            else:
                for _ in range(most - least):
                    node = self._node(level, self._sequence(items, node, level), following)
            for _ in range(least):
                node = self._node(level, self._sequence(items, node, level))
            return node
        self._reads.append((self._node(level), _characters(kind, value), following))
        return self._reads[-1][0]


def _characters(kind: str, value: Any) -> _Ranges:
    if kind == "IN":
        ranges = [each for item, what in value if what is not None for each in _characters(str(item), what)]
        return _others(ranges) if str(value[0][0]) == "NEGATE" else ranges
    if kind == "CATEGORY":
        ranges = _CATEGORIES[str(value).rpartition("_")[2]]
        return _others(ranges) if "NOT" in str(value) else ranges
    if kind in ("LITERAL", "NOT_LITERAL"):
        return [(value, value)] if kind == "LITERAL" else _others([(value, value)])
    if kind in ("RANGE", "ANY"):
        return [value] if kind == "RANGE" else _others(_LINE_ENDS)
    raise ValueError("it also has look-behind, a word boundary, a back-reference or flags")


def _others(ranges: _Ranges) -> _Ranges:
    others, first = [], 0
    for low, high in [*sorted(ranges), (_END, _END)]:
        if low > first:
            others.append((first, low - 1))
        first = max(first, high + 1)
    return others


def _expression(moves: list[list[int]], matches: list[bool], kinds: list[_Ranges]) -> str:
    """The pattern of a deterministic automaton that reads backwards from state 0, by removing its states."""
    group, count = list(map(int, matches)), 0
    while count != (count := len(set(group))):  # merge the states that no text tells apart
        names: dict[tuple[int, ...], int] = {}
        group = [
            names.setdefault((own, *(group[state] for state in row)), len(names))
            for own, row in zip(group, moves, strict=True)
        ]
    start, end = -1, -2
    taken: dict[tuple[int, int], set[int]] = defaultdict(set)
    for state, row in enumerate(moves):
        for kind, before in enumerate(row):
            taken[group[before], group[state]].add(kind)
    edges = {pair: _class(each for kind in which for each in kinds[kind]) for pair, which in taken.items()}
    edges |= {(start, own): "" for own, match in zip(group, matches, strict=True) if match}
    edges[group[0], end] = ""
    left = set(group)
    while left:
        left.remove(state := min(left, key=_growth(edges)))
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        into = {a: edges.pop((a, b)) for a, b in list(edges) if b == state}
        out = {b: edges.pop((a, b)) for a, b in list(edges) if a == state}
        for a, head in into.items():
            for b, tail in out.items():
                path = head + loop + tail
                edges[a, b] = f"(?:{edges[a, b]}|{path})" if (a, b) in edges else path
                _check_size(len(edges[a, b]))
    if (start, end) not in edges:
        raise ValueError("no string matches it")
    return f"^{edges[start, end]}$"


def _growth(edges: dict[tuple[int, int], str]) -> Callable[[int], int]:
    """Gives a function that estimates how many characters a state's removal would add."""
    into, out = defaultdict(list), defaultdict(list)
    for (a, b), text in edges.items():
        if a != b:
            out[a].append(len(text))
            into[b].append(len(text))
    return lambda state: sum(into[state]) * (len(out[state]) - 1) + sum(out[state]) * (len(into[state]) - 1)


def _class(ranges: Iterable[tuple[int, int]]) -> str:
    joined = _others(_others(list(ranges)))
    return "[" + "".join(f"{_escaped(low)}-{_escaped(high)}" for low, high in joined) + "]"


def _escaped(point: int) -> str:
    return chr(point) if point > 255 or chr(point).isalnum() else f"\\x{point:02x}"


def _check_size(size: int) -> None:
    if size > _MAX_SIZE:
        raise ValueError("it is too large once the look-ahead is written out")
