"""The launches that take a GPU from a step's hidden states to its tokens and their logprobs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray

from tvm_stack.artifact.manifest import StepFunctions
from tvm_stack.runtime import packet
from tvm_stack.runtime.batch import Cutoffs, Draw, Sampling, TokenLogprob
from tvm_stack.runtime.edits import Change, Edits, Operation
from tvm_stack.runtime.orders import Chunk, Writer, drawn_result, score_places
from tvm_stack.runtime.queue import Queue, Tensor

Head = Callable[[Tensor], Tensor]  # from the indices of wanted rows to their logits
_EARLIER = "this library is from an earlier release. Run `tvmstack build ARTIFACT --target NAME`"
_FAILED = "their kernels fail their check on this device"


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
        self._kernel = functools.cache(lambda name: function(f"step_{name}"))
        self.fallbacks: list[str] = []  # what `check` left to the host and why, in lines for people
        self._head_rows, self.room = buffers["rows"].shape[0], buffers["orders"].shape[0]
        self._orders = queue.staging(self.room)

    def accept(self, tokens: int, table: int, sequences: int, slots: int = 0) -> None:
        """Judges the last step's guesses, and mends the packet. With that step's `slots`, the runs too."""
        buffers = self._buffers
        lengths = buffers.get("lengths", buffers["positions"])  # the second is about to be overwritten
        self._kernel("accept")(buffers["drawn"], lengths, tokens, table, sequences, buffers["packet"])
        if slots:
            self._kernel("resume")(buffers["packet"], tokens, table, sequences, slots, buffers["runs"])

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

    def check(self, step: StepFunctions, vocab_size: int) -> tuple[bool, bool, bool]:
        """Gives a runner's `edits`, `cuts` and `judges`. Each kernel runs once, and must agree with the host.

        That also loads them, so the first request to need one holds up no other.
        """

        def passes(present: bool, agrees: Callable[[], bool], otherwise: str) -> bool:
            if not (passed := present and (not self._has_logits or agrees())):
                self.fallbacks.append(f"{otherwise}, which is slower, as {_FAILED if present else _EARLIER}.")
            return passed

        on_host = "Penalties, grammars, logprobs and cutoffs run on the host"
        if not passes(step.edits, lambda: self._edits_agree(vocab_size), on_host):
            return False, False, False
        on_host = "typical_p, epsilon_cutoff and eta_cutoff run on the host"
        cuts = passes(step.cuts, lambda: self._cutoffs_agree(vocab_size), on_host)
        waits = "Recurrent layers wait for their guesses"
        return True, cuts, "runs" not in self._buffers or passes(step.resumes, self._resumes, waits)

    def _edits_agree(self, vocab_size: int) -> bool:
        random = np.random.default_rng(0)
        logits = random.permutation(np.linspace(-9, 9, vocab_size, dtype=np.float32))
        ids = np.argsort(-logits)
        # Each of the three likeliest tokens loses to the fourth in another way.
        changes = [
            Change(Operation.ADD, ids[:4], np.array([-30.0, 2, 2, 2])[:vocab_size]),
            Change(Operation.PENALIZE, ids[1:2], np.array([50.0])),
        ]
        edits = Edits(changes, ~np.isin(np.arange(vocab_size), ids[2:3]))
        row, token = Sampling(edits=edits, logprobs=3), int(edits.applied(logits).argmax())
        scores = score_places([row], vocab_size)[-1]
        self._write("scores", [0] * scores)  # or an earlier load's scores might pass for these
        found = drawn_result(row, self._token(logits, row), self._read("scores", scores))
        expected = logits - np.log(np.exp(logits, dtype=np.float64).sum())

        # One token at position 5, behind a guess that was right; then its entry, and that guess.
        self._write("packet", [~0, 5, 0, 1, 1, 0, token])
        self.accept(1, 2, 1)
        return (
            self._read("packet", 2).tolist() == [~1, 5]
            and isinstance(found, TokenLogprob)
            and [found.token_id, *found.top] == [token, *ids[:3]]
            and np.allclose([found.logprob, *found.top.values()], expected[[token, *ids[:3]]], atol=1e-3)
        )

    def _cutoffs_agree(self, vocab_size: int) -> bool:
        """A draw of 0 takes the lowest id that is left. Each cutoff takes away one more."""
        ids, logits = np.linspace(0, vocab_size - 1, 5).astype(int), np.full(vocab_size, -200, np.float32)
        logits[ids] = np.log([0.02, 0.08, 0.15, 0.25, 0.5])
        cutoffs = [Cutoffs(0.95), Cutoffs(0.95, 0.1), Cutoffs(0.95, 0.1, 0.3)]
        return [self._token(logits, Sampling(Draw(1.0), cutoffs=own)) for own in cutoffs] == ids[1:4].tolist()

    def _resumes(self) -> bool:
        """One token, which goes on from the second of two wanted rows; their tokens, and their slots."""
        self._write("packet", [~1, 0, 0, 0, 1, 1, 1, 0, 0, 3, 7])
        self._write("runs", [0, 1, 3])
        self._kernel("resume")(self._buffers["packet"], 1, 3, 1, 2, self._buffers["runs"])
        return bool(self._read("runs", 3).tolist() == [0, 1, 7])

    def _token(self, logits: NDArray[np.float32], row: Sampling) -> int:
        tensor = tvm.runtime.tensor(logits[None], self._buffers["drawn"].device)
        list(self.follow(lambda _: tensor, Writer(np.zeros(1, np.int32), [row], len(logits)), [1]))
        return int(self._read("drawn", 1)[0])

    def _write(self, name: str, values: Sequence[int]) -> None:
        self._orders.wait()
        self._orders.array[: len(values)] = values
        self._orders.upload(self._buffers[name], len(values))

    def _read(self, name: str, count: int) -> NDArray[np.int32]:
        self._orders.wait()
        self._orders.download(self._buffers[name], count)
        self._orders.wait()
        return self._orders.array[:count].copy()

    def _logits(self, head: Head, source: str, records: int, size: int) -> Tensor:
        indices, settings = (first_of(self._buffers[name], size) for name in ("rows", "settings"))
        self._kernel("unpack_rows")(self._buffers[source], records, indices, settings)
        return head(indices)

    def _sample(self, logits: Tensor, first: int, search: bool, *cut: Any) -> None:
        """With the last arguments of `cut`, that kernel draws its rows again."""
        buffers = self._buffers
        inputs = logits, first_of(buffers["settings"], logits.shape[0]), buffers["allowed"], *self._workspace
        self._kernel("sample")(*inputs, first, int(search), buffers["drawn"])
        if cut:
            self._kernel("cut")(*inputs, first, int(search), *cut, buffers["drawn"])

    def _edit_and_sample(self, logits: Tensor, chunk: Chunk) -> None:
        """Logprobs are the model's own. A mask spares the drawn token's logit, and the changes are undone."""
        kernel, buffers, orders = self._kernel, self._buffers, self._buffers["orders"]
        if chunk.scored.entries:
            kernel("score")(orders, *chunk.scored, logits, *self._workspace, buffers["scores"])
        for table, distance in chunk.turns:
            kernel("edit")(orders, *table, distance, 0, logits)
        if chunk.masks.entries:
            kernel("mask")(orders, *chunk.masks, logits)
        cut = (orders, *chunk.cut, int(chunk.typical)) if chunk.cut.entries else ()
        self._sample(logits, chunk.first, chunk.search, *cut)
        if chunk.scored.entries:
            for table, distance in reversed(chunk.turns):
                kernel("edit")(orders, *table, distance, 1, logits)
            kernel("pick")(orders, *chunk.scored, chunk.first, logits, buffers["drawn"], buffers["scores"])
