"""A model that also takes images or audio builds its language model, as the whole model runs it on text."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llava import modeling_llava

from benchmarks.tiny_models import VOCABULARY, save_tiny, tiny_config, tiny_model
from tests.compiler.comparing import assert_close, compare_graph, fused_graph, open_source
from tests.models import BEST_VARIANT, expected_logits
from tvm_stack.building.check import check_graph
from tvm_stack.building.language import _describe
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.hub import Location, locate
from tvm_stack.errors import SourceError, UnsupportedModelError
from tvm_stack.frontend.decoder.reference import source_logits
from tvm_stack.frontend.kinds import identify
from tvm_stack.ir.calls import module_calls
from tvm_stack.ops import Attention


@pytest.fixture
def llava():
    return tiny_model(tiny_config("llava"))


def without_tensors(folder, word):
    path = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if word not in name}, path)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "voxtral"])
def test_rope_with_three_axes_and_an_audio_tower(kind, tmp_path):
    model = tiny_model(tiny_config(kind))
    source = open_source(save_tiny(model, tmp_path))
    assert isinstance(identify(tmp_path, None, source.location.options), Location)
    graph = compare_graph(source, model, 20)
    assert [call.op.rotary_dim for call in module_calls(graph) if isinstance(call.op, Attention)] == [20, 20]
    assert not source.unused
    assert source.parameter_count == model.get_decoder().num_parameters() + sum(
        x.numel() for x in model.lm_head.parameters() if x is not model.get_input_embeddings().weight
    )


def test_a_wrapper_that_insists_on_an_image(tmp_path):
    model = tiny_model(tiny_config("blip-2"))
    compare_graph(open_source(save_tiny(model, tmp_path)), model.language_model, 20)


def test_what_the_wrapper_does_to_text_is_followed_or_refused(llava, tmp_path, monkeypatch):
    forward = modeling_llava.LlavaModel.forward

    def change(function):
        def changed(self, *args, **options):
            result = forward(self, *args, **options)
            result.last_hidden_state = function(self, result.last_hidden_state)
            return result

        monkeypatch.setattr(modeling_llava.LlavaModel, "forward", changed)

    change(lambda self, x: torch.tanh(x) * self.multi_modal_projector.linear_2.bias)
    compare_graph(open_source(save_tiny(llava, tmp_path)), llava, 20)
    without_tensors(tmp_path, "linear_2.bias")
    with pytest.raises(SourceError, match=r"lacks the tensor model\.multi_modal_projector\.linear_2\.bias,"):
        fused_graph(open_source(tmp_path))
    change(lambda self, x: x - x.mean(1, keepdim=True))
    with pytest.raises(UnsupportedModelError, match="mixes tokens outside attention: mean"):
        fused_graph(open_source(tmp_path))


def test_a_checkpoint_needs_no_tower_but_all_of_its_language_model(llava, tmp_path):
    ids = list(range(VOCABULARY - 20, VOCABULARY))  # the image's placeholder is among them
    assert_close(source_logits(locate(str(save_tiny(llava, tmp_path))), ids), expected_logits(llava, ids))
    without_tensors(tmp_path, "vision_tower")
    open_source(tmp_path).require_tensors()
    without_tensors(tmp_path, "layers.1.mlp.up_proj")
    with pytest.raises(SourceError, match=r"lacks the tensor model\.language_model\.layers\.1\.mlp\.up_proj"):
        open_source(tmp_path).require_tensors()


def test_architectures_chooses_between_a_wrapper_and_its_class_for_text(tmp_path):
    model = tiny_model(tiny_config("mllama"))
    path, ids = save_tiny(model, tmp_path) / "config.json", np.int32([[3, 1, 4]])
    for name in ("MllamaForConditionalGeneration", "MllamaForCausalLM"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"architectures": [name]}))
        source = open_source(tmp_path)
        assert type(source.module).__name__ == name
        assert_close(source.logits(ids)[0], expected_logits(model, ids[0]))


def test_ruled_out_tokens_do_not_blind_the_check(tmp_path, monkeypatch):
    """Chameleon gives its image tokens the lowest f32, beside which any other error would look small."""
    model = tiny_model(tiny_config("chameleon"))
    source = open_source(save_tiny(model, tmp_path))
    graph = fused_graph(source)
    described = _describe(graph, source, build_options(BEST_VARIANT, "f32", None, None))
    assert (expected_logits(model, [5, 6])[:, 100] < -1e38).all()
    assert 0 < check_graph(graph, source, described) < 1e-5
    monkeypatch.setattr(source.module.model.norm, "forward", lambda x: x)
    with pytest.raises(UnsupportedModelError, match="does not reproduce it"):
        check_graph(graph, source, described)
