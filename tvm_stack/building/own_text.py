"""The text that a model writes for its own calibration.

It runs with plainly rounded weights on this processor's kernels, which are far quicker than the source at
f32, and whose results do not depend on the batch or the number of threads.
"""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tvm
from msgspec.structs import replace
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import Library, Manifest
from tvm_stack.artifact.writer import with_files
from tvm_stack.building.targets import Compiling, compile_libraries, make_backends
from tvm_stack.compiler.library import LanguageLibrary
from tvm_stack.compiler.passes.tables import cut_tables, table_pieces
from tvm_stack.engine.model import LanguageModel
from tvm_stack.errors import BuildError, DeviceError
from tvm_stack.ir.calls import module_weights
from tvm_stack.machine import best_cpu_profile
from tvm_stack.quant.spool import Spool
from tvm_stack.quant.store import store_weights
from tvm_stack.runtime.batch import Runner
from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.loader import make_runner, plan_for
from tvm_stack.runtime.options import LoadOptions
from tvm_stack.support.host import thread_count
from tvm_stack.support.progress import Progress
from tvm_stack.support.scratch import working_folder

_BATCH = 16  # sequences at once, which bounds the KV cache


def write_own_text(
    folder: Path,
    manifest: Manifest,
    graph: tvm.IRModule,
    spool: Spool,
    openings: Sequence[list[int]],
    length: int,
    advance: Callable[[int], None],
) -> NDArray[np.int32]:
    """Continues each opening to `length` tokens. `folder` holds all of the artifact but its weights."""
    with working_folder(folder, "writer-") as scratch:
        library = _host_library(folder, manifest, graph, scratch)
        store_weights(module_weights(graph), spool.runs, scratch, lambda _: None, table_pieces(graph))
        plain = with_files(scratch, replace(manifest, libraries=(library,), ranks=()))
        model = LanguageModel(_load(scratch, plain, length), manifest.text, folder, manifest.name)
    # The model closes first, so that Ctrl-C does not wait for the pool's requests.
    with ThreadPoolExecutor(_BATCH) as pool, model:

        def write(seed: int, opening: list[int]) -> list[int]:
            done = model.complete(
                opening,
                max_tokens=length - len(opening),
                temperature=1.0,
                seed=seed,
                ignore_eos=True,
                checkpoint_settings=False,
            )
            advance(length)
            return [*opening, *done.token_ids]

        return np.array(list(pool.map(write, range(len(openings)), openings)), np.int32)


def _host_library(folder: Path, manifest: Manifest, graph: tvm.IRModule, scratch: Path) -> Library:
    """Puts this processor's best library in `scratch`, so that the text does not depend on the targets."""
    profile = best_cpu_profile()
    for library in () if manifest.ranks else manifest.libraries:
        if library.target == profile.name:
            for name in library.files:
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, scratch / name)
            return library
    how = Compiling(None, Progress(False), "none")
    return compile_libraries(LanguageLibrary, cut_tables(graph), make_backends([profile]), scratch, how)[0]


def _load(folder: Path, manifest: Manifest, length: int) -> Runner:
    choice = Choice(manifest.libraries[0], 0, files=manifest.files)
    try:
        plan = plan_for([(manifest, choice)], LoadOptions(max_context=length, max_batch=_BATCH))
        return make_runner(folder, manifest, choice, plan, thread_count(None))
    except DeviceError as error:
        raise BuildError(
            "To write its own calibration text, the model must run on this machine's CPU. "
            f"Give a text with `--calibrate FILE`, or build with --no-calibrate. Loading it said: {error}"
        ) from error
