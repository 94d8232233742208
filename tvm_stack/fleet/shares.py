"""Sharing this machine's cores and memory between replicas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_stack.errors import DeviceError
from tvm_stack.runtime import host
from tvm_stack.runtime.devices import Choice


@dataclass(frozen=True)
class Share:
    threads: int | None  # None on a GPU
    free_memory: int | None  # bytes that it may take for free; None if it has its memory to itself


def share_out(choices: Sequence[Choice], memory_given: bool) -> list[Share]:
    on_host = [not (card := choice.card) or card.integrated or card.software for choice in choices]
    cards = Counter(f"{c.kind}:{c.index}" for c, shared in zip(choices, on_host, strict=True) if not shared)
    for name, count in cards.items():
        if count > 1 and not memory_given:
            raise DeviceError(
                f"{count} replicas would be on {name}, and the first would take its memory. Name each GPU, "
                "as in --device cuda:0 --device cuda:1, or give each replica's --memory."
            )
    memory = host.free_memory() // sum(on_host) if sum(on_host) > 1 and not memory_given else None
    cores, cpus = host.usable_cores(), sum(choice.kind == "cpu" for choice in choices)
    threads = (max(cores // cpus + (index < cores % cpus), 1) for index in range(cpus))
    return [
        Share(next(threads) if choice.kind == "cpu" else None, memory if shared else None)
        for choice, shared in zip(choices, on_host, strict=True)
    ]
