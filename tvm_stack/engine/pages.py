"""The KV cache's pages: who holds them, and which hold a known prefix."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

# A prefix is named by a number that is never used again. Keys hold the tokens themselves and not a hash, so
# two prefixes can never be confused. The empty prefix, and those of windowed layers, bring their own names.
Key = tuple[int, tuple[int, ...]]  # the prefix before a page, and the page's tokens


class PageAllocator:
    """Counts references to pages. A full page that nobody holds stays cached until its space is needed.

    An untouched page costs no memory, so freed pages are reused first, and at most `cache_pages` idle
    ones are kept at the price of touching more.
    """

    def __init__(self, num_pages: int, cache_pages: int | None = None, window: int = 0) -> None:
        self.num_pages = num_pages
        self.window = window  # of the layers whose pages these are; 0 means the whole context
        self._cache_pages = num_pages if cache_pages is None else cache_pages
        self._references: dict[int, int] = {}
        self._freed: list[int] = []  # a stack: the most recently used page is the likeliest to be in cache
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, least recently used first
        self._touched = 0  # no page from this number up has ever been handed out
        self._cache: dict[Key, tuple[int, int]] = {}  # the page, and the prefix that ends with it
        self._keys: dict[int, Key] = {}
        self._prefixes = itertools.count(1)

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.num_pages - self.used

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

    def has(self, prefix: int, tokens: Sequence[int]) -> bool:
        return (prefix, tuple(tokens)) in self._cache

    def share(self, prefix: int, tokens: Sequence[int]) -> tuple[int, int] | None:
        """Hold the cached page that has these tokens after that prefix. Gives it, and the longer prefix."""
        if found := self._cache.get((prefix, tuple(tokens))):
            self._idle.pop(found[0], None)
            self._references[found[0]] = self._references.get(found[0], 0) + 1
        return found

    def publish(self, page: int, prefix: int, tokens: Sequence[int]) -> int:
        """Offer a full page for sharing. Gives the prefix that ends with it."""
        key = prefix, tuple(tokens)
        if key not in self._cache:
            self._cache[key], self._keys[page] = (page, next(self._prefixes)), key
        return self._cache[key][1]

    def clear_cache(self) -> None:
        self._freed.extend(self._idle)
        self._idle.clear()
        self._cache.clear()
        self._keys.clear()

    def _take(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._touched < self.num_pages and len(self._idle) <= self._cache_pages:
            self._touched += 1
            return self._touched - 1
        page, _ = self._idle.popitem(last=False)
        del self._cache[self._keys.pop(page)]
        return page
