"""Where TVM orders things by their addresses, which would give each build other bytes."""

from collections.abc import Iterable
from typing import Any

import tvm
import tvm.relax.utils
from tvm import tirx


class _OrderedSet(dict[Any, None]):
    """Stands in for `set` where `call_te` lists the sizes that a kernel takes as arguments."""

    def add(self, item: Any) -> None:
        self[item] = None

    def update(self, items: Iterable[Any]) -> None:  # type: ignore[override]
        super().update(dict.fromkeys(items))

    def __sub__(self, other: "_OrderedSet") -> list[Any]:
        return [item for item in self if item not in other]


# A later pass could not mend it, as the order also decides which kernels count as the same.
vars(tvm.relax.utils)["set"] = _OrderedSet


def _sort_shape_functions(mod: tvm.IRModule, _: object) -> tvm.IRModule:
    """Sorts the stores of VMShapeLower's functions. They read only plain variables, so any order does."""
    mod = mod.clone()
    for name, function in list(mod.functions_items()):
        if str(name.name_hint).startswith("shape_func") and isinstance(function.body, tirx.SeqStmt):
            stores = sorted(function.body.seq, key=lambda store: int(store.indices[0]))
            mod[name] = function.with_body(tirx.SeqStmt(stores))
    return mod


sort_shape_functions = tvm.transform.module_pass(
    _sort_shape_functions, opt_level=0, name="SortShapeFunctions"
)
