"""What CPU and GPU kernels share about recurrent ops: their parameters, and each sequence's run of tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Builder, Expr
from tvm_stack.ops import NO_SLOT, Recurrent


class Run(NamedTuple):
    first: Expr  # token
    length: Expr
    source: Expr  # slot


class SlotParams:
    def __init__(self, b: Builder, op: Recurrent) -> None:
        self._b, self.tokens, self.batch = b, b.dim("n"), b.dim("batch")
        self.inputs = {
            name: b.param(name, [size or self.tokens for size in shape]) for name, shape in op.sources.items()
        }
        self._runs = b.param("runs", (self.batch, 3), "int32")
        self._slots = b.param("slots", (self.tokens,), "int32")
        self.pool = b.param("pool", (b.dim("slot_count"), op.state_elements))
        self.out = b.param("out", (self.tokens, op.out_width))

    def run(self, sequence: Expr) -> Run:
        return Run(*(self._b.let(self._b.index(self._runs[sequence, i]), Run._fields[i]) for i in range(3)))

    def each_token(self, run: Run) -> Iterator[tuple[Expr, Expr]]:
        """Yields each token of the run, with its slot."""
        b = self._b
        for step in b.loop(run.length, "t"):
            token = b.let(run.first + step, "token")
            yield token, b.let(b.index(self._slots[token]), "slot")

    def stays(self, run: Run, token: Expr, slot: Expr) -> Expr:
        """Whether the state after this token is the one that its slot is left with."""
        last = run.first + run.length - 1
        moves_on = tirx.any(token == last, self._b.index(self._slots[tirx.min(token + 1, last)]) != slot)
        return tirx.all(slot != NO_SLOT, moves_on)


def largest_divisor(size: int, most: int) -> int:
    return max(count for count in range(1, min(size, most) + 1) if size % count == 0)
