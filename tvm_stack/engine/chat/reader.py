"""Reads text that arrives in pieces, so that what is read does not depend on where the pieces end.

A parser is a generator that calls these methods with `yield from`. It pauses when it needs more text.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tvm_stack.engine.chat.markup import COUNT, FREE, ID, KEY, NAME, words

T = TypeVar("T")
Reading = Generator[None, None, T]
# A regular expression in parts. Each matches one character, or repeats one a bounded number of times.
Atoms = tuple[str, ...]

SPACE = r"\s{0,64}"
_SLOTS = {
    NAME: r"([\w.:/-]{1,128})",
    KEY: r'([^\n<>"]{1,128}?)',
    ID: r"[\w.:-]{1,128}",
    COUNT: r"\d{1,6}",
    FREE: r"[^\n]{0,64}?",
}
_SPACES = re.compile(r"\s*")


def exact(text: str) -> Atoms:
    return tuple(_SLOTS.get(character) or re.escape(character) for character in text)


def loose(markup: str) -> Atoms:
    """Matches the markup with any white space between its words, and none around it."""
    parts = [exact(word) for word in words(markup) if not word.isspace()]
    return tuple(atom for part in parts for atom in (SPACE, *part))[1:]


class Found(NamedTuple):
    which: int  # the pattern's index
    text: str
    slot: str  # the name or the key in it


class Patterns(NamedTuple):
    empty: bool  # nothing matches
    whole: re.Pattern[str]
    pending: re.Pattern[str]  # it also matches, as the group `wait`, text that more text could make match


@lru_cache(maxsize=1024)
def patterns(*choices: Atoms | None) -> Patterns:
    """Of two that match at one place, the first wins. None, or no atoms, never matches."""
    whole = "|".join(f"(?P<p{index}>{''.join(atoms or ['(?!)'])})" for index, atoms in enumerate(choices))
    starts = ["".join(rf"(?:{atom}|\Z)" for atom in atoms) for atoms in choices if atoms]
    whole = whole or "(?!)"
    return Patterns(not starts, re.compile(whole), re.compile(rf"(?P<wait>(?:{'|'.join(starts)})\Z)|{whole}"))


class Reader:
    def __init__(self) -> None:
        self.final = False  # no more text will come
        self.record: list[str] | None = None  # while it is a list, what is taken is added to it
        self._text, self._at = "", 0

    @property
    def holds_text(self) -> bool:
        return self._at < len(self._text)

    def feed(self, text: str, final: bool) -> None:
        self._text, self._at, self.final = self._text[self._at :] + text, 0, final

    def ended(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.final:
            yield
        return self._at == len(self._text)

    def peek(self, wanted: Patterns) -> Reading[Found | None]:
        while not wanted.empty:
            match = (wanted.whole if self.final else wanted.pending).match(self._text, self._at)
            if match is None:
                return None
            if match.lastgroup != "wait":
                assert match.lastgroup and match.lastindex
                slots: Sequence[str | None] = match.groups()[match.lastindex :]
                return Found(int(match.lastgroup[1:]), match[0], next(filter(None, slots), ""))
            yield
        return None

    def match(self, wanted: Patterns) -> Reading[Found | None]:
        if found := (yield from self.peek(wanted)):
            self.take(len(found.text))
        return found

    def space(self) -> Reading[str]:
        taken = []
        while True:
            match = _SPACES.match(self._text, self._at)
            assert match
            taken.append(self.take(len(match[0])))
            if self.final or self._at < len(self._text):
                return "".join(taken)
            yield

    def until(self, wanted: Patterns, give: Callable[[str], object]) -> Reading[bool]:
        """Gives out the text before the first match, and leaves the match. False if the text ends first."""
        while True:
            match = (wanted.whole if self.final else wanted.pending).search(self._text, self._at)
            if text := self.take((match.start() if match else len(self._text)) - self._at):
                give(text)
            if match is None or match.lastgroup != "wait":
                return match is not None
            yield

    def drop_unfinished(self, wanted: Patterns) -> None:
        """Skips the rest of the text if that is the start of a pattern. Call it after `peek` or `match`."""
        match = wanted.pending.match(self._text, self._at) if self.final else None
        if match and match.lastgroup == "wait":
            self.take(len(match[0]))

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.record is not None:
            self.record.append(text)
        return text
