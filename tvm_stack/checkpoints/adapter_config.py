"""What a PEFT adapter_config.json asks for: what can be merged, where, and into which model."""

import math
import re
from pathlib import Path
from typing import Any

from tvm_stack.checkpoints.hub import hub_id_of, read_json
from tvm_stack.errors import SourceError, UnsupportedModelError

# Options that change what the adapter computes. Any other `use_*` or `*_config` is refused with them.
_UNMERGEABLE = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_HARMLESS = ("use_rslora", "use_dora", "runtime_config", "megatron_config", "eva_config", "loftq_config")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights
# The words of a repository's name that tell how a model is stored or who uploaded it, and not which it is.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])(meta|hf|unsloth|bnb|gguf|gptq|awq|quantized|dynamic|sharded|safetensors|nf4|[48]-?bits?"
    r"|(fp|bf|int)\d+|w\d+a\d+|g\d+|\d+g|actorder|i?q\d(_[a-z0-9]{1,3})+)(?![a-z0-9])"
)


def read_adapter_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    kind, start = str(config.get("peft_type")).upper(), config.get("init_lora_weights", True)
    uses = [
        name
        for name, value in config.items()
        if (value or (value == {} and name != "trainable_token_indices")) and name not in _HARMLESS
        if name in _UNMERGEABLE or name.startswith("use_") or name.endswith("_config")
    ]
    if start not in _PLAIN_STARTS:
        uses = [f"init_lora_weights={start}"]
    elif start is True:  # converted to plain LoRA, with the record of how it began
        uses = [name for name in uses if name not in ("corda_config", "lora_ga_config", "astra_config")]
    if kind != "LORA" or uses:
        raise UnsupportedModelError(
            f"{path} describes {f'LoRA with {uses[0]}' if kind == 'LORA' else f'a {kind} adapter'}, which "
            "cannot be merged here. If PEFT's `merge_and_unload` can, save its result and build that."
        )
    try:
        patterns = [config.get(name) or {} for name in ("rank_pattern", "alpha_pattern")]
        numbers = [config.get("r", 8), config.get("lora_alpha", 8)]
        numbers += [value for found in patterns for key, value in found.items() if re.compile(key)]
        if not all(math.isfinite(number) for number in numbers) or numbers[0] < 1:
            raise ValueError("out of range")
        is_target(config, "")
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise SourceError(f"{path} has a bad rank, alpha or pattern ({error}). Correct it.") from error
    return config


def is_target(config: dict[str, Any], module: str) -> bool:
    """Whether PEFT adapts the module of this name. It passes over the saved factors of any other."""

    def among(names: Any) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(module == name or module.endswith(f".{name}") for name in names)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if among(config.get("exclude_modules") or []) or (targets and not among(targets)):
        return False
    if layers in (None, []) or not targets or isinstance(targets, str) or module in targets:
        return True
    stacks = config.get("layers_pattern") or r"[^.]*"
    stack = stacks if isinstance(stacks, str) else "|".join(stacks)
    match = re.search(rf"(?:^|\.)(?:{stack})\.(?P<layer>\d+)\.", module)
    return bool(match and int(match["layer"]) in (layers if isinstance(layers, list) else [layers]))


def require_its_base(path: Path, model: str) -> None:
    """Compares Hub ids, if both have one. Another owner's copy, or a quantization, counts as the same."""
    stated = str(read_json(path).get("base_model_name_or_path") or "")
    base, given = hub_id_of(stated), hub_id_of(model)
    if base and given and _bare_name(base) != _bare_name(given):
        raise SourceError(
            f"The adapter {path.parent} was trained on {base}, and would not do the same for {given}. "
            f"Build {base}. To merge it all the same, set base_model_name_or_path to {given} in a copy of it."
        )


def _bare_name(repository: str) -> str:
    name = repository.lower().rpartition("/")[2]
    if name.endswith("-gguf"):  # such a repository is often named OWNER_MODEL-GGUF after its original
        name = re.sub(r"^[a-z-]+_", "", name)
    return re.sub(r"[^a-z0-9]", "", _PACKAGING.sub("", name))
