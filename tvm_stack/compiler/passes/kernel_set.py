"""What lowering gathers for one library: each kernel once, and each weight as parameters."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_stack.artifact.manifest import Parameter
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.ir.calls import OpCall, dtype_of, module_calls, parse_call, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.kernels.builder import kernel_type
from tvm_stack.ops import DETERMINISTIC, SCRATCH, Load, Matrix, Op, Stack

Kernel = tuple[tvm.ir.GlobalVar, tirx.PrimFunc]
# Lowers (variable, call, inputs, the weight's arrays), or gives None for an op with the usual parameters.
Special = Callable[[relax.Var, OpCall, list[relax.Expr], list[relax.Var]], relax.Expr | None]


class KernelSet:
    def __init__(self, templates: TunedTemplates) -> None:
        self._templates = templates
        self._kernels: dict[Op, Kernel] = {}
        self._slots: dict[tuple[str, Matrix | None], range] = {}
        self.packs: dict[Matrix, str | None] = {}  # the name of each one's pack, if it has one
        self.functions: dict[str, tirx.PrimFunc] = {}  # kernels and packs, by name
        self.calls: list[tuple[Any, bool]] = []  # the op of each call, and whether it is in the head
        self.builder = relax.BlockBuilder()
        self.parameters: list[Parameter] = []

    @property
    def specs(self) -> dict[str, Any]:
        """Each kernel's op, by the kernel's name."""
        return {str(variable.name_hint): op for op, (variable, _) in self._kernels.items()}

    def name_of(self, op: Op) -> str:
        return str(self._kernels[op][0].name_hint)

    def add_parameters(self, mod: tvm.IRModule) -> None:
        for names in (
            ("main", "layers", "draft_input", "draft_layers"),
            ("head", "draft_head", "draft_short"),
        ):
            for call in module_calls(mod, names):
                self.calls.append((call.op, "head" in names))
                self._add_parameter(call)

    def _add_parameter(self, call: OpCall) -> None:
        matrix = getattr(call.op, "matrix", None)
        if not call.weight or (call.weight.name, matrix) in self._slots:
            return
        if matrix and matrix not in self.packs:
            self.packs[matrix] = None
            if (function := self._templates.pack(matrix)) is not None:
                self.packs[matrix] = name = f"pack_{len(self.packs)}"
                self.builder.add_func(function.with_attr("global_symbol", name), name)
                self.functions[name] = function
        arrays = self._templates.matrix_arrays(matrix) if matrix else list(call.weight.arrays.values())
        start = sum(len(parameter.arrays) for parameter in self.parameters)
        self._slots[call.weight.name, matrix] = range(start, start + len(arrays))
        pack = self.packs[matrix] if matrix else None
        self.parameters.append(Parameter(call.weight.name, tuple(map(kernel_type, arrays)), pack))

    def weights_parameter(self) -> relax.Var:
        """The tuple of every parameter's arrays."""
        types = [relax.TensorType(a.shape, a.dtype) for p in self.parameters for a in p.arrays]
        return relax.Var("weights", relax.TupleType(types))

    def lower_calls(
        self, graph: Graph, weights: relax.Var, deterministic: tirx.Var, special: Special | None = None
    ) -> None:
        """Replaces each of our ops by a call of its kernel, or by what `special` gives for it."""
        retyped: dict[relax.Var, relax.Var] = {}
        for var in graph.order:
            if not (parsed := parse_call(graph.value(var))):
                continue
            call, inputs = parsed
            inputs = [retyped.get(x, x) if isinstance(x, relax.Var) else x for x in inputs]
            arrays = self._weight_arrays(graph, weights, call)
            if isinstance(call.op, Load):
                value = arrays[0]
            elif not special or (value := special(var, call, inputs, arrays)) is None:
                args = [inputs[0], *arrays, *inputs[1:]]
                value = call_kernel(graph, self.kernel(call.op), args, shape_of(var), deterministic)
            if dtype_of(var) in ("float32", "int32"):
                graph.define(var, value)
            else:  # quantized or narrowed activations, which only our ops read
                retyped[var] = graph.emit(value)

    def _weight_arrays(self, graph: Graph, weights: relax.Var, call: OpCall) -> list[relax.Var]:
        slots = self._slots[call.weight.name, getattr(call.op, "matrix", None)] if call.weight else []
        return [graph.emit(relax.TupleGetItem(weights, slot), "weight") for slot in slots]

    def kernel(self, op: Op) -> Kernel:
        if op not in self._kernels:
            function = self._templates.kernel(op)
            self._kernels[op] = self.builder.add_func(function, _name(op)), function
            self.functions[self.name_of(op)] = function
        return self._kernels[op]


def output_type(function: tirx.PrimFunc, shape: list[Any]) -> relax.TensorType:
    """A kernel whose output is a matrix decides its width, as quantized rows have a layout of their own."""
    out = function.params[-1].ty
    return relax.TensorType((shape[0], int(out.shape[1])) if len(out.shape) == 2 else shape, out.dtype)


def call_kernel(
    graph: Graph, kernel: Kernel, args: list[relax.Expr], shape: list[Any], deterministic: tirx.Var
) -> relax.Expr:
    variable, function = kernel
    params = {param.name: param for param in function.params}
    args, out = [*args, deterministic] if DETERMINISTIC in params else args, output_type(function, shape)
    if SCRATCH not in params:
        return relax.call_tir(variable, args, out)
    sizes = [shape[0] if isinstance(size, tirx.Var) else int(size) for size in params[SCRATCH].ty.shape]
    scratch = relax.TensorType(sizes, params[SCRATCH].ty.dtype)
    return relax.TupleGetItem(graph.emit(relax.call_tir(variable, args, [scratch, out])), 1)


def _name(op: Op) -> str:
    """A kernel's name, such as linear_q4_5120x960_gated."""
    words = [op.name]
    if matrix := getattr(op, "matrix", None):
        rows = f"{matrix.count}x{matrix.one.rows}" if isinstance(matrix, Stack) else matrix.rows
        words += [matrix.format.name, f"{rows}x{matrix.columns}"]
        if matrix.paired:
            words.append("gated")
    words += [flag for flag in ("residual", "quantize", "window") if getattr(op, flag, False)]
    return "_".join(words)
