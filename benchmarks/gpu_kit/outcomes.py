"""What a task comes to."""

from typing import Any, Literal

import msgspec

Figures = dict[str, Any]
# A check must pass, a timing must not fail, and an aside has no say in the verdict.
Role = Literal["check", "timing", "aside"]


class Skipped(Exception):
    """The task does not apply to this machine, or does not fit it."""


class Result(msgspec.Struct, omit_defaults=True):
    name: str
    role: Role
    status: str  # passed, skipped, unfinished, or one of the harness's failures
    seconds: float = 0.0
    detail: str = ""
    figures: Figures = {}

    @property
    def failed(self) -> bool:
        """A process that was killed, as for a lack of memory, says nothing of the kernels."""
        return self.status not in ("passed", "skipped", "unfinished", "killed")
