"""A language model's towers: tensor models, each in a folder of the artifact."""

import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgspec

from tvm_stack.artifact.manifest import Manifest, Source
from tvm_stack.artifact.modalities import Modality, tower_folder
from tvm_stack.building.options import BuildOptions
from tvm_stack.building.targets import make_backends
from tvm_stack.building.tensor.driver import write_tensor_model
from tvm_stack.building.tensor.mending import Accepts
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.support.progress import Progress


def build_tower(
    modality: Modality,
    read: Callable[[], TensorSource],
    options: BuildOptions,
    folder: Path,
    progress: Progress,
    accepts: Accepts | None = None,
) -> Manifest:
    """Writes a tower into the artifact's `folder`, and returns its entry in `towers`.

    If that fails, nothing of it is left.
    """
    name, own = f"the {modality} tower", tower_folder(modality)
    options = replace(options, dump=options.dump and options.dump / own)
    with warnings.catch_warnings(action="ignore"):  # the decoder's build has named what is left out
        backends = make_backends(options.profiles, options.optional)
    with ExitStack() as undo:
        (folder / own).mkdir()
        undo.callback(shutil.rmtree, folder / own)
        manifest = write_tensor_model(name, read, options, backends, folder / own, progress, accepts)
        undo.pop_all()
    return msgspec.structs.replace(manifest, name=name, source=Source("", None))
