"""Pictures in a chat, from Python and the command line."""

import io

import pytest
from click.testing import CliRunner
from PIL import Image

from tests.engine.fakes import make_model
from tests.pictures.fakes import (
    ROW,
    ROWS,
    SHOWN,
    TEMPLATE,
    encoded,
    image,
    png,
    saved,
    seeing_model,
    spelled,
    text,
    url,
    user,
)
from tvm_stack.artifact.media import MediaInfo
from tvm_stack.cli import run
from tvm_stack.engine.chat.template_files import taking_text
from tvm_stack.engine.media import pictures
from tvm_stack.errors import ContextLengthError, RequestError


@pytest.fixture
def model(tmp_path):
    with seeing_model(tmp_path) as model:
        yield model


def reds(request):
    return [int(item.inputs()[0][0, 0, 0, 0]) for item in request.media]


def test_every_way_to_give_a_picture_gives_one_answer(model, tmp_path):
    (path := tmp_path / "a b.png").write_bytes(png(9))
    wrapped = "\r\n".join(encoded(png(9))[start:][:20] for start in range(0, 200, 20))
    sources = [
        path,
        png(9),
        bytearray(png(9)),
        Image.open(path),
        Image.new("RGBA", (6, 5), (9, 0, 0)),
        url(9),
    ]
    parts = [{"type": "image", "image": source} for source in sources] + [
        *(image(9), {"type": "image_url", "image_url": url(9).rstrip("=")}, {"type": "image", "path": path}),
        *({"type": "image", "url": url(9)}, {"type": "image", "base64": wrapped}),
    ]
    answers = [model.complete([user(part, text("Hi"))], max_tokens=6) for part in [*parts, image(10)]]
    assert spelled(model, answers[0].prompt_token_ids) == f"<start>user:{SHOWN}Hi<end><start>assistant:"
    assert [each.token_ids == answers[0].token_ids for each in answers] == [True] * len(parts) + [False]
    assert model.runner.tower.seen == [9, 9, 10]  # the file, the pixels, and the other


def test_a_pil_image_is_turned_once_and_may_be_changed_afterwards(model):
    (exif := Image.Exif())[0x0112] = 3
    stored = Image.new("RGB", (4, 4))
    stored.putpixel((3, 3), (200, 0, 0))
    for kind in ("PNG", "TIFF"):
        picture = Image.open(io.BytesIO(saved(stored, kind, exif=exif)))
        request = model._processor.chat([user({"type": "image", "image": picture})], {})
        picture.paste(0, (0, 0, 4, 4))
        assert reds(request) == reds(request) == [200]


def test_later_turns_decode_nothing_and_little_is_held(model, monkeypatch):
    resized, levels_of = [], pictures.levels_of
    monkeypatch.setattr(pictures, "levels_of", lambda *given: resized.append(1) or levels_of(*given))
    chat = [user(image(1), text("a"), image(2))]
    chat += [model.chat(chat, max_tokens=2).message, user(image(3), image(1))]
    model.chat(chat, max_tokens=2)
    assert model.runner.tower.seen == [1, 2, 3] and len(resized) == 3
    model.chat(chat[:1], max_tokens=2, cache_salt="another's")  # who must not learn that they were sent
    model.tokenize(chat)
    assert len(resized) == 5
    monkeypatch.setattr(pictures, "_READY_BYTES", 100)  # two pictures
    request = model._processor.chat([user(*map(image, range(10, 20)))], {})
    assert len(model._processor.readers._readers["image"]._ready) == 2
    assert reds(request) == list(range(10, 20))


@pytest.mark.parametrize("role", ["user", "system", "assistant", "tool"])
def test_a_typed_placeholder_stays_text(model, role):
    for parts in ([image(1)], []):
        chat = [{"role": role, "content": "a<image>b"}, user(text("<ima"), *parts, text("ge><image>"))]
        request = model._processor.chat(chat, {})
        assert request.prompt.count(ROW) == ROWS * len(parts) and "a<image>b" in spelled(
            model, request.prompt
        )
        assert [[request.prompt[place] for place in item.places] for item in request.media] == [
            [ROW] * ROWS
        ] * len(parts)


ONLY_USERS = (
    "{% for m in messages %}<start>{{ m.role }}:{% if m.role != 'user' %}{{ '' + m.content }}"
    "{% elif m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '(<image>)' }}{% endfor %}{% endif %}<end>{% endfor %}"
)
ONLY_PARTS = (
    "{% for m in messages %}<start>{% for p in m.content | selectattr('type', 'equalto', 'image') %}<image>"
    "{% endfor %}{% for p in m.content | selectattr('type', 'equalto', 'text') %}{{ p.text }}{% endfor %}"
    "{% endfor %}"
)
SYSTEM_LAST = TEMPLATE.replace("in messages", "in messages | sort(attribute='role', reverse=true)")


@pytest.mark.parametrize(
    ("template", "order", "prompt"),
    [
        (ONLY_USERS, [1, 2], f"<start>system:s({SHOWN})<end><start>user:u({SHOWN})<end>"),
        (taking_text(ONLY_PARTS, {}), [1, 2], f"<start>{SHOWN}s<start>{SHOWN}u"),
        (SYSTEM_LAST, [2, 1], f"<start>user:u{SHOWN}<end><start>system:s{SHOWN}<end><start>assistant:"),
    ],
    ids=["only users", "only parts", "system last"],
)
def test_each_picture_goes_where_the_template_puts_it(tmp_path, template, order, prompt):
    with seeing_model(tmp_path, template) as model:
        chat = [{"role": "system", "content": [text("s"), image(1)]}, user(text("u"), image(2))]
        request = model._processor.chat(chat, {})
        assert (spelled(model, request.prompt), reds(request)) == (prompt, order)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE.replace("<image>", ""), "does not write <image> for each"),
        (
            TEMPLATE.replace("in messages", "in messages[-1:]"),
            r"content\[0\] is a picture in a message that the",
        ),
    ],
)
def test_a_picture_is_never_dropped(tmp_path, template, message):
    with seeing_model(tmp_path, template) as model, pytest.raises(RequestError, match=message):
        model.chat([user(image(1)), {"role": "assistant", "content": "a"}, user(text("b"))])


def test_truncating_drops_whole_pictures(model):
    chat = [user(image(1), text("abc"), image(2))]
    request = model._processor.chat(chat, {"truncate_prompt_tokens": 18})
    assert spelled(model, request.prompt) == f"c{SHOWN}<end><start>assistant:"
    assert reds(request) == [2] and request.media[0].places.tolist() == [2, 3, 4]
    with pytest.raises(RequestError, match="would cut through a picture"):
        model._processor.chat(chat, {"truncate_prompt_tokens": 15})


def test_refusals(tmp_path, monkeypatch):
    (big := tmp_path / "big").write_bytes(bytes(201))
    refusals = {
        r"content\[2\] is picture number 3 of this chat, but the limit is 2.*--max-images": [image(1)] * 3,
        "has 201 bytes, but the limit is 200": [{"type": "image", "base64": encoded(bytes(201))}],
        "big' has over 200 bytes": [{"type": "image", "image": big}],
        r"content\[1\] has 11 by 10 pixels": [image(1), {"type": "image", "image": png(1, (11, 10))}],
        "Cannot read .*absent.*No such file": [{"type": "image", "image": tmp_path / "absent"}],
        "To name a file, give a pathlib.Path": [{"type": "image", "image": str(big)}],
        "fetches no address": [{"type": "image", "url": "https://pictures.invalid/a.png"}],
        "not valid base64": [{"type": "image_url", "image_url": "data:image/png;base64,é*"}],
        "has no picture. Give one in image_url.url": [{"type": "image_url", "image_url": {}}],
        "must be a path, bytes or a PIL image": [{"type": "image", "image": object()}],
        "is a sound, but this model reads only text and pictures": [{"type": "audio", "audio": b""}],
        "which is no text, picture or sound": [{"type": "video"}],
        "lone surrogate": [image(1), text("\ud805")],
    }
    monkeypatch.setattr(pictures, "decoded", None)
    with seeing_model(tmp_path, max_images=2, max_image_bytes=200, max_image_pixels=100) as model:
        for message, parts in refusals.items():
            with pytest.raises(RequestError, match=message):
                model.chat([user(*parts)])
        with pytest.raises(RequestError, match="from the assistant"):
            model.chat([{"role": "assistant", "content": [image(1)]}])


def test_pictures_that_outgrow_the_context_are_refused(tmp_path):
    with seeing_model(tmp_path, max_images=400) as model:
        for count in (250, 400):
            with pytest.raises(ContextLengthError):
                model.chat([user(*[image(1)] * count)])


def test_a_model_without_a_tower_says_why(tmp_path):
    with make_model(tmp_path) as model, pytest.raises(RequestError, match=r"reads only text\. Remove"):
        model.chat([user(image(1))])
    with seeing_model(tmp_path, media=MediaInfo(refused={"image": "Odd tiles."})) as model:
        with pytest.raises(RequestError, match=r"Its build left out pictures: Odd tiles\. Remove"):
            model.chat([user(image(1))])


def test_run_puts_pictures_in_the_first_message(tmp_path, monkeypatch):
    def ran(*arguments, **options):
        models.append(seeing_model(tmp_path))
        return CliRunner().invoke(run.run, ["fake", "--max-tokens", "2", *map(str, arguments)], **options)

    models, paths = [], [tmp_path / f"{red}.png" for red in range(3)]
    monkeypatch.setattr(run, "open_model", lambda **_: models[-1])
    for red, path in enumerate(paths):
        path.write_bytes(png(red) if red else b"text")
    assert ran("Hi", "--image", paths[2], "--image", paths[1]).exit_code == 0
    assert ran("--image", paths[1], input="one\ntwo\n").exit_code == 0
    assert [model.runner.tower.seen for model in models] == [[2, 1], [1]]
    assert "0.png' is not a picture" in str(ran("Hi", "--image", paths[0]).exception)
    assert "Nothing was asked" in str(ran("--image", paths[1]).exception)
    assert "--image is not for --raw" in ran("Hi", "--raw", "--image", paths[1]).output


def test_the_terminal_chat_attaches_a_file_to_the_next_message(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a b.png").write_bytes(png(7))
    typed = ["/image", "/image absent", f"/image '{path}'", "/clear", "one", f"/image {path}", "two"]
    monkeypatch.setattr("tvm_stack.cli.line_editor.typed_messages", lambda *_: [*typed, "three"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with seeing_model(tmp_path) as model:
        stream, sent = model.stream, []
        model.stream = lambda messages, **options: sent.append(messages) or stream(messages, **options)
        run._chat(model, [], {"max_tokens": 1}, [], keep=False)
    assert [spelled(model, model.tokenize(chat[-1:])).count(SHOWN) for chat in sent] == [0, 1, 0]
    assert model.runner.tower.seen == [7]
    said = capsys.readouterr().err
    assert "Give a file after /image" in said and "Cannot read 'absent'" in said
