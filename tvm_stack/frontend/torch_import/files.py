"""PyTorch's files: an exported program, or TorchScript."""

import zipfile
from pathlib import Path
from typing import Any

import torch

from tvm_stack.artifact.manifest import Source
from tvm_stack.errors import SourceError, first_line
from tvm_stack.frontend.quiet import quiet_export
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.frontend.torch_import.modules import RECIPE, import_object


def import_file(path: Path, examples: Any, dynamic_shapes: Any) -> TensorSource:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (OSError, zipfile.BadZipFile) as error:
        raise SourceError(
            f"{path} is no exported program or TorchScript, or is damaged ({first_line(error)}). {RECIPE}"
        ) from error
    exported = bool(names & {"archive_format", "serialized_exported_program.json"})
    if not exported and "constants.pkl" not in names:
        raise SourceError(f"{path} holds no graph, as a file of weights from `torch.save` does not. {RECIPE}")
    try:
        with quiet_export(), path.open("rb") as file:
            model = torch.export.load(file) if exported else torch.jit.load(file, map_location="cpu")
    except Exception as error:  # each of torch's readers has errors of its own
        raise SourceError(
            f"torch {torch.__version__} cannot read {path} ({first_line(error)}). {RECIPE}"
        ) from error
    return import_object(model, examples, dynamic_shapes, path.stem, Source(str(path.resolve()), None))
