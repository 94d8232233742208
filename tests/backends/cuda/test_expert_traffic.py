"""What a grouped GEMM reads, as the emulator counts it, with the shipped schedule."""

import numpy as np

from tests.backends.cuda.harness import PROFILES, export_functions, ptx_backend
from tests.conformance.test_matmul import GATED
from tests.emulator.process import emulate
from tools.emulator import traffic
from tvm_stack.formats import FORMATS, quantize
from tvm_stack.ops import GroupedLinear, Linear, Matrix


def test_only_the_chosen_experts_are_read_and_each_once(tmp_path):
    linear = Linear(Matrix(64, 512, FORMATS["q4"], paired=True), activation=GATED, x_dtype="float16")
    op = GroupedLinear(linear, experts=128, k=2, shared_input=True)
    function = ptx_backend().templates.kernel(op)
    library = export_functions(ptx_backend(), {"kernel": function}, tmp_path)
    stored = quantize(np.ones((128 * 64, 512), np.float32), linear.matrix.format)
    scratch = (int(function.params[-2].shape[0]),), "int32"
    for tokens, experts, kernels in [
        (1, 2, 1),
        (40, 5, 2),
    ]:  # a GEMV; then a sort, and a tile for each expert
        chosen = (np.arange(tokens * 2, dtype=np.int32) % experts * 29 + 3).reshape(tokens, 2)
        inputs = [np.ones((tokens, 512), np.float16), *stored, chosen, 0]
        outputs = [scratch, ((tokens, 64), "float32")]
        launches = emulate(PROFILES["ordinary"], traffic.of_kernel, library, inputs, outputs)
        assert len(launches) == kernels
        for array, allocation in zip(stored, launches[-1].allocations[1:3], strict=True):
            assert allocation.traffic.read == array.nbytes // 128 * experts
        assert not any(launch.bank_conflicts for launch in launches)
