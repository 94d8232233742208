"""whisper-tiny at f32 beside Transformers, on speech that espeak-ng makes."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

import tvm_stack
from tests.models import BEST_VARIANT
from tests.sounds import KINDS, sound_file
from tvm_stack.engine.media.sound_files import decode

MODEL, RATE = "openai/whisper-tiny", 16000
SHORT = "The weather is cold today, so please close the window before you leave the house."
GERMAN = "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen mit den Kindern in den Park."
LONG = (
    "A compiler reads a program and writes another one. First it checks that every name is known. "
    "Then it looks for work that need not be done, and removes it. Some loops are joined, and others are "
    "split into small blocks that fit in memory. At the end, it chooses the instructions for one machine. "
    "People who write compilers spend most of their time on tests, because a wrong answer is much worse "
    "than a slow one. They compare the results with those of a simple program that everybody trusts. "
    "When the two agree on thousands of examples, they begin to measure the speed. That takes many weeks. "
    "In the evening they go home, cook dinner, and try to think about something else for a while."
)


def speech(text, voice="en-us"):
    command = ["espeak-ng", "--stdout", "-s", "140", "-v", voice, text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return np.concatenate(list(decode(wav, RATE, 600, "speech")))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper") / "f32"
    with tvm_stack.load(tvm_stack.build(MODEL, BEST_VARIANT, "f32", output=folder), "cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reference():
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    source = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL)

    def generate(samples, prompt=None, timestamps=None, **keywords):
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        features = processor(samples, sampling_rate=RATE, return_tensors="pt", **long).input_features
        keywords["condition_on_prev_tokens"] = keywords.pop("condition_on_previous_text", None)
        keywords["prompt_ids"] = prompt and processor.get_prompt_ids(prompt, "pt")
        (segments,) = source.generate(
            features, return_segments=True, return_timestamps=timestamps or bool(long), **keywords
        )["segments"]
        seconds, decoded = len(samples) / RATE, processor.tokenizer.decode
        return [
            (
                float(each["start"]),
                min(float(each["end"]), seconds),
                decoded(each["tokens"], skip_special_tokens=True),
            )
            for each in segments
        ]

    return generate


@pytest.mark.parametrize(
    ("text", "voice", "keywords"),
    [
        (SHORT, "en-us", {}),
        (SHORT, "en-us", {"timestamps": True}),
        (SHORT, "en-us", {"prompt": "A note from Ann."}),
        (GERMAN, "de", {}),
        (GERMAN, "de", {"language": "de", "task": "translate"}),
        (LONG, "en-us", {}),
        (LONG, "en-gb", {"condition_on_previous_text": True, "prompt": "On compilers."}),
    ],
    ids=lambda value: str(value)[:16],
)
def test_greedy_text_and_times_are_identical(model, reference, text, voice, keywords):
    samples = speech(text, voice)
    assert (len(samples) > 45 * RATE) == (text is LONG)
    transcript = model.transcribe((samples, RATE), temperature=[0], **keywords)
    *times, texts = zip(*reference(samples, **keywords), strict=True)
    assert tuple(each.text for each in transcript.segments) == texts
    np.testing.assert_allclose(
        [(each.start, each.end) for each in transcript.segments], np.transpose(times), atol=0.01
    )
    assert transcript.language == voice[:2]


def test_every_format_at_once_gives_the_words(model):
    stereo = np.concatenate(list(decode((speech(SHORT), RATE), 48000, 60, "speech")))[:, None] * [1, 0.5]
    with ThreadPoolExecutor() as pool:
        transcripts = list(pool.map(model.transcribe, (sound_file(stereo, 48000, kind) for kind in KINDS)))
    assert all("close the window" in each.text for each in transcripts), [each.text for each in transcripts]
