"""A module in memory, through torch.export."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tvm_stack.artifact.manifest import Source
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.example_inputs import as_arguments, named_examples
from tvm_stack.frontend.kinds import refuse_options
from tvm_stack.frontend.quiet import quiet_export
from tvm_stack.frontend.tensor_source import TensorSource
from tvm_stack.frontend.torch.context import to_torch
from tvm_stack.frontend.torch.program import import_program

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

RECIPE = (
    "Export the original module instead: `torch.export.save(torch.export.export(module.eval(), "
    "example_inputs), 'model.pt2')`, and build model.pt2."
)


def name_of(model: Any) -> str:
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise SourceError(
            f"A model is a path, a Hugging Face id, a torch.nn.Module or an exported program, and this is of "
            f"the type {type(model).__name__}."
        )
    return str(getattr(model, "original_name", type(model).__name__))


def import_object(
    model: Any, examples: Any, dynamic_shapes: Any, name: str | None = None, source: Source | None = None
) -> TensorSource:
    name = name or name_of(model)
    source = source or Source(f"{type(model).__module__}.{type(model).__qualname__}", None)
    if isinstance(model, torch.export.ExportedProgram):
        refuse_options("An exported program fixes which sizes are dynamic", dynamic_shapes=dynamic_shapes)
        found = import_program(model, name, source)
        return found if examples is None else replace(found, examples=(named_examples(examples, found),))
    scripted = isinstance(model, torch.jit.ScriptModule)
    if examples is None and scripted:
        examples = dict(model._c._retrieve_traced_inputs().items()).get("forward")
    if examples is None:
        raise SourceError(
            f"{name} is TorchScript, which records no shapes. Give it --example-inputs FILE.npz. Or: {RECIPE}"
            if scripted
            else f"Building {name} needs `example_inputs`: a tuple of its arguments, or a dict by name."
        )
    arguments = pytree.tree_map(_as_tensor, as_arguments(examples))
    if any(tensor.device.type != "cpu" for tensor in itertools.chain(model.parameters(), model.buffers())):
        model = copy.deepcopy(model).cpu()

    def reference(*args: Any, **kwargs: Any) -> Any:
        with _evaluating(model):
            return model(*args, **kwargs)

    try:
        with torch.no_grad(), _keeping_buffers(model):
            reference(*(copied := pytree.tree_map_only(torch.Tensor, torch.clone, arguments))[0], **copied[1])
    except Exception as error:  # the model's own code
        raise SourceError(
            f"{name} fails on its example inputs ({type(error).__name__}: {first_line(error)})."
        ) from error
    with _evaluating(model):
        if scripted:
            refuse_options("Torch chooses the dynamic sizes of TorchScript", dynamic_shapes=dynamic_shapes)
            return import_program(_from_torchscript(model, arguments, name), name, source, reference)
        if dynamic_shapes is not None:
            return import_program(
                _export(model, arguments, dynamic_shapes or None, name), name, source, reference
            )
        return _import_as_dynamic_as_possible(model, arguments, name, source, reference)


def _import_as_dynamic_as_possible(
    module: torch.nn.Module, arguments: Arguments, name: str, source: Source, reference: Any
) -> TensorSource:
    tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.ndim]
    firsts, attempts = {len(x) for x in tensors}, [arguments]
    if firsts == {1}:  # tracing takes any size of 1 for a constant
        doubled = pytree.tree_map_only(torch.Tensor, lambda x: torch.cat([x, x]) if x.ndim else x, arguments)
        attempts.insert(0, doubled)
    failure = ""
    for attempt in attempts:
        shapes = torch.export.ShapesCollection()
        for x in pytree.tree_leaves(attempt):
            if isinstance(x, torch.Tensor):  # an image keeps its size
                shapes[x] = dict.fromkeys(range(x.ndim if x.ndim < 4 else 1), torch.export.Dim.AUTO)
        try:
            return import_program(
                _export(module, attempt, shapes, name), name, source, reference, len(firsts) == 1
            )
        except UnsupportedModelError as error:
            failure = str(error).partition(": ")[2]
    found = import_program(_export(module, arguments, None, name), name, source, reference)
    warnings.warn(
        f"{name} takes only the sizes of its example inputs, since with others {failure}", stacklevel=2
    )
    return found


def _export(module: torch.nn.Module, arguments: Arguments, dynamic_shapes: Any, name: str) -> Any:
    try:
        with quiet_export(), torch.no_grad():
            return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # the model's own code runs
        raise UnsupportedModelError(
            f"{name} cannot be compiled: torch.export fails on it ({first_line(error)})."
        ) from error


def _from_torchscript(model: Any, arguments: Arguments, name: str) -> Any:
    from torch._export.converter import TS2EPConverter

    names = [argument.name for argument in model.forward.schema.arguments[1:]]
    args = (*arguments[0], *(arguments[1][key] for key in names[len(arguments[0]) :] if key in arguments[1]))
    try:
        with quiet_export():
            program = TS2EPConverter(model, args).convert()
    except Exception as error:
        raise UnsupportedModelError(
            f"{name} is TorchScript that torch cannot convert ({first_line(error)}). {RECIPE}"
        ) from error
    program.module_call_graph[0].signature.forward_arg_names = names  # the export's own names are such as x_1
    return program


def _as_tensor(value: Any) -> Any:
    """Tensors of their own: tracing would take one that is passed twice for a single input."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone(memory_format=torch.contiguous_format)
    return to_torch(value) if isinstance(value, np.ndarray) else value


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off and fixes batch norms, and afterwards leaves the model as it was."""
    training = [module for module in model.modules() if getattr(module, "training", False)]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _keeping_buffers(model: torch.nn.Module) -> Iterator[None]:
    """A module that changes them is refused later, and must be left as it was."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, before in saved:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
