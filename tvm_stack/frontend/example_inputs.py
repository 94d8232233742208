"""The example inputs that a user gives a tensor model's build."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.engine.tensor.inputs import check_inputs
from tvm_stack.errors import RequestError, SourceError, first_line
from tvm_stack.frontend.tensor_source import Tensors, TensorSource


def as_arguments(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. `np.savez` names positional arrays arr_0, arr_1 and so on."""
    if isinstance(examples, str | os.PathLike):
        examples = _read(Path(examples).expanduser())
        if list(examples) == [f"arr_{index}" for index in range(len(examples))]:
            examples = tuple(examples.values())
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}


def named_examples(examples: Any, source: TensorSource) -> Tensors:
    """Names and checks the examples of a source whose inputs are already known."""
    args, named = as_arguments(examples)
    names = [spec.name for spec in source.inputs]
    if len(args) > len(names):
        raise SourceError(f"There are {len(args)} example inputs, and {source.name} takes {len(names)}.")
    info = TensorInfo(
        "", 0, source.inputs, (), source.dimensions, indices=source.indices, conditions=source.conditions
    )
    try:
        return dict(zip(names, check_inputs(info, dict(zip(names, args, strict=False)) | named), strict=True))
    except RequestError as error:
        raise SourceError(f"The example inputs do not suit {source.name}. {error}") from error


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return dict(file)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise SourceError(
            f"Cannot read example inputs from {path} ({first_line(error)}). Write them with `numpy.savez`."
        ) from error
