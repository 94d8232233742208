"""Removing the reshapes that fusion leaves, and cutting the step in two."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tvm_stack.compiler.passes.cross import split_cross
from tvm_stack.ir.calls import token_axis, tokens_first
from tvm_stack.ir.graph import Graph, graph_pass
from tvm_stack.ir.views import movement, view_of
from tvm_stack.kernels.builder import OWN_KERNEL
from tvm_stack.ops import Attention, Recurrent


@graph_pass("FoldViews")
def fold_views(graph: Graph) -> None:
    for var in graph.order:
        if movement(graph, var) and tokens_first(var):
            view = view_of(graph, var)
            if view.whole and tokens_first(view.source):
                if tvm_ffi.structural_equal(view.source.ty, var.ty):
                    graph.define(var, view.source)
                else:
                    graph.define_reshaped(var, view.source)


@tvm.transform.module_pass(opt_level=0, name="SplitHead")
def split_head(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    """`layers(tokens, positions)` gives a tuple of states, and `head(rows, *states)` those rows' logits.

    The cut comes right after the last op with state: no later token needs what follows, so the last MLP
    too runs only for the rows asked for.
    """
    graph = Graph(mod["main"])
    cross = split_cross(graph)
    layers, head = split_step(graph, graph.result, graph.params)
    return named_module(layers=layers, head=head, **cross)


def split_step(
    graph: Graph, result: relax.Expr, inputs: Sequence[relax.Var], last: relax.Var | None = None
) -> tuple[relax.Function, relax.Function]:
    """The two functions of `split_head`. The value `last` is computed for all tokens, as the last state."""
    extra = [] if last is None else [last]
    mixers = [var for var in graph.order if graph.match_op(var, (Attention, Recurrent))]
    early = {var for var in graph.ancestors(relax.Tuple([*mixers, *extra])) if token_axis(var) is not None}
    early |= set(inputs)
    late = graph.ancestors(result, stop=lambda var: var in early)
    states = list(
        dict.fromkeys(x for var in late if var not in early for x in graph.operands(var) if x in early)
    )
    states = [*(state for state in states if state not in set(extra)), *extra]
    layers = relax.utils.copy_with_new_vars(graph.function(inputs, relax.Tuple(states)))

    rows, total = relax.Var("rows", graph.params[0].ty), tirx.Var("total", "int64")
    params = [rows]
    for state in states:
        axis, shape = token_axis(state), list(state.ty.shape.values)
        assert axis is not None
        shape[axis] = total
        params.append(relax.Var("state", relax.TensorType(shape, state.ty.dtype)))
        graph.define(state, relax.op.take(params[-1], rows, axis=axis, mode="clip"))
    return layers, relax.utils.copy_with_new_vars(graph.function(params, result))


def named_module(**functions: relax.Function) -> tvm.IRModule:
    return tvm.IRModule(
        {name: function.with_attr("global_symbol", name) for name, function in functions.items()}
    )


@tvm.transform.module_pass(opt_level=0, name="RewriteReshape")
def rewrite_reshape(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    """TVM's pass makes a view of a copy that only reshapes. It cannot read our kernels, so hide them."""
    own = {name: function for name, function in mod.functions.items() if OWN_KERNEL in function.attrs}
    empty = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", tirx.Evaluate(0)))
    hidden = mod.clone()
    hidden.update({name: function.with_body(empty) for name, function in own.items()})
    rewritten = relax.transform.RewriteDataflowReshape()(hidden)
    rewritten.update(own)
    return rewritten
