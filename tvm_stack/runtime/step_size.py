"""How large a step is on each device, and the smaller sizes to try when memory is short."""

import functools
import tomllib
from typing import NamedTuple

import msgspec

from tvm_stack.artifact.manifest import Library
from tvm_stack.artifact.profiles import data_folder
from tvm_stack.runtime.cuda import driver as cuda

MODEST_TOKENS, MODEST_ROWS = 512, 64  # a GPU's step is larger than this only where that costs no context
_CPU_SEQUENCES, _GPU_SEQUENCES = 64, 256
_TOKENS_FOR_A_ROW = MODEST_TOKENS // MODEST_ROWS  # a GPU's step keeps this proportion as it shrinks
_SHORTEST_STEP = 16  # tokens


class StepSize(NamedTuple):
    tokens: int
    head_rows: int  # of logits that are computed at once
    sequences: int

    def within(self, library: Library) -> "StepSize":
        """A draft model's library may have lower bounds than the model's own."""
        tokens, rows = min(self.tokens, library.max_step_tokens), min(self.head_rows, library.max_head_rows)
        return StepSize(tokens, rows, self.sequences)


class _Cards(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tokens: int
    chips: dict[str, int]
    pairs: dict[str, int]


def chip_name(library: Library, index: int) -> str:
    """Names the chip that runs the library, such as sm_90 or gfx942. It is empty for a CPU and Vulkan."""
    return f"sm_{cuda.capability(index)}" if library.requires.device == "cuda" else library.requires.chip


def most_pairs(kind: str) -> int | None:
    """The most tokens times keys that a step's prompts may have on that kind of device, if it has a limit."""
    return _cards().pairs.get(kind)


@functools.cache
def _cards() -> _Cards:
    text = (data_folder("targets") / "cards" / "steps.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), _Cards)


def cpu_sizes(library: Library, sequences: int | None) -> list[StepSize]:
    """Lists a CPU's step sizes, largest first. Tokens and rows are halved together."""
    most = max(library.max_step_tokens // _SHORTEST_STEP, 1)
    divisors = [*(2**shift for shift in range((most - 1).bit_length())), most]
    return [
        StepSize(
            library.max_step_tokens // divisor,
            max(library.max_head_rows // divisor, 1),
            sequences or _CPU_SEQUENCES,
        )
        for divisor in divisors
    ]


def gpu_sizes(
    library: Library, chip: str, tokens: int | None, sequences: int | None
) -> tuple[list[StepSize], list[StepSize]]:
    """The sizes that are taken only with memory to spare, and then the others. Both are largest first.

    `tokens` and `sequences` are the user's. A step that the user asked for is not among the first kind.
    """
    modest = max(tokens or 0, MODEST_TOKENS)  # the engine itself keeps to a smaller number
    longest = modest if tokens else _cards().chips.get(chip, _cards().tokens)
    most_sequences = sequences or _GPU_SEQUENCES
    most_rows = max(most_sequences, MODEST_ROWS)  # guesses and prompt logprobs take several a sequence
    # A library whose `scratch` takes no sizes allocates for its bounds, so a shorter step would save nothing.
    shrinks = bool(library.step and library.step.scratch)

    def size(scale: int) -> StepSize:
        rows = scale // _TOKENS_FOR_A_ROW
        count = sequences or min(most_sequences, max(rows, MODEST_ROWS))  # fewer would save little
        if not shrinks:
            return StepSize(library.max_step_tokens, library.max_head_rows, count)
        return StepSize(min(longest, scale), min(most_rows, rows), count).within(library)

    def halving(first: int, last: int) -> list[StepSize]:
        shifts = range((first - 1).bit_length(), (last - 1).bit_length() - 1, -1)
        return list(dict.fromkeys(size(2**shift) for shift in shifts))

    top = max(longest, most_rows * _TOKENS_FOR_A_ROW)
    return halving(top, 2 * modest), halving(modest, _SHORTEST_STEP)
