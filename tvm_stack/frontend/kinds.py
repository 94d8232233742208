"""Which frontend a model needs. Only that one is imported, and only when the build gets to it."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from tvm_stack.checkpoints.hub import Location, SourceOptions, locate
from tvm_stack.errors import BuildError, SourceError
from tvm_stack.frontend.tasks import Task
from tvm_stack.frontend.threads import one_thread

if TYPE_CHECKING:
    from tvm_stack.frontend.tensor_source import TensorSource

_TORCH_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".torchscript", ".jit")


@dataclass(frozen=True)
class TensorReader:
    name: str
    read: Callable[[], "TensorSource"]


def identify(
    model: Any,
    revision: str | None,
    options: SourceOptions,
    examples: Any = None,
    dynamic_shapes: Any = None,
    task: Task | None = None,
) -> Location | TensorReader:
    """A language model's location, or how to read any other."""
    if task not in (None, *get_args(Task)):
        raise BuildError(f"--task is {task!r:.40}, and must be one of {', '.join(get_args(Task))}.")
    if task == "generate" and (not isinstance(model, str | os.PathLike) or is_tensor_file(Path(model))):
        raise BuildError(
            "A PyTorch or ONNX model takes tensors, so --task generate does not apply. Leave it out."
        )
    if not isinstance(model, str | os.PathLike):
        from tvm_stack.frontend.torch.modules import import_object, name_of

        refuse_options(f"{name_of(model)} is not on Hugging Face", revision=revision)
        return TensorReader(
            name_of(model), one_thread()(lambda: import_object(model, examples, dynamic_shapes))
        )
    if is_tensor_file(path := Path(model).expanduser()):
        if not path.is_file():
            raise SourceError(f"There is no file {os.fspath(model)!r}. Check the path.")
        refuse_options(f"{path} is a file", revision=revision)
        if path.suffix.lower() == ".onnx":
            return TensorReader(path.stem, lambda: read_onnx(path, examples, dynamic_shapes))
        return TensorReader(
            path.stem, lambda: _read_torch(path, examples, dynamic_shapes, options.trust_remote_code)
        )
    location = locate(os.fspath(model), revision, options)
    from tvm_stack.frontend.encoder.pretrained_kind import is_tensor_model

    if task == "generate" or (task is None and not is_tensor_model(location, examples is not None)):
        return location
    if location.gguf:
        raise BuildError(
            f"A GGUF file builds only as a model that generates, so --task {task} does not apply. "
            "Build from the model's Hugging Face checkpoint."
        )

    def read_checkpoint() -> "TensorSource":
        from tvm_stack.frontend.encoder.pretrained import import_pretrained

        with one_thread():
            return import_pretrained(location, examples, dynamic_shapes, task)

    return TensorReader(location.name, read_checkpoint)


def is_tensor_file(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() in (".onnx", *_TORCH_SUFFIXES)


def refuse_options(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            flag = name if name == "dynamic_shapes" else f"--{name.replace('_', '-')}"
            raise BuildError(f"{reason}, so {flag} does not apply. Leave it out.")


def read_onnx(path: Path, examples: Any, dynamic_shapes: Any) -> "TensorSource":
    refuse_options("An ONNX file fixes which sizes are dynamic", dynamic_shapes=dynamic_shapes)
    if missing := [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise SourceError(f"Reading ONNX needs {' and '.join(missing)}: install tvmstack's `all` extra.")
    from tvm_stack.frontend.example_inputs import named_examples
    from tvm_stack.frontend.onnx import import_onnx

    with one_thread():
        source = import_onnx(path)
    return source if examples is None else replace(source, examples=(named_examples(examples, source),))


def _read_torch(path: Path, examples: Any, dynamic_shapes: Any, trusted: bool) -> "TensorSource":
    from tvm_stack.frontend.torch.files import import_file

    with one_thread():
        return import_file(path, examples, dynamic_shapes, trusted)
