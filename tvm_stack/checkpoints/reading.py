"""Any kind of checkpoint as a Transformers config, and as lazy tensors under its module's names."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D

from tvm_stack.checkpoints.adapter_config import require_its_base
from tvm_stack.checkpoints.checkpoint import LazyTensor, list_tensors, rearranged
from tvm_stack.checkpoints.conversions import as_module_names
from tvm_stack.checkpoints.gguf.file import open_gguf
from tvm_stack.checkpoints.gguf.model import gguf_config, gguf_tensors
from tvm_stack.checkpoints.hub import (
    ADAPTER_CONFIG,
    GENERATION_CODE,
    Location,
    quantization_of,
    read_json,
    weight_files,
)
from tvm_stack.checkpoints.lora import Adapter
from tvm_stack.checkpoints.quantized.methods import unpacker
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.support.full_disk import FullDiskError
from tvm_stack.support.scratch import scratch_folder

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def config_fields(location: Location) -> dict[str, Any]:
    """The fields that config.json would have if the checkpoint held plain floats."""
    if location.gguf:
        fields = gguf_config(open_gguf(location.gguf))
    else:
        fields = read_json(location.folder / "config.json")
    text = fields["text_config"] if isinstance(fields.get("text_config"), dict) else fields
    for key in _QUANTIZATION_KEYS:
        fields.pop(key, None)
        text.pop(key, None)
    if location.adapter:
        if location.adapter.parent != location.folder:
            require_its_base(location.adapter.parent / ADAPTER_CONFIG, location.source.model)
        if size := Adapter(location.adapter).vocabulary_size:
            text["vocab_size"] = size
    if location.options.trust_remote_code and (code := location.folder / GENERATION_CODE).is_file():
        raise UnsupportedModelError(
            f"{code} would take the place of Transformers' way of generating, and the engine cannot run it. "
            "Build without --trust-remote-code, or from a copy of the checkpoint without that file."
        )
    return fields


def make_config(location: Location, fields: dict[str, Any]) -> Any:
    path, kind = location.gguf or location.folder / "config.json", fields.get("model_type")
    classes = fields.get("auto_map")
    own = classes.get("AutoConfig") if isinstance(classes, dict) else None
    trusted = own and location.options.trust_remote_code
    if not trusted and (not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING):
        remedy = (
            f"The checkpoint brings its own code ({own}), which runs only with --trust-remote-code."
            if own
            else "A newer Transformers may have it."
        )
        raise UnsupportedModelError(
            f"{path} gives the model type {kind!r}, which Transformers {transformers.__version__} "
            f"does not have. {remedy}"
        )
    try:
        with scratch_folder() as folder:  # AutoConfig amends some fields, and reads only files
            Path(folder, "config.json").write_text(json.dumps(fields), "utf-8")
            if trusted:
                config = get_class_from_dynamic_module(own, str(location.folder)).from_pretrained(str(folder))
            else:
                config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=False)
    except FullDiskError:
        raise
    except Exception as error:  # each configuration class validates in its own way
        reason = " ".join(str(error).split())[:300]
        fault = f"names code ({own}) that fails" if trusted else f"is not a valid {kind} configuration"
        raise SourceError(f"{path} {fault}: {reason}") from error
    config.name_or_path = str(location.folder)  # where Transformers looks for the model's own code
    return config


def stored_tensors(location: Location) -> dict[str, LazyTensor]:
    if location.gguf:
        return gguf_tensors(open_gguf(location.gguf))
    quantization = quantization_of(location.folder)
    unpack = unpacker(quantization, location.source.model) if quantization else dict  # it may refuse
    return unpack(list_tensors(weight_files(location)))


def module_tensors(location: Location, module: Any) -> dict[str, LazyTensor]:
    tensors = stored_tensors(location)
    adapter = Adapter(location.adapter) if location.adapter else None
    if adapter:
        tensors = adapter.merge_stored(module, tensors)
    named = as_module_names(module, tensors)
    for name, layer in module.named_modules():
        # The integer packings are made for [outputs, inputs], and a Conv1D holds the transpose.
        tensor = named.get(f"{name}.weight")
        if isinstance(layer, Conv1D) and tensor and tensor.key.endswith(".qweight"):
            named[f"{name}.weight"] = rearranged(tensor, lambda values: values.T)
    return adapter.merge(module, named) if adapter else named
