"""A build, from a tensor model to an artifact."""

import contextlib
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace

from tvm_stack.artifact.manifest import GRAPH_FILE, Manifest
from tvm_stack.artifact.profiles import CpuProfile, Profile
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.artifact.writer import staged_folder, with_files, write_manifest
from tvm_stack.backends.base import Backend
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.pictures.classifier import export_classifier
from tvm_stack.building.targets import Compiling, compile_libraries, compiler_errors, make_backends
from tvm_stack.building.tensor.check import check_model
from tvm_stack.building.tensor.formats import asked_plan, format_passes
from tvm_stack.building.tensor.mending import Accepts, mend
from tvm_stack.building.tensor.shipped import Shipped, Take
from tvm_stack.building.tensor.signature import describe_source
from tvm_stack.compiler.passes.tables import cut_tables, table_pieces
from tvm_stack.compiler.pipeline import PassRunner
from tvm_stack.compiler.tensor.library import PlainLibrary, TensorLibrary
from tvm_stack.compiler.tensor.pipeline import graph_passes
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.frontend.encoder.sentence_encoder import export_encoder
from tvm_stack.frontend.tensor_source import Tensors, TensorSource
from tvm_stack.frontend.threads import one_thread
from tvm_stack.ir.calls import dtype_of, module_weights
from tvm_stack.ir.tensor_graph import TensorGraph
from tvm_stack.machine import best_cpu_profile, runs_here
from tvm_stack.quant.store import store_weights
from tvm_stack.runtime.devices import choose_device
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.selftest.tensor_answers import write_answers
from tvm_stack.support.host import usable_cores
from tvm_stack.support.progress import Progress
from tvm_stack.version import __version__


def build_tensor_artifact(
    name: str, read: Callable[[], TensorSource], options: BuildOptions, output: Path, progress: Progress
) -> None:
    backends = make_backends(options.profiles, options.optional)
    with staged_folder(output) as folder:
        write_manifest(folder, write_tensor_model(name, read, options, backends, folder, progress))


def write_tensor_model(
    name: str,
    read: Callable[[], TensorSource],
    options: BuildOptions,
    backends: dict[Profile, Backend],
    folder: Path,
    progress: Progress,
    accepts: Accepts | None = None,
) -> Manifest:
    """Writes all but the manifest, which lists no files yet."""
    with compiler_errors(name), contextlib.ExitStack() as stack:
        with progress.stage(f"Importing {name}"):
            source = read()
            stack.enter_context(one_thread())  # only now is the source's framework loaded
            source, info = describe_source(source)
        constants, how = Constants(), Compiling(options.dump, progress, options.variants)
        with progress.stage("Fusing"):
            passes = PassRunner(how.dump and how.dump / "graph")
            passes.record(source.module, "Import")
            graph = passes.run(source.module, graph_passes(constants))
        _warn_of_slow_ops(name, graph)
        write, losses = partial(_write, source, info, constants), {}
        if options.quant == "f32" and any(isinstance(p, CpuProfile) and runs_here(p) for p in backends):
            manifest = write(graph, "f32", backends, folder, how)
            with progress.stage("Checking it against its source"), _loaded(manifest, folder) as (_, run):
                checked = check_model(source, info, run)
        else:  # on a library of its own, as the artifact has none that runs here without rounding
            with contextlib.ExitStack() as scratch:
                with progress.stage("Checking it against its source"):
                    place = Path(scratch.enter_context(tempfile.TemporaryDirectory(dir=folder)))
                    quiet = Compiling(None, Progress(False), "none")
                    manifest = write(
                        graph, "f32", make_backends([best_cpu_profile()]), place, quiet, ships=False
                    )
                    runner, run = scratch.enter_context(_loaded(manifest, place))
                    checked = check_model(source, info, run)
                if options.quant != "f32":
                    with progress.stage(f"Measuring it at {options.quant}"):
                        asked = asked_plan(graph, options.matrices, options.vocabulary)
                        shipped = Shipped(manifest, runner, run, constants)
                        mended = mend(
                            shipped, asked, options.quant, checked.examples, checked.public, accepts
                        )
                        graph, losses = (
                            passes.run(graph, format_passes(constants, mended.plan)),
                            mended.losses,
                        )
                    progress.note(mended.summary)
            manifest = write(graph, options.quant, backends, folder, how)
        if checked.public and not write_answers(folder, *checked.public, losses):
            warnings.warn(f"{name} has no self-test, as its inputs and outputs are too large.", stacklevel=3)
        encoder = export_encoder(
            source.folder, folder, checked.info, source.source.trust_remote_code, options.task
        )
        info = replace(
            checked.info, encoder=encoder, classifier=export_classifier(source.folder, checked.info)
        )
        error = None if checked.error is None else float(f"{checked.error:.1e}")
        return replace(manifest, signature=info, check_error=error)


def _write(
    source: TensorSource,
    info: TensorInfo,
    constants: Constants,
    graph: tvm.IRModule,
    quant: str,
    backends: dict[Profile, Backend],
    folder: Path,
    how: Compiling,
    ships: bool = True,
) -> Manifest:
    """Writes all but the manifest's own file. One that never `ships` is only traced on this CPU."""
    weights, pieces = module_weights(graph), table_pieces(graph) if ships else {}
    graph = cut_tables(graph) if ships else graph
    with how.progress.stage(f"Writing {quant} weights", sum(math.prod(w.shape) for w in weights)) as advance:
        store_weights(weights, constants.encoded, folder, advance, pieces)
    (folder / GRAPH_FILE).write_text(tvm.ir.save_json(graph), encoding="utf-8")
    return Manifest(
        tvmstack_version=__version__,
        tvm_version=tvm.__version__,
        name=source.name,
        source=source.source,
        quant=quant,
        signature=info,
        check_error=None,
        libraries=compile_libraries(TensorLibrary if ships else PlainLibrary, graph, backends, folder, how),
        weights=tuple(module_weights(graph)),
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


@contextlib.contextmanager
def _loaded(manifest: Manifest, folder: Path) -> Iterator[tuple[TensorRunner, Callable[..., Tensors]]]:
    """Loads it on this CPU. The function runs it on named inputs, or traces it if given a `take`."""
    manifest, info = with_files(folder, manifest), manifest.tensors
    runner = TensorRunner(folder, manifest, choose_device(manifest, "cpu"), usable_cores())

    def run(inputs: Tensors, take: Take | None = None) -> Tensors:
        arrays = [inputs[spec.name] for spec in info.inputs]
        with np.errstate(all="ignore"):
            outputs = runner.trace(arrays, take) if take else runner.run(arrays)
        return {spec.name: output for spec, output in zip(info.outputs, outputs, strict=True)}

    with contextlib.closing(runner):
        yield runner, run
