"""Runs of small kernels as one launch each, such as the dozen with which DeepSeek's router picks its experts.

Only attention and recurrences look along the token axis. So a block can take one token through any run of
other ops, with barriers where there were launches. That pays while each op has little work for a token.
"""

import math
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from tvm_stack.compiler.passes.kernel_set import KernelSet
from tvm_stack.ir.calls import dtype_of, operator_name, shape_of, token_axis, token_shape
from tvm_stack.ir.graph import Graph
from tvm_stack.kernels.gpu import chain
from tvm_stack.kernels.gpu.default_schedule import fits_a_block
from tvm_stack.kernels.gpu.schedule import Gpu
from tvm_stack.ops import Chain, Link

_MOST_LINKS = 16  # each may take a little shared memory
_LONGEST_NAME = 80


def chain_kernels(gpu: Gpu, kernels: KernelSet) -> tvm.transform.Pass:
    """It runs once TVM has fused what it can, and leaves functions for the default schedule to fill."""

    @tvm.transform.module_pass(opt_level=0, name="ChainKernels")
    def run(mod: tvm.IRModule, _: object) -> tvm.IRModule:
        chains = _Chains(mod, gpu, kernels)
        for name, function in mod.functions_items():
            if isinstance(function, relax.Function) and chains.edit(graph := Graph(function)):
                chains.builder.update_func(name, graph.function().with_attr(dict(function.attrs)))
        return relax.transform.DeadCodeElimination()(chains.builder.get()) if chains.made else mod

    return run


@dataclass(frozen=True)
class _Call:
    var: relax.Var
    kernel: str
    args: list[relax.Expr]


class _Chains:
    def __init__(self, mod: tvm.IRModule, gpu: Gpu, kernels: KernelSet) -> None:
        self._mod, self._gpu, self._kernels, self._specs = mod, gpu, kernels, kernels.specs
        self._fits: dict[str, bool] = {}  # of TVM's kernels
        self.builder = relax.BlockBuilder(mod)
        self.made: dict[Chain, tvm.ir.GlobalVar] = {}

    def edit(self, graph: Graph) -> bool:
        """Small calls wait until some other call needs one of them. Gives whether any became a chain."""
        runs: list[list[_Call]] = [[]]
        roots: dict[relax.Var, relax.Var] = {}  # for the last run's results and their views, the result
        viewed: dict[relax.Var, relax.Var] = {}  # the same for all runs
        for var in graph.order:
            value, small = graph.value(var), self._small(graph, var)
            waiting = [roots[x] for x in graph.operands(var) if x in roots]
            if waiting and (isinstance(value, relax.Var) or operator_name(value) == "reshape"):
                roots[var] = viewed[var] = waiting[0]
                continue
            if len(runs[-1]) == _MOST_LINKS if small else waiting:
                runs, roots = [*runs, []], {}
            if small:
                runs[-1].append(small)
                roots[var] = viewed[var] = var
        # RoPE's angles are worked out once in a step, which is not worth a kernel of its own kind.
        activations = graph.dependents(graph.params[0])
        runs = [run for run in runs if len(run) > 1 and any(call.var in activations for call in run)]
        for run in runs:
            self._join(graph, run, viewed)
        return bool(runs)

    def _small(self, graph: Graph, var: relax.Var) -> _Call | None:
        args = graph.match(var, "call_tir")
        if not args or len(args) > 2 or not isinstance(var.ty, relax.TensorType) or token_axis(var) is None:
            return None
        name, inputs = str(args[0].name_hint), list(args[1].fields)
        if not all(isinstance(x.ty, relax.TensorType) for x in inputs):
            return None
        if name in self._specs:
            fits = chain.takes(self._gpu, self._specs[name], token_shape(var)[0])
        else:
            if name not in self._fits:
                self._fits[name] = fits_a_block(self._gpu, self._mod[name])
            # Its one axis of any length must be the tokens themselves, and no multiple of them.
            sizes = (size for x in (*inputs, var) for size in shape_of(x) if not isinstance(size, int))
            fits = self._fits[name] and all(map(shape_of(graph.params[0])[0].same_as, sizes))
        return _Call(var, name, inputs) if fits else None

    def _join(self, graph: Graph, run: list[_Call], viewed: dict[relax.Var, relax.Var]) -> None:
        results = [call.var for call in run]
        own = {view: root for view, root in viewed.items() if root in set(results)}
        inputs = list(dict.fromkeys(x for call in run for x in call.args if x not in own))
        places = {x: place for place, x in enumerate([*inputs, *results])}
        links = []
        for call in run:
            tensors = [*call.args, call.var]
            shapes = tuple(tuple(s if isinstance(s, int) else -1 for s in shape_of(x)) for x in tensors)
            own_places = tuple(places[own.get(x, x)] for x in tensors)
            links.append(Link(call.kernel, self._specs.get(call.kernel), own_places, shapes))
        tokens, op = shape_of(graph.params[0])[0], Chain(tuple(links))

        def shape(x: relax.Expr, tokens: tirx.Var = tokens) -> list[int | tirx.Var]:
            """The kernel only counts through the memory, so any shape of that size will do."""
            return shape_of(x) if token_axis(x) is None else [tokens, math.prod(token_shape(x))]

        if op not in self.made:
            n = tirx.Var("n", "int64")
            arrays = [(shape(x, n), dtype_of(x)) for x in places]
            function = chain.declare(self._gpu, op, arrays, [self._mod[link.kernel] for link in links])
            name = "_".join([op.name, *(link.kernel.removeprefix("fused_") for link in links)])
            self.made[op] = self.builder.add_func(function, name[:_LONGEST_NAME].rstrip("_"))
            self._kernels.chains[str(self.made[op].name_hint)] = op
        args = [x if token_axis(x) is None else graph.emit(relax.op.reshape(x, shape(x))) for x in inputs]
        types = [relax.TensorType(shape(x), dtype_of(x)) for x in results]
        made = graph.emit(relax.call_tir(self.made[op], args, types))
        for index, var in enumerate(results):
            graph.define_reshaped(var, relax.TupleGetItem(made, index))
