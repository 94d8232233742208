"""Attention: a decoder's attention over the paged KV cache."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tvm_stack.ops.base import Array, Call, Cost, Op, present
from tvm_stack.ops.heads import Heads
from tvm_stack.ops.narrow import LARGEST_LEVELS, nearest_levels
from tvm_stack.ops.norm import Norm
from tvm_stack.ops.tolerance import coarsest

PAGE_SIZE = 16  # tokens
SCALE_BYTES = 2  # the size of a key's or a value's scale in a quantized pool
_PLAN = "positions", "sequences", "block_table"
_WRITING = (
    "q",
    "k",
    "v",
    "head_dim",
    "scale",
    "kv_dtype",
    "rotary_dim",
    "q_norm",
    "k_norm",
    "v_norm",
    "latent_dim",
)


class HeadNorm(msgspec.Struct, frozen=True):
    """RMSNorm of each head. With a weight [head_dim], the result is multiplied by weight + offset."""

    epsilon: float
    weight: bool = False
    offset: float = 0.0  # Gemma stores its weights less one


class Attention(Op, frozen=True):
    """Attention over the paged cache, as two kernels.

    write_pages(q, k, v?, cos [n, rotary_dim]?, sin?, q_weight?, k_weight?, *plan, pool, queries)
        applies the heads' norms, rotates the first rotary_dim elements of each Q and K head,
        x * cos + rotate_half(x) * sin, writes K and V to the pool in place, and gathers Q as
        [n, heads * head_dim]. A value too large for the pool becomes NaN, as does a head whose norm
        overflows.
    attention(queries, *plan, pool, sinks [heads]?, biases [heads, distances]?, out [n, heads * value_dim])
        With a softcap, a scaled score s becomes softcap * tanh(s / softcap). It then loses its head's
        slope times the key's distance from the query, and gains its head's bias for that distance. The
        last bias serves all greater distances. A head's sink is one more score in its softmax, neither
        scaled nor capped, whose value is zero.

    With `writes`, one function does both, and may do so in one launch:
    attention(q, k, v?, cos?, sin?, q_weight?, k_weight?, *plan, pool, sinks?, biases?, queries, out)

    The plan is (positions [n], sequences [n], block_table [sequences, pages]), all int32, as in
    `Batch`. The pool is [pages, page_elements], and may pass 2**31 elements. The order within a page
    is the target's own. Slots that a sequence has not written may hold anything, NaN included.

    A token sees up to its own position. With `two_way` or `cross`, the second kernel's plan also has
    `ends` [n], the last position that each token sees, which never falls along a sequence. A window still
    counts back from the token's own position.
    - In two-way attention an end is the token's position or a later one, written by this step at the latest.
    - Cross-attention has only the second kernel, and its only input is the queries. Its pages hold a
      source, which `WriteSource` wrote in an earlier call, and an end is that source's length less one.

    Latent attention has no `v`, and its pool holds only keys. A value is the start of its key.

    An int8 or e4m3 pool is bytes, and also holds a scale for each token's key and value in each head: the
    largest magnitude over the largest level, rounded up to bf16, whose range is f32's. It is NaN if that
    magnitude is not finite.
    """

    name = "attention"

    q: Heads
    k: Heads
    v: Heads | None
    head_dim: int
    scale: float
    kv_dtype: str  # float32, float16, int8 or e4m3
    window: int = 0  # a token sees this many positions, its own included; 0 means all
    rotary_dim: int = 0
    q_norm: HeadNorm | None = None  # these two only for templates whose `fuses_head_norms` is true
    k_norm: HeadNorm | None = None
    out_dtype: str = "float32"
    softcap: float = 0.0  # 0 means none
    sinks: bool = False  # they are the call's weight
    slopes: tuple[float, ...] = ()  # ALiBi's, one for each query head
    chunked: bool = False  # the window does not slide: a token sees back to the last multiple of it
    latent_dim: int = 0  # without `v`, so many elements of a key are its value
    v_norm: HeadNorm | None = None  # as q_norm, but with no weight
    writes: bool = False  # only on GPUs
    two_way: bool = False  # a token may see later ones, as within an image
    cross: bool = False
    distances: int = 0  # each head has a learned bias for so many, as in T5; they are the call's weight

    def __post_init__(self) -> None:
        biased, width = self.slopes or self.distances, self.q.count * self.head_dim
        if (self.takes_ends and biased) or (self.sinks and self.distances):
            raise ValueError("a bias by distance needs causal attention, and a learned one needs no sinks")
        placed = self.window or self.two_way or self.rotary_dim or self.latent_dim or self.writes
        normed = self.q_norm or self.k_norm or self.v_norm
        if self.cross and (placed or normed or self.q != Heads(self.q.count, width, 0, self.head_dim)):
            raise ValueError("cross-attention takes its queries as they are, and sees a whole source")

    @property
    def takes_ends(self) -> bool:
        return self.two_way or self.cross

    @property
    def plan(self) -> list[str]:
        """The names of the plan's arrays."""
        return [*_PLAN, *present(ends=self.takes_ends)]

    @property
    def quantized(self) -> bool:
        return self.kv_dtype in LARGEST_LEVELS

    @property
    def pool_dtype(self) -> str:
        return "int8" if self.quantized else self.kv_dtype

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def layouts(self) -> dict[str, Heads]:
        """Where the heads lie in each of the first `sources`."""
        return {"q": self.q} | ({} if self.cross else self._stored)

    @property
    def _stored(self) -> dict[str, Heads]:
        return {"k": self.k, **({"v": self.v} if self.v else {})}

    @property
    def sides(self) -> int:
        """How many vectors the pool holds for a token's KV head: its key, and perhaps its value."""
        return 2 if self.v else 1

    @property
    def for_writing(self) -> "WritePages":
        """The op's first kernel. Layers share it if they differ only in fields that it ignores."""
        return (WriteSource if self.cross else WritePages)(**{name: getattr(self, name) for name in _WRITING})

    def written_by(self, writer: "Attention") -> "Attention":
        """This op's second kernel after that op's first."""
        return replace(self, **{name: getattr(writer, name) for name in _WRITING})

    @property
    def page_elements(self) -> int:
        return self.sides * self.k.count * PAGE_SIZE * (self.head_dim + SCALE_BYTES * self.quantized)

    @property
    def token_bytes(self) -> int:
        """The size of one token's keys and values in the pool."""
        return self.page_elements // PAGE_SIZE * np.dtype(self.pool_dtype).itemsize

    @property
    def sources(self) -> list[str]:
        """The names of the inputs that Q, K and V are made from."""
        q_weight, k_weight = (norm and norm.weight for norm in (self.q_norm, self.k_norm))
        optional = present(cos=self.rotary_dim, sin=self.rotary_dim, q_weight=q_weight, k_weight=k_weight)
        return [*self.layouts, *optional]

    @property
    def parameters(self) -> list[str]:
        weight = present(sinks=self.sinks, biases=self.distances)
        return [*(self.sources if self.writes else ["queries"]), *self.plan, "pool", *weight]

    @property
    def precision(self) -> str:
        return coarsest(self.kv_dtype, self.out_dtype)

    def first_seen(self, positions: Array) -> Array:
        """The first position that a token at each of these attends to."""
        if self.chunked:
            return positions - positions % self.window
        return np.maximum(positions + 1 - self.window, 0) if self.window else np.zeros_like(positions)

    def empty_pool(self, pages: int) -> Array:
        """A pool for the reference, which has a layout of its own."""
        dtype = "float32" if self.quantized else self.kv_dtype  # it holds what the codes stand for
        return np.full((pages, PAGE_SIZE, self.sides, self.k.count, self.head_dim), np.nan, dtype)

    def heads(self, inputs: Sequence[Array]) -> list[Array]:
        """Makes each of the `layouts` as [n, heads, head_dim], normalized and rotated, from the `sources`."""
        named, made = dict(zip(self.sources, inputs, strict=True)), []
        for name, heads in self.layouts.items():
            x = heads.split(named[name], self.head_dim)
            x = _normed(getattr(self, f"{name}_norm"), x, named.get(f"{name}_weight"))
            rotates = self.rotary_dim and name != "v"
            made.append(_rotate(x, named["cos"][:, None], named["sin"][:, None]) if rotates else x)
        return made

    def store(self, sides: Sequence[Array], plan: Sequence[Array], pool: Array) -> None:
        """Writes the heads of K and any V to a reference's pool."""
        positions, sequences, block_table = plan[: len(_PLAN)]
        stored = np.stack([round_heads(x, self.kv_dtype) if self.quantized else x for x in sides], axis=1)
        pool[block_table[sequences, positions // PAGE_SIZE], positions % PAGE_SIZE] = stored

    def reference(
        self,
        inputs: list[Array],
        plan: list[Array],
        pool: Array,
        weight: Array | None = None,
        *,
        tokens: Array | None = None,
    ) -> Array:
        """Runs both kernels. `inputs` are the `sources`, and `weight` is the sinks or the biases.

        Every token is written, except in cross-attention. With `tokens`, the result has only their rows.
        """
        positions, sequences, block_table = plan[: len(_PLAN)]
        ends = dict(zip(self.plan, plan, strict=True)).get("ends", positions)
        q, *sides = self.heads(inputs)
        if sides:
            self.store(sides, plan, pool)

        tokens = np.arange(len(q)) if tokens is None else tokens
        starts = self.first_seen(positions)
        out = np.empty((len(tokens), self.q.count, self.value_dim), np.float32)
        for sequence in np.unique(sequences[tokens]):
            rows = np.flatnonzero(sequences[tokens] == sequence)
            seen = np.arange(starts[tokens[rows]].min(), ends[tokens[rows]].max() + 1)
            cached = pool[block_table[sequence, seen // PAGE_SIZE], seen % PAGE_SIZE]
            cached = cached.transpose(1, 2, 0, 3).astype(np.float64, order="C")
            keys, values = cached[0], cached[-1, ..., : self.value_dim]  # each [heads, keys, elements]
            for row, token in zip(rows, tokens[rows], strict=True):
                own = slice(starts[token] - seen[0], ends[token] + 1 - seen[0])
                out[row] = self._attend(q[token], keys[:, own], values[:, own], weight)
        return out.reshape(len(out), -1)

    def _attend(self, query: Array, keys: Array, values: Array, weight: Array | None) -> Array:
        """Gives one token's output as [heads, value_dim]."""
        with np.errstate(invalid="ignore"):
            scores = query.reshape(self.k.count, -1, self.head_dim) @ keys.swapaxes(1, 2) * self.scale
            if self.softcap:
                scores = self.softcap * np.tanh(scores / self.softcap)
            distances = np.arange(keys.shape[1])[::-1]
            if self.slopes:
                scores = scores - np.reshape(self.slopes, (self.k.count, -1, 1)) * distances
            if self.distances:
                assert weight is not None
                biases = weight.reshape(self.k.count, -1, self.distances)
                scores = scores + biases[..., np.minimum(distances, self.distances - 1)]
            if self.sinks:
                assert weight is not None
                scores = np.concatenate([scores, weight.reshape(self.k.count, -1, 1)], axis=-1)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights = (weights / weights.sum(axis=-1, keepdims=True))[..., : keys.shape[1]]
            return (weights @ values).reshape(-1, self.value_dim)

    def cost(self, call: Call) -> Cost:
        """A key is read once for all the tokens of a step that see it."""
        ends = call.read("ends" if self.takes_ends else "positions").astype(np.int64) + 1
        starts, sequences = self.first_seen(call.read("positions")), call.read("sequences")
        owners = (sequences == sequence for sequence in np.unique(sequences))
        keys = sum(int(ends[own].max() - starts[own].min()) for own in owners)
        width = self.q.count * (self.head_dim + self.value_dim)
        moved = keys * self.token_bytes + 4 * len(ends) * width
        moved += len(ends) * (4 * self.sides * self.k.count * self.head_dim + self.token_bytes) * self.writes
        return Cost(moved, 2 * width * int((ends - starts).sum()))


class WritePages(Attention, frozen=True, tag="Attention"):
    """The first kernel of an Attention. An artifact stores it as one, and tells them apart by name."""

    name = "write_pages"

    @property
    def parameters(self) -> list[str]:
        return [*self.sources, *self.plan, "pool"]

    def cost(self, call: Call) -> Cost:
        """It reads its sources, and writes the pool and any Q."""
        heads = 2 * self.q.count * ("q" in self.layouts) + self.sides * self.k.count
        return Cost(len(call.read("positions")) * (4 * heads * self.head_dim + self.token_bytes))


class WriteSource(WritePages, frozen=True, tag="WriteSource"):
    """The page write of a cross-attention, whose `for_writing` gives it. A graph may hold it.

    write_source(k, v, *plan, pool)
        has a token for each of a source's rows. It changes the pool in place, and has no other output.
    """

    name = "write_source"

    @property
    def layouts(self) -> dict[str, Heads]:
        return self._stored

    def reference(self, inputs: list[Array], plan: list[Array], pool: Array, *_: Any, **__: Any) -> Array:
        """Gives the pool."""
        self.store(self.heads(inputs), plan, pool)
        return pool


def round_heads(x: Array, kv_dtype: str) -> Array:
    """The values that a quantized pool stands for."""
    peak = np.maximum(np.abs(x).max(axis=-1, keepdims=True), np.float32(1e-30))
    mantissa, exponent = np.frexp(peak / np.float32(LARGEST_LEVELS[kv_dtype]))
    scale = np.ldexp(np.ceil(mantissa * 256) / 256, exponent)  # bf16 has 8 significant bits
    return nearest_levels(x / scale, kv_dtype) * scale


def _normed(norm: HeadNorm | None, x: Array, weight: Array | None) -> Array:
    if norm is None:
        return x
    x = Norm(x.shape[-1], norm.epsilon).reference(x)
    return x if weight is None else x * (weight + np.float32(norm.offset))


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    half = cos.shape[-1] // 2
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    rotated = x[..., : 2 * half] * cos + np.concatenate([-high, low], axis=-1) * sin
    return np.concatenate([rotated, rest], axis=-1)
