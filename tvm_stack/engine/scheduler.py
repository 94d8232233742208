"""Continuous batching: which tokens of which requests go into the next step."""

import heapq
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tvm_stack.engine.pages import PageAllocator
from tvm_stack.engine.request import Request
from tvm_stack.runtime.batch import Batch

# Given the decoding requests and how many more tokens the step can take, a guess at each one's next tokens.
Propose = Callable[[list[Request], int], list[list[int]]]


class Limits(NamedTuple):
    page_size: int
    max_context: int
    max_batch: int
    step_tokens: int
    shared_prefill_tokens: int  # prompt tokens in a step that also decodes; this bounds a stream's pauses


class Step(NamedTuple):
    batch: Batch
    requests: list[Request]
    readers: list[Request]  # one for each wanted row of logits
    drafted: int  # how many of its tokens are guesses
    decode_only: bool


class Scheduler:
    """First come, first served.

    A request starts only if the step has tokens to spare, so only the youngest running one can be
    part-way through its prompt, and the others decode in every step. When pages run out, the youngest
    gives up its own and is recomputed later; the oldest always fits, so it always makes progress.

    A page is shared as soon as it is scheduled, since a step writes every key before it reads any.
    Steps run in order, so a page may also be given away while a step that uses it is still running.
    """

    def __init__(self, pages: PageAllocator, limits: Limits) -> None:
        self.pages = pages
        self.limits = limits
        self.running: list[Request] = []  # oldest first
        self.waiting: deque[Request] = deque()  # these hold no pages
        self.preemptions = 0
        rows = min(limits.max_batch, limits.step_tokens)
        self._table = np.zeros((rows, -(-limits.max_context // limits.page_size)), np.int32)
        self._free_rows = list(range(rows))  # a heap
        self._blocked: Request | None = None  # it did not fit, and no page has been released since

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Forget a request and take back its pages. It may be gone already."""
        if request.row is not None:
            self.running.remove(request)
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self, propose: Propose | None = None) -> Step:
        """Plan a step, and count its tokens as computed. There must be a request."""
        limits, running = self.limits, self.running
        budget, decoding = limits.step_tokens, 0
        starts: list[int] = []
        while budget and (len(starts) < len(running) or self._admit()):
            request = running[len(starts)]
            length, start = len(request.tokens) + len(request.pending), request.computed
            if length > len(request.pages) * limits.page_size and not self._grow(request, length):
                self._preempt_youngest()
                continue
            if length - start == 1 and length > len(request.prompt):
                decoding += 1
            elif decoding:
                budget = min(budget, limits.shared_prefill_tokens)
            request.computed = end = min(length, start + budget)
            budget -= end - start
            starts.append(start)
            if end >= (request.published + 1) * limits.page_size:
                self._publish(request)
        if not starts:
            length = len(self.waiting[0].tokens)
            raise RuntimeError(f"a sequence of {length} tokens does not fit in {self.pages.num_pages} pages")
        requests, decode_only = running[: len(starts)], decoding == len(starts)
        drafts = propose(requests, budget) if propose and decode_only else [[]] * len(requests)
        return self._assemble(requests, starts, drafts, decode_only)

    def _admit(self) -> bool:
        if not self.waiting or not self._free_rows or self.waiting[0] is self._blocked:
            return False
        request, size = self.waiting[0], self.limits.page_size
        request.row = heapq.heappop(self._free_rows)
        # Positions whose logits are needed must be computed, even if their pages are cached.
        for end in range(size, request.next_row + 1, size):
            if not (found := self.pages.share(request.prefix, request.tokens[end - size : end])):
                break
            request.pages.append(found[0])
            request.prefix = found[1]
        request.published = len(request.pages)
        request.computed = request.published * size
        self._table[request.row, : request.published] = request.pages
        # Pages for the whole prompt are taken at once: starting without them would only waste a prefill.
        if not self._grow(request, len(request.tokens) + len(request.pending)):
            self._release(request)
            self._blocked = request
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, request: Request, length: int) -> bool:
        """Give it pages for so many tokens, if there are enough."""
        held = len(request.pages)
        missing = -(-length // self.limits.page_size) - held
        if missing > self.pages.available:
            return False
        if missing > 0:
            request.pages += self.pages.allocate(missing)
            self._table[request.row, held : held + missing] = request.pages[held:]
        return True

    def _publish(self, request: Request) -> None:
        size = self.limits.page_size
        for index in range(request.published, min(request.computed, len(request.tokens)) // size):
            tokens = request.tokens[index * size : (index + 1) * size]
            request.prefix = self.pages.publish(request.pages[index], request.prefix, tokens)
            request.published = index + 1

    def _preempt_youngest(self) -> None:
        request = self.running.pop()
        self._release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        assert request.row is not None
        self._publish(request)
        self.pages.release(request.pages)
        heapq.heappush(self._free_rows, request.row)
        request.row, request.pages, self._blocked = None, [], None
        request.computed = request.published = request.prefix = 0

    def _assemble(
        self, requests: list[Request], starts: list[int], drafts: list[list[int]], decode_only: bool
    ) -> Step:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        readers: list[Request] = []
        counts, drafted = [], 0
        for request, start, draft in zip(requests, starts, drafts, strict=True):
            end = request.computed
            tokens += request.tokens[start:end]
            if end > len(request.tokens):
                tokens += request.pending
            if draft and self._grow(request, end + len(draft)):  # a guess is not worth a preemption
                tokens += draft
                end += len(draft)
                drafted += len(draft)
            positions += range(start, end)
            counts.append(end - start)
            if (rows := end - request.next_row - len(request.pending)) > 0:  # always the chunk's last ones
                wanted += range(len(tokens) - rows, len(tokens))
                readers += [request] * rows
        sequences = np.array([request.row for request in requests], np.int32)
        width = max(positions) // self.limits.page_size + 1
        batch = Batch(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.arange(len(requests), dtype=np.int32).repeat(counts),
            self._table[sequences, :width],
            np.array(wanted, np.int32),
        )
        return Step(batch, requests, readers, drafted, decode_only)
