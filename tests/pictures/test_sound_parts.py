"""Sounds take the way of pictures through the chat APIs and the command line."""

import openai
import pytest
from click.testing import CliRunner

from tests.engine.speech.test_chats import hearing
from tests.engine.speech.whispers import noise
from tests.pictures.fakes import encoded, text, user
from tests.server.tensor_fakes import serving
from tests.sounds import sound_file
from tvm_stack.cli import run


def part(data):
    return {"type": "input_audio", "input_audio": {"data": encoded(data), "format": "wav"}}


def test_the_apis_and_run_agree_with_python(tmp_path, monkeypatch):
    (path := tmp_path / "a.wav").write_bytes(wav := sound_file(noise(0.5)))
    chat, greedy = [user(part(wav), text("?"))], {"model": "fake", "temperature": 0}
    with hearing(tmp_path, "gemma4", max_audios=1) as (model, _, tower), serving(model) as server:
        done, create = model.complete(chat, max_tokens=4), server.client.chat.completions.create
        assert create(messages=chat, max_tokens=4, **greedy).choices[0].message.content == done.answer
        assert (
            server.client.responses.create(input=chat, max_output_tokens=4, **greedy).output_text
            == done.answer
        )
        assert (
            server.http.post("/tokenize", json={"messages": chat}).json()["tokens"] == done.prompt_token_ids
        )
        for parts, message in (([part(wav)] * 2, "is sound number 2"), ([part(b"text")], r"content\[0\]")):
            with pytest.raises(openai.BadRequestError, match=message):
                create(messages=[user(*parts)], stream=True, **greedy)
        monkeypatch.setattr(run, "open_model", lambda **_: model)
        ran = CliRunner().invoke(run.run, ["fake", "?", "--audio", str(path), "--max-tokens", "4"])
        assert f"prompt: {len(done.prompt_token_ids)} tokens" in ran.stderr and len(tower.seen) == 1
