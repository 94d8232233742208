"""A model's dimensions, and what its ops turn out to need of them."""

import bisect
import re
from collections.abc import Sequence

from tvm_stack.artifact.conditions import OPERATORS, Term, evaluate, names_in
from tvm_stack.artifact.tensors import Dimension
from tvm_stack.frontend.onnx import sizes
from tvm_stack.frontend.onnx.refusals import Refused
from tvm_stack.frontend.onnx.sizes import LARGEST, Dim, Size, Variable

_OPERATORS = {**OPERATORS, "min": sizes.minimum, "max": sizes.maximum}


class Learned(BaseException):
    """One dimension follows from the others, so the import starts again. No converter may catch this."""

    def __init__(self, name: str, size: int | str | Term) -> None:
        self.name, self.size = name, size


class Dimensions:
    """`learned` gives some dimensions in terms of the others."""

    def __init__(self, learned: dict[str, int | str | Term], may_be_empty: set[str]) -> None:
        self._learned, self._may_be_empty = learned, may_be_empty
        self._variables: dict[str, Variable] = {}
        self.conditions: list[Term] = []

    def size(self, name: str) -> Dim:
        """Gives a dimension's size, as a formula of the others if one has been learned."""
        if name in self._learned:
            term = self._learned[name]
            return evaluate(term, {other: self.size(other) for other in names_in(term)}, _OPERATORS)
        return Size.of(self._variable(name))

    def declare(self, name: str) -> Dim:
        """Gives a dimension as an input's shape must hold it: a number or one variable."""
        size = self.size(name)
        if isinstance(size, int) or size == Size.of(sizes.variables(size)[0]):
            return size
        self._add(Term("==", name, sizes.as_term(size)))
        return Size.of(self._variable(name))

    def _variable(self, name: str) -> Variable:
        if name not in self._variables:
            self._variables[name] = Variable(name, 0 if name in self._may_be_empty else 1)
        return self._variables[name]

    def described(self) -> tuple[Dimension, ...]:
        found = self._variables.values()
        return tuple(Dimension(v.name, v.least, v.most if v.most < LARGEST else None) for v in found)

    def require_equal(self, a: Dim, b: Dim) -> None:
        if a == b or (sizes.at_most(a, b) and sizes.at_most(b, a)):
            return
        if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a):
            raise Refused(f"it needs the sizes {a} and {b} to be equal")
        solutions = [
            (variable.name, rest)
            for variable in reversed(self._variables.values())
            for rest in (Size.of(variable) - (a - b), Size.of(variable) + (a - b))
            if variable not in sizes.variables(rest) and sizes.at_most(0, rest)
        ]
        if solutions:
            name, size = solutions[0]
            raise Learned(name, sizes.as_term(size))
        self._add(Term("==", *map(sizes.as_term, sizes.sides(a - b))))

    def require_at_most(self, a: Dim, b: Dim) -> None:
        if sizes.at_most(a, b):
            return
        if sizes.at_most(b + 1, a):
            raise Refused(f"it needs {a} to be at most {b}")
        gap = b - a
        variable, *others = sizes.variables(gap)
        if others or not (sizes.rises(gap) or sizes.rises(-gap)):
            self._add(Term("<=", *map(sizes.as_term, sizes.sides(a - b))))
            return
        term, rising = sizes.as_term(gap), sizes.rises(gap)
        allowed = range(variable.least, variable.most + 1)
        turn = variable.least + bisect.bisect_left(
            allowed, True, key=lambda size: (evaluate(term, {variable.name: size}) >= 0) == rising
        )
        if rising:
            variable.least = turn
        else:
            variable.most = turn - 1

    def _add(self, condition: Term) -> None:
        if condition not in self.conditions:
            self.conditions.append(condition)


def name_axes(inputs: Sequence[tuple[str, Sequence[int | str | None]]]) -> dict[str, list[int | str]]:
    """Each dynamic axis gets an identifier, since it reaches generated code. Unnamed ones are not shared."""
    given: dict[object, str] = {}

    def identifier(key: object, text: str) -> str:
        if key not in given:
            name = re.sub(r"\W+", "_", text.replace("+", " plus "), flags=re.ASCII).strip("_")
            name = name if name[:1].isalpha() else f"size_{name}".rstrip("_")
            while name in given.values():
                name += "_"
            given[key] = name
        return given[key]

    return {
        name: [
            size if isinstance(size, int) else identifier(size or (name, axis), size or f"{name}_{axis}")
            for axis, size in enumerate(shape)
        ]
        for name, shape in inputs
    }
