"""Draft heads as they are published: a checkpoint's multi-token prediction (MTP) layer, or an EAGLE head.

Each is read as a decoder of its own, with a few more tensors, under the names of a causal language model.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import rename_source_key

from tvm_stack.artifact.manifest import HeadKind
from tvm_stack.checkpoints.checkpoint import LazyTensor
from tvm_stack.checkpoints.hub import Location
from tvm_stack.checkpoints.reading import config_fields, make_config, stored_tensors
from tvm_stack.errors import UnsupportedModelError

# Settings that change what a head computes, with the value that is followed.
_FOLLOWED = {
    "norm_output": False,
    "norm_before_fc": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
}
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class StoredHead:
    kind: HeadKind
    config: Any
    tensors: dict[str, LazyTensor]
    taps: tuple[int, ...]  # the model's layers whose inputs it reads; their count stands for the final norm
    norm_before_residual: bool = False


def mtp_tensors(spare: dict[str, LazyTensor], layers: int) -> dict[str, LazyTensor]:
    """Those of the tensors that the model lacks which are a head's. DeepSeek's is one more layer."""
    extra = any(re.search(rf"\blayers\.{layers}\.eh_proj\.", name) for name in spare)

    def belongs(name: str) -> bool:
        index = re.search(r"\blayers\.(\d+)\.", name)
        return bool(re.search(r"\bmtp[._]", name) or (extra and index and int(index[1]) >= layers))

    return {name: tensor for name, tensor in spare.items() if belongs(name)}


def read_mtp(model_config: Any, tensors: dict[str, LazyTensor]) -> StoredHead:
    """Takes the first MTP layer, which makes the later guesses too. Transformers knows their names."""
    config = copy.deepcopy(model_config.get_text_config(decoder=True))
    layers, config.num_mtp_layers = config.num_hidden_layers, 1
    for name, usual in (("layer_types", ["full_attention"]), ("mlp_layer_types", None)):
        if own := getattr(config, name, None):
            setattr(config, f"mtp_{name}", (getattr(config, f"mtp_{name}", None) or usual or own[-1:])[:1])
    renamings, named = get_checkpoint_conversion_mapping("MtpModel"), {}
    for key, tensor in tensors.items():
        key = key.replace("language_model.", "").replace(f"layers.{layers}.", "layers.0.mtp_block.")
        name = rename_source_key(key, renamings, [])[0]
        later, copied = re.match(r"layers\.[1-9]", name), re.search(r"embed_tokens|shared_head\.head", name)
        if not later and not copied:
            name = re.sub(r"^layers\.0\.", "", name)
            name = re.sub(r"^(mtp_block\.)?post_norm\.", "model.norm.", name)
            named[name.replace("mtp_block.", "model.layers.0.")] = tensor
    return StoredHead("mtp", config.get_mtp_config(), named, (layers,))


def read_eagle(location: Location, layers: int) -> StoredHead:
    """For a model with so many layers. It reads the layouts of EAGLE, SpecForge, ModelOpt and Speculators."""
    fields, tensors = config_fields(location), {}
    for key, tensor in stored_tensors(location).items():
        name = key.removeprefix("model.").replace("midlayer.", "layers.0.")
        tensors[re.sub(r"^(?=(layers|norm|embed_tokens)\.)", "model.", name)] = tensor
    tensors.pop("t2d", None)  # it says nothing that d2t does not
    if "fc.weight" not in tensors:
        raise UnsupportedModelError("it has no tensor fc.weight, so it is no EAGLE or EAGLE-3 head")
    config = make_config(location, fields.get("transformer_layer_config") or fields)
    if "model.layers.0.hidden_norm.weight" not in tensors:
        return StoredHead("eagle", config, tensors, (layers,))
    nested = fields.get("eagle_config") or {}
    for name, value in (fields | nested).items():
        if value != _FOLLOWED.get(name, value):
            raise UnsupportedModelError(f"its config.json sets {name} to {value!r:.40}")
    # Within eagle_config, the numbers are of the layers whose outputs it reads.
    taps = fields.get(_LAYER_IDS) or [index + 1 for index in nested.get(_LAYER_IDS) or ()]
    taps = taps or [2, layers // 2, layers - 3]
    if not all(0 <= index <= layers for index in taps):
        raise UnsupportedModelError(f"it reads the inputs of the layers {taps}, and the model has {layers}")
    return StoredHead("eagle3", config, tensors, tuple(taps), bool(fields.get("norm_before_residual")))
