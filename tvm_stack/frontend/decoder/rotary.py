"""Rotary modules that look at the length of the text, as those of longrope and dynamic scaling do.

Transformers takes the largest position of a pass for that length. A step holds pieces of many texts, so
in our graph each token brings the length of its own.
"""

import bisect
import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tvm_stack.artifact.manifest import LengthRule
from tvm_stack.errors import UnsupportedModelError


class Rotary:
    """Takes over the forward pass of each such module of a model, and leaves the module's state alone."""

    def __init__(self, model: Any, context: int) -> None:
        self._stated: Sequence[int] | None = None
        self._modules = [
            _Module(name, module, context)
            for name, module in model.named_modules()
            if any(map(_follows_length, _kinds(module).values()))
        ]
        self._use(self._untraced)
        self.rule: LengthRule | None = None  # there is none if all texts within the context are rotated alike
        if thresholds := [length for each in self._modules for length in each.thresholds.values()]:
            gradual = len(set(thresholds)) > 1 or any(each.gradual for each in self._modules)
            self.rule = LengthRule(min(thresholds), gradual, _recomputes(model, min(thresholds)))

    @contextlib.contextmanager
    def in_texts_of(self, lengths: Sequence[int] | None) -> Iterator[None]:
        """Within it, each sequence of a batch is run as the start of a text with that many tokens."""
        self._stated = lengths
        try:
            yield
        finally:
            self._stated = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[torch.Tensor]]:
        """Within it, the modules can be traced. With a `rule`, put the lengths [tokens] in the given list."""
        lengths: list[torch.Tensor] = []
        fixed = {each: (each.fixed_at(2), each.fixed_at(each.context)) for each in self._modules}
        self._use(lambda each, *args, **kwargs: each.per_token(fixed[each], lengths, *args, **kwargs))
        try:
            yield lengths
        finally:
            self._use(self._untraced)

    def _use(self, forward: Any) -> None:
        for each in self._modules:
            each.module.forward = functools.partial(forward, each)

    def _untraced(self, each: "_Module", *args: Any, **kwargs: Any) -> Any:
        if self._stated is None:
            return each.fresh()(*args, **kwargs)
        rows = [each.at_length(length, *args, **kwargs) for length in self._stated]
        return tree_map(lambda *parts: torch.cat([part[:1] for part in parts]), *rows)


class _Module:
    """Its thresholds are found by calling it, since some modules have rules beside those of their config."""

    def __init__(self, name: str, module: Any, context: int) -> None:
        self.module, self.context = module, context
        self._moving = [layer for layer, kind in _kinds(module).items() if _follows_length(kind)]
        self.thresholds: dict[str | None, int] = {}  # by layer type, for those that move within the context
        self.gradual: set[str | None] = set()  # the layer types that keep moving beyond their threshold
        for layer in self._moving:
            try:
                self._probe(layer)
            except Exception as error:  # the model's own code
                raise UnsupportedModelError(
                    f"Transformers cannot apply the {_kinds(module)[layer]} RoPE scaling of {name} "
                    f"({type(error).__name__}: {error})."
                ) from error

    def fresh(self) -> Any:
        """A copy with Transformers' own forward pass, which keeps the frequencies of its last call."""
        made = copy.copy(self.module)
        made._buffers = copy.deepcopy(self.module._buffers)
        vars(made).pop("forward", None)
        return made

    def at_length(
        self, length: int, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Transformers' result for these positions, in a pass that also holds the text's last one."""
        last = torch.full_like(position_ids[..., :1], length - 1)
        result = self.fresh()(x, torch.cat([position_ids, last], dim=-1), *args, **kwargs)
        return tree_map(lambda part: part[:, :-1], result)

    def fixed_at(self, length: int) -> Any:
        """A copy that rotates any positions as those of a text of this length."""
        made, kinds = self.fresh(), _kinds(self.module) | dict.fromkeys(self._moving, "fixed")
        for layer in self._moving:
            made(torch.zeros(1), torch.tensor([[length - 1]]), *filter(None, [layer]))
        made.rope_type = kinds.get(None, kinds)
        forward = made.forward

        def fixed_forward(*args: Any, **kwargs: Any) -> Any:
            with _LastPosition(length - 1):
                return forward(*args, **kwargs)

        made.forward = fixed_forward
        return made

    def per_token(self, fixed: tuple[Any, Any], given: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        """`fixed` has the copies for the shortest and the longest text."""
        layer = args[2] if len(args) > 2 else kwargs.get("layer_type")
        short = fixed[0](*args, **kwargs)
        if layer not in self.thresholds:
            return short
        lengths, buffers = given[-1], {}
        if layer in self.gradual:  # its frequencies become [tokens, pairs]
            compute = ROPE_INIT_FUNCTIONS[_kinds(self.module)[layer]]
            frequencies, _ = compute(self.module.config, seq_len=lengths[:, None], layer_type=layer)
            buffers[f"{layer}_inv_freq" if layer else "inv_freq"] = frequencies
        long = torch.func.functional_call(fixed[1], buffers, args, kwargs)
        return tree_map(functools.partial(_choose, lengths > self.thresholds[layer]), long, short)

    def _probe(self, layer: str | None) -> None:
        def rotation(length: int) -> list[Any]:
            result = self.at_length(length, torch.zeros(1), torch.tensor([[1]]), *filter(None, [layer]))
            return [part.tolist() for part in tree_leaves(result)]

        first, last = rotation(2), rotation(max(self.context, 2))
        if first != last:
            changed = bisect.bisect(range(self.context), False, lo=2, key=lambda n: rotation(n) != first)
            self.thresholds[layer] = changed - 1
            if rotation(changed) != last:
                self.gradual.add(layer)


class _LastPosition(TorchFunctionMode):
    """Some rotary modules also take the largest position themselves."""

    def __init__(self, last: int) -> None:
        super().__init__()
        self._last = last

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        whole = function in (torch.max, torch.Tensor.max) and len(args) == 1 and not kwargs
        return self._last if whole and not args[0].is_floating_point() else function(*args, **(kwargs or {}))


def _kinds(module: Any) -> dict[str | None, str]:
    """Its kind of RoPE by layer type, or under None where all layers share one."""
    kinds = getattr(module, "rope_type", None)
    return kinds if isinstance(kinds, dict) else {None: str(kinds)}


def _follows_length(kind: str) -> bool:
    return "dynamic" in kind or kind == "longrope"


def _choose(is_long: torch.Tensor, long: torch.Tensor, short: torch.Tensor) -> torch.Tensor:
    """`is_long` is [tokens], and the others are [1, tokens, ...]."""
    if long.is_complex():
        return torch.view_as_complex(_choose(is_long, torch.view_as_real(long), torch.view_as_real(short)))
    return torch.where(is_long.view(1, -1, *[1] * (long.dim() - 2)), long, short)


def _recomputes(model: Any, threshold: int) -> bool:
    """Whether `generate` drops its cache when a text outgrows the threshold, as it does for Phi-3."""
    cache, keys = transformers.DynamicCache(), torch.zeros(1, 1, threshold, 1)
    cache.update(keys, keys, 0)
    try:
        inputs = model.prepare_inputs_for_generation(
            torch.zeros(1, threshold + 1, dtype=torch.long), cache=cache, next_sequence_length=1
        )
    except Exception:  # the model's own code cannot generate, so its pass over a whole text is the reference
        return True
    return not any(value is cache for value in inputs.values())
