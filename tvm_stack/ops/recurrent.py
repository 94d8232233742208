"""What ops share whose state has one size however long the sequence is. A sequence keeps it in a slot."""

from collections.abc import Mapping

import numpy as np

from tvm_stack.ops.base import Array, Call, Cost, Op

SLOT_PLAN = "runs", "slots"
NO_SLOT = -1


class Recurrent(Op, frozen=True):
    """(*sources, runs int32 [batch, 3], slots int32 [n], pool [slots, state_elements], out [n, width]).

    A run is one sequence's part of the step: its first token, its count of tokens, and the slot that has
    its state so far, or NO_SLOT for zeros. The state after each token is written to that token's slot, so
    a slot is left with that of the last token that names it. Such tokens are adjacent. A run touches no
    slot that another one writes. The order within a slot is the target's own.

    On a GPU, the tokens that pad a step have NO_SLOT, and leave nothing.
    """

    @property
    def sources(self) -> dict[str, tuple[int | None, ...]]:
        """The shapes of its inputs from the graph, by name. None stands for the number of tokens."""
        raise NotImplementedError

    @property
    def out_width(self) -> int:
        raise NotImplementedError

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def advance(self, state: Array, inputs: Mapping[str, Array]) -> Array:
        """Takes some tokens of one sequence into `state`, in place, and gives their outputs."""
        raise NotImplementedError

    @property
    def state_elements(self) -> int:
        return int(np.prod(self.state_shape))

    @property
    def parameters(self) -> list[str]:
        return [*self.sources, *SLOT_PLAN, "pool"]

    def example(self, rng: np.random.Generator, tokens: int) -> dict[str, Array]:
        """Random inputs of the sizes that models give it."""
        shapes = {name: [size or tokens for size in shape] for name, shape in self.sources.items()}
        return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def empty_pool(self, slots: int, dtype: str = "float64") -> Array:
        """A pool for the reference, which computes at the pool's precision."""
        return np.full((slots, *self.state_shape), np.nan, dtype)

    def reference(self, runs: Array, slots: Array, pool: Array, **inputs: Array) -> Array:
        out, shapes = np.empty((len(slots), self.out_width), np.float32), self.sources
        for first, count, source in runs[runs[:, 1] > 0]:
            state = np.zeros_like(pool[0]) if source == NO_SLOT else pool[source].copy()
            tokens = np.arange(first, first + count)
            for part in np.split(tokens, np.flatnonzero(np.diff(slots[tokens])) + 1):
                own = {name: x if shapes[name][0] else x[part] for name, x in inputs.items()}
                out[part] = self.advance(state, {name: x.astype(pool.dtype) for name, x in own.items()})
                if slots[part[0]] != NO_SLOT:
                    pool[slots[part[0]]] = state
        return out

    def cost(self, call: Call) -> Cost:
        """Each run reads its state and writes it."""
        moved = 2 * 4 * self.state_elements * call.shapes["runs"][0] + call.bytes_of(*self.sources, "out")
        return Cost(moved, self.operations(call))


def plan_runs(sequences: Array, sources: Array) -> Array:
    """The `runs` of a step, given each token's sequence and the slot that each sequence starts from."""
    runs = np.zeros((len(sources), 3), np.int32)
    firsts = np.flatnonzero(np.diff(sequences, prepend=-1))
    runs[sequences[firsts], 0] = firsts
    runs[:, 1], runs[:, 2] = np.bincount(sequences, minlength=len(sources)), sources
    return runs


def own_slots(positions: Array, sequences: Array, count: int) -> tuple[Array, Array]:
    """The sources of `count` sequences and their tokens' slots, if each has the slot of its number."""
    sources = np.full(count, NO_SLOT, np.int32)
    sources[sequences] = sequences
    sources[sequences[positions == 0]] = NO_SLOT
    return sources, sequences
