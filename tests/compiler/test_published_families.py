"""Leading families as tiny checkpoints, in the class and the format in which they are published."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tvm_stack
from benchmarks.tiny_models import save_tiny, tiny_config, tiny_model
from tests.checkpoints.reading import edit_config
from tests.checkpoints.test_quantized import MXFP4, mxfp4_blocks
from tests.compiler.comparing import assert_close
from tests.models import BEST_VARIANT, expected_logits, run_interleaved

STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def as_mxfp4(key, tensor):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {key: tensor}
    rng = np.random.default_rng(list(key.encode()))
    experts = [mxfp4_blocks(rng, tuple(matrix.shape))[0] for matrix in tensor]
    return {key + end: torch.tensor(np.stack([each[end] for each in experts])) for end in experts[0]}


def as_fp8(key, tensor):
    """With one scale for a whole matrix, and one for its input."""
    if not (key.startswith("language_model.model.layers.") and tensor.dim() == 2):
        return {key: tensor}
    scale = (tensor.abs().max() / 440).bfloat16()
    return {
        key: (tensor.float() / scale.float()).to(torch.float8_e4m3fn),
        f"{key}_scale_inv": scale,
        key.replace(".weight", ".activation_scale"): scale.clone(),
    }


def mistral3():
    return tiny_config("mistral3", text_config=tiny_config("ministral3"))


# Each family's config, and for a quantized one its quantization_config and what it stores for a tensor.
FAMILIES = {
    "Gemma4ForConditionalGeneration": (lambda: tiny_config("gemma4"), None, None),
    "GptOssForCausalLM": (
        lambda: tiny_config("gpt_oss", hidden_size=96, intermediate_size=64),
        MXFP4,
        as_mxfp4,
    ),
    "Mistral3ForConditionalGeneration": (mistral3, STATIC_FP8, as_fp8),
    "Llama4ForConditionalGeneration": (lambda: tiny_config("llama4"), None, None),
}


def published(name, folder):
    """Writes the checkpoint in bf16, and gives the model that Transformers reads from it."""
    config, quantization, pack = FAMILIES[name]
    path = save_tiny(tiny_model(config()).bfloat16(), folder) / "model.safetensors"
    if quantization:
        packed = [pack(key, tensor.clone()) for key, tensor in load_file(path).items()]
        assert any(len(tensors) > 1 for tensors in packed)
        save_file({key: x for tensors in packed for key, x in tensors.items()}, path)
        edit_config(folder, quantization_config=quantization | {"dequantize": True})
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, name).from_pretrained(folder, **options).float()
    if quantization:
        edit_config(folder, quantization_config=quantization)
    return model


@pytest.mark.parametrize("name", FAMILIES)
def test_it_matches_in_chunked_prefill_in_decode_and_on_a_cache_hit(name, tmp_path):
    model = published(name, tmp_path / "model")
    artifact = tvm_stack.build(tmp_path / "model", BEST_VARIANT, "f32", output=tmp_path / "out")
    texts = np.random.default_rng(0).integers(131, size=(2, 70))
    prompts = texts[0, :41].tolist(), [*texts[0, :35].tolist(), 7, 8]
    with tvm_stack.load(artifact) as loaded:
        mixed = run_interleaved(loaded.runner, texts, [(50, 0), (1, 5), (0, 1), (1, 1), (18, 63)])
        decoded = run_interleaved(loaded.runner, texts, [(1, 1)] * 70)
        answers = [
            loaded.complete(x, max_tokens=12, logprobs=0, temperature=0, ignore_eos=True) for x in prompts
        ]
    for text, logits, again in zip(texts, mixed, decoded, strict=True):
        assert_close(logits, expected_logits(model, text))
        np.testing.assert_array_equal(again, logits)
    assert [answer.cached_tokens for answer in answers] == [0, 32]
    for answer in answers:
        expected = model.generate(
            ids := torch.tensor([answer.prompt_token_ids]),
            attention_mask=torch.ones_like(ids),
            max_new_tokens=12,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        likeliest = torch.cat(expected.logits).log_softmax(-1).max(-1)
        assert answer.token_ids == likeliest.indices.tolist()
        np.testing.assert_allclose([token.logprob for token in answer.logprobs], likeliest.values, atol=1e-3)
