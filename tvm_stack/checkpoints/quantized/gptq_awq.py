"""The layouts with qweight, qzeros and scales, all stored as [inputs, outputs]."""

from functools import partial
from typing import Any

import torch

from tvm_stack.checkpoints.checkpoint import LazyTensor
from tvm_stack.checkpoints.quantized.layer import (
    Layer,
    UnknownKindError,
    Unpacker,
    affine,
    even_groups,
    fields_of,
)

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its 8 columns


def gptq(config: dict[str, Any]) -> Unpacker:
    layout = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    if config.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise UnknownKindError(f"GPTQ in the {'marlin' if layout == 'gptq' else layout} layout")
    stated, size = int(config.get("bits", 4)), int(config.get("group_size", 128))
    if stated not in (2, 4, 8):
        raise UnknownKindError(f"{stated}-bit GPTQ")
    # The first layout stores each zero point less one. GPTQModel subtracts from whole words, with borrows.
    borrows = "gptqmodel" in str(config.get("meta")).lower()

    def unpack(layer: Layer) -> LazyTensor:
        packed, offsets = layer.take("qweight", ("I32",)), layer.take("qzeros", ("I32",))
        scales, index = layer.take("scales", ("F16", "BF16", "F32")), layer.optional("g_idx")
        (count, rows), parts = scales.shape, (packed, offsets, scales, index)
        bits = offsets.shape[1] * 32 // max(rows, 1) if config.get("dynamic") else stated
        layer.require(bits in (2, 4, 8) and (index is not None or not config.get("desc_act")), *parts)
        columns, middle = packed.shape[0] * 32 // bits, 1 << bits - 1

        def groups() -> torch.Tensor:
            return index.read().long() if index else even_groups(columns, size)

        def zeros(some: slice) -> torch.Tensor:
            words = offsets.read()
            if layout == "gptq" and borrows:
                words = words + 0xFFFFFFFF // ((1 << bits) - 1)
            fields = fields_of(words, bits) + int(layout == "gptq" and not borrows) & (1 << bits) - 1
            return fields.T[:rows][some] - middle

        def levels(some: slice) -> torch.Tensor:
            return fields_of(packed.read().T[some], bits) - middle

        layer.require(packed.shape[1] == rows and offsets.shape == (count, -(-rows * bits // 32)), *parts)
        layer.require(groups().shape == (columns,) and tuple(groups().aminmax()) == (0, count - 1), *parts)
        name = "GPTQ" if torch.equal(groups(), groups().sort().values) else "act-order GPTQ"
        return affine(
            packed, name, (rows, columns), bits, levels, lambda some: scales.read().T[some], zeros, groups
        )

    return ("qweight",), unpack


def awq(config: dict[str, Any]) -> Unpacker:
    layouts = {str(config.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format")}
    layouts.discard("gemm")
    bits, size = (
        config.get("bits", config.get("w_bit", 4)),
        config.get("group_size", config.get("q_group_size")),
    )
    if layouts or config.get("backend") == "llm-awq":
        raise UnknownKindError(f"AWQ in the {min(layouts, default='llm-awq')} layout")
    if bits != 4:
        raise UnknownKindError(f"{bits}-bit AWQ")
    size = int(size or 128)

    def outputs(words: LazyTensor, rows: slice) -> torch.Tensor:
        """Unpacks a range of outputs, as rows, from [anything, outputs / 8] words."""
        start, stop, _ = rows.indices(words.shape[1] * 8)
        fields = fields_of(words.read()[:, start // 8 : -(-stop // 8), None], 4)[..., _AWQ_ORDER]
        return fields.flatten(1).T[start % 8 : start % 8 + stop - start] - 8

    def unpack(layer: Layer) -> LazyTensor:
        packed, zeros = layer.take("qweight", ("I32",)), layer.take("qzeros", ("I32",))
        scales = layer.take("scales", ("F16", "BF16", "F32"))
        columns, words = packed.shape
        count = -(-columns // size) if size > 0 else 1
        layer.require(
            (zeros.shape, scales.shape) == ((count, words), (count, words * 8)), packed, zeros, scales
        )
        return affine(
            packed,
            "AWQ",
            (words * 8, columns),
            4,
            partial(outputs, packed),
            lambda rows: scales.read().T[rows],
            partial(outputs, zeros),
            partial(even_groups, columns, size),
        )

    return ("qweight",), unpack
