"""Writes rules in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping

from tvm_stack.engine.chat.markup import FREE, SLOTS

ANY = "/(?s:.*)/"


class Rules:
    """Each method gives the name of a rule. Equal rules share one."""

    def __init__(self, prefix: str) -> None:
        self.definitions: dict[str, str] = {}  # keyed by name, with any attribute
        self._prefix = prefix
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def add(self, body: str, lazy: bool = False) -> str:
        """A `lazy` rule is one lexeme, which ends at its first match."""
        return self._named(body, "[lazy]" if lazy else "", str.lower)

    def terminal(self, body: str) -> str:
        return self._named(body, "", str.upper)

    def text(self, markup: str, slots: Mapping[str, str] | None = None) -> str:
        """Literal text, with a rule in place of each slot. Nothing for no text.

        The lexer never goes back, so it could not choose between two long literals that start alike. Each
        character is therefore a lexeme of its own.
        """
        parts = [
            (slots or {}).get(part) or self._joined([quoted(character) for character in part])
            for part in re.split(f"([{''.join(SLOTS)}])", markup.replace(FREE, ""))
            if part
        ]
        return self._joined(parts)

    def reserve(self) -> str:
        """A name for a rule that refers to itself, to `define` later."""
        self._count += 1
        return f"{self._prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self.definitions[name] = body

    def _joined(self, parts: list[str]) -> str:
        return self.add(" ".join(parts)) if len(parts) > 1 else "".join(parts)

    def _named(self, body: str, attribute: str, case: Callable[[str], str]) -> str:
        if (key := (body, attribute + case("r"))) not in self._names:
            name = self._names[key] = case(self.reserve())
            self.define(name + attribute, body)
        return self._names[key]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(text: str) -> str:
    """Matches just that text, between a pair of slashes."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)
