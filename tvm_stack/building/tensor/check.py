"""Each build runs the compiled model beside its source, on this machine's processor and with f32 weights."""

import itertools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from tvm_stack.artifact.conditions import names_in
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.building.tensor.examples import Examples
from tvm_stack.errors import RequestError, UnsupportedModelError, first_line
from tvm_stack.frontend.tensor_source import Tensors, TensorSource
from tvm_stack.selftest.tensor_answers import difference

Run = Callable[[Tensors], Tensors]
Case = tuple[Tensors, Tensors]  # inputs, and the source's outputs

_TOLERANCE = 1e-3  # of an output's size; f32 rounding gives about 1e-6
_HALF_TOLERANCE = 3e-2  # where the model rounds to 16 bits, which it may do in other places than we
_LOOSEST = 0.1  # for a model that amplifies its own rounding errors


@dataclass(frozen=True)
class Checked:
    info: TensorInfo  # with what the check found out
    error: float | None  # on `public` if there is one; None if the source took none of the inputs
    public: Case | None  # made up, so that an artifact may hold it
    examples: tuple[Tensors, ...] = ()  # the user's examples that the source took


def check_model(source: TensorSource, info: TensorInfo, run: Run) -> Checked:
    given = source.examples or source.made_up
    checker, examples = _Checker(source, info, run), Examples(info, given)
    cases = [(inputs, expected) for inputs in given if (expected := checker.expected(inputs))]
    taken = tuple(inputs for inputs, _ in cases if source.examples)
    for sizes in examples.other_sizes():
        if expected := checker.expected(inputs := examples.at(sizes)):
            cases.append((inputs, expected))
            break
    errors = [checker.require(*case) for case in cases]
    small = sorted((inputs for inputs, _ in cases), key=lambda inputs: sum(x.nbytes for x in inputs.values()))
    tried = [examples.sizes_of(small[0])] if small else examples.other_sizes()
    found = _public_case(checker, itertools.chain(source.made_up, *map(examples.invented, tried)))
    if not found and not cases:
        warnings.warn(
            f"{source.name} could not be checked against its source, which refused the inputs that were made "
            f"up for it ({checker.failure}). Give it real ones with --example-inputs.",
            stacklevel=4,
        )
        return Checked(info, None, None)
    public, error = found or (None, max(errors))
    if public is None:
        warnings.warn(
            f"{source.name} has no self-test: it refused the inputs that were made up for one "
            f"({checker.failure}), and example inputs are never stored.",
            stacklevel=4,
        )
    elif not cases:
        cases, examples = [public], Examples(info, [public[0]])
    sizes = examples.sizes_of(cases[-1][0])
    dimensions = []
    for dimension in info.dimensions:  # traced code often takes another path where a size is 1
        if sizes[dimension.name] > 1 and examples.allowed(single := sizes | {dimension.name: 1}):
            expected = checker.expected(inputs := examples.at(single))
            if expected and checker.compare(inputs, expected)[1]:
                warnings.warn(
                    f"{source.name} does not match where {dimension.name} is 1, which it will refuse.",
                    stacklevel=4,
                )
                dimension = replace(dimension, least=2)
        dimensions.append(dimension)
    info = replace(info, dimensions=tuple(dimensions))
    info = replace(info, batched=_rows_are_independent(info, examples, sizes, checker))
    return Checked(info, error, public, taken)


def _public_case(checker: "_Checker", candidates: Iterable[Tensors]) -> tuple[Case, float] | None:
    """The first whose outputs are all finite, or else the nearest to that; and our error on it.

    A tie in a sort may make the two differ on one candidate, but not on all.
    """
    best, best_share, differing = None, -1.0, None
    for inputs in candidates:
        if not (expected := checker.expected(inputs)):
            continue
        share = min(float(np.isfinite(x).mean()) if x.size else 1.0 for x in expected.values())
        if share > best_share:
            error, problem = checker.compare(inputs, expected)
            if problem:
                differing = differing or (inputs, expected)
            else:
                best, best_share = ((inputs, expected), error), share
        if best_share == 1:
            break
    if differing and not best:
        checker.require(*differing)
    return best


class _Checker:
    def __init__(self, source: TensorSource, info: TensorInfo, run: Run) -> None:
        self._source, self.run, self.failure = source, run, ""
        halves = source.rounds_to_half or any("float16" in s.dtype for s in (*info.inputs, *info.outputs))
        self.tolerance = _HALF_TOLERANCE if halves else _TOLERANCE

    def expected(self, inputs: Tensors) -> Tensors:
        """Empty if the source refuses these inputs."""
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                return self._source.reference({name: array.copy() for name, array in inputs.items()})
        except Exception as error:  # it is the model's own code, or its framework's
            self.failure = first_line(error)
            return {}

    def require(self, inputs: Tensors, expected: Tensors) -> float:
        """The largest error. It refuses the model if rounding cannot explain that."""
        error, problem = self.compare(inputs, expected)
        if problem:
            raise UnsupportedModelError(
                f"{self._source.name} cannot be compiled: the imported graph does not reproduce it. "
                f"{problem}."
            )
        return error

    def compare(self, inputs: Tensors, expected: Tensors) -> tuple[float, str | None]:
        """The largest error, and what is wrong if rounding cannot explain it."""
        try:
            ours = self.run(inputs)
        except (RuntimeError, ValueError, TypeError) as error:
            return np.inf, f"It fails to run ({str(error).strip().splitlines()[-1][:300]})"
        errors = {name: difference(ours[name], expected[name]) for name in ours}
        # How far the source moves when its inputs change in their last bits.
        moved = self.expected(_shaken(inputs)) if max(errors.values()) > self.tolerance else {}
        for name, found in errors.items():
            noise = difference(moved[name], expected[name]) if moved else 0
            if found > max(self.tolerance, min(20 * noise, _LOOSEST)):
                shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in inputs.items())
                how = (
                    f"has the shape {list(ours[name].shape)}, and should have {list(expected[name].shape)}"
                    if ours[name].shape != expected[name].shape
                    else f"is off by {found:.2g} of its size, where {self.tolerance:g} is allowed"
                )
                return found, f"On {shapes or 'no inputs'}, the output {name} {how}"
        return max(errors.values()), None


def _shaken(inputs: Tensors) -> Tensors:
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(x * (1 + rng.uniform(-1, 1, x.shape) * 2**-21), x.dtype)
        if x.dtype.kind == "f"
        else x
        for name, x in inputs.items()
    }


def _rows_are_independent(
    info: TensorInfo, examples: Examples, sizes: dict[str, int], checker: _Checker
) -> bool:
    """Whether requests may be joined along the first axis."""
    shapes = [spec.shape for spec in (*info.inputs, *info.outputs)]
    if (
        not info.inputs
        or len({shape[:1] for shape in shapes}) != 1
        or not isinstance((*shapes[0], 0)[0], str)
    ):
        return False
    name = str(shapes[0][0])
    if any(name in str(size) for shape in shapes for size in shape[1:] if size == name or size not in sizes):
        return False
    # An index whose range grows with the batch could reach the rows of another request.
    terms = [*info.conditions, *(end for check in info.checks for end in (check.least, check.most))]
    if info.dimension(name).least > 1 or any(name in names_in(term) for term in terms):
        return False
    if (count := min(info.dimension(name).most or 4, 4)) < 2:
        return False
    inputs = examples.at(sizes | {name: count})
    if not checker.expected(inputs):  # such values may not be safe to run on
        return False
    together = checker.run(inputs)
    try:
        apart = [checker.run({key: x[row : row + 1] for key, x in inputs.items()}) for row in range(count)]
    except RequestError:
        return False
    # On a processor a row's bits do not depend on its batch, but for the order of a few sums.
    return all(
        difference(np.concatenate([part[key] for part in apart]), x) < 1e-5 for key, x in together.items()
    )
