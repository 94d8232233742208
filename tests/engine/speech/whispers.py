"""A Whisper with windows of one second, whose logits a test chooses."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np

from tests.engine.fakes import FakeGpu, FakeRunner, byte_tokenizer
from tests.engine.towers import WIDTH, WithTower
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.artifact.sound import SpeechInfo, WhisperMel
from tvm_stack.artifact.tensors import TensorInfo, TensorSpec
from tvm_stack.artifact.text import TOKENIZER_FILE, GenerationRules, TextInfo
from tvm_stack.engine.model import LanguageModel

NAMES = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps".split()
END, START, EN, DE, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS, ZERO = range(261, 271)
VOCAB, CONTEXT = ZERO + 51, 64
SUPPRESSED, NOT_FIRST = [*range(128, 261), *range(START, NO_TIMESTAMPS)], [ord(" "), END]
INFO = SpeechInfo(
    WhisperMel(16000, 400, 160, 16, 100),
    *(START, END, PREVIOUS, NO_TIMESTAMPS, 2),
    languages={"en": EN, "de": DE},
    language_names={"english": "en", "german": "de"},
    tasks={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    max_initial_timestamp_index=10,
)


def speech_text(folder: Path, info=INFO):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in NAMES])
    tokenizer.save(str(folder / TOKENIZER_FILE))
    rules = GenerationRules(
        banned=tuple((token,) for token in SUPPRESSED), begin_suppress_tokens=tuple(NOT_FIRST)
    )
    return TextInfo(True, False, (END,), generation_rules=rules, media=MediaInfo(speech=info))


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(16000 * seconds)).astype(np.float32)


def mark_of(window):
    """A number that tells windows apart, and that rounding does not change."""
    return int(np.asarray(window)[0, 3].argmax() + 100 * np.asarray(window)[0, 11].argmax())


def hashed_logits(context, mark):
    """They depend on all that the model reads, and end an answer well within the context."""
    random = np.random.default_rng(zlib.crc32(np.array([mark, *context], np.int32).tobytes()))
    logits = 2 * random.standard_normal(VOCAB, np.float32)
    logits[ZERO:] -= 1 + np.arange(VOCAB - ZERO) / 12
    logits[END] = (len(context) - list(context).index(START)) / 2 - 1
    return logits


def spoken(*parts):
    """Tokens: a number is a timestamp in seconds."""
    return [
        token
        for part in parts
        for token in (part.encode() if isinstance(part, str) else [ZERO + round(part * 50)])
    ]


def reciting(answer, context, language=EN, sureness=30.0, silence=-30.0):
    """Logits under which the text after the opening is `answer`."""
    said = [token for token in context[context.index(START) :] if not END < token <= NO_TIMESTAMPS]
    logits = np.zeros(VOCAB, np.float32)
    logits[ZERO:] = -30
    if context[-1] == START:
        logits[[language, NO_SPEECH]] = 10, silence
    logits[answer[len(said)] if len(said) < len(answer) else END] += sureness + 30 * (
        answer[len(said) :][:1] >= [ZERO]
    )
    return logits


class SpeechRunner(WithTower, FakeRunner):
    """Its logits depend only on the text."""

    def __init__(self, logits_of):
        super().__init__(logits_of, CONTEXT, max_source=50)
        self.vocab_size = self.input_vocab_size = VOCAB
        self.tower.encode = lambda inputs, pause=None: np.zeros((50, WIDTH), np.float32)
        self.tower.info = TensorInfo("fake", 0, (TensorSpec("input_features", "float32", (1, 16, 100)),), ())
        self.towers = {"audio": self.tower}

    def submit(self, batch, draws=None):
        FakeRunner.submit(self, dataclasses.replace(batch, tables=batch.tables[:1]))


class SpeechGpu(FakeGpu, SpeechRunner):
    pass


def speech_model(folder: Path, logits_of, settings=None, runner=SpeechRunner):
    return LanguageModel(runner(logits_of), speech_text(folder), folder, "whisper", settings)
