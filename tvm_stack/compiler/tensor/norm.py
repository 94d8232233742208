"""LayerNorm and RMSNorm, as Relax's ops or spelled out in arithmetic, as our op."""

from tvm import relax

from tvm_stack.compiler.calls import OpCall, shape_of
from tvm_stack.compiler.tensor.graph import TensorGraph, dtype_of
from tvm_stack.compiler.tensor.sizes import is_static, product
from tvm_stack.compiler.views import both_orders
from tvm_stack.kernels.ops import Norm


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
    """x / sqrt(mean(x * x) + epsilon) over the last axis, where x may be y - mean(y)."""
    quotient = graph.match(var, "divide")
    forms = [(quotient[0], graph.match(quotient[1], "sqrt"))] if quotient else []
    forms += [(x, _inverse_root(graph, factor)) for x, factor in both_orders(graph.match(var, "multiply"))]
    for x, root in forms:
        for mean, epsilon in both_orders(root and graph.match(root[0], "add")):
            squares, value = _averaged(graph, mean), graph.scalar(epsilon)
            if squares is None or value is None or dtype_of(x) != "float32" or x.ty.ndim != var.ty.ndim:
                continue
            factors = graph.match(squares, "multiply") or graph.match(squares, "square")
            if not factors or not all(f.same_as(x) for f in factors) or not is_static(shape_of(x)[-1]):
                continue
            difference = graph.match(x, "subtract")
            centered = bool(difference and difference[0].same_as(_averaged(graph, difference[1])))
            rows = graph.rows(difference[0] if difference and centered else x)
            out = graph.call(OpCall(Norm(shape_of(x)[-1], value, centered)), [rows], shape_of(rows))
            return graph.reshape(out, shape_of(var))
    return None


def _averaged(graph: TensorGraph, x: relax.Expr) -> relax.Expr | None:
    """What it is the mean of, over the last axis alone, which it keeps."""
    if not (args := graph.match(x, "mean")) or not (attrs := graph.attrs(x)).keepdims or attrs.axis is None:
        return None
    return args[0] if [int(axis) % x.ty.ndim for axis in attrs.axis] == [x.ty.ndim - 1] else None


def _inverse_root(graph: TensorGraph, x: relax.Expr) -> list[relax.Expr] | None:
    if (quotient := graph.match(x, "divide")) and graph.scalar(quotient[0]) == 1:
        return graph.match(quotient[1], "sqrt")
    if (power := graph.match(x, "power")) and graph.scalar(power[1]) == -0.5:
        return power
    return graph.match(x, "rsqrt")
