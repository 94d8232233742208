"""Which kernel reads each weight matrix, so that loading can keep the matrix on the host."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.manifest import Parameter
from tvm_stack.compiler.step import bound_values
from tvm_stack.ops import Embed, GroupedLinear, Linear, Op


def with_readers(
    planned: tvm.IRModule, parameters: Sequence[Parameter], ops: Mapping[str, Op]
) -> tuple[Parameter, ...]:
    """Names the kernel of each parameter that one matmul or lookup takes as its matrix, and nothing else."""
    uses = _uses(planned)

    def described(parameter: Parameter, first: int) -> Parameter:
        found = [uses[first + index] for index in range(len(parameter.arrays))]
        kernel = min(found[0], default=("", 0))[0]
        alone = found == [{(kernel, 1 + index)} for index in range(len(found))]  # the first argument is `x`
        movable = alone and isinstance(ops.get(kernel), Linear | GroupedLinear | Embed)
        return replace(parameter, kernel=kernel) if movable else parameter

    result, first = [], 0
    for parameter in parameters:
        result.append(described(parameter, first))
        first += len(parameter.arrays)
    return tuple(result)


def _uses(planned: tvm.IRModule) -> dict[int, set[tuple[str, int]]]:
    """For each array of `weights`: the kernels that get it, and at which place. Any other use has no name."""
    functions = [each for each in planned.functions.values() if isinstance(each, relax.Function)]
    weights = {param for function in functions for param in function.params if param.name == "weights"}
    arrays = {
        binding.var: int(binding.value.index)
        for function in functions
        for block in function.body.blocks
        for binding in block.bindings
        if isinstance(binding.value, relax.TupleGetItem) and binding.value.tuple_value in weights
    }
    uses: dict[int, set[tuple[str, int]]] = defaultdict(set)

    def note(value: relax.Expr, user: str = "", place: int = 0) -> None:
        if isinstance(value, relax.Call):
            name = str(value.op.name_hint) if isinstance(value.op, tvm.ir.GlobalVar) else ""
            for index, argument in enumerate(value.args):
                note(argument, name, index)
        elif isinstance(value, relax.Tuple):
            for field in value.fields:
                note(field)
        elif value in arrays:
            uses[arrays[value]].add((user, place))

    for value in (*bound_values(planned), *(function.body.body for function in functions)):
        note(value)
    return uses
