"""A profile as text."""

from tvm_stack.profiling.report import Ceilings, Kernel, Phase, Profile

_HEAD = ("Kernel", "Calls", "ms", "Share", "GB/s", "GOP/s", "Bound", "Of ceiling", "Tasks")


def as_text(profile: Profile) -> str:
    head = f"{profile.model}: {profile.target} on {profile.device}\nCeilings: {_ceilings(profile.ceilings)}"
    notes = "\n".join(f"Note: {note}" for note in profile.notes)
    return "\n\n".join(filter(None, [head, *map(_phase, profile.phases), notes]))


def _ceilings(ceilings: Ceilings) -> str:
    parts = [f"memory {ceilings.bytes_per_second / 1e9:.1f} GB/s"] if ceilings.bytes_per_second else []
    parts += [f"{name} {peak / 1e9:.0f} GOP/s" for name, peak in ceilings.operations_per_second.items()]
    return ", ".join(parts) or "not measured"


def _phase(phase: Phase) -> str:
    def part(name: str, seconds: float, calls: str = "") -> list[str]:
        return [name, calls, f"{1e3 * seconds:.3f}", f"{seconds / phase.accounted:.1%}", "", "", "", "", ""]

    rows = [
        list(_HEAD),
        *(part(row.name, row.seconds, str(row.calls))[:4] + _rates(row) for row in phase.kernels),
        part("All kernels", phase.kernel_seconds, str(len(phase.calls))),
        *(part(f"Outside: {name}", seconds) for name, seconds in phase.outside.items()),
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]
    spread = f"median of {len(phase.runs)}, {1e3 * min(phase.runs):.2f} to {1e3 * max(phase.runs):.2f}"
    whole = f"Through the engine: {1e3 * phase.seconds:.2f} ms ({spread})"
    if isinstance(tokens := phase.sizes.get("batch", phase.sizes.get("tokens")), int):
        whole += f", {tokens / phase.seconds:.1f} tokens/s"
    if phase.of_ceiling:
        whole += f", {phase.of_ceiling:.0%} of what the ceilings allow"
    return "\n".join([phase.title, *lines, whole])


def _rates(row: Kernel) -> list[str]:
    return [
        f"{row.bytes_per_second / 1e9:.1f}",
        f"{row.operations_per_second / 1e9:.1f}" if row.operations else "-",
        row.bound or "-",
        "-" if row.of_ceiling is None else f"{row.of_ceiling:.0%}",
        str(row.tasks or "-"),
    ]
