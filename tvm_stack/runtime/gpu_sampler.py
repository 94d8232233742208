"""The launches that take a GPU from a step's hidden states to its tokens and their logprobs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.runtime import packet
from tvm_stack.runtime.batch import Sampling, TokenLogprob
from tvm_stack.runtime.edits import Change, Edits, Operation
from tvm_stack.runtime.orders import Chunk, Writer, drawn_result
from tvm_stack.runtime.queue import Queue, Tensor

Head = Callable[[Tensor], Tensor]  # from the indices of wanted rows to their logits


def first_of(buffer: Tensor, count: int) -> Tensor:
    return buffer._create_view((count, *buffer.shape[1:]))


class GpuSampler:
    """All its methods are called within the queue's context."""

    def __init__(
        self,
        function: Callable[[str], Any],
        queue: Queue,
        buffers: Mapping[str, Tensor],
        workspace: Sequence[Tensor],
        has_logits: bool,
    ) -> None:
        """Unless it `has_logits`, as on any rank but the first, it only runs the head."""
        self._queue, self._buffers, self._workspace, self._has_logits = queue, buffers, workspace, has_logits
        names = [
            "unpack_rows",
            "sample",
            *(("edit", "mask", "score", "pick", "accept") * ("scores" in buffers)),
        ]
        self._kernels = {name: function(f"step_{name}") for name in names}
        self._head_rows, self.room = buffers["rows"].shape[0], buffers["orders"].shape[0]
        self._orders = queue.staging(self.room)

    def accept(self, tokens: int, table: int, sequences: int) -> None:
        """Judges the last step's guesses, and mends the packet."""
        buffers = self._buffers
        lengths = buffers.get("lengths", buffers["positions"])  # the second is about to be overwritten
        self._kernels["accept"](buffers["drawn"], lengths, tokens, table, sequences, buffers["packet"])

    def draw(self, head: Head, records: int, count: int, search: bool) -> None:
        """For rows that take only the draws in their packet. A graph may record it."""
        for first in range(0, count, self._head_rows):
            size = min(count - first, self._head_rows)
            logits = self._logits(head, "packet", records + first * packet.RECORD, size)
            if self._has_logits:
                self._sample(logits, first, search)

    def follow(self, head: Head, writer: Writer, parts: Sequence[int]) -> Iterator[tuple[Chunk, Tensor]]:
        """Launches each chunk as it is taken. The logits of its rows for the host last until the next."""
        for first, end in itertools.pairwise([0, *itertools.accumulate(parts)]):
            self._orders.wait()
            chunks, length = writer.write(self._orders.array, first, end, self._head_rows)
            self._orders.upload(self._buffers["orders"], length)
            for chunk in chunks:
                logits = self._logits(head, "orders", chunk.records, chunk.size)
                if chunk.drawn and self._has_logits:
                    self._edit_and_sample(logits, chunk)
                yield chunk, logits

    def passes_check(self, vocab_size: int) -> bool:
        """Runs the kernels that edit, score and accept once, and compares them with the host.

        That also loads them, so the first request to need one holds up no other.
        """
        random, buffers = np.random.default_rng(0), self._buffers
        logits = random.permutation(np.linspace(-9, 9, vocab_size, dtype=np.float32))
        ids = np.argsort(-logits)
        # Each of the three likeliest tokens loses to the fourth in another way.
        changes = [
            Change(Operation.ADD, ids[:4], np.array([-30.0, 2, 2, 2])[:vocab_size]),
            Change(Operation.PENALIZE, ids[1:2], np.array([50.0])),
        ]
        edits = Edits(changes, ~np.isin(np.arange(vocab_size), ids[2:3]))
        row, token = Sampling(edits=edits, logprobs=3), int(edits.applied(logits).argmax())
        tensor = tvm.runtime.tensor(logits[None], buffers["drawn"].device)
        writer = Writer(np.zeros(1, np.int32), [row], vocab_size)
        self._orders.array[: writer.places[-1]] = 0  # or an earlier load's scores might pass for these
        self._orders.upload(buffers["scores"], writer.places[-1])
        list(self.follow(lambda _: tensor, writer, [1]))
        found = drawn_result(row, int(self._read("drawn", 1)[0]), self._read("scores", writer.places[-1]))
        expected = logits - np.log(np.exp(logits, dtype=np.float64).sum())

        # One token at position 5, behind a guess that was right; then its entry, and that guess.
        self._orders.array[:7] = ~0, 5, 0, 1, 1, 0, token
        self._orders.upload(buffers["packet"], 7)
        self.accept(1, 2, 1)
        return (
            self._read("packet", 2).tolist() == [~1, 5]
            and isinstance(found, TokenLogprob)
            and [found.token_id, *found.top] == [token, *ids[:3]]
            and np.allclose([found.logprob, *found.top.values()], expected[[token, *ids[:3]]], atol=1e-3)
        )

    def _read(self, name: str, count: int) -> NDArray[np.int32]:
        self._orders.wait()
        self._orders.download(self._buffers[name], count)
        self._orders.wait()
        return self._orders.array[:count].copy()

    def _logits(self, head: Head, source: str, records: int, size: int) -> Tensor:
        indices, settings = (first_of(self._buffers[name], size) for name in ("rows", "settings"))
        self._kernels["unpack_rows"](self._buffers[source], records, indices, settings)
        return head(indices)

    def _sample(self, logits: Tensor, first: int, search: bool) -> None:
        buffers = self._buffers
        inputs = logits, first_of(buffers["settings"], logits.shape[0]), buffers["allowed"], *self._workspace
        self._kernels["sample"](*inputs, first, int(search), buffers["drawn"])

    def _edit_and_sample(self, logits: Tensor, chunk: Chunk) -> None:
        """Logprobs are the model's own. A mask spares the drawn token's logit, and the changes are undone."""
        kernels, buffers, orders = self._kernels, self._buffers, self._buffers["orders"]
        if chunk.scored.entries:
            kernels["score"](orders, *chunk.scored, logits, *self._workspace, buffers["scores"])
        for table, distance in chunk.turns:
            kernels["edit"](orders, *table, distance, 0, logits)
        if chunk.masks.entries:
            kernels["mask"](orders, *chunk.masks, logits)
        self._sample(logits, chunk.first, chunk.search)
        if chunk.scored.entries:
            for table, distance in reversed(chunk.turns):
                kernels["edit"](orders, *table, distance, 1, logits)
            kernels["pick"](orders, *chunk.scored, chunk.first, logits, buffers["drawn"], buffers["scores"])
