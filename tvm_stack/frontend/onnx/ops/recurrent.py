"""RNN, GRU and LSTM, unrolled over a sequence of a fixed length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_stack.frontend.onnx import arrays
from tvm_stack.frontend.onnx.arithmetic import add, apply, clip, matmul, multiply, subtract, where
from tvm_stack.frontend.onnx.node import Node, converts
from tvm_stack.frontend.onnx.ops.control import unrolled
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.values import Value, known, require_within, static

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


@dataclass
class _Cell:
    """One direction of a recurrent op. A step takes the input's share of the gates, and the state."""

    node: Node
    weights: Value  # [hidden, gates * hidden]
    bias: Value
    peepholes: Value | None
    activations: Sequence[str]

    def activate(self, index: int, x: Value) -> Value:
        if (limit := self.node.attribute("clip", None)) and index < 2:
            x = clip(x, -limit, limit)
        name = self.activations[index].lower()
        if name not in ("relu", "sigmoid", "tanh"):
            raise Refused(f"its activation {self.activations[index]} is not supported")
        return apply("maximum", x, 0) if name == "relu" else apply(name, x)

    def gates(self, x: Value) -> list[Value]:
        hidden = self.weights.shape[0]
        return arrays.split(x, -1, [hidden] * static([x.shape[-1] // hidden])[0])

    def recur(self, state: Value) -> Value:
        return add(matmul(state, self.weights), self.bias)

    def rnn(self, x: Value, state: Sequence[Value]) -> list[Value]:
        return [self.activate(0, add(x, self.recur(state[0])))]

    def gru(self, x: Value, state: Sequence[Value]) -> list[Value]:
        (hidden,) = state
        given, recurred = self.gates(x), self.gates(self.recur(hidden))
        update, reset = (self.activate(0, add(given[gate], recurred[gate])) for gate in (0, 1))
        if self.node.attribute("linear_before_reset", 0):
            past = multiply(reset, recurred[2])
        else:
            past = add(matmul(multiply(reset, hidden), self.gates(self.weights)[2]), self.gates(self.bias)[2])
        fresh = self.activate(1, add(given[2], past))
        return [add(multiply(subtract(1, update), fresh), multiply(update, hidden))]

    def lstm(self, x: Value, state: Sequence[Value]) -> list[Value]:
        hidden, cell = state
        gates = self.gates(add(x, self.recur(hidden)))  # input, output, forget, cell

        def gate(index: int, seen: Value) -> Value:
            peep = multiply(seen, self.gates(self.peepholes)[index]) if self.peepholes else 0
            return self.activate(0, add(gates[index], peep))

        admit = gate(0, cell)
        forget = subtract(1, admit) if self.node.attribute("input_forget", 0) else gate(2, cell)
        cell = add(multiply(forget, cell), multiply(admit, self.activate(1, gates[3])))
        return [multiply(gate(1, cell), self.activate(2, cell)), cell]


@converts(*_DEFAULTS)
def _recurrent(node: Node) -> list[Value]:
    node.ignore("hidden_size", "output_sequence")
    batch_first, direction = node.attribute("layout", 0), node.attribute("direction", "forward")
    x = arrays.move_axis(node[0], 1, 0) if batch_first else node[0]
    (length,), batch = static(x.shape[:1], "its sequence's length"), x.shape[1]
    directions, width, hidden = static(node[2].shape)
    used = len(_DEFAULTS[node.op])
    activations = node.attribute("activations", _DEFAULTS[node.op] * directions)
    biases = node.get(3) or arrays.full([directions, 2 * width], 0, x.dtype)
    lengths, peepholes = node.get(4), node.get(7)
    if lengths:
        require_within(lengths, 0, length, "length")
    initial = [
        arrays.move_axis(given, batch_first, 0)
        if given
        else arrays.full([directions, batch, hidden], 0, x.dtype)
        for given in map(node.get, (5, 6) if node.op == "LSTM" else (5,))
    ]
    sequences, finals = [], []
    for index in range(directions):

        def own(table: Value, index: int = index) -> Value:
            return arrays.take(table, known(index), 0)

        input_bias, bias = arrays.split(own(biases), 0, [width, width])
        weights, recurrence = (arrays.transpose(own(node[place]), [1, 0]) for place in (1, 2))
        cell = _Cell(node, recurrence, bias, peepholes and own(peepholes), activations[index * used :])
        advance: Callable[[Value, Sequence[Value]], list[Value]] = getattr(cell, node.op.lower())
        projected, state, outputs = add(matmul(x, weights), input_bias), [*map(own, initial)], {}
        for step in unrolled(length)[:: -1 if index or direction == "reverse" else 1]:
            fresh = advance(arrays.take(projected, known(step), 0), state)
            running = apply("greater", arrays.unsqueeze(lengths, 1), step) if lengths else known(True)
            state = [where(running, new, old) for new, old in zip(fresh, state, strict=True)]
            outputs[step] = where(running, fresh[0], 0)
        sequences.append(arrays.stack([outputs[step] for step in range(length)], 0))
        started = apply("greater", arrays.unsqueeze(lengths, 1), 0) if lengths else known(True)
        finals.append([where(started, part, 0) for part in state])  # ONNX Runtime's state for no steps
    states = [arrays.stack(parts, batch_first) for parts in zip(*finals, strict=True)]
    return [arrays.move_axis(arrays.stack(sequences, 1), 2, 0 if batch_first else 2), *states]
