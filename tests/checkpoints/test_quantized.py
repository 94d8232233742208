"""Checkpoints packed as the quantizers pack them, from random integers whose values are known."""

import json
import re
import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints.reading import assert_same_logits, edit_config, read, stored
from tests.models import save, tiny_model
from tvm_stack.checkpoints import checkpoint
from tvm_stack.errors import SourceError, UnsupportedModelError

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_attention_heads": 8,
    "head_dim": 16,
    "num_hidden_layers": 1,
}
DOWN = "model.layers.0.mlp.down_proj"


def words(fields, bits, order=None):
    """Packs the last axis into int32, lowest bits first. `order` gives the field at each place."""
    count = 32 // bits
    fields = np.pad(fields, ((0, 0), (0, -fields.shape[1] % count))).reshape(len(fields), -1, count)
    total = sum(
        fields[..., field].astype(np.int64) << bits * n for n, field in enumerate(order or range(count))
    )
    return total.astype(np.uint32).view(np.int32)


def integers(rng, shape, bits, size, symmetric, shuffled=None):
    """Unsigned levels, zero points, scales and each column's group; and the matrix that they stand for.

    `shuffled` is a seed for the groups' order.
    """
    groups = np.arange(shape[1]) // (size if size > 0 else shape[1])
    groups = (np.random.default_rng(shuffled).permutation(groups) if shuffled else groups).astype(np.int32)
    levels, counts = rng.integers(1 << bits, size=shape), (shape[0], groups.max() + 1)
    zeros = np.full(counts, 1 << bits - 1) if symmetric else rng.integers(1 << bits, size=counts)
    scales = (rng.uniform(0.1, 0.4, counts) / (1 << bits)).astype(np.float16)
    values = (levels - zeros[:, groups]) * scales[:, groups].astype(np.float64)
    return levels, zeros, scales, groups, values


def gptq(rng, shape, config):
    bits = config["bits"]
    levels, zeros, scales, groups, values = integers(
        rng, shape, bits, config["group_size"], config["sym"], config.get("desc_act") and config["input"]
    )
    if config.get("checkpoint_format") == "gptq_v2":
        zeros = words(zeros.T, bits)
    elif "meta" in config:
        zeros = words(zeros.T, bits) - np.int32(0x11111111)
    else:
        zeros = words((zeros.T - 1) % (1 << bits), bits)
    return {"qweight": words(levels, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, values


def awq(rng, shape, config):
    levels, zeros, scales, _, values = integers(rng, shape, 4, config["group_size"], symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(levels.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, values


def eight_bit_floats(rng, shape, block):
    weight = torch.tensor(rng.normal(0, 60, shape)).to(torch.float8_e4m3fn)
    scales = rng.uniform(1e-3, 2e-3, [-(-size // step) for size, step in zip(shape, block, strict=True)])
    wide = scales.astype(np.float32).repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
    return weight, scales.astype(np.float32), weight.float().numpy() * wide


def fp8(rng, shape, config):
    block = config.get("weight_block_size")
    weight, scales, values = eight_bit_floats(rng, shape, block or shape)
    if config.get("scale_fmt") == "ue8m0":
        scales, values = (
            torch.full(scales.shape, 2**-9).to(torch.float8_e8m0fnu),
            weight.float().numpy() / 512,
        )
    scale = {"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())}
    return {"weight": weight, "input_scale": np.ones(1, np.float32)} | scale, values


def four_bit_floats(rng, shape, size):
    """Packed e2m1 numbers, the scales of their groups, and their products."""
    codes, counts = rng.integers(16, size=shape, dtype=np.uint8), (shape[0], shape[1] // size)
    if size == 16:
        scales = torch.tensor(rng.uniform(0, 448, counts) * rng.choice([1, 1, 1e-5], counts)).to(
            torch.float8_e4m3fn
        )
        wide = scales.float().numpy()
    else:
        scales = rng.integers(118, 123, counts, dtype=np.uint8)
        wide = np.float32(2) ** (scales - np.float32(127))
    levels = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, levels, wide.repeat(size, 1)


def modelopt(rng, shape, config):
    if config["quant_algo"] == "FP8":
        return fp8(rng, shape, config)
    (packed, scales, levels, wide), whole = (
        four_bit_floats(rng, shape, 16),
        np.float32(rng.uniform(5e-5, 1e-4)),
    )
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": whole, "input_scale": whole}
    return tensors, levels * (wide * whole)


def compressed(rng, shape, config):
    scheme = config["config_groups"]["group_0"]["weights"]
    if (scheme["type"], scheme["num_bits"]) == ("float", 4):
        packed, scales, levels, wide = four_bit_floats(rng, shape, scheme["group_size"])
        tensors, inverse = {"weight_packed": packed, "weight_scale": scales}, np.float32([12345.6])
        if scheme["group_size"] == 32:
            return tensors, levels * wide
        return tensors | {"weight_global_scale": inverse, "input_global_scale": 2 * inverse}, levels * (
            wide * (1 / inverse)
        )
    if scheme["type"] == "float":
        weight, scales, values = eight_bit_floats(rng, shape, (1, shape[1]))
        return {"weight": weight, "weight_scale": scales}, values
    bits, shuffled = scheme["num_bits"], scheme.get("actorder") and config["input"]
    levels, zeros, scales, groups, values = integers(
        rng, shape, bits, scheme.get("group_size", -1), scheme["symmetric"], shuffled
    )
    if config["format"] == "int-quantized":
        return {"weight": (levels - 128).astype(np.int8), "weight_scale": scales}, values
    tensors = {"weight_packed": words(levels, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    tensors |= {} if scheme["symmetric"] else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), values


def scheme(layout="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def quantized_checkpoint(
    folder, config, kind="llama", siblings=r"[qkv]_proj|gate_proj|up_proj|w[13]", **options
):
    """Returns the float model that the checkpoint stands for. `siblings` share an input, and so an order."""
    packers = {"gptq": gptq, "awq": awq, "fp8": fp8, "compressed-tensors": compressed, "modelopt": modelopt}
    pack = packers[config["quant_method"]]
    model, rng = tiny_model(kind, **SIZES | options).half(), np.random.default_rng(0)
    plain = {key: x.clone() for key, x in load_file(save(model, folder) / "model.safetensors").items()}
    tensors = dict(plain)
    for key, weight in list(plain.items()):
        if weight.dim() == 2 and any(f".{part}." in key for part in ("self_attn", "attn", "mlp", "experts")):
            turned = kind == "gpt2"
            packed, values = pack(
                rng,
                tuple((weight.T if turned else weight).shape),
                config | {"input": zlib.crc32(re.sub(siblings, "", key).encode())},
            )
            plain[key] = torch.tensor(values.T if turned else values).float().contiguous()
            del tensors[key]
            tensors |= {key[:-6] + name: torch.as_tensor(x).contiguous() for name, x in packed.items()}
    save_file(plain, folder / "model.safetensors")
    model = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.requires_grad_(False)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or it would follow the file
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return model


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
KINDS = {
    "gptq": (GPTQ, "q4"),
    "gptq by row": (GPTQ | {"group_size": -1}, "q4"),
    "gptq asymmetric": (GPTQ | {"sym": False}, "q4z"),
    "gptq asymmetric by gptqmodel": (GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:4.0"]}}, "q4z"),
    "gptq v2": (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, "q4z"),
    "gptq 8-bit": (GPTQ | {"bits": 8}, "q8"),
    "gptq 2-bit": (GPTQ | {"bits": 2, "sym": False}, "q4"),
    "gptq 8-bit asymmetric": (GPTQ | {"bits": 8, "sym": False}, "q8z"),
    "gptq act-order": (GPTQ | {"desc_act": True}, "q4"),
    "gptq tiny groups": (GPTQ | {"group_size": 8}, None),
    "gptq small groups": (GPTQ | {"group_size": 16}, "q4z16"),
    "awq": (AWQ, "q4z"),
    "awq large groups": (AWQ | {"group_size": 128}, "q4z128"),
    "fp8": ({"quant_method": "fp8"}, "fp8"),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "fp8"),
    "fp8 powers of two": (
        {"quant_method": "fp8", "weight_block_size": [64, 64], "scale_fmt": "ue8m0"},
        "fp8_32",
    ),
    "w4a16": (scheme(group_size=32), "q4"),
    "w4a16 asymmetric": (scheme(group_size=64, symmetric=False), "q4z"),
    "w4a16 act-order": (scheme(group_size=64, actorder="group"), "q4"),
    "w8a8": (scheme("int-quantized", num_bits=8), "q8"),
    "fp8 by row": (scheme("float-quantized", type="float", num_bits=8), "fp8"),
    "modelopt fp8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
    "modelopt nvfp4": (NVFP4, "nvfp4"),
    "nvfp4": (scheme("nvfp4-pack-quantized", type="float", group_size=16), "nvfp4"),
    "mxfp4": (scheme("mxfp4-pack-quantized", type="float", group_size=32), "mxfp4"),
}


@pytest.mark.parametrize(("config", "exact"), KINDS.values(), ids=KINDS)
def test_values_are_kept_or_reported(tmp_path, monkeypatch, config, exact):
    monkeypatch.setattr(checkpoint, "_SLICE_ELEMENTS", 6500)  # 50 or 36 rows: within words and blocks
    model = quantized_checkpoint(tmp_path, config, intermediate_size=160 if exact == "mxfp4" else 176)
    source = read(tmp_path)
    assert_same_logits(source, model)
    found, kept = stored(source, [name for name, x in model.named_parameters() if x.dim() == 2])
    assert kept.quant == (exact or "q8")
    for name, (form, values) in found.items():
        packed, expected = "_proj" in name, model.get_parameter(name).numpy()
        assert form == (kept.quant if packed else "f16")
        assert (name in kept.requantized) == (packed and not exact) == (not np.array_equal(values, expected))
        assert np.abs(values - expected).max() <= np.abs(expected).max() / 250
    assert (kept.notice is None) == bool(exact)


def test_a_chosen_format_is_obeyed(tmp_path):
    expected = quantized_checkpoint(tmp_path, AWQ).get_parameter(name := f"{DOWN}.weight").numpy()
    source = read(tmp_path)
    for quant, exact in {"q4": False, "q8": True, "f16": False, "f32": True}.items():
        found, kept = stored(source, [name], quant)
        assert found[name][0] == quant and np.array_equal(found[name][1], expected) == exact
        assert exact if kept.notice is None else f"1 from AWQ to {quant} ({name})" in kept.notice


@pytest.mark.parametrize("kind", ["gptq", "gptq act-order", "awq", "modelopt nvfp4", "fp8 blocks"])
def test_quantized_experts(tmp_path, kind):
    model = quantized_checkpoint(tmp_path, KINDS[kind][0], "mixtral", num_local_experts=3)
    source, name = read(tmp_path), "model.layers.0.mlp.experts.gate_up_proj"
    assert_same_logits(source, model)
    form, values = stored(source, [name])[0][name]
    assert form == KINDS[kind][1] and np.array_equal(values, model.get_parameter(name))


def test_experts_whose_gate_and_up_differ_in_order_are_rounded_and_reported(tmp_path):
    model = quantized_checkpoint(
        tmp_path, GPTQ | {"desc_act": True}, "mixtral", "q_proj", num_local_experts=3
    )
    found, kept = stored(read(tmp_path), [name := "model.layers.0.mlp.experts.gate_up_proj"])
    assert found[name][0] == "q8" and kept.requantized == (name,)
    np.testing.assert_allclose(found[name][1], model.get_parameter(name), atol=1e-3)


def stacked_checkpoint(folder, config, pack):
    """A gpt-oss, whose experts are [experts, inputs, outputs]. `pack` gives one's tensors and values."""
    sizes = {"intermediate_size": 256, "num_local_experts": 3, "num_experts_per_tok": 2}
    model, rng = tiny_model("gpt_oss", **SIZES | sizes).requires_grad_(False), np.random.default_rng(0)
    tensors = {key: x.clone() for key, x in load_file(save(model, folder) / "model.safetensors").items()}
    for name in STACKS:
        packed, values = zip(*(pack(rng, tuple(x.shape)) for x in tensors.pop(name)), strict=True)
        model.get_parameter(name).copy_(torch.tensor(np.stack(values)))
        tensors |= {name + key: torch.stack([torch.as_tensor(x[key]) for x in packed]) for key in packed[0]}
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)
    return model


def mxfp4_blocks(rng, shape):
    packed, scales, _, _ = four_bit_floats(rng, shape[::-1], 32)
    blocks = packed.reshape(*scales.shape, 16)
    values = convert_moe_packed_tensors(
        torch.tensor(blocks)[None], torch.tensor(scales)[None], dtype=torch.float32
    )
    return {"_blocks": blocks, "_scales": scales}, values[0]


def fp8_blocks(rng, shape):
    weight, scales, values = eight_bit_floats(rng, shape, (128, 128))
    return {"": weight, "_scale_inv": scales}, values


def fp8_by_output(rng, shape):
    weight, scales, values = eight_bit_floats(rng, shape, (shape[0], 1))
    return {"": weight, "_scale": scales}, values


def nvfp4_turned(rng, shape):
    tensors, values = modelopt(rng, shape[::-1], NVFP4)
    return {f"_{key}".removesuffix("_weight"): x.T for key, x in tensors.items()}, values.T


STACKS = [f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")]
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


@pytest.mark.parametrize(
    ("config", "pack", "exact"),
    [
        (MXFP4, mxfp4_blocks, "mxfp4"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, fp8_blocks, "fp8"),
        ({"quant_method": "fbgemm_fp8"}, fp8_by_output, "fp8"),
        (NVFP4, nvfp4_turned, "nvfp4"),
    ],
)
def test_experts_that_are_quantized_as_one_tensor(tmp_path, config, pack, exact):
    model = stacked_checkpoint(tmp_path, config, pack)
    assert_same_logits(source := read(tmp_path), model)
    found, kept = stored(source, STACKS, transposed=True)
    assert kept.notice is None
    for name, (form, values) in found.items():
        assert form == exact and np.array_equal(values, model.get_parameter(name))


def test_the_config_that_modelopt_writes_beside_the_models(tmp_path):
    model = quantized_checkpoint(tmp_path, NVFP4)
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_same_logits(read(tmp_path), model)


def test_matrices_that_the_model_holds_transposed(tmp_path):
    model = quantized_checkpoint(tmp_path, GPTQ, "gpt2", head_dim=None)
    assert_same_logits(read(tmp_path), model)


def test_the_config_of_early_tools(tmp_path):
    model = quantized_checkpoint(tmp_path, GPTQ)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(SourceError, match="lacks the tensor"):
        read(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    assert_same_logits(read(tmp_path), model)


def test_the_nested_config_of_early_compressed_tensors(tmp_path):
    model = quantized_checkpoint(tmp_path, inner := scheme(group_size=32))
    outer = {"quant_method": "compressed-tensors", "quantization_config": inner}
    edit_config(tmp_path, quantization_config=outer)
    assert_same_logits(read(tmp_path), model)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (GPTQ | {"bits": 3}, "3-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (GPTQ | {"adapter": {"name": "lora"}}, "gptq and an `adapter`"),
        (AWQ | {"version": "gemv"}, "AWQ in the gemv layout"),
        (AWQ | {"checkpoint_format": "gemv_fast"}, "AWQ in the gemv_fast layout"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "FP8 with expert_dtype = fp6"),
        (scheme("mxfp6-pack-quantized", type="float"), "compressed-tensors in the mxfp6-pack-quantized"),
        (scheme() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "compressed-tensors in the sparse"),
        (scheme() | {"transform_config": {"config_groups": {}}}, "compressed-tensors with rotations"),
    ],
)
def test_other_kinds_are_refused_by_name_without_their_weights(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(UnsupportedModelError, match=f"already quantized with {name}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("config", "changes", "error", "pattern"),
    [
        (GPTQ, {"qzeros": None}, SourceError, "lacks .*down_proj.qzeros"),
        (GPTQ, {"g_idx": torch.arange(176, dtype=torch.int32)}, SourceError, "do not fit each other"),
        (AWQ, {"scales": torch.ones(5, 128)}, SourceError, "do not fit each other"),
        (AWQ, {"act.scales": torch.ones(176)}, UnsupportedModelError, "act.scales belongs to no matrix"),
        ({"quant_method": "fp8"}, {"weight_scale": None}, UnsupportedModelError, "stored as F8_E4M3"),
        (NVFP4, {"weight_scale_2": None}, SourceError, "lacks .*weight_scale_2"),
        (NVFP4, {"weight_scale": torch.ones(128, 11)}, SourceError, "do not fit each other"),
        (NVFP4, {"pre_quant_scale": torch.ones(176)}, UnsupportedModelError, "pre_quant_scale belongs to no"),
        (scheme(symmetric=False), {"weight_zero_point": None}, SourceError, "lacks .*weight_zero_point"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, config, changes, error, pattern):
    quantized_checkpoint(tmp_path, config)
    path = tmp_path / "model.safetensors"
    tensors = load_file(path) | {f"{DOWN}.{name}": value for name, value in changes.items()}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(error, match=pattern):
        read(tmp_path)
