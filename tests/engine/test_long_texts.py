"""A text that is tokenized a chunk at a time has the ids of the whole."""

import random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.engine.test_text import export, sentencepiece_checkpoint
from tvm_stack.engine.text import long_texts
from tvm_stack.engine.text.long_texts import encode_in_parts
from tvm_stack.errors import RequestError

PARTS = [
    "Hello",
    " world",
    "  ",
    "\n",
    " \n ",
    "1234567",
    "你好",
    "🙂",
    "é",
    "'s",
    "...",
    "</s>",
    "<|im_end|>",
    "H",
]


@pytest.fixture
def small_chunks(monkeypatch):
    for name, size in {"WHOLE_BYTES": 0, "_CHUNK": 1024, "_OVERLAP": 512, "_MARGIN": 128}.items():
        monkeypatch.setattr(long_texts, name, size)


def texts():
    chance = random.Random(0)
    for _ in range(30):
        runs = (chance.choice(PARTS) * chance.choice([1] * 60 + [7, 300, 1100]) for _ in range(400))
        yield "".join(runs)[:12_000]


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_published_tokenizers(small_chunks, name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    counts = []
    for text in texts():
        parts = list(encode_in_parts(tokenizer, text))
        counts.append(len(parts))
        assert [t for part in parts for t in part] == tokenizer.encode(text, add_special_tokens=False).ids
    assert max(counts) > 8


def test_sentencepiece_with_its_bos(small_chunks, tmp_path):
    processor, reference = export(sentencepiece_checkpoint(tmp_path / "a"), tmp_path / "b")
    for text in texts():
        assert processor.tokenize(text) == reference.encode(text)
    assert processor.tokenize(f"<s>{text}") == reference.encode(f"<s>{text}")[1:]


def test_a_huge_prompt_is_refused_after_its_first_chunks(tmp_path, monkeypatch):
    processor, _ = export(sentencepiece_checkpoint(tmp_path / "a"), tmp_path / "b")
    ends, chunk = [], long_texts._Chunk
    monkeypatch.setattr(long_texts, "_Chunk", lambda *args: ends.append(args[-1]) or chunk(*args))
    with pytest.raises(RequestError, match=r"or more\. This model.s maximum context length"):
        processor.completion("Hello world " * 10**6, {})
    with pytest.raises(RequestError, match="no break"):
        processor.completion(" " * 14 * 10**6 + "Hello", {})
    assert max(ends) < 2**19 and len(ends) < 12
