"""Each RoPE scaling matches Transformers past the original context, from a config or an override."""

import json

import numpy as np
import pytest
import transformers

import tvm_stack
from tests.compiler.comparing import assert_close, build_and_compare, compare_graph, fused_graph, open_source
from tests.models import BEST_VARIANT, expected_logits, save, tiny_model
from tvm_stack.artifact.manifest import LengthRule
from tvm_stack.artifact.reader import read_manifest
from tvm_stack.errors import BuildError, UnsupportedModelError
from tvm_stack.frontend.decoder import rotary
from tvm_stack.frontend.decoder.rope_scaling import apply_rope_scaling

ORIGINAL = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}
LONGROPE = {"rope_type": "longrope", **ORIGINAL, **FACTORS}
DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}
MSCALES, EXPERTS = {"short_mscale": 1.1, "long_mscale": 1.4}, {"num_local_experts": 3}
LATENT = {"num_key_value_heads": 6, "qk_rope_head_dim": 12, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 1}


def model_with(scaling, context, kind="llama", **options):
    rope = {"rope_theta": 100.0, "rope_type": "default", **scaling}
    return tiny_model(
        kind, num_hidden_layers=1, max_position_embeddings=context, rope_parameters=rope, **options
    )


# llama3 and linear are among the whole builds of test_architectures.py and test_refusals.py.
@pytest.mark.parametrize(
    ("kind", "scaling", "options", "rule"),
    [
        ("llama", DYNAMIC, {}, None),
        ("llama", {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5}, {}, None),
        ("phi3", LONGROPE | {"long_factor": FACTORS["short_factor"]}, ORIGINAL, None),
        # Its rotation is a complex number.
        ("deepseek_v2", LONGROPE | {"factor": 1.5}, LATENT, LengthRule(32, gradual=False, recomputes=False)),
        # Its rotary module also chooses a scale by the largest position.
        ("phimoe", LONGROPE | MSCALES, EXPERTS | ORIGINAL, LengthRule(32, gradual=False, recomputes=True)),
    ],
)
def test_a_short_and_a_long_text_match_in_every_chunk(kind, scaling, options, rule, tmp_path):
    model = model_with(scaling, 48, kind, **options)
    source = open_source(save(model, tmp_path))
    assert (source.max_context, source.rotary.rule) == (48, rule)
    compare_graph(source, model, 32, 48)


def test_an_override_with_yarn_extends_the_context(tmp_path):
    """The model is Llama 2's kind: as many KV heads as heads, and no scaling of its own."""
    yarn = {"rope_type": "yarn", "factor": 3.0}
    plain, scaled = (model_with(*args, num_key_value_heads=6) for args in (({}, 32), (yarn | ORIGINAL, 96)))
    build_and_compare(plain, tmp_path, scaled, rope_scaling=yarn)
    assert read_manifest(tmp_path / "out").model.max_context == 96


def test_an_override_with_dynamic_scaling_changes_only_full_attention(tmp_path):
    def gemma(scaling):
        plain = {"rope_type": "default", "rope_theta": 100.0}
        rope = {"sliding_attention": plain, "full_attention": plain | scaling}
        return tiny_model(
            "gemma3_text", max_position_embeddings=24, layer_types=[*rope], rope_parameters=rope
        )

    source = open_source(save(gemma({}), tmp_path), rope_scaling=json.dumps(DYNAMIC))
    assert (source.max_context, source.rotary.rule) == (72, LengthRule(24, gradual=True, recomputes=False))
    compare_graph(source, gemma(DYNAMIC), 40)


def test_a_short_context_takes_longropes_short_factors(tmp_path):
    model = model_with(LONGROPE, 64, "phi3", **ORIGINAL)
    source = open_source(save(model, tmp_path), rope_scaling='{"max_position_embeddings": 32}')
    assert source.rotary.rule is None
    compare_graph(source, model, 32)


def test_the_source_forgets_a_longer_text(tmp_path):
    """Transformers' own module keeps the frequencies of the longest text that it has seen."""
    source = open_source(save(model_with({}, 24), tmp_path), rope_scaling=json.dumps(DYNAMIC))
    tokens = np.arange(60, dtype=np.int32)[None]
    source.logits(tokens)
    assert_close(source.logits(tokens[:, :30])[0], expected_logits(model_with(DYNAMIC, 24), tokens[0, :30]))


@pytest.mark.parametrize("choose", [lambda _, long, short: long, lambda _, long, short: short])
def test_the_builds_check_sees_both_sides_of_the_threshold(tmp_path, monkeypatch, choose):
    monkeypatch.setattr(rotary, "_choose", choose)
    source = save(model_with(LONGROPE, 64, "phi3", **ORIGINAL), tmp_path / "model")
    with pytest.raises(UnsupportedModelError, match="does not reproduce it"):
        tvm_stack.build(source, BEST_VARIANT, "f32", output=tmp_path / "out")


def test_any_other_look_at_the_length_is_refused(tmp_path):
    model = model_with({"rope_type": "linear", "factor": 2.0, **ORIGINAL, **MSCALES}, 48, "phimoe", **EXPERTS)
    with pytest.raises(UnsupportedModelError, match=r"depend on the data in model\.rotary_emb"):
        fused_graph(open_source(save(model, tmp_path)))


def config_of(kind="llama", **fields):
    return transformers.AutoConfig.for_model(kind, max_position_embeddings=1000, **fields)


def test_an_override_replaces_the_scaling_and_keeps_the_base():
    before = {"rope_type": "yarn", "factor": 8.0, "beta_fast": 16, "original_max_position_embeddings": 500}
    config = config_of(rope_parameters=before | {"rope_theta": 5e5})
    assert apply_rope_scaling(config, None) == 4000
    assert apply_rope_scaling(config, '{"type": "linear", "factor": 3}') == 1500
    assert config.rope_parameters == {"rope_type": "linear", "factor": 3.0, "rope_theta": 5e5}


def test_windowed_layers_keep_their_own_parameters():
    config = config_of("gemma3_text")
    windowed = dict(config.rope_parameters["sliding_attention"])
    assert apply_rope_scaling(config, '{"rope_type": "linear", "factor": 2}') == 2000
    assert config.rope_parameters["full_attention"]["factor"] == 2
    assert config.rope_parameters["sliding_attention"] == windowed


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("llama", "yarn", "JSON is malformed.*such as"),
        ("llama", "[]", "Expected `object`"),
        ("llama", "{}", "empty"),
        ("llama", '{"factor": 2}', "rope_type is null, and not one of default, linear"),
        ("llama", '{"rope_type": "invented"}', 'rope_type is "invented"'),
        ("llama", '{"rope_type": "yarn"}', "missing required field `factor`"),
        ("llama", '{"rope_type": "yarn", "factor": 0.5}', ">= 1.*factor"),
        ("llama", '{"rope_type": "yarn", "factor": "2"}', "got `str`.*factor"),
        ("llama", '{"rope_type": "linear", "factor": 2, "facter": 2}', "unknown field `facter`"),
        ("llama", '{"max_position_embeddings": 0}', ">= 3.*max_position_embeddings"),
        ("llama", '{"rope_type": "linear", "factor": 1e6}', "context of 1000000000"),
        ("llama", json.dumps(LONGROPE | {"long_factor": [2.0]}), "long_factor each need a number"),
        ("gpt2", '{"rope_type": "linear", "factor": 2}', "gpt2 has none"),
        ("phi3", '{"rope_type": "linear", "factor": 2}', "phi3 model does not take"),
    ],
)
def test_a_bad_override(kind, text, pattern):
    with pytest.raises(BuildError, match=pattern):
        apply_rope_scaling(config_of(kind), text)


def test_an_invented_kind_in_the_config_is_named(tmp_path):
    config = config_of().to_dict() | {"rope_parameters": {"rope_type": "invented", "rope_theta": 1e4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match="does not know the rope_type 'invented'"):
        open_source(tmp_path)
