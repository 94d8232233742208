"""Sharing this machine's cores and memory between replicas."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_stack.errors import DeviceError
from tvm_stack.runtime.devices import Choice
from tvm_stack.support import host


@dataclass(frozen=True)
class Share:
    threads: int | None  # None on a GPU
    free_memory: int | None  # bytes that it may take for free; None if it has its memory to itself


def share_out(choices: Sequence[Choice], memory_given: bool) -> list[Share]:
    on_host = sum(map(_on_host, choices))

    def memory(choice: Choice) -> int | None:
        if memory_given:
            return None
        together = [other for other in choices if other.shares_device_with(choice)]
        if not _on_host(choice):
            _refuse_sharing(together)
            return None
        if on_host == 1:
            return None
        carve_out = card.carve_out if (card := choice.card) else 0
        return host.free_memory() // on_host + carve_out // len(together)

    cores, cpus = host.usable_cores(), sum(choice.kind == "cpu" for choice in choices)
    threads = (max(cores // cpus + (index < cores % cpus), 1) for index in range(cpus))
    return [Share(next(threads) if choice.kind == "cpu" else None, memory(choice)) for choice in choices]


def _on_host(choice: Choice) -> bool:
    return not (card := choice.card) or card.integrated or card.software


def _refuse_sharing(together: Sequence[Choice]) -> None:
    if len(together) == 1:
        return
    names = list(dict.fromkeys(f"{choice.kind}:{choice.index}" for choice in together))
    place = names[0] if len(names) == 1 else f"one card, which is both {' and '.join(names)}"
    raise DeviceError(
        f"{len(together)} replicas would be on {place}, and the first would take its memory. Name each GPU, "
        "as in --device cuda:0 --device cuda:1, or give each replica's --memory."
    )
