"""The page write within decode's own launch, such that no two blocks touch a byte that one of them writes.

A token's *fresh* keys are those that its step writes: its own, and any of earlier guesses or of a shared page
that another sequence is filling. Only one block stores each, and none reads it from the pool. A block makes
the fresh keys in its range again, in registers, and leaves their partial result in scratch memory of its own,
beside its queries. Its tiles pass over them. Only the tokens that pad a step store to one slot, as they do
in a page write of its own, and nothing reads it.
"""

from tvm import tirx

from tvm_stack.kernels.builder import Expr
from tvm_stack.kernels.gpu.block import GpuBuilder, ceil_div
from tvm_stack.kernels.gpu.election import global_barrier
from tvm_stack.kernels.gpu.intrinsics import exp2
from tvm_stack.kernels.gpu.numbers import f32
from tvm_stack.kernels.gpu.pages import Cache, PageWriter
from tvm_stack.kernels.gpu.span import LOWEST, Partial, Span
from tvm_stack.ops import PAGE_SIZE

Turns = list[list[Expr]]  # a lane's part of a head


class FreshKeys:
    def __init__(self, b: GpuBuilder, writer: PageWriter, cache: Cache, folded: Expr) -> None:
        """Unless the step is `folded`, an earlier launch has written the pages, and no key is fresh."""
        self._b, self._writer, self._cache, self._folded = b, writer, cache, folded
        self._lanes = b.gpu.profile.subgroup_size

    def _others(self, token: Expr, first: Expr, end: Expr) -> tuple[Expr, Expr, Expr]:
        """Of the step's tokens whose keys it sees in that range: the first position, the end, and any one."""
        b, cache, lanes = self._b, self._cache, self._lanes
        sequence, position = b.let(cache.sequences[token]), b.let(cache.positions[token])
        lowest, highest, found = b.register(end), b.register(first), b.register(b.index(-1))
        for turn in b.loop(ceil_div(self._writer.tokens - b.thread % lanes, lanes), "turn"):
            other = b.let(turn * lanes + b.thread % lanes, "other")
            at = b.let(cache.positions[other], "at")
            # The tokens that pad a step share a slot, and each sees only its own key.
            with b.when(
                tirx.all(at >= first, at < end, tirx.any(tirx.NE(at, position), tirx.EQ(other, token)))
            ):
                pages = (
                    cache.block_table[row, at // PAGE_SIZE] for row in (sequence, cache.sequences[other])
                )
                with b.when(tirx.EQ(*pages)):
                    lowest.value, highest.value = tirx.min(lowest.value, at), tirx.max(highest.value, at + 1)
                    found.value = other
        pairs = (lowest, tirx.min), (highest, tirx.max), (found, tirx.max)
        low, high, one = (b.let(b.across(each.value, lanes, combine), "fresh") for each, combine in pairs)
        return low, high, one

    def range(self, token: Expr, keys: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        """The least range within `keys` that has all the token's fresh keys. It may be empty."""
        b = self._b
        first, end = b.register(b.index(0)), b.register(b.index(0))
        with b.when(self._folded):
            first.value, end.value, _ = self._others(token, *keys)
        return b.let(first.value, "fresh"), b.let(end.value, "fresh")

    def prepare(self, span: Span, heads: tuple[Expr, Expr]) -> None:
        """Writes the block's queries, and then their partial results, for its range of query heads."""
        b, fresh = self._b, span.fresh
        assert fresh
        self._writer.write_queries(span.queries, fresh.query_row, span.token, *heads, span.shape.heads)
        global_barrier(b)
        with b.when(fresh.first < fresh.end):
            teams = b.threads // self._lanes
            for turn in b.loop(ceil_div(heads[1] - heads[0] - b.thread // self._lanes, teams), "turn"):
                self._attend(span, b.let(turn * teams + b.thread // self._lanes, "row"))
            global_barrier(b)

    def _attend(self, span: Span, row: Expr) -> None:
        """A subgroup takes one row of the block."""
        b, op, fresh, (_, head) = self._b, self._cache.op, span.fresh, span.query(self._b, row)
        assert fresh
        team = self._writer.team(None, span.token, head, tirx.const(1, "bool"), self._lanes)
        query = team.load(span.queries, fresh.query_row, head)
        slope = span.slope(b, row) if op.slopes else None
        peak, total = b.register(f32(LOWEST)), b.register(f32(0))
        sums = [[b.register(f32(0)) for _ in turn] for turn in query]
        for i in b.loop(fresh.end - fresh.first):
            at = b.let(fresh.first + i, "at")
            key, *values = self._sides(span, at, tirx.EQ(head % (op.q.count // op.k.count), b.index(0)))
            score, age = span.capped(team.dot(query, key) * span.query_factor), span.position - at
            score = score if slope is None else score - slope * age.astype("float32")
            score = b.let(score + span.bias(head, age) if op.distances else score)
            higher = b.let(tirx.max(peak.value, score))
            old, new = b.let(exp2(peak.value - higher)), b.let(exp2(score - higher))
            peak.value, total.value = higher, total.value * old + new
            for registers, value in zip(sums, values[0] if values else key, strict=True):
                for register, x in zip(registers, value, strict=True):
                    register.value = register.value * old + x * new
        place, turns = fresh.first_row + head, [[x.value for x in turn] for turn in sums]
        team.store(span.queries, place, b.index(0), turns, op.value_dim)
        with b.when(tirx.EQ(b.thread % self._lanes, b.index(0))):
            b.store(span.queries, place, Partial.statistics(op.value_dim), [peak.value, total.value])

    def _sides(self, span: Span, at: Expr, first_head: Expr) -> list[Turns]:
        """A position's key and any value, as the pool holds them. The first head stores its token's."""
        b, cache, own = self._b, self._cache, tirx.EQ(at, span.position)
        other = b.register(span.token)
        with b.when(tirx.Not(own)):
            other.value = self._others(span.token, at, at + 1)[2]
        source = b.let(tirx.max(other.value, 0), "source")
        teams = [
            self._writer.team(side, source, span.kv_head, tirx.all(own, first_head), self._lanes)
            for side in range(cache.op.sides)
        ]
        # Both are loaded first, so that the value does not wait for the key's norm.
        read = [team.read() for team in teams[::-1]][::-1]
        sides = []
        for side, (team, turns) in enumerate(zip(teams, read, strict=True)):
            located = cache.locate(b, span.sequence, at, side, span.kv_head)
            held = [[b.register(x) for x in turn] for turn in team.write(cache, located, turns)]
            with b.when(other.value < 0):  # a page that was cached earlier lies between fresh ones
                for registers, values in zip(held, team.stored(cache, located), strict=True):
                    for register, value in zip(registers, values, strict=True):
                        register.value = value
            sides.append([[register.value for register in turn] for turn in held])
        return sides
