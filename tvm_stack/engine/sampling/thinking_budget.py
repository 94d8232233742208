"""Ends an answer's reasoning once it has had its share of tokens."""

from collections.abc import Callable

from tvm_stack.engine.chat.output_parser import Parser, Reasoning
from tvm_stack.engine.text.detokenizer import Detokenizer


class ThinkingBudget:
    """Reads the answer with a parser of its own, which knows how this model closes its reasoning."""

    def __init__(
        self, tokens: int, detokenizer: Detokenizer, parser: Parser, encode: Callable[[str], list[int]]
    ) -> None:
        self._tokens, self._detokenizer, self._parser, self._encode = tokens, detokenizer, parser, encode
        self._generated = 0
        self._answering = False  # the reasoning is over, or there was none
        self._between_characters = True
        self._closing: list[int] = []  # the tokens of the reasoning's end that are still to come

    def may_force(self, index: int) -> bool:
        """Whether the answer's token of that index may be forced. Once it is false, it stays so."""
        return index >= self._tokens and not self._answering

    def forced(self) -> int | None:
        """The token that must come next."""
        if not self._closing and self.may_force(self._generated) and self._between_characters:
            if end := self._parser.reasoning_end:
                self._closing = self._encode(end)
        return self._closing[0] if self._closing else None

    def advance(self, token: int) -> None:
        self._generated += 1
        if self._answering:
            return
        self._closing = self._closing[1:] if self._closing[:1] == [token] else []
        pieces = self._parser.push(text := self._detokenizer.push(token))
        self._between_characters = bool(text)
        self._answering = not self._closing and not all(isinstance(piece, Reasoning) for piece in pieces)
