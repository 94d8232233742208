"""The fused ops of exported transformers, against ONNX Runtime."""

import numpy as np
import pytest

from tests.frontend.onnx.graphs import MICROSOFT, Built, Graph

HEADS, KV_HEADS, WIDTH, POSITIONS = 14, 2, 16, 24
HIDDEN = HEADS * WIDTH


def decoder_graph():
    """As ONNX Runtime's model builder writes one: the lengths come from the mask."""
    g = Graph()
    q = g.input("q", "batch", "new", HIDDEN)
    k, v = (g.input(name, "batch", "new", KV_HEADS * WIDTH) for name in "kv")
    past = [g.input(f"past.{name}", "batch", KV_HEADS, "past", WIDTH) for name in ("key", "value")]
    mask = g.input("mask", "batch", "total", dtype="int64")
    lengths = g.Cast(g.Sub(g.ReduceSum(mask, [1]), [1]), to=6), g.Cast(g.Gather(g.Shape(mask), 1), to=6)
    tables = g.normal(2, POSITIONS, WIDTH // 2)
    common = {"domain": MICROSOFT, "num_heads": HEADS, "kv_num_heads": KV_HEADS, "outputs": 3}
    packed = g.Concat(q, k, v, axis=2), None, None
    g.output(
        plain=g.GroupQueryAttention(q, k, v, *past, *lengths, *tables, do_rotary=1, **common),
        packed=g.GroupQueryAttention(
            *packed, *past, *lengths, *tables, None, None, g.normal(HEADS), do_rotary=1, rotary_interleaved=1,
            local_window_size=3, softcap=2.0, scale=0.3, **common,
        ),
    )  # fmt: skip
    return g


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    with Built(decoder_graph(), tmp_path_factory.mktemp("decoder")) as built:
        yield built


@pytest.mark.parametrize(
    ("past", "new", "lengths"),
    [(0, 7, [7, 4]), (0, 1, [1]), (9, 1, [10, 6, 1]), (5, 6, [11]), (12, 1, [5, 3]), (12, 4, [4])],
    ids=["padded prompts", "one token", "ragged decode", "chunk", "fixed buffer", "prompt into a buffer"],
)
def test_group_query_attention(decoder, past, new, lengths):
    total = max(lengths)
    sizes = {"batch": len(lengths), "past": past, "new": new, "total": total}
    feeds = decoder.graph.feeds(sizes, mask=np.arange(total) < np.array(lengths)[:, None])
    assert decoder.mismatches(feeds) == []


def encoder_graph():
    g = Graph(opset=23)
    ids, mask = (g.input(name, "batch", "n", dtype="int32") for name in ("ids", "mask"))
    fused = {"domain": MICROSOFT}
    tables = g.normal(7, 32), g.normal(POSITIONS, 32), g.normal(2, 32)
    x, lengths = g.EmbedLayerNormalization(ids, mask, *tables, *g.normal(2, 32), mask, outputs=2, **fused)
    projection = g.normal(32, 96) / 6, g.normal(96)
    attended = g.Attention(x, *projection, lengths, num_heads=2, **fused)
    skipped = g.SkipLayerNormalization(attended, x, *g.normal(3, 32), outputs=4, **fused)
    simplified = g.SkipSimplifiedLayerNormalization(attended, x, *g.normal(2, 32), outputs=4, **fused)
    angles, positions = g.normal(2, POSITIONS, 4), g.Cast(ids, to=7)
    packed = g.random.integers(256, size=(5, 2, 8), dtype=np.uint8)
    wide = g.Add(g.Unsqueeze(ids, [2]), np.full(700, 250, np.int32))  # its products pass 2**24 in all
    blocks = {"K": 32, "N": 5, "block_size": 16, **fused}
    g.output(
        lengths=lengths,
        skipped=skipped[::3],
        simplified=simplified[::3],
        rms=g.SimplifiedLayerNormalization(x, g.normal(32), epsilon=0.1),
        gelu=[
            g.BiasGelu(x, g.normal(32), **fused),
            g.FastGelu(x, g.normal(32), **fused),
            g.QuickGelu(x, **fused),
        ],
        cross=g.MultiHeadAttention(x, attended, attended, projection[1], mask, num_heads=2, **fused),
        standard=g.Attention(x, x, attended, q_num_heads=2, kv_num_heads=2, is_causal=1),
        rotary=g.RotaryEmbedding(x, *angles, positions, num_heads=2, rotary_embedding_dim=8),
        offset_rotary=g.RotaryEmbedding(x, [3], *angles, interleaved=1, **fused),
        integers=g.MatMulInteger(
            g.Cast(wide, to=2), g.random.integers(100, 128, (700, 2), np.uint8), np.uint8(1)
        ),
        four_bits=g.MatMulNBits(x, packed, g.normal(5, 2), **blocks),
        zero_points=g.MatMulNBits(x, packed, g.normal(10), packed[:, 0, 0], None, g.normal(5), **blocks),
        rows=g.GatherBlockQuantized(packed.reshape(5, 16), ids, g.normal(5, 2), block_size=16, **fused),
    )
    return g


def test_the_ops_of_an_optimized_encoder(tmp_path):
    with Built(encoder_graph(), tmp_path) as built:
        for lengths in ([1], [6, 2, 5]):
            mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
            ids = np.random.default_rng(0).integers(5, size=mask.shape)
            assert built.mismatches({"ids": np.int32(ids), "mask": np.int32(mask)}, 1e-4) == []


@pytest.mark.parametrize(("past", "present"), [("past", "total"), (8, 8)], ids=["growing", "fixed"])
def test_lengths_that_are_inputs(tmp_path, past, present):
    """They cannot decide the cache's size, so the file's own shapes do."""
    g = Graph()
    qkv = g.input("qkv", "batch", "new", 4 * WIDTH)
    cache = [g.input(name, "batch", 1, past, WIDTH) for name in "kv"]
    lengths = g.input("last", "batch", dtype="int32"), g.input("total", 1, dtype="int32")
    made = g.GroupQueryAttention(
        qkv, None, None, *cache, *lengths, domain=MICROSOFT, num_heads=2, kv_num_heads=1, outputs=3
    )
    g.nodes[-1].output[1] = "present"
    g.outputs["present"] = ("float32", ["batch", 1, present, WIDTH])
    g.output(y=made[::2])
    with Built(g, tmp_path) as built:
        assert built.mismatches(g.feeds({"batch": 2, "new": 1, "past": 4}, last=[4, 2], total=[5])) == []
