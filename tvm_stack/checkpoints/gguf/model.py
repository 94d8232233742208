"""The Transformers checkpoint that a GGUF file was converted from.

The file names an architecture of llama.cpp and leaves much to it, so each needs an entry in `ARCHITECTURES`.
A setting or a tensor that its entry does not account for is refused.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tvm_stack.artifact.weights import HeadRows
from tvm_stack.checkpoints.checkpoint import ALL, LazyTensor, joined, rearranged
from tvm_stack.checkpoints.gguf.architectures import ARCHITECTURES, COMMON_NAMES, Names
from tvm_stack.checkpoints.gguf.file import GgufFile, GgufTensor
from tvm_stack.checkpoints.gguf.moves import keys_then_values
from tvm_stack.checkpoints.gguf.settings import ROPE_TENSORS, Fields, Settings, common_fields, refusal
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line


def gguf_config(file: GgufFile) -> Fields:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(f"{file.path} is a GGUF file of the type {kind!r}. Give the model's own.")
    if file.architecture not in ARCHITECTURES:
        raise refusal(file, f"the architecture {file.architecture!r} (it takes {', '.join(ARCHITECTURES)})")
    if "token_embd.weight" not in file.tensors:
        raise SourceError(f"{file.path} lacks the tensor token_embd.weight. Give a file that holds weights.")
    get = Settings(file)
    try:
        fields = common_fields(get)
        own = ARCHITECTURES[file.architecture].config(get, fields)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise SourceError(
            f"{file.path} has a setting of the wrong type or size ({first_line(error)}). Convert it again."
        ) from error
    get.refuse_unread(fields["head_dim"])
    return fields | own


def gguf_tensors(file: GgufFile) -> dict[str, LazyTensor]:
    fields, architecture = gguf_config(file), ARCHITECTURES[file.architecture]
    tensors: dict[str, LazyTensor] = {}
    for name, parts in _by_target(file, COMMON_NAMES | architecture.names).items():
        steps = [move for ending, move in architecture.moves.items() if re.search(f"({ending})$", name)]
        if "*" in name:
            tensors |= {name.replace("*", str(n)): parts[0].member(n) for n in range(parts[0].shape[0])}
        elif steps or len(parts) > 1:
            tensors[name] = _restored(file, fields, parts, steps)
        else:
            tensors[name] = parts[0]
    return tensors


def _by_target(file: GgufFile, names: Names) -> dict[str, list[GgufTensor]]:
    """The file's tensors under Transformers' names. Those that share one are in the order of `names`."""
    get, order = Settings(file), list(names)
    found: list[tuple[int, str, GgufTensor]] = []
    for key, stored in file.tensors.items():
        layer, role = match.groups() if (match := re.fullmatch(r"blk\.(\d+)\.(.+)", key)) else (None, key)
        if key in ROPE_TENSORS or (layer and get.layers <= int(layer) < get("block_count")):
            continue
        entry = role if role in names else re.sub(r"\.(weight|bias)$", "", role)
        if entry not in names or names[entry].startswith(("model.", "lm_head")) == bool(layer):
            raise refusal(file, f"the tensor {key}")
        name = (f"model.layers.{layer}." if layer else "") + names[entry] + role.removeprefix(entry)
        found.append((order.index(entry), name, stored))
    targets: dict[str, list[GgufTensor]] = {}
    for _, name, stored in sorted(found, key=lambda each: each[0]):
        targets.setdefault(name, []).append(stored)
    return targets


@dataclass(frozen=True)
class _KeysAndValues(LazyTensor):
    """The keys' blocks run down its columns, so only floats hold it whole. Each half keeps its own format."""

    whole: LazyTensor
    keys: LazyTensor  # [heads, columns, rows]
    values: LazyTensor  # [heads, rows, columns]

    @property
    def piecewise(self) -> bool:
        return False

    def read(self, rows: slice = ALL) -> torch.Tensor:
        return self.whole.read(rows)

    def heads(self, rows: HeadRows) -> LazyTensor:
        count, _, keys = self.keys.shape
        if rows == HeadRows(count, 0, keys):
            return rearranged(self.keys, lambda x: x.mT)
        return self.values if rows == HeadRows(count, keys, self.values.shape[1]) else super().heads(rows)


def _restored(
    file: GgufFile, fields: Fields, parts: list[GgufTensor], steps: list[Callable[..., torch.Tensor]]
) -> LazyTensor:
    def restore(*values: torch.Tensor) -> torch.Tensor:
        for step in steps:
            values = (step(fields, *values),)
        (result,) = values
        return result

    try:
        tensor = joined([*parts], restore, by_rows="_exps." in parts[0].key)
    except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        shapes = " and ".join(f"{part.key} of the shape {list(part.shape)}" for part in parts)
        raise SourceError(f"{file.path} has {shapes}, against its settings. Convert it again.") from error
    if keys_then_values in steps and len(parts) > 1 and tensor.encoding:
        return _KeysAndValues(tensor.file, tensor.key, tensor.shape, "F32", tensor, *parts)
    return tensor
