"""A tensor model's self-test: our kernels against their references, and its outputs against its source's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.engine.tensor.inputs import check_inputs
from tvm_stack.formats.codec import limits_of
from tvm_stack.measure.worker import doing
from tvm_stack.runtime.tensor.runner import TensorRunner
from tvm_stack.selftest.kernels import KernelChecker
from tvm_stack.selftest.result import MARGIN, SelfTest
from tvm_stack.selftest.tensor_answers import difference, read_answers

_TIMES_MEASURED = 2  # an output may be off by so many times what its build measured


def tensor_self_test(runner: TensorRunner, folder: Path, manifest: Manifest) -> SelfTest:
    """Where the artifact holds no inputs, nothing is checked, and the result has no `limit`."""
    inputs, expected = (read_answers(folder, side) for side in ("input", "output"))
    if inputs is None or expected is None:
        return SelfTest(0)
    arrays = check_inputs(manifest.tensors, inputs)
    with KernelChecker(folder, manifest, runner, pages=0) as checker:

        def take(name: str, function: Any, arguments: Sequence[Any]) -> bool:
            if watched := name in checker.names:
                checker(name, True, arguments)
                function(*arguments)
                checker(name, False, arguments)
            return watched

        checker.start_step(every_weight=True)
        runner.trace(arrays, take)
    if checker.first:
        return checker.result
    doing("")
    pairs = zip(manifest.tensors.outputs, runner.run(arrays), strict=True)
    errors = {spec.name: difference(x, expected[spec.name], largest=False) for spec, x in pairs}
    least, most = limits_of(manifest.quant).order_error, limits_of(manifest.quant).unmeasured_error
    losses = read_answers(folder, "loss") or {}  # which an early artifact lacks
    limits = {}
    for name, x in expected.items():
        loss = float(losses.get(name, np.inf))
        allowed = _TIMES_MEASURED * loss + least if np.isfinite(loss) else most
        allowed = max(allowed, most) if x.dtype.kind in "biu" else allowed
        limits[name] = allowed + 2 * (manifest.check_error or 0)
    problems = (
        f"the output {name} is {error:.2g} of its size from its source's, where {limits[name]:.2g} is allowed"
        for name, error in errors.items()
        if not error <= limits[name]
    )
    problem, limit = next(problems, None), max(limits.values())
    tolerable = bool(problem) and all(error <= MARGIN * limits[name] for name, error in errors.items())
    return SelfTest(len(checker.checked), None, None, problem, tolerable, errors, limit)
