"""From a quantization_config to the reader of its layout, or to a refusal that names it."""

from collections.abc import Callable
from typing import Any

from tvm_stack.checkpoints.quantized.gptq_awq import awq, gptq
from tvm_stack.checkpoints.quantized.layer import Layer, Tensors, UnknownKindError
from tvm_stack.checkpoints.quantized.scaled import compressed_tensors, fp8, modelopt, mxfp4
from tvm_stack.checkpoints.quantized.stacks import unpack_stacks
from tvm_stack.errors import SourceError, UnsupportedModelError

# Activations and the KV cache take our own formats, so what calibrated theirs is not needed.
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale"),
    *("output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "input_global_scale"),
)
_OF_STACKS = ("_proj_input_scale", "_proj_activation_scale")
# Tensors that change a matrix's meaning, and so may not be left over.
_LEFT_OVER = (
    ".scales",
    ".qzeros",
    "_scale_inv",
    "_proj_scale",
    "_proj_scales",
    "weight_global_scale",
    "weight_scale_2",
    "pre_quant_scale",
)


def unpacker(config: dict[str, Any], model: str) -> Callable[[Tensors], Tensors]:
    """Chooses the unpacker for a `quantization_config`, and refuses methods that it does not know."""
    method = str(config.get("quant_method") or "").lower() or _unnamed_method(config)
    choose = {
        "gptq": gptq,
        "awq": awq,
        "fp8": fp8,
        "fbgemm_fp8": fp8,
        "compressed-tensors": compressed_tensors,
        "mxfp4": mxfp4,
        "modelopt": modelopt,
    }
    try:
        if method not in choose:
            raise UnknownKindError(method)
        if config.get("adapter"):  # GPTQModel's low-rank correction, whose tensors lie elsewhere
            raise UnknownKindError(f"{method} and an `adapter`")
        suffixes, unpack = choose[method](config)
    except UnknownKindError as kind:
        raise UnsupportedModelError(
            f"{model} is already quantized with {kind}, which cannot be imported. Build from the model's "
            "float checkpoint, or from a GPTQ, AWQ, FP8, MXFP4 or NVFP4 one."
        ) from None
    except (AttributeError, TypeError, ValueError) as error:
        raise SourceError(
            f"The quantization_config of {model} is not valid for {method} ({error})."
        ) from error

    def unpack_all(tensors: Tensors) -> Tensors:
        if method in ("gptq", "awq") and not any(key.endswith(".qweight") for key in tensors):
            raise SourceError(
                f"{model} says that it is already quantized with {method.upper()}, but it has no qweight "
                "tensors. If its weights are plain floats, remove its quantization config."
            )
        rest = {key: value for key, value in tensors.items() if key.split(".")[-1] not in _ACTIVATION_SCALES}
        rest = {key: value for key, value in rest.items() if not key.endswith(_OF_STACKS)}
        unpack_stacks(rest, unpack)
        for key in list(rest):
            owner, _, suffix = key.rpartition(".")
            if suffix in suffixes and key in rest:
                rest[f"{owner}.weight"] = unpack(Layer(owner, rest, rest[key]))
        for key in rest:
            if key.endswith(_LEFT_OVER):
                raise UnsupportedModelError(
                    f"{model} is quantized with {method}, but its tensor {key} belongs to no matrix in a "
                    "layout that can be imported. Build from the model's float checkpoint."
                )
        return rest

    return unpack_all


def _unnamed_method(config: dict[str, Any]) -> str:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if "quant_algo" in config:
        return "modelopt"
    return "MLX or another unnamed method" if "group_size" in config else "an unnamed method"
