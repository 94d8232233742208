"""Makes masks over the vocabulary from grammars, through llguidance, with bounded time and memory."""

import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.structured.grammar import Grammar
from tvm_stack.engine.structured.grammar_trial import (
    Tried,
    new_matcher,
    problem_of,
    try_grammar,
    unenforceable,
)
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.errors import FormatError, RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# These are seconds of work on masks. In 0.01 s, a matcher's caches grow by 1 MB, or at worst 8.
_COSTLY_CACHE_SECONDS = 0.15  # in the caches of all costly answers
_MAY_RENEW, _MUST_RENEW = 0.02, 0.1  # in the caches of one answer

OPEN = 0  # the offer of a mask that allows much of the vocabulary, as within a string
_OPEN_SHARE, _FEW_TOKENS = 1 / 16, 32


def offer_of(mask: NDArray[np.bool_]) -> int:
    """Names a set of few allowed tokens by a hash."""
    is_open = np.count_nonzero(mask) > max(len(mask) * _OPEN_SHARE, _FEW_TOKENS)
    return OPEN if is_open else hash(np.packbits(mask).tobytes())


class _Usage(NamedTuple):
    when: float
    cached: float  # seconds


class _Budget:
    """What all answers share on the engine thread. One that passes llguidance's own limits is *costly*."""

    def __init__(self) -> None:
        self.next_renewal = 0.0  # so that answers of one length do not all renew in one step
        self.costly: dict[int, _Usage] = {}  # keyed by the answer's id

    def cached_by_others(self, answer: int) -> float:
        """The seconds of masks in the caches of the other costly answers."""
        recent = time.monotonic() - 1
        self.costly = {key: use for key, use in self.costly.items() if key != answer and use.when > recent}
        return sum(use.cached for use in self.costly.values())


class CompiledGrammar:
    """Call it for each answer's constraint. Its matchers stay at the start, and each answer copies one."""

    def __init__(
        self,
        tried: Tried,
        vocabulary: "LLTokenizer",
        ends: list[int],
        hidden: frozenset[int],
        budget: _Budget,
    ) -> None:
        self.vocabulary, self.ends, self.budget = vocabulary, ends, budget
        self.hidden = np.array([t for t in hidden.difference(ends) if t < vocabulary.vocab_size], np.intp)
        self.held_bytes = 2 * tried.size + len(tried.text)  # with both matchers
        self._text = tried.text
        self.ordinary = new_matcher(vocabulary, tried.text, generous=False)

    @cached_property
    def generous(self) -> "LLMatcher":
        return new_matcher(self.vocabulary, self._text, generous=True)

    def __call__(self) -> "GrammarConstraint":
        return GrammarConstraint(self)


class GrammarConstraint:
    def __init__(self, grammar: CompiledGrammar) -> None:
        self.offers = array("q")  # `offer_of` the mask for each token so far, and then for any guessed
        self._length = 0  # of the answer
        self._grammar, self._ends = grammar, grammar.ends
        self._costly = grammar.ordinary.is_error()
        self._matcher: LLMatcher | None = None
        self._tokens: list[int] = []
        self._consumed = 0  # how many of them the matcher has seen
        self._cached = 0.0  # seconds of masks since it was renewed

    def allowed(self) -> NDArray[np.bool_]:
        bits = self._bits()
        if bits is None and not self._costly:
            self._costly, self._matcher = True, None
            bits = self._bits()
        if bits is None:
            assert self._matcher
            raise FormatError(
                f"The answer cannot go on in the format asked for ({problem_of(self._matcher)}). "
                "Simplify the schema."
            )
        mask = self._mask(bits)
        del self.offers[self._length :]
        self.offers.append(offer_of(mask))
        return mask

    def allowed_after(self, guess: Sequence[int]) -> Iterator[NDArray[np.bool_]]:
        masks = self.masks_along(taken := [])
        for token in guess:
            taken.append(token)
            if token in self._ends or (mask := next(masks, None)) is None:
                return
            self.offers.append(offer_of(mask))
            yield mask

    def spelling(self, token: int) -> bytes:
        """Empty for an end token."""
        return b"" if token in self._ends else self._grammar.vocabulary.decode_bytes([token])

    def masks_along(self, guess: list[int]) -> Iterator[NDArray[np.bool_]]:
        """The mask after `guess`, and one more for each token that is then added to it.

        It works on a copy of the matcher, so no guess can change the answer's own masks.
        """
        if self._matcher is None or self._costly:
            return
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(self._tokens[self._consumed :] + guess)
        while (bits := matcher.compute_bitmask()) and not matcher.is_error():
            yield self._mask(bits)
            matcher.consume_token(guess[-1])

    def _mask(self, bits: bytes) -> NDArray[np.bool_]:
        size = self._grammar.vocabulary.vocab_size
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little")
        mask[self._grammar.hidden] = 0
        mask[self._ends] = mask[self._ends[0]]  # the matcher knows only the first
        return mask.view(np.bool_)

    def advance(self, token: int) -> None:
        self._length += 1
        if token not in self._ends:
            self._tokens.append(token)

    def _bits(self) -> bytes | None:
        """The next mask, or None if llguidance fails.

        A matcher keeps all that it has worked out for earlier masks, without bound. A new one that is given
        the answer so far keeps far less, and gives the same masks.
        """
        budget, matcher = self._grammar.budget, self._matcher
        cached_by_others = budget.cached_by_others(id(self)) if self._costly else 0
        began = time.thread_time()
        due = _MAY_RENEW if time.monotonic() > budget.next_renewal else _MUST_RENEW
        if matcher is None or self._cached > due:
            start = self._grammar.generous if self._costly else self._grammar.ordinary
            matcher, self._consumed = start.deep_copy(), 0
        for token in self._tokens[self._consumed :]:
            matcher.consume_token(token)
        self._consumed = len(self._tokens)
        bits = matcher.compute_bitmask()
        seconds = time.thread_time() - began
        if matcher is self._matcher:
            self._cached += seconds
        else:
            self._matcher, self._cached, budget.next_renewal = matcher, 0, time.monotonic() + 4 * seconds
        if self._costly:
            if cached_by_others + self._cached + seconds > _COSTLY_CACHE_SECONDS and not matcher.is_error():
                self._matcher = None
            budget.costly[id(self)] = _Usage(time.monotonic(), self._cached + seconds)
        return None if matcher.is_error() else bits


class GrammarCompiler:
    """Safe to share between threads. It costs nothing until `prepare` or the first grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, sorted(end_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._budget = _Budget()

    def prepare(self) -> None:
        """Index the vocabulary. That holds the GIL for tenths of a second, so a server does it first."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None and self._end_ids:
                if (tokens := self._tokenizer.vocabulary(self._vocab_size)) is not None:
                    self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, self._end_ids)))

    def compile(self, grammar: Grammar, hidden: frozenset[int]) -> CompiledGrammar:
        """`hidden` tokens add no text, so they are never allowed."""
        self.prepare()
        if self._vocabulary is None:
            lack = "a tokenizer" if self._tokenizer.vocabulary(0) is None else "an end token"
            raise RequestError(
                f"{grammar.field} needs a model with a tokenizer and an end token, and this one lacks "
                f"{lack}. Leave it out.",
                grammar.field,
            )
        tried = try_grammar(grammar.source)
        compiled = CompiledGrammar(tried, self._vocabulary, self._end_ids, hidden, self._budget)
        if compiled.ordinary.is_error() and (problem := problem_of(compiled.generous)):
            raise unenforceable(grammar.field, problem)
        return compiled


class _Vocabulary:
    """The bytes that the detokenizer gives, so that the grammar judges the very text that is returned."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_ids: list[int]) -> None:
        # To llguidance, an empty token does not exist and the byte FF marks a special one.
        self.tokens = [b"" if i in end_ids or b"\xff" in data else data for i, data in enumerate(tokens)]
        self.tokens[end_ids[0]] = b"\xff<end>"
        self.eos_token_id = end_ids[0]
        self._ids = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """llguidance wants an encoder. Any spelling will do, since its masks force no tokens."""
        return [self._ids[byte] for byte in text if byte in self._ids]
