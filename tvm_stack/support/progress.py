"""A build's progress, on stderr: a bar on a terminal, and one line for each stage anywhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO, cast

from rich import progress
from rich.console import Console

from tvm_stack.support.terminal import Escaping, visible


class Progress:
    def __init__(self, shown: bool) -> None:
        plain = (
            sys.stderr.plain if isinstance(sys.stderr, Escaping) else sys.stderr
        )  # for the bar's own codes
        self._console = Console(
            file=plain, quiet=not shown, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def note(self, text: str) -> None:
        self._console.print(visible(text))

    @contextlib.contextmanager
    def stage(self, title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the bar towards `total`."""
        start, live = time.monotonic(), self._console.is_terminal and not self._console.quiet
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
        )
        if not live:
            self.note(f"{title} ...")
        bar = progress.Progress(
            *columns, console=self._console, transient=True, disable=not live, redirect_stdout=False
        )
        with bar, contextlib.ExitStack() as stack:
            if live:  # rich has put its own stream in place of stderr, to print above the bar
                stack.enter_context(contextlib.redirect_stderr(cast(TextIO, Escaping(sys.stderr))))
            task = bar.add_task(visible(title), total=total)
            yield lambda amount: bar.advance(task, amount)
        if live:
            self.note(f"{title} ({time.monotonic() - start:.1f} s)")
