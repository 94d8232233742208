"""Each GGUF type in random blocks, beside what the gguf package makes of them."""

import math

import gguf
import numpy as np
import pytest

from tests.checkpoints.gguf_writer import write_gguf
from tests.checkpoints.reading import read, stored
from tests.models import tiny_model
from tvm_stack.checkpoints.gguf.blocks import EXACT
from tvm_stack.formats import FORMATS, array_types

SIZES = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 16, "num_attention_heads": 4}


def random_blocks(rows, columns, kind, largest=1e4):
    """Every byte is random, but for blocks whose values would be huge, tiny or not finite."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(40 * rows * columns // count, size), dtype=np.uint8)
    if kind.name == "NVFP4":  # its FP8 scales have no sign
        blocks[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(peaks > 1e-20) & (peaks < largest)][: rows * columns // count].reshape(rows, -1)


def with_down_projection(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    model, data = tiny_model(**SIZES, num_hidden_layers=1), np.tile(random_blocks(16, 768, kind), (16, 1))
    path = write_gguf(model, tmp_path / "a.gguf", tensors={"blk.0.ffn_down.weight": (data, name)})
    found, kept = stored(read(path), [down := "model.layers.0.mlp.down_proj.weight"])
    return *found[down], kept, data, gguf.dequantize(data, kind)


@pytest.mark.parametrize("name", EXACT)
def test_values_are_kept_at_about_their_size(tmp_path, name):
    form, values, kept, data, expected = with_down_projection(tmp_path, name)
    np.testing.assert_array_equal(values, expected)
    assert kept.notice is None and kept.quant == form == EXACT[name][0]
    arrays = array_types(values.shape, FORMATS[form])
    assert sum(math.prod(a.shape) * np.dtype(a.dtype).itemsize for a in arrays) <= 1.06 * data.size


def test_another_type_is_rounded_and_reported(tmp_path):
    form, values, kept, _, expected = with_down_projection(tmp_path, "IQ3_S")
    assert form == "q8" and "1 from IQ3_S to q8" in kept.notice
    assert np.abs(values - expected).max() <= np.abs(expected).max() / 250
