"""Where a request's items lie in its prompt, and what follows for its cache keys, positions and steps."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tvm_stack.engine.media.item import Media, digest_of
from tvm_stack.errors import RequestError
from tvm_stack.runtime.batch import MediaRunner


@dataclass(eq=False)
class Entry:
    """One item of one request."""

    item: Media
    key: bytes  # of its rows; it covers the request's salt
    pages: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))  # while it holds them

    def is_read_from(self, position: int) -> bool:
        """Whether the token at that position, or a later one, needs its pages."""
        return self.item.places is None or self.item.places[-1] >= position


class Placement:
    def __init__(self, media: Sequence[Media], length: int, salt: str, runner: MediaRunner) -> None:
        """For checked items, in a prompt of that length."""
        self.entries = [Entry(item, _key(item, salt)) for item in media]
        self.encoded = 0  # items that a tower ran for, on this request's behalf
        self.started = False
        self.needed_from = length  # while it waits for a tower: the first position that it may compute
        # What a page's key covers beside its tokens. Later pages inherit that through the chain.
        self.marks: dict[int, bytes] = {}
        for entry in self.entries:
            places, offsets = entry.item.places, entry.item.offsets
            page = 0 if places is None else int(places[0]) // runner.page_size
            placing = digest_of([each for each in (places, offsets) if each is not None])
            self.marks[page] = hashlib.sha256(self.marks.get(page, b"") + entry.key + placing).digest()
        self.spans = [span for item in media if item.modality in runner.two_way for span, _ in runs_of(item)]
        self._rotary = _rotary_positions(media, runner.rotary_axes)

    def step_end(self, start: int, end: int, most: int) -> int:
        """Where a step that would compute from `start` to `end` stops instead, so as not to cut a span.

        It goes on, up to `most`, only to finish the span that it starts in. If it cannot, it takes nothing.
        """
        before = bisect.bisect_left(self.spans, end, key=lambda span: span.start)
        if end == start or not before or (span := self.spans[before - 1]).stop <= end:
            return end
        return span.start if span.start > start else span.stop if span.stop <= most else start

    def rotary(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        last = len(self._rotary) - 1
        return self._rotary[np.minimum(positions, last)] + np.maximum(positions - last, 0)[:, None]


def place_media(
    media: Sequence[Media], length: int, salt: str, runner: MediaRunner, step_tokens: int
) -> Placement | None:
    """None for text alone. It refuses what this load of the model could never read."""
    for item in media:
        if item.modality not in runner.towers:
            raise RequestError(f"This model has no tower that reads {item.modality}. Send text alone.")
        if item.rows < 1 or (item.kept is not None and item.kept.shape != (item.rows,)):
            raise RequestError(f"The {item.modality} input is empty, or miscounts its {item.rows} rows.")
    if runner.max_source:
        _check_source(media, runner)
    elif media:
        _check_places(media, length, runner, step_tokens)
    return Placement(media, length, salt, runner) if media else None


def runs_of(item: Media) -> Iterator[tuple[range, slice]]:
    """Each run of adjacent places, and its rows."""
    if (places := item.places) is not None:
        for first, end in itertools.pairwise([0, *np.flatnonzero(np.diff(places) > 1) + 1, len(places)]):
            yield range(places[first], places[end - 1] + 1), slice(first, end)


def _check_source(media: Sequence[Media], runner: MediaRunner) -> None:
    if len(media) != 1 or media[0].places is not None:
        raise RequestError(
            f"This model is an encoder-decoder, which needs one {' or '.join(runner.towers)} input as its "
            "source."
        )
    if (rows := media[0].rows) > runner.max_source:
        raise RequestError(f"The source has {rows} rows, and may have {runner.max_source}. Shorten it.")


def _check_places(media: Sequence[Media], length: int, runner: MediaRunner, step_tokens: int) -> None:
    places = [item.places for item in media if item.places is not None and item.places.shape == (item.rows,)]
    if len(places) < len(media) or np.diff(np.concatenate([[-1], *places, [length]])).min() < 1:
        raise RequestError("Each row of an input needs a place of its own in the prompt, in their order.")
    for item in media:
        for span, rows in runs_of(item):
            if item.modality in runner.two_way and len(span) > step_tokens:
                raise RequestError(
                    f"The {item.modality} has {len(span)} tokens that must be read in one step, and a step "
                    f"has {step_tokens}. Send a smaller one, or raise --step-tokens or --memory."
                )
            if item.offsets is not None and not (
                item.offsets.shape == (item.rows, runner.rotary_axes)
                and 0 <= item.offsets[rows].min() <= item.offsets[rows].max() < len(span)
            ):
                raise RequestError(
                    f"The {item.modality}'s rotary offsets do not fit its rows and this model."
                )
    assert runner.row_pages
    size, room = runner.page_size, runner.row_pages.pages
    if (needed := sum({_key(item, ""): -(-item.rows // size) for item in media}.values())) > room:
        raise RequestError(
            f"The inputs take {needed * size} rows, and the memory plan has room for {room * size}. "
            "Send fewer or smaller ones, or raise --memory."
        )


def _key(item: Media, salt: str) -> bytes:
    kept = digest_of([] if item.kept is None else [item.kept])
    names = f"{item.modality} {item.rows} {item.digest.hex()} {salt}".encode(errors="surrogatepass")
    return hashlib.sha256(kept + names).digest()


def _rotary_positions(media: Sequence[Media], axes: int) -> NDArray[np.int32]:
    """[tokens, axes], up to the first token after the last item."""
    places = media[-1].places
    length = 1 if places is None else places[-1] + 2
    positions = np.arange(length, dtype=np.int32)[:, None].repeat(axes, axis=1)
    for item in media:
        for span, rows in runs_of(item) if item.offsets is not None else ():
            assert item.offsets is not None
            positions[span.start : span.stop] = positions[span.start] + item.offsets[rows]
            positions[span.stop :] -= len(span) - item.offsets[rows].max() - 1
    return positions
