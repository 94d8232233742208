"""A build, from a tensor model to an artifact."""

import contextlib
import math
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import GRAPH_FILE, TensorManifest
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.artifact.weights import FORMATS
from tvm_stack.artifact.writer import staged_folder, with_files, write_manifest
from tvm_stack.backends.base import Backend
from tvm_stack.compiler.calls import module_calls
from tvm_stack.compiler.options import BuildOptions
from tvm_stack.compiler.pipeline import PassRunner
from tvm_stack.compiler.progress import Progress
from tvm_stack.compiler.store import store_weights
from tvm_stack.compiler.targets import Compiling, compile_libraries, compiler_errors, make_backends
from tvm_stack.compiler.tensor.check import Checked, check_model
from tvm_stack.compiler.tensor.graph import TensorGraph, dtype_of
from tvm_stack.compiler.tensor.library import TensorLibrary
from tvm_stack.compiler.tensor.pipeline import graph_passes
from tvm_stack.compiler.tensor.signature import describe_source
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.frontend.sentence_encoder import export_encoder
from tvm_stack.frontend.tensor_source import Tensors, TensorSource
from tvm_stack.machine import best_cpu_profile, runs_here
from tvm_stack.profiles import CpuProfile, Profile
from tvm_stack.quant.threads import one_thread
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.host import usable_cores
from tvm_stack.runtime.tensor_runner import TensorRunner
from tvm_stack.selftest.tensor_answers import write_answers
from tvm_stack.version import __version__


def build_tensor_artifact(
    name: str, read: Callable[[], TensorSource], options: BuildOptions, output: Path, progress: Progress
) -> None:
    backends = make_backends(options.profiles, options.optional)
    with staged_folder(output) as folder, compiler_errors(name), contextlib.ExitStack() as stack:
        with progress.stage(f"Importing {name}"):
            source = read()
            stack.enter_context(one_thread())  # only now is the source's framework loaded
            source, info = describe_source(source)
        constants = Constants(options.matrices, options.vocabulary)
        how = Compiling(options.dump, progress, options.variants)
        graph, manifest = _write(source, info, constants, backends, folder, how)
        _warn_of_slow_ops(name, graph)
        with progress.stage("Checking it against its source"):
            if options.quant == "f32" and any(isinstance(p, CpuProfile) and runs_here(p) for p in backends):
                checked = _check(source, manifest, folder)
            else:
                checked = _check_at_f32(source, info, folder)
        if checked.public and not write_answers(folder, *checked.public):
            warnings.warn(f"{name} has no self-test, as its inputs and outputs are too large.", stacklevel=3)
        encoder = export_encoder(source.folder, folder, checked.info, source.source.trust_remote_code)
        info = replace(checked.info, encoder=encoder)
        error = None if checked.error is None else float(f"{checked.error:.1e}")
        write_manifest(folder, replace(manifest, tensors=info, check_error=error))


def _write(
    source: TensorSource,
    info: TensorInfo,
    constants: Constants,
    backends: dict[Profile, Backend],
    folder: Path,
    how: Compiling,
) -> tuple[tvm.IRModule, TensorManifest]:
    """Writes all but the manifest's own file."""
    progress = how.progress
    with progress.stage("Fusing"):
        passes = PassRunner(how.dump and how.dump / "graph")
        passes.record(source.module, "Import")
        graph = passes.run(source.module, graph_passes(constants))
    weights = list({call.weight.name: call.weight for call in module_calls(graph) if call.weight}.values())
    quant = constants.matrices.name
    with progress.stage(f"Writing {quant} weights", sum(math.prod(w.shape) for w in weights)) as advance:
        store_weights(constants, weights, folder, advance)
    (folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
    return graph, TensorManifest(
        tvmstack_version=__version__,
        tvm_version=tvm.__version__,
        name=source.name,
        source=source.source,
        quant=quant,
        tensors=info,
        check_error=None,
        libraries=compile_libraries(TensorLibrary, graph, backends, folder, how),
        weights=tuple(weights),
        files={},
    )


def _warn_of_slow_ops(name: str, mod: tvm.IRModule) -> None:
    graph = TensorGraph(mod["main"])
    heavy = (var for var in graph.order if graph.name(var).startswith(("matmul", "nn.conv", "nn.attention")))
    if found := sorted({f"{graph.name(var).removeprefix('nn.')} in {dtype_of(var)}" for var in heavy}):
        warnings.warn(
            f"{name} has {', '.join(found)}, which our kernels do not cover. "
            "It runs as plain loops, far slower, and --quant does not apply to it.",
            stacklevel=4,
        )


def _check_at_f32(source: TensorSource, info: TensorInfo, beside: Path) -> Checked:
    """On a library of its own, as the artifact has none that runs here without rounding."""
    backends = make_backends([best_cpu_profile()])
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        constants = Constants(FORMATS["f32"], FORMATS["f32"])
        how = Compiling(None, Progress(False), "none")
        _, manifest = _write(source, info, constants, backends, Path(folder), how)
        return _check(source, manifest, Path(folder))


def _check(source: TensorSource, manifest: TensorManifest, folder: Path) -> Checked:
    manifest, info = with_files(folder, manifest), manifest.tensors
    runner = TensorRunner(folder, manifest, choose_device(manifest, "cpu"), usable_cores())
    with ThreadPoolExecutor(1) as thread:  # TVM's workers end with the thread that started them

        def run(inputs: Tensors) -> Tensors:
            outputs = thread.submit(runner.run, [inputs[spec.name] for spec in info.inputs]).result()
            return {spec.name: output for spec, output in zip(info.outputs, outputs, strict=True)}

        try:
            return check_model(source, info, run)
        finally:
            runner.close()
