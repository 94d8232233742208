"""Tokenizers and chat templates in the forms that repositories have them."""

import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.utils.chat_template_utils import render_jinja_template

from tests.checkpoints.reading import edit_config
from tests.checkpoints.test_lora import adapt
from tests.checkpoints.texts import export_text
from tests.engine.test_text import sentencepiece_checkpoint, write_json
from tests.models import tiny_model
from tvm_stack.checkpoints.hub import SourceOptions, locate
from tvm_stack.checkpoints.tokenizer import export_source_text
from tvm_stack.engine.input_processor import InputProcessor
from tvm_stack.errors import SourceError, UnsupportedModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

MESSAGES = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "world"}]
PLAIN = "{{ bos_token }}{% for message in messages %}{{ message.content }};{% endfor %}"
# As the templates of image models are written. Given a string, it shows nothing.
BY_PARTS = """{{ bos_token }}{% for message in messages %}{{ message.role }}:
{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}
{% endfor %}"""


def exported_tokenizer(folder):
    export_text(folder, folder / "out", 200_000)
    return tokenizers.Tokenizer.from_file(str(folder / "out" / "tokenizer.json"))


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize("template", [PLAIN, BY_PARTS], ids=["text", "parts"])
def test_a_template_that_only_the_processor_has(tmp_path, name, template):
    folder = sentencepiece_checkpoint(tmp_path / "model")
    write_json(folder / name, {"chat_template": template})
    processor = InputProcessor(export_text(folder, tmp_path / "out", 300), tmp_path / "out", 300, 999)
    parted = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]
    found = transformers.ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    chat = MESSAGES if template == PLAIN else parted
    (text,), _ = render_jinja_template([chat], chat_template=found, bos_token="<s>")
    assert "Hello" in text and processor.tokenize(MESSAGES) == processor.tokenizer.encode(text, False)


def test_the_tokenizers_template_comes_first_and_may_be_saved_on_windows(tmp_path):
    folder = sentencepiece_checkpoint(tmp_path / "model", chat_control_tokens=["<a>"])
    write_json(folder / "chat_template.json", {"chat_template": BY_PARTS})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(f"tools {PLAIN}", "utf-16")
    (folder / "chat_template.jinja").write_text(PLAIN, "utf-8-sig")
    assert export_text(folder, tmp_path / "out", 300).control_tokens == ("<a>",)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == PLAIN
    assert (tmp_path / "out" / "tool_template.jinja").read_text() == f"tools {PLAIN}"


def test_an_adapter_keeps_what_it_does_not_replace(tmp_path):
    base, model = sentencepiece_checkpoint(tmp_path / "base", chat_template=PLAIN), tiny_model()
    model.config.save_pretrained(base)
    adapt(model, lora := sentencepiece_checkpoint(tmp_path / "lora"))
    location = locate(str(base), options=SourceOptions(lora=str(lora)))
    export_source_text(location, tmp_path / "out", 300)
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == PLAIN
    for path in lora.glob("tokenizer*"):
        path.unlink()
    (lora / "chat_template.jinja").write_text(f"tuned {PLAIN}")
    assert export_source_text(location, tmp_path / "out", 300).has_tokenizer
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == f"tuned {PLAIN}"


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """As Mistral published it: a large vocabulary, with Llama 3's rule in place of its own."""
    folder, merges = tmp_path_factory.mktemp("mistral"), [("T", "i"), ("d", "e"), ("Ti", "de")]
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "[INST]"]
    names += [f"x{n}" for n in range(100_000)]
    tokenizer = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, merges))
    split = pre_tokenizers.Split(tokenizers.Regex(GGUF_PRE_TOKENIZER_SPLITS["llama3"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([split, to_bytes]),
        decoders.ByteLevel(),
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "config.json", {"model_type": "mistral", "transformers_version": "4.50.0"})
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    return folder


def test_mistrals_splitting_rule(mistral, tmp_path):
    folder = shutil.copytree(mistral, tmp_path / "model")
    expected = transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True).tokenize("'Tide'")
    assert exported_tokenizer(folder).encode("'Tide'").tokens == expected == ["'", "Tide", "'"]
    edit_config(folder, model_type="llama")  # for Llama, the rule is right
    assert exported_tokenizer(folder).encode("'Tide'").tokens == ["'", "T", "i", "de", "'"]
    write_json(folder / "tekken.json", {"config": {"pattern": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}})
    assert exported_tokenizer(folder).encode("'Tide'").tokens == expected


@pytest.mark.parametrize("cleaned", [True, False])
def test_spaces_before_punctuation(tmp_path, cleaned):
    names = ["<unk>", "▁a", "▁.", "▁'s", "▁b"]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(name, -1.0) for name in names], 0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    original = transformers.TokenizersBackend(
        tokenizer_object=tokenizer, clean_up_tokenization_spaces=cleaned
    )
    original.save_pretrained(tmp_path)
    processor = InputProcessor(export_text(tmp_path, tmp_path / "out", 5), tmp_path / "out", 5, 99)
    found = "".join(processor.detokenize([1, 3, 4, 2]))
    assert found == original.decode([1, 3, 4, 2]) == ("a's b." if cleaned else "a 's b .")


def test_a_tokenizer_that_transformers_knows_by_its_id(tmp_path):
    folder = sentencepiece_checkpoint(tmp_path / "model")
    write_json(folder / "config.json", {"model_type": "llama"})
    state = json.loads((folder / "tokenizer.json").read_text()) | {"normalizer": {"type": "Lowercase"}}
    write_json(folder / "tokenizer.json", state)
    location = locate(str(folder))
    for name, first in {"org/model": "▁H", "deepseek-ai/deepseek-coder-1b": "▁"}.items():
        source = type(location.source)(name, "0" * 40)
        export_source_text(type(location)(folder, source), tmp_path / "out", 300)
        found = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
        assert found.encode("Hello", add_special_tokens=False).tokens[0] == first


def test_what_cannot_be_followed_is_named(tmp_path):
    with pytest.raises(UnsupportedModelError, match="sets split_special_tokens"):
        exported_tokenizer(sentencepiece_checkpoint(tmp_path / "a", split_special_tokens=True))
    write_json(sentencepiece_checkpoint(tmp_path / "b") / "chat_template.json", {"chat_template": 5})
    with pytest.raises(SourceError, match=r"chat_template in .* is 5"):
        exported_tokenizer(tmp_path / "b")
