"""What lowering gathers for one library: each kernel once, and each weight as parameters."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_stack.artifact.entry_points import CROSS
from tvm_stack.artifact.manifest import Parameter
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.ir.calls import OpCall, dtype_of, module_calls, parse_call, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.kernels.builder import kernel_type
from tvm_stack.ops import COUNTER_COUNT, COUNTERS, DETERMINISTIC, Chain, Load, Matrix, Op, Stack

Kernel = tuple[tvm.ir.GlobalVar, tirx.PrimFunc]
# Lowers (caller, call, inputs, the weight's arrays), or gives None for an op with the usual parameters.
Special = Callable[["Caller", OpCall, list[relax.Expr], list[relax.Var]], relax.Expr | None]


class KernelSet:
    def __init__(self, templates: TunedTemplates) -> None:
        self._templates = templates
        self._kernels: dict[Op, Kernel] = {}
        self._slots: dict[tuple[str, Matrix | None], range] = {}
        self.packs: dict[Matrix, str | None] = {}  # the name of each one's pack, if it has one
        self.functions: dict[str, tirx.PrimFunc] = {}  # kernels and packs, by name
        self.calls: list[tuple[Any, bool]] = []  # the op of each call, and whether it is in the head
        self.chains: dict[str, Chain] = {}  # by name; a later pass makes them of other kernels
        self.builder = relax.BlockBuilder()
        self.parameters: list[Parameter] = []

    @property
    def specs(self) -> dict[str, Any]:
        """Each kernel's op, by the kernel's name."""
        return {str(variable.name_hint): op for op, (variable, _) in self._kernels.items()} | self.chains

    def name_of(self, op: Op) -> str:
        return str(self._kernels[op][0].name_hint)

    def add_parameters(self, mod: tvm.IRModule) -> None:
        for names in (
            ("main", CROSS, "layers", "draft_input", "draft_layers"),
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
        caller = Caller(graph, deterministic)
        retyped: dict[relax.Var, relax.Var] = {}
        outputs: dict[relax.Var, list[relax.Expr]] = {}  # of the ops that have side outputs

        def define(var: relax.Var, value: relax.Expr) -> None:
            if dtype_of(var) in ("float32", "int32"):
                graph.define(var, value)
            else:  # quantized or narrowed activations, which only our ops read
                retyped[var] = graph.emit(value)

        for var in graph.order:
            if isinstance(item := graph.value(var), relax.TupleGetItem) and item.tuple_value in outputs:
                define(var, outputs[item.tuple_value][item.index])
            if not (parsed := parse_call(item)):
                continue
            call, inputs = parsed
            inputs = [retyped.get(x, x) if isinstance(x, relax.Var) else x for x in inputs]
            arrays = self._weight_arrays(graph, weights, call)
            args = [*inputs[:1], *arrays, *inputs[1:]]
            if isinstance(call.op, Load):
                define(var, arrays[0])
            elif call.op.side_outputs:
                made = caller.call(self.kernel(call.op), args, shape_of(inputs[0]))
                outputs[var] = made[-len(var.ty.fields) :]
            elif special and (value := special(caller, call, inputs, arrays)) is not None:
                define(var, value)
            else:
                define(var, caller.call(self.kernel(call.op), args, shape_of(var))[-1])

    def _weight_arrays(self, graph: Graph, weights: relax.Var, call: OpCall) -> list[relax.Var]:
        slots = self._slots[call.weight.name, getattr(call.op, "matrix", None)] if call.weight else []
        return [graph.emit(relax.TupleGetItem(weights, slot), "weight") for slot in slots]

    def kernel(self, op: Op) -> Kernel:
        if op not in self._kernels:
            function = self._templates.kernel(op)
            self._kernels[op] = self.builder.add_func(function, _name(op)), function
            self.functions[self.name_of(op)] = function
        return self._kernels[op]


class Caller:
    """Calls kernels in one function, and supplies what they take beside their ops' inputs."""

    def __init__(self, graph: Graph, deterministic: tirx.Var) -> None:
        self._graph = graph
        # Zeroed on each run, so that nothing depends on how the last one ended.
        counters = graph.emit(relax.op.zeros((COUNTER_COUNT,), "int32"), COUNTERS)
        self._supplied = {DETERMINISTIC: deterministic, COUNTERS: counters}

    def call(
        self, kernel: Kernel, args: list[relax.Expr], shape: list[Any], changed: int | None = None
    ) -> list[relax.Expr]:
        """Gives the argument that is `changed` in place, if any, and then all that the kernel writes.

        `shape` is that of `out`. The kernel decides a matrix's width, as quantized rows have a layout.
        """
        variable, function = kernel
        rest = function.params[len(args) :]
        args = [*args, *(self._supplied[param.name] for param in rest if param.name in self._supplied)]
        if len(args) == len(function.params):  # it writes nothing else
            assert changed is not None
            return [relax.call_tir_inplace(variable, args, [changed], args[changed].ty)]
        *others, out = (param.ty for param in function.params[len(args) :])
        types = [_with_rows(each, shape[0]) for each in others]
        if len(out.shape) == 2:
            types.append(relax.TensorType((shape[0], int(out.shape[1])), out.dtype))
        else:
            types.append(relax.TensorType(shape, out.dtype))
        if changed is not None:
            places, types = [changed, *[-1] * len(types)], [args[changed].ty, *types]
            made = self._graph.emit(relax.call_tir_inplace(variable, args, places, types))
        elif others:
            made = self._graph.emit(relax.call_tir(variable, args, types))
        else:
            return [relax.call_tir(variable, args, types[0])]
        return [relax.TupleGetItem(made, index) for index in range(len(types))]


def _with_rows(buffer: Any, rows: Any) -> relax.TensorType:
    sizes = [rows if isinstance(size, tirx.Var) else int(size) for size in buffer.shape]
    return relax.TensorType(sizes, buffer.dtype)


def _name(op: Op) -> str:
    """A kernel's name, such as linear_q4_5120x960_gated."""
    words = [op.name]
    if matrix := getattr(op, "matrix", None):
        rows = f"{matrix.count}x{matrix.one.rows}" if isinstance(matrix, Stack) else matrix.rows
        words += [matrix.format.name, f"{rows}x{matrix.columns}"]
        if matrix.paired:
            words.append("gated")
    words += [
        flag for flag in ("residual", "norm", "quantize", "window", "cross") if getattr(op, flag, False)
    ]
    return "_".join(words)
