"""The memory that a run of a tensor model allocates, as formulas of its dimensions."""

from collections import Counter

import tvm
from tvm import relax

from tvm_stack.artifact.conditions import Term
from tvm_stack.ir.calls import operator_name
from tvm_stack.ir.sizes import Size, as_term, product


def run_buffers(planned: relax.Function) -> tuple[tuple[int, int | str | Term], ...]:
    """How many buffers of each size a run needs, and that size in bytes. Empty if one has no formula.

    TVM's pool lends a free buffer again only for the same size, so the peaks of all sizes add up.
    """
    bindings = [binding for block in planned.body.blocks for binding in block.bindings]
    sizes: dict[int, Size] = {}  # a buffer goes by the index of the binding that allocates it
    views: dict[relax.Var, set[int]] = {}  # the buffers that a variable keeps alive
    last_use: dict[int, int] = {}
    for index, value in enumerate([*(binding.value for binding in bindings), planned.body.body]):
        used = set[int]().union(*(views.get(var, ()) for var in relax.analysis.free_vars(value)))
        name = operator_name(value)
        if name == "memory.alloc_storage":
            sizes[index], used = product(value.args[0].values), {index}
        elif name == "builtin.alloc_tensor":
            item = -(-tvm.DataType(value.ty.dtype.dtype).bits // 8)
            sizes[index], used = product([*value.ty.shape.values, item]), {index}
        last_use |= dict.fromkeys(used, index)
        if index < len(bindings):
            views[bindings[index].var] = used
    try:
        terms = {index: as_term(size) for index, size in sizes.items()}
    except ValueError:
        return ()
    peaks: Counter[int | str | Term] = Counter()
    for index in terms:
        peaks |= Counter(term for start, term in terms.items() if start <= index <= last_use[start])
    return tuple((count, term) for term, count in peaks.items())
