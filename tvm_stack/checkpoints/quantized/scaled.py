"""The layouts with a weight_scale for each block of [outputs, inputs]: FP8, FP4 and compressed-tensors."""

from functools import partial
from typing import Any

import torch

from tvm_stack.checkpoints.checkpoint import LazyTensor, Reader, take
from tvm_stack.checkpoints.quantized.fp4 import fp4_matrix
from tvm_stack.checkpoints.quantized.layer import (
    Layer,
    UnknownKindError,
    Unpacker,
    affine,
    as_floats,
    even_groups,
    fields_of,
)

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8")


def _block_size(
    layer: Layer, shape: tuple[int, ...], scales: LazyTensor, stated: set[tuple[int, int]]
) -> Any:
    """The rows and columns that share a scale: all, one row, or a size that the config states."""
    counts = (*scales.shape, 1, 1)[:2]
    sizes = [(shape[0], shape[1]), (1, shape[1]), *sorted(stated, reverse=True)]
    fits = [size for size in sizes if (-(-shape[0] // size[0]), -(-shape[1] // size[1])) == counts]
    layer.require(bool(fits) and len(scales.shape) <= 2 and scales.dtype[0] in "FB", layer.found, scales)
    return fits[0]


def _per_row(tensor: LazyTensor, count: int, height: int) -> Reader:
    """Reads a tensor of one value for each block as if it had a row for each of the matrix's."""

    def read(rows: slice) -> torch.Tensor:
        return (
            tensor.read().float().reshape(-(-count // height), -1)[take(torch.arange(count), rows) // height]
        )

    return read


def fp8(config: dict[str, Any]) -> Unpacker:
    for key, known in {"expert_dtype": ("fp8", "fp4"), "scale_fmt": ("float", "ue8m0")}.items():
        if config.get(key) not in (None, *known):
            raise UnknownKindError(f"FP8 with {key} = {config[key]}")
    height, width = map(int, config.get("weight_block_size") or (128, 128))
    if min(height, width) < 1:
        raise ValueError("weight_block_size must be positive")
    return _small_floats((height, width), ("I8",) if config.get("expert_dtype") == "fp4" else ())


def mxfp4(config: dict[str, Any]) -> Unpacker:
    """gpt-oss, which has only stacks of experts in it."""
    return _small_floats((1, 32), ("U8",))


def modelopt(config: dict[str, Any]) -> Unpacker:
    """NVIDIA's ModelOpt."""
    config = config.get("quantization") or config
    layers = config.get("quantized_layers") if config.get("quant_algo") == "MIXED_PRECISION" else None
    for each in layers.values() if layers else [config]:
        if str(each.get("quant_algo")).upper() not in _MODELOPT_ALGORITHMS:
            raise UnknownKindError(f"ModelOpt's {each.get('quant_algo')}")
    return _small_floats((1, 32), ("U8",))


def _small_floats(block: tuple[int, int], fp4_types: tuple[str, ...]) -> Unpacker:
    """FP8, whose scales may each cover a `block`, and FP4 that is stored as bytes of those types."""

    def unpack(layer: Layer) -> LazyTensor:
        # Despite its name, weight_scale_inv multiplies too.
        scales = as_floats(layer.optional("weight_scale_inv") or layer.take("weight_scale"))
        weight = layer.take("weight", ("F8_E4M3", "F8_E5M2", *fp4_types))
        if weight.dtype in fp4_types:
            return fp4_matrix(layer, weight, scales)
        (rows, columns), (height, width) = weight.shape, _block_size(layer, weight.shape, scales, {block})
        groups = partial(even_groups, columns, width)
        return affine(
            weight, "FP8", (rows, columns), None, weight.read, _per_row(scales, rows, height), None, groups
        )

    return ("weight_scale_inv", "weight_scale"), unpack


def _compressed_schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    groups = list((config.get("config_groups") or {}).values())
    layouts = {group.get("format") or config.get("format") or "dense" for group in groups}
    layouts |= {(config.get("sparsity_config") or {}).get("format") or "dense"}
    if unknown := layouts.difference(_COMPRESSED_FORMATS):
        raise UnknownKindError(f"compressed-tensors in the {min(unknown)} format")
    if config.get("transform_config"):
        raise UnknownKindError("compressed-tensors with rotations (transform_config)")
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        kind, bits = scheme.get("type", "int"), scheme.get("num_bits", 8)
        if (kind, bits) not in (("int", 2), ("int", 4), ("int", 8), ("float", 4), ("float", 8)):
            raise UnknownKindError(f"compressed-tensors of {bits}-bit {kind} weights")
    return schemes


def compressed_tensors(config: dict[str, Any]) -> Unpacker:
    schemes = _compressed_schemes(config | (config.get("quantization_config") or {}))  # early files nest it
    sizes = {(1, int(scheme["group_size"])) for scheme in schemes if (scheme.get("group_size") or 0) > 0}
    sizes |= {
        (int(block[0]), int(block[1])) for scheme in schemes if (block := scheme.get("block_structure"))
    }
    widths = {scheme.get("num_bits", 8) for scheme in schemes if scheme.get("type", "int") == "int"}
    asymmetric = bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes)

    def unpack(layer: Layer) -> LazyTensor:
        scales, index = as_floats(layer.take("weight_scale")), layer.optional("weight_g_idx")
        if (packed := layer.tensors.get(f"{layer.name}.weight_packed")) and packed.dtype == "U8":
            layer.require(index is None, packed, index)
            return fp4_matrix(layer, layer.take("weight_packed", ("U8",)), scales)
        offsets = layer.take("weight_zero_point") if asymmetric else layer.optional("weight_zero_point")
        stored, (rows, columns), bits, levels = _compressed_levels(layer, widths)
        height, width = _block_size(layer, (rows, columns), scales, sizes)
        zeros = _per_row(offsets, rows, height) if offsets else None
        if offsets and bits and offsets.dtype == "I32":  # packed along the rows
            layer.require(offsets.shape == (-(-rows * bits // 32), scales.shape[-1]), stored, offsets)

            def zeros(some: slice) -> torch.Tensor:
                return fields_of(offsets.read().T, bits).T[:rows][some] - (1 << bits - 1)

        else:
            layer.require(not offsets or offsets.shape == scales.shape, scales, offsets)

        def groups() -> torch.Tensor:
            order = index.read().long() if index else None  # all -1 where it was never set
            return even_groups(columns, width) if order is None or order.min() < 0 else order

        layer.require(groups().shape == (columns,) and groups().max() < -(-columns // width), stored, index)
        name = f"compressed-tensors {f'int{bits}' if bits else 'FP8'}"
        return affine(
            stored, name, (rows, columns), bits, levels, _per_row(scales, rows, height), zeros, groups
        )

    return ("weight_scale", "weight_packed"), unpack


def _compressed_levels(layer: Layer, widths: set[int]) -> tuple[LazyTensor, Any, int | None, Reader]:
    if f"{layer.name}.weight_packed" not in layer.tensors:
        weight = layer.take("weight", ("I8", "F8_E4M3", "F8_E5M2"))
        return weight, weight.shape, max(widths, default=8) if weight.dtype == "I8" else None, weight.read
    packed, stated = layer.take("weight_packed", ("I32",)), layer.take("weight_shape")
    layer.require(stated.shape == (2,), packed, stated)
    rows, columns = stated.read().tolist()
    fits = [bits for bits in widths if packed.shape == (rows, -(-columns * bits // 32))]
    layer.require(len(fits) == 1, packed, stated)
    bits = fits[0]
    return (
        packed,
        (rows, columns),
        bits,
        lambda some: fields_of(packed.read(some), bits)[:, :columns] - (1 << bits - 1),
    )
