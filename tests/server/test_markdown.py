"""The Markdown that the chat page is sent."""

import random

import pytest

from tvm_stack.server.markdown import blocks_of

PIECES = ["a", "b c", "\n", "\n", "\n\n", "\r\n", "\r", "\f", "\0", "- ", "1. ", "2", "> ", "#", " ", "    "]
PIECES += ["```", "~~~", "---", "=", "|", "a|b\n", "-|-", "*", "`", "[a]", "(http://a)", ": ", "😀"]


def whole(text):
    found = blocks_of(text)
    return found["settled"] + found["unsettled"]


def test_a_stream_gives_the_whole_texts_blocks_wherever_it_is_split():
    choices = random.Random(0)
    for _ in range(150):
        text, settled, rest = "".join(choices.choices(PIECES, k=40)), [], ""
        for character in text:
            found = blocks_of(rest + character)
            settled, rest = settled + found["settled"], found["rest"]
        assert settled + found["unsettled"] == whole(text), text


def test_only_the_last_blocks_are_parsed_again():
    assert blocks_of("One\n\n" * 100 + "- a\n\n2")["rest"] == "- a\n\n2"


@pytest.mark.parametrize(
    "text", ["> " * 99 + "kept", "- " * 99 + "kept", "*a " * 999 + "kept" + "* a" * 999], ids=len
)
def test_what_nests_too_deeply_stays_text(text):
    assert whole(text) == [[{"tag": "p"}, text, None]]
