"""From a row of logits to a token and its logprobs.

Everything here sees one row at a time, so a result cannot depend on the rest of the batch.
"""

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.sampling.logits_processor import Constraint, LogitsProcessor
from tvm_stack.errors import FormatError
from tvm_stack.runtime.batch import Cutoffs, Draw, Sampling, TokenLogprob
from tvm_stack.runtime.edits import Edits

Row = NDArray[np.float32]  # [vocab_size]

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature risks overflow
_MOST_TOP_K = 2**24  # beyond any vocabulary, and exact as a float32
_NO_TOKEN = "No token of this model can continue the answer in the format asked for."
_BLOCK = 256  # tokens; a pass that sums up blocks is far cheaper than one that orders tokens


class Sampler:
    """One request's settings and its own random stream, which advances once for each token."""

    def __init__(
        self,
        params: SamplingParams,
        allowed: slice | NDArray[np.intp],
        processor: LogitsProcessor | None = None,
        choice: int = 0,
    ) -> None:
        """`allowed` selects the ids that may be sampled: a slice from 0, or sorted ids."""
        self._params = params
        self._allowed = allowed
        self._processor = processor
        greedy = params.temperature < _GREEDY_BELOW or params.top_k == 1
        self._random = None if greedy else np.random.default_rng(_seed_of(params.seed, choice))
        cutoffs = Cutoffs(params.typical_p, params.epsilon_cutoff % 1, params.eta_cutoff % 1)  # 1 is off too
        self.cutoffs = None if greedy or cutoffs == Cutoffs() else cutoffs
        self._uniforms: deque[float] = deque()  # taken from the stream for tokens still to come

    @property
    def constraint(self) -> Constraint | None:
        return self._processor.constraint if self._processor else None

    def is_plain(self, index: int) -> bool:
        """Whether a `Draw` is all that the answer's token of that index takes."""
        return not (self.cutoffs or (self._processor and self._processor.change(index)))

    def draw(self, ahead: int) -> Draw:
        """How a device samples the token that comes so many after the next one. It uses nothing up."""
        if self._random is None:
            return Draw()
        while len(self._uniforms) <= ahead:
            self._uniforms.append(self._random.random())
        params = self._params
        top_k = min(max(params.top_k, 0), _MOST_TOP_K)
        return Draw(1 / params.temperature, top_k, params.top_p, params.min_p, self._uniforms[ahead])

    def samplings(self, guess: Sequence[int], vocab_size: int) -> list[Sampling]:
        """How a device samples the next token, and the one after each token of a guess.

        The list ends where the guess cannot be right, or where what follows it cannot be foreseen.
        """
        assert self._processor
        found = [self._processor.edits(vocab_size)]
        if not self._leaves_any(found[0]):
            raise FormatError(_NO_TOKEN)
        later = self._processor.edits_after(guess, vocab_size)
        for token in guess:
            if (last := found[-1]) and last.allowed is not None and not last.allowed[token]:
                break
            if not (coming := list(islice(later, 1))) or not self._leaves_any(coming[0]):
                break
            found += coming
        logprobs = self._params.logprobs
        return [Sampling(self.draw(i), own, logprobs, cutoffs=self.cutoffs) for i, own in enumerate(found)]

    def _leaves_any(self, edits: Edits | None) -> bool:
        return edits is None or edits.allowed is None or bool(edits.allowed[self._allowed].any())

    def accept(self, token: int) -> int:
        """The next token was drawn on a device."""
        if self._random is not None:
            self._uniforms.popleft()
        if self._processor:
            self._processor.advance(token)
        return token

    def release(self) -> None:
        """The answer has ended, though its request may be held until a client has read it."""
        self._processor = None

    def sample(self, logits: Row) -> int:
        edits = self._processor.edits(len(logits)) if self._processor else None
        logits = (edits.applied(logits) if edits else logits)[self._allowed]
        index = int(logits.argmax())
        if logits[index] == -np.inf:
            raise FormatError(_NO_TOKEN)
        if self._random is not None:
            uniform = self._uniforms.popleft() if self._uniforms else self._random.random()
            ids = _few_finite(logits) if edits else None
            choice = self._choose(logits if ids is None else logits[ids], logits[index], uniform)
            index = choice if ids is None else int(ids[choice])
        token = index if isinstance(self._allowed, slice) else int(self._allowed[index])
        if self._processor:
            self._processor.advance(token)
        return token

    def _choose(self, logits: Row, largest: np.float32, uniform: float) -> int:
        top_k, top_p = self._params.top_k, self._params.top_p
        ids = None
        if 0 < top_k < len(logits):
            ids = _largest(logits, top_k)
            logits = logits[ids]
        weights = logits - largest
        if self._params.temperature != 1:
            weights *= np.float32(1 / self._params.temperature)
        np.exp(weights, out=weights)
        if top_p < 1:
            kept = _nucleus(weights, top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        if self._params.min_p:
            weights[weights < self._params.min_p] = 0  # the largest weight is 1
        if self.cutoffs:
            _truncate(weights, self.cutoffs)
        index = _draw(weights, uniform)
        return index if ids is None else int(ids[index])


def _seed_of(seed: int | None, choice: int) -> int | None:
    """Hashed, because with seed + choice, requests with neighbouring seeds would share answers."""
    if seed is None or seed == -1:
        return None
    if choice == 0:
        return int(seed) % 2**64
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())


def _few_finite(logits: Row) -> NDArray[np.intp] | None:
    """The tokens that are not forbidden, if they are few, as they mostly are under a grammar."""
    finite = logits > -np.inf
    return finite.nonzero()[0] if np.count_nonzero(finite) < len(logits) // 8 else None


def _truncate(weights: Row, cutoffs: Cutoffs) -> None:
    """Zero the weights that `typical_p`, `epsilon_cutoff` and `eta_cutoff` leave out, in that order."""

    def distribution() -> tuple[NDArray[np.intp], NDArray[np.float64], float]:
        ids = np.flatnonzero(weights)
        chances = weights[ids] / weights.sum(dtype=np.float64)
        return ids, chances, float(-(chances * np.log(chances)).sum())

    typical_p, epsilon, eta = cutoffs
    if typical_p < 1:
        ids, chances, entropy = distribution()
        surprise = np.abs(np.log(chances) + entropy)
        order = np.argsort(surprise)
        last = min(int(chances[order].cumsum().searchsorted(typical_p)), len(ids) - 1)
        weights[ids[surprise > surprise[order[last]]]] = 0
    if epsilon:
        ids, chances, _ = distribution()
        weights[ids[chances < min(epsilon, chances.max())]] = 0
    if eta:
        ids, chances, entropy = distribution()
        floor = min(eta, math.sqrt(eta) * math.exp(-entropy), chances.max())
        weights[ids[chances < floor]] = 0


def _largest(values: Row, count: int) -> NDArray[np.intp]:
    """Indices of the `count` largest values, and any tied with them."""
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    # At least `count` values reach the count-th highest peak, so nothing below it matters.
    floor = np.sort(peaks)[-count] if count <= len(peaks) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    kept = values[candidates]
    return candidates[kept >= np.partition(kept, -count)[-count]]


def _nucleus(weights: Row, top_p: float) -> NDArray[np.intp]:
    """Indices of the fewest largest weights that make up `top_p` of the total, and any tied with them."""
    total = float(weights.sum())
    # Weights below this floor add up to less than 1 - top_p of the total, so they need no sorting.
    floor = min((1 - top_p) * total / len(weights), 1.0)  # the largest weight is 1
    candidates = np.flatnonzero(weights >= floor)
    values = weights[candidates]
    descending = np.sort(values)[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return candidates[values >= descending[min(last, len(values) - 1)]]


def _draw(weights: Row, uniform: float) -> int:
    """Invert the cumulative distribution by block, then within it: a full running sum is far slower."""
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    target = uniform * ends[-1]
    block = _first_above(ends, target)
    start = block * _BLOCK
    within = weights[start : start + _BLOCK].cumsum(dtype=np.float64)
    return start + _first_above(within, target - (ends[block - 1] if block else 0.0))


def _first_above(sums: NDArray[np.float64], target: float) -> int:
    # Rounding can put the target past the end; then take the last entry that has any weight.
    return int(sums.searchsorted(target, "right") if target < sums[-1] else sums.searchsorted(sums[-1]))


def is_finite(logits: Row) -> bool:
    # Both point at a NaN if there is one, and they allocate nothing.
    return math.isfinite(logits[logits.argmax()]) and math.isfinite(logits[logits.argmin()])


def log_softmax(logits: Row) -> Row:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def score(logits: Row, token: int, alternatives: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    top: dict[int, float] = {}
    if count := min(alternatives, len(logprobs)):
        ids = _largest(logits, count)
        ids = ids[np.argsort(-logits[ids], kind="stable")[:count]]
        top = dict(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), top)
