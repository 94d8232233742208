"""Transcription through OpenAI's client, the page and the command line, on a stand-in for Whisper."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import openai
import pytest

from tests.command_line import in_process
from tests.engine.fakes import wait_until
from tests.engine.speech import whispers as w
from tests.server import tensor_fakes
from tests.server.serving import connect, held, metrics, serving_model
from tests.sounds import sound_file
from tvm_stack.engine.settings import EngineSettings
from tvm_stack.errors import RequestError

SHORT, LONG = sound_file(w.noise(0.75), kind="flac"), sound_file(w.noise(2.5))
PATH = "/v1/audio/transcriptions"


def hello(context):
    first, second = (" Good", " day") if w.TRANSLATE in context else (" Guten", " <Tag>")
    parts = (first[1:] + second,) if w.NO_TIMESTAMPS in context else (0, first, 0.3, 0.4, second, 1)
    return w.reciting(w.spoken(*parts), context, w.DE)


@contextmanager
def speaking(folder, logits_of=hello, engine=None, **settings):
    with w.speech_model(folder, logits_of, engine) as model, serving_model(model, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with speaking(tmp_path_factory.mktemp("speech"), max_body=2**20) as running:
        yield running


@pytest.mark.filterwarnings("ignore:deprecated")
def test_each_format_as_the_client_asks_for_it(server):
    def ask(**fields):
        return server.client.audio.transcriptions.create(model="whisper-1", file=SHORT, **fields)

    assert (ask().text, ask().usage.seconds) == ("Guten <Tag>", 1)
    assert ask(response_format="text", temperature=0.5, prompt="Grüße", language="de") == "Guten <Tag>\n"
    assert ask(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:00,300\nGuten\n\n2\n")
    assert ask(response_format="vtt").endswith("\n\n00:00:00.400 --> 00:00:00.750\n&lt;Tag&gt;\n\n")
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration) == ("german", 0.75)
    assert [(s.id, s.start, s.end, s.text) for s in verbose.segments] == [
        (0, 0, 0.3, " Guten"),
        (1, 0.4, 0.75, " <Tag>"),
    ]
    english = server.client.audio.translations.create(model="w", file=SHORT, response_format="verbose_json")
    assert (english.text, english.language) == ("Good day", "english")


def test_a_stream_gives_each_segment_and_then_the_text(server):
    before = metrics(server.http)
    *deltas, done = server.client.audio.transcriptions.create(model="w", file=LONG, stream=True)
    assert [each.delta for each in deltas] == ["Guten", " <Tag>", *2 * [" Guten", " <Tag>"]]
    assert (done.type, done.text) == ("transcript.text.done", "".join(each.delta for each in deltas))
    after = metrics(server.http)
    for name, more in (("audio_seconds_total", 2.5), ("sequences_total stop", 3)):
        assert after[name] - before.get(name, 0) == more
    silence = server.client.audio.transcriptions.create(model="w", file=sound_file(np.zeros(99)), stream=True)
    assert [each.text for each in silence] == [""]


@pytest.mark.parametrize(
    ("fields", "file", "reason", "field"),
    [
        (
            {"timestamp_granularities[]": ["segment", "word"]},
            SHORT,
            "Word timestamps",
            "timestamp_granularities",
        ),
        ({"response_format": "diarized_json"}, SHORT, "response_format is invalid", "response_format"),
        ({"response_format": "srt", "stream": "True"}, SHORT, "only text", "stream"),
        ({"temperature": "nan"}, SHORT, "temperature is invalid", "temperature"),
        ({"language": "xx"}, SHORT, "does not know the language", "language"),
        ({"langauge": "de"}, SHORT, "Did you mean language", "langauge"),
        ({"include[]": "logprobs"}, SHORT, "does not support", "include"),
        ({"prompt": b"\xff"}, SHORT, "not UTF-8", "prompt"),
        ({"prompt": "a" * 300000}, SHORT, "not a valid form", None),
        ({str(index): "1" for index in range(99)}, SHORT, "more than 64 parts", None),
        ({"file": "again"}, SHORT, "one part named file", "file"),
        ({"stream": "true"}, b"/etc/passwd", "cannot be read as sound", "file"),
        ({}, bytes(2**20), "raise --max-body", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_forms_are_refused(server, fields, file, reason, field):
    response = server.http.post(PATH, data=fields, files={"file": file})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field) and reason in error["message"]
    assert held(server.http) == 0


def test_a_body_that_is_no_whole_form_is_refused(server):
    assert "multipart/form-data" in server.http.post(PATH, json={"file": "a.wav"}).text
    form = httpx.Request("POST", PATH, files={"file": SHORT})
    kind = {"content-type": form.headers["content-type"]}
    assert "last boundary" in server.http.post(PATH, content=form.read()[:-99], headers=kind).text


def test_other_ways_in_say_what_the_model_is_for(server):
    response = server.http.post("/v1/chat/completions", json={"messages": []})
    assert (
        response.status_code == 404
        and f"a speech model, and this path needs a language model. Use POST {PATH}" in response.text
    )
    assert "POST v1/audio/transcriptions" in server.http.get("/").text
    assert server.http.get("/v1/models").json()["data"][0]["languages"] == ["en", "de"]
    assert server.http.get("/status").json()["sequences"] == {"running": 0, "waiting": 0}
    with pytest.raises(RequestError, match="transcribe"):
        server.model.generate("Hello")


def raw_form(**fields):
    form = httpx.Request("POST", PATH, data=fields, files={"file": LONG})
    kind, size = form.headers["content-type"], len(form.read())
    head = f"Host: localhost\r\nContent-Type: {kind}\r\nContent-Length: {size}"
    return f"POST {PATH} HTTP/1.1\r\n{head}\r\n\r\n".encode() + form.read()


def test_requests_share_steps_and_the_queue_has_a_limit(tmp_path):
    with (
        speaking(tmp_path, engine=EngineSettings(max_batch=2), max_queue=1) as server,
        ThreadPoolExecutor() as pool,
    ):

        def ask(_):
            return server.http.post(PATH, files={"file": SHORT})

        server.runner.hold()
        answers = pool.map(ask, range(3))
        wait_until(lambda: held(server.http) == 3 and len(server.app.service._running) == 2)
        assert ask(9).status_code == 429
        server.runner.resume()
        assert [each.json()["text"] for each in answers] == 3 * ["Guten <Tag>"]
        assert max(len(set(batch.sequences)) for batch in server.runner.batches) == 2


def test_a_hang_up_or_a_shutdown_ends_a_transcription(tmp_path):
    with speaking(tmp_path) as server:
        server.runner.hold()
        with connect(server.address, raw_form()):
            wait_until(lambda: server.runner.batches)
        wait_until(lambda: metrics(server.http).get("sequences_total cancelled") == 1)
        server.runner.resume()
        wait_until(lambda: held(server.http) == 0)
        assert len(server.runner.batches) <= 2

        server.runner.hold()
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(server.http.post, PATH, files={"file": LONG})
            wait_until(lambda: server.app.service._running)
            (outcome,) = server.app.service._running.values()
            outcome.get_loop().call_soon_threadsafe(server.app.abort, "Closing.")
            assert (answer.result().status_code, answer.result().json()["error"]["code"]) == (
                503,
                "shutting_down",
            )


def test_a_failure_within_a_stream_is_an_error_event(tmp_path):
    def logits_of(context):
        starts.append(context[-1] == w.START)
        return hello(context) * (1 if sum(starts) < 2 else np.nan)

    starts = []
    with speaking(tmp_path, logits_of) as server:
        stream = server.client.audio.transcriptions.create(model="w", file=LONG, stream=True)
        assert next(stream).delta == "Guten"
        with pytest.raises(openai.APIError, match="NaN"):
            list(stream)


def test_a_form_chooses_among_speech_models_on_any_device(tmp_path):
    def other(context):
        return w.reciting(w.spoken("Hi"), context)

    with (
        w.speech_model(tmp_path, hello) as first,
        w.speech_model(tmp_path, other, runner=w.SpeechGpu) as second,
        tensor_fakes.serving([first, second], served_model_name=("a", "b")) as server,
    ):
        answers = [
            server.http.post(PATH, files={"file": SHORT}, data={"model": name}) for name in ("", "b", "c")
        ]
    assert [each.json().get("text") for each in answers] == ["Guten <Tag>", "Hi", None]
    assert answers[2].status_code == 404


def test_the_command_line(tmp_path, monkeypatch):
    for command in ("run", "bench"):
        monkeypatch.setattr(
            f"tvm_stack.cli.{command}.open_model", lambda **_: w.speech_model(tmp_path, hello)
        )
    (tmp_path / "é.flac").write_bytes(SHORT)
    done = in_process("run", "whisper", tmp_path / "é.flac")
    assert (
        done.stdout == "Guten <Tag>\n" and "0.8 s of sound" in done.stderr and "language: de" in done.stderr
    )
    done = in_process("run", "whisper", "--translate", "--output-format", "srt", input=SHORT)
    assert done.stdout.endswith("00:00:00,400 --> 00:00:00,750\nday\n\n")
    assert "Cannot read 'Hello' as a sound file" in in_process("run", "whisper", "Hello").stderr
    assert "--system is not for a speech model" in in_process("run", "whisper", "a", "--system", "b").stderr
    report = json.loads(
        in_process("bench", "whisper", "--json", "--repeat", "1", "--decode-tokens", "9").stdout
    )
    assert (report["window_seconds"], report["decode"]["tokens"]) == (1, 9) and report["real_time_factor"] > 0
