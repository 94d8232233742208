"""Pictures in the three chat APIs, through their official clients."""

import openai
import pytest

from tests.pictures.fakes import ROW, ROWS, SHOWN, encoded, image, png, seeing_model, spelled, text, url, user
from tests.server.serving import anthropic_client
from tests.server.tensor_fakes import serving

MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = seeing_model(tmp_path_factory.mktemp("pictures"), max_images=3)
    with serving(model, max_body=24 * MIB) as server, anthropic_client(server.http.base_url) as client:
        server.anthropic, server.prompts = client, []
        submit = model._engine.submit

        def watched(request, *others):
            server.prompts.append(spelled(model, request.prompt))
            submit(request, *others)

        model._engine.submit = watched
        yield server


def block(red):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(png(red))},
    }


def item(red):
    return {"type": "input_image", "image_url": url(red), "detail": "auto"}


def test_the_apis_agree_with_python(server):
    def chat(picture, words):
        answer = {"role": "assistant", "content": "b"}
        return [user(picture(1), words("a")), answer, user(words("c"), picture(2), picture(1))]

    done = server.model.complete(chat(image, text), max_tokens=8)
    count, shared = len(done.prompt_token_ids), {"model": "fake", "extra_body": {"temperature": 0}}
    items = chat(item, lambda words: {"type": "input_text", "text": words})
    completion = server.client.chat.completions.create(messages=chat(image, text), max_tokens=8, **shared)
    chunks = server.client.chat.completions.create(
        messages=chat(image, text), max_tokens=8, stream=True, **shared
    )
    response = server.client.responses.create(input=items, max_output_tokens=8, **shared)
    message = server.anthropic.messages.create(messages=chat(block, text), max_tokens=8, **shared)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    answers = [completion.choices[0].message.content, streamed, response.output_text, message.content[0].text]
    assert answers == [str(done.answer)] * 4 and completion.usage.prompt_tokens == count
    prompt = (
        f"<start>user:{SHOWN}a<end><start>assistant:b<end><start>user:c{SHOWN}{SHOWN}<end><start>assistant:"
    )
    assert server.prompts[-5:] == [prompt] * 5 and server.model.runner.tower.seen[-2:] == [1, 2]

    assert server.client.responses.input_tokens.count(model="fake", input=items).input_tokens == count
    assert (
        server.anthropic.messages.count_tokens(model="fake", messages=chat(block, text)).input_tokens == count
    )
    tokens = server.http.post("/tokenize", json={"messages": chat(image, text)}).json()["tokens"]
    assert tokens == done.prompt_token_ids and tokens.count(ROW) == 3 * ROWS


def test_a_tools_result_may_have_pictures(server):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "c", "content": [text("See"), image(31)]}]
    server.client.chat.completions.create(model="fake", messages=[user(text("a")), *turns], max_tokens=1)
    turns = [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
    turns += [{"type": "function_call_output", "call_id": "c", "output": [text("See"), item(32)]}]
    server.client.responses.create(model="fake", input=[user(text("a")), *turns], max_output_tokens=1)
    turns = [{"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]}]
    turns += [user({"type": "tool_result", "tool_use_id": "c", "content": [text("See"), block(33)]})]
    server.anthropic.messages.create(model="fake", messages=[user(text("a")), *turns], max_tokens=1)
    assert len(set(server.prompts[-3:])) == 1 and f"See{SHOWN}" in server.prompts[-1]
    assert server.model.runner.tower.seen[-3:] == [31, 32, 33]


def test_no_address_or_file_is_opened(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(77))
    for place in (str(path), path.as_uri(), str(server.http.base_url.join("/page/icon.svg"))):
        bodies = [
            ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": place}}),
            *(
                ("chat/completions", "messages", {"type": "image", key: place})
                for key in ("image", "path", "url")
            ),
            ("responses", "input", {"type": "input_image", "image_url": place}),
            ("responses", "input", {"type": "input_image", "file_id": place}),
            ("messages", "messages", {"type": "image", "source": {"type": "url", "url": place}}),
            ("messages", "messages", {"type": "image", "source": {"type": "file", "file_id": place}}),
        ]
        for route, field, part in bodies:
            response = server.http.post(f"/v1/{route}", json={field: [user(text("a"), part)]})
            message = response.json()["error"]["message"]
            assert response.status_code == 400 and message.startswith(f"{field}[0].content[1] ")
            assert "fetches no address, and its server reads and stores no file for a client" in message
    assert 77 not in server.model.runner.tower.seen
    assert 'route="/page/icon.svg"' not in server.http.get("/metrics").text


def test_a_bad_picture_is_refused_before_a_stream_starts(server):
    cut = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + encoded(png(1)[:-25])}}
    for parts, message in (([cut], "is cut short or damaged"), ([image(1)] * 4, "but the limit is 3")):
        with pytest.raises(openai.BadRequestError, match=message) as caught:
            server.client.chat.completions.create(model="fake", messages=[user(*parts)], stream=True)
        assert caught.value.param == f"messages[0].content[{len(parts) - 1}]"


def test_max_body_bounds_a_chat_and_its_files_count_as_held(server):
    large = {"type": "image", "base64": encoded(png(5) + bytes(13 * MIB))}
    held = []
    server.model.runner.tower.encode, encode = (
        (lambda *given: held.append(server.server._app.gate.memory.taken) or encode(*given)),
        server.model.runner.tower.encode,
    )
    for path in ("/v1/chat/completions", "/tokenize"):
        assert server.http.post(path, json={"messages": [user(large)], "max_tokens": 1}).status_code == 200
        refused = server.http.post(path, json={"messages": [user(large, large)]})
        assert refused.status_code == 400 and "raise --max-body" in refused.text
    assert 13 * MIB < held[0] < 14 * MIB
    refused = server.http.post("/tokenize", json={"prompt": "a" * (2 * MIB + 1)})
    assert refused.status_code == 400 and "prompt is over the limit" in refused.text


def test_the_card_states_the_limits(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    assert card["input_modalities"] == ["text", "image"]
    assert card["limits"] == {
        "max_body": 24 * MIB,
        "max_images": 3,
        "max_image_bytes": 20 * MIB,
        "max_image_pixels": 2**26,
    }
