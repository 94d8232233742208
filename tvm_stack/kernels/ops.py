"""The few large ops that we own. A spec holds all that a kernel is generated from.

Activations are f32 matrices with one row for each token. Each docstring gives the kernel's
parameters in order; `matrix` stands for the arrays of the target's own layout. A target may add those
named below. An `out_dtype` other than f32 means that `out` is what Narrow would make of the result.
"""

import msgspec

from tvm_stack.formats import Format
from tvm_stack.kernels.formula import Formula

PAGE_SIZE = 16  # tokens
GROUP = 32  # int8 activations that share a scale
SCALE_BYTES = 2  # of a key or a value in an int8 pool
# Parameters that a kernel may have just before its output, in this order. Its caller supplies them.
DETERMINISTIC = "deterministic"  # 1 to sum in the same order whatever the batch, or 0
SCRATCH = "scratch"  # memory of a fixed shape, of no meaning outside the call


class Matrix(msgspec.Struct, frozen=True):
    rows: int
    columns: int
    format: Format
    paired: bool = False  # rows i and i + rows / 2 feed output i, as gate and up projections do

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.paired else self.rows


class Stack(Matrix, frozen=True):
    """Equal matrices, one after another. `rows` counts those of all, and `paired` holds within each."""

    count: int = 1

    @property
    def one(self) -> Matrix:
        return Matrix(self.rows // self.count, self.columns, self.format, self.paired)


class Op(msgspec.Struct, frozen=True, tag=True, tag_field="op", omit_defaults=True):
    pass


class Load(Op, frozen=True):
    """A stored f32 tensor, such as a norm's weight or a bias. It needs no kernel."""


class Embed(Op, frozen=True):
    """(indices int32 [n], matrix, out [n, columns]). An index out of range gives a row of NaN."""

    matrix: Matrix


class Norm(Op, frozen=True):
    """(x [n, width], weight [width]?, bias [width]?, out [n, width]): RMSNorm, or LayerNorm if centered."""

    width: int
    epsilon: float
    centered: bool = False
    weight: bool = False
    bias: bool = False
    quantize: bool = False  # `out` is what Quantize would make of the result
    out_dtype: str = "float32"


class Quantize(Op, frozen=True):
    """(x [n, parts * width], out): int8 with one scale for each group of 32, in the target's own layout."""

    width: int
    parts: int = 1  # side by side in a row, each quantized as if it were a row


class Narrow(Op, frozen=True):
    """(x [n, width], out [n, width]): rounds to float16 or bfloat16. A value too large becomes NaN."""

    width: int
    out_dtype: str


class Linear(Op, frozen=True):
    """(x [n, columns], matrix, bias [rows]?, residual [n, outputs]?, out [n, outputs]).

    out = activation(x @ matrix.T + bias) + residual. A paired matrix gives the activation two inputs.
    """

    matrix: Matrix
    bias: bool = False
    activation: Formula | None = None
    residual: bool = False
    quantized_input: bool = False  # `x` is the result of Quantize
    x_dtype: str = "float32"  # any other means that `x` is the result of Narrow
    out_dtype: str = "float32"

    @property
    def quantizing(self) -> Quantize | None:
        """The op that makes `x`, if that is int8."""
        return Quantize(self.matrix.columns) if self.quantized_input else None


class TopK(Op, frozen=True):
    """(scores [n, width], out int32 [n, k]): the columns of each row's largest scores, largest first.

    NaN ranks above every number, and the lower column wins a tie.
    """

    width: int
    k: int


class GroupedLinear(Op, frozen=True):
    """(x, matrix, chosen int32 [n, k], bias [experts * rows]?, out [n, k * outputs]).

    Each token goes through the `linear` of its k chosen experts, and no other expert's rows are read.
    `x` is [n, columns] with `shared_input`, or else [n, k * columns]: a row for each choice. Expert e owns
    rows e * rows to (e + 1) * rows of the matrix and the bias. A choice out of range gives NaN.
    """

    linear: Linear  # of one expert, with no residual
    experts: int
    k: int
    shared_input: bool

    @property
    def matrix(self) -> Stack:
        """Of all the experts, as it is stored."""
        one = self.linear.matrix
        return Stack(self.experts * one.rows, one.columns, one.format, one.paired, self.experts)

    @property
    def inputs(self) -> int:
        """Of one token. Quantize takes it as its `parts`."""
        return 1 if self.shared_input else self.k

    @property
    def quantizing(self) -> Quantize | None:
        """The op that makes `x`, if that is int8."""
        return Quantize(self.linear.matrix.columns, self.inputs) if self.linear.quantized_input else None


class Heads(msgspec.Struct, frozen=True):
    """Where the heads of Q, K or V lie in a source [n, width]: head h starts at offset + h * stride."""

    count: int
    width: int
    offset: int
    stride: int


class HeadNorm(msgspec.Struct, frozen=True):
    """RMSNorm of each head. With a weight [head_dim], the result is multiplied by weight + offset."""

    epsilon: float
    weight: bool = False
    offset: float = 0.0  # Gemma stores its weights less one


class Attention(Op, frozen=True):
    """Causal attention over the paged cache, as two kernels.

    write_pages(q, k, v, cos [n, rotary_dim]?, sin?, q_weight?, k_weight?, *plan, pool, queries)
        applies q_norm and k_norm, rotates the first rotary_dim elements of each Q and K head,
        x * cos + rotate_half(x) * sin, writes K and V to the pool in place, and gathers Q as
        [n, heads * head_dim]. A value too large for the pool becomes NaN, as does a head whose norm
        overflows.
    attention(queries, *plan, pool, sinks [heads]?, out [n, heads * head_dim])
        With a softcap, a scaled score s becomes softcap * tanh(s / softcap). A head's sink is one more
        score in its softmax, neither scaled nor capped, whose value is zero.

    The plan is (positions [n], sequences [n], block_table [sequences, pages]), all int32, as in
    `Batch`. The pool is [pages, page_elements], and may pass 2**31 elements. The order within a page
    is the target's own. Slots that a sequence has not written may hold anything, NaN included.

    An int8 pool also holds a scale for each token's key and value in each head: the largest magnitude
    over 127, rounded up to bf16, whose range is f32's. It is NaN if that magnitude is not finite.
    """

    q: Heads
    k: Heads
    v: Heads
    head_dim: int
    scale: float
    kv_dtype: str  # float32, float16 or int8
    window: int = 0  # a token sees this many positions, its own included; 0 means all
    rotary_dim: int = 0
    q_norm: HeadNorm | None = None  # these two only for templates whose `fuses_head_norms` is true
    k_norm: HeadNorm | None = None
    out_dtype: str = "float32"
    softcap: float = 0.0  # 0 means none
    sinks: bool = False  # they are the call's weight

    @property
    def quantized(self) -> bool:
        return self.kv_dtype == "int8"

    @property
    def for_writing(self) -> "Attention":
        """Without the fields that write_pages ignores, so that layers which differ in them share it."""
        return msgspec.structs.replace(self, window=0, out_dtype="float32", softcap=0.0, sinks=False)

    @property
    def page_elements(self) -> int:
        return 2 * self.k.count * PAGE_SIZE * (self.head_dim + SCALE_BYTES * self.quantized)


AnyOp = Load | Embed | Norm | Quantize | Narrow | Linear | TopK | GroupedLinear | Attention
