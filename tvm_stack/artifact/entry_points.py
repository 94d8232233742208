"""How a library is called: its named entry points, and the groups of state that last between calls."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from tvm_stack.formats import Count

# What a runner passes. `tables`, `slots`, `states` and `inputs` each stand for several arguments.
# `weights` is one tuple of all the parameters' arrays, `deterministic` is 0 or 1, and `scratch` is the
# result of the function of that name. `Batch` says what `media`, `rotary`, `ends` and `cross_ends` hold.
Argument = Literal[
    "tokens",
    "positions",
    "lengths",
    "rotary",
    "ends",
    "cross_ends",
    "media",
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
    "layers": (
        *("tokens", "positions", "lengths", "rotary", "ends", "cross_ends", "media"),
        *("sequences", "tables", "slots", "pools"),
    ),
    "head": ("rows", "states"),
}
# It projects rows [tokens, width] of an encoder's output to keys and values, and writes them to the pages of
# the group for cross-attention, whose table alone it takes. Its result is not used.
CROSS = "cross"
_CROSS_ENTRY_POINTS: EntryPoints = {CROSS: ("states", "positions", "sequences", "tables", "pools")}
CROSS_WINDOW = -1  # in a list of windows, it stands for cross-attention
DRAFT_ENTRY_POINTS: EntryPoints = {
    "draft_input": ("states",),
    "draft_layers": ("tokens", "positions", "states", "sequences", "tables", "pools"),
    "draft_head": ("rows", "states"),
    "draft_short": ("rows", "states"),
}


class StateGroup(msgspec.Struct, frozen=True):
    """Pools that are handed out together. Paged ones share a block table, and recurrent ones their slots.

    Those of cross-attention are paged too, but by the rows of a source, and are written once.
    """

    kind: Literal["paged", "cross", "slots"]
    window: Count  # tokens; 0 means the whole context
    pools: tuple[Count, ...]  # indices into the library's `pools`


def decoder_entry_points(
    *,
    lengths: bool,
    slots: bool,
    deterministic: bool,
    scratch: bool,
    draft_head: bool = False,
    media: bool = False,
    rotary: bool = False,
    ends: bool = False,
    cross: bool = False,
) -> EntryPoints:
    """Each flag says whether the functions take that argument, or whether those functions are there."""
    taken = {"lengths": lengths, "slots": slots, "deterministic": deterministic, "scratch": scratch}
    taken |= {"media": media, "rotary": rotary, "ends": ends, "cross_ends": cross}
    others = (DRAFT_ENTRY_POINTS if draft_head else {}) | (_CROSS_ENTRY_POINTS if cross else {})
    last: tuple[Argument, ...] = ("weights", "deterministic", "scratch")
    return {
        name: tuple(each for each in (*arguments, *last) if taken.get(each, True))
        for name, arguments in (_DECODER_ENTRY_POINTS | others).items()
    }


def group_windows(windows: Iterable[int]) -> list[int]:
    """Gives each group's window from each layer's: full attention first, and then from wide to narrow.

    A model without attention has one group with no pools, whose pages only count and name its tokens.
    """
    return sorted(set(windows) - {CROSS_WINDOW} or {0}, key=lambda window: (window > 0, -window))


def state_groups(windows: Sequence[int], recurrent: int = 0) -> tuple[StateGroup, ...]:
    """For pools that have these windows, and after them so many of recurrent layers.

    The paged groups come first, and then that of cross-attention, in the order of their block tables.
    """
    groups = [
        StateGroup("paged", window, tuple(pool for pool, own in enumerate(windows) if own == window))
        for window in group_windows(windows)
    ]
    if crossing := tuple(pool for pool, own in enumerate(windows) if own == CROSS_WINDOW):
        groups.append(StateGroup("cross", 0, crossing))
    if recurrent:
        groups.append(StateGroup("slots", 0, tuple(range(len(windows), len(windows) + recurrent))))
    return tuple(groups)
