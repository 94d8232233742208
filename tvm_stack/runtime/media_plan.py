"""The part of a memory budget that goes to towers, and to what they make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_stack.artifact.manifest import ModelInfo
from tvm_stack.runtime.batch import PageGroup
from tvm_stack.runtime.drivers import Card
from tvm_stack.support import host

_SHARE_OF_TOWERS = 0.25  # of what the weights leave, for the scratch of a tower whose inputs vary in size
_SHARE_OF_ROWS = 0.1  # likewise, for the towers' rows
_FEW_SOURCES = 16  # at once, on a GPU that shares the host's memory


class TowerNeeds(NamedTuple):
    weight_bytes: int = 0
    least_scratch: int = 0  # bytes, for the smallest input
    most_scratch: int = 0  # and for the largest
    item_bytes: int = 0  # on the host: the inputs and rows of all pieces of an item, while one of them runs
    step_tokens: int = 0  # the fewest that hold a run of rows which see each other


@dataclass(frozen=True)
class MediaPlan:
    """For the towers, and for what they make: the pages of cross-attention, or else pages of rows."""

    weight_bytes: int = 0
    scratch_bytes: int = 0
    pages: PageGroup | None = None
    page_bytes: int = 0  # of them all
    on_device: bool = True  # whether the pages are in its budget. A GPU's host keeps the rows.
    item_bytes: int = 0  # as in `TowerNeeds`, on a CPU

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.scratch_bytes + self.item_bytes + self.page_bytes * self.on_device


@dataclass(frozen=True)
class MediaPlanner:
    model: ModelInfo
    cross_pages: Sequence[int]  # the bytes of a page in each layer of cross-attention
    idle: int  # pages that stay cached by default
    on_host: bool

    def least(self, needs: TowerNeeds, room: int, context: int) -> MediaPlan:
        """In the `room` that the decoder's weights leave. An encoder-decoder gets one source's pages."""
        model, size = self.model, self.model.page_size
        if not model.media_width:
            return MediaPlan()
        spare = max(room - needs.weight_bytes, 0)
        scratch = max(min(needs.most_scratch, int(spare * _SHARE_OF_TOWERS)), needs.least_scratch)
        plan = MediaPlan(needs.weight_bytes, scratch, item_bytes=needs.item_bytes * self.on_host)
        if model.max_source:
            return self._with_cross(plan, each := -(-model.max_source // size), each)
        # Each item starts a page, so a context of them takes more pages than one of text.
        useful, page = max(2 * context // size, self.idle), 4 * size * model.media_width
        pages = max(
            min(useful, int((spare if self.on_host else host.free_memory()) * _SHARE_OF_ROWS) // page), 1
        )
        group = PageGroup(0, pages, min(pages, self.idle))
        return replace(plan, pages=group, page_bytes=pages * page, on_device=self.on_host)

    def with_sources(
        self, least: MediaPlan, room: int, answer_bytes: int, sequences: int | None, card: Card | None
    ) -> MediaPlan:
        """Shares `room` as if each further sequence had the longest source, and an answer of that size.

        Without `sequences` it takes all that there is room for.
        """
        assert least.pages
        each, idle = least.pages.pages, max(self.idle, least.pages.pages)
        pages = each * (1 + room // (each * sum(self.cross_pages) + answer_bytes))
        if sequences:
            shared = card and (card.integrated or card.software)
            pages = min(pages, each * (min(sequences, _FEW_SOURCES) if shared else sequences) + idle)
        if card and card.largest_buffer:
            pages = max(min(pages, card.largest_buffer // max(self.cross_pages) - 1), each)
        return self._with_cross(least, pages, min(idle, pages) if self.on_host and sequences else pages)

    def _with_cross(self, plan: MediaPlan, pages: int, cached: int) -> MediaPlan:
        """One more page is for tokens that have no source."""
        return replace(
            plan, pages=PageGroup(0, pages, cached), page_bytes=(pages + 1) * sum(self.cross_pages)
        )
