"""What is tuned: each matrix and each shape of attention or recurrence, and the steps that it is timed at."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tvm_stack.ops import (
    Attention,
    CausalConv,
    DeltaRule,
    Embed,
    GroupedLinear,
    Linear,
    Recurrent,
    SelectiveScan,
)
from tvm_stack.support.phrases import counted

Effort = Literal["quick", "usual", "thorough"]  # for a first load, a search and a winner, in that order
Matmul = Linear | GroupedLinear
TunedOp = Matmul | Attention | CausalConv | DeltaRule | SelectiveScan


class Bucket(NamedTuple):
    sequences: int
    tokens: int  # new tokens in each sequence
    context: int = 0  # each sequence's length, with the new tokens; 0 for a matmul
    shortest: int = 0  # if not 0, the contexts are ragged: they fall by equal ratios to this

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def contexts(self) -> list[int]:
        ratio = ((self.shortest or self.context) / self.context) ** (1 / max(self.sequences - 1, 1))
        return [max(round(self.context * ratio**index), self.tokens) for index in range(self.sequences)]

    def __str__(self) -> str:
        if not self.context:
            return counted(self.rows, "row")
        start = f"{self.shortest} to " if self.shortest else ""
        return f"{self.sequences}x{self.tokens} of {start}{self.context}"


LONGEST_CONTEXT = LONGEST_STEP = 2048  # tokens
STEPS = (
    Bucket(1, 1, 128),
    Bucket(1, 1, LONGEST_CONTEXT),
    Bucket(4, 1, 256),
    Bucket(16, 1, 256),
    Bucket(64, 1, 128),
    Bucket(1, 128, 128),
    Bucket(1, 512, 512),
    Bucket(1, LONGEST_STEP, LONGEST_CONTEXT),  # a CPU's steps are shorter
)


class Limits(NamedTuple):
    step_tokens: int
    head_rows: int
    context: int


@dataclass(frozen=True)
class Subject:
    """The ops that one record serves."""

    name: str
    ops: tuple[TunedOp, ...]
    embeds: tuple[Embed, ...]  # these read the same layout, and are checked but not timed
    layer_calls: int  # calls in a step
    head_calls: int
    limits: Limits
    steps: tuple[Bucket, ...] = STEPS  # the steps that it is timed at

    @property
    def most_rows(self) -> int:
        step, head, _ = self.limits
        return max(step if self.layer_calls else 0, head if self.head_calls else 0)

    @property
    def buckets(self) -> list[Bucket]:
        return sorted({bucket for step in self.steps for bucket in self.calls(step)}, key=_size)

    def calls(self, step: Bucket) -> Counter[Bucket]:
        """Counts the subject's calls in such a step, within the artifact's limits."""
        most, head_rows, context = self.limits
        context, sequences = min(step.context, context), min(step.sequences, most)
        tokens = min(step.tokens, most // sequences, context)
        step = Bucket(sequences, tokens, context, min(step.shortest, context))
        own = Bucket(step.rows, 1) if isinstance(self.ops[0], Matmul) else step
        if isinstance(self.ops[0], Recurrent):  # it costs the same after any context
            own = Bucket(sequences, tokens, tokens)
        head = Bucket(min(sequences, head_rows), 1)
        return Counter({own: self.layer_calls}) + Counter({head: self.head_calls})


def _size(bucket: Bucket) -> tuple[int, int]:
    return bucket.rows, bucket.context
