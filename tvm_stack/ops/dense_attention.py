"""DenseAttention: attention over whole sequences, with no cache."""

import msgspec
import numpy as np

from tvm_stack.ops.base import Array, Call, Op, present
from tvm_stack.ops.heads import Heads


class BiasAxes(msgspec.Struct, frozen=True):
    """Which axes an attention bias spans. Any other has size 1."""

    batch: bool
    heads: bool
    queries: bool


class DenseAttention(Op, frozen=True):
    """(q [batch, queries, q.width], k [batch, keys, k.width], v [batch, keys, v.width],
    bias [batch, heads, queries, keys]?, out [batch, queries, heads * value_dim]).

    softmax(q @ k.T * scale + bias) @ v. Adjacent query heads share a key and value head. The three sources
    may be one array. A bias may be -inf, or the lowest float.

    If `packed`, q, k, v and out are [tokens, width]. They hold the texts end to end, and `spans`, int32
    [batch, 2] before the bias, has each one's first token and length. The bias keeps its padding.
    """

    name = "dense_attention"

    q: Heads
    k: Heads
    v: Heads
    head_dim: int
    value_dim: int
    scale: float
    bias: BiasAxes | None = None
    causal: bool = False  # query i sees keys 0 to i
    zero_empty_rows: bool = False  # a row whose every score is -inf gives zeros, and otherwise NaN
    packed: bool = False  # only on CPU
    # Q, K, V and the weights may be rounded to this: to float16 where they fit, or to int16 under scales.
    operand_dtype: str = "float32"

    @property
    def parameters(self) -> list[str]:
        return ["q", "k", "v", *present(spans=self.packed, bias=self.bias)]

    @property
    def precision(self) -> str:
        return self.operand_dtype

    def reference(
        self, q: Array, k: Array, v: Array, bias: Array | None = None, spans: Array | None = None
    ) -> Array:
        if spans is None:
            return self._attend(q, k, v, bias)
        texts = []
        for item, (start, length) in enumerate(spans):
            own = None if bias is None else bias[None, item % len(bias), :, :length, :length]
            rows = slice(start, start + length)
            texts.append(self._attend(q[None, rows], k[None, rows], v[None, rows], own)[0])
        return np.concatenate(texts)

    def _attend(self, q: Array, k: Array, v: Array, bias: Array | None) -> Array:
        batch, queries, _ = q.shape
        q = self.q.split(q, self.head_dim).swapaxes(1, 2)  # [batch, heads, tokens, size]
        k = np.repeat(self.k.split(k, self.head_dim).swapaxes(1, 2), self.q.count // self.k.count, axis=1)
        v = np.repeat(self.v.split(v, self.value_dim).swapaxes(1, 2), self.q.count // self.v.count, axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            # In f32, where the lowest float absorbs any score.
            scores = q @ k.swapaxes(-1, -2) * np.float32(self.scale)
            if bias is not None:
                scores = scores + bias
            if self.causal:
                scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, np.float32(-np.inf))
            peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
            weights = np.exp(scores - peak)
            out = weights @ v / weights.sum(axis=-1, keepdims=True)
        if self.zero_empty_rows:
            out = np.where(peak == -np.inf, np.float32(0), out)
        result: Array = out.swapaxes(1, 2).reshape(batch, queries, self.q.count * self.value_dim)
        return result

    def operations(self, call: Call) -> int:
        if self.packed:
            sizes = [(length, length) for _, length in call.read("spans").tolist()]
        else:
            sizes = [(call.shapes["q"][1], call.shapes["k"][1])] * call.shapes["q"][0]
        seen = sum(
            sum(min(query + 1, keys) for query in range(queries)) if self.causal else queries * keys
            for queries, keys in sizes
        )
        return 2 * self.q.count * seen * (self.head_dim + self.value_dim)
