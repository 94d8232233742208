"""An exported program as a tensor model: its inputs and outputs by name, and how to run its source."""

import copy
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tvm_stack.artifact.manifest import Source
from tvm_stack.artifact.tensors import TensorSpec
from tvm_stack.errors import UnsupportedModelError, first_line
from tvm_stack.frontend.tensor_source import Tensors, TensorSource
from tvm_stack.frontend.torch.context import outer_dtype, to_numpy, to_torch
from tvm_stack.frontend.torch.dimensions import Dimensions
from tvm_stack.frontend.torch.importer import Importer
from tvm_stack.ir.sizes import as_term

_KEPT = ("linear", "matmul", "scaled_dot_product_attention", "silu", "embedding", "constant_pad_nd")
# Core ops that are nonetheless simpler as what they are made of.
_OPENED = (
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact2d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d"),
    *("grid_sampler_2d", "elu", "native_dropout"),
)


def import_program(
    program: Any,
    name: str,
    source: Source,
    module: Callable[..., Any] | None = None,
    shared_batch: bool = False,
) -> TensorSource:
    """`module` is what it was exported from. `shared_batch` makes one dimension of all dynamic first axes."""
    try:
        return _import(program, name, source, module, shared_batch)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{name} cannot be compiled: {error}.") from error


def _import(
    program: Any, name: str, source: Source, module: Callable[..., Any] | None, shared_batch: bool
) -> TensorSource:
    # Torch fails to run some of its own guards. They become conditions of ours, checked before each run.
    guards, program = program._guards_code, copy.copy(program)
    program._guards_code = []
    _mend_derived_sizes(program)
    try:
        with warnings.catch_warnings(action="ignore"):
            core = program.run_decompositions(dict(_decompositions()))
    except Exception as error:  # it traces the program again
        raise UnsupportedModelError(f"torch cannot reduce it to core ops ({first_line(error)})") from error
    renamed = zip(program.graph_signature.user_inputs, core.graph_signature.user_inputs, strict=True)
    names_now = {f"L[{old!r}]": f"L[{new!r}]" for old, new in renamed}
    core._guards_code = [
        re.sub(r"L\['\w+'\]", lambda found: names_now.get(found[0], found[0]), code)
        for code in dict.fromkeys([*guards, *core._guards_code])
    ]
    specs = zip(core.graph_signature.input_specs, core.graph.nodes, strict=False)
    arguments = [(spec, node) for spec, node in specs if spec.kind == InputKind.USER_INPUT]
    if any(isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat) for _, node in arguments):
        raise UnsupportedModelError("it takes a number that is dynamic. Pass that as a tensor")
    # The graph's own names are in lower case, and avoid Python's.
    words, (by_position, by_name) = (
        program.module_call_graph[0].signature.forward_arg_names,
        program.call_spec.in_spec.children(),
    )
    plain = all(child.is_leaf() for child in (*by_position.children(), *by_name.children()))
    words = [*(words or [])[: by_position.num_children], *by_name.context]
    places = {
        words[place] if plain and len(set(words)) == len(arguments) else node.name: place
        for place, (_, node) in enumerate(arguments)
        if isinstance(node.meta.get("val"), torch.Tensor)
    }
    inputs = {key: arguments[place][1] for key, place in places.items()}
    dimensions = Dimensions(core, inputs, shared_batch)
    graph, kept, checks = Importer(core, inputs, dimensions).run()
    names = list(_output_names(program.call_spec.out_spec))
    outputs = {names[index]: index for index in kept}

    def reference(tensors: Tensors) -> Tensors:
        flat = [getattr(spec.arg, "value", None) for spec, _ in arguments]
        for key, place in places.items():
            flat[place] = to_torch(tensors[key])
        args, kwargs = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        with torch.no_grad():
            leaves = pytree.tree_leaves((unlifted() if module is None else module)(*args, **kwargs))
        return {key: to_numpy(leaves[index]) for key, index in outputs.items()}

    unlifted = functools.cache(program.module)
    given = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
    real = len(given) == len(arguments) and all(
        type(given[place]) is torch.Tensor for place in places.values()
    )
    results = core.graph.output_node().args[0]
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in core.graph.nodes}
    return TensorSource(
        name,
        source,
        "pytorch",
        graph,
        tuple(
            TensorSpec(
                key, outer_dtype(node.meta["val"].dtype), tuple(map(_name, dimensions.shapes.get(key, [])))
            )
            for key, node in inputs.items()
        ),
        tuple(outputs),
        tuple(dimensions.dimensions),
        reference,
        examples=({key: to_numpy(given[place]) for key, place in places.items()},) if real else (),
        conditions=tuple(dimensions.conditions),
        checks=checks,
        output_dtypes=tuple(outer_dtype(results[index].meta["val"].dtype) for index in kept),
        rounds_to_half=bool(dtypes & {torch.float16, torch.bfloat16}),
    )


def _mend_derived_sizes(program: Any) -> None:
    """Loading files a size such as 2 * s among the symbols, where tracing expects only s."""
    for node in program.graph.find_nodes(op="placeholder"):
        if sizes := getattr(getattr(node.meta.get("val"), "fake_mode", None), "shape_env", None):
            for size in [size for size in sizes.var_to_range if not size.is_Symbol]:
                del sizes.var_to_range[size]
                value = sizes.backed_var_to_val.pop(size, None)
                for symbol in size.free_symbols - sizes.backed_var_to_val.keys() if value else ():
                    sizes.backed_var_to_val[symbol] = (value - size.subs(symbol, 0)) // size.coeff(symbol)


def _name(size: Any) -> int | str:
    return size if isinstance(size, int) else str(as_term(size))


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= torch._decomp.get_decompositions([getattr(torch.ops.aten, name) for name in _OPENED])
    for op in (torch.ops.aten.max_unpool2d.default, torch.ops.aten.max_unpool3d.default):
        table[op] = functools.partial(_unpool, table[op])
    return {op: rule for op, rule in table.items() if str(op).split(".")[1] not in _KEPT}


def _unpool(rule: Callable[..., Any], x: Any, indices: Any, size: list[Any], *rest: Any) -> Any:
    """Torch's rule would let an index that is out of range land in another channel."""
    inside = (indices >= 0) & (indices < math.prod(size))
    torch._assert_async(inside.all(), "an index of max_unpool lies outside its output")
    return rule(x, indices, size, *rest)


def _output_names(tree: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Keys and fields where the result has them, and otherwise output, or output_0, output_1 and so on."""
    if tree.is_leaf():
        yield "_".join(path if path and not path[0].isdigit() else ("output", *path))
        return
    children, keys = tree.children(), getattr(tree.context, "_fields", tree.context)
    keys = keys[0] if isinstance(keys, list) and keys and isinstance(keys[0], list) else keys  # a dataclass
    named = isinstance(keys, list | tuple) and len(keys) == len(children)
    for key, child in zip(keys if named else range(len(children)), children, strict=True):
        yield from _output_names(child, (*path, str(key)))
