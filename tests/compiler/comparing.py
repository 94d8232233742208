"""A tiny model beside Transformers: as a whole build, or, for a fifth of the time, as its fused graph."""

import numpy as np
import tvm

import tvm_stack
from tests.models import BEST_VARIANT, expected_logits, run_interleaved, save
from tvm_stack.building.check import StepInterpreter
from tvm_stack.checkpoints.hub import SourceOptions, locate
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.formats import FORMATS
from tvm_stack.frontend.decoder.importer import import_decoder, read_source
from tvm_stack.frontend.decoder.to_relax import Precision
from tvm_stack.ir.calls import module_calls


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=2e-4 * expected.std())


def build_and_compare(source, folder, reference=None, **options):
    """In chunked prefill and in decode, which must also give the same bits. Returns the graph's ops."""
    model, output = save(source, folder / "model"), folder / "out"
    artifact = tvm_stack.build(model, BEST_VARIANT, "f32", output=output, **options)
    texts = np.random.default_rng(0).integers(3, 259, (2, 90))
    with tvm_stack.load(artifact) as loaded:
        mixed = run_interleaved(loaded.runner, texts, [(70, 0), (1, 5), (0, 1), (1, 1), (18, 83)])
        decoded = run_interleaved(loaded.runner, texts, [(1, 1)] * 90)
    for text, logits, again in zip(texts, mixed, decoded, strict=True):
        assert_close(logits, expected_logits(reference or source, text))
        np.testing.assert_array_equal(again, logits)
    return [call.op for call in module_calls(tvm.ir.load_json((artifact / "graph.json").read_text()))]


def open_source(folder, **options):
    return read_source(locate(str(folder), options=SourceOptions(**options)))


def fused_graph(source, quant="f32"):
    graph = import_decoder(source, Precision(FORMATS[quant], FORMATS[quant], "float32"))
    return PassRunner(None).run(graph, graph_passes())


def compare_graph(source, reference, *lengths):
    """On two interleaved, chunked sequences of each length. Returns the graph."""
    graph, vocabulary = fused_graph(source), source.config.get_text_config().vocab_size
    for length in lengths:
        texts = np.random.default_rng(0).integers(vocabulary, size=(2, length), dtype=np.int32)
        ours = StepInterpreter(source).logits(graph, texts, (length, length))
        for text, logits in zip(texts, ours, strict=True):
            assert_close(logits, expected_logits(reference, text))
    return graph
