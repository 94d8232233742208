"""A step's plan as one array of int32, which `kernels/gpu/packet.py` deals out on the device.

tokens[n]  positions[n]  sequences[n]
for each block table, what has changed in each row: first column[rows]  length[rows]  source[rows]
for each wanted row, a record: its index, and its `Draw` as float32
the changed pages, where `source` says
behind unjudged guesses, in the records' room: `guess_table`, and the last step's wanted tokens and slots
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_stack.errors import RequestError
from tvm_stack.ops import NO_SLOT
from tvm_stack.runtime.batch import MAX_TOP_LOGPROBS, Batch, Draw
from tvm_stack.runtime.edits import MOST_CHANGES

RECORD = 1 + len(Draw._fields)
ENTRY = 4  # numbers in an entry of any table that a kernel walks
SCORE_HEAD = 3  # a scored row's highest logit, its sum of exponentials, and its token's logit
OWN_POSITIONS = "rotary", "ends"  # inputs that move with a token's position, once guesses are judged
_GREEDY = Draw()


def packet_size(tokens: int, rows: int, width: int) -> int:
    """The most that a step needs. Here and in `records_start`, `rows` counts those of all the tables."""
    return (3 + RECORD) * tokens + (3 + width) * rows


def sampling_shapes(vocab_size: int, tokens: int, head_rows: int, edits: bool) -> dict[str, tuple[int]]:
    """The buffers for rows whose sampling is settled after their step has begun."""
    if not edits:
        return {"orders": (RECORD * tokens,)}
    # One row may change every logit in each change. Beside that, each row has room for two masks.
    changes = MOST_CHANGES * (ENTRY + 2 * vocab_size) + 2 * head_rows * (ENTRY + -(-vocab_size // 32))
    return {
        "orders": ((RECORD + ENTRY) * tokens + changes,),
        "scores": ((SCORE_HEAD + 2 * MAX_TOP_LOGPROBS) * tokens,),
    }


def records_start(tokens: int, rows: int) -> int:
    return 3 * (tokens + rows)


def settings_of(draws: Sequence[Draw | None]) -> NDArray[np.float32]:
    return np.array([draw or _GREEDY for draw in draws], np.float32).reshape(-1, RECORD - 1)


def records_of(wanted: NDArray[np.int32], draws: Sequence[Draw | None]) -> NDArray[np.int32]:
    """Wanted rows beyond the draws are greedy."""
    records = np.zeros((len(wanted), RECORD), np.int32)
    records[:, 0], records[: len(draws), 1:] = wanted, settings_of(draws).view(np.int32)
    return records


def needs_search(draws: Sequence[Draw | None]) -> bool:
    return any(draw and draw.inverse_temperature and (draw.top_k or draw.top_p < 1) for draw in draws)


def bits_of(flags: NDArray[np.bool_]) -> NDArray[np.int32]:
    words = np.zeros(-(-len(flags) // 32), "<i4")
    words.view(np.uint8)[: -(-len(flags) // 8)] = np.packbits(flags, bitorder="little")
    return words


def id_mask(ids: slice | NDArray[np.intp], vocab_size: int) -> NDArray[np.int32]:
    """A bit for each id."""
    flags = np.zeros(vocab_size, np.bool_)
    flags[ids] = True
    return bits_of(flags)


def guess_table(batch: Batch, last_rows: int) -> NDArray[np.int32]:
    """What `accept` reads. Sources count from the table's end, where the last step's wanted tokens follow."""
    sequences = np.flatnonzero(batch.guesses)
    own = batch.sequences == sequences[:, None]
    firsts, guesses = own.argmax(axis=1), batch.guesses[sequences]
    rows = ~batch.tokens[firsts]
    valid = (guesses > 0) & (rows >= 0) & (rows + guesses < last_rows)
    if not (valid & own.any(axis=1) & (batch.positions[firsts] >= guesses)).all():
        raise RequestError("A step goes on from guesses that the last one did not have.")
    return np.stack([firsts, own.sum(axis=1), guesses, rows + 1], axis=1, dtype=np.int32)


def padded(
    batch: Batch, size: int, spare_pages: Sequence[int], token_inputs: Mapping[str, tuple[int, ...]]
) -> Batch:
    """Pads its tokens, sequences and wanted rows to `size`.

    Each new token is alone on a spare page, and has no slot.
    """
    count, (groups, rows, width) = len(batch.tokens), batch.tables.shape
    tokens, positions, wanted = np.zeros((3, size), np.int32)
    sequences, tables = np.arange(size, dtype=np.int32), np.zeros((groups, size, width), np.int32)
    tokens[:count], positions[:count], sequences[:count] = batch.tokens, batch.positions, batch.sequences
    wanted[: len(batch.wanted)] = batch.wanted
    others: dict[str, Any] = {
        name: np.zeros((size, *shape), np.int32) for name, shape in token_inputs.items()
    }
    for name in others if count else ():
        others[name][:count] = getattr(batch, name)
    tables[:, :rows] = batch.tables
    for table, spare in zip(tables, spare_pages, strict=True):
        table[rows:, 0] = spare
    sources, slots = np.full((2, size), NO_SLOT, np.int32)
    sources[: len(batch.sources)], slots[: len(batch.slots)] = batch.sources, batch.slots
    return Batch(tokens, positions, sequences, tables, wanted, sources=sources, slots=slots, **others)


class Packer:
    """Keeps a copy of the device's block tables, so that a long context costs no more to send."""

    def __init__(self, rows: int, width: int, groups: int) -> None:
        self._tables = np.zeros((groups, rows, width), np.int32)
        self.forget()

    def forget(self) -> None:
        """The device may have missed a packet."""
        self._tables[:] = -1

    def write(self, out: NDArray[np.int32], batch: Batch, draws: Sequence[Draw | None]) -> int:
        """Returns the packet's length."""
        count, (groups, rows, width) = len(batch.tokens), batch.tables.shape
        width, start = min(width, self._tables.shape[2]), records_start(count, groups * rows)
        end = start + RECORD * len(batch.wanted)
        out[: 3 * count] = np.concatenate([batch.tokens, batch.positions, batch.sequences])
        runs = out[3 * count : start].reshape(groups, 3, rows)
        runs[:], out[start:end] = 0, records_of(batch.wanted, draws).ravel()
        for group, given in enumerate(batch.tables):
            table, known = given[:, :width], self._tables[group, :rows, :width]
            changed = table != known
            for row in np.flatnonzero(changed.any(axis=1)):
                columns = np.flatnonzero(changed[row])
                pages = table[row, columns[0] : columns[-1] + 1]
                runs[group, :, row] = columns[0], len(pages), end
                out[end : end + len(pages)] = pages
                known[row] = table[row]
                end += len(pages)
        return end
