"""Which variant of each kernel a loaded library runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Symbol(NamedTuple):
    file: str  # within the artifact
    name: str


@dataclass(frozen=True)
class Selection:
    """The empty selection runs the kernels of the library's main file."""

    symbols: Mapping[str, Symbol] = field(default_factory=dict)  # by the kernel that each replaces
    # Other symbols, for steps of up to so many tokens. The fewest come first.
    short: Mapping[int, Mapping[str, Symbol]] = field(default_factory=dict)
    variants: Mapping[str, str] = field(default_factory=dict)  # the chosen one of each matrix and attention
    usable: Mapping[str, Sequence[str]] = field(default_factory=dict)  # and all that passed, fastest first
    rejected: tuple[str, ...] = ()  # each variant that failed on this device, with the reason
    doubt: str = ""  # what the self-test found, where rounded weights may be the cause
    state: str = "unchecked"  # unchecked, checked, provisional, timed or tuned

    def symbols_for(self, tokens: int | None) -> Mapping[str, Symbol]:
        """Without `tokens`, those for the longest steps."""
        return next((own for most, own in self.short.items() if tokens and tokens <= most), self.symbols)

    @property
    def summary(self) -> list[str]:
        """Lines for people, at each start."""
        lines = [f"Passed over the variant {reason}." for reason in self.rejected]
        if self.doubt:
            lines.append(f"In the self-test, {self.doubt}. A larger --quant may answer better.")
        return lines
