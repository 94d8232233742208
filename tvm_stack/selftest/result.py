"""What a self-test found."""

import msgspec

from tvm_stack.measure.compare import Disagreement

# Rounded weights alone may put a model past a limit of the self-test, but not this many times past it.
MARGIN = 5


class SelfTest(msgspec.Struct, frozen=True):
    kernels: int  # how many were checked
    disagreement: Disagreement | None = None  # the first that was found
    divergence: float | None = None  # from a language model's stored answers, in nats, if it came to those
    problem: str | None = None  # in words; None if it passed
    tolerable: bool = False  # the problem is within MARGIN, so it is no reason to refuse a load
    errors: dict[str, float] = {}  # of a tensor model's outputs, over their size
    limit: float | None = None  # the most that those errors may be

    @property
    def passed(self) -> bool:
        return self.problem is None

    @property
    def loads(self) -> bool:
        return self.passed or self.tolerable
