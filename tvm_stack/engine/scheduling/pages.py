"""The KV cache's pages: who holds them, and which hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence


class PrefixChain:
    """The keys of a sequence's full pages. Each is the SHA-256 of the key before it and the page's tokens."""

    def __init__(
        self,
        tokens: Sequence[int],
        page_size: int,
        salt: str,
        regime: int,
        lookahead: int = 0,
        marks: Mapping[int, bytes] | None = None,
    ) -> None:
        """Only sequences with equal salts and regimes share keys. `tokens` may grow.

        A key also covers the `lookahead` tokens after its page, if what the page holds depends on them,
        and the page's mark: a hash of any other input that the text reads from there on.
        """
        self.regime, self._lookahead = regime, lookahead
        self._tokens, self._size = tokens, page_size
        self._marks = marks or {}
        # The root is no SHA-256, or a salt could be chosen to spell the key of another salt's page.
        self._keys = [hashlib.blake2s(f"{regime} {salt}".encode(errors="surrogatepass")).digest()]

    @property
    def end(self) -> int:
        """The length up to which pages have keys."""
        return min(len(self._tokens) - self._lookahead, self.regime)

    def key(self, page: int) -> bytes:
        keys, size = self._keys, self._size
        while len(keys) <= page + 1:
            end = len(keys) * size
            tokens = self._tokens[end - size : end + self._lookahead]
            mark = self._marks.get(len(keys) - 1, b"")
            keys.append(hashlib.sha256(keys[-1] + array("i", tokens) + mark).digest())
        return keys[page + 1]


class PageAllocator:
    """Counts references to pages. A full page that nobody holds stays cached until its space is needed.

    An untouched page costs no memory, so freed pages are reused first, and at most `cache_pages` idle
    ones are kept at the price of touching more.
    """

    def __init__(self, num_pages: int, cache_pages: int | None = None, window: int = 0) -> None:
        self.num_pages = num_pages
        self.window = window  # the sliding window of these pages' layers; 0 means the whole context
        self._cache_pages = num_pages if cache_pages is None else cache_pages
        self._references: dict[int, int] = {}
        self._freed: list[int] = []  # a stack: the most recently used page is the likeliest to be in cache
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._touched = 0  # no page from this number up has ever been handed out
        self._cache: dict[bytes, int] = {}  # pages, by their keys in a `PrefixChain`
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.num_pages - self.used

    @property
    def most_idle(self) -> int:
        return self._cache_pages

    def allocate(self, count: int) -> list[int]:
        if count > self.available:
            raise RuntimeError(f"asked for {count} pages with {self.available} available")
        pages = [self._take() for _ in range(count)]
        self._references.update(dict.fromkeys(pages, 1))
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Reversed: a prefix's end is evicted before its start, and freed pages come back in order.
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._freed.append(page)

    def has(self, key: bytes) -> bool:
        return key in self._cache

    def share(self, key: bytes) -> int:
        """Hold the cached page that has this key."""
        page = self._cache[key]
        self._idle.pop(page, None)
        self._references[page] = self._references.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page for sharing, unless another one has the same key."""
        if key not in self._cache:
            self._cache[key], self._keys[page] = page, key

    def clear_cache(self) -> None:
        self._freed.extend(self._idle)
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()

    @property
    def _has_empty(self) -> bool:
        """Whether a page can be had without evicting one."""
        return bool(self._freed) or (self._touched < self.num_pages and len(self._idle) <= self.most_idle)

    def _victim(self) -> int:
        return next(iter(self._idle))

    def forget(self, key: bytes) -> None:
        """Stop sharing the page that has this key, if one has."""
        if (page := self._cache.pop(key, None)) is not None:
            del self._keys[page]
            if page in self._idle:
                del self._idle[page]
                self._freed.append(page)

    def _take(self) -> int:
        if not self._has_empty:
            self.forget(self._keys[self._victim()])
        if self._freed:
            return self._freed.pop()
        self._touched += 1
        return self._touched - 1
