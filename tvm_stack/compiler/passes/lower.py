"""Our ops become calls of a target's kernels; weights, the plan and the pools become parameters.

layers(tokens, positions, sequences, block_table, pools, weights) -> states
head(rows, *states, weights) -> logits

Where `Lowering.switches_order` is true, both take one more argument: the integer `deterministic`, 0 or 1.
"""

from typing import Any

import tvm
from msgspec.structs import replace
from tvm import relax, tirx

from tvm_stack.artifact.manifest import Parameter
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.compiler.calls import OpCall, module_calls, parse_call, shape_of
from tvm_stack.compiler.graph import Graph
from tvm_stack.kernels.builder import DETERMINISTIC, SCRATCH, kernel_type
from tvm_stack.kernels.ops import Attention, Embed, Linear, Load, Matrix, Narrow, Norm, Quantize
from tvm_stack.kernels.templates import Templates
from tvm_stack.profiles import CpuProfile, Profile

_TEMPLATES = {Embed: "embed", Norm: "norm", Quantize: "quantize", Narrow: "narrow", Linear: "linear"}


class Lowering:
    """Once its pass has run, `parameters` and `pools` say what the runtime must supply."""

    def __init__(self, profile: Profile, templates: Templates) -> None:
        self._profile, self._templates = profile, templates
        self._kernels: dict[tuple[str, Any], tuple[tvm.ir.GlobalVar, tirx.PrimFunc]] = {}
        self._slots: dict[tuple[str, Matrix | None], range] = {}
        self._packs: dict[Matrix, str | None] = {}
        self._builder = relax.BlockBuilder()
        self.parameters: list[Parameter] = []
        self.pools: list[ArrayType] = []
        self.switches_order = not isinstance(profile, CpuProfile)  # a CPU has only one order

    @property
    def specs(self) -> dict[str, Any]:
        """Each kernel's op, by the kernel's name."""
        return {str(variable.name_hint): op for (_, op), (variable, _) in self._kernels.items()}

    def as_pass(self) -> tvm.transform.Pass:
        return tvm.transform.module_pass(lambda mod, _: self._run(mod), opt_level=0, name="LowerOps")

    def _run(self, mod: tvm.IRModule) -> tvm.IRModule:
        calls = module_calls(mod)
        for call in calls:
            self._add_parameter(call)
        layers = sorted((call.layer, call.op) for call in calls if isinstance(call.op, Attention))
        self.pools = [ArrayType((op.page_elements,), op.kv_dtype) for _, op in layers]
        self._pool_index = {layer: index for index, (layer, _) in enumerate(layers)}
        for name, bound in (("layers", self._profile.max_step_tokens), ("head", self._profile.max_head_rows)):
            attrs = {
                "global_symbol": name,
                "tir_var_upper_bound": {"n": bound},
                "relax.memory_plan_dynamic_func_output": True,
            }
            self._builder.add_func(
                self._lower(Graph(mod[name]), paged=name == "layers").with_attr(attrs), name
            )
        return self._builder.get()

    def _add_parameter(self, call: OpCall) -> None:
        matrix = getattr(call.op, "matrix", None)
        if not call.weight or (call.weight.name, matrix) in self._slots:
            return
        if matrix and matrix not in self._packs:
            self._packs[matrix] = None
            if (function := self._templates.pack(matrix)) is not None:
                self._packs[matrix] = name = f"pack_{len(self._packs)}"
                self._builder.add_func(function.with_attr("global_symbol", name), name)
        arrays = self._templates.matrix_arrays(matrix) if matrix else list(call.weight.arrays.values())
        start = sum(len(parameter.arrays) for parameter in self.parameters)
        self._slots[call.weight.name, matrix] = range(start, start + len(arrays))
        pack = self._packs[matrix] if matrix else None
        self.parameters.append(Parameter(call.weight.name, tuple(map(kernel_type, arrays)), pack))

    def _lower(self, graph: Graph, paged: bool) -> relax.Function:
        types = [
            relax.TensorType(a.shape, a.dtype) for parameter in self.parameters for a in parameter.arrays
        ]
        weights = relax.Var("weights", relax.TupleType(types))
        batch, width, pages, deterministic = (
            tirx.Var(name, "int64") for name in ("batch", "width", "pages", DETERMINISTIC)
        )
        sequences = relax.Var("sequences", graph.params[0].ty)
        block_table = relax.Var("block_table", relax.TensorType((batch, width), "int32"))
        pools = relax.Var(
            "pools", relax.TupleType([relax.TensorType((pages, *p.shape), p.dtype) for p in self.pools])
        )
        retyped: dict[relax.Var, relax.Var] = {}
        for var in graph.order:
            if not (parsed := parse_call(graph.value(var))):
                continue
            call, inputs = (
                parsed[0],
                [retyped.get(x, x) if isinstance(x, relax.Var) else x for x in parsed[1]],
            )
            slots = self._slots[call.weight.name, getattr(call.op, "matrix", None)] if call.weight else []
            arrays = [graph.emit(relax.TupleGetItem(weights, slot), "weight") for slot in slots]
            if isinstance(call.op, Load):
                graph.define(var, arrays[0])
                continue
            if isinstance(call.op, Attention):
                pool = graph.emit(relax.TupleGetItem(pools, self._pool_index[call.layer]), "pool")
                plan = [graph.params[1], sequences, block_table]
                template, args = "attention", self._write_pages(graph, call.op, inputs, plan, pool)
            else:
                template, args = _TEMPLATES[type(call.op)], [inputs[0], *arrays, *inputs[1:]]
            value = _call(graph, *self._kernel(template, call.op), args, shape_of(var)[0], deterministic)
            if var.ty.dtype.dtype == "float32":
                graph.define(var, value)
            else:  # quantized or narrowed activations, which only our ops read
                retyped[var] = graph.emit(value)
        inputs = [*graph.params, sequences, block_table, pools] if paged else graph.params
        # The VM checks the shapes of inputs only; each kernel checks its own weights.
        return graph.function([*inputs, weights, *[deterministic] * self.switches_order]).with_attr(
            "num_input", len(inputs)
        )

    def _write_pages(
        self, graph: Graph, op: Attention, inputs: list[relax.Expr], plan: list[relax.Var], pool: relax.Var
    ) -> list[relax.Expr]:
        """Attention's arguments. Reading the write's results orders the two, and keeps the write alive."""
        write, function = self._kernel("write_pages", replace(op, window=0, out_dtype="float32"))
        args, out = [*inputs, *plan, pool], _output_type(function, shape_of(inputs[0])[0])
        written = graph.emit(relax.call_tir_inplace(write, args, [len(args) - 1, -1], [pool.ty, out]))
        pool, queries = (graph.emit(relax.TupleGetItem(written, index)) for index in (0, 1))
        return [queries, *plan, pool]

    def _kernel(self, template: str, op: Any) -> tuple[tvm.ir.GlobalVar, tirx.PrimFunc]:
        if (template, op) not in self._kernels:
            function = getattr(self._templates, template)(op)
            self._kernels[template, op] = (
                self._builder.add_func(function, _kernel_name(template, op)),
                function,
            )
        return self._kernels[template, op]


def _output_type(function: tirx.PrimFunc, rows: Any) -> relax.TensorType:
    out = function.params[-1].ty
    return relax.TensorType((rows, int(out.shape[1])), out.dtype)


def _call(
    graph: Graph,
    kernel: tvm.ir.GlobalVar,
    function: tirx.PrimFunc,
    args: list[relax.Expr],
    rows: Any,
    deterministic: tirx.Var,
) -> relax.Expr:
    params = {param.name: param for param in function.params}
    args, out = [*args, *[deterministic] * (DETERMINISTIC in params)], _output_type(function, rows)
    if SCRATCH not in params:
        return relax.call_tir(kernel, args, out)
    scratch = relax.TensorType([int(size) for size in params[SCRATCH].ty.shape], params[SCRATCH].ty.dtype)
    return relax.TupleGetItem(graph.emit(relax.call_tir(kernel, args, [scratch, out])), 1)


def _kernel_name(template: str, op: Any) -> str:
    """Such as linear_q4_5120x960_gated."""
    words = [template]
    if matrix := getattr(op, "matrix", None):
        words += [matrix.format.name, f"{matrix.rows}x{matrix.columns}", *["gated"] * matrix.paired]
    words += [flag for flag in ("residual", "quantize", "window") if getattr(op, flag, False)]
    return "_".join(words)
