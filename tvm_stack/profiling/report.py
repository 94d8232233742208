"""What a profile holds. Times are seconds for one step of decode, one whole prefill, or one run."""

import msgspec

from tvm_stack.ops.base import Cost


class Ceilings(msgspec.Struct, frozen=True):
    """The most that the device was seen to do. What could not be measured is absent."""

    bytes_per_second: float | None = None
    operations_per_second: dict[str, float] = {}  # keyed by arithmetic: f32 or int8


class Call(msgspec.Struct, frozen=True):
    kernel: str
    cost: Cost
    seconds: float
    tasks: int | None = None  # that it offers a CPU's threads; None if it has no parallel loop


class Kernel(msgspec.Struct, frozen=True):
    """The totals of all of one kernel's calls."""

    name: str
    calls: int
    seconds: float
    share: float  # its share of the kernels' time plus the time outside them
    bytes: int
    operations: int
    arithmetic: str
    bytes_per_second: float
    operations_per_second: float
    bound: str | None  # the ceiling that allows it the least: memory, f32 or int8
    of_ceiling: float | None  # its speed over what that ceiling allows
    tasks: int | None  # the fewest that a parallel call offers


class Phase(msgspec.Struct, frozen=True):
    name: str  # decode, prefill or run
    title: str
    sizes: dict[str, int | tuple[int, ...]]
    seconds: float  # through the engine, with no kernel timed: the median of `runs`
    runs: list[float]
    kernel_seconds: float
    outside: dict[str, float]
    of_ceiling: float | None  # the time that the ceilings allow for all kernels, over `seconds`
    kernels: list[Kernel]  # the slowest first
    calls: list[Call]  # in order

    @property
    def accounted(self) -> float:
        return self.kernel_seconds + sum(self.outside.values())


class Profile(msgspec.Struct, frozen=True):
    model: str
    target: str
    device: str
    ceilings: Ceilings
    phases: list[Phase]
    notes: list[str]


def kernel_rows(calls: list[Call], ceilings: Ceilings, total: float) -> list[Kernel]:
    by_name: dict[str, list[Call]] = {}
    for call in calls:
        by_name.setdefault(call.kernel, []).append(call)
    rows = [_kernel_row(name, own, ceilings, total) for name, own in by_name.items()]
    return sorted(rows, key=lambda row: -row.seconds)


def _kernel_row(name: str, calls: list[Call], ceilings: Ceilings, total: float) -> Kernel:
    seconds, arithmetic = sum(call.seconds for call in calls), calls[0].cost.arithmetic
    size, operations = sum(call.cost.bytes for call in calls), sum(call.cost.operations for call in calls)
    least = {}  # seconds
    if ceilings.bytes_per_second:
        least["memory"] = size / ceilings.bytes_per_second
    if peak := ceilings.operations_per_second.get(arithmetic):
        least[arithmetic] = operations / peak
    bound = max(least, key=least.__getitem__, default=None)
    tasks = min((call.tasks for call in calls if call.tasks), default=None)
    rates = size / seconds, operations / seconds
    reached = least[bound] / seconds if bound else None
    return Kernel(
        name,
        len(calls),
        seconds,
        seconds / total,
        size,
        operations,
        arithmetic,
        *rates,
        bound,
        reached,
        tasks,
    )
