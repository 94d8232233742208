"""A split as people and /status see it."""

import math
from collections import Counter

import msgspec

from tvm_stack.runtime.devices import Choice
from tvm_stack.runtime.memory import MemoryPlan, format_bytes
from tvm_stack.runtime.offload.split import GIB, Split, movable
from tvm_stack.support.phrases import counted


class Offload(msgspec.Struct, frozen=True):
    cpu_offload_gb: float  # the value of that option that gives the same weights
    weight_bytes: int
    host_bytes: int  # with a second layout, and activations
    tables: int
    experts: tuple[int, int]  # matrices that stack a layer's experts: those on the host, and all
    matrices: tuple[int, int]  # the layers' other matrices
    target: str | None  # the CPU's library, if that multiplies
    threads: int | None
    copied: str  # which steps copy matrices to the card: none, long or all

    @property
    def lines(self) -> list[str]:
        parts = [counted(self.tables, "embedding table")] if self.tables else []
        for (count, total), noun in ((self.experts, "stacks of experts"), (self.matrices, "matrices")):
            parts += [f"{count} of {total} {noun}"] if count else []
        lines = [
            f"Offloaded: {format_bytes(self.weight_bytes)} of weights stay on the host, as with "
            f"--cpu-offload-gb {self.cpu_offload_gb}: {', '.join(parts)}. "
            f"They take {format_bytes(self.host_bytes)} there."
        ]
        if self.target:
            others = {
                "none": "prompts too",
                "long": "and long steps copy them to the card",
                "all": "except some that each step copies to the card",
            }
            threads = counted(self.threads or 1, "thread")
            lines.append(f"{self.target} multiplies by them on {threads}, {others[self.copied]}.")
        elif self.copied == "all":
            lines.append(
                "Each step copies them to the card, which is slow. To have the CPU multiply by them, add "
                "its library with `tvmstack build ARTIFACT --target cpu`."
            )
        return lines


def describe(choice: Choice, plan: MemoryPlan, threads: int) -> Offload:
    split = choice.split
    assert split
    moved = Counter(each.kind for each in split.moved)
    totals = Counter(each.kind for each in movable(choice.library, None))
    always = any(not each.twin for each in split.copied)
    return Offload(
        _option(split),
        split.weight_bytes,
        split.host_bytes(choice.library, plan.step.tokens),
        moved["table"],
        (moved["experts"], totals["experts"]),
        (moved["matrix"], totals["matrix"]),
        split.host.target if split.host else None,
        threads if split.host else None,
        "all" if always else "long" if split.copied else "none",
    )


def _option(split: Split) -> float:
    """A number of GiB with few digits that lies within the last matrix."""
    digits = -math.floor(math.log10(split.moved[-1].op.matrix.stored_bytes / GIB / 2))
    return round((math.ceil(split.weight_bytes / GIB * 10.0**digits) - 1) / 10.0**digits, digits)
