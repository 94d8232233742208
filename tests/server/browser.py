"""Headless Chromium, and a model that says what a test tells it to."""

import os
import shutil
from contextlib import contextmanager

import numpy as np

from tests.engine.fakes import END, START, VOCAB, FakeRunner

VARIABLE = "TVMSTACK_TEST_CHROMIUM"
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
# The browser takes it for another machine, and so withholds what needs a secure context. No other resolves.
HOST = "chat.test"
NOT_FINITE = -1  # in a script: that step fails


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = os.environ.get(VARIABLE) or next(filter(None, map(shutil.which, NAMES)), None)
    assert program, f"No Chromium is on PATH. Run `make system-packages`, or set {VARIABLE} to one."
    flags = [
        *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
        *("--disable-sync", "--no-first-run", "--no-proxy-server"),
        f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND",
    ]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=flags) as browser:
        yield browser


class Speaker(FakeRunner):
    """Answers with `script`, a byte to a token. A prompt ends with a colon, as the template's does."""

    def __init__(self, max_context=1024):
        super().__init__(self._logits, max_context, max_step_tokens=max_context)
        self.script = []

    def says(self, text, *more):
        self.script = [*text.encode(), *more]

    def _logits(self, context):
        start = max((index for index, token in enumerate(context) if token == START), default=0)
        index = len(context) - context.index(ord(":"), start) - 1
        token = self.script[index] if index < len(self.script) else END
        logits = np.zeros(VOCAB, np.float32)
        logits[token] = np.nan if token == NOT_FINITE else 100
        return logits
