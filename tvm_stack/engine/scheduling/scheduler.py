"""Continuous batching: which tokens of which requests go into the next step."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from tvm_stack.artifact.manifest import LengthRule
from tvm_stack.engine.request import Request
from tvm_stack.engine.scheduling.lengths import recomputed_after, regime_end
from tvm_stack.engine.scheduling.overtaking import Overtaking, displaced_by, is_held_up
from tvm_stack.engine.scheduling.pacing import Budget
from tvm_stack.engine.scheduling.pages import PrefixChain
from tvm_stack.engine.scheduling.pools import Pools
from tvm_stack.engine.scheduling.slots import with_slots
from tvm_stack.engine.scheduling.snapshots import Snapshots
from tvm_stack.runtime.batch import Batch, PageGroup

_SHORTEST_CUT = 512  # tokens; the limit on pairs makes no step shorter than this
MASK_SECONDS = 0.1  # all grammars' time in a step; past it none start, and past twice that the slowest wait

# Given the decoding requests and how many more tokens the step can take, a guess at each one's next tokens.
Propose = Callable[[list[Request], int], list[list[int]]]


class Limits(NamedTuple):
    page_size: int
    max_context: int
    max_batch: int
    step_tokens: int
    step_pairs: int | None = None  # prompt tokens times keys; it shortens steps far into a long prompt
    length_rule: LengthRule | None = None
    lookahead: int = 0  # tokens after a page on which its contents depend, as a draft head's keys do


class Step(NamedTuple):
    batch: Batch
    requests: list[Request]
    readers: list[Request]  # one for each wanted row of logits
    drafts: list[list[int]]  # each request's guesses
    drafted: int  # how many of its tokens are guesses
    prompt_tokens: int  # including those that are computed again after a preemption

    @property
    def decode_only(self) -> bool:
        return not self.prompt_tokens


class Scheduler:
    """First come, first served, but that a short request may overtake what would hold it up.

    Running requests take a step's tokens in order, and one starts only if there are some to spare, so those
    that decode come first and get a token in every step. An overtaker goes between them and the prompts. When
    pages run out, the last gives up its own and is recomputed later; the first always fits.

    A page is shared as soon as it is scheduled, since a step writes every key before it reads any.
    Steps run in order, so a page may also be given away while a step that uses it is still running.

    Windowed layers release a page once the first token that is not yet computed cannot see it. A guess
    counts as computed only when it has proved right, so a wrong one never needs a page back.

    A step may be planned behind one whose guesses are not yet judged. It counts them as wrong, but takes
    pages and gives positions as if they were right. Without those pages, the guesses are given up.

    Where RoPE follows the length of the text, a request shares only the pages of the regime that it was
    read in. If the model recomputes at its threshold, a request that gets there starts over, as the youngest.

    With recurrent layers, a prefix is skipped only up to a snapshot of their state: see `snapshots.py`.

    A request with media starts only if `hold` has what it reads past its cached prefix. Otherwise it leaves,
    until it is resumed.
    """

    def __init__(
        self,
        groups: Sequence[PageGroup],
        limits: Limits,
        slots: PageGroup | None = None,
        hold: Callable[[Request], bool] | None = None,
    ) -> None:
        self._hold = hold
        self.pools = Pools(groups, limits.page_size, limits.max_context)
        self.snapshots = slots and Snapshots(slots, limits.page_size)
        self.limits = limits
        self.running: list[Request] = []  # in the order that they take tokens
        self.waiting: deque[Request] = deque()  # these hold no pages
        self.preemptions = 0
        rows = min(limits.max_batch, limits.step_tokens)
        # Columns behind a window keep their old pages, so that a GPU need not be sent them again.
        self._tables = np.zeros((len(groups), rows, -(-limits.max_context // limits.page_size)), np.int32)
        self._free_rows = list(range(rows))  # a heap
        self._blocked: Request | None = None  # it did not fit, and no page has been released since
        self._overtaking = Overtaking(limits.step_tokens)

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        if not request.placement:  # nothing should give way to it before its items are encoded
            self._overtaking.add(request)

    def resume(self, request: Request) -> None:
        """Takes back a request that `hold` refused, at its place in the order of arrival."""
        later = (i for i, other in enumerate(self.waiting) if other.submitted_at > request.submitted_at)
        self.waiting.insert(next(later, len(self.waiting)), request)
        self._overtaking.add(request)

    def remove(self, request: Request) -> None:
        """Forget a request and take back its pages. It may be gone already."""
        if request.row is not None:
            self.running.remove(request)
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)
            self._overtaking.forget(request)
        request.chain = None

    def clear_cache(self) -> None:
        for group in self.pools.groups:
            group.clear_cache()
        if self.snapshots:
            self.snapshots.slots.clear_cache()

    def schedule(self, prompts: Budget, propose: Propose | None = None) -> Step | None:
        """Plan a step, and count its tokens as computed. None if no request can take a token yet."""
        limits, running = self.limits, self.running
        budget, decoding = limits.step_tokens, 0
        starts: list[int] = []
        if self.snapshots:
            self.snapshots.next_step(running)
        self._shed_masks()
        overtaker = self._overtake(prompts.beside_streams) if self.waiting and prompts.alone else None
        while budget and (len(starts) < len(running) or self._admit_next()):
            request = running[len(starts)]
            length, start = len(request.tokens) + len(request.pending), request.computed
            if request.guesses and not self._has_room(request, start, length + len(request.guesses)):
                request.guesses = []
            if length > request.reach:
                if length > self._longest(request):
                    self._requeue(running.pop(len(starts)))
                    continue
                if not self._fit(request, start, length):
                    spared = running[-1] is overtaker and len(running) > max(len(starts) + 1, 2)
                    self._requeue(running.pop(-2 if spared else -1))
                    self.preemptions += 1
                    continue
            if length - start == 1 and length > len(request.prompt):
                decoding += 1
            else:
                if request is not overtaker:
                    budget = min(budget, prompts.beside_streams if decoding or overtaker else prompts.alone)
                if limits.step_pairs:
                    keys = min(length, start + budget)
                    budget = min(budget, max(limits.step_pairs // keys, _SHORTEST_CUT))
            end = planned = min(length, start + budget)
            if request.placement and request.placement.spans:
                taken = sum(other.computed - at for other, at in zip(running, starts, strict=False))
                end = request.placement.step_end(start, planned, start + limits.step_tokens - taken)
            if end == start:
                break
            request.computed, budget = end, budget - (end - start) if end == planned else 0
            starts.append(start)
            if self.snapshots:
                self.snapshots.take(request, start, end)
            if end >= (request.published + 1) * limits.page_size:
                self._publish(request)
        if not starts:
            if running or not self.waiting:
                return None
            length = len(self.waiting[0].tokens)
            raise RuntimeError(f"a sequence of {length} tokens does not fit in the KV cache")
        self._overtaking.earn(sum(r.computed - start for r, start in zip(running, starts, strict=False)))
        requests, decode_only = running[: len(starts)], decoding == len(starts)
        drafts = propose(requests, budget) if propose and decode_only else [[]] * len(requests)
        return self._assemble(requests, starts, drafts, decoding)

    def _shed_masks(self) -> None:
        while self._mask_seconds() > 2 * MASK_SECONDS:
            others = [request for request in self.running if request.mask_seconds][1:]  # the first goes on
            if not others:
                return
            self.running.remove(slowest := max(others, key=lambda request: request.mask_seconds))
            self._requeue(slowest)
            self.preemptions += 1

    @property
    def _places(self) -> int:
        """How many more requests may run."""
        rows = len(self._free_rows)
        return min(rows, self.snapshots.slots.available) if self.snapshots else rows

    def _mask_seconds(self) -> float:
        return sum([request.mask_seconds for request in self.running])

    def _must_wait(self, request: Request) -> bool:
        """Whether it lacked pages when it was last tried, or the step has no time for its grammar."""
        taken = self._mask_seconds() if request.mask_seconds else 0
        return request is self._blocked or 0 < taken > MASK_SECONDS - request.mask_seconds

    def _overtake(self, prompt_tokens: int) -> Request | None:
        """Start a short request before its turn, if the next step would not have room for it."""
        running, request = self.running, self._overtaking.candidate()
        if request is None:
            return None
        place = self.waiting.index(request)
        masks = sum(other.mask_seconds for other in islice(self.waiting, place))
        stuck = place >= self._places or self._must_wait(self.waiting[0])
        stuck = stuck or 0 < masks > MASK_SECONDS - self._mask_seconds()
        if not stuck and not is_held_up(request, running, self.waiting, prompt_tokens):
            return None
        blocked = self._blocked
        while not (self._free_rows and self._admit(request)):
            if request not in self.waiting or (displaced := displaced_by(request, running)) is None:
                self._blocked = blocked
                return None
            running.remove(displaced)
            self._requeue(displaced)
            self.preemptions += 1
            blocked = None
        self._blocked = blocked
        self._overtaking.charge(request)
        running.pop()
        reading = (i for i, other in enumerate(running) if len(other.tokens) - other.computed > 1)
        running.insert(next(reading, len(running)), request)
        return request

    def _admit_next(self) -> bool:
        waiting = self.waiting
        while waiting and self._places and not self._must_wait(first := waiting[0]):
            if self._admit(first):
                return True
            if waiting and waiting[0] is first:  # or else it has left for a tower
                break
        return False

    def _admit(self, request: Request) -> bool:
        if (length := len(request.tokens) + len(request.pending)) > self._longest(request):
            request.least_length = length
        if not self._share(request):
            return False
        request.row = heapq.heappop(self._free_rows)
        if request.placement and self._hold and not self._hold(request):
            self._release(request)
            self.remove(request)
            return False
        for table, run in zip(self._tables, request.runs, strict=True):
            table[request.row, run.first : run.end] = run.pages
        # Pages for the whole prompt are taken at once: starting without them would only waste a prefill.
        if not self._fit(request, request.computed, length):
            self._release(request)
            self._blocked = request
            return False
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        self.waiting.remove(request)
        self._overtaking.forget(request)
        self.running.append(request)
        return True

    def _share(self, request: Request) -> bool:
        """Start after the longest prefix that is cached. False if it must wait for a slot or a snapshot."""
        size, regime = self.limits.page_size, self._regime_end(request)
        if request.chain is None or request.chain.regime != regime:
            salt, lookahead = request.params.cache_salt, self.limits.lookahead
            marks = request.placement.marks if request.placement else None
            request.chain = PrefixChain(request.tokens, size, salt, regime, lookahead, marks)
        # Positions whose logits are needed must be computed, even if they are cached.
        cached, most = partial(self.pools.cached_pages, request.chain), min(request.next_row, regime) // size
        if (count := self.snapshots.start(request, cached, most) if self.snapshots else cached(most)) is None:
            return False
        request.runs = self.pools.share(request.chain, count)
        request.published, request.computed = count, count * size
        return True

    def _regime_end(self, request: Request) -> int:
        return regime_end(self.limits.length_rule, request.least_length)

    def _longest(self, request: Request) -> int:
        """The most tokens that it may have before it must start over."""
        return recomputed_after(self.limits.length_rule, request.least_length)

    def _fit(self, request: Request, start: int, length: int) -> bool:
        """Give it pages for computing from position `start` to that length, if there are enough."""
        if self.pools.windowed:
            self._publish(request)  # before a page is left behind
        before = [(run.end, len(run.pages)) for run in request.runs]
        fits = self.pools.fit(request.runs, start, length, self.limits.step_tokens)
        for table, run, (end, held) in zip(self._tables, request.runs, before, strict=True):
            table[request.row, end : run.end] = run.pages[end - run.first :]
            if len(run.pages) < held:
                self._blocked = None
        request.reach = min(self.pools.reach(request.runs), self._longest(request))
        return fits

    def _has_room(self, request: Request, start: int, length: int) -> bool:
        """A guess is not worth a preemption, nor starting over."""
        return length <= request.reach or (
            length <= self._longest(request) and self._fit(request, start, length)
        )

    def _fitting_guesses(self, request: Request, start: int, count: int) -> int:
        """How many of them it has room for. A window's pages reach only one step past `start`."""
        count = min(count, request.room_for_guesses, self.limits.step_tokens - 1 - len(request.guesses))
        length = request.computed + len(request.guesses) + count
        if not self._has_room(request, start, length):
            return 0
        if self.snapshots and request.trail:
            first = request.computed + 1
            return self.snapshots.slots.keep_guesses(request.trail, range(first, first + count))
        return count

    def _publish(self, request: Request) -> None:
        assert request.chain
        end = min(request.computed, request.chain.end)
        for page in range(request.published, end // self.limits.page_size):
            self.pools.publish(request.runs, request.chain, page)
            request.published = page + 1

    def _requeue(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        assert request.row is not None
        self._publish(request)
        self.pools.release(request.runs)
        if self.snapshots:
            self.snapshots.finish(request)
        heapq.heappush(self._free_rows, request.row)
        request.row, request.runs, request.guesses, self._blocked = None, [], [], None
        request.computed = request.published = request.reach = 0

    def _assemble(
        self, requests: list[Request], starts: list[int], drafts: list[list[int]], decoding: int
    ) -> Step:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        readers: list[Request] = []
        counts, runs, taken = [], [], []
        for request, start, draft in zip(requests, starts, drafts, strict=True):
            end = request.computed
            tokens += request.tokens[start:end]
            if end > len(request.tokens):
                tokens += request.pending
            if draft:
                draft = draft[: self._fitting_guesses(request, start, len(draft))]
                tokens += draft
                end += len(draft)
            taken.append(draft)
            if self.snapshots and request.trail:
                runs.append(self.snapshots.slots.plan(request.trail, start, request.computed, end))
            positions += range(start + len(request.guesses), end + len(request.guesses))
            counts.append(end - start)
            if (rows := end - request.next_row - request.unread) > 0:  # always the chunk's last ones
                wanted += range(len(tokens) - rows, len(tokens))
                readers += [request] * rows
        sequences = np.array([request.row for request in requests], np.int32)
        width = max(positions) // self.limits.page_size + 1
        batch = Batch(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.arange(len(requests), dtype=np.int32).repeat(counts),
            np.ascontiguousarray(self._tables[:, sequences, :width]),
            np.array(wanted, np.int32),
        )
        if runs:
            batch = with_slots(batch, runs)
        if self.limits.length_rule:
            least = np.array([request.least_length for request in requests], np.int32).repeat(counts)
            batch = replace(batch, lengths=np.maximum(batch.positions + 1, least))
        if any(unjudged := [len(request.guesses) for request in requests]):
            batch = replace(batch, guesses=np.array(unjudged, np.int32))
        drafted = sum(map(len, taken))
        return Step(batch, requests, readers, taken, drafted, len(tokens) - drafted - decoding)
