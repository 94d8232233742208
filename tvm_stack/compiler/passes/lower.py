"""Our ops become calls of a target's kernels; weights, the plan and the pools become parameters.

layers(tokens, positions, sequences, *block_tables, runs?, slots?, pools, weights) -> states
head(rows, *states, weights) -> logits
cross(a source's rows, positions, sequences, its block table, pools, weights), for an encoder-decoder

Layers with the same window share a block table. The tables are in the order of `group_windows`,
and then comes that of cross-attention.
Only a model with recurrent layers takes `runs` and `slots`. Their pools follow those of attention.
A draft head's `draft_layers` takes the same tables and pools, among which are its own.
On a GPU, both take one more argument: the integer `deterministic`, 0 or 1.
"""

import tvm
from tvm import relax, tirx

from tvm_stack.artifact.entry_points import CROSS, CROSS_WINDOW, group_windows
from tvm_stack.artifact.profiles import CpuProfile, Profile
from tvm_stack.compiler.passes.folding import writes_own_pages
from tvm_stack.compiler.passes.kernel_set import Caller, KernelSet
from tvm_stack.compiler.tuned.templates import TunedTemplates
from tvm_stack.formats import ArrayType
from tvm_stack.ir.calls import OpCall, attention_ops, module_calls, shape_of, step_inputs
from tvm_stack.ir.graph import Graph
from tvm_stack.ops import DETERMINISTIC, Attention, Op, Recurrent, WriteSource
from tvm_stack.runtime.step_size import MODEST_ROWS, MODEST_TOKENS

BLOCK_TABLE = "block_table"  # begins the name of each such parameter


def _planned_bounds(profile: Profile) -> dict[str, int]:
    """The tokens and rows for which the memory planner decides which tensors share a buffer.

    A GPU's buffers get their real sizes at load (see `compiler/step.py`). Sharing is decided for the step
    that is taken when memory is short, since that is where a poor fit would cost context.
    """
    tokens, rows = profile.max_step_tokens, profile.max_head_rows
    if isinstance(profile, CpuProfile):
        return {
            "layers": tokens,
            CROSS: tokens,
            "head": rows,
            "draft_input": tokens,
            "draft_layers": tokens,
            "draft_head": rows,
            "draft_short": rows,
        }
    tokens = min(tokens, MODEST_TOKENS)
    return {"layers": tokens, CROSS: tokens, "head": min(rows, MODEST_ROWS)}


def _window(op: Attention) -> int:
    """Names the group of its pages."""
    return op.window if writes_own_pages(op) else CROSS_WINDOW


class Lowering:
    """Once its pass has run, its attributes say what the runtime must supply."""

    def __init__(self, profile: Profile, templates: TunedTemplates) -> None:
        self._profile, self.kernels = profile, KernelSet(templates)
        self.pools: list[ArrayType] = []
        self.pool_windows: list[int] = []
        self.recurrent = 0  # layers
        self.inputs: list[str] = []  # as `step_inputs` names them
        self.switches_order = not isinstance(profile, CpuProfile)  # a CPU has only one order

    def as_pass(self) -> tvm.transform.Pass:
        return tvm.transform.module_pass(lambda mod, _: self._run(mod), opt_level=0, name="LowerOps")

    def _run(self, mod: tvm.IRModule) -> tvm.IRModule:
        calls, self.inputs = module_calls(mod), step_inputs(mod)
        self.kernels.add_parameters(mod)
        layers = attention_ops(mod).items()
        self.pools = [ArrayType((op.page_elements,), op.pool_dtype) for _, op in layers]
        self.pool_windows = [_window(op) for _, op in layers]
        self._pool_index = {layer: index for index, (layer, _) in enumerate(layers)}
        slots = sorted(
            (call.layer, call.op.state_elements) for call in calls if isinstance(call.op, Recurrent)
        )
        self._slot_index = {layer: index for index, (layer, _) in enumerate(slots, len(layers))}
        self.pools += [ArrayType((elements,), "float32") for _, elements in slots]
        self.recurrent = len(slots)
        for name, bound in _planned_bounds(self._profile).items():
            if name not in mod:
                continue
            attrs = {
                "global_symbol": name,
                "tir_var_upper_bound": {"n": bound},
                "relax.memory_plan_dynamic_func_output": True,
            }
            self.kernels.builder.add_func(self._lower(Graph(mod[name]), name).with_attr(attrs), name)
        return self.kernels.builder.get()

    def _lower(self, graph: Graph, name: str) -> relax.Function:
        weights = self.kernels.weights_parameter()
        batch, width, deterministic = (tirx.Var(name, "int64") for name in ("batch", "width", DETERMINISTIC))
        sequences = relax.Var("sequences", relax.TensorType(shape_of(graph.params[0])[:1], "int32"))
        named, written = {str(param.name): param for param in graph.params}, list[relax.Var]()
        tables, pages = {}, {}  # by window
        for index, window in enumerate(
            [*group_windows(self.pool_windows), *{CROSS_WINDOW} & {*self.pool_windows}]
        ):
            suffix = "" if not index else "_cross" if window == CROSS_WINDOW else f"_{window}"
            tables[window] = relax.Var(BLOCK_TABLE + suffix, relax.TensorType((batch, width), "int32"))
            pages[window] = tirx.Var("pages" + suffix, "int64")
        slot_plan = [
            relax.Var("runs", relax.TensorType((batch, 3), "int32")),
            relax.Var("slots", sequences.ty),
        ]
        counts = [
            *(pages[window] for window in self.pool_windows),
            *[tirx.Var("slot_count", "int64")] * self.recurrent,
        ]
        types = [
            relax.TensorType((count, *p.shape), p.dtype) for count, p in zip(counts, self.pools, strict=True)
        ]
        pools = relax.Var("pools", relax.TupleType(types))

        def with_state(
            caller: Caller, call: OpCall, inputs: list[relax.Expr], sinks: list[relax.Var]
        ) -> relax.Expr | None:
            def in_place(op: Op, args: list[relax.Expr], after: list[relax.Var]) -> list[relax.Expr]:
                """The kernel changes the last of `args`, a pool."""
                return caller.call(self.kernels.kernel(op), [*args, *after], shape_of(args[0]), len(args) - 1)

            if isinstance(call.op, Recurrent):
                pool = graph.emit(relax.TupleGetItem(pools, self._slot_index[call.layer]), "pool")
                return in_place(call.op, [*inputs, *slot_plan, pool], [])[-1]
            if not isinstance(call.op, Attention):
                return None
            pool = graph.emit(relax.TupleGetItem(pools, self._pool_index[call.layer]), "pool")
            plan = [graph.params[1], sequences, tables[_window(call.op)]]
            if isinstance(call.op, WriteSource):
                written.append(graph.emit(in_place(call.op, [*inputs, *plan, pool], [])[0]))
                return written[-1]
            ends = [named["cross_ends" if call.op.cross else "ends"]] if call.op.takes_ends else []
            if call.op.writes:
                return in_place(call.op, [*inputs, *plan, *ends, pool], sinks)[-1]
            queries = inputs[0]
            if not call.op.cross:  # reading the write's results orders the two kernels, and keeps it alive
                pool, queries = map(graph.emit, in_place(call.op.for_writing, [*inputs, *plan, pool], []))
            args = [queries, *plan, *ends, pool, *sinks]
            return caller.call(self.kernels.kernel(call.op), args, shape_of(queries))[-1]

        self.kernels.lower_calls(graph, weights, deterministic, with_state)
        plans = [sequences, *tables.values(), *(slot_plan if self.recurrent and name == "layers" else [])]
        inputs = [*graph.params, *plans, pools] if name in ("layers", "draft_layers") else graph.params
        if name == CROSS:
            inputs, graph.result = (
                [*graph.params, sequences, tables[CROSS_WINDOW], pools],
                relax.Tuple(written),
            )
        constants = [weights, deterministic] if self.switches_order else [weights]
        # The VM checks the shapes of inputs only; each kernel checks its own weights.
        return graph.function([*inputs, *constants]).with_attr("num_input", len(inputs))
