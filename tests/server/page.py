"""The chat page, as a test sees it."""

from contextlib import contextmanager
from types import SimpleNamespace

from playwright.sync_api import expect

from tests.server.browser import HOST

WIDE, PHONE = {"width": 1000, "height": 600}, {"width": 360, "height": 600}


class Chat:
    def __init__(self, tab):
        self.requests = []
        self.message = tab.get_by_role("textbox", name="Message")
        self.error = tab.locator("#error")
        self.turns = tab.locator(".turn")
        parts = ("question", "answer", "note", "speed")
        self.last = SimpleNamespace(**{part: self.turns.last.locator(f".{part}") for part in parts})
        self._tab = tab

    @property
    def bodies(self):
        return [request.post_data_json for request in self.requests if request.url.endswith("completions")]

    def click(self, name):
        self._tab.get_by_role("button", name=name, exact=True).click()

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait()

    def wait(self):
        """Waits until the answer has ended and is formatted."""
        expect(self._tab.locator("[aria-busy=true]")).to_have_count(0)

    def polls(self):
        return sum(request.url.endswith("/status") for request in self.requests)


@contextmanager
def visiting(tab, server, path="/"):
    """Fails on a request to anywhere else, on an exception in the page, and on a breach of its policy."""
    url, chat, faults = f"http://{HOST}:{server.address[1]}{path}", Chat(tab), []
    listeners = {
        "request": lambda request: chat.requests.append(request),
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Failed to load resource" in line.text or faults.append(line.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    try:
        tab.set_viewport_size(WIDE)
        tab.goto(url)
        assert not tab.evaluate("isSecureContext")
        yield chat
    finally:
        tab.evaluate("addEventListener('pagehide', () => sessionStorage.clear())")  # after the page's own
        tab.goto("about:blank")
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
    assert not faults
    assert all(request.url.startswith(url) for request in chat.requests)
    assert not any("?" in request.url.replace("/status?model=", "") for request in chat.requests)
