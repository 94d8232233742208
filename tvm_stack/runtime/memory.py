"""Sharing a memory budget between weights, scratch space and the KV cache."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tvm_stack.artifact.manifest import Library, ModelInfo
from tvm_stack.errors import DeviceError
from tvm_stack.formats import ArrayType
from tvm_stack.runtime.batch import PageGroup, token_inputs
from tvm_stack.runtime.drivers import Card
from tvm_stack.runtime.kv_plan import KvPlanner
from tvm_stack.runtime.media_plan import MediaPlan, MediaPlanner, TowerNeeds
from tvm_stack.runtime.packet import RECORD, packet_size, sampling_shapes
from tvm_stack.runtime.step_size import StepSize, cpu_sizes, gpu_sizes

SHARE_OF_FREE = 0.85  # the rest is for the driver and other programs
_SHARE_OF_SCRATCH = 0.25  # of what the weights leave; past it, steps get shorter
_LARGEST_SCRATCH = 2**31 - 1  # bytes in one buffer, so that a launch's count of elements fits an int32
_IDLE_TOKENS = 16384  # kept in the prefix cache by default, or one whole context if that is more
_PAGE_RECORDS = 1536  # bytes that the engine spends on a page: its tokens, and its entry in the prefix cache
_MOST_PAGES = 2**31 - 1  # block tables are int32
_IDLE_SLOTS = 16  # snapshots of recurrent state that are kept in the prefix cache by default
_LEAST_SLOTS = 2  # one sequence and one snapshot
_MOST_SLOTS = 4096
_SHARE_OF_SLOTS = 0.5  # of what the weights and scratch leave, if the model also has attention
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class MemoryPlan:
    weight_bytes: int
    scratch_bytes: int
    kv_bytes: int
    groups: tuple[PageGroup, ...]  # of the model and any draft model, in the order of `group_windows`
    max_context: int
    step: StepSize
    slots: PageGroup | None = None  # of the recurrent layers, if there are any
    slot_bytes: int = 0  # of them all
    media: MediaPlan = field(default_factory=MediaPlan)

    @property
    def total_bytes(self) -> int:
        return (
            self.weight_bytes + self.scratch_bytes + self.kv_bytes + self.slot_bytes + self.media.total_bytes
        )

    def group(self, window: int) -> PageGroup:
        return next(group for group in self.groups if group.window == window)


def byte_size(array: ArrayType) -> int:
    return math.prod(array.shape) * np.dtype(array.dtype).itemsize


def parameter_bytes(library: Library) -> int:
    """The bytes that the weights take on the library's device."""
    return sum(byte_size(array) for parameter in library.parameters for array in parameter.arrays)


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
    sequences: int | None,
    card: Card | None = None,
    chip: str = "",
    step_tokens: int | None = None,
    towers: TowerNeeds | None = None,
) -> MemoryPlan:
    """For a model and, after it, its draft model, which gets as many pages in layers with the same window.

    Without a `context`, it is the model's own as far as the budget allows. Without `sequences` or
    `step_tokens`, they are the device's. `chip` is as `step_size.chip_name` gives it.
    """
    model, library = loads[0]
    if context is not None and not 1 <= context <= model.max_context:
        raise DeviceError(
            f"A context of {context} tokens was asked for; this model takes 1 to {model.max_context}."
        )
    needs = towers or TowerNeeds()
    budget = _Budget(loads, free, limit, context, card, needs)

    def usable(sizes: list[StepSize]) -> list[StepSize]:
        return [size for size in sizes if size.tokens >= needs.step_tokens] or sizes[:1]

    if library.requires.device == "cpu":
        return _plan_for_cpu(budget, usable(cpu_sizes(library, sequences)))
    return _plan_for_gpu(budget, *map(usable, gpu_sizes(library, chip, step_tokens, sequences)))


def _plan_for_cpu(budget: "_Budget", sizes: list[StepSize]) -> MemoryPlan:
    """Steps shrink for the sake of the whole context, unless it would not fit even then."""
    needs_whole = budget.context or budget.holds_context(sizes[-1])
    fitting = (s for s in sizes if budget.is_small_share(s) and (budget.holds_context(s) or not needs_whole))
    return budget.plan(next(fitting, sizes[-1]))


def _plan_for_gpu(budget: "_Budget", generous: list[StepSize], modest: list[StepSize]) -> MemoryPlan:
    """The first modest size that fits settles the context. A generous one must leave as much."""

    def fits(size: StepSize) -> bool:
        roomy = budget.holds_context(size) or (not budget.context and budget.is_small_share(size))
        return roomy and not budget.oversized_scratch(size)

    plain = budget.plan(next(filter(fits, modest), modest[-1]))
    for size in filter(budget.is_small_share, generous):
        with suppress(DeviceError):  # it does not fit, so the next smaller one is tried
            if (plan := budget.plan(size)).max_context >= plain.max_context:
                return plan
    return plain


class _Budget:
    """What the memory holds beside steps of any one size."""

    def __init__(
        self,
        loads: Sequence[tuple[ModelInfo, Library]],
        free: int,
        limit: int | str | None,
        context: int | None,
        card: Card | None,
        towers: TowerNeeds,
    ) -> None:
        self.context = context  # as it was asked for
        self._loads, self._card, self._given = loads, card, limit is not None
        self._model, self._on_host = loads[0][0], loads[0][1].requires.device == "cpu"
        asked = int(free * SHARE_OF_FREE) if limit is None else parse_bytes(limit)
        self._bytes, self._over_free = min(asked, free), asked > free
        self._weights = sum(parameter_bytes(library) for _, library in loads)
        self._costs: Counter[int] = Counter()  # of a page, by window
        for group in (group for _, library in loads for group in library.paged):
            self._costs[group.window] = _PAGE_RECORDS if self._on_host else 0
        for window, size in _pages(loads):
            self._costs[window] += size
        self._slot_sizes = [byte_size(pool) for _, library in loads for pool in library.slot_pools]
        cross = list(map(byte_size, loads[0][1].cross_pools))
        self._media = MediaPlanner(self._model, cross, _IDLE_TOKENS // self._model.page_size, self._on_host)
        longest = context or self._model.max_context
        self._least_media = self._media.least(towers, self._bytes - self._weights, longest)

    @property
    def _left(self) -> int:
        return self._bytes - self._weights - self._least_media.total_bytes

    def is_small_share(self, size: StepSize) -> bool:
        return self._scratch(size) <= self._left * _SHARE_OF_SCRATCH

    def holds_context(self, size: StepSize) -> bool:
        needed = self._kv(size).least_bytes(self.context or self._model.max_context)
        return self._scratch(size) + needed + _LEAST_SLOTS * sum(self._slot_sizes) <= self._left

    def oversized_scratch(self, size: StepSize) -> str | None:
        """Why the device cannot address one of the scratch buffers, or None if it can."""
        largest = max(
            each
            for model, library in self._loads
            for each in (*scratch_sizes(library, size), _media_bytes(model, library, size))
        )
        most = min((self._card and self._card.largest_buffer) or _LARGEST_SCRATCH, _LARGEST_SCRATCH)
        if largest <= most:
            return None
        return (
            f"A step of {size.tokens} tokens needs a buffer of {format_bytes(largest)}, and one on this "
            f"device holds at most {format_bytes(most)}. Use another --device."
        )

    def plan(self, size: StepSize) -> MemoryPlan:
        model, card, context, weights = self._model, self._card, self.context, self._weights
        kv, scratch = self._kv(size), self._scratch(size)
        room, media = self._left - scratch, self._least_media
        needed, state = kv.least_bytes(context or 1), _LEAST_SLOTS * sum(self._slot_sizes)
        if needed + state > room:
            bound = "The device has only" if self._over_free else "The budget is"
            recurrent = f"+ recurrent state {format_bytes(state)} " if state else ""
            encoding = f"+ encoding {format_bytes(media.total_bytes)} " if media.pages else ""
            raise DeviceError(
                f"The model needs {format_bytes(weights + scratch + state + media.total_bytes + needed)}: "
                f"weights {format_bytes(weights)} + scratch {format_bytes(scratch)} {recurrent}{encoding}"
                f"+ KV {format_bytes(needed)} for {kv.whole(context or 1) * model.page_size} tokens. "
                f"{bound} {format_bytes(self._bytes)}. "
                "Raise --memory, lower --max-context, or build with a smaller --quant."
            )
        if model.max_source:
            whole = min(kv.least_bytes(context or model.max_context), room)
            answer = kv.least_bytes(min(context or model.max_context, model.max_source))
            sequences = None if self._given else size.sequences
            media = self._media.with_sources(media, room - whole, answer, sequences, card)
            room -= media.total_bytes - self._least_media.total_bytes
        slots = self._slots(room, needed, size.sequences) if state else None
        slot_bytes = slots.pages * sum(self._slot_sizes) if slots else 0
        caps, room = dict.fromkeys(kv.windows, _MOST_PAGES), room - slot_bytes
        if card and card.largest_buffer:
            _check_weights(self._loads, card)
            for window in caps:
                pages = _pages_in_one_buffer(self._loads, card, window, kv.least(window, context or 1))
                caps[window] = min(pages, caps[window])
        if problem := self.oversized_scratch(size):
            raise DeviceError(problem)
        context = context or kv.longest_context(model.max_context, room, caps, size.sequences)
        groups = self._groups(kv, context, room, caps, size.sequences)
        total = sum(group.pages * self._costs[group.window] for group in groups)
        return MemoryPlan(weights, scratch, total, tuple(groups), context, size, slots, slot_bytes, media)

    def _slots(self, room: int, kv_bytes: int, sequences: int) -> PageGroup:
        """Unless a budget was given, each sequence gets a slot, and one more for a snapshot or a guess."""
        card, share = self._card, _SHARE_OF_SLOTS if _pages(self._loads) else SHARE_OF_FREE
        count = min(int(room * share), room - kv_bytes) // sum(self._slot_sizes)
        if card and card.largest_buffer:
            count = min(count, card.largest_buffer // max(self._slot_sizes))
        if self._given:
            count = max(min(count, _MOST_SLOTS), _LEAST_SLOTS)
            return PageGroup(0, count, count)
        # A GPU's pools cost their whole size at once, so one that shares the host's memory takes less.
        each = (
            2 * min(sequences, _IDLE_SLOTS) if card and (card.integrated or card.software) else 2 * sequences
        )
        count = max(min(count, each + _IDLE_SLOTS), _LEAST_SLOTS)
        return PageGroup(0, count, _IDLE_SLOTS if self._on_host else count)

    def _groups(
        self, kv: KvPlanner, context: int, room: int, caps: dict[int, int], sequences: int
    ) -> list[PageGroup]:
        card, thrifty = self._card, self._on_host and not self._given
        # A GPU's pools cost their whole size at once, so one that shares the host's memory takes less.
        at_once = 1 if not self._given and card and (card.integrated or card.software) else sequences
        idle, caps = _IDLE_TOKENS // self._model.page_size, dict(caps)
        # A given budget is there to be filled, unless no layer has pages.
        for window in kv.windows[1:] if self._given and _pages(self._loads) else kv.windows:
            useful = kv.least(window, context, at_once) + idle
            # On the host it costs nothing to let a caller that frees no page reach the whole context.
            caps[window] = min(caps[window], max(useful, kv.whole(context)) if thrifty else useful)
        groups = []
        for window, pages in kv.split(context, room, caps).items():
            # Unless it was given, do not take all of the machine's memory for old prefixes.
            cached = max(idle, kv.least(window, context)) if thrifty else pages
            groups.append(PageGroup(window, pages, min(cached, pages)))
        return groups

    def _kv(self, size: StepSize) -> KvPlanner:
        return KvPlanner(self._costs, self._model.page_size, size.tokens)

    def _scratch(self, size: StepSize) -> int:
        media = sum(_media_bytes(model, library, size) for model, library in self._loads)
        if self._on_host:  # the batch has a copy of its rows
            return 2 * media + sum(_host_scratch(model, library, size) for model, library in self._loads)
        return media + sum(
            _gpu_scratch(model, library, self.context or model.max_context, size)
            for model, library in self._loads
        )


def _pages(loads: Sequence[tuple[ModelInfo, Library]]) -> list[tuple[int, int]]:
    """Each layer's window, and the bytes of its page."""
    return [
        (group.window, byte_size(library.pools[pool]))
        for _, library in loads
        for group in library.paged
        for pool in group.pools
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
    page = max((size for each, size in _pages(loads) if each == window), default=1)
    pages = card.largest_buffer // page - 1  # one pads steps
    if pages < needed:
        size = loads[0][0].page_size
        raise DeviceError(
            f"A layer's KV cache for {needed * size} tokens takes {format_bytes((needed + 1) * page)}, and "
            f"{_buffer_limit(card)}. Lower --max-context to {max(pages, 0) * size}, or use another --device."
        )
    return pages


def step_buffers(model: ModelInfo, library: Library, context: int, size: StepSize) -> dict[str, ArrayType]:
    """What a library with step functions keeps on its device from step to step."""
    tokens, head_rows, sequences = size.within(library)
    width = -(-max(context, model.max_source) // model.page_size)
    rows, groups = min(sequences, tokens), len(library.paged) + bool(model.max_source)
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("tokens", "positions", "sequences", "drawn"), (tokens,)),
        **{name: (tokens, *shape) for name, shape in token_inputs(model).items()},
        **({"runs": (rows, 3), "slots": (tokens,)} if library.slot_pools else {}),
        "packet": (packet_size(tokens, groups * rows, width),),
        **{f"table {group}": (rows, width) for group in range(groups)},
        "rows": (head_rows,),
        "allowed": (-(-model.vocab_size // 32),),
        **sampling_shapes(model.vocab_size, tokens, head_rows, bool(library.step and library.step.edits)),
    }
    settings = ArrayType((head_rows, RECORD - 1), "float32")
    return {"settings": settings, **{name: ArrayType(shape, "int32") for name, shape in shapes.items()}}


def scratch_sizes(library: Library, size: StepSize) -> list[int]:
    """The bytes of each buffer that the library's `scratch` makes. Empty if it takes no sizes."""
    tokens, rows, _ = size.within(library)
    buffers = library.step.scratch if library.step else ()
    return [each.size(tokens, rows) for each in buffers]


def sampler_workspace(library: Library, size: StepSize) -> list[ArrayType]:
    """The first axis of each array is the rows. A library whose `scratch` takes no sizes fixes that too."""
    assert library.step
    if not library.step.scratch:
        return list(library.step.workspace)
    rows = size.within(library).head_rows
    return [ArrayType((rows, *array.shape[1:]), array.dtype) for array in library.step.workspace]


def _media_bytes(model: ModelInfo, library: Library, size: StepSize) -> int:
    """The buffer for the rows that a step reads."""
    return 4 * size.within(library).tokens * model.media_width


def _gpu_scratch(model: ModelInfo, library: Library, context: int, size: StepSize) -> int:
    """With the step's buffers, the sampler's workspace, and one page for the tokens that pad a step."""
    if not library.step:
        return library.scratch_bytes
    buffers = step_buffers(model, library, context, size).values()
    arrays = [*buffers, *sampler_workspace(library, size), *library.page_pools]
    return (sum(scratch_sizes(library, size)) or library.scratch_bytes) + sum(map(byte_size, arrays))


def _host_scratch(model: ModelInfo, library: Library, size: StepSize) -> int:
    """With the engine's logits: two chunks, and the sampler's rows.

    A shorter step touches only the start of each buffer, and on the host the rest costs nothing.
    """
    whole = library.scratch_bytes + (2 * library.max_head_rows + 8) * model.vocab_size * 4
    return whole * size.within(library).tokens // library.max_step_tokens
