"""Exported tokenizers and chat templates against Transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from tests.checkpoints.texts import export_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.engine.text.detokenizer import Detokenizer
from tvm_stack.errors import SourceError

TEXTS = ["Hello, world!", "  two spaces\n\n\ttab 12345", "naïve 你好 🙂 \ufffd.", "long text " * 400]
MESSAGES = [
    {"role": "user", "content": "Is <b> 你好?"},
    {"role": "assistant", "content": "<think>hm</think>Yes"},
    {"role": "user", "content": " why\n"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content.split('</think>')[-1] + eos_token }}{% endgeneration %}
    {% else %}
[{{ message | tojson }}]
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}{% if add_generation_prompt %}A:{% endif %}
"""


def write_json(path, value):
    path.write_text(json.dumps(value))


def sentencepiece_checkpoint(folder, **tokenizer_config):
    """Llama 2's kind: spaces as U+2581, byte fallback, and BOS added; with stored truncation and padding."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helowrd", "▁H", "▁w"]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "H"), ("▁", "w")], byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
    }
    write_json(folder / "tokenizer_config.json", config | tokenizer_config)
    return folder


def export(checkpoint, out, vocab_size=50_000):
    info = export_text(checkpoint, out, vocab_size)
    return InputProcessor(info, out, vocab_size, 8192), AutoTokenizer.from_pretrained(checkpoint)


def detokenize(processor, ids):
    detokenizer = Detokenizer(processor.tokenizer, processor.tokenizer.special_ids, starts_text=True)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


@pytest.fixture(scope="module", params=["SmolLM2", "SentencePiece"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    if request.param == "SmolLM2":
        checkpoint = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"]))
    else:
        checkpoint = sentencepiece_checkpoint(folder / "source", chat_template=TEMPLATE)
    return export(checkpoint, folder / "out")


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_encodes_and_decodes_as_in_transformers(pair, text):
    processor, reference = pair
    ids = processor.completion(text, {}).prompt
    assert ids == reference.encode(text)
    assert detokenize(processor, ids) == reference.decode(ids, skip_special_tokens=True)


def test_chat_gives_the_ids_of_apply_chat_template(pair):
    processor, reference = pair
    for messages in (MESSAGES, [{"role": "system", "content": "Be brief."}, *MESSAGES]):
        expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert processor.chat(messages, {}).prompt == expected


def test_ids_that_the_tokenizer_lacks_decode_to_nothing(pair):
    processor, reference = pair
    assert processor.tokenizer.known_ids == slice(len(reference))
    assert detokenize(processor, [*reference.encode("Hello"), 49_999]) == "Hello"


@pytest.mark.parametrize("place", ["file", "named"])
def test_a_template_is_found_wherever_it_is_kept(tmp_path, place):
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    checkpoint = sentencepiece_checkpoint(
        tmp_path / "source", chat_template=named if place == "named" else None
    )
    if place == "file":
        (checkpoint / "chat_template.jinja").write_text(TEMPLATE)
    processor, reference = export(checkpoint, tmp_path / "out")
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert processor.tokenize(MESSAGES) == expected


def test_there_is_exactly_one_bos(tmp_path):
    processor, _ = export(
        sentencepiece_checkpoint(tmp_path / "source", chat_template=TEMPLATE), tmp_path / "out"
    )
    for prompt in ("Hello", "<s>Hello", "<s>" + "Hello " * 400, MESSAGES):
        ids = processor.tokenize(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    for ids in ([5, 6], [1, 1, 5]):
        assert processor.completion(ids, {}).prompt == ids


def test_a_leading_space_is_kept_after_a_prompt_and_dropped_in_chat(tmp_path):
    processor, reference = export(
        sentencepiece_checkpoint(tmp_path / "a", chat_template=TEMPLATE), tmp_path / "b"
    )
    logits = np.zeros(50_000, np.float32)
    logits[reference.convert_tokens_to_ids("▁w")] = 1
    assert processor.completion("Hello", {}).consume(logits).text == " w"
    assert processor.chat(MESSAGES, {}).consume(logits).text == "w"


def test_every_end_token_and_the_sampling_defaults_are_gathered(tmp_path):
    checkpoint = sentencepiece_checkpoint(tmp_path / "source")
    write_json(checkpoint / "config.json", {"model_type": "llama", "eos_token_id": 7})
    generation = {"eos_token_id": [8, 9, 9999], "do_sample": True, "top_p": 0.9}
    write_json(checkpoint / "generation_config.json", generation)
    info = export_text(checkpoint, tmp_path / "out", 300)
    assert info.end_token_ids == (2, 7, 8, 9)
    assert info.generation_defaults == {"temperature": 1.0, "top_p": 0.9}
    assert info.special_tokens["bos_token"] == "<s>"
    assert not info.has_chat_template


def test_a_checkpoint_may_have_no_tokenizer(tmp_path):
    write_json(tmp_path / "config.json", {"eos_token_id": 2})
    write_json(tmp_path / "generation_config.json", {"do_sample": False, "temperature": 0.6})
    info = export_text(tmp_path, tmp_path / "out", 300)
    assert (info.has_tokenizer, info.end_token_ids, info.generation_defaults) == (
        False,
        (2,),
        {"temperature": 0},
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"version": "1.0", "mod'),
        ("tokenizer.json", None),
        ("generation_config.json", "{"),
        ("generation_config.json", '{"top_p": 7}'),
        ("generation_config.json", '{"eos_token_id": "</s>"}'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    checkpoint = sentencepiece_checkpoint(tmp_path / "source")
    if content is None:
        (checkpoint / name).unlink()
    else:
        (checkpoint / name).write_text(content)
    with pytest.raises(SourceError, match=name):
        export_text(checkpoint, tmp_path / "out", 300)
