"""Files that llama.cpp's own converter wrote, beside the Transformers models that they came from."""

import lzma
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from tests.checkpoints.converted.cases import CASES, original
from tests.checkpoints.reading import read
from tests.checkpoints.test_keys import gguf_keys
from tests.compiler.comparing import compare_graph
from tests.conformance.rotation import also
from tests.models import expected_logits
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints.gguf.file import open_gguf
from tvm_stack.checkpoints.gguf.model import gguf_config
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.formats import dequantize
from tvm_stack.quant.passthrough import KeptValues

TOKENS = np.random.default_rng(0).integers(3, 40, size=(1, 20), dtype=np.int32)


def converted(name, folder):
    packed = Path(__file__).with_name("converted") / f"{name}.gguf.xz"
    (path := folder / f"{name}.gguf").write_bytes(lzma.decompress(packed.read_bytes()))
    return path


def edited(
    path, edit=lambda tensors: tensors, kind=lambda name, values: "F32", architecture=None, **settings
):
    """A copy with other tensors, types or settings. A setting has `__` for a dot, and None removes it."""
    file = open_gguf(path)
    writer = gguf.GGUFWriter(copy := path.with_name(f"edited-{path.name}"), architecture or file.architecture)
    own = {k.partition(".")[2]: x for k, x in file.metadata.items() if k.startswith(f"{file.architecture}.")}
    for key, value in (own | {key.replace("__", "."): x for key, x in settings.items()}).items():
        if value is not None:
            writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in edit({key: x.read().float() for key, x in file.tensors.items()}).items():
        stored = gguf.GGMLQuantizationType[kind(name, values)]
        writer.add_tensor(name, gguf.quantize(values.contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def assert_is(source, model):
    assert not source.unused
    np.testing.assert_allclose(source.logits(TOKENS)[0], expected_logits(model, TOKENS[0]), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_original_comes_back(tmp_path, name):
    source, model = read(converted(name, tmp_path)), original(name)
    assert_is(source, model)
    if name != "granite-4":  # without Mamba it is Granite 3, whose tensors have other names
        for key, value in model.named_parameters():
            torch.testing.assert_close(source.tensors[key].read().float(), value, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["qwen35", *also(*sorted(CASES.keys() - {"qwen35"}))])
def test_its_graph(tmp_path, name):
    compare_graph(read(converted(name, tmp_path)), original(name), 20)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "Q4_0") for name in ("gpt-oss", "llama4", "qwen3next", "qwen35moe", "gemma4-moe")]
    + [("granitehybrid-moe", "Q8_0"), ("deepseek2-v3", "Q8_0")],
)
def test_quantized_values_stay_exact_wherever_they_move(tmp_path, name, form):
    def noisy(tensors):
        torch.manual_seed(0)
        return {key: x * (1 + torch.rand_like(x) * (x.dim() > 1)) for key, x in tensors.items()}

    def kind(key, values):
        matrix = values.dim() > 1 and key.endswith("weight") and "norm" not in key
        return form if matrix and values.shape[-1] % 32 == 0 else "F32"

    source = read(edited(converted(name, tmp_path), noisy, kind))
    kept = KeptValues(source, "q8", quant_given=False)
    for key, tensor in source.tensors.items():
        if tensor.encoding or "kv_b" in key:
            turned = name in ("gpt-oss", "llama4") and len(tensor.shape) == 3
            expected = (tensor.read().mT if turned else tensor.read()).flatten(0, -2)
            weight = Weight(key, expected.shape, kept.formats[key], (Part(key, len(expected), turned),))
            runs = [dequantize(arrays, weight.format, weight.shape[1]) for arrays in kept.encode(weight)]
            np.testing.assert_array_equal(np.concatenate(runs), expected)
            assert weight.format.name == ("f32" if "kv_b" in key else form.lower()[:2])
    assert not kept.requantized


def test_layers_that_only_draft_are_left_out(tmp_path):
    def with_draft(tensors):
        last = {key.replace("blk.1.", "blk.2."): x for key, x in tensors.items() if key.startswith("blk.1.")}
        return tensors | last | {"blk.2.nextn.enorm.weight": torch.ones(32)}

    path = converted("qwen35", tmp_path)
    settings = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "attention__recurrent_layers": [True, False, False],
    }
    assert_is(read(edited(path, with_draft, **settings)), original("qwen35"))
    with pytest.raises(UnsupportedModelError, match=r"the tensor blk\.2\.nextn"):
        read(edited(path, with_draft))


def test_keys_and_values_of_layers_that_share_another_layers(tmp_path):
    """Gemma 4's published checkpoints have them, and so do their files."""

    def with_idle(tensors):
        own = [f"attn_{name}.weight" for name in ("k", "v", "k_norm")]
        return tensors | {f"blk.{n + 2}.{key}": tensors[f"blk.{n}.{key}"] for n in (0, 1) for key in own}

    assert_is(read(edited(converted("gemma4", tmp_path), with_idle)), original("gemma4"))


def merged(tensors, target, parts, join):
    """Each layer's `parts` as one tensor."""
    for key in [key for key in tensors if f".{parts[0]}." in key]:
        tensors[key.replace(parts[0], target)] = join(*(tensors.pop(key.replace(parts[0], x)) for x in parts))
    return tensors


def test_gate_and_up_in_one_stack(tmp_path):
    def fuse(tensors):
        return merged(
            tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], lambda *x: torch.cat(x, 1)
        )

    path = edited(
        converted("qwen35moe", tmp_path), fuse, attention__recurrent_layers=None, full_attention_interval=2
    )
    assert_is(read(path), original("qwen35moe"))


def test_the_layouts_of_older_converters(tmp_path):
    def with_whole(model, target, parts, parameter):
        layers = iter(x for key, x in model.named_parameters() if parameter in key)
        return lambda tensors: merged(tensors, target, parts, lambda *_: next(layers))

    model = original("qwen3next")
    edit = with_whole(model, "ssm_in", ["attn_qkv", "attn_gate"], "in_proj_qkvz")
    assert_is(read(edited(converted("qwen3next", tmp_path), edit)), model)

    model, settings = original("deepseek2"), {"key_length": 40, "value_length": 16, "head_count_kv": 4}
    settings = {f"attention__{key}": x for key, x in settings.items()}
    settings |= {"attention__key_length_mla": None, "attention__value_length_mla": None}
    edit = with_whole(model, "attn_kv_b", ["attn_k_b", "attn_v_b"], "kv_b_proj")
    assert_is(read(edited(converted("deepseek2", tmp_path), edit, **settings)), model)


@pytest.mark.parametrize(
    ("name", "settings", "error", "pattern"),
    [
        ("smollm3", {"feed_forward_length": [64, 64, 32, 64]}, UnsupportedModelError, "feed_forward_length"),
        ("lfm2", {"attention__head_count_kv": [0]}, UnsupportedModelError, "head_count_kv"),
        ("lfm2", {"attention__sliding_window": 8}, UnsupportedModelError, "sliding_window = 8"),
        ("lfm2moe", {"expert_gating_func": 1}, UnsupportedModelError, "expert_gating_func = 1"),
        ("deepseek2", {"expert_weights_norm": True}, UnsupportedModelError, "expert_weights_norm"),
        ("granite", {"rope__scaling__finetuned": False}, UnsupportedModelError, "finetuned = False"),
        ("gemma4", {"rope__dimension_count_swa": 8}, UnsupportedModelError, "dimension_count_swa = 8"),
        ("qwen35", {"ssm__time_step_rank": 0}, SourceError, "wrong type or size"),
        ("qwen35", {"ssm__group_count": 4}, SourceError, r"of the shape .*, against its settings"),
        ("qwen35", {"ssm__conv_kernel": None}, SourceError, r"lacks qwen35\.ssm\.conv_kernel"),
    ],
)
def test_settings_that_cannot_be_followed(tmp_path, name, settings, error, pattern):
    with pytest.raises(error, match=pattern):
        read(edited(converted(name, tmp_path), **settings))


@pytest.mark.parametrize(
    ("name", "missing"), [("gpt-oss", "ffn_up_exps.weight"), ("deepseek2", "attn_v_b.weight")]
)
def test_half_of_a_joined_tensor(tmp_path, name, missing):
    path = edited(
        converted(name, tmp_path), lambda found: {k: x for k, x in found.items() if missing not in k}
    )
    with pytest.raises(SourceError, match="shape"):
        read(path)


# Settings that others repeat or override, and those of parts that the model does not have.
IDLE = {
    "gpt-oss": "feed_forward_length",
    **dict.fromkeys(["gemma4", "llama4"], "rope.scaling.type"),
    "deepseek2": "attention.head_count_kv attention.key_length attention.value_length "
    "rope.scaling.yarn_log_multiplier",
    "qwen3vl": "n_deepstack_layers rope.dimension_sections",
    "qwen3vlmoe": "n_deepstack_layers rope.dimension_sections expert_shared_feed_forward_length",
    **dict.fromkeys(["qwen3next", "qwen35", "qwen35moe"], "full_attention_interval"),
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], "rope.dimension_count"),
    **dict.fromkeys(
        ["granite", "granitemoe"],
        "ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_setting_is_followed_or_refused(tmp_path, name):
    file = open_gguf(converted(name, tmp_path))

    def config(changes):
        try:
            return gguf_config(replace(file, metadata=file.metadata | changes))
        except (UnsupportedModelError, SourceError):
            return None

    keys = {key.replace("{arch}", file.architecture) for key in gguf_keys() if key.startswith("{arch}")}
    keys |= {key for key in file.metadata if key.startswith(f"{file.architecture}.")}
    stated = config({})
    idle = {key.partition(".")[2] for key in keys if config({key: 7}) == stated}
    rope = {"rope.scaling.finetuned", "rope.scaling.original_context_length"}  # without a scaling
    assert idle - rope - {"vocab_size"} <= set(IDLE.get(file.architecture, "").split())
