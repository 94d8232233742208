"""FuseHeadNorm takes the norms of single heads, leaves any other, and keeps the model's logits."""

import pytest

from tests.models import save, tiny_model
from tvm_stack.building.check import check_graph
from tvm_stack.building.language import _describe
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.hub import locate
from tvm_stack.compiler.passes.head_norm import fuse_head_norm
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.importer import import_decoder
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.frontend.decoder.to_relax import Precision
from tvm_stack.ir.calls import module_calls
from tvm_stack.ops import Attention, Norm

LAYER_NORMS = {"qk_layernorm": True, "num_key_value_heads": 6, "head_dim": None}


@pytest.mark.parametrize(
    ("kind", "options", "offset"),
    [
        ("gemma3_text", {}, 1.0),
        ("olmo2", {}, None),  # one norm over all heads
        ("phi", LAYER_NORMS, None),  # each head's is centered, and has a bias
    ],
)
def test_only_the_rms_norm_of_one_head_is_fused(kind, options, offset, tmp_path):
    source = SourceModel(locate(str(save(tiny_model(kind, num_hidden_layers=1, **options), tmp_path))))
    graph = import_decoder(source, Precision(FORMATS["f32"], FORMATS["f32"], "float32"))
    graph = PassRunner(None).run(graph, graph_passes())
    fused = fuse_head_norm(graph)
    before, after = ([call.op for call in module_calls(mod)] for mod in (graph, fused))
    if offset is None:
        assert after == before
        return
    (op,) = (op for op in after if isinstance(op, Attention))
    assert op.q_norm.offset == op.k_norm.offset == offset
    assert op.q.width == op.k.width == op.v.width  # all three come straight from the projection
    assert not any(isinstance(other, Norm) and other.width == op.head_dim for other in after)
    model = _describe(graph, source, build_options("cpu", "f32", None, None))
    assert check_graph(fused, source, model) < 1e-5
