"""Turns tokens into text as they arrive. Nothing that is given out is ever taken back."""

import codecs
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping

from tvm_stack.engine.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only; bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], starts_text: bool) -> None:
        """`hidden` tokens add no text. Unless `starts_text`, the tokens continue earlier text."""
        self.length = 0  # characters given out so far
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._first = starts_text
        self._partial = b""  # the start of a character

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._partial + self._tokenizer.token_bytes(token, self._first)
        self._first = False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        self.length += len(text)
        return text

    def flush(self) -> str:
        text, self._partial = self._partial.decode(errors="replace"), b""
        self.length += len(text)
        return text

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        yield from map(self.push, tokens)
        yield self.flush()


class Stops:
    """Stop strings. A hidden token adds no text, so where one is spelled, a stand-in is matched for it."""

    def __init__(self, strings: tuple[str, ...], hidden: Mapping[int, str] | None = None) -> None:
        """`hidden` has the spellings of those tokens."""
        spellings = sorted(set((hidden or {}).values()), key=len, reverse=True)
        # Decoded text has no surrogates. Past the 2,048 that there are, planes that Unicode leaves empty.
        codes = itertools.chain(range(0xD800, 0xE000), itertools.count(0x40000))
        characters = dict(zip(spellings, map(chr, codes), strict=False))
        self.stand_ins = {token: characters[spelling] for token, spelling in (hidden or {}).items()}
        self.unseen = dict.fromkeys(map(ord, characters.values()))
        marked = [functools.reduce(lambda s, pair: s.replace(*pair), characters.items(), s) for s in strings]
        self.strings = dict(zip([*strings, *marked], strings * 2, strict=True))  # to each as it was given


class StopMatcher:
    """Cuts text at the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: Stops) -> None:
        self.stopped: str | None = None  # the string that was found
        self._stops, self._stand_ins, self._unseen = stops.strings, stops.stand_ins, stops.unseen
        self._held = ""

    def push(self, token: int, text: str, final: bool = False, may_stop: bool = True) -> str:
        """`text` is what the token adds."""
        if not self._stand_ins:
            return self._cut(text, final, may_stop) if self._stops else text
        return self._cut(text + self._stand_ins.get(token, ""), final, may_stop).translate(self._unseen)

    def _cut(self, text: str, final: bool, may_stop: bool) -> str:
        text, self._held = self._held + text, ""
        if may_stop and (matches := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]):
            start, stop = min(matches)
            self.stopped = self._stops[stop]
            return text[:start]
        if not final:
            for start in range(len(text)):
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text
