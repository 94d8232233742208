"""The tuner's options, checked before anything slow is imported."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from tvm_stack.errors import BuildError

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)\s*(h|m|s|$)(?:(?<=m)in)?\s*"


@dataclass(frozen=True)
class TuneOptions:
    budget: float  # seconds, as is the timeout
    threads: int
    output: Path
    candidates: Path | None
    profile: str | None
    timeout: float
    restart: bool
    proposer: tuple[str, str] | None = None  # an endpoint's address, and its model


def parse_duration(duration: float | str, name: str) -> float:
    """Returns seconds."""
    if not isinstance(duration, str):
        seconds = float(duration)
    elif re.fullmatch(f"(?:{_PART}){{1,3}}", text := duration.strip().lower()):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text))
    else:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise BuildError(f"The {name} {duration!r} is not a length of time. Write it as in 90s, 5m or 1h30m.")
    return seconds
