"""Products of matrices."""

import string
from collections.abc import Sequence

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import add, apply, matmul, multiply, reduce, where
from tvm_stack.frontend.onnx.node import MICROSOFT, Node, converts
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import product
from tvm_stack.frontend.onnx.values import Value


@converts("MatMul")
def _matmul(node: Node) -> Value:
    return matmul(node[0], node[1])


def _scaled(x: Value, factor: float) -> Value:
    if x.is_float or factor % 1 == 0:
        return multiply(x, factor)
    raise Refused(f"it scales integers by {factor}")


@converts("Gemm")
@converts("FusedMatMul", domain=MICROSOFT)
def _gemm(node: Node) -> Value:
    node.ignore("broadcast")
    a, b = (
        arrays.move_axis(x, -1, -2) if node.attribute(f"trans{name}", 0) and x.rank > 1 else x
        for x, name in ((node[0], "A"), (node[1], "B"))
    )
    alpha, beta, bias = node.attribute("alpha", 1.0), node.attribute("beta", 1.0), node.get(2)
    result = matmul(a, _scaled(b, alpha)) if b.constant is not None else _scaled(matmul(a, b), alpha)
    if not bias or not beta:
        return result
    return add(
        result, _scaled(arrays.reshape(bias, bias.shape[1:]) if bias.shape[:1] == (1,) else bias, beta)
    )


def _labels(equation: str, inputs: Sequence[Value]) -> tuple[list[str], str]:
    """Gives an einsum's labels for the inputs and for the result, with every ellipsis spelled out."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, inputs, strict=True)]
    spare = string.digits[: max(counts)]
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    terms = [
        term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)
    ]
    if [len(term) for term in terms] != [x.rank for x in inputs]:
        raise Refused(f"its equation {equation} does not fit its inputs")
    return terms, right.replace("...", spare)


def _summed(x: Value, labels: str, kept: str) -> tuple[Value, str]:
    """Takes the diagonal of axes that share a label, and sums over those that are not kept."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            places = (arrays.along(arrays.arange(x.shape[a]), a, x.rank) for a in (first, axis))
            x, labels = (
                reduce("sum", where(apply("equal", *places), x, 0), [axis]),
                labels[:axis] + labels[axis + 1 :],
            )
    dropped = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduce("sum", x, dropped), "".join(label for label in labels if label in kept)


def _contract(a: Value, left: str, b: Value, right: str, kept: str) -> tuple[Value, str]:
    batch = [label for label in left if label in right and label in kept]
    inner = [label for label in left if label in right and label not in kept]
    rows, columns = [label for label in left if label not in right], [x for x in right if x not in left]
    a = arrays.transpose(a, [left.index(label) for label in (*batch, *rows, *inner)])
    b = arrays.transpose(b, [right.index(label) for label in (*batch, *inner, *columns)])
    start, a_end, b_end = len(batch), len(batch) + len(rows), len(batch) + len(inner)
    depth = arrays.broadcast_shapes(a.shape[a_end:], b.shape[start:b_end])
    a = arrays.broadcast_to(a, [*a.shape[:a_end], *depth])
    b = arrays.broadcast_to(b, [*b.shape[:start], *depth, *b.shape[b_end:]])
    result = matmul(
        arrays.reshape(a, [*a.shape[:start], product(a.shape[start:a_end]), product(depth)]),
        arrays.reshape(b, [*b.shape[:start], product(depth), product(b.shape[b_end:])]),
    )
    shape = [*result.shape[:start], *a.shape[start:a_end], *b.shape[b_end:]]
    return arrays.reshape(result, shape), "".join([*batch, *rows, *columns])


@converts("Einsum")
def _einsum(node: Node) -> Value:
    inputs = node.rest()
    terms, wanted = _labels(node.attribute("equation"), inputs)
    x, labels = _summed(inputs[0], terms[0], wanted + "".join(terms[1:]))
    for index in range(1, len(inputs)):
        kept = wanted + "".join(terms[index + 1 :])
        x, labels = _contract(x, labels, *_summed(inputs[index], terms[index], kept + labels), kept)
    return arrays.transpose(x, [labels.index(label) for label in wanted])
