"""Giving the matrices of an f32 graph the formats that they ship in."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import tvm
from msgspec.structs import replace
from tvm import relax

from tvm_stack.artifact.weights import Shifts, Weight
from tvm_stack.compiler.tensor.weights import Constants
from tvm_stack.formats import Format
from tvm_stack.ir.calls import OpCall, module_calls, shape_of
from tvm_stack.ir.tensor_graph import TensorGraph, constant, rewrite_pass
from tvm_stack.ops import Embed, Linear
from tvm_stack.quant.shifts import factors


class Site(NamedTuple):
    """A matrix in one role. One that is both a table and a matmul's weight has two."""

    weight: Weight  # at f32
    is_table: bool


@dataclasses.dataclass(frozen=True)
class Storage:
    format: Format
    shifts: Shifts = ()  # the columns that take over the scale of their input's channels

    def weight(self, constants: Constants, site: Site) -> Weight:
        array = constants.array(site.weight)
        return constants.weight(
            array * factors(self.shifts, array.shape[1]) if self.shifts else array, self.format
        )


Plan = Mapping[Site, Storage]


def asked_plan(graph: tvm.IRModule, matrices: Format, tables: Format) -> Plan:
    calls = (call for call in module_calls(graph) if isinstance(call.op, Linear | Embed))
    sites = (Site(call.weight, isinstance(call.op, Embed)) for call in calls if call.weight)
    return {site: Storage(tables if site.is_table else matrices) for site in sites}


def format_passes(constants: Constants, plan: Plan) -> list[tvm.transform.Pass]:
    def apply(graph: TensorGraph, var: relax.Var) -> relax.Expr | None:
        if not (found := graph.match_op(var, (Linear, Embed))):
            return None
        op, call, (x, *rest) = found
        assert call.weight
        site = Site(call.weight, isinstance(op, Embed))
        weight = plan[site].weight(constants, site)
        if shifts := plan[site].shifts:
            x = graph.emit(relax.op.multiply(x, constant(1 / factors(shifts, op.matrix.columns))))
        op = replace(op, matrix=replace(op.matrix, format=weight.format))
        return graph.call(OpCall(op, weight), [x, *rest], shape_of(var))

    return [rewrite_pass("ApplyFormats", apply), rewrite_pass("StoreConstants", constants.store_rest)]
