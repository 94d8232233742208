"""GPTQ, AWQ, FP8 and compressed-tensors checkpoints, as the float matrices that they stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.checkpoint import ALL, Computed, Encoding, LazyTensor, Reader, take

Tensors = dict[str, LazyTensor]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its 8 columns
# Activations and the KV cache take our own formats, so what calibrated theirs is not needed.
_ACTIVATION_SCALES = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale"),
    *("output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point"),
)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense")


def unpacker(config: dict[str, Any], model: str) -> Callable[[Tensors], Tensors]:
    """For a `quantization_config`. Refuses the methods that it does not know."""
    method = str(config.get("quant_method") or "").lower() or _unnamed_method(config)
    choose = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed}
    try:
        if method not in choose:
            raise _Unsupported(method)
        suffixes, unpack = choose[method](config)
    except _Unsupported as kind:
        raise UnsupportedModelError(
            f"{model} is already quantized with {kind}, which cannot be imported. Build from the model's "
            "float checkpoint, or from a GGUF, GPTQ, AWQ, FP8 or integer compressed-tensors one."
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
        for key in list(rest):
            owner, _, suffix = key.rpartition(".")
            if suffix in suffixes and key in rest:
                rest[f"{owner}.weight"] = unpack(_Layer(owner, rest, rest[key]))
        for key in rest:
            if key.endswith((".scales", ".qzeros", "_scale_inv", "_proj_scale", ".weight_global_scale")):
                raise UnsupportedModelError(
                    f"{model} is quantized with {method}, but its tensor {key} belongs to no matrix in a "
                    "layout that can be imported. Build from the model's float checkpoint."
                )
        return rest

    return unpack_all


class _Unsupported(Exception):
    """Its text names the kind."""


def _unnamed_method(config: dict[str, Any]) -> str:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "MLX or another unnamed method" if "group_size" in config else "an unnamed method"


@dataclass(frozen=True)
class _Layer:
    """Takes one matrix's tensors out of the checkpoint's."""

    name: str
    tensors: Tensors
    found: LazyTensor

    def optional(self, suffix: str) -> LazyTensor | None:
        return self.tensors.pop(f"{self.name}.{suffix}", None)

    def take(self, suffix: str, dtypes: tuple[str, ...] = ()) -> LazyTensor:
        if not (tensor := self.optional(suffix)):
            raise SourceError(
                f"{self.found.file} has {self.found.key}, but the checkpoint lacks {self.name}.{suffix}. "
                "Download or copy it again."
            )
        if dtypes and (tensor.dtype not in dtypes or len(tensor.shape) != 2):
            raise UnsupportedModelError(
                f"The tensor {tensor.key} in {tensor.file} is {tensor.dtype} {list(tensor.shape)}, where "
                f"this quantization needs a matrix of {' or '.join(dtypes)}. Build from a float checkpoint."
            )
        return tensor

    def require(self, holds: bool, *tensors: LazyTensor | None) -> None:
        if not holds:
            shapes = ", ".join(f"{tensor.key} {list(tensor.shape)}" for tensor in tensors if tensor)
            raise SourceError(
                f"The tensors {shapes} in {self.found.file} do not fit each other and the "
                "quantization_config. Check that config.json belongs with these weights."
            )


Unpacker = tuple[tuple[str, ...], Callable[[_Layer], LazyTensor]]  # the suffixes that mark a matrix, and how


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned fields along the last axis, lowest bits first."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _affine(
    stored: LazyTensor,
    name: str,
    shape: tuple[int, int],
    bits: int | None,
    levels: Reader,
    scales: Reader,
    zeros: Reader | None,
    groups: Callable[[], torch.Tensor],
) -> LazyTensor:
    """(levels - zeros) * scales. Those two are [rows, groups], and `groups` gives each column's.

    With `bits`, the levels are signed integers of that size.
    """

    def steps(rows: slice) -> torch.Tensor:
        return scales(rows).float()[:, groups()]

    def values(rows: slice) -> torch.Tensor:
        return (levels(rows).float() - (zeros(rows).float()[:, groups()] if zeros else 0)) * steps(rows)

    exact = None
    if bits:
        index, wide = groups(), scales(ALL).float()
        aligned = torch.equal(index, index[torch.arange(len(index)) // 32 * 32])
        if aligned and torch.equal(wide, wide.half().float()):
            least, most = map(int, zeros(ALL).aminmax()) if zeros else (0, 0)
            low, high = -(1 << bits - 1) - most, (1 << bits - 1) - 1 - least
            exact = "q4" if low >= -8 and high <= 7 else "q8" if low >= -128 and high <= 127 else None
    return Computed(stored.file, stored.key, shape, "F32", values, steps, encoding=Encoding(name, exact))


def _even_groups(columns: int, size: int) -> torch.Tensor:
    return torch.arange(columns) // (size if size > 0 else columns)


def _gptq(config: dict[str, Any]) -> Unpacker:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"GPTQ in the {'marlin' if layout == 'gptq' else layout} layout")
    stated, size = int(config.get("bits", 4)), int(config.get("group_size", 128))
    if stated not in (2, 4, 8):
        raise _Unsupported(f"{stated}-bit GPTQ")
    # The first layout stores each zero point less one. GPTQModel subtracts from whole words, with borrows.
    borrows = "gptqmodel" in str(config.get("meta")).lower()

    def unpack(layer: _Layer) -> LazyTensor:
        packed, offsets = layer.take("qweight", ("I32",)), layer.take("qzeros", ("I32",))
        scales, index = layer.take("scales", ("F16", "BF16", "F32")), layer.optional("g_idx")
        (count, rows), parts = scales.shape, (packed, offsets, scales, index)
        bits = offsets.shape[1] * 32 // max(rows, 1) if config.get("dynamic") else stated
        layer.require(bits in (2, 4, 8) and (index is not None or not config.get("desc_act")), *parts)
        columns, middle = packed.shape[0] * 32 // bits, 1 << bits - 1

        def groups() -> torch.Tensor:
            return index.read().long() if index else _even_groups(columns, size)

        def zeros(some: slice) -> torch.Tensor:
            words = offsets.read()
            if layout == "gptq" and borrows:
                words = words + 0xFFFFFFFF // ((1 << bits) - 1)
            fields = _unpack(words, bits) + int(layout == "gptq" and not borrows) & (1 << bits) - 1
            return fields.T[:rows][some] - middle

        def levels(some: slice) -> torch.Tensor:
            return _unpack(packed.read().T[some], bits) - middle

        layer.require(packed.shape[1] == rows and offsets.shape == (count, -(-rows * bits // 32)), *parts)
        layer.require(groups().shape == (columns,) and tuple(groups().aminmax()) == (0, count - 1), *parts)
        name = "GPTQ" if torch.equal(groups(), groups().sort().values) else "act-order GPTQ"
        return _affine(
            packed, name, (rows, columns), bits, levels, lambda some: scales.read().T[some], zeros, groups
        )

    return ("qweight",), unpack


def _awq(config: dict[str, Any]) -> Unpacker:
    layouts = {str(config.get(key) or "gemm").lower() for key in ("version", "format")} - {"gemm"}
    bits, size = (
        config.get("bits", config.get("w_bit", 4)),
        config.get("group_size", config.get("q_group_size")),
    )
    if layouts or config.get("backend") == "llm-awq":
        raise _Unsupported(f"AWQ in the {min(layouts, default='llm-awq')} layout")
    if bits != 4:
        raise _Unsupported(f"{bits}-bit AWQ")
    size = int(size or 128)

    def outputs(words: LazyTensor, rows: slice) -> torch.Tensor:
        """Of [anything, outputs / 8] words, a range of the outputs as rows."""
        start, stop, _ = rows.indices(words.shape[1] * 8)
        fields = _unpack(words.read()[:, start // 8 : -(-stop // 8), None], 4)[..., _AWQ_ORDER]
        return fields.flatten(1).T[start % 8 : start % 8 + stop - start] - 8

    def unpack(layer: _Layer) -> LazyTensor:
        packed, zeros = layer.take("qweight", ("I32",)), layer.take("qzeros", ("I32",))
        scales = layer.take("scales", ("F16", "BF16", "F32"))
        columns, words = packed.shape
        count = -(-columns // size) if size > 0 else 1
        layer.require(
            (zeros.shape, scales.shape) == ((count, words), (count, words * 8)), packed, zeros, scales
        )
        return _affine(
            packed,
            "AWQ",
            (words * 8, columns),
            4,
            partial(outputs, packed),
            lambda rows: scales.read().T[rows],
            partial(outputs, zeros),
            partial(_even_groups, columns, size),
        )

    return ("qweight",), unpack


def _block_size(
    layer: _Layer, shape: tuple[int, ...], scales: LazyTensor, stated: set[tuple[int, int]]
) -> Any:
    """The rows and columns that share a scale: all, one row, or a size that the config states."""
    counts = (*scales.shape, 1, 1)[:2]
    sizes = [(shape[0], shape[1]), (1, shape[1]), *sorted(stated, reverse=True)]
    fits = [size for size in sizes if (-(-shape[0] // size[0]), -(-shape[1] // size[1])) == counts]
    layer.require(bool(fits) and len(scales.shape) <= 2 and scales.dtype[0] in "FB", layer.found, scales)
    return fits[0]


def _per_row(tensor: LazyTensor, count: int, height: int) -> Reader:
    """Of one value for each block, a row for each of the matrix's."""

    def read(rows: slice) -> torch.Tensor:
        return (
            tensor.read().float().reshape(-(-count // height), -1)[take(torch.arange(count), rows) // height]
        )

    return read


def _fp8(config: dict[str, Any]) -> Unpacker:
    height, width = map(int, config.get("weight_block_size") or (128, 128))
    if min(height, width) < 1:
        raise ValueError("weight_block_size must be positive")

    def unpack(layer: _Layer) -> LazyTensor:
        # Despite its name, weight_scale_inv multiplies too.
        scales = layer.optional("weight_scale_inv") or layer.take("weight_scale")
        weight = layer.take("weight", ("F8_E4M3", "F8_E5M2"))
        rows, columns = weight.shape
        block = _block_size(layer, weight.shape, scales, {(height, width)})
        groups = partial(_even_groups, columns, block[1])
        return _affine(
            weight, "FP8", (rows, columns), None, weight.read, _per_row(scales, rows, block[0]), None, groups
        )

    return ("weight_scale_inv", "weight_scale"), unpack


def _compressed_schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    groups = list((config.get("config_groups") or {}).values())
    layouts = {group.get("format") or config.get("format") or "dense" for group in groups}
    layouts |= {(config.get("sparsity_config") or {}).get("format") or "dense"}
    if unknown := layouts.difference(_COMPRESSED_FORMATS):
        raise _Unsupported(f"compressed-tensors in the {min(unknown)} format")
    if config.get("transform_config"):
        raise _Unsupported("compressed-tensors with rotations (transform_config)")
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        kind, bits = scheme.get("type", "int"), scheme.get("num_bits", 8)
        if (kind, bits) not in (("int", 2), ("int", 4), ("int", 8), ("float", 8)):
            raise _Unsupported(f"compressed-tensors of {bits}-bit {kind} weights")
    return schemes


def _compressed(config: dict[str, Any]) -> Unpacker:
    schemes = _compressed_schemes(config)
    sizes = {(1, int(scheme["group_size"])) for scheme in schemes if (scheme.get("group_size") or 0) > 0}
    sizes |= {
        (int(block[0]), int(block[1])) for scheme in schemes if (block := scheme.get("block_structure"))
    }
    widths = {scheme.get("num_bits", 8) for scheme in schemes if scheme.get("type", "int") == "int"}
    asymmetric = bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes)

    def unpack(layer: _Layer) -> LazyTensor:
        scales, index = layer.take("weight_scale"), layer.optional("weight_g_idx")
        offsets = layer.take("weight_zero_point") if asymmetric else layer.optional("weight_zero_point")
        stored, (rows, columns), bits, levels = _compressed_levels(layer, widths)
        height, width = _block_size(layer, (rows, columns), scales, sizes)
        zeros = _per_row(offsets, rows, height) if offsets else None
        if offsets and bits and offsets.dtype == "I32":  # packed along the rows
            layer.require(offsets.shape == (-(-rows * bits // 32), scales.shape[-1]), stored, offsets)

            def zeros(some: slice) -> torch.Tensor:
                return _unpack(offsets.read().T, bits).T[:rows][some] - (1 << bits - 1)

        else:
            layer.require(not offsets or offsets.shape == scales.shape, scales, offsets)

        def groups() -> torch.Tensor:
            order = index.read().long() if index else None  # all -1 where it was never set
            return _even_groups(columns, width) if order is None or order.min() < 0 else order

        layer.require(groups().shape == (columns,) and groups().max() < -(-columns // width), stored, index)
        name = f"compressed-tensors {f'int{bits}' if bits else 'FP8'}"
        return _affine(
            stored, name, (rows, columns), bits, levels, _per_row(scales, rows, height), zeros, groups
        )

    return ("weight_scale", "weight_packed"), unpack


def _compressed_levels(layer: _Layer, widths: set[int]) -> tuple[LazyTensor, Any, int | None, Reader]:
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
        lambda some: _unpack(packed.read(some), bits)[:, :columns] - (1 << bits - 1),
    )
