"""Our ops in place of the functions by which Transformers convolves or scans over tokens.

Its models each have their own copy of these functions, under the same names.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import msgspec
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.activations import ACT2FN

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.ops import CausalConv, DeltaRule, Heads, Recurrent, Scan, SelectiveScan

_LARGEST_KEY = 1024  # a kernel keeps a head's key on the stack, or in registers

# The inputs are the op's `sources`, and the spec is its JSON.
torch.library.define("tvm_stack::recurrent", "(Tensor[] inputs, str spec, int width) -> Tensor")
torch.library.register_fake(
    "tvm_stack::recurrent", lambda inputs, _, width: inputs[0].new_empty(inputs[0].shape[0], width)
)


@contextlib.contextmanager
def our_recurrences(model: torch.nn.Module) -> Iterator[None]:
    """Within it, the model can be traced but not run."""
    files = {sys.modules[kind.__module__] for module in model.modules() for kind in type(module).__mro__}
    found = [(file, name) for file in files for name in _REPLACEMENTS if name in vars(file)]
    with contextlib.ExitStack() as stack:
        for file, name in found:
            stack.enter_context(mock.patch.object(file, name, _REPLACEMENTS[name]))
        if found:
            stack.enter_context(_WholeSplits())
        yield


class _WholeSplits(TorchFunctionMode):
    """A mixer splits off the last tokens, whose states a cache wants. Without a cache there are none."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor_split and isinstance(args[1], list) and kwargs and len(args[1]) == 1:
            x, cut, axis = args[0], args[1][0], kwargs["dim"]
            if torch.fx.experimental.symbolic_shapes.statically_known_true(cut == x.shape[axis]):
                return x, x.narrow(axis, 0, 0)
        return function(*args, **(kwargs or {}))


def _call(op: Recurrent, *inputs: Tensor) -> Tensor:
    """The inputs that have tokens begin with the axes [1, tokens]. Gives [1, tokens, width]."""
    pairs = list(zip(inputs, op.sources.values(), strict=True))
    if any(x.shape[0] != 1 for x, shape in pairs if shape[0] is None):
        raise UnsupportedModelError("a recurrence takes several sequences for each text")
    flat = [x.float().flatten() if shape[0] else x.float().flatten(0, 1).flatten(1) for x, shape in pairs]
    if any(x.shape[-1] != shape[-1] for x, (_, shape) in zip(flat, pairs, strict=True)):
        raise UnsupportedModelError(f"the inputs of its {op.name} have shapes of their own")
    return torch.ops.tvm_stack.recurrent(flat, msgspec.json.encode(op).decode(), op.out_width)[None]


def _scan(kind: type[Scan], *inputs: Tensor, **options: Any) -> Tensor:
    """Q, K and V are [1, tokens, heads, size], as is the result."""
    q, k, v = (Heads(x.shape[2], math.prod(x.shape[2:]), 0, x.shape[3]) for x in inputs[:3])
    if q != k or v.count % k.count:
        raise UnsupportedModelError("a recurrence's heads do not share their keys evenly")
    if k.stride > _LARGEST_KEY:
        raise UnsupportedModelError(f"a recurrence has keys of {k.stride}, over the limit of {_LARGEST_KEY}")
    return _call(kind(q, k, v, k.stride, v.stride, **options), *inputs).view(inputs[2].shape)


def _causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    """Takes and gives [1, channels, tokens]."""
    (channels, taps), silu = weight.shape, activation in ("silu", "swish")
    if taps == 1:  # it sees no other token
        x, silu = x * weight if bias is None else x * weight + bias[:, None], False
    else:
        op = CausalConv(Heads(1, channels, 0, channels), channels, taps, dilation, bias is not None, silu)
        x = _call(op, x.transpose(1, 2), weight, *([] if bias is None else [bias])).transpose(1, 2)
    return x if silu or activation is None else ACT2FN[activation](x)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    initial_state: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    _refuse_initial(initial_state)
    options = {"normalize": use_qk_l2norm_in_kernel, "scale": key.shape[3] ** -0.5}
    return _scan(DeltaRule, query, key, value, beta, g, per_channel=g.dim() == 4, **options), None


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: Tensor | None = None,
    **_: object,
) -> Tensor:
    """`x` is [1, tokens, heads, size], as is the result."""
    _refuse_initial(initial_states)
    out = _scan(SelectiveScan, C, B, x, _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit), A)
    return out if D is None else out + D[:, None] * x


def _mamba1(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: object,
) -> Tensor:
    """All but A and D are [1, channels, tokens], as is the result."""
    x, dt, B, C = (each.transpose(1, 2) for each in (x, dt, B, C))
    heads = (each[:, :, None] for each in (C, B, x))
    dt = _time_step(dt, delta_bias, delta_softplus)
    out = _scan(SelectiveScan, *heads, dt, A.T, per_channel=True).flatten(2)
    out = out if D is None else out + D * x
    return (out if z is None else out * functional.silu(z.transpose(1, 2))).transpose(1, 2)


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _refuse_initial(state: Tensor | None) -> None:
    if state is not None:
        raise UnsupportedModelError("a recurrence starts from a state other than zeros")


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
    "apply_mask_to_padding_states": lambda states, _: states,  # a step has no padding
}
