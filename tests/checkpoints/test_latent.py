"""The matrix that expands a latent is stored as two halves, and both keep a quantized source's values."""

import numpy as np
import pytest

from tests.checkpoints.reading import read
from tests.checkpoints.test_gguf_families import converted, edited
from tests.checkpoints.test_quantized import GPTQ, quantized_checkpoint
from tests.compiler.test_layer_kinds import LATENT
from tvm_stack.formats import FORMATS, dequantize
from tvm_stack.frontend.decoder.importer import import_decoder
from tvm_stack.frontend.decoder.to_relax import Precision
from tvm_stack.ir.calls import module_weights
from tvm_stack.quant.passthrough import KeptValues
from tvm_stack.quant.regroup import regroup

NAME = "model.layers.0.self_attn.kv_b_proj.weight"
SIZES = LATENT | {"num_attention_heads": 6, "q_lora_rank": 64, "kv_lora_rank": 64, "first_k_dense_replace": 1}
SIZES |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 16}


def stored_formats(source, heads):
    """Those of the keys' half and the values'. `heads` is the matrix as [heads, 32 + 16, latent]."""
    kept = KeptValues(source, "q8", quant_given=False)
    graph = import_decoder(source, Precision(FORMATS["q8"], FORMATS["q8"], "float16", kept.formats))
    halves = [weight for weight in module_weights(regroup(kept)(graph)) if weight.parts[0].source == NAME]
    for weight, expected in zip(halves, (heads[:, :32].mT, heads[:, 32:]), strict=True):
        found = [dequantize(arrays, weight.format, weight.shape[1]) for arrays in kept.encode(weight)]
        np.testing.assert_array_equal(np.concatenate(found), expected.flatten(0, 1))
    assert kept.notice is None
    return [weight.format.name for weight in halves]


@pytest.mark.parametrize(
    ("config", "formats"),
    [
        (GPTQ, ["f32", "q4"]),
        ({"quant_method": "fp8", "weight_block_size": [48, 128]}, ["fp8", "fp8"]),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, ["f32", "fp8"]),
    ],
    ids=["groups along rows", "a block for each head", "a block that ends within the second head"],
)
def test_a_half_is_f32_only_if_it_cuts_across_groups(tmp_path, config, formats):
    model = quantized_checkpoint(tmp_path, config, "deepseek_v3", **SIZES)
    assert stored_formats(read(tmp_path), model.get_parameter(NAME).view(6, 48, 64)) == formats


def test_the_halves_of_a_gguf_file_keep_their_own_formats(tmp_path):
    def kind(key, _):
        return {"attn_k_b": "Q8_0", "attn_v_b": "Q4_0", "attn_output": "Q4_0"}.get(key.split(".")[-2], "F32")

    def noisy(tensors):
        rng = np.random.default_rng(0)
        return {key: x + x.new_tensor(rng.normal(0, 0.01, x.shape)) for key, x in tensors.items()}

    source = read(edited(converted("deepseek2", tmp_path), noisy, kind))
    assert stored_formats(source, source.tensors[NAME].read().view(4, 48, 64)) == ["q8", "q4"]
