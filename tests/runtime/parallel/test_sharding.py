"""The pass, on graphs: what each rank holds, and that together they are the source model."""

import dataclasses
import re

import numpy as np
import pytest

import tvm_stack
from tests.compiler.test_layer_kinds import LATENT
from tests.models import save, tiny_model
from tvm_stack.artifact.weights import Weight
from tvm_stack.building import language as build
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.hub import locate
from tvm_stack.compiler.parallel import parts
from tvm_stack.compiler.parallel.cuts import Cut
from tvm_stack.errors import BuildError, UnsupportedModelError
from tvm_stack.formats import FORMATS, codec_of, dequantize, quantize
from tvm_stack.frontend.decoder.importer import open_decoder
from tvm_stack.ir.calls import attention_layers, module_weights, shape_of
from tvm_stack.support.progress import Progress

pytestmark = pytest.mark.filterwarnings("ignore:The . ranks hold")

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
NO_GROUPS = {"head_dim": None, "num_key_value_heads": None}


def split(folder, kind, ranks, quant="f32", **sizes):
    source = open_decoder(locate(str(save(tiny_model(kind, **sizes), folder / "source"))))
    options = dataclasses.replace(build_options("cpu-portable", quant, None, None), ranks=ranks)
    return build._Build(source, options, {}, folder, Progress(False))._ranks, source


@pytest.mark.parametrize(
    ("kind", "quant", "sizes", "sums", "heads"),
    [
        ("gpt_oss", "f32", EXPERTS, 2, [(3, 1), (3, 1)]),  # sinks, and experts with biases
        ("gpt_neox", "f32", NO_GROUPS, 1, [(1, 1), (2, 2), (1, 1), (2, 2)]),  # attention beside the MLP
        ("cohere", "f32", {}, 2, [(1, 1)] * 6),  # a RoPE that stays in the graph; KV heads are copied
        ("olmo2", "q4", {}, 2, [(3, 1), (6, 2)]),  # a norm of all heads; a group of weights spans two
        ("deepseek_v3", "f32", LATENT | {"v_head_dim": 8}, 2, [(2, 1)] * 3),  # every rank caches the latent
        ("bloom", "f32", NO_GROUPS, 2, [(3, 3)] * 2),  # each rank has its own heads' slopes
    ],
)
def test_the_ranks_together_are_the_source(tmp_path, kind, quant, sizes, sums, heads):
    layers = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if kind == "gpt_oss" else {})
    ranks, source = split(tmp_path, kind, len(heads), quant, **sizes | layers)
    assert ranks.check(source) < 1e-5
    assert [(layer.heads, layer.kv_heads) for (layer,) in map(attention_layers, ranks._graphs)] == heads
    assert {len(shard.sums) for shard in ranks._shards} == {sums}
    logits = [shape_of(graph["head"].body)[1] == ranks._model.vocab_size for graph in ranks._graphs]
    assert logits == [True] + [False] * (len(heads) - 1)
    for graph in ranks._graphs:  # no rank holds a whole matrix of the MLP
        names = [
            w.name for w in module_weights(graph) if re.search("down_proj|up_proj|h_to_4h|4h_to_h", w.name)
        ]
        assert names and all(name.endswith(":part") for name in names)
        whole_qkv = [w for w in module_weights(graph) if "v_proj.weight" in w.name and ":part" not in w.name]
        assert not whole_qkv or kind == "olmo2"


def test_the_build_refuses_ranks_that_are_wrong(tmp_path, monkeypatch):
    """Here every rank adds the bias."""
    monkeypatch.setattr(parts, "Cut", lambda *args, zeros=False, **named: Cut(*args, **named))
    ranks, source = split(tmp_path, "llama", 2, mlp_bias=True, num_hidden_layers=1)
    with pytest.raises(UnsupportedModelError, match="does not reproduce"):
        ranks.check(source)


@pytest.mark.parametrize("name", FORMATS)
def test_a_part_has_the_values_of_the_whole(name):
    form, values = FORMATS[name], np.random.default_rng(0).normal(size=(10, 804)).astype(np.float32)
    stored, step = quantize(values, form), codec_of(form).column_step
    runs = [[array[start : start + 3] for array in stored] for start in range(0, 10, 3)]
    for rows, columns in [((0, 1, 7, 9), None), (None, range(step, 2 * step)), ((4,), range(3 * step, 804))]:
        cut = Cut(Weight("w", (10, 804), form, ()), rows, columns)
        part, arrays = cut.weight("part"), list(map(np.concatenate, zip(*cut.apply(runs, form), strict=True)))
        assert [array.shape for array in arrays] == [kind.shape for kind in part.arrays.values()]
        whole = dequantize(stored, form, 804)[list(rows or range(10))][:, columns or range(804)]
        np.testing.assert_array_equal(dequantize(arrays, form, part.shape[1]), whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 7}, "6 attention heads.*at most 6"),
        ({"tensor_parallel": 0}, "whole number from 1 to 128"),
        ({"tensor_parallel": "2"}, "whole number"),
        ({"tensor_parallel": 2, "size": "1MB"}, "--size is for one device"),
    ],
)
def test_what_cannot_be_split_is_refused_before_any_long_work(llama, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(build._Build, "run", None)
    with pytest.raises(BuildError, match=message):
        tvm_stack.build(llama[1], "cpu-portable", output=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_too_few_groups_of_weights_are_refused(tmp_path):
    with pytest.raises(BuildError, match="fewer groups of 32 columns"):
        split(tmp_path, "llama", 4, "q4", intermediate_size=96, num_hidden_layers=1)
