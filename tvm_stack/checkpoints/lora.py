"""Merging a PEFT LoRA adapter into the tensors of its base model, as they are read."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tvm_stack.checkpoints.adapter_config import is_target, read_adapter_config
from tvm_stack.checkpoints.checkpoint import FLOAT_TYPES, Computed, Encoding, LazyTensor, list_tensors, take
from tvm_stack.checkpoints.hub import ADAPTER_CONFIG
from tvm_stack.errors import SourceError, UnsupportedModelError

_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?")
_VOCABULARY = re.compile(r"\.(embed_tokens|lm_head|wte|embed_in|embed_out)(\.base_layer)?\.weight$")


class Adapter:
    def __init__(self, file: Path) -> None:
        self._file, self._config = file, read_adapter_config(file.parent / ADAPTER_CONFIG)
        self._factors: dict[str, dict[str, LazyTensor]] = {}  # keyed by module
        self._whole: dict[str, LazyTensor] = {}  # tensors that replace the base model's
        for key, tensor in list_tensors([file]).items():
            name = key.removeprefix("base_model.model.")
            if not (match := _FACTOR.fullmatch(name)):
                self._whole[name] = tensor
            elif switch := self._left_out_by(*match.groups()):
                raise SourceError(
                    f"{file} has the tensor {key}, but {switch} in its {ADAPTER_CONFIG} leaves that out. "
                    "Restore the config, or save the adapter again with PEFT."
                )
            else:
                self._factors.setdefault(match[1], {})[match[2]] = tensor
        if not self._factors and not self._whole:
            raise SourceError(f"{file} holds no tensors. Save the adapter again.")

    def _left_out_by(self, owner: str, factor: str) -> str | None:
        """The key of the config by which PEFT would pass over a saved tensor."""
        switch = {"magnitude_vector": "use_dora", "B.bias": "lora_bias"}.get(factor)
        if switch and not self._config.get(switch):
            return switch
        tied = self._config.get("ensure_weight_tying") and _VOCABULARY.search(f".{owner}.weight")
        if tied or is_target(self._config, owner):
            return None
        return "target_modules, exclude_modules or layers_to_transform"

    @property
    def vocabulary_size(self) -> int | None:
        """An adapter that added tokens brings whole embeddings."""
        return next((x.shape[0] for x in self._whole.values() if _VOCABULARY.search(x.key)), None)

    def merge_stored(self, module: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Merges the matrices that only the checkpoint has under the adapter's names, such as an expert's."""
        known, merged = module.state_dict(), dict(tensors)
        for owner in list(self._factors):
            if f"{owner}.weight" in tensors and not _name_in(module, known, f"{owner}.weight"):
                self._amend(merged, owner, owner, bool(self._config.get("fan_in_fan_out")))
        return merged

    def merge(self, module: Any, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Merges the matrices that `merge_stored` left, under the module's names."""
        known, merged = module.state_dict(), dict(tensors)
        ties: dict[int, list[str]] = {}
        for name, parameter in module.named_parameters(remove_duplicate=False):
            ties.setdefault(id(parameter), []).append(name)
        tied = {name: names for names in ties.values() for name in names}
        # Each name gets its own entry, since an adapter may change the head and not the embeddings.
        for name, names in tied.items():
            if present := [other for other in names if other in tensors]:
                merged.setdefault(name, tensors[present[0]])
        for key in sorted(self._whole, key=self._is_copy):
            name = _name_in(module, known, key.replace(".base_layer.", "."))
            if not name or self._whole[key].shape != tuple(known[name].shape):
                raise self._mismatch(f"its tensor {key} {list(self._whole[key].shape)} has no place there")
            names = [name] if self._is_copy(key) else tied.get(name, [name])
            merged.update(dict.fromkeys(names, self._whole[key]))
        adapted = set()
        for owner in list(self._factors):
            if not (name := _name_in(module, known, f"{owner}.weight")) or name not in merged:
                raise self._mismatch(f"it adapts {owner}, which that model lacks")
            adapted.add(layer := name.removesuffix(".weight"))
            self._amend(merged, owner, layer, isinstance(module.get_submodule(layer), Conv1D))
        self._check_depth(module, adapted)
        return merged

    def _is_copy(self, name: str) -> bool:
        """PEFT trains a copy of each of `modules_to_save`, which cuts its ties."""
        saved = self._config.get("modules_to_save") or []
        return not self._config.get("ensure_weight_tying") and name.rpartition(".")[0].endswith(tuple(saved))

    def _amend(self, tensors: dict[str, LazyTensor], owner: str, layer: str, transposed: bool) -> None:
        factors, base = self._factors.pop(owner), tensors[f"{layer}.weight"]
        embedding = "embedding_A" in factors
        names = ["embedding_A", "embedding_B"] if embedding else ["A.weight", "B.weight"]
        if self._config.get("use_dora"):
            names.append("magnitude_vector")
        if missing := [name for name in names if name not in factors]:
            raise SourceError(f"{self._file} lacks {owner}.lora_{missing[0]}. Save the adapter again.")
        down, up, magnitude = factors[names[0]], factors[names[1]], factors.get("magnitude_vector")
        transposed |= embedding
        rank, alpha = (
            self._setting(owner, "r", "rank_pattern"),
            self._setting(owner, "lora_alpha", "alpha_pattern"),
        )
        outputs, inputs = base.shape[:: -1 if transposed else 1] if len(base.shape) == 2 else (0, 0)
        if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise self._mismatch(
                f"{owner} is {list(base.shape)} there, and its factors of rank {rank} "
                f"are {list(up.shape)} and {list(down.shape)}"
            )
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def values(rows: slice) -> torch.Tensor:
            a, b = down.read().float(), up.read().float() * scale
            if transposed:
                if not magnitude:
                    return base.read(rows).float() + take(a.T, rows) @ b.T
                return take(_with_lengths(base.read().float().T + b @ a, magnitude.read()).T, rows)
            total = base.read(rows).float() + take(b, rows) @ a
            return _with_lengths(total, magnitude.read(rows)) if magnitude else total

        tensors[f"{layer}.weight"] = Computed(
            base.file,
            base.key,
            base.shape,
            "F32" if base.dtype in FLOAT_TYPES else base.dtype,
            values,
            by_rows=base.piecewise and not (transposed and magnitude),
            encoding=base.encoding and Encoding(f"{base.encoding.name} with an adapter"),
        )
        if extra := factors.get("B.bias"):
            if not (bias := tensors.get(f"{layer}.bias")):
                raise UnsupportedModelError(
                    f"{self._file} gives {owner} a bias (lora_bias), and the model has none to merge it into."
                )
            tensors[f"{layer}.bias"] = Computed(
                bias.file,
                bias.key,
                bias.shape,
                "F32",
                lambda rows: bias.read(rows).float() + extra.read(rows).float() * scale,
            )

    def _setting(self, owner: str, name: str, patterns: str) -> Any:
        for pattern, value in (self._config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", owner):
                return value
        return self._config.get(name, 8)

    def _check_depth(self, module: Any, adapted: set[str]) -> None:
        """The shapes agree. A deeper model of the same width shows by layers that the adapter missed."""
        targets = self._config.get("target_modules")
        partial = self._config.get("layers_to_transform") is not None or self._config.get("exclude_modules")
        if isinstance(targets, list) and not partial:
            kinds, ends = {re.sub(r"\d+", "", name) for name in adapted}, tuple(f".{t}" for t in targets)
            for name, _ in module.named_modules():
                if name not in adapted and re.sub(r"\d+", "", name) in kinds and name.endswith(ends):
                    raise self._mismatch(f"it targets {name}, but has no weights for it")

    def _mismatch(self, reason: str) -> SourceError:
        base = self._config.get("base_model_name_or_path") or "another model"
        return SourceError(
            f"The adapter {self._file.parent} does not fit this base model: {reason}. It was made for {base}."
        )


def _with_lengths(matrix: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """DoRA learns the length of each output's weights apart from their direction."""
    return matrix * (lengths.float() / matrix.norm(dim=1))[:, None]


def _name_in(module: Any, known: dict[str, Any], name: str) -> str | None:
    """An adapter may have been trained on the model without its head."""
    return next((full for full in (name, f"{module.base_model_prefix}.{name}") if full in known), None)
