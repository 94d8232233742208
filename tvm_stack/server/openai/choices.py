"""One sequence's text as an entry of `choices`, whole or in pieces."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from tvm_stack.engine.chat.output_parser import CallStart, Content, Parser, Piece, Reasoning
from tvm_stack.engine.request import Delta, Request
from tvm_stack.engine.results import TokenLogprob, call_id
from tvm_stack.engine.text.detokenizer import Detokenizer
from tvm_stack.engine.text.tokenizer import Tokenizer
from tvm_stack.server.generation.reply import Echo
from tvm_stack.server.pieces import Later
from tvm_stack.server.responses import Json

_BATCH = 16  # tokens whose logprobs are written at once


class Choice(ABC):
    """Use either `whole`, or `piece` for each delta in turn."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._started = False
        self._reported = 0  # generated tokens that earlier pieces covered

    def whole(self, last: Delta) -> Json:
        assert last.completion is not None
        fields = self._fields(last._replace(text=last.completion.text), streaming=False)
        assert fields is not None
        return fields

    def piece(self, delta: Delta) -> Json | None:
        """None if there is nothing to show yet; those tokens' logprobs go out with the next piece."""
        if not delta.text and delta.completion is None:
            return None
        if (fields := self._fields(delta, streaming=True)) is not None:
            self._started, self._reported = True, delta.generated
        return fields

    @abstractmethod
    def _fields(self, delta: Delta, streaming: bool) -> Json | None:
        """A choice's fields, except the index. A last delta always has them."""

    def _name(self, token: int) -> str:
        """A token as a JSON string. Parts of characters are spelled out, so that they stay distinct."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice(Choice):
    def __init__(self, request: Request, tokenizer: Tokenizer, parser: Parser) -> None:
        super().__init__(request, tokenizer)
        self._parser = parser
        self._has_calls = False

    def _fields(self, delta: Delta, streaming: bool) -> Json | None:
        final = delta.completion is not None
        message = self._message(self._parser.push(delta.text, final), streaming)
        if not message and not final:
            return None
        if final and "content" not in message:
            message["content"] = None if self._has_calls else ""
        if not self._started:
            message = {"role": "assistant"} | message
        logprobs = None
        if self.request.params.logprobs is not None:
            entries = self.request.logprobs.between(self._reported, delta.generated)
            logprobs = {"content": _array(map(self._scored, entries), delta.generated - self._reported)}
        reason: str | None = delta.completion.finish_reason if delta.completion else None
        return {
            "delta" if streaming else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if self._has_calls and reason == "stop" else reason,
        }

    def _message(self, pieces: Sequence[Piece], streaming: bool) -> Json:
        content = reasoning = ""
        calls: dict[int, Json] = {}
        for piece in pieces:
            if isinstance(piece, Content):
                content += piece.text
            elif isinstance(piece, Reasoning):
                reasoning += piece.text
            elif isinstance(piece, CallStart):
                self._has_calls = True
                function = {"name": piece.name, "arguments": ""}
                calls[piece.index] = {"id": call_id(), "type": "function", "function": function}
            else:
                call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += piece.text
        message: Json = {"content": content} if content else {}
        if reasoning:  # clients know it by either name
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"index": index} | call if streaming else call for index, call in calls.items()
            ]
        return message

    def _scored(self, entry: TokenLogprob) -> Json:
        top = [self._token(token, logprob) for token, logprob in entry.top.items()]
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {
            "token": self._name(token),
            "logprob": logprob,
            "bytes": list(self._tokenizer.token_bytes(token)),
        }


def _array(items: Iterable[object], count: int) -> list[object] | Later:
    return list(items) if count <= _BATCH else Later(items, _BATCH)


def echo_of(prompt: str | list[int], ids: list[int], tokenizer: Tokenizer) -> Echo:
    detokenizer = Detokenizer(tokenizer, frozenset(), starts_text=True)
    offsets, pieces = array("i"), []
    for token in ids:
        offsets.append(detokenizer.length)
        pieces.append(detokenizer.push(token))
    text = "".join(pieces) + detokenizer.flush()
    if not isinstance(prompt, str):
        return Echo(text, offsets)
    added = max(text.rfind(prompt), 0)  # characters that the tokenizer put in front, such as BOS
    return Echo(prompt, array("i", (min(max(offset - added, 0), len(prompt)) for offset in offsets)))


class TextChoice(Choice):
    def __init__(self, request: Request, tokenizer: Tokenizer, echo: Echo | None) -> None:
        super().__init__(request, tokenizer)
        self._echo = echo

    def _fields(self, delta: Delta, streaming: bool) -> Json:
        echo = None if self._started else self._echo
        return {
            "text": echo.text + delta.text if echo else delta.text,
            "logprobs": None if self.request.params.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": delta.completion and delta.completion.finish_reason,
        }

    def _logprobs(self, delta: Delta, echo: Echo | None) -> Json:
        request, first, end = self.request, self._reported, delta.generated
        start = len(self._echo.text) if self._echo else 0
        offsets = (start + offset for offset in request.text_offsets[first:end])

        def entries() -> Iterator[TokenLogprob | None]:
            return chain(request.prompt_logprobs if echo else (), request.logprobs.between(first, end))

        columns = {
            "tokens": (self._name(entry.token_id if entry else request.prompt[0]) for entry in entries()),
            "token_logprobs": (entry and entry.logprob for entry in entries()),
            "top_logprobs": (entry and self._top(entry) for entry in entries()),
            "text_offset": chain(echo.offsets if echo else (), offsets),
        }
        count = end - first + (len(request.prompt) if echo else 0)
        return {name: _array(column, count) for name, column in columns.items()}

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        top: dict[str, float] = {}
        scored = entry.top | {entry.token_id: entry.logprob}  # OpenAI adds the chosen one
        for token, logprob in scored.items():
            top.setdefault(self._name(token), logprob)  # of two tokens with the same text, the likelier
        return top
