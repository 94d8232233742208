"""A build, from a checkpoint to an artifact."""

import contextlib
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import GRAPH_FILE, AttentionLayer, Library, Manifest, ModelInfo
from tvm_stack.artifact.reader import open_artifact
from tvm_stack.artifact.writer import reuse_file, staged_folder, write_manifest
from tvm_stack.backends.base import Backend
from tvm_stack.backends.link import find_compiler
from tvm_stack.compiler.calls import module_calls, shape_of
from tvm_stack.compiler.check import check_graph
from tvm_stack.compiler.library import LoweredLibrary, make_backend
from tvm_stack.compiler.options import BuildOptions
from tvm_stack.compiler.pipeline import PassRunner, graph_passes
from tvm_stack.compiler.progress import Progress
from tvm_stack.compiler.store import store_weights
from tvm_stack.errors import BuildError, OldToolchainError, TvmStackError
from tvm_stack.frontend.hub import Location
from tvm_stack.frontend.huggingface import import_decoder, refusal
from tvm_stack.frontend.source import SourceModel, first_line, quiet_transformers
from tvm_stack.frontend.to_relax import Precision
from tvm_stack.frontend.tokenizer import export_text
from tvm_stack.kernels.ops import PAGE_SIZE, Attention
from tvm_stack.profiles import Profile
from tvm_stack.runtime.host import usable_cores
from tvm_stack.version import __version__


def build_artifact(location: Location, options: BuildOptions, output: Path, progress: Progress) -> None:
    backends = _backends(options.profiles, options.optional)
    with staged_folder(output) as folder, quiet_transformers(), _compiler_errors(location.name):
        with progress.stage(f"Importing {location.name}"):
            source = SourceModel(location)
            graph = import_decoder(source, Precision(options.matrices, options.vocabulary, options.kv_dtype))
            passes = PassRunner(options.dump and options.dump / "graph")
            passes.record(graph, "Import")
            graph = passes.run(graph, graph_passes())
            model = _describe(graph, source, options)
            text = export_text(location.folder, folder, model.vocab_size)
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
            f"Writing {options.quant} weights", sum(math.prod(w.shape) for w in weights)
        ) as advance:
            store_weights(source, weights, folder, advance)
        (folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
        manifest = Manifest(
            tvmstack_version=__version__,
            tvm_version=tvm.__version__,
            name=location.name,
            source=location.source,
            quant=options.quant,
            model=model,
            text=text,
            check_error=float(f"{check_error:.1e}"),
            libraries=_compile(graph, backends, folder, options.dump, progress),
            weights=tuple(weights),
            files={},
        )
        write_manifest(folder, manifest)


def add_targets(artifact: Path, options: BuildOptions, output: Path, progress: Progress) -> None:
    """Compile an artifact's own graph for more targets. Its source is not needed."""
    backends, manifest = _backends(options.profiles, options.optional), open_artifact(artifact)
    names = {profile.name for profile in backends}
    kept = [library for library in manifest.libraries if library.target not in names]
    replaced = {name for library in manifest.libraries for name in library.files}
    replaced -= {name for library in kept for name in library.files}
    with staged_folder(output) as folder, _compiler_errors(manifest.name):
        for name in manifest.files.keys() - replaced:
            reuse_file(artifact / name, folder / name)
        graph = tvm.ir.load_json((folder / GRAPH_FILE).read_text(encoding="utf-8"))
        added = _compile(graph, backends, folder, options.dump, progress)
        write_manifest(folder, replace(manifest, libraries=(*kept, *added)))


@contextlib.contextmanager
def _compiler_errors(name: str) -> Iterator[None]:
    """Any model may come, and TVM reports what it cannot compile as errors of many kinds."""
    try:
        yield
    except (TvmStackError, OSError):
        raise
    except Exception as error:
        raise BuildError(
            f"The compiler failed on {name} ({type(error).__name__}: {first_line(error)}). "
            "`--dump DIR` shows the last pass that ran, and `tvm_stack.build` in Python gives the traceback."
        ) from error


def _backends(profiles: Sequence[Profile], optional: Collection[str] = ()) -> dict[Profile, Backend]:
    """Made first, so that a missing tool or a bad schedule stops the build before any long work."""
    find_compiler()
    backends, failures = {}, {}
    for profile in profiles:
        try:
            backends[profile] = make_backend(profile)
        except OldToolchainError as error:
            failures[profile] = error
    for profile, failure in failures.items():
        if profile.name not in optional or type(profile) not in map(type, backends):
            raise failure
    for profile, failure in failures.items():
        warnings.warn(f"The variant {profile.name} is left out. {failure}", stacklevel=4)
    return backends


def _compile(
    graph: tvm.IRModule, backends: dict[Profile, Backend], folder: Path, dump: Path | None, progress: Progress
) -> tuple[Library, ...]:
    title = f"Compiling for {', '.join(profile.name for profile in backends)}"
    with progress.stage(title, len(backends)) as advance, ThreadPoolExecutor(usable_cores()) as pool:
        lowered = [LoweredLibrary(graph, profile, backend, dump) for profile, backend in backends.items()]
        jobs = [pool.submit(library.compile, folder) for library in lowered]
        for job in jobs:
            job.add_done_callback(lambda _: advance(1))
        return tuple(job.result() for job in jobs)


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
