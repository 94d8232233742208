"""Why a node cannot be imported, and the one error that lists every such node."""

from collections.abc import Iterable

from tvm_stack.errors import UnsupportedModelError
from tvm_stack.support.phrases import first_few

_SHOWN = 4  # nodes for each reason

_BY_NAME = {
    "its output's shape depends on the data": "Compress NonMaxSuppression NonZero Unique",
    "it works on sequences": "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase "
    "SequenceInsert SequenceLength SequenceMap SplitToSequence",
    "it works on optional values": "Optional OptionalGetElement OptionalHasElement",
    "it works on strings": "RegexFullMatch StringConcat StringNormalizer StringSplit",
    "it is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
}
REASONS = {op: reason for reason, ops in _BY_NAME.items() for op in ops.split()}
NEVER_FOLDED = {op for op, reason in REASONS.items() if "shape" not in reason}


class Refused(Exception):
    """A clause about one node. `inputs` are the model's inputs that would have to be constants."""

    def __init__(self, reason: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.inputs = frozenset(inputs)


class OnnxRefusal(UnsupportedModelError):
    """`inputs` decide a shape or a branch by their values."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)


class Refusals:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[str]] = {}
        self._inputs: set[str] = set()

    def add(self, what: str, place: str, refused: Refused) -> None:
        places = self._places.setdefault((what, str(refused)), [])
        if place not in places:
            places.append(place)
        self._inputs |= refused.inputs

    def raise_any(self, model: str) -> None:
        lines = []
        for (what, reason), places in sorted(self._places.items()):
            lines.append(f"  {what} ({first_few(places, _SHOWN)}): {reason}")
        if lines:
            remedy = "Export the model without these, and do their work before or after it runs."
            if self._inputs:
                remedy += (
                    f" Where the values of {', '.join(sorted(self._inputs))} are fixed, store them in it."
                )
            raise OnnxRefusal("\n".join([f"{model} cannot be imported:", *lines, remedy]), self._inputs)
