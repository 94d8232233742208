"""Our functions behind Transformers' attention and experts interfaces. Each leaves one op in the trace."""

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tvm_stack.frontend.decoder.masks import CAUSAL, Mask, Window

IMPLEMENTATION = "tvm_stack_paged"
NO_MASK = "its attention has no mask"
_MAX_HEAD_DIM = 512  # kernels keep a tile of heads on the stack, or in shared memory
# Arguments of an attention function that do not change its result. The window is read from the mask.
_HARMLESS = {
    "position_ids",
    "use_cache",
    "sliding_window",
    "is_causal",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "logits_to_keep",
}


@dataclass(frozen=True)
class AttentionCall:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    mask: Mask | None
    softcap: float = 0.0
    problems: tuple[str, ...] = ()  # tracing goes on past them, so that one error can list them all
    slopes: tuple[float, ...] = ()  # ALiBi's, as in the Attention op
    window: Window = CAUSAL  # read off the mask once the trace is done
    cross: bool = False  # likewise, by where its keys come from
    biased: bool = False  # in place of sinks, the op has a bias of its scores, and then that bias's table
    buckets: tuple[int, ...] = ()  # the table's row for each distance


attention_calls: contextvars.ContextVar[list[AttentionCall]] = contextvars.ContextVar("attention_calls")

torch.library.define(
    "tvm_stack::attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor[] mask, int layer) -> Tensor",
)
torch.library.register_fake("tvm_stack::attention", lambda q, *_: q.new_empty(q.shape))
# x is [tokens, columns], or [tokens, k, columns] with a row for each choice. The result is [tokens, k, rows].
torch.library.define(
    "tvm_stack::grouped_linear",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor chosen, bool transposed) -> Tensor",
)
torch.library.register_fake(
    "tvm_stack::grouped_linear",
    lambda x, weight, bias, chosen, transposed: x.new_empty(*chosen.shape, weight.shape[1 + transposed]),
)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    problems = [
        f"its attention takes the option {name}"
        for name, option in options.items()
        if name not in _HARMLESS and option is not None and option is not False
    ]
    mask = attention_mask if isinstance(attention_mask, Mask) else None
    if mask is None:
        problems.append(NO_MASK if attention_mask is None else "its attention has a mask of its own")
    if position_bias is not None and s_aux is not None:
        problems.append("its attention has both sinks and a position bias")
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    softcap = float(softcap or 0)
    return attend(query, key, value, scale, mask, softcap, s_aux, bias=position_bias, problems=problems), None


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    mask: Mask | None = None,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    *,
    bias: torch.Tensor | None = None,
    slopes: Sequence[float] = (),
    window: Window = CAUSAL,
    problems: Sequence[str] = (),
) -> torch.Tensor:
    """Takes [1, heads, tokens, head_dim], and gives [1, tokens, heads, the values' head_dim]."""
    (batch, heads, tokens, key_dim), value_dim = query.shape, value.shape[-1]
    dim, problems = max(key_dim, value_dim), list(problems)
    if batch != 1 or key.shape[:3] != value.shape[:3] or key.shape[2] != tokens or heads % key.shape[1]:
        problems.append("its attention does not take one key and one value from each token")
        key = value = query
    if dim > _MAX_HEAD_DIM:
        problems.append(f"its head size is {dim}, over the limit of {_MAX_HEAD_DIM},")
    calls = attention_calls.get()
    fields = heads, key.shape[1], dim, scale, mask, softcap, tuple(problems), tuple(slopes), window
    calls.append(AttentionCall(*fields, biased=bias is not None))
    sinks = sinks if bias is None else bias
    rows = (_widened(x, dim).transpose(1, 2).flatten(0, 1).flatten(1) for x in (query, key, value))
    out = torch.ops.tvm_stack.attention(*rows, sinks, mask.tensors if mask else [], len(calls) - 1)
    out = out.view(batch, tokens, heads, dim)
    return out[..., :value_dim] if value_dim < dim else out


def _widened(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Keys and values share one head size in the pages. Zeros change neither a score nor a sum."""
    missing = dim - x.shape[-1]
    return torch.cat([x, x.new_zeros(*x.shape[:-1], missing)], dim=-1) if missing else x


def _experts(module: Any, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """Takes [tokens, hidden], and each token's experts and their shares as [tokens, k]."""

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return torch.ops.tvm_stack.grouped_linear(
            x, getattr(module, name), bias, chosen, module.is_transposed
        )

    inner = (
        module._apply_gate(project(x, "gate_up_proj"))
        if module.has_gate
        else module.act_fn(project(x, "up_proj"))
    )
    out = project(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out, chosen)
    return (out * shares[..., None]).sum(dim=1)


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, Mask)
ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts)
