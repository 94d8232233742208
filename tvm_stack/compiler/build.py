"""A build, from a checkpoint to an artifact."""

import math
import warnings
from pathlib import Path

import tvm

from tvm_stack.artifact.manifest import GRAPH_FILE, AttentionLayer, Manifest, ModelInfo
from tvm_stack.artifact.writer import staged_folder, write_manifest
from tvm_stack.compiler.calls import module_calls, shape_of
from tvm_stack.compiler.check import check_graph
from tvm_stack.compiler.kept import KeptValues
from tvm_stack.compiler.library import LoweredLibrary
from tvm_stack.compiler.options import BuildOptions
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.compiler.progress import Progress
from tvm_stack.compiler.store import store_weights
from tvm_stack.compiler.targets import add_targets as add_targets
from tvm_stack.compiler.targets import compile_libraries, compiler_errors, make_backends
from tvm_stack.frontend.hub import Location
from tvm_stack.frontend.huggingface import import_decoder, open_decoder, refusal
from tvm_stack.frontend.source import SourceModel, quiet_transformers
from tvm_stack.frontend.to_relax import Precision
from tvm_stack.frontend.tokenizer import export_source_text
from tvm_stack.kernels.ops import PAGE_SIZE, Attention
from tvm_stack.version import __version__


def build_artifact(location: Location, options: BuildOptions, output: Path, progress: Progress) -> None:
    backends = make_backends(options.profiles, options.optional)
    with staged_folder(output) as folder, quiet_transformers(), compiler_errors(location.name):
        with progress.stage(f"Importing {location.name}"):
            source = open_decoder(location)
            kept = KeptValues(source, options)
            precision = Precision(options.matrices, options.vocabulary, options.kv_dtype, kept.formats)
            graph = import_decoder(source, precision)
            passes = PassRunner(options.dump and options.dump / "graph")
            passes.record(graph, "Import")
            graph = passes.run(graph, graph_passes())
            model = _describe(graph, source, options)
            text = export_source_text(location, folder, model.vocab_size)
        if source.unused:
            warnings.warn(
                f"{len(source.unused)} tensors of the checkpoint are not part of the model that config.json "
                f"describes, and are left out: {', '.join(source.unused[:3])}.",
                stacklevel=3,
            )
        with progress.stage("Checking the graph against Transformers"):
            check_error = check_graph(graph, source, model, folder)
        weights = list(
            {call.weight.name: call.weight for call in module_calls(graph) if call.weight}.values()
        )
        with progress.stage(
            f"Writing {kept.quant} weights", sum(math.prod(w.shape) for w in weights)
        ) as advance:
            store_weights(source, weights, folder, advance, kept.encode)
        if kept.notice:
            warnings.warn(kept.notice, stacklevel=3)
        (folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
        manifest = Manifest(
            tvmstack_version=__version__,
            tvm_version=tvm.__version__,
            name=location.name,
            source=location.source,
            quant=kept.quant,
            kept_formats=bool(kept.formats),
            requantized=kept.requantized,
            model=model,
            text=text,
            check_error=float(f"{check_error:.1e}"),
            libraries=compile_libraries(LoweredLibrary, graph, backends, folder, options.dump, progress),
            weights=tuple(weights),
            files={},
        )
        write_manifest(folder, manifest)


def _describe(graph: tvm.IRModule, source: SourceModel, options: BuildOptions) -> ModelInfo:
    ops = [call.op for call in module_calls(graph) if isinstance(call.op, Attention)]
    inputs, outputs = len(source.module.get_input_embeddings().weight), shape_of(graph["head"].body)[1]
    if inputs < outputs:
        raise refusal(source, f"it predicts {outputs} tokens, but can read only {inputs} of them back")
    return ModelInfo(
        model_type=source.config.model_type,
        parameters=sum(parameter.numel() for parameter in source.module.parameters()),
        vocab_size=outputs,
        input_vocab_size=inputs,
        max_context=source.max_context,
        page_size=PAGE_SIZE,
        kv_dtype=options.kv_dtype,
        layers=tuple(AttentionLayer(op.q.count, op.k.count, op.head_dim, op.window) for op in ops),
    )
