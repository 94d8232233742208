"""Fake runners with a block table for each window, which check every slot that a kernel would read."""

from tests.engine.fakes import FakeGpu, FakeRunner
from tvm_stack.runtime.batch import PageGroup


class WindowedRunner(FakeRunner):
    """A slot holds the whole text up to its token, so a page that was given away cannot pass for its own."""

    summary = "A fake with windows."

    def __init__(self, pages, *args, **options):
        """`pages` gives each group's, by its window. No window is 1."""
        super().__init__(*args, num_pages=min(pages.values()), **options)
        self.groups = [PageGroup(window, count, count) for window, count in pages.items()]
        self.held = [{} for _ in pages]  # (page, slot) -> text

    def submit(self, batch, draws=None):
        tables, self._texts = batch.tables.tolist(), []
        places = list(zip(batch.sequences.tolist(), batch.positions.tolist(), strict=True))

        def slot(group, row, position):
            return tables[group][row][position // self.page_size], position % self.page_size

        for (row, position), token in zip(places, batch.tokens.tolist(), strict=True):
            self._texts.append((*(self.held[0][slot(0, row, position - 1)] if position else ()), token))
            for group, held in enumerate(self.held):
                held[slot(group, row, position)] = self._texts[-1]
        for (row, position), text in zip(places, self._texts, strict=True):
            for group, (window, _, _) in enumerate(self.groups):
                for seen in range(max(position + 1 - window, 0) if window else 0, position + 1):
                    assert self.held[group][slot(group, row, seen)] == text[: seen + 1]
        super().submit(batch)

    def _context(self, batch, index):
        return list(self._texts[index])


class WindowedGpu(FakeGpu, WindowedRunner):
    pass
