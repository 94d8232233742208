"""A checkpoint's tensors under the module's names, by Transformers' own renamings and converters."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tvm_stack.checkpoints.checkpoint import ALL, Computed, LazyTensor, common_dtype, common_encoding, take
from tvm_stack.errors import SourceError


@dataclass(frozen=True)
class _Conversion:
    rule: Any  # a WeightConverter
    name: str  # the name of its first result
    module: Any
    inputs: dict[str, list[LazyTensor]]  # keyed by the rule's source pattern

    @property
    def stacks(self) -> bool:
        """Whether index i of the result comes from the i-th tensor of each pattern alone, as for experts."""
        first, *rest = self.rule.operations
        joins = all(type(op) is Concatenate and op.dim > 0 for op in rest)
        return type(first) is MergeModulelist and first.dim == 0 and joins

    def run(
        self, read: Callable[[LazyTensor], torch.Tensor], members: slice = ALL
    ) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(self.rule)  # it collects its inputs in itself
        for pattern, tensors in self.inputs.items():
            for tensor in tensors[members]:
                rule.add_tensor(self.name, tensor.key, pattern, read(tensor))
        results = rule.convert(self.name, model=self.module, config=self.module.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def read(self, name: str, factor: str | None, rows: slice) -> torch.Tensor:
        members, rest = (rows, ALL) if self.stacks else (ALL, rows)
        return take(self.run(lambda x: (x.factor(factor) if factor else x).read(), members)[name], rest)


def as_module_names(module: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Renames and converts tensors as `from_pretrained` would. Nothing is read yet."""
    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, prefix = module.state_dict(), module.base_model_prefix
    named: dict[str, LazyTensor] = {}
    conversions: dict[str, _Conversion] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if pattern is None or name not in known:
            named[name if pattern is None else key] = tensors[key]
        else:
            conversion = conversions.setdefault(name, _Conversion(by_pattern[pattern], name, module, {}))
            conversion.inputs.setdefault(pattern, []).append(tensors[key])
    for conversion in conversions.values():
        named.update(_results(conversion))
    return named


def _results(conversion: _Conversion) -> dict[str, LazyTensor]:
    inputs = [tensor for tensors in conversion.inputs.values() for tensor in tensors]
    first = inputs[0]
    key = first.key if len(inputs) == 1 else f"{first.key} (merged with {len(inputs) - 1} more)"

    def shaped(tensor: LazyTensor) -> torch.Tensor:
        return torch.empty(tensor.shape, device="meta")

    try:
        results = conversion.run(shaped)
    except Exception as error:  # each operation checks its inputs in its own way
        raise SourceError(
            f"Transformers cannot make {conversion.name} from the tensor {key} in {first.file} ({error}). "
            "Check that no tensor is missing, and that config.json belongs with these weights."
        ) from error
    return {
        name: Computed(
            first.file,
            key,
            tuple(value.shape),
            common_dtype(inputs),
            partial(conversion.read, name, None),
            partial(conversion.read, name),
            conversion.stacks,
            encoding=common_encoding(inputs),
        )
        for name, value in results.items()
    }
