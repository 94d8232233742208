"""Decode's keys in equal shares, whatever the sequences' lengths.

The tokens' turns are laid end to end, and each block takes an equal stretch of that line. So a long sequence
is split among many blocks, and several short ones fall to one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div

ONCE = "once"  # names the variable of a loop that seldom repeats, for estimates of a kernel's work
_GAP = 1  # empty turns after each token, for the time that it takes to start one
_LARGEST = 2**31 - 1


class Part(NamedTuple):
    """What one block has of one token's keys."""

    slot: Expr  # the token's place among the lone ones
    turns: tuple[Expr, Expr]  # a range, counted from the token's first
    index: Expr
    count: Expr  # how many parts the token has
    first_row: Expr  # where its partial results start. All lie below twice the number of blocks.


def parts_of(
    b: GpuBuilder, block: Expr, blocks: Expr, tokens: Expr, turns_of: Callable[[Expr], Expr], least: int
) -> Iterator[Part]:
    """Yields the parts of one of the `blocks`. No token is cut finer than into about `least` turns.

    Each subgroup works this out for itself, with a run of tokens for each lane.
    """
    lanes = b.gpu.profile.subgroup_size
    each = b.let(ceil_div(tokens, lanes), "each")
    first = b.let(b.thread % lanes * each, "first")

    def own() -> Iterator[tuple[Expr, Expr]]:
        for i in b.loop(tirx.min(each, tokens - first)):
            yield first + i, turns_of(first + i) + _GAP

    place = b.register(b.index(0))
    for _, length in own():
        place.value = place.value + length
    total = b.let(tirx.max(b.sum_across(place.value, lanes), 1), "total")
    place.value = b.prefix_sum(place.value, lanes)
    # With a whole number of blocks for each token, sequences of one length are cut alike.
    useful = tirx.max(ceil_div(total - _GAP * tokens, least) // tirx.max(tokens, 1), 1) * tokens
    used = b.let(tirx.min(tirx.min(blocks, useful), _LARGEST // total), "used")

    def holder(turn: Expr) -> Expr:
        return b.let(((turn + 1) * used - 1) // total, "holder")

    with b.when(block < used):
        low, high = (b.let((block + i) * total // used, "edge") for i in range(2))
        first_slot, start, last_slot = found = [b.register(b.index(0)) for _ in range(3)]
        for slot, length in own():
            with b.when(place.value <= low):
                first_slot.value, start.value = slot, place.value
            with b.when(place.value < high):
                last_slot.value = slot
            place.value = place.value + length
        for register in found:
            register.value = b.across(register.value, lanes, tirx.max)
        for i in b.loop(b.let(last_slot.value - first_slot.value + 1, "count"), ONCE):
            slot, at = b.let(first_slot.value + i, "slot"), b.let(start.value, "at")
            turns = turns_of(slot)
            start.value = at + turns + _GAP
            with b.when(low < at + turns):
                earliest = holder(at)
                count = b.let(holder(at + turns - 1) - earliest + 1, "parts")
                stretch = b.let(tirx.max(low - at, 0), "turn"), b.let(tirx.min(high - at, turns), "turn")
                yield Part(slot, stretch, b.let(block - earliest, "part"), count, 2 * earliest)
                b.barrier()  # the next part takes the same shared memory
