"""Sharing a memory budget between weights, scratch space and the KV cache."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_stack.artifact.manifest import Library, ModelInfo
from tvm_stack.artifact.weights import ArrayType
from tvm_stack.errors import DeviceError
from tvm_stack.runtime.drivers import Card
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
    pages: int
    cache_pages: int  # the most that are kept idle for their prefixes
    max_context: int
    step_divisor: int  # steps and chunks of logits are this many times shorter than the library allows
    max_batch: int = 64  # sequences in a step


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
    """For a model and, after it, its draft model, which gets as many pages.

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
    page = sum(byte_size(pool) for _, lib in loads for pool in lib.pools) + _PAGE_RECORDS * on_host
    needed = -(-(context or 1) // model.page_size)

    # A shorter step touches only the start of each scratch buffer, and on the host the rest costs nothing.
    # Steps shrink for the sake of the whole context, unless it would not fit even then.
    divisor, scratch = 1, _scratch_bytes(loads) + _step_bytes(loads, context, sequences)
    most = max(library.max_step_tokens // _SHORTEST_STEP, 1) if on_host else 1
    spare = budget - weights - page * -(-(context or model.max_context) // model.page_size)
    room = min(
        (budget - weights) * _SHARE_OF_SCRATCH, spare if context or spare >= scratch // most else budget
    )
    while scratch // divisor > room and divisor < most:
        divisor = min(2 * divisor, most)
    scratch //= divisor

    pages = (budget - weights - scratch) // page
    if pages < needed:
        total = weights + scratch + needed * page
        bound = "The budget is" if asked <= free else "The device has only"
        raise DeviceError(
            f"The model needs {format_bytes(total)}: weights {format_bytes(weights)} "
            f"+ scratch {format_bytes(scratch)} + KV {format_bytes(needed * page)} "
            f"for {needed * model.page_size} tokens. {bound} {format_bytes(budget)}. "
            "Raise --memory, lower --max-context, or build with a smaller --quant."
        )
    if card and card.largest_buffer:
        pages = min(pages, _pages_in_one_buffer(loads, card, needed))
    context = context or min(model.max_context, pages * model.page_size)
    whole = -(-context // model.page_size)
    # Unless it was given, do not take all of the machine's memory for old prefixes.
    idle = _IDLE_TOKENS // model.page_size if limit is None and on_host else pages
    if limit is None:
        # A GPU's pools cost their whole size at once, so one that shares the host's memory takes less.
        at_once = 1 if card and (card.integrated or card.software) else sequences
        pages = min(pages, at_once * whole + _IDLE_TOKENS // model.page_size)
    pages = min(pages, _MOST_PAGES)
    cached = min(max(idle, whole), pages)
    return MemoryPlan(weights, scratch, pages * page, pages, cached, context, divisor, sequences)


def _pages_in_one_buffer(loads: Sequence[tuple[ModelInfo, Library]], card: Card, needed: int) -> int:
    """Each weight, and each layer's pool, is one buffer."""
    assert card.largest_buffer
    limit = f"one buffer of {card.name} holds at most {format_bytes(card.largest_buffer)}"
    for parameter in (parameter for _, library in loads for parameter in library.parameters):
        if (size := max(map(byte_size, parameter.arrays))) > card.largest_buffer:
            raise DeviceError(
                f"The weight {parameter.weight} takes {format_bytes(size)}, and {limit}. "
                "Build with a smaller --quant, or use another --device."
            )
    page = max(byte_size(pool) for _, library in loads for pool in library.pools)
    pages = card.largest_buffer // page - 1  # one pads steps
    if pages < needed:
        size = loads[0][0].page_size
        raise DeviceError(
            f"A layer's KV cache for {needed * size} tokens takes {format_bytes((needed + 1) * page)}, and "
            f"{limit}. Lower --max-context to {max(pages, 0) * size}, or use another --device."
        )
    return pages


def step_buffers(model: ModelInfo, library: Library, context: int, sequences: int) -> dict[str, ArrayType]:
    """What a library with step functions keeps on its device from step to step."""
    tokens, width = library.max_step_tokens, -(-context // model.page_size)
    rows = min(sequences, tokens)
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("tokens", "positions", "sequences", "drawn"), (tokens,)),
        "packet": (packet_size(tokens, rows, width),),
        "table": (rows, width),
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
