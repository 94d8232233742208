"""The ops that tensor models add to those of `ops`: no cache, whole sequences, and images.

Every array is f32. Sizes that a spec does not hold are read from the arguments at run time. Images are
channels-last, and pairs are (height, width).
"""

import msgspec

from tvm_stack.kernels.formula import Formula
from tvm_stack.kernels.ops import Heads, Op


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
    """

    q: Heads
    k: Heads
    v: Heads
    head_dim: int
    value_dim: int
    scale: float
    bias: BiasAxes | None = None
    causal: bool = False  # query i sees keys 0 to i
    zero_empty_rows: bool = False  # a row whose every score is -inf gives zeros, and otherwise NaN


class BatchMatmul(Op, frozen=True):
    """(a [batch, rows, depth], b [batch, depth, columns], out [batch, rows, columns]), neither a weight."""

    depth: int = 0  # 0 where it is known only at run time
    columns: int = 0
    transposed: bool = False  # `b` is [batch, columns, depth]


class Window(msgspec.Struct, frozen=True):
    """How a convolution's kernel moves over an image, which is padded with zeros."""

    size: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    dilations: tuple[int, int] = (1, 1)
    before: tuple[int, int] = (0, 0)  # padding; the output's own size decides how much comes after


class Patches(Op, frozen=True):
    """(x [batch, height, width, channels], out [batch, out_height, out_width, size * size * channels]).

    What each output pixel of a convolution sees, so that a Linear can do the rest.
    """

    window: Window
    channels: int


class GroupedConv(Op, frozen=True):
    """(x [batch, height, width, channels], weight [size, size, channels / groups, outputs], bias [outputs]?,
    out [batch, out_height, out_width, outputs]).

    out = activation(convolution + bias). With as many groups as channels, it is depthwise.
    """

    window: Window
    channels: int
    outputs: int
    groups: int
    bias: bool = False
    activation: Formula | None = None


DenseOp = DenseAttention | BatchMatmul | Patches | GroupedConv
