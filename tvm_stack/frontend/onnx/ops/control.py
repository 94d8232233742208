"""Control flow that is decided at build time: a branch is chosen, and a loop is unrolled."""

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.values import Value, known, static

MOST_STEPS = 512  # of an unrolled loop


def unrolled(steps: int) -> range:
    if not 0 < steps <= MOST_STEPS:
        raise Refused(f"it has {steps} steps, and only 1 to {MOST_STEPS} are unrolled")
    return range(steps)


@converts("If")
def _if(node: Node) -> list[Value]:
    branches = node.attribute("else_branch"), node.attribute("then_branch")
    return node.run(branches[bool(node.constant(0, "condition").item())], [])


@converts("Loop")
def _loop(node: Node) -> list[Value]:
    limit = node.constant(0, "trip count").item() if node.get(0) else None
    going = not node.get(1) or bool(node.constant(1, "condition").item())
    state = node.rest(2)
    history: list[list[Value]] = []
    while going and (limit is None or len(history) < limit):
        if len(history) == MOST_STEPS:
            raise Refused(f"it has more than the {MOST_STEPS} steps that are unrolled")
        condition, *results = node.run(node.attribute("body"), [known(len(history)), known(True), *state])
        state, outputs = results[: len(state)], results[len(state) :]
        history.append(outputs)
        if node.get(1):
            if condition.constant is None:
                raise Refused("when it stops is not known at build time", condition.sources)
            going = bool(condition.constant.item())
    node.ignore("body")
    return [*state, *(arrays.stack(steps, 0) for steps in zip(*history, strict=True))]


@converts("Scan")
def _scan(node: Node) -> list[Value]:
    if node.opset < 9:
        raise Refused("its form before opset 9 is not supported")
    count, inputs = node.attribute("num_scan_inputs"), node.rest()
    state, scanned = inputs[:-count], inputs[-count:]
    made = len(node.wanted) - len(state)
    in_axes, in_back = (node.attribute(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    out_axes, out_back = (
        node.attribute(f"scan_output_{name}", [0] * made) for name in ("axes", "directions")
    )
    (length,) = set(static([x.shape[axis] for x, axis in zip(scanned, in_axes, strict=True)], "its length"))
    history = []
    for step in unrolled(length):
        slices = [
            arrays.take(x, known(length - 1 - step if back else step), arrays.axis_of(axis, x.rank))
            for x, axis, back in zip(scanned, in_axes, in_back, strict=True)
        ]
        results = node.run(node.attribute("body"), [*state, *slices])
        state = results[: len(state)]
        history.append(results[len(state) :])
    outputs = zip(zip(*history, strict=True), out_axes, out_back, strict=True)
    return [*state, *(arrays.stack(steps[::-1] if back else steps, axis) for steps, axis, back in outputs)]
