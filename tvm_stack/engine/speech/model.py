"""A speech model's requests, each for one window of sound."""

from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from tvm_stack.artifact.sound import SpeechInfo
from tvm_stack.artifact.text import TextInfo
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.loop import Engine
from tvm_stack.engine.media.item import Media, digest_of
from tvm_stack.engine.options import SamplingParams
from tvm_stack.engine.request import Event, Request
from tvm_stack.engine.results import Completion
from tvm_stack.engine.sampling.logits_processor import LogitsProcessor
from tvm_stack.engine.sampling.rules import Rules
from tvm_stack.engine.speech.sampler import SpeechSampler
from tvm_stack.engine.text.detokenizer import Detokenizer, Stops
from tvm_stack.errors import ArtifactError, GenerationError, RequestError
from tvm_stack.runtime.batch import Runner

_LEAST_CONTEXT = 16  # tokens


class SpeechModel:
    """What all transcriptions by one model share."""

    def __init__(self, info: SpeechInfo, text: TextInfo, processor: InputProcessor, runner: Runner) -> None:
        if not info.fits(runner.vocab_size):
            raise ArtifactError("The manifest's speech settings name unknown tokens. Rebuild the artifact.")
        if runner.max_context < _LEAST_CONTEXT:
            raise RequestError(f"A speech model needs a --max-context of at least {_LEAST_CONTEXT}.")
        self.info, self.processor, self.rules = info, processor, Rules(text.generation_rules)
        self.vocab_size, self.max_context = runner.vocab_size, runner.max_context
        self.not_text = frozenset(range(info.end, runner.vocab_size))

    def text_of(self, tokens: list[int]) -> str:
        return "".join(Detokenizer(self.processor.tokenizer, self.not_text, False).pieces(tokens))

    def source(self, window: NDArray[np.float32]) -> Media:
        rows = self.info.features.frames // self.info.timestamp_frames
        return Media("audio", digest_of([window]), [window].copy, rows)

    def request(
        self,
        source: Media,
        prompt: list[int],
        opening: list[int | None],
        params: SamplingParams,
        most: int | None = None,
    ) -> tuple[Request, SpeechSampler]:
        """`most` counts the tokens after the opening."""
        ends = frozenset([self.info.end])
        opened = [*prompt, *(self.info.start if token is None else token for token in opening)]
        if most is None:
            room, settings = self.max_context - len(opened), self.rules.settings
            most = min(settings.max_new_tokens or settings.max_length or room, room)
        rules = LogitsProcessor(params, opened, most, ends, self.rules, None)
        sampler = SpeechSampler(params, self.info, opening, rules)
        detokenizer = Detokenizer(self.processor.tokenizer, self.not_text, False)
        request = Request(
            prompt, params, len(opening) + most, ends, sampler, detokenizer, Stops(()), [source]
        )
        return request, sampler


def run_to_end(engine: Engine, request: Request) -> Completion:
    events: SimpleQueue[Event] = SimpleQueue()
    try:
        engine.submit(request, events.put)
        if isinstance(last := events.get(), GenerationError):
            raise last
    finally:  # also on Ctrl-C
        engine.cancel(request)
    assert last.completion
    return last.completion
