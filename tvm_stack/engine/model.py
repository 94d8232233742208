"""A loaded language model, as Python programs use it."""

import weakref
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Self, Unpack

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.provenance import Provenance
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.template import Message
from tvm_stack.engine.input_processor import InputProcessor, Prompt
from tvm_stack.engine.loop import Engine
from tvm_stack.engine.options import Options
from tvm_stack.engine.request import Delta, Event, Request
from tvm_stack.engine.results import Completion
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.speculation.speculator import Drafter
from tvm_stack.errors import GenerationError
from tvm_stack.runtime.batch import Runner


class Stream(Iterator[str]):
    """An answer in pieces. Generation starts at the first `next`; closing or dropping this ends it."""

    def __init__(self, deltas: Generator[Delta, None, None]) -> None:
        self.completion: Completion | None = None  # set once the answer is complete
        self._deltas = deltas

    def __next__(self) -> str:
        for delta in self._deltas:
            self.completion = delta.completion
            if delta.text:
                return delta.text
        raise StopIteration

    def close(self) -> None:
        self._deltas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LanguageModel:
    """Any number of threads may call it at once; their requests share steps.

    The generating methods take the keyword arguments in `Options`. They raise `RequestError` for bad
    input before anything runs, and `GenerationError` if a valid request fails.
    """

    def __init__(
        self,
        runner: Runner,
        text: TextInfo,
        folder: Path,
        name: str,
        settings: EngineSettings | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.runner = runner
        self.name = name
        self.provenance: Provenance | None = None  # set by loading
        self.has_chat_template = text.has_chat_template
        # These two are shared with the server, and are no part of the public interface.
        self._processor = InputProcessor(text, folder, runner.vocab_size, runner.max_context)
        self.drawable_ids = self._processor.tokenizer.known_ids  # an index into a row of logits
        runner.allow(self.drawable_ids)
        self._engine = Engine(runner, settings or EngineSettings(), drafter)
        # Also runs at exit: the interpreter must not shut down under a thread that is in native code.
        weakref.finalize(self, self._engine.close)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> str:
        """Continue text or token ids."""
        return self._wait(self._processor.completion(prompt, options)).text

    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> str:
        """Answer a conversation, through the model's chat template."""
        return self._wait(self._processor.chat(messages, options)).text

    def stream(self, prompt: Prompt | Sequence[Message], **options: Unpack[Options]) -> Stream:
        """Like `generate`, or like `chat` if given messages, but in pieces as they are made."""
        return Stream(self._deltas(self._processor.either(prompt, options), streaming=True))

    def complete(self, prompt: Prompt | Sequence[Message], **options: Unpack[Options]) -> Completion:
        """Like `generate`, or like `chat` if given messages, but with the details."""
        return self._wait(self._processor.either(prompt, options))

    def tokenize(self, text: str | Sequence[Message]) -> list[int]:
        """The token ids that the model reads for a prompt or for messages."""
        return self._processor.tokenize(text)

    def logprobs(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """[len(token_ids), vocab_size]; row i is the distribution of the token after token i."""
        request = self._processor.completion(token_ids, {"max_tokens": 0})
        out = np.empty((len(request.prompt), self.runner.vocab_size), np.float32)
        request.record_distributions(out)
        self._wait(request)
        return out

    def close(self) -> None:
        """Stop the engine. Unfinished and later requests raise `GenerationError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait(self, request: Request) -> Completion:
        (last,) = self._deltas(request, streaming=False)
        assert last.completion is not None
        return last.completion

    def _deltas(self, request: Request, streaming: bool) -> Generator[Delta, None, None]:
        events: SimpleQueue[Event] = SimpleQueue()
        try:
            self._engine.submit(request, events.put, streaming)
            while True:
                event = events.get()
                if isinstance(event, GenerationError):
                    raise event
                if event.completion is not None:
                    yield event._replace(completion=_with_lists(event.completion))
                    return
                yield event
        finally:  # also on Ctrl-C, and when a stream is dropped
            self._engine.cancel(request)


def _with_lists(completion: Completion) -> Completion:
    """The engine keeps logprobs packed, and programs expect lists."""
    answer, prompt = completion.logprobs, completion.prompt_logprobs
    return replace(
        completion,
        logprobs=None if answer is None else list(answer),
        prompt_logprobs=None if prompt is None else list(prompt),
    )
