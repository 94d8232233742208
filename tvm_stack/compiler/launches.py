"""How many kernels a GPU library launches in decode, from its host functions' own conditions."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tvm_stack.artifact.manifest import Launches
from tvm_stack.artifact.profiles import Profile
from tvm_stack.errors import BuildError
from tvm_stack.ir.calls import step_inputs
from tvm_stack.ops import Attention

_BATCHES = (1, 16, 128)  # sequences, of one token each
_TABLE_WIDTH = 2048  # pages of each sequence
_DEFAULTS = {"deterministic": 0}

Values = dict[tirx.Var, Any]


def decode_launches(
    planned: tvm.IRModule, profile: Profile, variants: Mapping[str, Sequence[tirx.PrimFunc]] | None = None
) -> Launches:
    """`planned` calls its TIR functions directly, as after CallTIRRewrite. `variants` may replace those."""

    @functools.cache
    def count(name: str, arguments: tuple[tuple[int | None, ...], ...], fewest: bool) -> int:
        others = (variants or {}).get(name, ()) if fewest else ()
        return min(_function_launches(function, arguments) for function in (planned[name], *others))

    def calls(function: str, fewest: bool, **sizes: int) -> list[tuple[str, int]]:
        """Lists each call's name and its number of launches."""
        known, found = {**_DEFAULTS, **sizes}, []
        for binding in (binding for block in planned[function].body.blocks for binding in block.bindings):
            call = binding.value
            if isinstance(call, relax.Call) and isinstance(call.op, tvm.ir.GlobalVar):
                arguments = tuple(_describe(argument, known) for argument in call.args)
                found.append((call.op.name_hint, count(call.op.name_hint, arguments, fewest)))
        return found

    def most(batches: Iterable[int], fewest: bool) -> tuple[int | None, int]:
        """Of a layer, and of a step."""
        per_layer, per_step = [], []
        for n in {min(batch, profile.max_step_tokens) for batch in batches}:
            step = calls("layers", fewest, n=n, batch=n, width=_TABLE_WIDTH, pages=n * _TABLE_WIDTH)
            # The calls from one attention to the next are a layer's worth.
            marks = [index for index, (name, _) in enumerate(step) if name.startswith(Attention.name)]
            if not {"slots", "cross_ends"} & set(step_inputs(planned)):  # or else they are not alike
                per_layer += [_total(step[start:end]) for start, end in itertools.pairwise(marks)]
            for start in range(0, n, profile.max_head_rows):
                step += calls("head", fewest, n=min(n - start, profile.max_head_rows), total=n)
            per_step.append(_total(step))
        return max(per_layer, default=None), max(per_step)

    return Launches(*most(_BATCHES, fewest=False), *most([1], fewest=True))


def _total(calls: Iterable[tuple[str, int]]) -> int:
    return sum(launches for _, launches in calls)


def _describe(argument: relax.Expr, known: dict[str, int]) -> tuple[int | None, ...]:
    """A tensor's shape, or a scalar's value. None stands for what is not known before the step."""
    parts = argument.ty.shape.values if isinstance(argument.ty, relax.TensorType) else [argument]
    return tuple(_evaluate(part, lambda var: known.get(var.name)) for part in parts)


def _evaluate(expression: Any, lookup: Any) -> int | None:
    def substitute(var: tirx.Var) -> Any:
        value = lookup(var)
        return var if value is None else tirx.const(value, str(var.ty.dtype))

    if not isinstance(expression, tirx.IntImm):
        expression = tvm.sym.Analyzer().simplify(tvm_ffi.structural_map(expression, (tirx.Var, substitute)))
    return int(expression.value) if isinstance(expression, tirx.IntImm) else None


def _function_launches(function: tirx.PrimFunc, arguments: tuple[tuple[int | None, ...], ...]) -> int:
    values: Values = {}
    for param, numbers in zip(function.params, arguments, strict=True):
        sizes = param.ty.shape if isinstance(param.ty, tirx.BufferType) else [param]
        for size, number in zip(sizes, numbers, strict=True):
            if isinstance(size, tirx.Var):
                values[size] = _DEFAULTS.get(size.name) if number is None else number
    return _launches(function.body, values)


def _launches(statement: tirx.Stmt | None, values: Values) -> int:
    """Follows the host's path through a statement."""

    def decide(expression: Any) -> int:
        if (value := _evaluate(expression, values.get)) is None:
            raise BuildError(
                f"A host function's launches depend on {expression}, which the build cannot evaluate. "
                "They may depend only on its arguments' shapes and its integer parameters."
            )
        return value

    if isinstance(statement, tirx.SeqStmt):
        return sum(_launches(part, values) for part in statement.seq)
    if isinstance(statement, tirx.Bind) and not isinstance(statement.var.ty, tvm.ir.PointerType):
        values[statement.var] = _evaluate(statement.value, values.get)
    if isinstance(statement, tirx.IfThenElse):
        return _launches(statement.then_case if decide(statement.condition) else statement.else_case, values)
    if isinstance(statement, tirx.AttrStmt):
        return 1 if statement.attr_key == "thread_extent" else _launches(statement.body, values)
    if isinstance(statement, tirx.For):
        if statement.thread_binding is not None:
            return 1
        indices = range(start := decide(statement.min), start + decide(statement.extent))
        return sum(_launches(statement.body, {**values, statement.loop_var: index}) for index in indices)
    if isinstance(statement, s_tir.SBlockRealize):
        return _launches(statement.block.body, values)
    return 0
