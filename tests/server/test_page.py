"""The page at `/` in headless Chromium, and the routes behind it."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from starlette.responses import PlainTextResponse

import tvm_stack
from tests.engine.fakes import DEF, END, PATIENCE, TEMPLATE, VOCAB, make_model, pages_in_use, wait_until
from tests.pictures.fakes import image, png, seeing_model, user
from tests.server import tensor_fakes
from tests.server.browser import HOST, NOT_FINITE, Speaker, chromium
from tests.server.page import PHONE, visiting
from tests.server.serving import metrics, serving

NAMED = {"allowed_hosts": (HOST,)}
MARKUP = '<img src="http://elsewhere.test/" onerror="alert(1)"><b>bold</b> &amp;'
NO_ROOM = "The model's context of 1,024 tokens cannot hold"
THINKING_TEMPLATE = TEMPLATE + "{# <think> </think> #}"


@pytest.fixture(scope="module")
def tab():
    """One for all tests, as each costs a process."""
    expect.set_options(timeout=1000 * PATIENCE)
    with chromium() as browser:
        yield browser.new_page()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    with serving(folder, Speaker(), THINKING_TEMPLATE, served_model_name=MARKUP, **NAMED) as server:
        yield server


@pytest.fixture
def chat(tab, server):
    with visiting(tab, server) as chat:
        expect(tab.locator("#facts")).to_be_visible()
        yield chat
    server.runner.resume()


def step(server, count):
    server.runner.gate.release(count)


def test_a_conversation_goes_with_its_settings(tab, server, chat):
    server.runner.says("é", DEF)  # 4 tokens with the end, of which the first makes no chunk
    chat.ask("One")
    expect(chat.last.speed).to_have_text(re.compile(r"^4 tokens · .*first token in [\d.]+ m?s$"))
    expect(tab.locator("#spoken")).to_have_text("éDEF")
    assert chat.bodies[0].keys() == {"model", "messages", "stream", "stream_options"}

    chat.click("Settings")
    expect(tab.get_by_label("Temperature")).to_have_attribute("placeholder", "default 1")
    given = {"System prompt": "Be brief", "Temperature": ",5", "Seed": str(2**64 - 1), "Max tokens": "2"}
    for label, value in given.items():
        tab.get_by_label(label).fill(value)
    chat.ask("Two")
    expect(chat.last.note).to_contain_text("Cut off at the token limit")
    body = chat.bodies[1]
    assert (body["temperature"], body["seed"], body["max_tokens"]) == (0.5, 2**64 - 1, 2)
    assert [tuple(message.values()) for message in body["messages"]] == [
        ("system", "Be brief"),
        ("user", "One"),
        ("assistant", "éDEF"),
        ("user", "Two"),
    ]

    chat.click("Clear all")
    chat.click("New chat")
    chat.ask("Three")
    expect(chat.turns).to_have_count(1)
    assert chat.bodies[2] == chat.bodies[0] | {"messages": [{"role": "user", "content": "Three"}]}


def test_text_stays_text(tab, server, chat):
    tab.set_viewport_size(PHONE)
    text = f"{MARKUP}\n\ntwo  spaces\t😀\n{'w' * 120}"
    server.runner.says(f"<think>{MARKUP}</think>{text}")
    chat.ask(f"שלום {MARKUP}")
    assert chat.last.answer.inner_text() == text.replace("&amp;", "&")  # as it is laid out
    assert tab.locator(".reasoning p").inner_text() == tab.locator("h1").inner_text() == MARKUP
    assert chat.last.question.evaluate("node => getComputedStyle(node).direction") == "rtl"

    refusal = {"error": {"message": MARKUP}}
    tab.route("**/completions", lambda route: route.fulfill(status=429, json=refusal), times=1)
    chat.ask("Again")
    expect(chat.error).to_have_text(MARKUP)
    expect(chat.message).to_have_value("Again")
    assert tab.locator("b, [onerror], .text :not(.answer > p)").count() == 0
    assert tab.evaluate("[document.documentElement, scroller].every(e => e.scrollWidth <= e.clientWidth)")


def test_stop_frees_the_sequence_and_keeps_the_text(tab, server, chat):
    cancelled = metrics(server.http).get("sequences_total cancelled", 0)
    server.runner.says("abcdefgh")
    server.runner.hold()
    chat.send("Go")
    step(server, 3)
    expect(chat.last.answer).to_have_text("abc")
    expect(tab.locator("#kv-use")).to_have_text(re.compile(r"^[1-9]\d* of 1,024 in use"))
    chat.send("Next")  # not while it answers
    chat.click("Stop")
    expect(chat.last.note).to_have_text("Stopped.")
    wait_until(lambda: metrics(server.http).get("sequences_total cancelled") == cancelled + 1)
    server.runner.resume()
    wait_until(lambda: not pages_in_use(server.model))

    chat.click("Send")
    chat.wait()
    assert [message["content"] for message in chat.bodies[1]["messages"]] == ["Go", "abc", "Next"]

    server.runner.hold()
    chat.send("Never answered")
    chat.click("Stop")
    expect(chat.message).to_have_value("Never answered")
    chat.message.press("Enter")
    chat.click("New chat")
    expect(chat.turns).to_have_count(0)
    wait_until(lambda: not server.app.service.generation._admission.taken)


def test_the_rate_is_of_tokens_and_not_of_chunks(tab, chat):
    speed = tab.evaluate("""async () => {
        const { Answer } = await import("./page/answer.js");
        let now = 1000;
        performance.now = () => now;
        const answer = new Answer();
        const chunk = (completion_tokens) => ({ choices: [{ text: "a" }], usage: { completion_tokens } });
        now = 1250; answer.add([chunk(1), chunk(3)]);
        now = 3250; answer.add([chunk(44)]);
        return answer.speed;
    }""")
    assert speed == "44 tokens · 20.5 tokens/s · first token in 250 ms"


def test_errors_lose_nothing(tab, server, chat):
    chat.click("Settings")
    top_p = tab.get_by_label("Top p")
    for value, words in (("1.5", "Top p must be a number from 0 to 1"), ("1e999", "Top p must be a number.")):
        top_p.fill(value)
        chat.ask("Kept")
        expect(tab.locator("#settings-error")).to_contain_text(words)
        expect(top_p).to_be_focused()
        expect(chat.message).to_have_value("Kept")
    top_p.fill("")
    chat.ask("x" * 1024)
    expect(chat.error).to_have_text(f"{NO_ROOM} this message. Shorten it.")
    expect(chat.message).to_have_value("x" * 1024)
    expect(chat.turns).to_have_count(0)

    server.runner.says("part", NOT_FINITE)
    chat.ask("x" * 990)
    expect(chat.last.answer).to_have_text("part")
    expect(chat.last.note).to_contain_text("finite")
    expect(chat.error).to_be_empty()

    tab.route("**/completions", lambda route: route.abort(), times=1)
    chat.click("Retry")
    expect(chat.error).to_contain_text("cannot be reached")
    expect(chat.last.answer).to_have_text("part")

    cut = 'data: {"choices": [{"delta": {"content": "half"}}]}\r\n\r\ndata: {"cho'
    tab.route("**/completions", lambda route: route.fulfill(body=cut), times=1)
    chat.click("Retry")
    expect(chat.last.note).to_contain_text("broke before the answer was finished")
    expect(chat.last.answer).to_have_text("half")

    server.runner.says("y" * 40)
    chat.click("Retry")
    expect(chat.last.note).to_contain_text("the context of 1,024 tokens is full")
    expect(chat.turns).to_have_count(1)
    for text, advice in (("Short", "New chat makes room."), ("x" * 1024, "Shorten it.")):
        chat.ask(text)
        expect(chat.error).to_have_text(f"{NO_ROOM} the conversation with this message. {advice}")


def test_a_reload_and_back_keep_everything_and_undo_works(tab, server, chat):
    def answers(*texts):
        expect(tab.locator(".answer")).to_have_text(list(texts))

    chat.click("Settings")
    tab.get_by_label("System prompt").fill("Be brief")
    tab.get_by_label("Seed").fill("7")
    server.runner.says("first")
    chat.ask("One")
    server.runner.says("second")
    chat.click("Retry")
    answers("second")
    chat.wait()
    chat.click("New chat")
    chat.click("New chat")
    chat.message.fill("A draft")
    tab.reload()
    answers()
    chat.click("Undo New chat")
    answers("second")
    chat.click("Undo Retry")
    tab.goto(f"{tab.url}health")
    tab.go_back()
    answers("first")
    expect(chat.message).to_have_value("A draft")
    expect(tab.locator("#undo")).to_be_hidden()

    server.runner.hold()
    chat.message.press("Enter")
    step(server, 3)
    answers("first", "sec")
    chat.click("New chat")
    chat.click("Undo New chat")
    expect(chat.last.note).to_have_text("Stopped.")
    body = chat.bodies[-1]
    assert [each["content"] for each in body["messages"]] == ["Be brief", "One", "first", "A draft"]
    assert body["seed"] == 7
    server.runner.resume()
    wait_until(lambda: not server.app.service.generation._admission.taken and not pages_in_use(server.model))
    server.runner.hold()
    chat.click("Retry")
    step(server, 2)
    answers("first", "se")
    tab.reload()
    answers("first", "se")
    expect(chat.last.note).not_to_be_empty()
    chat.click("Undo Retry")
    answers("first", "sec")

    tab.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    chat.click("New chat")
    expect(tab.locator("#unkept")).to_be_visible()


def test_a_late_press_on_stop_sends_nothing(tab, server, chat):
    server.runner.says("Yes")
    for by_mouse in (True, False):
        server.runner.hold()
        chat.send("Go")
        chat.message.fill("A draft")
        stop = tab.get_by_role("button", name="Stop")
        stop.hover() if by_mouse else stop.focus()
        server.runner.resume()
        chat.wait()
        (tab.mouse.down(), tab.mouse.up()) if by_mouse else tab.keyboard.press("Enter")
        expect(chat.message).to_have_value("A draft")
    assert len(chat.bodies) == 2


def test_the_error_clears_when_the_server_is_back(tab, chat):
    for when in ("sending", "connecting"):
        tab.route(calls := re.compile("/v1/|/status$"), lambda route: route.abort())
        chat.ask("Kept") if when == "sending" else tab.reload()
        expect(chat.error).to_contain_text("cannot be reached")
        expect(tab.locator("#trouble")).to_contain_text("cannot be reached")
        tab.unroute(calls)
        tab.evaluate("performance.now = () => 1e9; document.dispatchEvent(new Event('visibilitychange'))")
        expect(chat.error).to_be_empty()
        expect(chat.message).to_have_value("Kept")


def test_a_phone_types_new_lines_and_reaches_every_setting(tab, server):
    server.runner.says("Yes")
    with (
        tab.context.browser.new_page(has_touch=True, is_mobile=True) as phone,
        visiting(phone, server) as chat,
    ):
        phone.set_viewport_size(PHONE | {"height": 300})  # beside its keyboard
        chat.message.press_sequentially("a\nb")
        phone.locator("#toggle").tap()
        for field in phone.locator("#settings").locator("input, textarea, button").all():
            field.tap()
            expect(field).to_be_in_viewport(ratio=0.9)
        phone.locator("#toggle").tap()
        phone.locator("#send").tap()
        expect(chat.last.answer).to_have_text("Yes")
        assert [body["messages"] for body in chat.bodies] == [[{"role": "user", "content": "a\nb"}]]


def test_only_a_plain_enter_sends(tab, server, chat):
    server.runner.says("Yes")
    expect(chat.message).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b"):
        tab.keyboard.press(key)
    chat.message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat.message.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(chat.message).to_have_value("a\nb")
    tab.keyboard.press("Enter")
    expect(chat.last.answer).to_have_text("Yes")
    assert [body["messages"] for body in chat.bodies] == [[{"role": "user", "content": "a\nb"}]]


def test_it_follows_an_answer_until_the_reader_scrolls_up(tab, server, chat):
    def scrolled(letter):
        step(server, 41)
        expect(chat.last.answer).to_contain_text(letter)
        return tab.evaluate("""async () => {
            // The Markdown may arrive in any frame, and the page follows it at that frame's end.
            for (let height; height !== scroller.scrollHeight; ) {
                height = scroller.scrollHeight;
                for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
            }
            return [scroller.scrollTop, scroller.scrollHeight - scroller.clientHeight];
        }""")

    server.runner.says("".join(".\n" * 20 + letter for letter in "ABC"))
    server.runner.hold()
    chat.send("Go")
    top, end = scrolled("A")
    assert top == pytest.approx(end, abs=1) and top > 100
    tab.evaluate("scroller.scrollTop -= 10")
    assert scrolled("B")[0] == top - 10
    chat.click("Jump to latest")
    top, end = scrolled("C")
    assert top == pytest.approx(end, abs=1)


def test_polling_rests_while_the_tab_is_hidden(tab, chat):
    # Headless tabs are always visible. A poll's timer is fired by hand, so that nothing waits for it.
    set_hidden = """(value) => {
        window.timers = [];
        window.setTimeout = (callback) => timers.push(callback);
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with tab.expect_response("**/status"):
        tab.evaluate(set_hidden, False)
    wait_until(lambda: tab.evaluate("timers.length"))
    with tab.expect_response("**/status"):
        tab.evaluate("timers.pop()()")
    polls = chat.polls()
    tab.evaluate(set_hidden, True)
    tab.evaluate("fetch('health').then(() => timers.forEach((fire) => fire())).then(() => fetch('health'))")
    assert chat.polls() == polls


def test_it_chats_under_a_prefix_and_without_the_status_route(tab, server, monkeypatch):
    async def router(scope, receive, send):
        path = scope["path"].removeprefix("/llm")
        missing = path in (scope["path"], "/status")
        await (PlainTextResponse("No", 404) if missing else server.app.gate)(
            scope | {"path": path}, receive, send
        )

    monkeypatch.setattr(server.app, "_outer", router)
    server.runner.says("Yes")
    with visiting(tab, server, "/llm/") as chat:
        for _ in range(2):
            chat.ask("There?")
            expect(chat.last.answer).to_have_text("Yes")
        expect(tab.locator("#status")).to_be_hidden()
        assert chat.polls() <= 2  # the first question may overtake the first poll's answer


def test_a_key_and_a_model_with_no_template(tab, tmp_path):
    settings = {"api_key": "s3cret", "cors_origins": ("http://elsewhere.test",)}
    with serving(tmp_path, Speaker(), None, **NAMED, **settings) as server, visiting(tab, server) as chat:
        key, complaint = tab.get_by_label("API key"), tab.locator("#key-error")
        expect(key).to_be_focused()
        expect(complaint).to_be_empty()
        for wrong, words in (("clé", "only ASCII"), ("wrong", "refused that key")):
            key.fill(wrong)
            key.press("Enter")
            expect(complaint).to_contain_text(words)
        key.press("Escape")
        chat.ask("Once:")
        key.fill(" s3cret ")
        key.press("Enter")
        expect(chat.message).to_be_focused()
        expect(chat.message).to_have_value("Once:")

        tab.reload()
        expect(tab.locator("#welcome")).to_contain_text("no chat template")
        server.runner.says(" upon a time, and past sixteen tokens")
        chat.ask("Once:")
        assert chat.last.answer.inner_text() == " upon a time, and past sixteen tokens"
        server.runner.says(" **plain**\n  - text")
        chat.ask("Twice:")
        tab.reload()
        assert (
            chat.last.answer.inner_text() == " **plain**\n  - text" and chat.bodies[-1]["prompt"] == "Twice:"
        )
        assert tab.evaluate("[localStorage.length, document.cookie]") == [0, ""]
        holders = tab.evaluate(
            "Object.keys(sessionStorage).filter(k => sessionStorage[k].includes('s3cret'))"
        )
        assert holders == ["tvmstack key /"]
        assert server.http.post("/page/markdown", json={"text": ""}).status_code == 401
        assert server.http.get("/status").status_code == 401

        server.model.close()
        chat.ask("More:")
        expect(tab.locator("#trouble")).to_contain_text("has been closed")
        server.server.drain()
        server.thread.join(PATIENCE)
        chat.ask("Gone:")
        expect(chat.error).to_contain_text("cannot be reached")
        expect(chat.message).to_have_value("Gone:")


def test_the_files_have_a_strict_policy_and_polls_are_not_counted(server):
    for path, kind in (("/", "html"), ("/page/chat.js", "javascript"), ("/page/base.css", "css")):
        headers = server.http.get(path).headers
        assert headers["content-type"] == f"text/{kind}; charset=utf-8"
        assert headers["x-content-type-options"] == "nosniff"
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in ("/page/", "/page/tensor.html", "/page/%2e%2e/app.py"):
        assert server.http.get(path).status_code == 404
    assert server.http.get("/status").json()["kv_pages"]["total"] == 1024
    assert "requests_total /status 200" not in metrics(server.http)


def test_a_loaded_artifact_shows_its_device_and_formats(tab, artifact):
    model = tvm_stack.load(artifact, "cpu", threads=1)
    with tensor_fakes.serving(model, **NAMED) as server, visiting(tab, server):
        expect(tab.locator("#device")).to_have_text(f"{model.runner.choice.library.target}, 1 thread")
        expect(tab.locator("#weight-format")).to_have_text("q8")
        expect(tab.locator("#kv-format")).to_have_text("f16")


@pytest.mark.parametrize("key", [None, "s3cret"])
def test_a_tensor_models_page_says_what_is_served(tab, key):
    with (
        tensor_fakes.serving(
            *tensor_fakes.make_model(), served_model_name=MARKUP, api_key=key, **NAMED
        ) as server,
        visiting(tab, server),
    ):
        text = tab.locator("main").inner_text()
        assert re.search(r"POST v2/models/\S+/infer", text) and tab.locator("b, [onerror]").count() == 0
        assert (MARKUP in text, "float32 [batch, n, 3]" in text, "bold" in tab.content()) == (not key,) * 3


GIVE_FILE = """([kind, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, { type }));
  const init = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, init);
  document.getElementById("message").dispatchEvent(event);
}"""


def test_pictures_are_attached_pasted_dropped_and_removed(tab, tmp_path):
    model = seeing_model(tmp_path, max_images=3, max_image_bytes=6 * 2**20)
    model.runner.logits_of = lambda _: np.eye(1, VOCAB, END, np.float32)[0] * 100
    with tensor_fakes.serving(model, **NAMED) as server, visiting(tab, server) as chat:
        tray = tab.locator("#tray img")
        with tab.expect_file_chooser() as chooser:
            chat.click("Attach pictures")
        chooser.value.set_files({"name": MARKUP, "mimeType": "image/png", "buffer": png(1)})
        for red, kind in enumerate(("paste", "drop", "drop"), 2):
            expect(tray).to_have_count(red - 1)
            tab.evaluate(GIVE_FILE, [kind, f"{red}.png", "image/png", list(png(red))])
        expect(chat.error).to_contain_text("4.png is left out")
        tab.evaluate(GIVE_FILE, ["drop", "a.svg", "image/svg+xml", [1]])
        expect(chat.error).to_contain_text("a.svg is not a picture in JPEG")
        chat.click("Remove 2.png")
        tab.reload()
        expect(tab.get_by_role("button", name="Attach pictures")).to_be_visible()
        chat.ask("Hi")
        expect(tray).to_have_count(0)
        tab.reload()
        expect(tab.get_by_alt_text(MARKUP)).to_have_js_property("naturalWidth", 6)
        chat.ask("More")
        assert chat.bodies[1]["messages"][0] == user(image(1), image(3), {"type": "text", "text": "Hi"})
        assert model.runner.tower.seen == [1, 3]

        tab.evaluate(GIVE_FILE, ["paste", "cut.png", "image/png", list(png(5)[:-25])])
        expect(tray).to_have_count(1)
        chat.send("")  # it is refused, and comes back
        expect(chat.error).to_contain_text("cut short")
        chat.click("Remove cut.png")
        large = {"name": "large.png", "mimeType": "image/png", "buffer": png(6) + bytes(4 * 2**20)}
        tab.locator("#chooser").set_input_files(large)
        expect(tab.locator("#tray-unkept")).to_be_visible()
        chat.ask("Large")
        expect(tab.locator("#unkept")).to_be_visible()
        assert model.runner.tower.seen == [1, 3, 6]


def test_a_model_of_text_takes_no_pictures(tab, chat):
    expect(tab.locator("#attach")).to_be_hidden()
    tab.evaluate(GIVE_FILE, ["drop", "a.png", "image/png", list(png(1))])
    expect(chat.error).to_have_text("This model does not take pictures.")


def test_it_offers_the_chat_models_of_a_server_of_several(tab, tmp_path):
    models, names = [tensor_fakes.make_model()[0]], ("net", "base", "one", MARKUP)
    for name, template in zip("abc", (None, TEMPLATE, TEMPLATE), strict=True):
        (tmp_path / name).mkdir()
        models.append(make_model(tmp_path / name, Speaker(), template))
        models[-1].runner.says(name)
    with (
        tensor_fakes.serving(models, served_model_name=names, **NAMED) as server,
        visiting(tab, server) as chat,
    ):
        menu = tab.get_by_role("combobox", name="Model")
        expect(menu.get_by_role("option")).to_have_text(["one", MARKUP])
        chat.ask("Who?")
        expect(chat.last.answer).to_have_text("b")
        menu.select_option(MARKUP)
        tab.reload()
        expect(menu).to_have_value(MARKUP)
        expect(tab.locator("#facts")).to_be_visible()
        chat.ask("And now?")
        expect(chat.last.answer).to_have_text("c")
        assert [body["model"] for body in chat.bodies] == ["one", MARKUP]
    for model in models:
        model.close()
