"""A draft head's functions, beside the model's.

layers(tokens, positions) -> states, of which the last has the hidden states that the head reads
draft_input(rows of that state) -> the head's hidden states
draft_layers(next tokens, positions, hidden states) -> states, after writing the head's KV pages
draft_head(rows, *states) -> those rows' logits, and their next hidden states
draft_short(rows, *states) -> the same, for only the first tokens of a vocabulary that is in pieces
"""

from collections.abc import Sequence

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.entry_points import DRAFT_ENTRY_POINTS
from tvm_stack.compiler.passes.layout import named_module, split_step
from tvm_stack.errors import UnsupportedModelError
from tvm_stack.ir.calls import attention_layers, call_op, shape_of
from tvm_stack.ir.graph import Graph
from tvm_stack.ir.views import view_of
from tvm_stack.ops import Attention, Load, Norm


def with_draft_head(model: tvm.IRModule, head: tvm.IRModule, norms: Sequence[str]) -> tvm.IRModule:
    """Each module has a fused `main`. The head reads the inputs of the norms that have those weights."""
    graph = Graph(model["main"])
    taps = [_input_of_norm(graph, name) for name in norms]
    joined = taps[0] if len(taps) == 1 else graph.emit(relax.op.concat(taps, axis=1))
    layers, logits = split_step(graph, graph.result, graph.params, last=joined)

    graph, before = Graph(head["main"]), len(attention_layers(model))
    for var in graph.order:
        if match := graph.match_op(var, Attention):
            call = replace(match[1], layer=before + match[1].layer)
            graph.define(var, call_op(call, match[2], shape_of(var)))
    (*inputs, tapped), (*results, first) = graph.params, graph.result.fields
    draft_layers, draft_head = split_step(graph, relax.Tuple(results), inputs)

    result = relax.op.reshape(first, first.ty.shape)  # passes leave the op that gives the result alone
    draft_input = relax.utils.copy_with_new_vars(graph.function([tapped], result))
    return named_module(
        layers=layers, head=logits, draft_input=draft_input, draft_layers=draft_layers, draft_head=draft_head
    )


def with_shortlist(mod: tvm.IRModule) -> tvm.IRModule:
    """Adds `draft_short` to a module with a head, once its tables are cut."""
    if "draft_head" not in mod:
        return mod
    graph = Graph(mod["draft_head"])
    logits, hidden = graph.result.fields
    pieces = graph.match(view_of(graph, logits).source, "concat")
    result = relax.Tuple([pieces[0].fields[0] if pieces else logits, hidden])
    mod = mod.clone()
    mod.update(named_module(draft_short=relax.utils.copy_with_new_vars(graph.function(result=result))))
    return mod


def shortlist(mod: tvm.IRModule) -> int:
    """How many tokens `draft_short` has logits for."""
    return int(with_shortlist(mod)["draft_short"].ret_ty.fields[0].shape.values[1])


def without_draft_head(mod: tvm.IRModule) -> tvm.IRModule:
    names = [str(variable.name_hint) for variable in mod.get_global_vars()]
    return tvm.IRModule({name: mod[name] for name in names if name not in DRAFT_ENTRY_POINTS})


def _input_of_norm(graph: Graph, weight: str) -> relax.Var:
    for var in graph.order:
        if norm := graph.match_op(var, Norm):
            loads = (graph.match_op(each, Load) for each in graph.ancestors(relax.Tuple(norm[2][1:])))
            if any(load and load[1].weight and load[1].weight.name == weight for load in loads):
                return graph.resolve(norm[2][0])
    raise UnsupportedModelError(f"the model's graph has no norm with {weight}, whose input it reads")
