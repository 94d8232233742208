"""The text of a shader's `main`, as it is written."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class Unsupported(Exception):
    """The message names what has no GLSL, as in "the type float64"."""


class Source:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.needs: set[str] = set()  # keys of `header.EXTENSIONS`
        self.work = 0  # about how many operations a thread does: each line, as often as it runs
        self.coherent = False  # whether its threads read what others wrote to buffers
        self._depth, self._names, self._turns = 1, 0, 1

    def name(self, hint: str) -> str:
        """Makes a new name. GLSL reserves those with two underscores, and those that begin with gl_."""
        self._names += 1
        return f"{re.sub(r'[^A-Za-z]+|^gl', '', hint)[:24] or 'v'}_{self._names}"

    def emit(self, line: str, work: int = 1) -> None:
        self.work += work * self._turns
        self.lines.append("  " * self._depth + line)

    @contextmanager
    def block(self, head: str, turns: int = 1) -> Iterator[None]:
        self.emit(head + " {")
        outside = self._depth, self._turns
        self._depth, self._turns = self._depth + 1, self._turns * turns
        yield
        self._depth, self._turns = outside
        self.emit("}", work=0)

    def let(self, kind: str, value: str, hint: str = "v") -> str:
        """Computes a value once, here."""
        name = self.name(hint)
        self.emit(f"{kind} {name} = {value};")
        return name
