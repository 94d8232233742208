"""benchmarks/architectures.py, which tries every Transformers type."""

from benchmarks import architectures
from benchmarks.tiny_models import WINDOW, tiny_config
from tests.models import BEST_VARIANT


def test_a_shrunk_config_keeps_each_kind_of_layer():
    config = tiny_config("gemma3").text_config
    assert set(config.layer_types) == {"sliding_attention", "full_attention"}
    assert config.sliding_window == WINDOW and config.num_hidden_layers <= 3


def test_the_table_has_each_outcome():
    results = {kind: architectures.try_type(kind, BEST_VARIANT, quick=True) for kind in ("bart", "doge")}
    page = architectures.page(results)
    assert "| Passes the graph check | `bart` |" in page
    assert "| Refused: it computes with the attention mask itself | `doge` |" in page
