"""The Relax function that an importer builds, with the checks that each run makes of its values."""

from collections.abc import Sequence

import tvm
from tvm import relax

from tvm_stack.artifact.tensors import ValueCheck
from tvm_stack.ir.tensor_graph import Array, TensorGraph, constant


class Builder(TensorGraph):
    def __init__(self, params: Sequence[relax.Var]) -> None:
        nothing = relax.BlockBuilder().normalize(relax.Tuple([]))
        result = relax.Var("result", nothing.ty)
        body = relax.SeqExpr([relax.DataflowBlock([relax.VarBinding(result, nothing)])], result)
        super().__init__(relax.Function(params, body, nothing.ty))
        self.checks: list[tuple[ValueCheck, relax.Expr]] = []  # each with the tensor that it is about

    def literal(self, array: Array) -> relax.Expr:
        if not array.size:  # a library cannot hold an empty constant
            return self.emit(relax.op.zeros(list(array.shape), array.dtype.name))
        return constant(array)

    def forbid(self, faults: relax.Expr, problem: str) -> None:
        """Makes a run fail with `problem` if any of these bools is true."""
        self.checks.append((ValueCheck(problem, 0, 0, flags=True), faults))

    def module(self, result: relax.Expr) -> tvm.IRModule:
        """Makes a module whose `main` has only the ops that `result` needs."""
        return tvm.IRModule({"main": self.function(result=result).with_attr("global_symbol", "main")})

    def checked_module(self, outputs: Sequence[relax.Expr]) -> tuple[tvm.IRModule, tuple[ValueCheck, ...]]:
        """Makes a module whose `main` returns the outputs, and then the tensor of each check."""
        result = relax.Tuple([*outputs, *(tensor for _, tensor in self.checks)])
        return self.module(result), tuple(check for check, _ in self.checks)
