"""The few large ops that we own, one in each file. They need only NumPy."""

from tvm_stack.ops.attention import PAGE_SIZE, SCALE_BYTES, Attention, HeadNorm, WritePages, WriteSource
from tvm_stack.ops.base import COUNTER_COUNT, COUNTERS, DETERMINISTIC, SCRATCH, Op
from tvm_stack.ops.batch_matmul import BatchMatmul
from tvm_stack.ops.causal_conv import CausalConv
from tvm_stack.ops.chain import Chain, Link
from tvm_stack.ops.conv_window import ConvWindow
from tvm_stack.ops.dense_attention import BiasAxes, DenseAttention
from tvm_stack.ops.embed import Embed
from tvm_stack.ops.formula import Formula
from tvm_stack.ops.grouped_conv import GroupedConv
from tvm_stack.ops.grouped_linear import GroupedLinear
from tvm_stack.ops.heads import Heads
from tvm_stack.ops.linear import Linear
from tvm_stack.ops.load import Load
from tvm_stack.ops.matrix import Matrix, Stack
from tvm_stack.ops.narrow import Narrow
from tvm_stack.ops.norm import Norm
from tvm_stack.ops.patches import Patches
from tvm_stack.ops.quantize import GROUP, Quantize
from tvm_stack.ops.recurrent import NO_SLOT, Recurrent
from tvm_stack.ops.scan import DeltaRule, Scan, SelectiveScan
from tvm_stack.ops.top_k import TopK
from tvm_stack.ops.winograd import Filters, Winograd

# Every op that a graph or an artifact may hold.
AnyOp = (
    Load
    | Embed
    | Norm
    | Quantize
    | Narrow
    | Linear
    | TopK
    | GroupedLinear
    | Attention
    | WriteSource
    | CausalConv
    | DeltaRule
    | SelectiveScan
    | DenseAttention
    | BatchMatmul
    | Patches
    | GroupedConv
    | Winograd
)
