"""Markdown in the chat page, in headless Chromium."""

# ruff: noqa: F811
from playwright.sync_api import expect

from tests.server.page import PHONE
from tests.server.test_page import chat, server, step, tab  # noqa: F401


def test_markdown_is_formatted_as_it_streams_and_code_is_copied(tab, server, chat):
    tab.set_viewport_size(PHONE)
    code = f"if a < b:\n\n    return '{'w' * 80}'"
    start = "# Title\n\nSome **bold** and `code`\n\n3. one\n4. two\n\n"
    text = f"{start}```python\n{code}\n```\n|a|b|\n|-|-:|\n|1|2|\n\n[site](https://elsewhere.test/)"
    server.runner.says(f"<think>**Hm**</think>{text}")
    server.runner.hold()
    chat.send("Go")
    step(server, len(f"<think>**Hm**</think>{start}```python\nif a"))
    answer = chat.last.answer
    expect(answer.locator("pre")).to_have_text("if a")
    answer.locator("h1").evaluate("node => getSelection().selectAllChildren(node)")
    server.runner.resume()
    chat.wait()
    assert tab.evaluate("getSelection().toString()") == "Title"
    for _ in ("as streamed", "after a reload"):
        expect(answer.locator("strong, p code, ol[start='3'] li, td")).to_have_text(
            ["bold", "code", "one", "two", "1", "2"]
        )
        expect(answer.locator("td").last).to_have_css("text-align", "right")
        expect(answer.get_by_role("link")).to_have_attribute("href", "https://elsewhere.test/")
        expect(tab.locator(".reasoning p")).to_have_text("**Hm**")
        tab.reload()
    assert answer.locator("pre").evaluate("node => (node.scrollLeft = 50, node.scrollLeft)") == 50
    assert tab.evaluate("scroller.scrollWidth <= scroller.clientWidth")
    for button, wanted in ((answer.get_by_role("button"), code), (tab.locator(".copy"), text)):
        button.click()
        expect(button).to_have_text("Copied")
        chat.message.fill("")
        chat.message.press("Control+V")
        expect(chat.message).to_have_value(wanted)


def test_markdown_runs_and_loads_nothing(tab, server, chat):
    """`visiting` fails on any request elsewhere."""
    inert = [
        "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) <javascript:alert(1)>",
        "![c](data:image/png;base64,AA) [d](//elsewhere.test) ![e](/health)",
        "<script>alert(1)</script>",
        "[1]: http://elsewhere.test/source",
    ]
    server.runner.says("\n\n".join([*inert, "![cat](http://elsewhere.test/cat.png)", '```"><b>\n']))
    chat.ask("Go")
    answer = chat.last.answer
    expect(answer.locator("p")).to_have_text([*(text.replace("&#58;", ":") for text in inert), "cat"])
    expect(answer.locator("a")).to_have_attribute("rel", "noopener noreferrer")
    assert answer.locator("img, script, b").count() == 0

    parts = [{"tag": "p"}, {"tag": "img", "src": "/health"}, None, {"tag": "a", "href": "javascript:1"}, "x"]
    forged = {"settled": [parts], "unsettled": [], "rest": ""}
    tab.route("**/markdown", lambda route: route.fulfill(json=forged), times=1)
    tab.reload()
    expect(answer).to_have_text("x")
    assert answer.locator("img, [src], [href]").count() == 0

    tab.route("**/markdown", lambda route: route.abort(), times=1)
    tab.route("**/v1/models", lambda route: route.fulfill(json={}), times=1)  # a model would mean a new try
    tab.reload()
    expect(tab.locator(".unformatted")).to_contain_text("not formatted")
    assert answer.inner_text().startswith("\n\n".join(inert))


def test_an_answer_past_the_limit_of_one_parse(tab, chat):
    shown = tab.evaluate("""async () => {
        const { MarkdownView } = await import("./page/markdown.js");
        const show = (text) => new Promise((done) => {
            const node = document.createElement("div");
            const report = (why) => done([node.querySelectorAll("em").length, node.textContent.length, why]);
            new MarkdownView(node, report).show(text, true);
        });
        return [await show(`*${"😀".repeat(500)}*\\n\\n`.repeat(100)), await show("a".repeat(70000))];
    }""")
    assert shown == [[100, 100_000, ""], [0, 70_000, "One of its blocks is too long."]]
