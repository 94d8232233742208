"""Hiding our kernels' indices from TVM's analyzer saves time and changes no code."""

import re

import pytest
import tvm
from tvm import tirx

from tests.conformance.specs import attention_op, make_kernel
from tests.kernels.harness import backend
from tvm_stack.backends.cpu.intrinsics import finalize_host
from tvm_stack.formats import FORMATS
from tvm_stack.ops import Linear, Matrix


def instructions(mod, target):
    assembly = tvm.get_global_func("target.build.llvm")(mod, target).inspect_source("s")
    return re.findall(r"(?m)^\t[a-z][^#\n]*", assembly)


@pytest.mark.parametrize(
    ("template", "spec"),
    [
        ("linear", Linear(Matrix(77, 172, FORMATS["q4"]), quantized_input=True)),
        ("attention", attention_op(9, 3, 64, window=70)),
    ],
)
def test_the_code_is_that_of_the_stock_passes(template, spec):
    cpu = backend("cpu-avx2")
    function = make_kernel(cpu.templates, template, spec).with_attr("global_symbol", "kernel")
    bound = tirx.transform.BindTarget(cpu.target.with_host(cpu.target))(tvm.IRModule({"kernel": function}))
    lowered = tirx.get_tir_pipeline(cpu.tir_pipeline)[0](bound)
    stock = tirx.get_tir_pipeline("s_tir")[1]
    ours, theirs = (instructions(passes()(lowered), cpu.target) for passes in (finalize_host, stock))
    assert len(ours) > 1000 and ours == theirs
