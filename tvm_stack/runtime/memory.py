"""Sharing a memory budget between weights, scratch space and the KV cache."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_stack.artifact.manifest import Library, ModelInfo
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.batch import PageGroup, group_windows
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.kv_plan import KvPlanner
from tvm_stack.runtime.packet import RECORD, packet_size

_SHARE_OF_FREE = 0.85  # the rest is for the driver and other programs
_SHARE_OF_SCRATCH = 0.25  # of what the weights leave; past it, steps get shorter
_SHORTEST_STEP = 16  # tokens
_IDLE_TOKENS = 16384  # kept in the prefix cache by default, or one whole context if that is more
_PAGE_RECORDS = 1536  # bytes that the engine spends on a page: its tokens, and its entry in the prefix cache
_MOST_PAGES = 2**31 - 1  # block tables are int32
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    scratch_bytes: int
    kv_bytes: int
    pages: int  # of the layers with the widest window, or with none
    cache_pages: int  # the most that are kept idle for their prefixes
    max_context: int
    step_divisor: int  # steps and chunks of logits are this many times shorter than the library allows
    max_batch: int = 64  # sequences in a step
    narrower: tuple[PageGroup, ...] = ()  # the other groups of layers

    def group(self, window: int) -> PageGroup:
        widest = PageGroup(window, self.pages, self.cache_pages)
        return next((group for group in self.narrower if group.window == window), widest)


def pool_windows(library: Library) -> tuple[int, ...]:
    """A library with one block table for all its layers keeps every page, whatever their windows."""
    return library.pool_windows or (0,) * len(library.pools)


def byte_size(array: ArrayType) -> int:
    return math.prod(array.shape) * np.dtype(array.dtype).itemsize


def format_bytes(count: float) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def parse_bytes(size: int | str) -> int:
    """2GB is 2 * 1000**3 bytes, and 2GiB is 2 * 1024**3."""
    parsed = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    if not parsed:
        raise DeviceError(f"The memory budget {size!r} is not a size. Write it as in 2GB, 1.5GiB or 800MB.")
    return int(float(parsed[1]) * (1024 if parsed[3] else 1000) ** _UNITS[parsed[2] or ""])


def plan_memory(
    loads: Sequence[tuple[ModelInfo, Library]],
    free: int,
    limit: int | str | None,
    context: int | None,
    sequences: int,
    card: Card | None = None,
) -> MemoryPlan:
    """For a model and, after it, its draft model, which gets as many pages in layers with the same window.

    Without a `context`, it is the model's own as far as the budget allows.
    """
    model, library = loads[0]
    if context is not None and not 1 <= context <= model.max_context:
        raise DeviceError(
            f"A context of {context} tokens was asked for; this model takes 1 to {model.max_context}."
        )
    asked = int(free * _SHARE_OF_FREE) if limit is None else parse_bytes(limit)
    budget, on_host = min(asked, free), library.requires.device == "cpu"
    weights = sum(byte_size(array) for _, lib in loads for each in lib.parameters for array in each.arrays)
    costs: Counter[int] = Counter()  # of a page, by window
    for window, size in _pages(loads):
        costs[window] += size + _PAGE_RECORDS * (on_host and window not in costs)

    def planner(divisor: int) -> KvPlanner:
        step = max(max(lib.max_step_tokens for _, lib in loads) // divisor, 1)
        return KvPlanner(costs, model.page_size, step)

    def spare(divisor: int) -> int:
        return budget - weights - planner(divisor).least_bytes(context or model.max_context)

    # A shorter step touches only the start of each scratch buffer, and on the host the rest costs nothing.
    # Steps shrink for the sake of the whole context, unless it would not fit even then.
    divisor, scratch = 1, _scratch_bytes(loads) + _step_bytes(loads, context, sequences)
    most = max(library.max_step_tokens // _SHORTEST_STEP, 1) if on_host else 1
    share, whole_fits = (budget - weights) * _SHARE_OF_SCRATCH, context or spare(most) >= scratch // most
    while divisor < most and scratch // divisor > min(share, spare(divisor) if whole_fits else budget):
        divisor = min(2 * divisor, most)
    scratch //= divisor

    kv, room = planner(divisor), budget - weights - scratch
    if (needed := kv.least_bytes(context or 1)) > room:
        bound = "The budget is" if asked <= free else "The device has only"
        raise DeviceError(
            f"The model needs {format_bytes(weights + scratch + needed)}: weights {format_bytes(weights)} "
            f"+ scratch {format_bytes(scratch)} + KV {format_bytes(needed)} "
            f"for {kv.whole(context or 1) * model.page_size} tokens. {bound} {format_bytes(budget)}. "
            "Raise --memory, lower --max-context, or build with a smaller --quant."
        )
    caps = dict.fromkeys(kv.windows, _MOST_PAGES)
    if card and card.largest_buffer:
        _check_weights(loads, card)
        caps = {
            w: min(_pages_in_one_buffer(loads, card, w, kv.least(w, context or 1)), caps[w]) for w in caps
        }
    context = context or kv.longest_context(model.max_context, room, caps, sequences)
    # A GPU's pools cost their whole size at once, so one that shares the host's memory takes less.
    at_once = 1 if limit is None and card and (card.integrated or card.software) else sequences
    idle = _IDLE_TOKENS // model.page_size
    for window in kv.windows if limit is None else kv.windows[1:]:  # a given budget is there to be filled
        useful = kv.least(window, context, at_once) + idle
        # On the host it costs nothing to let a caller that frees no page reach the whole context.
        caps[window] = min(caps[window], max(useful, kv.whole(context) * (limit is None and on_host)))
    groups = []
    for window, pages in kv.split(context, room, caps).items():
        # Unless it was given, do not take all of the machine's memory for old prefixes.
        cached = max(idle, kv.least(window, context)) if limit is None and on_host else pages
        groups.append(PageGroup(window, pages, min(cached, pages)))
    size, (_, pages, cached) = sum(group.pages * costs[group.window] for group in groups), groups[0]
    return MemoryPlan(weights, scratch, size, pages, cached, context, divisor, sequences, tuple(groups[1:]))


def _pages(loads: Sequence[tuple[ModelInfo, Library]]) -> list[tuple[int, int]]:
    """Each layer's window, and the bytes of its page."""
    return [
        (window, byte_size(pool))
        for _, library in loads
        for window, pool in zip(pool_windows(library), library.pools, strict=True)
    ]


def _buffer_limit(card: Card) -> str:
    return f"one buffer of {card.name} holds at most {format_bytes(card.largest_buffer or 0)}"


def _check_weights(loads: Sequence[tuple[ModelInfo, Library]], card: Card) -> None:
    """Each weight is one buffer."""
    assert card.largest_buffer
    for parameter in (parameter for _, library in loads for parameter in library.parameters):
        if (size := max(map(byte_size, parameter.arrays))) > card.largest_buffer:
            raise DeviceError(
                f"The weight {parameter.weight} takes {format_bytes(size)}, and {_buffer_limit(card)}. "
                "Build with a smaller --quant, or use another --device."
            )


def _pages_in_one_buffer(
    loads: Sequence[tuple[ModelInfo, Library]], card: Card, window: int, needed: int
) -> int:
    """Each layer's pool is one buffer."""
    assert card.largest_buffer
    page = max(size for each, size in _pages(loads) if each == window)
    pages = card.largest_buffer // page - 1  # one pads steps
    if pages < needed:
        size = loads[0][0].page_size
        raise DeviceError(
            f"A layer's KV cache for {needed * size} tokens takes {format_bytes((needed + 1) * page)}, and "
            f"{_buffer_limit(card)}. Lower --max-context to {max(pages, 0) * size}, or use another --device."
        )
    return pages


def step_buffers(model: ModelInfo, library: Library, context: int, sequences: int) -> dict[str, ArrayType]:
    """What a library with step functions keeps on its device from step to step."""
    tokens, width = library.max_step_tokens, -(-context // model.page_size)
    rows, groups = min(sequences, tokens), len(group_windows(library.pool_windows))
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("tokens", "positions", "sequences", "drawn"), (tokens,)),
        "packet": (packet_size(tokens, groups * rows, width),),
        **{f"table {group}": (rows, width) for group in range(groups)},
        "rows": (library.max_head_rows,),
        "allowed": (-(-model.vocab_size // 32),),
    }
    settings = ArrayType((library.max_head_rows, RECORD - 1), "float32")
    return {"settings": settings, **{name: ArrayType(shape, "int32") for name, shape in shapes.items()}}


def _step_bytes(loads: Sequence[tuple[ModelInfo, Library]], context: int | None, sequences: int) -> int:
    """Those buffers, the sampler's workspace, and one page for the tokens that pad a step."""
    arrays: list[ArrayType] = []
    for model, library in loads:
        if library.step:
            buffers = step_buffers(model, library, context or model.max_context, sequences)
            arrays += [*buffers.values(), *library.step.workspace, *library.pools]
    return sum(map(byte_size, arrays))


def _scratch_bytes(loads: Sequence[tuple[ModelInfo, Library]]) -> int:
    """On the host, the engine's logits count too: two chunks, and the sampler's rows."""
    copies = sum(
        (2 * lib.max_head_rows + 8) * model.vocab_size * 4
        for model, lib in loads
        if lib.requires.device == "cpu"
    )
    return copies + sum(library.scratch_bytes for _, library in loads)
