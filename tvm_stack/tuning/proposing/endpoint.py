"""A client of an OpenAI-compatible endpoint's chat route."""

import contextlib
import email.utils
import http.client
import itertools
import math
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from email.message import Message

import msgspec

from tvm_stack.errors import BuildError, first_line
from tvm_stack.measure.worker import OutOfTime

KEY_VARIABLE = "TVMSTACK_PROPOSE_KEY"
_ROUTE = "/chat/completions"
_MOST_BYTES = 2**22  # of a reply
_MOST_FAILURES = 5  # in a row, not counting rate limits
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0  # seconds, where the endpoint names none
_TOO_LONG = ("context", "too long", "too large", "too many tokens")  # as servers word it


class Usage(msgspec.Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: Usage | None = None


class Reply(msgspec.Struct, frozen=True):
    text: str
    cut_short: bool
    usage: Usage | None  # None if the endpoint states none


class TooLongError(BuildError):
    """The prompt does not fit the endpoint's model."""


class _Stay(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key and the prompt to an address that the user did not name."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or "@" in parts.netloc:
            raise BuildError(
                "--propose must be an address such as http://localhost:8000/v1, with no password in it. "
                f"A key goes in {KEY_VARIABLE}."
            )
        base = parts.path.rstrip("/").removesuffix(_ROUTE) if parts.path.strip("/") else "/v1"
        self._url = parts._replace(path=base + _ROUTE, fragment="").geturl()
        self.name, self.model = f"{parts.scheme}://{parts.netloc}{base}", model  # a query may hold a key
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BuildError(f"{KEY_VARIABLE} has a character that no key has. Set it again.")

    def chat(self, messages: Sequence[dict[str, str]], deadline: float, note: Callable[[str], None]) -> Reply:
        """Waits out rate limits and passing faults. Raises OutOfTime at `deadline`, by time.monotonic."""
        body, failures = msgspec.json.encode({"model": self.model, "messages": messages}), 0
        for attempt in itertools.count():
            try:
                status, headers, data = self._post(body, deadline)
            except (OSError, http.client.HTTPException) as error:
                status, headers, data = 0, Message(), first_line(error).encode()
            if status == 200:
                return self._reply(data)
            if time.monotonic() >= deadline:
                break
            said = self._said(data)
            problem = f"{self.name} answered {status} ({said})" if status else f"{self.name} failed ({said})"
            if status == 413 or (status in (400, 422) and any(words in said.lower() for words in _TOO_LONG)):
                raise TooLongError(f"{problem}. Give --propose-model a model with a longer context.")
            limited = status == 429 and b"insufficient_quota" not in data
            failures += not limited
            if not (limited or status in (0, 408) or status >= 500) or failures >= _MOST_FAILURES:
                remedy = KEY_VARIABLE if status in (401, 403, 429) else "--propose and --propose-model"
                raise BuildError(f"{problem}. Check {remedy}. The same command goes on from here.")
            wait = max(_asked_wait(headers), min(_FIRST_WAIT * 2 ** min(attempt, 10), _LONGEST_WAIT))
            if time.monotonic() + wait >= deadline:
                note(f"{problem}, and the budget ends before the next try, in {wait:.0f} s.")
                break
            note(f"{problem}. Trying again in {wait:.0f} s.")
            time.sleep(wait)
        raise OutOfTime

    def _post(self, body: bytes, deadline: float) -> tuple[int, Message, bytes]:
        if (left := deadline - time.monotonic()) <= 0:
            raise OutOfTime
        headers = {"Content-Type": "application/json", "User-Agent": "tvmstack"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = urllib.request.build_opener(_Stay).open(
                urllib.request.Request(self._url, body, headers), timeout=left
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            data = b""
            while len(data) <= _MOST_BYTES and (piece := response.read1(2**16)):
                data += piece
                if time.monotonic() > deadline:
                    raise OutOfTime
            return response.status, response.headers, data

    def _reply(self, data: bytes) -> Reply:
        try:
            completion = msgspec.json.decode(data, type=_Completion)
            choice = completion.choices[0]
        except (msgspec.DecodeError, IndexError, UnicodeDecodeError, RecursionError) as error:
            raise BuildError(
                f"{self.name} gave no chat completion of at most {_MOST_BYTES:,} bytes ({self._said(data)}). "
                "Check --propose."
            ) from error
        return Reply(choice.message.content or "", choice.finish_reason == "length", completion.usage)

    def _said(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        with contextlib.suppress(msgspec.DecodeError, TypeError, KeyError, RecursionError):
            text = str(msgspec.json.decode(text)["error"]["message"])
        return " ".join((text.replace(self._key, "[the key]") if self._key else text).split())[:300]


def _asked_wait(headers: Message) -> float:
    """Seconds. Retry-After holds either a number of them, or a date."""
    value = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return seconds if math.isfinite(seconds := float(value)) else 0
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return 0
