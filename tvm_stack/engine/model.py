"""A loaded language model, as Python programs use it."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.provenance import Provenance
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.chat.formats import described
from tvm_stack.engine.chat.markup import Start
from tvm_stack.engine.chat.output_parser import AnswerParser, Content, Parser, Piece, assembled
from tvm_stack.engine.chat.template import Message
from tvm_stack.engine.input_processor import InputProcessor, Prompt, is_chat
from tvm_stack.engine.keywords import ChatKeywords, Keywords, split_keywords
from tvm_stack.engine.loop import Engine
from tvm_stack.engine.media.files import with_files
from tvm_stack.engine.media.item import Media
from tvm_stack.engine.media.readers import Readers
from tvm_stack.engine.request import Event, Request
from tvm_stack.engine.results import Answer, Completion
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.engine.speculation.speculator import Drafter
from tvm_stack.engine.speech.files import Recording, read_recording
from tvm_stack.engine.speech.model import SpeechModel
from tvm_stack.engine.speech.options import SpeechKeywords
from tvm_stack.engine.speech.transcript import Segment, Transcript
from tvm_stack.engine.speech.transcription import Transcription
from tvm_stack.engine.structured.grammar import answer_grammar
from tvm_stack.errors import GenerationError, RequestError
from tvm_stack.runtime.batch import MediaRunner, Runner


class Stream(Iterator[str]):
    """An answer's content in pieces. It starts at the first `next`; closing or dropping this ends it."""

    def __init__(self, events: Generator[Piece | Completion, None, None]) -> None:
        self.completion: Completion | None = None  # set once the answer is complete
        self._events = events

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if isinstance(piece, Content))

    def pieces(self) -> Iterator[Piece]:
        """The reasoning and the calls too, each as it is written."""
        for event in self._events:
            if isinstance(event, Completion):
                self.completion = event
            else:
                yield event

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LanguageModel:
    """Any number of threads may call it at once; their requests share steps.

    The generating methods take the keyword arguments in `Keywords`. They raise `RequestError` for bad
    input before anything runs, and `GenerationError` if a valid request fails.
    """

    def __init__(
        self,
        runner: Runner,
        text: TextInfo,
        folder: Path,
        name: str,
        settings: EngineSettings | None = None,
        drafters: Sequence[Drafter] = (),
    ) -> None:
        self.runner = runner
        self.name = name
        self.provenance: Provenance | None = None  # set by loading
        settings = settings or EngineSettings()
        towers = {modality: tower.info for modality, tower in runner.towers.items()}
        axes = cast(MediaRunner, runner).rotary_axes if towers else 0
        source = cast(MediaRunner, runner).max_source if "text" in towers else 0
        readers = Readers(text.media, settings.limits, towers, axes)
        # These two are shared with the server, and are no part of the public interface.
        self._processor = InputProcessor(
            text, folder, runner.vocab_size, runner.max_context, settings.chat_template, readers, source
        )
        self.modalities = readers.modalities  # what its chats may have beside text
        speech = text.media.speech
        self._speech = SpeechModel(speech, text, self._processor, runner) if speech else None
        self.transcribes = self._speech is not None
        self.has_chat_template = self._processor.template is not None
        self.drawable_ids = self._processor.tokenizer.known_ids  # an index into a row of logits
        runner.allow(self.drawable_ids)
        self._engine = Engine(runner, settings, drafters)
        # Also runs at exit: the interpreter must not shut down under a thread that is in native code.
        weakref.finalize(self, self._engine.close)

    @property
    def chat_format(self) -> dict[str, str]:
        """How its tool calls and its reasoning are marked, in words. Empty without a chat template."""
        template = self._processor.tool_template
        return described(template.format) if template else {}

    def generate(self, prompt: Prompt, **options: Unpack[Keywords]) -> str:
        """Continue text or token ids."""
        return self._wait(*self._request(prompt, options, chat=False)).text

    def chat(self, messages: Sequence[Message], **options: Unpack[Keywords]) -> Answer:
        """Answer a conversation, through the model's chat template."""
        return self._wait(*self._request(messages, options, chat=True)).answer

    def stream(self, prompt: Prompt | Sequence[Message], **options: Unpack[Keywords]) -> Stream:
        """Like `generate`, or like `chat` if given messages, but in pieces as they are made."""
        return Stream(self._events(*self._request(prompt, options, is_chat(prompt)), streaming=True))

    def complete(self, prompt: Prompt | Sequence[Message], **options: Unpack[Keywords]) -> Completion:
        """Like `generate`, or like `chat` if given messages, but with the details."""
        return self._wait(*self._request(prompt, options, is_chat(prompt)))

    def transcribe(
        self,
        audio: Recording,
        on_segment: Callable[[Segment], object] | None = None,
        **options: Unpack[SpeechKeywords],
    ) -> Transcript:
        """Write down a path, a file or its bytes, or a pair of samples and their rate."""
        if self._speech is None:
            raise RequestError(f"{self.name} is no speech model, so it cannot transcribe. Build a Whisper.")
        sound, name = read_recording(audio)
        return Transcription(self._speech, sound, options, name).wait(self._engine, on_segment)

    def tokenize(self, text: str | Sequence[Message], **settings: Unpack[ChatKeywords]) -> list[int]:
        """The token ids that the model reads for a prompt or for messages."""
        text = with_files(text, self._processor.readers.limits)
        return self._processor.tokenize(text, split_keywords(settings, not isinstance(text, str))[1])

    def logprobs(self, token_ids: Sequence[int], source: Prompt | Media | None = None) -> NDArray[np.float32]:
        """[len(token_ids), vocab_size]; row i is the distribution of the token after token i.

        For an encoder-decoder, they are its answer to the prompt `source`, from its start token on.
        """
        request = self._processor.continuation(token_ids, source, {"max_tokens": 0})
        out = np.empty((len(request.prompt), self.runner.vocab_size), np.float32)
        request.record_distributions(out)
        self._wait(request, AnswerParser())
        return out

    def close(self) -> None:
        """Stop the engine. Unfinished and later requests raise `GenerationError`."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, prompt: Any, keywords: Keywords, chat: bool) -> tuple[Request, Parser]:
        if self.transcribes:
            raise RequestError(f"{self.name} is a speech model, which takes no prompt. Call `transcribe`.")
        processor = self._processor
        options, settings, suffix = split_keywords(keywords, chat)
        if chat:
            task = processor.chat_task(with_files(prompt, processor.readers.limits), settings, options)
        else:
            grammar = answer_grammar(settings.response_format, settings.structured_outputs)
            task = processor.text_task(prompt, grammar, options, suffix)
        parser = task.new_parser() if task.new_parser else AnswerParser(start=Start.IN_CONTENT)
        self._engine.check(request := processor.request(task, processor.plan(options, task)))
        return request, parser

    def _wait(self, request: Request, parser: Parser) -> Completion:
        *_, completion = self._events(request, parser, streaming=False)
        assert isinstance(completion, Completion)
        return completion

    def _events(
        self, request: Request, parser: Parser, streaming: bool
    ) -> Generator[Piece | Completion, None, None]:
        events: SimpleQueue[Event] = SimpleQueue()
        pieces: list[Piece] = []
        try:
            self._engine.submit(request, events.put, streaming)
            while True:
                event = events.get()
                if isinstance(event, GenerationError):
                    raise event
                done = event.completion
                new = parser.push(done.text if done and not streaming else event.text, done is not None)
                pieces += new
                if done:  # it comes first, so that a stream has it by its last piece
                    reasoning, content, calls = assembled(pieces)
                    yield replace(_with_lists(done), answer=Answer(content, reasoning, calls))
                    yield from new if streaming else ()
                    return
                yield from new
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
