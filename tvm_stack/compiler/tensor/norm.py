"""LayerNorm and RMSNorm, as Relax's ops or spelled out in arithmetic, as our op."""

from tvm import relax

from tvm_stack.ir.calls import OpCall, dtype_of, shape_of
from tvm_stack.ir.sizes import is_static, product
from tvm_stack.ir.spelled_norms import match_norm
from tvm_stack.ir.tensor_graph import TensorGraph
from tvm_stack.ops import Norm


def relax_norm(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if (name := graph.name(var)) not in ("nn.layer_norm", "nn.rms_norm") or dtype_of(var) != "float32":
        return None
    attrs, (x, *affine), shape = graph.attrs(var), graph.args(var), shape_of(var)
    first = len(shape) - len(attrs.axes)
    if [int(axis) % len(shape) for axis in attrs.axes] != list(range(first, len(shape))):
        return None
    centered = name == "nn.layer_norm"
    if not is_static(width := product(shape[first:])) or (centered and not (attrs.center and attrs.scale)):
        return None
    op = Norm(width, float(attrs.epsilon), centered, weight=True, bias=centered)
    rows = graph.reshape(x, [product(shape[:first]), width])
    inputs = [rows, *(graph.reshape(part, [width]) for part in affine)]
    return graph.reshape(graph.call(OpCall(op), inputs, shape_of(rows)), shape)


def spelled_norm(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
    if not (found := match_norm(graph, var)):
        return None
    rows = graph.rows(found[1])
    return graph.reshape(graph.call(OpCall(found[0]), [rows], shape_of(rows)), shape_of(var))
