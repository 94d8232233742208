"""How a library is called: its named entry points, and the groups of state that last between calls."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from tvm_stack.formats import Count

# What a runner passes. `tables`, `slots`, `states` and `inputs` each stand for several arguments.
# `weights` is one tuple of all the parameters' arrays, `deterministic` is 0 or 1, and `scratch` is the
# result of the function of that name.
Argument = Literal[
    "tokens",
    "positions",
    "lengths",
    "sequences",
    "tables",
    "slots",
    "pools",
    "rows",
    "states",
    "inputs",
    "weights",
    "deterministic",
    "scratch",
]
EntryPoints = dict[str, tuple[Argument, ...]]  # each function's arguments in order, by its name

TENSOR_ENTRY_POINTS: EntryPoints = {"main": ("inputs", "weights", "deterministic")}
# A text encoder's second function leaves out the padding. Its inputs end with those of `packed_inputs`, and
# an output [batch, tokens, ...] becomes [PACKED_TOKENS, ...].
PACKED, PACKED_TOKENS = "packed", "_packed_tokens"
PACKING_ENTRY_POINTS = TENSOR_ENTRY_POINTS | {PACKED: TENSOR_ENTRY_POINTS["main"]}
_DECODER_ENTRY_POINTS: EntryPoints = {
    "layers": ("tokens", "positions", "lengths", "sequences", "tables", "slots", "pools"),
    "head": ("rows", "states"),
}
DRAFT_ENTRY_POINTS: EntryPoints = {
    "draft_input": ("states",),
    "draft_layers": ("tokens", "positions", "states", "sequences", "tables", "pools"),
    "draft_head": ("rows", "states"),
    "draft_short": ("rows", "states"),
}


class StateGroup(msgspec.Struct, frozen=True):
    """Pools that are handed out together. Paged ones share a block table, and recurrent ones their slots."""

    kind: Literal["paged", "slots"]
    window: Count  # tokens; 0 means the whole context
    pools: tuple[Count, ...]  # indices into the library's `pools`


def decoder_entry_points(
    *, lengths: bool, slots: bool, deterministic: bool, scratch: bool, draft_head: bool = False
) -> EntryPoints:
    """Each flag says whether the functions take that argument, or whether a draft head's are there."""
    taken = {"lengths": lengths, "slots": slots, "deterministic": deterministic, "scratch": scratch}
    last: tuple[Argument, ...] = ("weights", "deterministic", "scratch")
    return {
        name: tuple(each for each in (*arguments, *last) if taken.get(each, True))
        for name, arguments in (_DECODER_ENTRY_POINTS | (DRAFT_ENTRY_POINTS if draft_head else {})).items()
    }


def group_windows(windows: Iterable[int]) -> list[int]:
    """Gives each group's window from each layer's: full attention first, and then from wide to narrow.

    A model without attention has one group with no pools, whose pages only count and name its tokens.
    """
    return sorted(set(windows) or {0}, key=lambda window: (window > 0, -window))


def state_groups(windows: Sequence[int], recurrent: int = 0) -> tuple[StateGroup, ...]:
    """For pools that have these windows, and after them so many of recurrent layers.

    The paged groups come first, in the order of their block tables.
    """
    groups = [
        StateGroup("paged", window, tuple(pool for pool, own in enumerate(windows) if own == window))
        for window in group_windows(windows)
    ]
    if recurrent:
        groups.append(StateGroup("slots", 0, tuple(range(len(windows), len(windows) + recurrent))))
    return tuple(groups)
