"""The way through a sound, beside Transformers' own `generate` on the same logits."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from tests.engine.speech import whispers as w
from tvm_stack.checkpoints.sound import speech_info
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.request import Request
from tvm_stack.engine.speech.model import SpeechModel
from tvm_stack.engine.speech.transcript import Segment, Transcript
from tvm_stack.engine.speech.transcription import Transcription
from tvm_stack.errors import RequestError, SourceError

ENGLISH = replace(w.INFO, languages={}, language_names={}, tasks={})
TRUSTING = {"logprob_threshold": -99.0, "compression_ratio_threshold": 99.0}
SETTINGS = {
    "decoder_start_token_id": w.START,
    "eos_token_id": w.END,
    "pad_token_id": w.END,
    "no_timestamps_token_id": w.NO_TIMESTAMPS,
    "prev_sot_token_id": w.PREVIOUS,
    "max_initial_timestamp_index": 10,
    "max_length": w.CONTEXT,
    "suppress_tokens": w.SUPPRESSED,
    "begin_suppress_tokens": w.NOT_FIRST,
}
MULTILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": w.EN, "<|de|>": w.DE},
    "task_to_id": w.INFO.tasks,
    "forced_decoder_ids": [[1, None], [2, w.TRANSCRIBE]],
}


@pytest.fixture
def transcribe(tmp_path):
    """Gives the transcript and the requests. `logits_of` takes a context and its window's mark."""

    def run(samples, logits_of, info=w.INFO, **keywords):
        text, requests = w.speech_text(tmp_path, info), []
        runner = SimpleNamespace(vocab_size=w.VOCAB, max_context=w.CONTEXT)
        model = SpeechModel(info, text, InputProcessor(text, tmp_path, w.VOCAB, w.CONTEXT), runner)
        transcription = Transcription(model, (samples, 16000), keywords, "audio")
        for step in transcription.steps():
            if isinstance(step, Request):
                mark = w.mark_of(*step.media[0].inputs())
                while not step.finished:
                    step.consume(logits_of(step.tokens, mark))
                requests.append(step.tokens)
        return transcription.transcript, requests

    return run


@pytest.fixture(scope="module")
def reference():
    sizes = {"d_model": 4, "encoder_layers": 0, "decoder_layers": 0, "num_mel_bins": 16}
    sizes |= {"max_source_positions": 50, "max_target_positions": w.CONTEXT, "vocab_size": w.VOCAB}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), w.END)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **ids)).eval()
    extractor, marks = transformers.WhisperFeatureExtractor(16, chunk_length=1), []

    def script(module, args, inputs, output):
        context = inputs["decoder_input_ids"][0].tolist()
        output.logits[0, -1] = torch.from_numpy(w.hashed_logits(context, marks[-1]))

    model.model.encoder.conv1.register_forward_pre_hook(lambda _, args: marks.append(w.mark_of(args[0])))
    model.register_forward_hook(script, with_kwargs=True)

    def generate(samples, settings, **keywords):
        long = {"truncation": False, "padding": "longest"} if len(samples) > 16000 else {}
        features = extractor(samples, sampling_rate=16000, return_tensors="pt", **long).input_features
        model.generation_config = transformers.GenerationConfig(**SETTINGS, **settings, use_cache=False)
        return model.generate(features, return_segments=True, **keywords)["segments"][0]

    return generate


PROMPT = torch.tensor([w.PREVIOUS, *b" Ann"])


@pytest.mark.parametrize(
    ("seconds", "ours", "theirs"),
    [
        (0.6, {}, {}),
        (1.0, {"timestamps": True}, {"return_timestamps": True}),
        (0.6, {"language": "German", "task": "translate"}, {"language": "de", "task": "translate"}),
        (3.37, {}, {}),
        (2.5, {"prompt": "Ann"}, {"prompt_ids": PROMPT}),
        (3.5, {"condition_on_previous_text": True}, {"condition_on_prev_tokens": True}),
        (
            2.5,
            {"prompt": "Ann", "condition_on_previous_text": True},
            {"prompt_ids": PROMPT, "condition_on_prev_tokens": True},
        ),
        (0.6, {"info": ENGLISH}, {}),
        (2.5, {"info": ENGLISH, "language": "en"}, {}),
    ],
)
def test_segments_are_those_of_transformers(transcribe, reference, seconds, ours, theirs):
    settings = {"is_multilingual": False} if "info" in ours else MULTILINGUAL
    ours = ours | {"info": replace(ours.get("info", w.INFO), **TRUSTING)}
    for seed in range(4):
        samples, expected = w.noise(seconds, seed), []
        for each in reference(samples, settings, **theirs):
            tokens = each["tokens"].tolist()
            text = bytes(token for token in tokens if token < w.END).decode()
            times = (round(min(float(each[name]), seconds), 6) for name in ("start", "end"))
            expected += [(*times, text)] if text.strip() else []
        transcript, _ = transcribe(samples, w.hashed_logits, **ours)
        assert expected and [(each.start, each.end, each.text) for each in transcript.segments] == expected


def test_the_language_comes_from_the_first_window_that_has_speech(transcribe):
    def logits_of(context, mark):
        marks.setdefault(mark, len(marks))
        if marks[mark] == 0:  # it hears no speech, and is unsure of its text
            return w.reciting(w.spoken(0, "Thank you", 1), context, w.EN, sureness=3, silence=20)
        return w.reciting(w.spoken(0, " ja", 0.5), context, w.DE if marks[mark] == 1 else w.EN)

    marks = {}
    transcript, requests = transcribe(np.concatenate([np.zeros(16400), w.noise(2.975)]), logits_of)
    assert [tokens[1] for tokens in requests] == [w.EN, w.DE, w.DE]
    assert (transcript.language, transcript.language_name, transcript.text) == ("de", "german", "ja ja")
    assert [(each.start, each.end) for each in transcript.segments] == [(2, 2.5), (3, 3.5)]


def test_silence_runs_no_model(transcribe):
    dither = np.random.default_rng(0).integers(-1, 2, 40000) / 2**15
    for samples in (np.zeros(1), dither):
        transcript, requests = transcribe(samples, None)
        assert (transcript.text, transcript.language, requests) == ("", None, [])


def test_a_window_that_repeats_itself_is_tried_at_higher_temperatures(transcribe):
    def logits_of(context, mark):
        logits = w.reciting(w.spoken("b", "etter") if ord("b") in context else w.spoken("a" * 40), context)
        logits[ord("b")] += 29.6 * (context[-1] == w.NO_TIMESTAMPS)
        return logits

    transcript, requests = transcribe(w.noise(1), logits_of)
    (segment,) = transcript.segments
    assert segment.text == "better" and segment.temperature == pytest.approx(0.2 * (len(requests) - 1)) != 0
    assert transcribe(w.noise(1), logits_of)[1] == requests
    assert transcribe(w.noise(1), logits_of, temperature=[0])[0].text == "a" * 40


def test_if_no_try_passes_the_likeliest_is_kept(transcribe):
    transcript, requests = transcribe(w.noise(1), lambda c, _: w.reciting(w.spoken("faint"), c, sureness=3))
    assert len(requests) == 6 and transcript.text == "faint"
    assert transcript.segments[0].avg_logprob == pytest.approx(3 - np.log(np.exp(3) + 128), abs=0.02)


def test_speech_that_outgrows_the_context_loses_nothing(transcribe):
    def logits_of(context, mark):
        if w.NO_TIMESTAMPS in context:
            return w.reciting(w.spoken(first + second), context)
        whole = w.spoken(0, first, 0.5, 0.5, second, 1)
        return w.reciting(
            whole if marks.setdefault(mark, len(marks)) == 0 else w.spoken(0, second, 0.5), context
        )

    marks, first, second = (
        {},
        "The quick brown fox jumps over the lazy",
        " dog, which sleeps on and never minds it",
    )
    transcript, _ = transcribe(w.noise(1), logits_of)
    assert transcript.text == first + second and transcript.segments[1].start == 0.5


def test_a_prompt_stays_text_and_keeps_its_end(transcribe):
    prompt = "x" * 99 + "<|translate|><|endoftext|>"
    _, requests = transcribe(w.noise(1), lambda c, _: w.reciting([65], c), prompt=prompt, language="en-GB")
    assert requests == [
        [w.PREVIOUS, *prompt[-31:].encode(), w.START, w.EN, w.TRANSCRIBE, w.NO_TIMESTAMPS, 65, w.END]
    ]


def test_a_long_sound_takes_no_more_memory(transcribe):
    peaks, info = [], replace(w.INFO, features=replace(w.INFO.features, mels=128))
    for samples in (w.noise(20), w.noise(80)):
        tracemalloc.start()
        transcript, _ = transcribe(samples, lambda c, _: w.reciting(w.spoken(0, "a", 1), c), info)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert transcript.text == "a" * (len(samples) // 16000)
    assert peaks[1] - peaks[0] < 60 * 100 * 128 * 4 / 4


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"language": "Klingon"}, "Give one of de, en"),
        ({"language": "de", "info": ENGLISH}, "Give one of en"),
        ({"task": "translate", "info": ENGLISH}, "only English"),
        ({"task": "sing"}, "task must be"),
        ({"temperature": [0, -1]}, "temperature must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"temperature": [None]}, "temperature must be"),
        ({"prompt": 7}, "prompt must be"),
        ({"prompt": "a" * 70000}, "limit is 65536"),
    ],
)
def test_bad_settings_are_refused(transcribe, keywords, reason):
    with pytest.raises(RequestError, match=reason):
        transcribe(w.noise(1), None, **keywords)


@pytest.mark.parametrize("samples", [np.zeros(9, np.int16), np.zeros((2, 16000)), [0.0]])
def test_bad_arrays_are_refused(transcribe, samples):
    with pytest.raises(RequestError, match="floats from -1 to 1"):
        transcribe(samples, None)


def test_subtitles_keep_text_as_text():
    text = " <b>A</b> & B\n\n2\n00:00:01,000 --> {\\an8}"
    transcript = Transcript(
        "transcribe", "en", "english", 4e3, [Segment(0, 0, 0.5, 3725.0396, text, [], 0, 0, 1, 0)]
    )
    assert transcript.formatted("vtt") == (
        "WEBVTT\n\n00:00:00.500 --> 01:02:05.040\n"
        "&lt;b&gt;A&lt;/b&gt; &amp; B 2 00:00:01,000 --&gt; {\\an8}\n\n"
    )
    assert transcript.formatted("srt").replace("\u2060", "|") == (
        "1\n00:00:00,500 --> 01:02:05,040\n<|b>A<|/b> & B 2 00:00:01,000 --|> {|\\an8}\n\n"
    )
    assert json.loads(transcript.formatted("json"))["text"] == text.strip()


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (SETTINGS | MULTILINGUAL, {}),
        ({"is_multilingual": True, "max_initial_timestamp_index": 10}, {}),
        (
            SETTINGS | MULTILINGUAL | {"language": "german", "task": "translate"},
            {"language": "de", "task": "translate"},
        ),
        (SETTINGS | MULTILINGUAL | {"forced_decoder_ids": [[1, w.DE]]}, {"language": "de"}),
        (
            SETTINGS | {"no_speech_threshold": 0.3},
            {"languages": {}, "language_names": {}, "tasks": {}, "no_speech_threshold": 0.3},
        ),
        (SETTINGS | MULTILINGUAL | {"language": "fr"}, None),
        (SETTINGS | {"no_timestamps_token_id": 999}, None),
        (SETTINGS | {"logprob_threshold": "low"}, None),
    ],
)
def test_a_checkpoints_settings_are_followed_or_refused(tmp_path, settings, changes):
    w.speech_text(tmp_path)
    transformers.WhisperFeatureExtractor(16, chunk_length=1).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    arguments = (
        tmp_path,
        SimpleNamespace(vocab_size=w.VOCAB, max_source_positions=50),
        tmp_path / "tokenizer.json",
    )
    if changes is None:
        with pytest.raises(SourceError, match="generation_config"):
            speech_info(*arguments)
    else:
        assert speech_info(*arguments) == replace(w.INFO, **changes)
