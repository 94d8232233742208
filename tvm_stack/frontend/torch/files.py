"""PyTorch's files: an exported program, or TorchScript."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tvm_stack.artifact.manifest import Source
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.quiet import quiet_export
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.frontend.torch import file_code
from tvm_stack.frontend.torch.modules import RECIPE, import_object


def import_file(path: Path, examples: Any, dynamic_shapes: Any, trusted: bool) -> TensorSource:
    """Unless it is `trusted`, a file that could run code of its own is refused before any does."""
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise SourceError(
            f"{path} is no exported program or TorchScript, or is damaged ({first_line(error)}). {RECIPE}"
        ) from error
    with archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        exported = bool(names & {"archive_format", "serialized_exported_program.json"})
        if not exported and "constants.pkl" not in names:
            raise SourceError(
                f"{path} holds no graph, as a file of weights from `torch.save` does not. {RECIPE}"
            )

        def refuse(findings: Iterator[str]) -> None:
            if not trusted and (found := next(findings, None)):
                raise UnsupportedModelError(
                    f"{path} holds {found}, which could run code of its own. "
                    "If you trust the file, build it with --trust-remote-code."
                )

        try:
            with quiet_export(), path.open("rb") as file:
                refuse((file_code.in_exported if exported else file_code.in_script_archive)(archive))
                model = torch.export.load(file) if exported else torch.jit.load(file, map_location="cpu")
                if not exported:
                    refuse(file_code.in_script(model))
        except UnsupportedModelError:
            raise
        except Exception as error:  # each of torch's readers has errors of its own
            raise SourceError(
                f"torch {torch.__version__} cannot read {path} ({first_line(error)}). {RECIPE}"
            ) from error
    return import_object(model, examples, dynamic_shapes, path.stem, Source(str(path.resolve()), None))
