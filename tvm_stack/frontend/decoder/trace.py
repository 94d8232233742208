"""`torch.export` of one sequence of any length, with attention, recurrences and experts as our ops."""

import contextlib
import traceback
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tvm_stack.errors import UnsupportedModelError, first_line
from tvm_stack.frontend.decoder.context_length import (
    VARIES_WITH_LENGTH,
    context_within_tables,
    traced_context,
)
from tvm_stack.frontend.decoder.cross import find_cross_attention
from tvm_stack.frontend.decoder.dense_experts import replace_dense_experts
from tvm_stack.frontend.decoder.distance_bias import read_distance_biases
from tvm_stack.frontend.decoder.functionalize import simplify_masked_writes, without_writes
from tvm_stack.frontend.decoder.indexers import context_with_indexers, without_indexers
from tvm_stack.frontend.decoder.interfaces import IMPLEMENTATION, AttentionCall, attention_calls
from tvm_stack.frontend.decoder.masks import is_mask_misuse, window_of
from tvm_stack.frontend.decoder.recurrences import our_recurrences
from tvm_stack.frontend.decoder.running_counts import replace_running_counts
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.spelled_attention import replace_spelled_attention
from tvm_stack.frontend.quiet import quiet_export

_EXAMPLE_TOKENS = 11
# Transformers' names for the layers whose cache none of our ops keeps.
_COMPRESSING_LAYERS = ("compressed_sparse_attention", "heavily_compressed_attention")


class _Traced(torch.nn.Module):
    def __init__(self, source: SourceModel, rotary_inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.model, self._outputs, self._give = source.module, source.outputs, rotary_inputs.extend
        self._rows = source.rows

    def forward(
        self,
        tokens: torch.Tensor,
        lengths: torch.Tensor | None,
        states: list[torch.Tensor],
        media: dict[str, Any],
    ) -> list[torch.Tensor]:
        self._give([] if lengths is None else [lengths])
        if not self._rows:
            return self._outputs(tokens, states)
        with self._rows.applied(self.model, tokens, media) as text:
            return self._outputs(text, states)


def trace(source: SourceModel) -> tuple[torch.export.ExportedProgram, list[AttentionCall]]:
    """A program from tokens [n] and any states to the source's `outputs`, and its attention layers.

    If RoPE follows the length of the text, it also takes that length for each token, [n]. With
    `source.rows`, it takes their `examples` last.
    """
    _refuse_compressing_layers(config := source.config.get_text_config())
    source.max_context = context_with_indexers(config, source.max_context)
    if source.max_context < 3:
        raise UnsupportedModelError(
            "its configuration states no context length of 3 or more (max_position_embeddings)"
        )
    source.module.set_experts_implementation(IMPLEMENTATION)
    try:
        program, calls = _export_either_way(source)
    except Exception as error:  # the model's own code, under a tracer
        raise UnsupportedModelError(_explain(error, source.module)) from error
    source.max_context = context_within_tables(program, source.max_context)
    if source.modality:
        find_cross_attention(program, calls)
    read_distance_biases(program, calls, source.max_context)
    _read_masks(program, calls, source.max_context)
    simplify_masked_writes(program.graph)
    replace_spelled_attention(program, source.max_context)
    replace_running_counts(program.graph)
    replace_dense_experts(program)
    if not calls and not program.graph.find_nodes(
        op="call_function", target=torch.ops.tvm_stack.recurrent.default
    ):
        raise UnsupportedModelError(
            "it relates tokens in a way of its own, with no attention or recurrence that is known"
        )
    return program, _in_order(program, calls)


def _export_either_way(source: SourceModel) -> tuple[torch.export.ExportedProgram, list[AttentionCall]]:
    """A model that computes with its mask needs a real one, which it gets with its own attention."""
    try:
        return _export(source, IMPLEMENTATION)
    except Exception as error:
        if is_mask_misuse(error):
            with contextlib.suppress(Exception):  # the first error says more
                return _export(source, "eager")
        raise


def _export(source: SourceModel, attention: str) -> tuple[torch.export.ExportedProgram, list[AttentionCall]]:
    source.module.set_attn_implementation(attention)
    calls: list[AttentionCall] = []
    attention_calls.set(calls)
    tokens = torch.export.Dim("n", min=2, max=source.max_context)
    example = torch.zeros(min(_EXAMPLE_TOKENS, source.max_context), dtype=torch.int32)
    states = [torch.zeros(len(example), width) for width in source.state_widths]
    media = source.rows.examples(len(example)) if source.rows else {}
    inputs = example, example.clone() if source.rotary.rule else None, states, media
    shapes = tree_map_only(torch.Tensor, lambda _: {0: tokens}, inputs)
    with (
        torch.no_grad(),
        quiet_export(),
        source.rotary.tracing() as lengths,
        our_recurrences(source.module),
        without_indexers(source.module),
    ):
        program = torch.export.export(
            _Traced(source, lengths),
            inputs,
            dynamic_shapes=shapes,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        source.max_context = traced_context(program, source.max_context)
        return without_writes(program), calls


def _in_order(program: torch.export.ExportedProgram, calls: list[AttentionCall]) -> list[AttentionCall]:
    """Numbers the layers as they run, which is the order of their caches."""
    ordered = []
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.tvm_stack.attention.default):
        ordered.append(calls[node.args[5]])
        node.update_arg(5, len(ordered) - 1)
    return ordered


def _read_masks(program: torch.export.ExportedProgram, calls: list[AttentionCall], context: int) -> None:
    """Gives each call its window, after which the program no longer needs the mask's tensors."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.tvm_stack.attention.default):
        tensors, index = node.args[4:6]
        if mask := (call := calls[index]).mask:
            try:
                calls[index] = replace(call, window=window_of(mask, tuple(tensors), program, context))
                node.update_arg(4, [])
            except UnsupportedModelError as error:
                calls[index] = replace(call, problems=(*call.problems, str(error)))


def _refuse_compressing_layers(config: Any) -> None:
    """Tracing would find them too, but slowly, and it would name only their ops."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    found = [f"its {kind} layers compress their keys" for kind in _COMPRESSING_LAYERS if kind in kinds]
    if found:
        raise UnsupportedModelError(f"{' and '.join(found)}, which paged attention cannot reproduce")


def _explain(error: Exception, model: Any) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    owners = [
        names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    place = next((f" in {name}" for name in reversed(owners) if name), "")
    if isinstance(error, UnsupportedModelError):
        return f"{error}{place}"
    if is_mask_misuse(error):
        return f"it computes with the attention mask itself{place}"
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        return f"its control flow or its shapes depend on the data{place}"
    if "Constraints violated" in str(error):
        return VARIES_WITH_LENGTH
    return f"torch.export cannot trace it{place} ({type(error).__name__}: {first_line(error)})"
