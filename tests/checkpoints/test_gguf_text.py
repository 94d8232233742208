"""A GGUF file's vocabulary, templates and sampling settings. The right answers are llama.cpp's."""

import random

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import pre_tokenizers

from tvm_stack.checkpoints.gguf.file import GgufFile
from tvm_stack.checkpoints.gguf.generation import gguf_generation
from tvm_stack.checkpoints.gguf.splitting import RULES
from tvm_stack.checkpoints.hub import locate
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.errors import SourceError, UnsupportedModelError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
USER = [{"role": "user", "content": "zz"}]


class Text:
    """What a build exports from a file with this metadata, and the engine's way into it."""

    def __init__(self, folder, metadata, architecture="llama"):
        writer = gguf.GGUFWriter(path := folder / "a.gguf", architecture)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        self.tokens = metadata["tokenizer.ggml.tokens"]
        self.info = export_source_text(locate(str(path)), folder / "out", len(self.tokens))
        self.processor = InputProcessor(self.info, folder / "out", len(self.tokens), 999)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "out" / "tokenizer.json"))

    def pieces(self, text):
        return [self.tokens[token] for token in self.processor.tokenize(text)]

    @property
    def endings(self):
        return {self.tokens[token] for token in self.info.end_token_ids}

    def answer(self, *script):
        """The text of a model that writes these tokens."""
        request, text = self.processor.completion("a", {"temperature": 0, "max_tokens": len(script)}), ""
        for name in script:
            logits = np.zeros(len(self.tokens), np.float32)
            logits[self.tokens.index(name)] = 9
            delta = request.consume(logits)
            text += delta.text
            if delta.completion:
                return text
        raise AssertionError("the answer did not end")


def byte_level(added=None, merges=("z z",), pre="qwen2", **fields):
    """The added tokens, with their types, come first."""
    added = added or {}
    tokens = [*added, *ALPHABET, *(merge.replace(" ", "") for merge in merges)]
    kinds = [added.get(token, NORMAL) for token in tokens]
    fields |= {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": kinds, "merges": list(merges)}
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def sentencepiece(scores, added=None, **fields):
    kinds = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{n:02X}>": BYTE for n in range(256)}
    kinds |= dict.fromkeys(scores, NORMAL) | (added or {})
    fields |= {"model": "llama", "tokens": list(kinds), "token_type": list(kinds.values())}
    fields["scores"] = [float(scores.get(token, 0)) for token in kinds]
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def test_control_tokens_outside_the_byte_alphabet_keep_their_ids(tmp_path):
    names = ["begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant"]
    bos, eos, user, assistant = markers = [f"<\uff5c{name}\uff5c>" for name in names]
    metadata = byte_level(dict.fromkeys(markers, CONTROL), pre="deepseek-r1-qwen", bos_token_id=0)
    metadata["tokenizer.chat_template"] = f"{{{{ bos_token }}}}{user}{{{{ messages[0].content }}}}{assistant}"
    text = Text(tmp_path, metadata, "qwen2")
    assert text.pieces(USER) == [bos, user, "zz", assistant]
    assert text.tokenizer.get_vocab() == {token: n for n, token in enumerate(text.tokens)}
    assert text.processor.tokenizer.special_ids == {0, 1, 2, 3} and text.endings == {eos}


def test_an_ending_that_the_file_mistypes(tmp_path):
    text = Text(tmp_path, byte_level({"<|stop|>": CONTROL, "<|im_end|>": NORMAL}, eos_token_id=0))
    assert text.pieces("b<|im_end|>") == ["b", "<|im_end|>"]
    assert text.answer("b", "<|im_end|>", "c", "d") == "b"


def test_user_defined_tokens_are_plain_text(tmp_path):
    added = dict.fromkeys(["  ", "   ", "café", "<think>"], USER_DEFINED)
    text = Text(tmp_path, byte_level(added, ["Ġ Ġ", "Ġ a"], "mpt"))
    assert text.pieces("  a     a a café") == ["  ", "a", "   ", "  ", "a", "Ġa", "Ġ", "café"]
    assert text.answer("<think>", "  ", "café") == "<think>  café"


@pytest.mark.parametrize(
    ("architecture", "names", "fields", "endings", "hidden"),
    [
        ("llama", "</s> <s>", {}, "</s>", "</s>"),
        ("gemma2", "</s> <eos> <end_of_turn>", {}, "<eos> <end_of_turn>", "<eos> <end_of_turn>"),
        ("qwen2", "<|fim_prefix|> <|file_sep|>", {}, "<|file_sep|>", "<|fim_prefix|> <|file_sep|>"),
        ("qwen2", "<a> <|fim_pad|>", {"fim_pad_token_id": 0}, "<a>", ""),
        ("llama", "<a> <b> <c>", {"eot_token_id": 0, "eom_token_id": 2}, "<a> <c>", ""),
        ("llama", "<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>", "<|return|> <|call|>"),
        ("llama", "<|end|> <|call|>", {"eos_token_id": 9999}, "<|end|> <|call|>", "<|end|> <|call|>"),
    ],
)
def test_endings_by_name_and_by_id(tmp_path, architecture, names, fields, endings, hidden):
    text = Text(tmp_path, byte_level(dict.fromkeys(names.split(), USER_DEFINED), **fields), architecture)
    assert text.endings == set(endings.split())
    assert {text.tokens[n] for n in text.processor.tokenizer.special_ids} == set(hidden.split())


def test_unused_tokens_write_nothing_and_a_padding_id_changes_no_text(tmp_path):
    metadata = byte_level({"[UNUSED]": UNUSED, "": NORMAL}, padding_token_id=2 + ALPHABET.index("z"))
    metadata["tokenizer.ggml.tokens"].append("[PAD9]")
    metadata["tokenizer.ggml.token_type"].append(UNUSED)
    text = Text(tmp_path, metadata)
    assert text.pieces("zz") == ["zz"] and text.answer("a", "[UNUSED]", "b") == "ab"
    assert text.processor.tokenizer.token_bytes(len(text.tokens) - 1) == b""


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "1234 Ġ a b '"),
        ("smollm", "1 2 3 4 Ġ a b '"),
        ("dbrx", "123 4 Ġ a b '"),
        ("llama-bpe", "<s> 123 4 Ġab '"),
        ("lfm2", "<s> 123 4 Ġab '"),
        ("tekken", "<s> 1 2 3 4 Ġab '"),
        ("default", "123 4 Ġ a b '"),
        ("glm4", "123 4 Ġab '"),
        ("deepseek-coder", "1 2 3 4 Ġ a b '"),
        ("deepseek-llm", "1234 Ġ a b '"),
    ],
)
def test_splitting_rules(tmp_path, pre, expected):
    metadata = byte_level({"<s>": CONTROL, "Ġab": NORMAL}, ["1 2", "12 3", "123 4"], pre, bos_token_id=0)
    assert Text(tmp_path, metadata).pieces("1234 ab'") == expected.split()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("falcon", "a|`|b| |123|45|.| c"),
        ("deepseek-coder", "a| é|.| |1|2|\n|\n|你好"),
        ("deepseek-llm", "A|é|你好|.|12|\n|ა| a|  "),
        ("deepseek-v3", "a|.com| |123|45|你好の|é|?!\n|b"),
        ("kimi-k2", "你好|ab|Cd's|世界|123|4|.\n|/a"),
    ],
)
def test_words_in_other_scripts(pre, words):
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in RULES[pre].patterns]
    pieces = pre_tokenizers.Sequence(cuts).pre_tokenize_str(words.replace("|", ""))
    assert "|".join(piece for piece, _ in pieces) == words


def test_gemma_4_merges_by_its_list_and_always_begins_with_bos(tmp_path):
    scores = dict.fromkeys(["a", "b", "▁", "\n", "\n\n", "ab"], 0) | {"▁a": 9}
    metadata = sentencepiece(scores, bos_token_id=1, add_bos_token=False, merges=["a b", "▁ a", "\n \n"])
    text = Text(tmp_path, metadata | {"tokenizer.ggml.model": "gemma4"}, "gemma4")
    pieces = text.pieces("a ab a\n\né")
    assert pieces == ["<s>", "a", "▁", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    assert text.answer(*pieces[1:]) == "a ab a\n\né"


def test_a_file_without_a_splitting_rule(tmp_path):
    with pytest.warns(UserWarning, match="does not say how text is split"):
        assert Text(tmp_path, byte_level(None, ["' s"], None)).pieces("'s") == ["'", "s"]


def joined_by_score(text, scores):
    """The definition of SentencePiece's BPE."""
    parts = list(text)
    while pairs := [n for n in range(len(parts) - 1) if parts[n] + parts[n + 1] in scores]:
        best = max(pairs, key=lambda n: (scores[parts[n] + parts[n + 1]], -n))
        parts[best : best + 2] = [parts[best] + parts[best + 1]]
    return parts


def test_sentencepiece_joins_by_score_and_runs_of_spaces_from_the_left(tmp_path):
    words = ["ab", "▁a", "bc", "▁ab", "ca", "abc", "▁b", "▁bc", "cab", "a", "b", "c", "▁"]
    scores = {word: -rank for rank, word in enumerate(words)} | {"▁" * n: -1e9 for n in range(2, 7)}
    text, rng = Text(tmp_path, sentencepiece(dict(sorted(scores.items())))), random.Random(0)
    for _ in range(300):
        sample = "".join(rng.choices(["a", "b", "c", " ", "    "], k=rng.randrange(1, 12)))
        assert text.pieces(sample) == ["<s>", *joined_by_score(f" {sample}".replace(" ", "▁"), scores)]
    assert text.endings == {"</s>"} and text.pieces("é")[-2:] == ["<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(("name", "after"), [("Phi 3 Mini", "▁ <0x0A> a"), ("Phi-3-mini", "▁ a")])
def test_phi_3_drops_the_whitespace_after_its_markers(tmp_path, name, after):
    metadata = sentencepiece({"▁": 0, "a": 0}, {"<|user|>": CONTROL}) | {"general.name": name}
    assert Text(tmp_path, metadata, "phi3").pieces("<|user|>\na") == ["<s>", "<|user|>", *after.split()]


def test_a_damaged_vocabulary(tmp_path):
    with pytest.raises(SourceError, match="has the token 'zz' twice"):
        Text(tmp_path, byte_level({"zz": NORMAL}))


def test_templates_that_are_only_names(tmp_path):
    metadata = byte_level({"<|im_start|>": CONTROL, "<|im_end|>": CONTROL})
    pieces = Text(tmp_path, metadata | {"tokenizer.chat_template": "chatml"}).pieces(USER)
    assert "".join(pieces) == "<|im_start|>userĊzz<|im_end|>Ċ<|im_start|>assistantĊ"
    with pytest.warns(UserWarning, match="only the name of one .'mistral-v7'"):
        assert not Text(tmp_path, metadata | {"tokenizer.chat_template": "mistral-v7"}).info.has_chat_template
    tools_only = metadata | {"tokenizer.chat_template.tool_use": "a{{ messages[0].content }}"}
    assert Text(tmp_path, tools_only).pieces(USER) == ["a", "zz"]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "  {% set a = 1 %}\n"])
@pytest.mark.parametrize("added", [True, False])
def test_a_chat_begins_with_one_bos_if_the_file_or_the_template_asks(tmp_path, start, added):
    metadata = byte_level({"<s>": CONTROL}, bos_token_id=0, add_bos_token=added)
    metadata["tokenizer.chat_template"] = start + "{{ messages[0].content }}"
    assert Text(tmp_path, metadata).pieces(USER) == ["<s>"] * (added or "bos" in start) + ["zz"]


def generation(**sampling):
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    return gguf_generation(GgufFile("a.gguf", metadata | {"None.context_length": 700}, {}))


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "penalty_last_n": 64}, {}),
        ({"penalty_repeat": 1.5}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 700}, {"repetition_penalty": 1.5}),
        ({"penalty_repeat": 1.5, "penalty_last_n": 0}, {}),
        ({"temp": 0.0, "top_k": 5}, {"do_sample": False}),
        ({"top_p": float(np.float32(0.9)), "top_k": -1}, {"do_sample": True, "top_p": 0.9}),
        (
            {"temp": 0.5, "top_k": 5, "min_p": 0.1, "sequence": "dry;top-k;top_p;temp"},
            {"do_sample": True, "temperature": 0.5, "top_k": 5},
        ),
    ],
)
def test_sampling_settings(sampling, expected):
    assert generation(**sampling) == expected


@pytest.mark.parametrize(
    "sampling",
    [
        {"mirostat": 2},
        {"xtc_probability": 0.5},
        {"invented": 0},
        {"penalty_last_n": 64, "penalty_repeat": 1.5},
        {"sequence": "top_p;temperature", "top_p": 0.9, "temp": 0.5},
    ],
)
def test_sampling_that_has_no_equal_is_refused(sampling):
    with pytest.raises(UnsupportedModelError, match=f"general.sampling.{next(iter(sampling))} = "):
        generation(**sampling)


def test_the_penalty_and_suppressed_tokens_reach_the_engine(tmp_path):
    metadata = byte_level({"x!": NORMAL}, suppress_tokens=[0, 9999]) | {
        "general.sampling.penalty_repeat": 1.5
    }
    text = Text(tmp_path, metadata)
    logits = np.zeros(len(text.tokens), np.float32)
    logits[[text.tokens.index(name) for name in ("x!", "a", "b")]] = 9, 2.9, 2
    assert text.processor.completion("a", {"temperature": 0}).consume(logits).text == "b"
