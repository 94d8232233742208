"""The contract between the engine and a device: one kind of step, in NumPy arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import LengthRule, ModelInfo
from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.runtime.edits import Edits

_NONE, _NO_ROWS = np.zeros(0, np.int32), np.zeros((0, 0), np.float32)


@dataclass(frozen=True)
class Batch:
    """A flat run of tokens from many sequences, prefill and decode mixed.

    A sequence's tokens are adjacent and have consecutive positions. In each group of layers, the token at
    position p is written to page `tables[group, sequence, p // page_size]`, and attends to positions 0 to p.
    A column that no token's window reaches may name any page, and is not read.
    """

    tokens: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    sequences: NDArray[np.int32]  # [tokens], each token's row of the block tables
    # [groups, sequences, pages], with short rows padded by 0. One table [sequences, pages] serves all groups.
    # With cross-attention one more table comes last, which names the pages of each sequence's source.
    tables: NDArray[np.int32]
    wanted: NDArray[np.int32]  # [rows], indices of the tokens whose logits are needed; may be empty
    # [tokens], the length of text for which each token is rotated. Only a runner with a `length_rule` reads
    # them, and without them it takes each token for the last of its text.
    lengths: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    # Only a runner with `slots` reads these two, whose rules `ops.Recurrent` gives. Without them, each
    # sequence has the slot of its own number.
    # [sequences], the slot with each one's recurrent state so far, or NO_SLOT before its first token.
    sources: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    # [tokens], the slot to which the state after each token is written.
    slots: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    # [sequences] or empty, for a runner that `judges`. Where a sequence begins with `~row`, so many wanted
    # rows after that one were guesses. The sequence goes on from the last right one, and its positions are
    # given as if all were right. Its source becomes the slot that the last step gave that token.
    guesses: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    _: KW_ONLY
    # [rows, media_width], with no more rows than tokens. The id `input_vocab_size + r` reads row r of them in
    # place of an embedding.
    media: NDArray[np.float32] = field(default_factory=lambda: _NO_ROWS)
    # [tokens, rotary_axes], M-RoPE's positions. Without them, each axis has the token's own position.
    rotary: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    # [tokens], the last position that each token sees, which is in this step. Without them it is its own.
    ends: NDArray[np.int32] = field(default_factory=lambda: _NONE)
    # [tokens], the last row of each token's source. Without them and their table, keys and values are zero.
    cross_ends: NDArray[np.int32] = field(default_factory=lambda: _NONE)


def token_inputs(model: ModelInfo) -> dict[str, tuple[int, ...]]:
    """The optional fields of a batch that the model takes for each token, with the shape of one token's."""
    taken = {
        "lengths": model.length_rule,
        "rotary": model.rotary_axes,
        "ends": model.two_way,
        "cross_ends": model.max_source,
    }
    return {name: (model.rotary_axes,) if name == "rotary" else () for name in taken if taken[name]}


class PageGroup(NamedTuple):
    """Layers with the same window share a block table, and so their pools have as many pages."""

    window: int  # 0 means the whole context
    pages: int
    cache_pages: int  # the most that are kept idle for their prefixes


def visible_pages(window: int, tokens: int, page_size: int) -> int:
    """The most pages that so many consecutive tokens see through a window."""
    return -(-(window + tokens - 2) // page_size) + 1


class Draw(NamedTuple):
    """How to sample one row of logits. The defaults are greedy."""

    inverse_temperature: float = 0.0  # 0: the likeliest token, whatever the other fields say
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, from 0 to 1


class Cutoffs(NamedTuple):
    """Filters that follow a draw's own, in this order. Each is off at its default."""

    typical_p: float = 1.0
    epsilon: float = 0.0
    eta: float = 0.0


class Sampling(NamedTuple):
    """All that a device may do with one row of logits."""

    draw: Draw = Draw()
    edits: Edits | None = None
    logprobs: int | None = None  # alternatives to give with the token's logprob, before any edit; None: none
    token: int | None = None  # the one to score, in place of the one drawn
    cutoffs: Cutoffs | None = None


@dataclass(frozen=True)
class TokenLogprob:
    """A token's natural log probability under the model, before temperature, top-k and top-p."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest token ids at this position, likeliest first


Result = int | TokenLogprob | NDArray[np.float32]  # a row's token, alone or scored, or else its logits
MAX_TOP_LOGPROBS = 20
NOT_FINITE = -1  # in place of a token: the row has a NaN or an infinity


class HeadRunner(Protocol):
    """A model's draft head. In its steps, the token at a position is the one that follows it in the text."""

    max_step_tokens: int
    shortlist: int  # `short` logits are only those of the ids below this, and may cost far less

    def model_states(self) -> NDArray[np.float32]:
        """What the head reads of each token of the model's last step. They are valid until the next."""

    def follow(self, batch: Batch, states: NDArray[np.float32]) -> None:
        """Runs on such states, in as many steps as it takes."""

    def extend(self, batch: Batch, hidden: NDArray[np.float32]) -> None:
        """Runs a step on hidden states that `predict` gave."""

    def predict(
        self, rows: NDArray[np.int32], short: bool
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.float32]]]:
        """Gives the logits and the hidden state of those rows of its last step."""


class Pause(Protocol):
    """Lets other work have the device in the middle of a long run. It may raise, to end that run."""

    def __call__(self) -> bool:
        """Says whether there was any."""

    def allows(self, seconds: float) -> bool:
        """Whether work of that length may do without a call."""


class Tower(Protocol):
    info: TensorInfo

    def encode(self, inputs: Sequence[NDArray[Any]], pause: Pause | None = None) -> NDArray[np.float32]:
        """Gives [rows, width] for inputs that the caller has checked."""


class Runner(Protocol):
    """A loaded model. One thread makes all the calls, since each calling thread gets its own workers."""

    vocab_size: int  # width of the logits; the tokenizer may know fewer tokens
    max_context: int  # positions stay below this; the engine can always fit one such sequence in the pages
    max_step_tokens: int
    max_batch: int  # the sequences in a step that its memory was planned for
    max_step_pairs: int | None  # prompt tokens times keys that a long step should keep within
    length_rule: LengthRule | None  # if RoPE depends on the length of the text
    on_gpu: bool
    deterministic: bool  # a row has the same bits in any step
    samples: bool  # it is a `SamplingRunner`
    has_ranks: bool  # it works with other processes
    page_size: int  # tokens
    # In the order of the tables. Each has pages for a whole context, or for its window and a step.
    groups: Sequence[PageGroup]
    num_pages: int  # of the smallest group, so one table for all groups must name pages below this
    slots: PageGroup | None  # of recurrent layers, if it has any; a slot counts as one page
    draft_head: HeadRunner | None
    towers: Mapping[Modality, Tower]  # with any, it is a `MediaRunner`

    @property
    def summary(self) -> str:
        """The device that was chosen and why, and the memory plan, in lines for people."""

    @property
    def overlaps(self) -> bool:
        """Whether `submit` returns before the device has done the step, so that queueing another pays."""

    def allow(self, ids: slice | NDArray[np.intp]) -> None:
        """Draw only these ids from now on."""

    def submit(self, batch: Batch, draws: Sequence[Draw] | None = None) -> None:
        """Start a step. Only a runner that `samples` follows the draws, of which each wanted row has one."""

    def results(self) -> Iterator[Result]:
        """Finish the oldest step, and give each wanted row's token if it was drawn, or else its logits.

        The caller drains the iterator. It may read a row of logits until it takes the next one.
        """

    def reset(self) -> None:
        """After a failure, wait for the device and forget the steps that were not read."""

    def watch(self, on_failure: Callable[[str], None]) -> None:
        """If another rank is lost, `on_failure` is called with the reason, on any thread."""

    def close(self) -> None:
        """End the other ranks. No step may follow."""


class SamplingRunner(Runner, Protocol):
    """Once all rows of a step are being drawn, one more may be submitted before its results are read.

    In that step, the token `~row` stands for the one drawn for that wanted row.
    """

    edits: bool  # it follows a `Sampling`'s edits and logprobs, and not only its draw
    cuts: bool  # and its cutoffs
    judges: bool  # it follows a batch's `guesses`

    def sample(self, rows: Sequence[Sampling | None]) -> None:
        """Settle a step that came without draws, whose layers run meanwhile. None asks for logits."""


class MediaRunner(Runner, Protocol):
    """The first five are as in `ModelInfo`."""

    input_vocab_size: int
    media_width: int
    rotary_axes: int
    two_way: tuple[Modality, ...]
    max_source: int
    cross: PageGroup | None  # of an encoder-decoder's cross-attention
    row_pages: PageGroup | None  # of any other model: how many of the towers' rows the host may keep

    def write_cross(self, rows: NDArray[np.float32], pages: NDArray[np.int32]) -> None:
        """Writes the keys and values of a source's rows to those pages of `cross`, and waits for that."""


def run_logits(runner: Runner, batch: Batch) -> NDArray[np.float32]:
    """Runs one step, and returns the logits of its wanted rows as [rows, vocab_size]."""
    runner.submit(batch)
    return np.fromiter(runner.results(), (np.float32, (runner.vocab_size,)))
